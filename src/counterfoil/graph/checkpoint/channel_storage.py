"""How a channel's value is stored, so that a thread grows with its text and not with its square.

A small value sits in its checkpoint. A larger one is a blob, shared by the checkpoints that leave it
unchanged. A list's blob is (earlier blob, length of the shared prefix, the other items), where a stretch of items that
has only moved is its earlier start and end. Items are compared as bytes, since nodes change messages in place. Any
other large value is cut into pieces, and stored as the list of those.

A chain of blobs is read whole. It starts afresh with a full copy once it holds twice what the list does,
which bounds both the cost of a read and the total written.

A node often returns much of the state that it was given. So a large write of a task is stored as its changes to the
value in its own checkpoint, which is kept for as long as the write is.
"""

import hashlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ormsgpack

from counterfoil.core.errors import InvalidInput
from counterfoil.graph.checkpoint.codec import Codec
from counterfoil.graph.langgraph_internals import TRANSCRIPT_TYPES

_INLINE_BYTES = 128
_ROW_BYTES = 100  # What one more row is taken to cost a reader.
_SLACK_BYTES = 16_384  # So that short lists are not copied for ever.
_LARGE_BYTES = 2048  # A smaller write is stored whole, and a smaller value is not cut.
_PIECES, _CHANGES = b"pieces:", b"changes:"  # Neither is a kind that `Codec` writes.

# Multiplying by this makes each byte depend on the 32 before it, so that even rows which differ in a few digits give
# bytes of every value. A piece ends where one of them is `_CUT`. No reader depends on either.
_MIXER, _CUT = int.from_bytes(hashlib.sha256(b"pieces").digest()) | 1, 0xA7
_SHORTEST_PIECE, _LONGEST_PIECE = 256, 2048

# In a checkpoint: the value's bytes, or the chain and id of its blob.
Reference = bytes | list[int]
_Content = bytes | list[bytes]
_Rest = Sequence[bytes | list[int]]


@dataclass(frozen=True)
class Stored:
    """Holds a channel's value in the form that the database has."""

    reference: Reference
    content: _Content
    chain_bytes: int = 0

    def value(self, codec: Codec) -> Any:
        return _value_of(self.content, codec)


def _content_of(value: Any, codec: Codec, what: str) -> _Content:
    if type(value) is list:
        return [codec.dump(item, what) for item in value]
    whole = codec.dump(value, what)
    return [_PIECES, *_pieces(whole)] if len(whole) > _LARGE_BYTES else whole


def _pieces(data: bytes) -> Iterator[bytes]:
    """Cut data at places that its content decides, so that an insertion changes only the pieces around it."""
    mixed, start = (int.from_bytes(data, "little") * _MIXER).to_bytes(len(data) + 32, "little"), 0
    while start < len(data):
        found = mixed.find(_CUT, start + _SHORTEST_PIECE, start + _LONGEST_PIECE)
        end = start + _LONGEST_PIECE if found < 0 else found
        yield data[start:end]
        start = end


def _value_of(content: _Content, codec: Codec) -> Any:
    if isinstance(content, bytes):
        return codec.unpack(content)
    if content[:1] == [_PIECES]:
        return codec.unpack(b"".join(content[1:]))
    return [codec.unpack(item) for item in content]


def _changes(earlier: list[bytes], content: list[bytes]) -> tuple[int, _Rest]:
    shared = [*map(operator.eq, earlier, content), False].index(False)
    if shared == len(earlier):
        return shared, content[shared:]
    places = {earlier[place]: place for place in reversed(range(shared, len(earlier)))}
    rest: list[bytes | list[int]] = []
    for item in content[shared:]:
        if rest and isinstance(stretch := rest[-1], list) and earlier[stretch[1] : stretch[1] + 1] == [item]:
            stretch[1] += 1
        else:
            rest.append([places[item], places[item] + 1] if item in places else item)
    return shared, rest


def _apply(content: list[bytes], shared: int, rest: _Rest) -> None:
    content[shared:] = [item for it in rest for item in ((it,) if isinstance(it, bytes) else content[it[0] : it[1]])]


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
    content = _content_of(value, codec, what)
    if earlier is not None and earlier.content == content:
        return earlier, None
    size = len(content) if isinstance(content, bytes) else sum(map(len, content))
    if size <= _INLINE_BYTES:
        inline = content if isinstance(content, bytes) else codec.dump(value, what)
        return Stored(inline, inline), None

    id = int.from_bytes(os.urandom(8)) >> 1  # User code may seed `random`.
    if isinstance(content, list) and earlier and isinstance(earlier.content, list):
        chain, base = earlier.reference
        data = ormsgpack.packb([base, *_changes(earlier.content, content)])
        chain_bytes = earlier.chain_bytes + len(data) + _ROW_BYTES
        if len(data) < size and chain_bytes <= 2 * (size + _ROW_BYTES * len(content)) + _SLACK_BYTES:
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
        _apply(content, shared, added)
    return Stored(reference, content, chain_bytes)


def store_write(value: Any, given: Stored | None, codec: Codec, what: str) -> bytes:
    """Return the stored form of a task's write. `given` is the channel's value in the task's own checkpoint."""
    whole = codec.dump(value, what)
    if len(whole) < _LARGE_BYTES or given is None or isinstance(given.reference, bytes):
        return whole
    if isinstance(given.content, bytes):
        return _CHANGES + ormsgpack.packb([given.reference, None]) if whole == given.content else whole
    if isinstance(content := _content_of(value, codec, what), bytes):
        return whole
    changes = _CHANGES + ormsgpack.packb([given.reference, _changes(given.content, content)])
    return changes if len(changes) < len(whole) - _LARGE_BYTES // 2 else whole


def base_of_write(data: bytes) -> list[int] | None:
    """Return the chain and id of the blob that a stored write needs, if any."""
    return ormsgpack.unpackb(data[len(_CHANGES) :])[0] if data.startswith(_CHANGES) else None


def load_write(data: bytes, blobs: Mapping[int, bytes], codec: Codec) -> Any:
    if not data.startswith(_CHANGES):
        return codec.unpack(data)
    reference, changes = ormsgpack.unpackb(data[len(_CHANGES) :])
    content = load(reference, blobs).content
    if isinstance(content, list):
        _apply(content, *changes)
    return _value_of(content, codec)


def needed_by(ids: Iterable[int], blobs: Mapping[int, bytes]) -> set[int]:
    """Return the ids of these blobs and of all on which they build."""
    needed: set[int] = set()
    id: int | None
    for id in ids:
        while id is not None and id not in needed:
            needed.add(id)
            id = ormsgpack.unpackb(blobs[id])[0]
    return needed
