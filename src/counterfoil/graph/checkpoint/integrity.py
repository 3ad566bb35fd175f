"""Checks that every checkpoint's values are there. None of them is revived, so this needs no code of the project."""

import zlib
from collections.abc import Iterator

import ormsgpack

from counterfoil.graph.checkpoint.saver import Body
from counterfoil.store.admin import check
from counterfoil.store.db.transaction import Tx

_UNREADABLE = (zlib.error, ValueError, TypeError)


def missing_values(tx: Tx) -> Iterator[str]:
    for thread, blobs, checkpoints in check.states(tx):
        builds_on: dict[int | None, list[tuple[int, int]]] = {}
        for blob in blobs:
            try:
                base, _, _ = ormsgpack.unpackb(blob.data)
                builds_on.setdefault(base, []).append((blob.chain, blob.id))
            except _UNREADABLE:
                yield f"Thread {thread!r} has a stored value that cannot be read."
        whole = builds_on.pop(None, [])
        for _, id in whole:  # Which grows, until it has each blob whose chain reaches back to a full copy.
            whole += builds_on.pop(id, ())
        present = set(whole)
        for row in checkpoints:
            try:
                references = Body.of(row).references
            except _UNREADABLE:
                yield f"Checkpoint {row.id} of thread {thread!r} cannot be read."
                continue
            for name, reference in references.items():
                if not isinstance(reference, bytes) and tuple(reference) not in present:
                    yield f"Checkpoint {row.id} of thread {thread!r} has lost the value of {name!r}."
