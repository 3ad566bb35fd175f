"""The server-sent events that the LangGraph SDK reads, made from a stream's parts."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langchain_core.messages import message_chunk_to_message, messages_from_dict
from pydantic_core import from_json
from sse_starlette import ServerSentEvent

from counterfoil.core.limits import MB
from counterfoil.core.stream import BEGAN, ENDED, FAILED, Deltas, Part
from counterfoil.graph.streaming import sdk_json

# Any other kind is its own name.
_NAMES = {
    BEGAN: "metadata",
    ENDED: "metadata",
    FAILED: "error",
    "waiting.updates": "updates",
    "waiting.values": "values",
    "messages.first": "messages/metadata",
    "messages.chunk": "messages/partial",
    "messages.whole": "messages/complete",
}


def event(name: str, data: bytes, id: int | None = None) -> bytes:
    return ServerSentEvent(data.decode(), event=name, id=None if id is None else str(id)).encode()


class Frames:
    """Encodes parts for one reader. Give it each SDK run from its start; it shows what is past the cursor."""

    def __init__(self, after: int, wants: Callable[[str], bool]) -> None:
        self._after, self._wants = after, wants
        self._deltas = Deltas()
        self._states: dict[str, bytes] = {}
        """By namespace, the latest state of the graph and of each subgraph of its present step."""
        self._replies: dict[str | None, Any] = {}

    def of(self, parts: Iterable[Part]) -> Iterator[bytes]:
        """Yield the events a megabyte at a time, since a small page can stand for many whole states."""
        chunk = bytearray()
        for part in parts:
            kind, bar, ns = part.kind.partition("|")
            name, data = _NAMES.get(kind, kind), self._deltas.unpack(part.kind, part.data)
            if not self._wants(name):
                continue
            payload = self._payload(part, kind, ns, data)
            if part.seq > self._after:
                chunk += event(
                    name + bar + ns, payload if type(payload) is bytes else sdk_json.dumps(payload), part.seq
                )
            if len(chunk) > MB:
                yield bytes(chunk)
                chunk.clear()
        if chunk:
            yield bytes(chunk)

    def _payload(self, part: Part, kind: str, ns: str, data: bytes) -> Any:
        if kind == BEGAN:
            self._states, self._replies = {}, {}
            return json.dumps({"run_id": part.leg_id, "attempt": 1}).encode()
        if kind == ENDED:
            return json.dumps({"status": "run_done", "run_id": part.leg_id}).encode()
        if kind == "values":
            if not ns:
                self._states.clear()
            self._states[ns] = data
        if kind == "waiting.values" and isinstance(state := from_json(self._states.get(ns, b"{}")), dict):
            return state | from_json(data)
        if kind.startswith("messages.") and isinstance(pair := from_json(data), list):  # Or it could not be encoded.
            return self._of_message(kind, *pair)
        return data

    def _of_message(self, kind: str, message: dict[str, Any], metadata: dict[str, Any]) -> Any:
        earlier = self._replies.pop(message["id"], None)
        if kind != "messages.chunk":
            return {message["id"]: {"metadata": metadata}} if kind == "messages.first" else [message]
        try:
            [chunk] = messages_from_dict([{"type": message["type"], "data": message}])
            self._replies[message["id"]] = whole = earlier + chunk if earlier else chunk
        except (TypeError, ValueError):  # LangChain does not know its class, or cannot add it.
            return [message]
        return [message_chunk_to_message(whole)]
