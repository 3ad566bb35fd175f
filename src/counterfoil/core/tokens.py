"""Tokens: the pieces of a model's reply, which are shown before they are stored.

A leg numbers its tokens within its *attempt*, which is the `seq` of the event that began it. So no number is given
twice, even if a kill loses the token that had it. The driver hands each token to the readers in its own process, and
stores many as one row. A reader takes a token from memory only if it has just had the one before. The first token of
a reply, and the first after any other part or event, is never handed over, and so has to be read from its row. That
one rule keeps tokens behind whatever was queued before them, and puts each reply on record before any of it is shown.
"""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import ormsgpack

_PER_ATTEMPT = 10**8
# What zlib writes begins with this, and no packed list does.
_COMPRESSED = b"x"


class Token(NamedTuple):
    number: int
    kind: str
    data: bytes


class Audience(NamedTuple):
    """Those for whom a token is meant: the readers of a thread's SDK runs, or the followers of its events."""

    thread_id: int
    are_followers: bool


def number_of(attempt: int, count: int) -> int:
    return attempt * _PER_ATTEMPT + count


def attempt_of(number: int) -> int:
    return number // _PER_ATTEMPT


def packed(tokens: Iterable[Token]) -> bytes:
    """Return a row of tokens. Each repeats its message's id and metadata, so they compress well."""
    row = ormsgpack.packb([tuple(token) for token in tokens])
    packer = zlib.compressobj(1, memLevel=3)  # The usual tables take longer to set up than to use.
    return min(row, packer.compress(row) + packer.flush(), key=len)


class TokenCursor:
    """Gives one reader each token once and in order, whether it comes from a row or from memory."""

    def __init__(self, last: int = 0) -> None:
        self.last, self._is_flowing = last, False

    def from_row(self, row: bytes) -> Iterator[Token]:
        self._is_flowing = True
        for token in map(Token._make, ormsgpack.unpackb(zlib.decompress(row) if row[:1] == _COMPRESSED else row)):
            if token.number > self.last:
                self.last = token.number
                yield token

    def from_memory(self, handed: deque[Token]) -> Iterator[Token]:
        """Take the tokens that come next. Those that are further on stay, until a row has led up to them."""
        while handed and handed[0].number <= self.last + self._is_flowing:
            if (token := handed.popleft()).number > self.last:
                self.last = token.number
                yield token

    def interrupt(self) -> None:
        """Note that something else was read. It may have ended the attempt, whose driver need not know that yet."""
        self._is_flowing = False
