"""Tracking which policy values a contract depends on.

The function that builds a model is given a view of the policy, which notes what is read. A validator or a check
reads later, and perhaps only for some data, so those reads cannot be waited for. They are found in its code:
`policy.a.b` counts all of `a.b`, and any other use of a view counts all of that view. Counting too much only changes a
hash that could have stayed. A view that escapes this, into a global say, refuses any read that was not counted.
"""

import dis
import gc
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from counterfoil.core.errors import InvalidInput
from counterfoil.policy.document import Policy
from counterfoil.policy.frozen import Section

Path = tuple[str, ...]

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_HANDING_DOWN = ("LOAD_CLOSURE", "MAKE_CELL")
_LIBRARIES = ("builtins", "abc", "enum", "typing", "pydantic", "pydantic_core", "counterfoil")


class Reads:
    def __init__(self, policy: Policy) -> None:
        self.view = View(self, (), policy)
        self._facts: dict[tuple[str, Path], Any] = {}
        self._is_frozen = False

    def covers(self, path: Path) -> bool:
        return any(("value", path[:length]) in self._facts for length in range(len(path) + 1))

    def note(self, kind: str, path: Path, fact: Any) -> None:
        if (kind, path) in self._facts or self.covers(path):
            return
        if self._is_frozen:
            raise InvalidInput(
                f"A contract read policy.{'.'.join(path)} after it was built, so its schema hash would not cover "
                "that. Read the value in the contract's own function.",
                code="late_policy_read",
            )
        self._facts[kind, path] = fact

    def adopt(self, other: "Reads") -> None:
        for (kind, path), fact in other._facts.items():
            self.note(kind, path, fact)

    def count_parameter(self, function: Callable[..., Any], name: str) -> None:
        """Count what `function` will read from the view that it is given as the parameter `name`."""
        self._count(self.view, function.__code__ if isinstance(function, FunctionType) else None, name)

    def count_held(self, *roots: object) -> None:
        """Count the views that these objects keep hold of."""
        seen: dict[int, object] = {}
        pending = list(roots)
        while pending:
            found = pending.pop()
            if id(found) in seen or _is_foreign(found):
                continue
            seen[id(found)] = found
            if type(found) is View:
                self._count(found, None, "")
            elif type(found) is FunctionType:
                pending += self._count_in_function(found)
            else:
                pending += gc.get_referents(found)

    def _count_in_function(self, function: FunctionType) -> list[object]:
        """Count a function's uses of views, and return what else it holds. Its globals would lead everywhere."""
        code = function.__code__
        held: list[object] = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            for content in gc.get_referents(cell):  # An empty cell has none.
                if type(content) is View:
                    self._count(content, code, name)
                else:
                    held.append(content)
        if _asks_for_the_current_policy(code):
            self._count(self.view, None, "")
        return held

    def _count(self, view: "View", code: CodeType | None, name: str) -> None:
        if view._reads is not self:  # That of a contract which this one builds on, whose reads it has adopted.
            return
        for steps in [()] if code is None else _uses(code, name):
            if (reached := view._follow(steps)) is not None:
                reached._whole()

    def freeze(self) -> list[Any]:
        """Refuse further reads, and return those so far, in an order that does not depend on the order of reading."""
        self._is_frozen = True
        return [
            [kind, path, self._facts[kind, path]]
            for kind, path in sorted(self._facts)
            if not any(self.covers(path[:length]) for length in range(len(path) + (kind != "value")))
        ]


class View(Mapping[str, Any]):
    """A section that notes what is read. Not a dict, since code written in C would read one unseen."""

    def __init__(self, reads: Reads, path: Path, section: Section) -> None:
        self._reads, self._path, self._section = reads, path, section

    def _whole(self) -> Section:
        self._reads.note("value", self._path, self._section)
        return self._section

    def _follow(self, steps: Path) -> "View | None":
        """Follow a path for as long as it names sections. Return None if it ends in a value, or in nothing."""
        view = self
        for step in steps:
            if hasattr(Section, step) or (not view._path and step == "hash"):
                return view
            if step not in view:
                return None
            if not isinstance(view._section[step], Section):
                _ = view[step]
                return None
            view = View(view._reads, (*view._path, step), view._section[step])
        return view

    def __contains__(self, key: object) -> bool:
        if isinstance(key, str):
            self._reads.note("has", (*self._path, key), key in self._section)
        return key in self._section

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        path, value = (*self._path, key), self._section[key]
        if isinstance(value, Section) and not self._reads.covers(path):
            return View(self._reads, path, value)
        self._reads.note("value", path, value)
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_reads", "_path", "_section"):
            raise AttributeError(name)
        if not self._path and name == "mode":
            raise InvalidInput(
                "A contract cannot read policy.mode: modes with the same values share one model. Put what differs "
                "between them in a section.",
                code="bad_contract",
            )
        if not self._path and name == "hash":
            return self._whole().hash
        if hasattr(Section, name):
            return getattr(self._whole(), name)
        return self[name] if name in self else getattr(self._section, name)

    def __bool__(self) -> bool:
        self._reads.note("filled", self._path, bool(self._section))
        return bool(self._section)

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def __repr__(self) -> str:
        return repr(self._whole())

    def __reduce__(self) -> tuple[Any, ...]:
        return self._whole().__reduce__()


def _is_foreign(found: object) -> bool:
    kind = type(found)  # Not isinstance, which would run a proxy's own code.
    if issubclass(kind, type):
        return str(getattr(found, "__module__", "")).partition(".")[0] in _LIBRARIES
    is_ours = kind is not View and str(kind.__module__).startswith("counterfoil.")
    return is_ours or issubclass(kind, ModuleType | FrameType)


def _inner(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def _asks_for_the_current_policy(code: CodeType) -> bool:
    asks = "policy" in code.co_names and "current" in (*code.co_names, *code.co_freevars)
    return asks or any(map(_asks_for_the_current_policy, _inner(code)))


def _uses(code: CodeType, name: str) -> Iterator[Path]:
    """Yield, for each mention of a variable, the attributes and constant keys that follow it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        # From Python 3.13 one instruction can name two variables, of which the second ends up on top.
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opcode not in (*dis.haslocal, *dis.hasfree) or step.opname in _HANDING_DOWN or name not in names:
            continue
        is_on_top = names.index(name) == len(names) - 1 and any(load in step.opname for load in _LOADS)
        yield tuple(_chain(steps[index + 1 :])) if is_on_top else ()
    for inner in _inner(code):
        if name in inner.co_freevars:
            yield from _uses(inner, name)


def _chain(following: list[dis.Instruction]) -> Iterator[str]:
    steps = takewhile(lambda step: not step.is_jump_target, following)
    for step in steps:
        if step.opname not in _ATTRIBUTE:
            after = next(steps, None)
            is_key = after is not None and (after.opname == "BINARY_SUBSCR" or after.argrepr == "[]")
            if step.opname != "LOAD_CONST" or not isinstance(step.argval, str) or not is_key:
                return
        yield step.argval
