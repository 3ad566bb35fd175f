"""The ways in which a leg ends. Each gives up the lease in the transaction that records it."""

from collections.abc import Mapping, Set
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from sqlalchemy import bindparam

from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.approval_outcome import OutcomeStatus
from counterfoil.core.budget import Spent, is_code
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.core.errors import Conflict, Problem, RunProblem
from counterfoil.core.principal import Principal
from counterfoil.core.run import LIVE, NO_POLICY, QuestionStatus, RunStatus, WaitKind
from counterfoil.store import schema
from counterfoil.store.db.notify import WORK
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets, ledger, questions
from counterfoil.store.effects.questions import Asked
from counterfoil.store.runs import held_requests, queries, runs, sdk_runs, waits
from counterfoil.store.runs.runs import Owner
from counterfoil.store.schema import QuestionRecord, RunRecord
from counterfoil.store.state import checkpoints, replies
from counterfoil.store.streams import outbox
from counterfoil.store.undoing import undo_runs
from counterfoil.store.waiting import signals, timers

_NOTE_SHOWN = [
    Prepared(
        table.update()
        .where(table.c.run_id == bindparam("run"), table.c.status == "pending")
        .where(table.c.shown_at.is_distinct_from(bindparam("at")))
        .values(shown_at=bindparam("at"))
    )
    for table in (schema.approvals, schema.questions)
]


@dataclass(frozen=True)
class Pause:
    """What a leg stopped for."""

    effects: Set[str] = frozenset()
    asked: list[Asked] = field(default_factory=list)
    answered: Set[str] = frozenset()
    """The questions that had an answer when the leg began."""
    refused: list[tuple[QuestionRecord, str]] = field(default_factory=list)
    """Questions whose answer the graph would not take, and why."""
    deferred_scopes: Set[str] = frozenset()
    """Tasks with calls that were held back, behind one that parked."""
    complete: bool = True
    """Whether every unfinished task ran or was skipped, so that whatever none of them waits for is stale."""
    spent: Spent | None = None
    waits: Set[str] = frozenset()
    """The calls of `sleep` and `wait_for`."""
    skipped: Set[str] = frozenset()
    """The paths of the tasks that were not run, because they still wait."""
    still_awaited: Mapping[str, float | None] = field(default_factory=dict)
    """What those tasks wait for: the `woken_at` of each wait when the leg began, by its subject's id."""

    def has_skipped(self, path: str) -> bool:
        """Return whether a path is that of a skipped task, or lies below one."""
        return not self.skipped.isdisjoint(accumulate(path.split("|"), "{}|{}".format))


def _leave(tx: Tx, run: RunRecord, status: RunStatus, **changes: Any) -> RunRecord:
    thread = tx.lock(run.thread_id)
    runs.release(thread)
    thread.updated_at = tx.now
    head = checkpoints.head_id(tx, run.thread_id)
    return tx.update(schema.runs, run.id, status=status, checkpoint_id=head, updated_at=tx.now, **changes)


def park(tx: Tx, run: RunRecord, pause: Pause, owner: Owner) -> RunRecord:
    """Make a run wait, or queue it again if a decision arrived while it was parking."""
    if pause.complete:
        _drop_stale_proposals(tx, run, pause)
        for approval in queries.pending_approvals(tx, run.id) if run.policy_hash != NO_POLICY.hash else ():
            if approval.budget is not None:  # Its expiry would fail the run.
                ledger.void(tx, approval, "The run no longer needs it.")
    answered_meanwhile = _record_questions(tx, run, pause)
    granted_meanwhile = pause.spent is not None and budgets.was_raised(tx, run, pause.spent)
    standing = waits.of_run(tx, run.id)
    wanted = {*pause.waits, *pause.still_awaited}
    for wait in standing if pause.complete else ():
        if wait.kind in timers.KINDS and wait.subject_id not in wanted:  # A call that does come back waits anew.
            waits.remove(tx, wait.subject_id)
    awaited = {wait.subject_id: wait.woken_at for wait in standing}
    woken_meanwhile = not (pause.waits <= awaited.keys() and pause.still_awaited.items() <= awaited.items())
    woken_meanwhile |= any(wait.kind == WaitKind.SIGNAL for wait in standing) and signals.pass_on(tx, run)
    settled_meanwhile = not ledger.all_block(tx, pause.effects, run, awaited, owner)
    if answered_meanwhile or granted_meanwhile or settled_meanwhile or woken_meanwhile:
        return hand_back(tx, run)
    tx.emit(run.thread_id, run.id, "run.waiting")
    run = _leave(tx, run, RunStatus.WAITING)
    note_shown(tx, run.id, run.checkpoint_id)
    return run


def _drop_stale_proposals(tx: Tx, run: RunRecord, pause: Pause) -> None:
    """Drop the proposals that no task waits on. An approved one stays while its node waits: its call may yet come."""
    unsettled = ledger.places_of_unsettled(tx, run.id)
    waiting = {_top_task(place.path) for place in unsettled if place.id in pause.effects}
    waiting |= set(map(_top_task, pause.skipped))
    for place in unsettled:
        wanted = place.id in pause.effects or place.scope in pause.deferred_scopes or pause.has_skipped(place.path)
        if wanted or (effect := ledger.get(tx, place.id)).status != EffectStatus.PROPOSED:
            continue
        approval = ledger.approval_of(tx, effect.id)
        may_come = approval and approval.status == ApprovalStatus.APPROVED and _top_task(effect.path) in waiting
        if not (may_come or (approval and approval.id in pause.still_awaited)):
            ledger.abandon(tx, effect, Ending.DROPPED, "The graph no longer asks for this action.")


def _top_task(path: str) -> str:
    return path.partition("|")[0]


def note_shown(tx: Tx, run_id: str, checkpoint_id: str | None) -> None:
    for statement in _NOTE_SHOWN:
        tx.execute(statement, run=run_id, at=checkpoint_id)


def _record_questions(tx: Tx, run: RunRecord, pause: Pause) -> bool:
    for question, why in pause.refused:
        questions.reopen(tx, question, why)
    if pause.asked:
        outbox.expect_receivers(tx)
    waits.expect_of_run(tx, run.id)
    known = {question.interrupt_id: question for question in questions.of_run(tx, run.id)}
    routes = outbox.all_routes(tx) if pause.asked else {}
    answered_meanwhile = False
    for asked in pause.asked:
        earlier = known.pop(asked.interrupt_id, None)
        if earlier is not None and earlier.value == asked.value and earlier.id not in pause.answered:
            answered_meanwhile |= earlier.status == QuestionStatus.ANSWERED
            continue
        if earlier is not None:  # An answer counts only for the question that was shown.
            questions.void(tx, earlier)
        questions.ask(tx, run, asked, routes)
    if pause.complete and not pause.effects:  # A parked effect can hide a question of the same task.
        for question in known.values():
            if question.status == QuestionStatus.PENDING and question.id not in pause.still_awaited:
                questions.void(tx, question)
    return answered_meanwhile


def hand_back(tx: Tx, run: RunRecord) -> RunRecord:
    tx.emit(run.thread_id, run.id, "run.queued")
    return _leave(tx, run, RunStatus.QUEUED)


def end(
    tx: Tx, run: RunRecord, status: RunStatus, error: Problem | None = None, *, follows_policy: bool = True, **data: Any
) -> RunRecord:
    """End a run. What it had not sent never will be; what it has in flight or in doubt stays open.

    With `follows_policy`, the undo that its policy asks for is queued here too, so that no crash can lose it.
    """
    why_void, cause = _why_void(status, error)
    _expect_ending(tx, run)
    for effect in ledger.unsettled(tx, run.id):
        if effect.status == EffectStatus.PROPOSED:
            if approval := ledger.approval_of(tx, effect.id):
                ledger.void(tx, approval, why_void, cause)
            ledger.abandon(tx, effect, Ending.DROPPED, "Its run ended before it was sent.")
        elif effect.known_not_applied:
            ledger.fail(tx, effect, Ending.DROPPED, "It was never applied, and then its run ended.")
    for wait in sorted(waits.of_run(tx, run.id), key=lambda wait: (wait.kind, wait.created_at)):
        match wait.kind:
            case WaitKind.APPROVAL:
                ledger.void(tx, tx.get(schema.approvals, wait.subject_id), why_void, cause)
            case WaitKind.QUESTION:
                questions.void(tx, questions.get(tx, wait.subject_id))
            case WaitKind.SHARED_EFFECT | WaitKind.TIMER | WaitKind.SIGNAL:
                waits.remove(tx, wait.subject_id, run.id)
    replies.delete_all(tx, run.thread_id)
    if error is not None:
        data.update(code=error.code, message=error.message)
    if isinstance(error, RunProblem):
        data.update(node=error.node)
    tx.emit(run.thread_id, run.id, f"run.{status}", **data)
    sdk_run = sdk_runs.open_of(tx, tx.get(schema.runs, run.id, lock=True))
    if sdk_run is not None and held_requests.held(tx, run.thread_id):
        tx.notifications.add(WORK)
    run = _leave(tx, run, status, error=error and asdict(error))
    outbox.announce(tx, "run.ended", run.thread_id, run.id, status=status, code=error and error.code)
    if sdk_run is not None:
        sdk_runs.close_with(tx, sdk_run, run, error, data.get("why"))
    if run.undoing is not None and status != RunStatus.SUCCEEDED:
        undo_runs.report_rest(tx, run, error)
    if follows_policy:
        undo_runs.follow(tx, run)
    return run


def _expect_ending(tx: Tx, run: RunRecord) -> None:
    """Say what `end` reads after the run's unsettled effects, so that all of it takes one round trip."""
    waits.expect_of_run(tx, run.id)
    tx.expect_record(schema.runs, run.id, lock=True)
    if run.leg_id is not None:
        sdk_runs.expect(tx, run.leg_id)
        held_requests.expect_held(tx, run.thread_id)
    checkpoints.expect_head_id(tx, run.thread_id)
    outbox.expect_receivers(tx)


def _why_void(status: RunStatus, error: Problem | None) -> tuple[str, OutcomeStatus]:
    """Return what a run's approvers are told of its end. The error's own text may quote the state."""
    if status == RunStatus.CANCELLED:
        return "Its run was cancelled.", OutcomeStatus.CANCELLED
    if error is None:
        return "Its run finished without it.", OutcomeStatus.WITHDRAWN
    if is_code(error.code):
        return "Its run's budget was spent.", OutcomeStatus.BLOCKED
    return "Its run failed.", OutcomeStatus.RUN_FAILED


def cancel_if_live(tx: Tx, seen: RunRecord, by: Principal, why: str | None = None) -> RunRecord:
    """Cancel a run and undo nothing, as when a request takes over its thread. Others go on to `undo_runs.follow`."""
    run, _ = runs.locked(tx, seen)
    if run.status not in LIVE:
        raise Conflict(f"Run {run.id} has already ended ({run.status}). There is nothing to cancel.", code="ended")
    return end(tx, run, RunStatus.CANCELLED, follows_policy=False, by=by.id, why=why)
