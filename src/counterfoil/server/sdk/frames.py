"""The server-sent events that the LangGraph SDK reads, made from a stream's parts."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from langchain_core.messages import AIMessageChunk, BaseMessage, message_chunk_to_message, messages_from_dict
from pydantic_core import from_json

from counterfoil.core.limits import MB
from counterfoil.core.stream import BEGAN, ENDED, FAILED, TOKENS, Deltas, Part
from counterfoil.core.tokens import Token, TokenCursor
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
# Each `messages/partial` has its whole reply so far. Past this many, a reader who is behind gets only the latest.
_PARTIALS = 1000


def event(name: str, data: bytes, id: int | str | None = None) -> bytes:
    """Encode an event. `data` is compact JSON, and so one line. A name can hold a node's, which may be any text."""
    head = "" if id is None else f"id: {id}\r\n"
    return b"%bevent: %b\r\ndata: %b\r\n\r\n" % (head.encode(), name.encode().translate(None, b"\r\n"), data)


class Cursor(NamedTuple):
    """An event's id. A part's is its `seq`. A token's is that of the part before it, a dash, and its own number.

    So the id of a token that was never stored still has its place: before whatever part came next.
    """

    seq: int
    token: int = 0

    @classmethod
    def of(cls, id: str) -> "Cursor | None":
        if id == "-" or re.fullmatch("-[0-9]+", id):  # How LangGraph's server is asked for everything.
            return cls(0)
        found = re.fullmatch("([0-9]{1,18})(?:-([0-9]{1,18}))?", id)
        return found and cls(*map(int, found.groups("0")))


@dataclass
class _Reply:
    """A message's chunks, which are added up only when the sum is sent."""

    chunks: list[Any] = field(default_factory=list)
    count: int = 0

    def whole(self) -> BaseMessage:
        first, *rest = self.chunks
        is_ai = all(isinstance(it, AIMessageChunk) for it in self.chunks)
        self.chunks = [first + rest if rest and is_ai else reduce(add, rest, first)]
        return message_chunk_to_message(self.chunks[0])


class Frames:
    """Encodes parts for one reader. Give it each SDK run from its start; it shows what is past the cursor."""

    def __init__(self, after: Cursor, wants: Callable[[str], bool]) -> None:
        self._after, self._wants = after, wants
        self._deltas, self._tokens = Deltas(), TokenCursor()
        self._part = Part("", "")
        """The last part that was not a row of tokens."""
        self._states: dict[str, bytes] = {}
        """By namespace, the latest state of the graph and of each subgraph of its present step."""
        self._replies: dict[str | None, _Reply] = {}

    def of(self, parts: Iterable[Part], handed: deque[Token] | None = None) -> Iterator[bytes]:
        """Yield the events of these parts, and then of the tokens from memory that follow them.

        They come a megabyte at a time, since a small page can stand for many whole states.
        """
        chunk = bytearray()
        for frame in self._frames(parts, handed):
            chunk += frame
            if len(chunk) > MB:
                yield bytes(chunk)
                chunk.clear()
        if chunk:
            yield bytes(chunk)

    def _frames(self, parts: Iterable[Part], handed: deque[Token] | None) -> Iterator[bytes]:
        for part in parts:
            if part.kind == TOKENS:
                yield from self._of_tokens([*self._tokens.from_row(part.data)], is_new=part.seq > self._after.seq)
                continue
            self._tokens.interrupt()
            self._part, data = part, self._deltas.unpack(part.kind, part.data)
            yield self._frame(part.kind, data, str(part.seq) if part.seq > self._after.seq else None)
        if handed:
            yield from self._of_tokens([*self._tokens.from_memory(handed)], is_new=True)

    def _of_tokens(self, tokens: list[Token], *, is_new: bool) -> Iterator[bytes]:
        growing = {number: _id_in(data) for number, kind, data in tokens if kind == "messages.chunk"}
        latest = {message: number for number, message in growing.items()}
        for number, kind, data in tokens:
            is_sent = is_new and number > self._after.token
            if number in growing and latest[growing[number]] > number:
                is_sent &= self._replies.get(growing[number], _Reply()).count < _PARTIALS
            yield self._frame(kind, data, f"{self._part.seq}-{number}" if is_sent else None)

    def _frame(self, placed_kind: str, data: bytes, id: str | None) -> bytes:
        """Return an event. Without an `id` nothing is sent, but later events still build on it."""
        kind, bar, ns = placed_kind.partition("|")
        if not self._wants(name := _NAMES.get(kind, kind)):
            return b""
        payload = self._payload(kind, ns, data, is_sent=id is not None)
        return event(name + bar + ns, payload if type(payload) is bytes else sdk_json.dumps(payload), id) if id else b""

    def _payload(self, kind: str, ns: str, data: bytes, *, is_sent: bool) -> Any:
        if kind == BEGAN:
            self._states, self._replies = {}, {}
            return json.dumps({"run_id": self._part.leg_id, "attempt": 1}).encode()
        if kind == ENDED:
            return json.dumps({"status": "run_done", "run_id": self._part.leg_id}).encode()
        if kind == "values":
            if not ns:
                self._states.clear()
            self._states[ns] = data
        if kind == "waiting.values" and isinstance(state := from_json(self._states.get(ns, b"{}")), dict):
            return state | from_json(data)
        if kind.startswith("messages.") and isinstance(pair := from_json(data), list):  # Or it could not be encoded.
            return self._of_message(kind, *pair, is_sent=is_sent)
        return data

    def _of_message(self, kind: str, message: dict[str, Any], metadata: dict[str, Any], *, is_sent: bool) -> Any:
        reply = self._replies.pop(message["id"], None) or _Reply()
        if kind != "messages.chunk":
            return {message["id"]: {"metadata": metadata}} if kind == "messages.first" else [message]
        try:
            reply.chunks += messages_from_dict([{"type": message["type"], "data": message}])
            whole = reply.whole() if is_sent else None
        except (TypeError, ValueError):  # LangChain does not know its class, or cannot add it.
            return [message]
        self._replies[message["id"]], reply.count = reply, reply.count + 1
        return [whole]


def _id_in(data: bytes) -> str | None:
    return pair[0]["id"] if isinstance(pair := from_json(data), list) else None
