"""Checkpoints, their values and their task writes, as opaque bytes. `graph.checkpoint.saver` knows what they mean."""

from collections.abc import Collection, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import bindparam, literal, select

from counterfoil.core.errors import NotFound
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.schema import CheckpointRecord, ThreadRecord, WriteRecord, blobs, checkpoints, writes

_IN_NS = (checkpoints.c.thread_id == bindparam("thread_id"), checkpoints.c.ns == bindparam("ns"))
_WHOLE = (*_IN_NS, checkpoints.c.is_stub.is_(None))
_HEAD = Prepared(select(checkpoints).where(*_WHOLE).order_by(checkpoints.c.seq.desc()).limit(1))
_HEAD_ID = Prepared(_HEAD.statement.with_only_columns(checkpoints.c.id))
HEAD_RUN_ID = _HEAD.statement.with_only_columns(checkpoints.c.run_id).scalar_subquery()
_ONE = Prepared(select(checkpoints).where(*_WHOLE, checkpoints.c.id == bindparam("id")))
_SEQS = select(checkpoints.c.seq).where(
    checkpoints.c.thread_id == bindparam("thread_id"),
    checkpoints.c.ns.in_(bindparam("namespaces", expanding=True)),
    checkpoints.c.seq.between(bindparam("first"), bindparam("last")),
    checkpoints.c.is_stub.is_(None),
)
_WRITES = select(writes).where(
    writes.c.thread_id == bindparam("thread_id"),
    writes.c.ns == bindparam("ns"),
    writes.c.checkpoint_id.in_(bindparam("ids", expanding=True)),
)
_WRITES_OF_ONE = Prepared(
    select(writes).where(*(writes.c[it] == bindparam(it) for it in ("thread_id", "ns", "checkpoint_id")))
)
_CHAIN = Prepared(
    select(*blobs.c["id", "data"]).where(*(blobs.c[it] == bindparam(it) for it in ("thread_id", "chain")))
)
_CHAINS = select(blobs.c.id, blobs.c.data).where(
    blobs.c.thread_id == bindparam("thread_id"), blobs.c.chain.in_(bindparam("chains", expanding=True))
)


def save(
    tx: Tx,
    thread: Thread,
    new_checkpoints: list[dict[str, Any]],
    new_blobs: list[dict[str, Any]],
    new_writes: list[dict[str, Any]],
) -> None:
    """Store checkpoints, blobs and writes. This is safe to apply twice: a checkpoint keeps its place in the thread."""
    first = thread.checkpoint_seq + 1
    thread.checkpoint_seq += len(new_checkpoints)
    numbered = [{**row, "seq": seq} for seq, row in enumerate(new_checkpoints, first)]
    tx.upsert(blobs, new_blobs)
    tx.upsert(checkpoints, _last_of_each(numbered, "ns", "id"), keep=("seq", "run_id"))
    tx.upsert(writes, _last_of_each(new_writes, "ns", "checkpoint_id", "task_id", "idx"))


def _last_of_each(rows: list[dict[str, Any]], *key: str) -> list[dict[str, Any]]:
    """Keep the last row for each key, since PostgreSQL refuses a statement that touches one row twice."""
    return list(dict(zip(map(itemgetter(*key), rows), rows, strict=True)).values())


def find(tx: Tx, thread_id: int, ns: str, checkpoint_id: str | None = None) -> CheckpointRecord | None:
    """Return the given checkpoint, or else the namespace's latest."""
    if checkpoint_id is None:
        return tx.record(CheckpointRecord, _HEAD, thread_id=thread_id, ns=ns)
    return tx.record(CheckpointRecord, _ONE, thread_id=thread_id, ns=ns, id=checkpoint_id)


def ids_of_run(tx: Tx, thread_id: int, run_id: str, before: CheckpointRecord | None, limit: int) -> list[str]:
    """Return the ids of a run's checkpoints in the root graph, newest first."""
    query = _HEAD_ID.statement.where(checkpoints.c.run_id == run_id).limit(limit)
    query = query if before is None else query.where(checkpoints.c.seq < before.seq)
    return [row.id for row in tx.all(query, thread_id=thread_id, ns="")]


def required(tx: Tx, thread: ThreadRecord | Thread, ns: str, checkpoint_id: str) -> CheckpointRecord:
    found = find(tx, thread.id, ns, checkpoint_id)
    if found is None:
        raise NotFound(f"Thread {thread.name!r} has no checkpoint {checkpoint_id!r}. Take an id from its history.")
    return found


def addressed(tx: Tx, thread: ThreadRecord, ns: str, checkpoint_id: str | None) -> CheckpointRecord | None:
    """Return the named checkpoint, or else the namespace's latest. It is None only for a thread with no state yet."""
    found = required(tx, thread, ns, checkpoint_id) if checkpoint_id else find(tx, thread.id, ns)
    if found is None and ns:
        raise NotFound(f"Thread {thread.name!r} has no subgraph at {ns!r}. Take the namespace from its tasks.")
    return found


def parting_seq(tx: Tx, base: CheckpointRecord) -> int:
    """Return the `seq` at which the way to this checkpoint leaves its run's. That is its own, unless it is an edit."""
    query = select(*checkpoints.c["id", "seq", "parent_id"]).where(*_IN_NS, checkpoints.c.run_id == base.run_id)
    earlier = query.where(checkpoints.c.seq < base.seq).order_by(checkpoints.c.seq.desc())
    parted, parent_id, is_passed = base.seq, base.parent_id, False
    for row in tx.all(earlier, thread_id=base.thread_id, ns=base.ns):
        is_ancestor = row.id == parent_id
        if is_ancestor:
            parted, parent_id = row.seq if is_passed else parted, row.parent_id
        is_passed = not is_ancestor
    return parted


def latest_by(tx: Tx, thread_id: int, seq: int) -> CheckpointRecord | None:
    """Return the root checkpoint at which the thread stood when it had counted to `seq`, unless that is pruned."""
    return tx.record(CheckpointRecord, _HEAD.statement.where(checkpoints.c.seq <= seq), thread_id=thread_id, ns="")


def head_id(tx: Tx, thread_id: int) -> str | None:
    head = tx.first(_HEAD_ID, thread_id=thread_id, ns="")
    return head.id if head else None


def expect_head_id(tx: Tx, thread_id: int) -> None:
    tx.expect(_HEAD_ID, thread_id=thread_id, ns="")


def seq_of(tx: Tx, thread_id: int, checkpoint_id: str) -> int | None:
    query = select(checkpoints.c.seq).where(checkpoints.c.thread_id == thread_id)
    found = tx.first(query.where(checkpoints.c.id == checkpoint_id))
    return found.seq if found else None


def page(tx: Tx, thread_id: int, ns: str | None, before: int | None, limit: int) -> Sequence[CheckpointRecord]:
    """Return a page of a thread's checkpoints, newest first, stubs included."""
    query = select(checkpoints).where(checkpoints.c.thread_id == thread_id)
    if ns is not None:
        query = query.where(checkpoints.c.ns == ns)
    if before is not None:
        query = query.where(checkpoints.c.seq < before)
    return tx.records(CheckpointRecord, query.order_by(checkpoints.c.seq.desc()).limit(limit))


def still_whole(tx: Tx, rows: Sequence[CheckpointRecord]) -> list[CheckpointRecord]:
    """Return those of `rows`, read earlier from one thread, that have not been pruned since."""
    if len(rows) == 1:
        return [row for row in rows if find(tx, row.thread_id, row.ns, row.id)]
    where = {"thread_id": rows[0].thread_id, "namespaces": list({row.ns for row in rows})}
    left = {row.seq for row in tx.all(_SEQS, **where, first=rows[-1].seq, last=rows[0].seq)}
    return [row for row in rows if row.seq in left]


def open_namespaces(tx: Tx, thread_id: int) -> list[str]:
    """Return the root's namespace, and those of the subgraphs that have run in its current step."""
    head = find(tx, thread_id, "")
    if head is None:
        return []
    later = (checkpoints.c.thread_id == thread_id, checkpoints.c.seq >= head.seq)
    return sorted(row.ns for row in tx.all(select(checkpoints.c.ns).where(*later).distinct()))


def writes_of(tx: Tx, thread_id: int, ns: str, checkpoint_ids: Collection[str]) -> list[WriteRecord]:
    """Return task writes in the order in which LangGraph applies them. Databases collate differently, so sort here."""
    ids, where = list(checkpoint_ids), {"thread_id": thread_id, "ns": ns}
    rows = (
        tx.records(WriteRecord, _WRITES_OF_ONE, **where, checkpoint_id=ids[0])
        if len(ids) == 1
        else tx.records(WriteRecord, _WRITES, **where, ids=ids)
    )
    return sorted(rows, key=lambda row: (row.task_path, row.task_id, row.idx))


def chains(tx: Tx, thread_id: int, ids: Collection[int]) -> dict[int, bytes]:
    if len(ids) == 1:
        return {row.id: row.data for row in tx.all(_CHAIN, thread_id=thread_id, chain=next(iter(ids)))}
    return {row.id: row.data for row in tx.all(_CHAINS, thread_id=thread_id, chains=list(ids))} if ids else {}


def delete_all(tx: Tx, thread_id: int) -> None:
    for table in (checkpoints, blobs, writes):
        tx.execute(table.delete().where(table.c.thread_id == thread_id))


def delete_after(tx: Tx, thread_id: int, seq: int) -> None:
    """Delete the checkpoints after `seq`, and their writes. Blobs stay, since they do not say who uses them."""
    later = (checkpoints.c.thread_id == thread_id, checkpoints.c.seq > seq)
    theirs = writes.c.checkpoint_id.in_(select(checkpoints.c.id).where(*later))
    tx.execute(writes.delete().where(writes.c.thread_id == thread_id, theirs))
    tx.execute(checkpoints.delete().where(*later))


def copy_all(tx: Tx, source_id: int, target_id: int) -> None:
    for table in (checkpoints, blobs, writes):
        columns = [literal(target_id) if column.name == "thread_id" else column for column in table.c]
        tx.execute(table.insert().from_select(list(table.c), select(*columns).where(table.c.thread_id == source_id)))
