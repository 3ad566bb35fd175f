"""Holds an effect's options as they were given, and calls those that are functions of its arguments."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from inspect import Parameter
from string import Formatter
from typing import Any

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import Duration
from counterfoil.gate.declare.parameters import Parameters


@dataclass(frozen=True)
class Options:
    key: str | Callable[..., Any] | None
    name: str | None
    approve: bool | Callable[..., Any]
    role: str | None
    expires: Duration
    authorize: Callable[..., Any] | None
    lookup: Callable[..., Any] | None
    settle: Duration | None
    dedupe_window: Duration | None
    declines: type[Exception] | Collection[type[Exception]]
    timeout: Duration | None
    verify: Callable[..., Any] | None
    amount: str | float | Callable[..., Any] | None
    version: str | int | None
    editable: str | Collection[str] = ()
    summary: str | Callable[..., Any] | None = None
    undoes: Any = None
    """The `Definition` of the effect that it reverses."""


def names_in(template: str) -> list[str]:
    """Return the arguments that a key's format string reads. Raises `ValueError` if it is malformed."""
    return [re.split(r"[.\[]", field)[0] for _, field, _, _ in Formatter().parse(template) if field is not None]


class Rule:
    """Calls a user's function with only those arguments of an effect that it asks for."""

    def __init__(
        self, function: object, option: str, effect: str, parameters: Parameters, leading: tuple[str, ...] = ()
    ) -> None:
        if not callable(function):
            raise InvalidInput(f"`{option}` of the effect {effect!r} must be a function. Got {function!r:.80}.")
        self._function = function
        wanted = list(inspect.signature(function).parameters.values())
        positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        head, tail = wanted[: len(leading)], wanted[len(leading) :]
        if sum(parameter.kind in positional for parameter in head) < len(leading):
            raise InvalidInput(f"`{option}` of the effect {effect!r} must take the {leading[0]} first.")
        named = [p for p in tail if p.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)]
        if wanted and wanted[0].name == "self":
            raise InvalidInput(
                f"`{option}` of the effect {effect!r} is a method, and has no `self` in a class body. Declare the "
                f"effect in __init__ instead: self.{effect} = effect(..., {option}=self.method)(self._{effect})."
            )
        for parameter in named:
            if parameter.default is Parameter.empty and parameter.name not in parameters:
                raise InvalidInput(
                    f"`{option}` of the effect {effect!r} asks for {parameter.name!r}, which is not one of "
                    f"its arguments ({parameters})."
                )
        self.required = {parameter.name for parameter in named if parameter.default is Parameter.empty}
        self.takes_all = any(p.kind is Parameter.VAR_KEYWORD for p in tail)
        self._taken = {parameter.name for parameter in head}
        self._names = None if self.takes_all else {p.name for p in named}

    def __call__(self, arguments: Mapping[str, Any], *leading: Any) -> Any:
        names = arguments.keys() - self._taken if self._names is None else self._names
        return self._function(*leading, **{name: value for name, value in arguments.items() if name in names})
