"""Reading all of one run's checkpoints, in every namespace, without the values of their state."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import case, select

from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import CheckpointRecord, RunRecord, checkpoints, writes


@dataclass(frozen=True)
class WriteOutline:
    checkpoint_id: str
    task_id: str
    task_path: str
    channel: str
    value: bytes | None


def newest(tx: Tx, run: RunRecord, limit: int, *, is_root: bool) -> list[CheckpointRecord]:
    """Return the last checkpoints of the run's own graph, or those of its subgraphs, oldest first."""
    query = select(checkpoints).where(
        checkpoints.c.thread_id == run.thread_id,
        checkpoints.c.run_id == run.id,
        checkpoints.c.is_stub.is_(None),
        checkpoints.c.ns == "" if is_root else checkpoints.c.ns != "",
    )
    return tx.records(CheckpointRecord, query.order_by(checkpoints.c.seq.desc()).limit(limit))[::-1]


def writes_at(tx: Tx, thread_id: int, ids: Collection[str], with_values: Collection[str]) -> Sequence[WriteOutline]:
    """Return the writes of these checkpoints. Only those to the channels `with_values` have their value."""
    value = case((writes.c.channel.in_(with_values), writes.c.value)).label("value")
    query = select(*writes.c["checkpoint_id", "task_id", "task_path", "channel"], value)
    return tx.records(WriteOutline, query.where(writes.c.thread_id == thread_id, writes.c.checkpoint_id.in_(ids)))
