"""The parts of an SDK run's stream, and their storage as changes from earlier parts."""

import re
from typing import Any, NamedTuple

import ormsgpack

BEGAN, ASLEEP, WITHDRAWN, FAILED, ENDED = "began", "asleep", "withdrawn", "failed", "ended"
TOKENS = "tokens"
"""The kind of a part that holds a row of tokens."""

# No JSON begins with this.
_DELTA = b"+"
# Data is compared in pieces, cut at the commas between keys or items. So one change leaves all the others equal.
_pieces = re.compile(rb',(?=["{[])').split
_SMALLEST_BYTES = 256


class Part(NamedTuple):
    """One item of an SDK run's stream, with its data as JSON or as `Deltas` packed it."""

    leg_id: str
    kind: str
    """A stream mode or one of the kinds above, then perhaps `.variant`, then `|namespace` for each subgraph."""
    data: bytes = b"null"
    digest: int | None = None
    seq: int = 0
    """The part's position in its thread's stream, which the store assigns."""


class Deltas:
    """Packs a part against the last of its mode and depth. A reader must unpack an SDK run's parts in order."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], bytes] = {}

    def pack(self, kind: str, data: bytes) -> bytes:
        last, self._last[_series(kind)] = self._last.get(_series(kind)), data
        if last is None or len(data) < _SMALLEST_BYTES:
            return data
        old = _pieces(last)
        places = {piece: place for place, piece in enumerate(old)}
        edits: list[Any] = []  # Each is a new piece, or the start and end of a range of old ones.
        end = len(old)
        for piece in _pieces(data):
            if end < len(old) and old[end] == piece:
                edits[-1][1] = end = end + 1
            elif piece in places:
                edits.append([places[piece], end := places[piece] + 1])
            else:
                edits.append(piece)
                end = len(old)
        return min(data, _DELTA + ormsgpack.packb(edits), key=len)

    def unpack(self, kind: str, data: bytes) -> bytes:
        if data.startswith(_DELTA):
            old, edits = _pieces(self._last[_series(kind)]), ormsgpack.unpackb(data[1:])
            data = b",".join(it if isinstance(it, bytes) else b",".join(old[slice(*it)]) for it in edits)
        self._last[_series(kind)] = data
        return data


def _series(kind: str) -> tuple[str, int]:
    return kind.partition("|")[0].partition(".")[0], kind.count("|")
