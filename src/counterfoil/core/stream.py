"""The parts of an SDK run's stream, and their storage as changes from earlier parts."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import ormsgpack

BEGAN, ASLEEP, WITHDRAWN, FAILED, ENDED = "began", "asleep", "withdrawn", "failed", "ended"
TOKENS = "tokens"
"""The kind of a part that holds a row of tokens."""
IN_OUTCOME = b"="
"""The data of a part that tells all the interrupts with which its SDK run stopped. Its outcome has them."""

# No JSON begins with this.
_DELTA = b"+"
# Data is compared in pieces, cut at the commas between keys or items. So one change leaves all the others equal.
_pieces = re.compile(rb',(?=["{[])').split
_SMALLEST_BYTES = 256
# Of each mode. Several subgraphs can take turns, and so can a task's whole input and its short result.
_BASES = 8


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
    """Packs a part against a recent one of its mode. A reader must unpack an SDK run's parts in order."""

    def __init__(self) -> None:
        self._bases: dict[str, dict[tuple[str, int], bytes]] = defaultdict(dict)
        """By mode, the last part of each kind and order of size. The latest comes last."""

    def pack(self, kind: str, data: bytes) -> bytes:
        size, bases = len(data), enumerate(reversed(self._bases[_mode(kind)].items()))
        fitting = [
            (not size / 2 < len(base) < size * 2, its_kind != kind, abs(len(base) - size), age, base)
            for age, ((its_kind, _), base) in bases
            if len(base) < size * 4  # Or each short part would cost as much time as a whole state.
        ]
        self._note(kind, data)
        if not fitting or size < _SMALLEST_BYTES:
            return data
        *_, age, base = min(fitting)
        return min(data, _DELTA + ormsgpack.packb([age, _edits(base, data)]), key=len)

    def unpack(self, kind: str, data: bytes) -> bytes:
        if data.startswith(_DELTA):
            age, edits = ormsgpack.unpackb(data[1:])
            old = _pieces([*self._bases[_mode(kind)].values()][-1 - age])
            data = b",".join(it if isinstance(it, bytes) else b",".join(old[slice(*it)]) for it in edits)
        self._note(kind, data)
        return data

    def _note(self, kind: str, data: bytes) -> None:
        bases, key = self._bases[_mode(kind)], (kind, len(data).bit_length())
        bases.pop(key, None)
        bases[key] = data
        if len(bases) > _BASES:
            del bases[next(iter(bases))]


def _edits(base: bytes, data: bytes) -> list[Any]:
    """Return `data` as a list in which each item is a new piece, or the start and end of a range of the base's."""
    old = _pieces(base)
    places = {piece: place for place, piece in enumerate(old)}
    edits: list[Any] = []
    end = len(old)
    for piece in _pieces(data):
        if end < len(old) and old[end] == piece:
            edits[-1][1] = end = end + 1
        elif piece in places:
            edits.append([places[piece], end := places[piece] + 1])
        else:
            edits.append(piece)
            end = len(old)
    return edits


def _mode(kind: str) -> str:
    return kind.partition("|")[0].partition(".")[0]
