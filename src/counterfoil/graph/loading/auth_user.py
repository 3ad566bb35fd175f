"""The caller of a server, as LangGraph's `BaseUser`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class User(Mapping[str, Any]):
    """Offers a user's fields as keys and as attributes. `original` is the object that authentication returned."""

    def __init__(self, fields: Mapping[str, Any], original: object = None) -> None:
        self._fields, self._original = fields, original

    @property
    def identity(self) -> str:
        return str(self["identity"])

    @property
    def display_name(self) -> str:
        return str(self.get("display_name", self.identity))

    @property
    def is_authenticated(self) -> bool:
        return True

    @property
    def permissions(self) -> Sequence[str]:
        return list(self.get("permissions", ()))

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self._original, name):
            return getattr(self._original, name)
        if not name.startswith("_") and name in self._fields:
            return self._fields[name]
        raise AttributeError(f"The user has no field {name!r}.")

    def __repr__(self) -> str:
        return f"User({self.identity!r})"  # Its other fields may be tokens.
