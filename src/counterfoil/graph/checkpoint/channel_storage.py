"""How a channel's value is stored, so that a thread grows with its text and not with its square.

A small value sits in its checkpoint. A larger one is a blob, shared by the checkpoints that leave it
unchanged. A list's blob is (earlier blob, length of the shared prefix, new items). Items are compared as
bytes, since nodes change messages in place.

A chain of blobs is read whole. It starts afresh with a full copy once it holds twice what the list does,
which bounds both the cost of a read and the total written.
"""

import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ormsgpack

from counterfoil.core.errors import InvalidInput
from counterfoil.graph.checkpoint.codec import Codec
from counterfoil.graph.langgraph_internals import TRANSCRIPT_TYPES

_INLINE_BYTES = 128
_ROW_BYTES = 100  # What one more row is taken to cost a reader.
_SLACK_BYTES = 16_384  # So that short lists are not copied for ever.

# In a checkpoint: the value's bytes, or the chain and id of its blob.
Reference = bytes | list[int]


@dataclass(frozen=True)
class Stored:
    """Holds a channel's value in the form that the database has."""

    reference: Reference
    content: bytes | list[bytes]
    chain_bytes: int = 0

    def value(self, codec: Codec) -> Any:
        if isinstance(self.content, list):
            return [codec.unpack(item) for item in self.content]
        return codec.unpack(self.content)


def refuse_transcripts(by_key: Mapping[str, Any]) -> None:
    """Refuse any `TranscriptChannel` among these channels or values."""
    for key, value in by_key.items():
        if type(value).__name__ in TRANSCRIPT_TYPES:
            raise InvalidInput(
                f"The state key {key!r} is a TranscriptChannel, which Counterfoil cannot store. Use add_messages: "
                "a list is stored here by its changes anyway.",
                code="unsupported_channel",
            )


def store(value: Any, earlier: Stored | None, codec: Codec, what: str) -> tuple[Stored, dict[str, Any] | None]:
    """Return the value's stored form, and the blob to write if it needs one."""
    is_list = type(value) is list
    content = [codec.dump(item, what) for item in value] if is_list else codec.dump(value, what)
    if earlier is not None and earlier.content == content:
        return earlier, None
    size = len(content) if isinstance(content, bytes) else sum(map(len, content))
    if size <= _INLINE_BYTES:
        inline = content if isinstance(content, bytes) else codec.dump(value, what)
        return Stored(inline, inline), None

    id = int.from_bytes(os.urandom(8)) >> 1  # User code may seed `random`.
    if isinstance(content, list) and earlier and isinstance(earlier.content, list):
        shared = [*map(operator.eq, earlier.content, content), False].index(False)
        chain, base = earlier.reference
        data = ormsgpack.packb([base, shared, content[shared:]])
        chain_bytes = earlier.chain_bytes + len(data) + _ROW_BYTES
        if shared and chain_bytes <= 2 * (size + _ROW_BYTES * len(content)) + _SLACK_BYTES:
            return Stored([chain, id], content, chain_bytes), {"chain": chain, "id": id, "data": data}
    data = ormsgpack.packb([None, 0, content])
    return Stored([id, id], content, len(data)), {"chain": id, "id": id, "data": data}


def load(reference: Reference, blobs: Mapping[int, bytes]) -> Stored:
    if isinstance(reference, bytes):
        return Stored(reference, reference)
    changes, chain_bytes = [], 0
    id: int | None = reference[1]
    while id is not None:
        chain_bytes += len(blobs[id]) + _ROW_BYTES
        id, shared, added = ormsgpack.unpackb(blobs[id])
        changes.append((shared, added))
    _, content = changes.pop()
    for shared, added in reversed(changes):
        content[shared:] = added
    return Stored(reference, content, chain_bytes)


def needed_by(ids: Iterable[int], blobs: Mapping[int, bytes]) -> set[int]:
    """Return the ids of these blobs and of all on which they build."""
    needed: set[int] = set()
    id: int | None
    for id in ids:
        while id is not None and id not in needed:
            needed.add(id)
            id = ormsgpack.unpackb(blobs[id])[0]
    return needed
