"""Finds an effect's arguments, validates them, and restores them from the ledger."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from inspect import Parameter
from types import NoneType, SimpleNamespace
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError, create_model

from counterfoil.core.errors import InvalidInput

IsInjected = Callable[[str, Any], bool]

_IMMUTABLE = {str, int, float, bool, NoneType, Decimal}
_CONFIG = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="base64")


def type_hints(function: Callable[..., Any], names: Collection[str]) -> dict[str, Any]:
    """Resolve only the named annotations, so that one which cannot be resolved does not spoil the others."""
    wanted = {name: hint for name, hint in getattr(function, "__annotations__", {}).items() if name in names}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(SimpleNamespace(__annotations__=wanted), scope, include_extras=True)


def _checkable(hint: Any) -> Any:
    """Return the hint, or `Any` if Pydantic cannot check it, as with `typing.TypedDict` before Python 3.12."""
    try:
        TypeAdapter(list[hint], config=_CONFIG)
    except PydanticUserError:
        return Any
    return hint


def summarise(error: ValidationError, names: Mapping[str, str] | None = None) -> str:
    """Describe a validation error without the offending values, which may be large or private."""
    lines = []
    for item in error.errors()[:10]:
        where = ".".join((names or {}).get(str(part), str(part)) for part in item["loc"])
        lines.append(f"{where}: {item['msg']}" if where else item["msg"])
    return "; ".join(lines)


@dataclass(frozen=True)
class Given:
    arguments: dict[str, Any]
    injected: dict[str, Any]

    def copy(self) -> "Given":
        """Return a copy for user code, which could otherwise change in place what is sent next."""
        is_flat = _IMMUTABLE.issuperset(map(type, self.arguments.values()))
        return Given(dict(self.arguments) if is_flat else deepcopy(self.arguments), self.injected)


class Parameters:
    """Validates calls. Injected parameters and `self` are passed through, but never stored, compared or shown."""

    def __init__(
        self, function: Callable[..., Any], name: str, is_injected: IsInjected, hidden: Collection[str] = ()
    ) -> None:
        self._signature = inspect.signature(function)
        self._injected = set(hidden)
        self._rest: str | None = None
        self.opaque: dict[str, type] = {}
        """The parameters whose class prints as an address in memory."""
        self._schemas: set[type[BaseModel]] = set()
        try:
            hints = type_hints(function, self._signature.parameters)
        except (NameError, TypeError) as error:
            raise InvalidInput(
                f"The parameters of the effect {name!r} cannot be read: {error}. Define or import their types "
                "above it, outside `if TYPE_CHECKING`."
            ) from error
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(self._signature.parameters.values()):
            hint = hints.get(parameter.name, Any)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                raise InvalidInput(
                    f"The effect {name!r} takes *{parameter.name}. Name its parameters, so that an approver "
                    "can see what each one is."
                )
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._rest = parameter.name
            elif (index == 0 and parameter.name in ("self", "cls")) or any(
                is_injected(parameter.name, kind) for kind in (hint, type(parameter.default))
            ):
                self._injected.add(parameter.name)
            elif parameter.name not in self._injected:
                if _holds_secret(hint, set()):
                    raise InvalidInput(
                        f"The parameter {parameter.name!r} of the effect {name!r} is a secret, and arguments "
                        "are stored and shown. Read the secret inside the body instead.",
                        code="secret",
                    )
                if _is_opaque(hint):
                    self.opaque[parameter.name] = hint
                fields[parameter.name] = (
                    _checkable(hint),
                    ... if parameter.default is Parameter.empty else parameter.default,
                )
        # Pydantic reserves names such as `schema` and `copy`, which a function is free to use.
        self._fields = {name: f"field{index}" for index, name in enumerate(fields)}
        self._model: type[BaseModel] = create_model(
            "Arguments", __config__=_CONFIG, **{self._fields[name]: spec for name, spec in fields.items()}
        )

    def __contains__(self, name: str) -> bool:
        return name in self._fields or (self._rest is not None and name not in self._injected)

    @property
    def required(self) -> list[str]:
        return self._without_default(self._fields)

    @property
    def required_injected(self) -> list[str]:
        return self._without_default(self._injected)

    def _without_default(self, names: Collection[str]) -> list[str]:
        return [name for name, it in self._signature.parameters.items() if name in names and it.default is it.empty]

    def __str__(self) -> str:
        return ", ".join(self._fields) or "none"

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given:
        """Validate a call, filling in its defaults."""
        try:
            values = dict(self._signature.bind_partial(*args, **kwargs).arguments)
        except TypeError as error:
            raise InvalidInput(str(error)) from None
        values.update(values.pop(self._rest, {}) if self._rest else {})
        injected = {name: values.pop(name) for name in self._injected if name in values}
        return Given(self._validate(values, stored=False), injected)

    def restore(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Convert the ledger's JSON back into typed arguments."""
        return self._validate(stored, stored=True)

    def json_schemas(self, names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Return a JSON Schema for each of the named arguments whose type has one."""
        found = {}
        for name in filter(self._fields.__contains__, names):
            field = self._model.model_fields[self._fields[name]]
            with suppress(PydanticUserError):
                schema = TypeAdapter(field.rebuild_annotation()).json_schema(by_alias=False)
                found[name] = schema | ({"description": field.description} if field.description else {})
        return found

    def add_schema(self, schema: object) -> None:
        """Note the model with which a tool validates its calls. An approver's values do not come through the tool."""
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            self._schemas = {*self._schemas, schema}

    def validate_edit(self, stored: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        """Return the named arguments, typed, from JSON that an approver has changed."""
        typed = self.restore(stored)
        for schema in self._schemas:
            try:
                checked = schema.model_validate(typed, by_alias=True, by_name=True)
            except ValidationError as error:
                if any(it["type"] != "missing" for it in error.errors()):  # Injected parameters are missing.
                    raise InvalidInput(summarise(error)) from None
            else:
                typed |= self._validate(typed | {name: value for name, value in checked if name in names}, stored=False)
        return {name: typed[name] for name in names}

    def _validate(self, values: dict[str, Any], *, stored: bool) -> dict[str, Any]:
        # A default need not be of its own type, as in `note: str = None`, so it is left to be filled in again.
        given = {name: value for name, value in values.items() if name in self._fields}
        defaults = {name for name in given if given[name] is None is self._signature.parameters[name].default}
        known = {self._fields[name]: value for name, value in given.items() if name not in defaults}
        try:
            if stored:
                model = self._model.model_validate_json(json.dumps(known), by_alias=False, by_name=True)
            else:
                model = self._model.model_validate(known, by_alias=True, by_name=True)
        except ValidationError as error:
            raise InvalidInput(summarise(error, {f: name for name, f in self._fields.items()})) from None
        rest = {name: value for name, value in values.items() if name not in self._fields} if self._rest else {}
        return {**{name: getattr(model, field) for name, field in self._fields.items()}, **rest}

    def call(self, function: Callable[..., Any], given: Given) -> Any:
        values = {**given.arguments, **given.injected}
        positional = [
            values.pop(name)
            for name, parameter in self._signature.parameters.items()
            if parameter.kind is Parameter.POSITIONAL_ONLY
        ]
        return function(*positional, **values)


def _is_opaque(hint: Any) -> bool:
    is_concrete = type(hint) is type and hint is not object and not hint.__subclasses__()
    return is_concrete and hint.__repr__ is object.__repr__ and hint.__str__ is object.__str__


def _holds_secret(hint: Any, seen: set[type]) -> bool:
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        if hint in seen:
            return False
        seen.add(hint)
        return any(_holds_secret(field.annotation, seen) for field in hint.model_fields.values())
    return hasattr(hint, "get_secret_value") or any(_holds_secret(part, seen) for part in get_args(hint))
