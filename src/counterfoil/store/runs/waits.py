"""The table of what runs wait for. Parking, waking, expiry, the inbox and the sweep all read it.

A row is written in the transaction that begins the wait, and deleted in the one that ends it. Its subject, such as an
approval, has a table of its own, which stays on record.

A new kind of wait needs:

1. A member of `WaitKind`, in `core/run.py`.
2. A table for its subject, from which a replay reads the outcome. Add its record to `Subject`, and the table to
   `store/admin/check.py`.
3. Code in `gate` that calls `add` in a fenced transaction, and then `Leg.pause_call` with a `PausedCall` for the
   subject.
4. A field of `Pause`, in `stops`. The hosts fill it, in `graph/execution/driver.py` and `mcp/serving/run.py`. `park`
   checks whether it was settled meanwhile, and `end` closes it with its run.
5. Something that ends it: a function in `engine/decisions.py`, or `do_what_is_due` in `engine/sweeper.py` if it has a
   time.
6. What the SDK's clients are shown, in `runtime/state/sdk_interrupts.py`.
"""

from dataclasses import dataclass

from sqlalchemy import bindparam, case, func, or_, select

from counterfoil.core.budget import RAISE_BUDGET
from counterfoil.core.run import WaitKind
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs
from counterfoil.store.schema import (
    ApprovalRecord,
    EffectRecord,
    QuestionRecord,
    RunRecord,
    WaitCallRecord,
    WaitRecord,
    approvals,
    effects,
    questions,
    threads,
    wait_calls,
    waits,
)

Subject = ApprovalRecord | QuestionRecord | EffectRecord | WaitCallRecord


@dataclass(frozen=True)
class WaitDetails(WaitRecord):
    """A wait, with what callers are shown of its subject."""

    name: str | None
    node: str
    until: float | None
    thread: str


_WITH_DEADLINE = (WaitKind.APPROVAL, WaitKind.TIMER, WaitKind.SIGNAL)  # The others are due for a lookup.
DETAILS = (
    select(
        waits,
        case(
            (approvals.c.budget.is_not(None), RAISE_BUDGET), else_=func.coalesce(effects.c.name, wait_calls.c.name)
        ).label("name"),
        func.coalesce(effects.c.node, questions.c.node, wait_calls.c.node, "").label("node"),
        case(
            (or_(*(waits.c.kind == kind for kind in _WITH_DEADLINE)), waits.c.due_at),
            (waits.c.kind == WaitKind.ACCEPTED_EFFECT, effects.c.accepted_until),
        ).label("until"),
        threads.c.name.label("thread"),
    )
    .join_from(waits, threads)
    .outerjoin(approvals, approvals.c.id == waits.c.subject_id)
    .outerjoin(effects, effects.c.id == func.coalesce(approvals.c.effect_id, waits.c.subject_id))
    .outerjoin(questions, questions.c.id == waits.c.subject_id)
    .outerjoin(wait_calls, wait_calls.c.id == waits.c.subject_id)
)
_DETAILS_OF_RUN = Prepared(
    DETAILS.where(waits.c.run_id == bindparam("id")).order_by(waits.c.created_at, waits.c.subject_id)
)
_IS_FOR = waits.c.subject_id == bindparam("id")
_FOR = Prepared(select(waits).where(_IS_FOR))
_REMOVE = Prepared(waits.delete().where(_IS_FOR))
_REMOVE_UNLESS_STUCK = Prepared(waits.delete().where(_IS_FOR, waits.c.kind != WaitKind.STUCK_UNDO))
_OF_RUN = Prepared(select(waits).where(waits.c.run_id == bindparam("id")))
_MARK_WOKEN = waits.update().values(woken_at=bindparam("now"))
_DUE = Prepared(select(waits).where(waits.c.due_at <= bindparam("now"), waits.c.kind == bindparam("kind")))


def add(tx: Tx, kind: WaitKind, subject: Subject, due_at: float | None = None, run: RunRecord | None = None) -> None:
    """Record that a run waits, or change when its wait is due. The run is the subject's own unless another is given."""
    thread_id, run_id = (run.thread_id, run.id) if run else (subject.thread_id, subject.run_id)
    wait = WaitRecord(subject.id, run_id, thread_id, subject.tenant, kind, due_at, subject.created_at, woken_at=None)
    tx.upsert(waits, [vars(wait)], keep=("woken_at",))


def remove(tx: Tx, subject_id: str, run_id: str | None = None) -> None:
    """End the waits for a subject, or only one run's, without waking anyone."""
    tx.execute(_REMOVE if run_id is None else _REMOVE.statement.where(waits.c.run_id == run_id), id=subject_id)


def wake(tx: Tx, subject: Subject, *, is_over: bool = True) -> None:
    """Queue the subject's own run and each other that waits for it. Unless `is_over`, they may wait for it again."""
    found = for_subject(tx, subject.id)
    if found and is_over:
        may_stand = isinstance(subject, EffectRecord) and subject.ending is None  # Then its undo is still owed.
        tx.execute(_REMOVE_UNLESS_STUCK if may_stand else _REMOVE, id=subject.id)
    elif found:
        tx.execute(_MARK_WOKEN.where(_IS_FOR), id=subject.id, now=tx.now)
    for thread_id, run_id in sorted({(it.thread_id, it.run_id) for it in (subject, *found)}):
        runs.wake_if_waiting(tx, thread_id, run_id)


def mark_woken(tx: Tx, run_id: str, subject_id: str | None = None) -> None:
    """Have a run's next leg come back to one of its waits, or to all of them, though they go on."""
    marking = _MARK_WOKEN.where(waits.c.run_id == run_id)
    tx.execute(marking if subject_id is None else marking.where(waits.c.subject_id == subject_id), now=tx.now)


def expect_for_subject(tx: Tx, subject_id: str) -> None:
    tx.expect(_FOR, id=subject_id)


def for_subject(tx: Tx, subject_id: str) -> list[WaitRecord]:
    return tx.records(WaitRecord, _FOR, id=subject_id)


def of_run(tx: Tx, run_id: str) -> list[WaitRecord]:
    return tx.records(WaitRecord, _OF_RUN, id=run_id)


def expect_of_run(tx: Tx, run_id: str) -> None:
    tx.expect(_OF_RUN, id=run_id)


def holding_up(tx: Tx, run_id: str) -> list[WaitRecord]:
    """Return the waits at which a run's calls would only pause again."""
    found = (wait for wait in of_run(tx, run_id) if wait.kind != WaitKind.STUCK_UNDO)
    return [wait for wait in found if wait.due_at is None or wait.due_at > tx.now]


def details_of_run(tx: Tx, run_id: str) -> list[WaitDetails]:
    return tx.records(WaitDetails, _DETAILS_OF_RUN, id=run_id)


def due(tx: Tx, kind: WaitKind) -> list[WaitRecord]:
    """Return the waits of one kind whose time has come, across all tenants."""
    return tx.records(WaitRecord, _DUE, now=tx.now, kind=kind)
