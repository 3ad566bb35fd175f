"""An app's effects by name, so that a row of the ledger can be traced back to its code."""

import logging
import pkgutil
import sys
from collections.abc import Iterable

from counterfoil.core.errors import InvalidInput
from counterfoil.gate.definition import Definition
from counterfoil.store.transaction import Row

log = logging.getLogger("counterfoil")

MARK = "__counterfoil_effect__"


def definition_of(thing: object) -> Definition | None:
    """Of an effect, or of a tool that was made from one."""
    for holder in (thing, *(getattr(thing, name, None) for name in ("func", "coroutine", "_run"))):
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

    def find(self, effect: Row, *, importing: bool = True) -> Definition | None:
        """Among those seen so far, or at the import path that the row records."""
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
