"""Converts an effect's result for the ledger, and back to its declared type."""

import json
from contextlib import suppress
from typing import Any, Protocol

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import as_json
from counterfoil.gate.declare.parameters import summarise
from counterfoil.store.effects.ledger import Receipt

# In place of the packed form: the call succeeded, but its result could not be kept.
_LOST = b""


class Codec(Protocol):
    """Stores results that are more than JSON, such as a LangGraph `Command`, in the host's own format."""

    def pack(self, value: Any, what: str, limit: int) -> bytes: ...

    def unpack(self, data: bytes) -> Any: ...

    def for_repeat(self, result: Any, tool_call_id: str | None, *, is_own_thread: bool) -> Any:
        """Return a stored result as a later call's, without whatever belongs to the call that was first."""


class ResultType:
    def __init__(self, hint: Any = Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(Any)
        self._is_none = hint is type(None)
        if not self._is_none:  # Nobody uses what such a function returns, so nothing can be wrong with it.
            with suppress(PydanticUserError):  # A type that Pydantic cannot check is stored unchecked.
                self._adapter = TypeAdapter(hint)

    def check(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value, by_name=True)
        except ValidationError as error:
            raise InvalidInput(f"The result is not of its declared type ({summarise(error)}).") from None

    def schema(self) -> dict[str, Any]:
        return self._adapter.json_schema(by_alias=False)

    def schema_for_people(self) -> dict[str, Any] | None:
        """Return the schema of what an operator has to give as the result, or None if its type has no JSON form."""
        try:
            return {"type": "null"} if self._is_none else self.schema()
        except PydanticUserError:
            return None

    def _from_json(self, data: Any) -> Any:
        return self._adapter.validate_json(json.dumps(data), by_alias=False, by_name=True)

    def store(self, value: Any, codec: Codec, flaw: str | None = None) -> Receipt:
        """Return a result's stored form. This never raises: the action has happened, whatever its result is like."""
        data = None
        try:
            try:
                data = as_json(value, "The result", limits.VALUE_BYTES)
            except InvalidInput as error:
                if error.code != "unstorable":
                    raise
            else:
                with suppress(Exception):
                    if self._from_json(data) == value:
                        return Receipt(data, None, flaw)
            packed = codec.pack([isinstance(value, tuple), value], "The result", limits.VALUE_BYTES)
        except InvalidInput as error:
            return Receipt(None, _LOST, error.message)
        return Receipt(data, packed, flaw)

    def load(self, data: Any, packed: bytes | None, codec: Codec) -> Any:
        if packed == _LOST:
            raise InvalidInput("The result could not be stored.")
        if packed is None:
            with suppress(ValidationError):
                return self._from_json(data)
            return self.check(data)
        was_tuple, value = codec.unpack(packed)
        return self.check(tuple(value) if was_tuple and isinstance(value, list) else value)
