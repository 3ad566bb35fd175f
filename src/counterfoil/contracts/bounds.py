"""Refusing data that is too large or too deep, and validating model instances again.

Walking a dict costs more than validating it, even in C. So where the schema bounds the depth, data goes to a copy of
the validator that has the limits built in. Anything else is walked first.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any, cast

from pydantic import BaseModel, RootModel
from pydantic_core import SchemaValidator

from counterfoil.contracts.verdict import Flaw
from counterfoil.core import limits

# As much as a run's input, so that an image fits.
SIZE = limits.INPUT_BYTES
TOO_LARGE = Flaw("", f"It is larger than {SIZE // limits.MB} MB.", "too_large")
TOO_DEEP = Flaw("", f"It is nested more than {limits.DEPTH} levels deep.", "too_deep")

_UNCHECKED = ("any", "json", "function-plain", "is-instance")
_NOT_SCHEMAS = ("metadata", "serialization", "default", "expected", "members", "config", "custom_error_context")
_ITEMS = 1_000_000  # About as many as fit in `SIZE`.
_LONGEST = {"str": SIZE, "bytes": SIZE, **dict.fromkeys(("list", "tuple", "set", "frozenset", "dict"), _ITEMS)}


class OutOfBounds(Exception):
    def __init__(self, flaw: Flaw) -> None:
        self.flaw = flaw


def unpacked(data: Any) -> Any:
    """Return a copy with every model taken apart. Pydantic would trust an instance, even one that has been changed."""
    size = 0

    def walk(value: Any, depth: int) -> Any:
        nonlocal size
        size += SIZE // _ITEMS + (len(value) if isinstance(value, str | bytes | bytearray) else 0)
        if size > SIZE or depth > limits.DEPTH:
            raise OutOfBounds(TOO_LARGE if size > SIZE else TOO_DEEP)
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, RootModel):
            return walk(value.root, depth + 1)
        if isinstance(value, BaseModel):
            value = dict(BaseModel.__iter__(value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        if isinstance(value, Mapping):
            size += sum(len(key) for key in value if isinstance(key, str))
            return {key: walk(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = [walk(item, depth + 1) for item in value]
            return items if isinstance(value, list) else tuple(items) if isinstance(value, tuple) else value
        return value

    return walk(data, 0)


def wary_validator(model: type[BaseModel]) -> SchemaValidator | None:
    """Copy the model's validator so that it limits every length, takes fields' own names, and checks instances too."""

    def wary(part: Any) -> Any:
        if type(part) in (list, tuple):
            return type(part)(map(wary, part))
        if not isinstance(part, dict):
            return part
        if not isinstance(kind := part.get("type"), str):
            return {key: wary(each) for key, each in part.items()}
        copy = {key: each if key in _NOT_SCHEMAS else wary(each) for key, each in part.items()}
        if kind in _LONGEST:
            copy.setdefault("max_length", _LONGEST[kind])
        if kind in ("model", "dataclass", "typed-dict"):
            copy["config"] = {**copy.get("config", {}), "validate_by_name": True}
        return {**copy, "revalidate_instances": "always"} if kind in ("model", "dataclass") else copy

    schema = model.__pydantic_core_schema__
    if "str_max_length" in repr(schema):  # In a model's config, which a limit on a field would override.
        return None
    try:  # Without the flag, each model's own validator would be used in place of its schema.
        return cast(Any, SchemaValidator)(wary(schema), _use_prebuilt=False)  # type: ignore[no-any-return]
    except TypeError:
        return None


def takes_any_depth(model: type[BaseModel]) -> bool:
    """Return whether the schema accepts data of any depth. Most do not, and then the data need not be walked."""
    schema: Any = model.__pydantic_core_schema__
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    flat: set[str] = set()

    def is_open(part: Any, within: tuple[str, ...]) -> bool:
        if isinstance(part, list | tuple):
            return any(is_open(each, within) for each in part)
        if not isinstance(part, dict):
            return False
        if isinstance(kind := part.get("type"), str):
            if kind == "definition-ref" and (ref := part["schema_ref"]) not in flat:
                if ref in within or ref not in definitions or is_open(definitions[ref], (*within, ref)):
                    return True
                flat.add(ref)
            if kind in _UNCHECKED or "allow" in (part.get("extra_behavior"), _extra_fields(part)):
                return True
            part = {key: each for key, each in part.items() if key not in _NOT_SCHEMAS}
        return is_open(list(part.values()), within)

    return is_open(schema, ())


def _extra_fields(schema: dict[str, Any]) -> Any:
    return schema.get("config", {}).get("extra_fields_behavior")
