"""Reading every pause that a client of a thread may have been shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import func, or_, select, true

from counterfoil.store.admin.erase_thread import pseudonym
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, removed
from counterfoil.store.runs.queries import ApprovalDetails, QuestionDetails
from counterfoil.store.schema import RunRecord, ThreadRecord, gaps, legs, runs, threads
from counterfoil.store.state import checkpoints

# By the event that tells of it, each kind of pause whose removal is noted.
_PAUSES = {"approval.requested": "approval"} | dict.fromkeys(
    ("question.asked", "effect.unknown", "thread.imported"), "other"
)


@dataclass(frozen=True)
class History:
    """What a thread has waited for, pending or not: at one checkpoint, or ever."""

    approvals: Sequence[ApprovalDetails]
    questions: Sequence[QuestionDetails]
    streamed: frozenset[str]
    """The ids of the interrupts with which SDK runs ended. Unknown outcomes are on record only here."""
    is_whole: bool
    """False if a client may have been shown a pause of which there is no record."""
    lacks_approvals: bool
    """True if retention has removed an approval that would be among these."""


def history(tx: Tx, thread: ThreadRecord, run: RunRecord, at: str | None) -> History:
    """Return the pauses at the checkpoint `at`, or all of them. `run` is the one that waits now.

    A client knows a thread by its name, so the approvals of deleted threads of that name count. Those of a copy's
    original do not, since a copy never shows them.
    """
    names = [thread.name, pseudonym(tx, thread.tenant, "thread", thread.name)]
    is_namesake = threads.c.tenant == thread.tenant, threads.c.name.in_(names), threads.c.deleted_at.is_not(None)
    namesakes = tx.all(select(threads.c.id, threads.c.deleted_at).where(*is_namesake))
    ids = [thread.id, *(row.id for row in namesakes)]
    stops = select(legs.c.outcome).where(legs.c.thread_id == thread.id, legs.c.checkpoint_id == at if at else true())
    approvals = queries.ever_shown(tx, ApprovalDetails, ids, run.id, at)
    questions = queries.ever_shown(tx, QuestionDetails, ids, run.id, at)
    streamed = frozenset(it["id"] for row in tx.all(stops) for it in (row.outcome or {}).get("interrupts", ()))
    lost = [*(row.deleted_at for row in namesakes), *_times_of_loss(tx, thread)]
    # Read last, so that what retention takes meanwhile is either in the lists or noted here.
    approval, other = (removed.time_of(tx, _digest(tx, thread, kind)) for kind in ("approval", "other"))

    def misses(*times: float | None) -> bool:
        known = [time for time in times if time is not None]
        return bool(known) and not _was_written_after(tx, thread, at, max(known))

    return History(approvals, questions, streamed, not misses(*lost, approval, other), misses(approval))


def note_removed(tx: Tx, thread: ThreadRecord, last: Mapping[str, float]) -> None:
    """Remember under the thread's name that it has had pauses. `last` has the latest time of each kind of event."""
    for event in last.keys() & _PAUSES.keys():
        digest = _digest(tx, thread, _PAUSES[event])
        removed.note_keys(tx, [digest], max(last[event], removed.time_of(tx, digest) or 0))


def _digest(tx: Tx, thread: ThreadRecord, kind: str) -> str:
    return f"{kind}-{pseudonym(tx, thread.tenant, 'thread', thread.name)}"


def _times_of_loss(tx: Tx, thread: ThreadRecord) -> list[float]:
    """Return when the thread was last imported, and last restored from a backup."""
    imported = select(func.max(runs.c.created_at)).where(
        runs.c.thread_id == thread.id, runs.c.begun_elsewhere.is_not(None)
    )
    # While a gap is open, a thread that is new here may have had its name in the lost time.
    restored = select(func.max(gaps.c.until)).where(
        or_(gaps.c.until >= thread.created_at, gaps.c.reconciled_at.is_(None))
    )
    return [time for query in (imported, restored) if (time := tx.all(query)[0][0]) is not None]


def _was_written_after(tx: Tx, thread: ThreadRecord, at: str | None, time: float) -> bool:
    found = checkpoints.find(tx, thread.id, "", at) if at else None
    return found is not None and found.run_id is not None and tx.get(runs, found.run_id).created_at > time
