"""Stores values as bytes, in LangGraph's own format. Nothing is ever pickled or unpickled.

A message of plain data is stored as its fields instead. Each checkpoint writes out the whole conversation to see what
has changed in it, and LangGraph's way takes over ten times as long. So it does for a `Send`, which is stored as its
node and its argument.
"""

import hashlib
from collections.abc import Collection
from typing import Any

import ormsgpack
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import content_digest, too_large
from counterfoil.graph.execution import repeated_results

_MESSAGES: dict[bytes, type[BaseMessage]] = {
    b"human": HumanMessage,
    b"ai": AIMessage,
    b"tool": ToolMessage,
    b"system": SystemMessage,
}
_FORMS: dict[type, tuple[bytes, int]] = {it: (kind + b":", len(it.model_fields)) for kind, it in _MESSAGES.items()}
"""For each class of message, how its stored form begins and how many fields it has."""
_LISTED = {*_FORMS, Send}
# With these, whatever LangGraph's serializer would give back differently is an error.
_PLAIN_ONLY = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_SUBCLASS
    | ormsgpack.OPT_PASSTHROUGH_UUID
)


class Codec:
    def __init__(self, serde: SerializerProtocol | None = None) -> None:
        self.serde = serde or JsonPlusSerializer(pickle_fallback=False)

    @classmethod
    def allowing(cls, types: Collection[tuple[str, ...]] | None) -> "Codec":
        """Return a codec that, under LANGGRAPH_STRICT_MSGPACK, revives only these types."""
        serde = JsonPlusSerializer(pickle_fallback=False)
        return cls(serde.with_msgpack_allowlist(types) if types else serde)

    def dump(self, value: Any, what: str) -> bytes:
        if form := _FORMS.get(type(value)):
            fields = value.__dict__
            if len(fields) == form[1]:  # Otherwise it has a private attribute, which must not be stored.
                try:
                    return form[0] + ormsgpack.packb(fields | value.__pydantic_extra__, option=_PLAIN_ONLY)
                except ormsgpack.MsgpackEncodeError:
                    pass
        elif type(value) is Send and type(value.node) is str and getattr(value, "timeout", None) is None:
            return b"send:" + ormsgpack.packb([value.node, self.dump(value.arg, what)])
        elif type(value) is list and value and _LISTED.issuperset(map(type, value)):
            return b"messages:" + ormsgpack.packb([self.dump(item, what) for item in value])
        try:
            kind, data = self.serde.dumps_typed(value)
        except (TypeError, ValueError) as error:
            raise InvalidInput(
                f"{what} cannot be stored ({error}). Use JSON data, messages, dates, decimals, dataclasses "
                "or Pydantic models, and keep clients and connections out of it.",
                code="unstorable",
            ) from None
        return b"%b:%b" % (kind.encode(), data)

    def digest(self, value: Any, what: str, limit: int) -> str:
        """Return a value's digest. Refuse one that is too large or too deep, or that holds a secret."""

        def opaque(part: Any) -> str:
            return hashlib.sha256(self.dump(part, what)).hexdigest()

        return content_digest(value, what, limit, opaque)

    def pack(self, value: Any, what: str, limit: int) -> bytes:
        """Serialise a value that comes from outside the graph, and so is held to limits."""
        self.digest(value, what, limit)
        data = self.dump(value, what)
        if len(data) > limit:
            raise too_large(what, limit)
        return data

    def unpack(self, data: bytes) -> Any:
        kind, _, payload = data.partition(b":")
        if kind in _MESSAGES:
            return _message(_MESSAGES[kind], ormsgpack.unpackb(payload))
        if kind == b"messages":
            return [self.unpack(item) for item in ormsgpack.unpackb(payload)]
        if kind == b"send":
            node, argument = ormsgpack.unpackb(payload)
            return Send(node, self.unpack(argument))
        return self.serde.loads_typed((kind.decode(), payload))

    def for_repeat(self, result: Any, tool_call_id: str | None, *, is_own_thread: bool) -> Any:
        fit = repeated_results.for_its_own_thread if is_own_thread else repeated_results.for_another_thread
        return fit(result, tool_call_id)


def _message(kind: type[BaseMessage], fields: dict[str, Any]) -> BaseMessage:
    try:
        return kind(**fields)
    except Exception:  # It was changed in place, which checks nothing. LangGraph restores it unchecked too.
        return kind.model_construct(**fields)


CODEC = Codec()
