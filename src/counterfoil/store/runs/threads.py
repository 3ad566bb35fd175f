"""Making, copying, editing, rolling back and deleting threads.

None of these touches what the ledger says was sent. Each can make a graph reach finished work under new task
ids, so each notes from which checkpoint on: a keyless effect that was sent since then needs an approval.
"""

from collections.abc import Mapping
from typing import Any

from counterfoil.core.errors import Conflict
from counterfoil.core.principal import Principal
from counterfoil.core.run import MOVING, QuestionStatus, RunStatus
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.store import schema
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import ledger, questions
from counterfoil.store.runs import children, held_requests, runs, sdk_runs, stops, thread_search
from counterfoil.store.schema import RunRecord, filled
from counterfoil.store.state import checkpoints
from counterfoil.store.undoing import undo_runs

DISPOSABLE = (
    *(schema.checkpoints, schema.blobs, schema.writes, schema.replies),
    *(schema.stream, schema.legs, schema.spans, schema.questions),
    *(schema.undo_lists, schema.wait_calls, schema.signals),
)
"""The tables in which a deleted thread keeps no rows."""


def create(tx: Tx, by: Principal, name: str, metadata: dict[str, Any], **values: Any) -> Thread:
    thread = runs.new_thread(tx, by, name, metadata=metadata, **values)
    thread_search.relabel(tx, thread.id, None, metadata)
    return thread


def set_ttl(tx: Tx, thread: Thread, seconds: float) -> None:
    tx.change(schema.threads, thread.id, ttl=seconds)


def still_run(tx: Tx, thread: Thread) -> RunRecord | None:
    """Return the thread's waiting run, if it has one. Raise `Conflict` if the thread's state may change by itself."""
    live = runs.live_run(tx, thread)
    runs.require_not_undoing(live, thread)
    if live is not None and (live.status in MOVING or sdk_runs.open_of(tx, live)):
        raise Conflict(f"Thread {thread.name!r} is busy. Let its run stop, or cancel it.", code="thread_busy")
    return live


def copy(tx: Tx, source_id: int, by: Principal, name: str, metadata: dict[str, Any]) -> None:
    """Copy a thread's state and history to a new thread. Approvals and questions stay with the original."""
    source = runs.lock_thread(tx, source_id)
    still_run(tx, source)
    thread = create(tx, by, name, metadata, graph=source.graph, ancestors=source.family)
    tx.change(schema.threads, source.id, was_copied=True)
    tx.emit(thread.id, None, "thread.copied", by=by.id, source=source.name)
    checkpoints.copy_all(tx, source.id, thread.id)
    thread.checkpoint_seq, thread.redo_from = source.checkpoint_seq, source.redo_from
    thread.undone_at = source.undone_at
    if head := checkpoints.find(tx, source.id, ""):
        note_redo(thread, head.seq)


def note_redo(thread: Thread, *since: int | None) -> None:
    thread.redo_from = runs.redo(thread, *since, thread.redo_from)["redo_from"]


def reopen_decisions(tx: Tx, run: RunRecord, since: int) -> None:
    """Void the unused approvals of a waiting run whose state is being edited, since none was given for that state."""
    tx.lock(run.thread_id)
    for effect in ledger.unsettled(tx, run.id):
        if not effect.attempts and (approval := ledger.approval_of(tx, effect.id)):
            ledger.void(tx, approval, "The thread's state was edited.")
    runs.note_redo(tx, run, since)
    children.orphan(tx, run, since)


def move_questions(tx: Tx, run: RunRecord, moved: Mapping[str, dict[str, str] | None]) -> bool:
    """Move a run's questions to their new tasks, and return whether any is still pending.

    `moved` has each question's new task by its id, or None if the question is void.
    """
    is_asking = False
    for question in questions.of_run(tx, run.id):
        place = moved.get(question.id, {})
        if place is None:
            questions.void(tx, question)
            continue
        if place:
            tx.change(schema.questions, question.id, **place)
        is_asking |= question.status == QuestionStatus.PENDING
    return is_asking


def stop_sdk_run(
    tx: Tx, sdk_run_id: str, by: Principal, why: str, *, roll_back: bool, is_replaced: bool = False
) -> None:
    """Cancel an SDK run, or the run that waits where it stopped."""
    sdk_run = sdk_runs.find(tx, sdk_run_id)
    thread = sdk_run and tx.lock(sdk_run.thread_id)
    sdk_run = sdk_runs.find(tx, sdk_run_id)
    live = thread and runs.live_run(tx, thread)
    if not (sdk_run and thread and (sdk_run.status == SdkRunStatus.HELD or (live and live.leg_id == sdk_run.id))):
        raise Conflict(f"Run {sdk_run_id} has already ended. There is nothing to cancel.", code="ended")
    if roll_back:
        sdk_runs.hide(tx, sdk_run.id)
    if not live or sdk_run.status == SdkRunStatus.HELD:
        held_requests.drop(tx, sdk_run.id, why)
        return
    cancelled = stops.cancel_if_live(tx, live, by, why)
    if not is_replaced:
        undo_runs.follow(tx, cancelled)
    if roll_back:
        checkpoints.delete_after(tx, thread.id, filled(sdk_run.checkpoint_seq))
        head = checkpoints.find(tx, thread.id, "")
        note_redo(thread, head.seq if head else runs.EVER, live.redo_from)
        tx.emit(thread.id, live.id, "run.rolled_back", by=by.id)


def clear(tx: Tx, thread: Thread, by: Principal, why: str, *, roll_back: bool = False) -> None:
    """Cancel all that the thread has under way."""
    held_requests.drop_all(tx, thread.id, why)
    if (live := runs.live_run(tx, thread)) is None:
        return
    if roll_back and live.leg_id and (live.status != RunStatus.WAITING or sdk_runs.open_of(tx, live)):
        stop_sdk_run(tx, live.leg_id, by, why, roll_back=True, is_replaced=True)
    else:
        stops.cancel_if_live(tx, live, by, why)


def withdraw(tx: Tx, thread_id: int, by: Principal) -> None:
    """Mark a thread as deleted, so that its name is free again and nothing more runs on it."""
    thread = tx.lock(thread_id)
    clear(tx, thread, by, "its thread was deleted")  # Even a deleted one may have an undo's run.
    if thread.deleted_at is not None:
        return
    tx.emit(thread.id, None, "thread.deleted", by=by.id)
    tx.execute(schema.crons.delete().where(schema.crons.c.thread_id == thread.id))
    # The metadata stays, since access to the ledger may rest on it.
    tx.change(schema.threads, thread.id, ttl=None, oldest_at=thread.created_at)
    thread.last_run_id, thread.deleted_at = None, tx.now


def delete(tx: Tx, thread_id: int, by: Principal) -> None:
    """Withdraw a thread and drop its state. Its runs, effects, approvals and events stay on record."""
    withdraw(tx, thread_id, by)
    for table in DISPOSABLE:
        tx.execute(table.delete().where(table.c.thread_id == thread_id))
    its_runs = schema.runs.update().where(schema.runs.c.thread_id == thread_id)
    tx.execute(its_runs.values(input=None, request=None, leg_id=None))
