"""Values as bytes, in LangGraph's own format. Nothing is ever pickled or unpickled."""

import hashlib
from collections.abc import Collection
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import content_digest, too_large


class Codec:
    def __init__(self, serde: SerializerProtocol | None = None) -> None:
        self.serde = serde or JsonPlusSerializer(pickle_fallback=False)

    @classmethod
    def allowing(cls, types: Collection[tuple[str, ...]] | None) -> "Codec":
        """With LANGGRAPH_STRICT_MSGPACK, only the types that a graph's schemas name are revived."""
        serde = JsonPlusSerializer(pickle_fallback=False)
        return cls(serde.with_msgpack_allowlist(types) if types else serde)

    def dump(self, value: Any, what: str) -> bytes:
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
        """Also refuses a value that is too large or too deep, or that holds a secret."""

        def opaque(part: Any) -> str:
            return hashlib.sha256(self.dump(part, what)).hexdigest()

        return content_digest(value, what, limit, opaque)

    def pack(self, value: Any, what: str, limit: int) -> bytes:
        """For what comes from outside the graph, and so has limits."""
        self.digest(value, what, limit)
        data = self.dump(value, what)
        if len(data) > limit:
            raise too_large(what, limit)
        return data

    def unpack(self, data: bytes) -> Any:
        kind, _, payload = data.partition(b":")
        return self.serde.loads_typed((kind.decode(), payload))


CODEC = Codec()
