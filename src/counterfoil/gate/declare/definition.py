"""Holds an effect's declaration, and refuses every mistake in it that can be seen at import time."""

import inspect
import itertools
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NamedTuple

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.core.keys import Key
from counterfoil.core.principal import Principal, require_deciding_role
from counterfoil.core.values import as_json, checked_name, seconds
from counterfoil.gate.concurrency import outcome_of
from counterfoil.gate.current import is_in_run, run_id_here
from counterfoil.gate.declare import business_key
from counterfoil.gate.declare.options import Options, Rule, names_in
from counterfoil.gate.declare.parameters import IsInjected, Parameters, type_hints
from counterfoil.gate.declare.results import Codec, ResultType
from counterfoil.gate.declare.summary import Writer, written
from counterfoil.store.effects.ledger import Receipt

Loop = AbstractEventLoop | None

_numbers = itertools.count()


class Body(NamedTuple):
    function: Callable[..., Any]
    parameters: Parameters


class Definition:
    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        is_injected: IsInjected,
        hidden: Collection[str] = (),
        *,
        parameters: Parameters | None = None,
    ) -> None:
        plain = inspect.unwrap(function)
        if not inspect.isroutine(function) or inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise InvalidInput(
                f"An effect must be a function, a method or a LangChain tool that returns one result. "
                f"Got {function!r:.80}."
            )
        if options.name is None and function.__name__ == "<lambda>":
            raise InvalidInput("A lambda has no name for the ledger. Pass name=... to effect().")
        self.name = checked_name(options.name or function.__name__, "An effect's name")
        self.origin = f"{function.__module__}:{function.__qualname__}"
        self._function = function if inspect.ismethod(function) or hasattr(function, "__signature__") else plain
        self.is_transient = is_in_run() and ("<locals>" in self.origin or inspect.ismethod(function))
        """Whether a node made it for one call, so that what it closes over says nothing about any other call."""
        self.made_in = run_id_here() if self.is_transient else None
        self.number = next(_numbers)
        self.parameters = parameters or Parameters(function, self.name, is_injected, hidden)
        self.body = Body(function, self.parameters)
        self.undoes: Definition | None = options.undoes
        self.undo: Definition | None = None
        self.tool_name: str | None = None
        """The name of the tool that it is, by which a policy's rule may know it."""

        self.is_keyed = options.key is not None
        self.key_template = options.key if isinstance(options.key, str) else None
        self._key = self._template(options.key) if isinstance(options.key, str) else self._rule(options, "key")
        business_key.require_steady(options.key, self.name)
        self._approve = options.approve if isinstance(options.approve, bool) else self._rule(options, "approve")
        self._authorize = self._rule(options, "authorize", "principal")
        self.has_authorize = self._authorize is not None
        self._verify = self._rule(options, "verify", "result")
        self._amount, self.has_amount = self._amount_rule(options), options.amount is not None
        self.editable = self._editable(options)
        self._summary = self._summary_writer(options)
        self.lookup = self._rule(options, "lookup")
        self.role = None if options.role is None else checked_name(options.role, "`role`")
        require_deciding_role(self.role, f"The `role` of {self.name}")
        self.version = None if options.version is None else checked_name(str(options.version), "`version`")
        self.expires = seconds(options.expires, "`expires`")
        self.settle = _optional_seconds(options, "settle")
        self.timeout = _optional_seconds(options, "timeout")
        self.declines = self._exception_types(options.declines)
        # A resend has to arrive inside the window, not merely leave inside it.
        window = _optional_seconds(options, "dedupe_window")
        self.resend_window = window and window - min(self.timeout or 30, window / 2)
        if self.settle and not self.lookup:
            raise InvalidInput(f"The effect {self.name!r} has `settle`, which needs a `lookup` to ask first.")
        if self.undoes is not None:
            self._require_fit(self.undoes)
            self.undoes.undo = self

    @cached_property
    def result(self) -> ResultType:
        """Return the result's type. It is read at first use, since a method's annotation may name its own class."""
        try:
            return ResultType(type_hints(self._function, ["return"]).get("return", Any))
        except (NameError, TypeError):  # Imported only for the type checker.
            return ResultType()

    def is_same_effect(self, other: "Definition") -> bool:
        """Return whether both are one effect. A factory, or a method of several objects, makes several of one `def`."""
        if self is other:
            return True
        if (self.origin, _line(self._function)) != (other.origin, _line(other._function)):
            return False
        return self.is_transient or other.is_transient or _bound_to(self._function) == _bound_to(other._function)

    def _rule(self, options: Options, option: str, *leading: str) -> Rule | None:
        function = getattr(options, option)
        return None if function is None else Rule(function, option, self.name, self.parameters, leading)

    def _require_argument(self, name: str, named_by: str) -> None:
        if name not in self.parameters:
            raise InvalidInput(
                f"{named_by} names {name!r}, which is not an argument of the effect {self.name!r} ({self.parameters})."
            )

    def _names_in(self, template: str, what: str) -> list[str]:
        try:
            names = names_in(template)
        except ValueError as error:
            raise InvalidInput(f"The {what} {template!r} of the effect {self.name!r} is malformed: {error}.") from None
        for name in names:
            self._require_argument(name, f"The {what} {template!r}")
        return names

    def _summary_writer(self, options: Options) -> Writer | None:
        if not isinstance(options.summary, str):
            return self._rule(options, "summary")
        self._names_in(options.summary, "summary")
        return options.summary.format_map

    def _editable(self, options: Options) -> tuple[str, ...]:
        names = [options.editable] if isinstance(options.editable, str) else options.editable
        if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
            raise InvalidInput(f'`editable` of the effect {self.name!r} must list arguments, as in editable=["cents"].')
        for name in names:
            self._require_argument(name, "`editable`")
            if isinstance(options.key, str) and f"{{{name}}}" in options.key:
                raise InvalidInput(
                    f"{name!r} is part of the key of the effect {self.name!r}, so it cannot be `editable`: with "
                    "another value it would be another action."
                )
        return tuple(sorted(names) if isinstance(names, Set) else dict.fromkeys(names))

    def _template(self, template: str) -> Callable[[Mapping[str, Any]], str]:
        names = self._names_in(template, "key")
        for name in names:
            if f"{{{name}}}" in template and (kind := self.parameters.opaque.get(name)):
                raise InvalidInput(
                    f"The key {template!r} of the effect {self.name!r} spells a {kind.__name__}, which has no "
                    f"stable form. {business_key.CURE}",
                    code=business_key.UNSTABLE,
                )
        if not names and (not template or template in self.parameters):
            raise InvalidInput(
                f"The key {template!r} would make every call of the effect {self.name!r} the same action. "
                f'Put an argument in braces, as in key="{{{template or "order_id"}}}".'
            )
        return template.format_map

    def _amount_rule(self, options: Options) -> Callable[[Mapping[str, Any]], Any] | None:
        amount = options.amount
        if amount is None or callable(amount):
            return self._rule(options, "amount")
        if not isinstance(amount, str):
            return lambda _: amount
        self._require_argument(amount, "`amount`")
        return lambda arguments: arguments[amount]

    def _require_fit(self, original: "Definition") -> None:
        """Refuse an undo that could not find its original, or be filled from it."""
        ours, theirs = repr(self.name), repr(original.name)
        if original.undoes is not None:
            why = f"{theirs} is itself an undo. To do {original.undoes.name!r} again, call it: its key is free"
        elif self.name == original.name:
            why = "they have one name. Give one of them another with effect(name=...)"
        elif original.undo is not None and original.undo.name != self.name:
            why = (
                f"{original.undo.name!r} already does, and undo() could not choose. Make the choice in one undo's body"
            )
        elif self.is_transient and not original.is_transient:
            why = f"it is declared during a run, and every run shares {theirs}. Declare the two side by side"
        elif not (self.is_keyed and original.is_keyed):
            why = 'an undo finds its original by their key. In place of key=None, give both one such as "{order_id}"'
        elif None not in (self.key_template, original.key_template) and self.key_template != original.key_template:
            why = f"an undo finds its original by their key. Give both key={original.key_template!r}"
        elif shared := [name for name in self.editable if name in original.parameters]:
            why = f"its {shared[0]!r} has to be what that effect was sent with, so it cannot be `editable`"
        elif missing := [name for name in self.parameters.required if name not in original.parameters]:
            why = (
                f"its parameter {missing[0]!r} is not one of that effect's ({original.parameters}), from which undo() "
                "fills it. Give it a default, or read what it needs from current().undoing"
            )
        else:
            return
        raise InvalidInput(f"The effect {ours} cannot undo {theirs}: {why}.")

    def _exception_types(self, declines: Any) -> tuple[type[Exception], ...]:
        types = tuple(declines) if isinstance(declines, list | tuple | set | frozenset) else (declines,)
        are_types = all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types)
        if not are_types or issubclass(TimeoutError, types) or issubclass(ConnectionResetError, types):
            raise InvalidInput(
                f"`declines` of the effect {self.name!r} must list exception types that mean the service said "
                "no. One such as OSError is too wide: a lost reply would count as a refusal."
            )
        return types

    def key(self, arguments: Mapping[str, Any], stored: Mapping[str, Any], loop: Loop) -> Key | None:
        if (spell := self._key) is None:
            return None
        return business_key.key_of(lambda values: outcome_of(spell(values), loop), arguments, stored)

    def amount(self, arguments: Mapping[str, Any], loop: Loop) -> Any:
        return self._amount and as_json(outcome_of(self._amount(arguments), loop), "The amount", limits.KB)

    def summary(self, arguments: Mapping[str, Any], loop: Loop) -> str | None:
        return None if self._summary is None else written(self._summary, deepcopy(arguments), self.name, loop)

    def validate_edit(self, stored: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        return self.parameters.validate_edit(stored, names)

    def approval_reason(self, arguments: Mapping[str, Any], loop: Loop) -> str | None:
        """Return why the call needs approval, or None. A rule that raises, or returns nothing, asks a person."""
        if not isinstance(self._approve, Rule):
            return "This action always needs approval." if self._approve else None
        try:
            wanted = outcome_of(self._approve(arguments), loop)
            return "These values need approval." if wanted or wanted is None else None
        except Exception as error:
            return f"Its `approve` rule could not be evaluated ({describe(error)})."

    def allows(self, principal: Principal, arguments: Mapping[str, Any], loop: Loop) -> bool:
        return self._authorize is None or bool(outcome_of(self._authorize(arguments, principal), loop))

    def can_authorize(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether `authorize` has all that it may read among these, which are some of the arguments."""
        rule = self._authorize
        return rule is None or arguments.keys() >= (set(self.parameters.required) if rule.takes_all else rule.required)

    def flaw_in(self, result: Any, arguments: Mapping[str, Any], loop: Loop) -> str | None:
        try:
            if self._verify is None or outcome_of(self._verify(arguments, result), loop):
                return None
        except Exception as error:
            return f"`verify` raised {describe(error)}"
        return "The result did not pass `verify`."

    def as_result(self, given: Any) -> Any:
        """Convert the result that an eval's case gives into what the body would return."""
        return given

    def receipt(self, value: Any, arguments: Mapping[str, Any], codec: Codec, loop: Loop) -> Receipt:
        try:
            value = self.result.check(value)
        except Exception as error:
            return ResultType().store(value, codec, describe(error))
        return self.result.store(value, codec, self.flaw_in(value, arguments, loop))


def _line(function: Callable[..., Any]) -> int:
    return getattr(getattr(function, "__code__", None), "co_firstlineno", 0)


def _bound_to(function: Callable[..., Any]) -> list[Any]:
    """Return a function's `self` and closure values, with any function among them reduced to its code."""
    values = [getattr(function, "__self__", None)]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    return [_comparable(value) for value in values]


def _comparable(value: Any) -> Any:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return value.__code__ if inspect.isfunction(value) else value


def _optional_seconds(options: Options, option: str) -> float | None:
    value = getattr(options, option)
    return None if value is None else seconds(value, f"`{option}`")
