"""The arithmetic of vectors. It loads NumPy, so nothing imports it before the first embedding.

A memory's vectors are stored as a zero byte, which no encrypted value begins with, and then as 32-bit floats. Each
has length 1, or 0 if it had none, so a dot product is the cosine.
"""

from collections.abc import Sequence
from typing import Any

import numpy

_FLOAT = numpy.dtype("<f4")
_MARK = b"\0"


def packed(vector: Any) -> bytes:
    """Return one vector's bytes. Raise `ValueError`, with what it is instead, unless it is a list of finite numbers."""
    try:
        numbers = numpy.asarray(vector)
    except (ValueError, TypeError):
        numbers = numpy.empty(0)
    if numbers.ndim != 1 or not numbers.size or numbers.dtype.kind not in "fiub":
        raise ValueError(f"a {type(vector).__name__} that is not a list of numbers")
    numbers = numbers.astype(float)
    if not numpy.isfinite(numbers).all():
        raise ValueError("a vector that holds NaN or infinity")
    numbers /= numpy.abs(numbers).max() or 1  # Or the squares could overflow.
    return bytes((numbers / (numpy.linalg.norm(numbers) or 1)).astype(_FLOAT).tobytes())


def dims_of(vector: bytes) -> int:
    return len(vector) // _FLOAT.itemsize


def joined(vectors: Sequence[bytes]) -> bytes:
    """Return the stored form of one memory's vectors."""
    return b"".join([_MARK, *vectors])


def scores(query: bytes, stored: Sequence[bytes | None]) -> list[float]:
    """Return for each memory the cosine of its nearest vector to the query, or minus infinity if it has none."""
    wanted = numpy.frombuffer(query, _FLOAT, offset=len(_MARK))
    parts = [memoryview(it or _MARK)[len(_MARK) :] for it in stored]
    counts = numpy.fromiter(map(len, parts), int, len(parts)) // wanted.nbytes
    matrix = numpy.frombuffer(b"".join(parts), _FLOAT).reshape(-1, wanted.size)
    best = numpy.full(len(parts), -numpy.inf)
    # Unlike BLAS, einsum starts no threads, and gives equal rows equal scores wherever they stand.
    cosines = numpy.einsum("ij,j->i", matrix, wanted)
    best[counts > 0] = numpy.maximum.reduceat(cosines, (counts.cumsum() - counts)[counts > 0])
    found: list[float] = best.tolist()
    return found
