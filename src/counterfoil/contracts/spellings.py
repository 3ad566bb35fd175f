"""Field types that accept the other ways in which providers write a value."""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator
from pydantic_core import from_json

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return from_json(value.encode())  # Given text that is not Unicode, it would raise a TypeError.
    return [item.strip() for item in value.split(",") if item.strip()]


CommaList = Annotated[list[T], BeforeValidator(_as_list)]
"""A list that may also come as text: `"a, b"` or `'["a", "b"]'`. Its schema still asks for a list."""
