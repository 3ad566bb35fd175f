"""Works out what a thread can do without, if only its newest checkpoints are to be read and forked.

The count is of the root graph's checkpoints. With them stay:
- the subgraphs that ran in their steps, and the state that a subgraph with a memory of its own had at each;
- what a failed run needs in order to be retried;
- as stubs, the ancestors whose writes a `DeltaChannel` replays, and the parent that LangGraph takes as the bound of
  a replay. A stub is in no history and cannot be loaded;
- the blobs on which any of their values builds.

No graph is needed: LangGraph lists a checkpoint's delta channels in its metadata.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from counterfoil.graph.checkpoint import channel_storage
from counterfoil.graph.checkpoint.channel_storage import Reference
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.checkpoint.saver import Body
from counterfoil.graph.langgraph_internals import DELTAS
from counterfoil.store.admin import retention
from counterfoil.store.admin.retention import CheckpointOutline, IdleThread
from counterfoil.store.db.database import Database
from counterfoil.store.state import checkpoints

_PAGE = 100
_NOTHING = CODEC.dump({}, "A stub")


@dataclass(frozen=True)
class Stub:
    body: bytes
    channels: set[str]
    """The channels whose writes it keeps."""


@dataclass(frozen=True)
class Plan:
    checkpoints: list[tuple[CheckpointOutline, Stub | None]]
    """The newest come first. Each depends only on older ones, so stopping anywhere leaves all the others whole."""
    blobs: list[tuple[int, int]]
    kept: int


def plan(db: Database, thread: IdleThread, keep: int) -> Plan:
    """Work out what to prune. This takes many short transactions, so it holds only if the thread has not changed."""
    rows, failed = db.read(lambda tx: (retention.outline(tx, thread.id), retention.failed_run(tx, thread)))
    roots = [row for row in rows if not row.ns and not row.is_stub]
    if not roots:
        return Plan([], [], 0)
    # A retry goes to the checkpoint that its input was for, and finds `interrupt_after` from the head's parent.
    pinned = (failed.base_id, roots[0].parent_id) if failed else ()
    past = _Past(db, thread.id, rows)
    kept_roots = [row for number, row in enumerate(roots) if number < keep or row.id in pinned]
    kept = {*kept_roots, *past.subgraphs_of(kept_roots, roots[:keep][-1].seq)}
    wanted = past.ancestors_of(kept)
    references = [reference for row in kept for reference in past.body(row).references.values()]
    stubs = {}
    for row, names in wanted.items():
        seeds = {name: it for name, it in past.body(row).references.items() if name in names}
        references += seeds.values()
        stubs[row] = Stub(Body(_NOTHING, _NOTHING, seeds).dump(), names)
    going = [
        (row, stubs.get(row))
        for row in rows
        if row not in kept and not (row.is_stub and row in stubs and past.body(row).dump() == stubs[row].body)
    ]
    return Plan(going, _unused_blobs(db, thread.id, references), min(len(roots), keep))


class _Past:
    def __init__(self, db: Database, thread_id: int, rows: Sequence[CheckpointOutline]) -> None:
        self._db, self._thread_id, self._rows = db, thread_id, rows
        self._by_id = {(row.ns, row.id): row for row in rows}
        self._bodies: dict[tuple[str, str], Body] = {}

    def body(self, row: CheckpointOutline, ahead: int = _PAGE) -> Body:
        if (row.ns, row.id) not in self._bodies:
            page = self._db.read(lambda tx: checkpoints.page(tx, self._thread_id, row.ns, row.seq + 1, ahead))
            self._bodies |= {(it.ns, it.id): Body.of(it) for it in page}
        return self._bodies[row.ns, row.id]

    def _metadata(self, row: CheckpointOutline, ahead: int = _PAGE) -> dict[str, Any]:
        return dict(CODEC.unpack(self.body(row, ahead).metadata))

    def _parent(self, row: CheckpointOutline) -> CheckpointOutline | None:
        return self._by_id.get((row.ns, row.parent_id or ""))

    def subgraphs_of(self, roots: Sequence[CheckpointOutline], since: int) -> Iterator[CheckpointOutline]:
        by_ns = defaultdict(list)
        for row in self._rows:
            if row.ns and not row.is_stub:
                by_ns[row.ns].append(row)
        ids = {row.id for row in roots}
        bounds = {it.seq for row in roots for it in (row, self._parent(row)) if it and it.seq <= since}
        for ns, rows in by_ns.items():
            if ":" not in ns:  # It has no task's id, so it goes on from one call to the next.
                yield from (row for row in rows if row.seq > since)
                yield from filter(None, (next((row for row in rows if row.seq < it), None) for it in bounds))
            # A subgraph's checkpoints can be stored ahead of that of the step in which it ran.
            elif rows[0].seq > since or self._metadata(rows[0], 1).get("parents", {}).get("") in ids:
                yield from rows

    def ancestors_of(self, kept: set[CheckpointOutline]) -> dict[CheckpointOutline, set[str]]:
        """Return the checkpoints that are not kept but are needed, each with the delta channels read from it."""
        wanted: dict[CheckpointOutline, set[str]] = {}
        for row in self._rows:  # Children come before their parents.
            if row in kept:
                versions = CODEC.unpack(self.body(row).checkpoint)["channel_versions"]
                names = wanted.pop(row, set()) | (self._metadata(row).get(DELTAS, {}).keys() & versions.keys())
            elif not (names := wanted.get(row, set())):
                continue
            names = names - self.body(row).references.keys()  # A value that is stored whole ends the replay.
            if (parent := self._parent(row)) and (names or (row in kept and not row.ns)):
                wanted.setdefault(parent, set()).update(names)
        return wanted


def _unused_blobs(db: Database, thread_id: int, references: Iterable[Reference]) -> list[tuple[int, int]]:
    tips = defaultdict(set)
    for reference in references:
        if not isinstance(reference, bytes):
            tips[reference[0]].add(reference[1])
    used = set()
    for chain, ids in tips.items():
        if ids != {chain}:
            ids = channel_storage.needed_by(ids, db.read(partial(checkpoints.chains, thread_id=thread_id, ids=[chain])))
        used |= {(chain, id) for id in ids}
    return [key for key in db.read(partial(retention.blob_keys, thread_id=thread_id)) if key not in used]
