"""An app's effects by name, so that a row of the ledger can be traced back to its code."""

import logging
import pkgutil
import sys
from collections.abc import Iterable
from weakref import ref

from counterfoil.core.errors import InvalidInput
from counterfoil.gate.declare.definition import Definition
from counterfoil.store.schema import EffectRecord

log = logging.getLogger("counterfoil")

MARK = "__counterfoil_effect__"
# Where the tools of LangChain, FastMCP and Pydantic AI keep their functions.
TOOL_BODIES = ("func", "coroutine", "_run", "fn", "function")

_declared: set[ref[Definition]] = set()  # Not a WeakSet, which cannot be read while another thread adds to it.


def declare(definition: Definition) -> None:
    _declared.add(ref(definition, _declared.discard))


def declared() -> list[Definition]:
    """Return every effect of this process that is still in use, whether or not a graph lists it."""
    return [found for reference in _declared.copy() if (found := reference()) is not None]


def definition_of(thing: object) -> Definition | None:
    """Return the definition of an effect, or of a tool that was made from one."""
    for holder in (thing, *(getattr(thing, name, None) for name in TOOL_BODIES)):
        if isinstance(found := getattr(holder, MARK, None), Definition):
            return found
    return None


class Catalog:
    def __init__(self, definitions: Iterable[Definition] = ()) -> None:
        self._by_name: dict[str, Definition] = {}
        for definition in definitions:
            self.add(definition)

    def add(self, definition: Definition) -> None:
        known = self._by_name.setdefault(definition.name, definition)
        if not known.is_same_effect(definition):
            raise InvalidInput(
                f"Two effects are named {definition.name!r}: {known.origin} and {definition.origin}. They "
                "would share keys and results. Give one of them another name with effect(name=...).",
                code="duplicate_effect",
            )

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def find(self, effect: EffectRecord, *, importing: bool = True) -> Definition | None:
        """Return a row's definition, from those seen so far or from the import path that the row records."""
        reachable = importing or effect.origin.partition(":")[0] in sys.modules
        if effect.name not in self._by_name and reachable and "<locals>" not in effect.origin:
            try:
                found = definition_of(pkgutil.resolve_name(effect.origin))
            except Exception as error:
                log.debug("Cannot import the effect %s: %r", effect.origin, error)
                return None
            if found is not None and found.name == effect.name:
                self.add(found)
        return self._by_name.get(effect.name)
