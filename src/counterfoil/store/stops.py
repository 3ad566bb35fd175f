"""The ways in which a leg ends. Each gives up the lease in the transaction that records it."""

from collections.abc import Set
from dataclasses import asdict, dataclass, field
from typing import Any

from counterfoil.core.budget import Spent
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.core.errors import Conflict, Problem
from counterfoil.core.principal import Principal
from counterfoil.core.run import LIVE, NO_POLICY, QuestionStatus, RunStatus
from counterfoil.store import checkpoints, ledger, legs, outbox, questions, records, runs, schema, spending
from counterfoil.store.questions import Asked
from counterfoil.store.runs import Owner
from counterfoil.store.transaction import Row, Tx


@dataclass(frozen=True)
class Pause:
    """What a leg stopped for."""

    effects: Set[str] = frozenset()
    asked: list[Asked] = field(default_factory=list)
    answered: Set[str] = frozenset()
    """The questions that had an answer when the leg began."""
    refused: list[tuple[Row, str]] = field(default_factory=list)
    """Questions whose answer the graph would not take, and why."""
    deferred_scopes: Set[str] = frozenset()
    """Tasks with calls that were held back, behind one that parked."""
    complete: bool = True
    """Whether every unfinished task ran, so that whatever none of them asked for is stale."""
    spent: Spent | None = None


def _leave(tx: Tx, run: Row, status: RunStatus, **changes: Any) -> Row:
    thread = tx.lock(run.thread_id)
    runs.release(thread)
    thread.updated_at = tx.now
    head = checkpoints.head_id(tx, run.thread_id)
    return tx.update(schema.runs, run.id, status=status, checkpoint_id=head, updated_at=tx.now, **changes)


def park(tx: Tx, run: Row, pause: Pause, owner: Owner) -> Row:
    """Wait, or queue the run again if a decision arrived while it was parking."""
    if pause.complete:
        for effect in ledger.unsettled(tx, run.id):
            wanted = effect.id in pause.effects or effect.scope in pause.deferred_scopes
            if effect.status == EffectStatus.PROPOSED and not wanted:
                ledger.abandon(tx, effect, Ending.DROPPED, "The graph no longer asks for this action.")
        _void_budget_requests(tx, run, "The run no longer needs it.")  # Or its expiry would fail the run.
    answered_meanwhile = _record_questions(tx, run, pause)
    granted_meanwhile = pause.spent is not None and spending.was_raised(tx, run, pause.spent)
    if answered_meanwhile or granted_meanwhile or not all(ledger.blocks(tx, id, run, owner) for id in pause.effects):
        return hand_back(tx, run)
    tx.emit(run.thread_id, run.id, "run.waiting")
    run = _leave(tx, run, RunStatus.WAITING)
    note_shown(tx, run.id, run.checkpoint_id)
    return run


def note_shown(tx: Tx, run_id: str, checkpoint_id: str | None) -> None:
    for table in (schema.approvals, schema.questions):
        pending = table.update().where(table.c.run_id == run_id, table.c.status == "pending")
        tx.execute(pending.values(shown_at=checkpoint_id))


def _record_questions(tx: Tx, run: Row, pause: Pause) -> bool:
    for question, why in pause.refused:
        questions.reopen(tx, question, why)
    known = {question.interrupt_id: question for question in questions.of_run(tx, run.id)}
    answered_meanwhile = False
    for asked in pause.asked:
        earlier = known.pop(asked.interrupt_id, None)
        if earlier is not None and earlier.value == asked.value and earlier.id not in pause.answered:
            answered_meanwhile |= earlier.status == QuestionStatus.ANSWERED
            continue
        if earlier is not None:  # An answer counts only for the question that was shown.
            questions.void(tx, earlier)
        questions.ask(tx, run, asked)
    if pause.complete and not pause.effects:  # A parked effect can hide a question of the same task.
        _void_pending(tx, list(known.values()))
    return answered_meanwhile


def _void_pending(tx: Tx, rows: list[Row]) -> None:
    for question in rows:
        if question.status == QuestionStatus.PENDING:
            questions.void(tx, question)


def _void_budget_requests(tx: Tx, run: Row, why: str) -> None:
    for approval in records.pending_approvals(tx, run.id) if run.policy_hash != NO_POLICY.hash else ():
        if approval.effect_id is None:
            ledger.void(tx, approval, why)


def hand_back(tx: Tx, run: Row) -> Row:
    tx.emit(run.thread_id, run.id, "run.queued")
    return _leave(tx, run, RunStatus.QUEUED)


def end(tx: Tx, run: Row, status: RunStatus, error: Problem | None = None, **data: Any) -> Row:
    """End a run. What it had not sent never will be; what it has in flight or in doubt stays open."""
    for effect in ledger.unsettled(tx, run.id):
        if effect.status == EffectStatus.PROPOSED:
            ledger.abandon(tx, effect, Ending.DROPPED, "Its run ended before it was sent.")
        elif effect.cleared:
            ledger.fail(tx, effect, Ending.DROPPED, "It was never applied, and then its run ended.")
    _void_budget_requests(tx, run, "Its run has ended.")
    _void_pending(tx, list(questions.of_run(tx, run.id)))
    if error is not None:
        data.update(code=error.code, message=error.message)
    tx.emit(run.thread_id, run.id, f"run.{status}", **data)
    run = _leave(tx, run, status, error=error and asdict(error))
    outbox.announce(tx, "run.ended", run.thread_id, run.id, status=status, code=error and error.code)
    legs.close_with(tx, run, error, data.get("why"))
    return run


def cancel_if_live(tx: Tx, seen: Row, by: Principal, why: str | None = None) -> Row:
    run, _ = runs.locked(tx, seen)
    if run.status not in LIVE:
        raise Conflict(f"Run {run.id} has already ended ({run.status}). There is nothing to cancel.", code="ended")
    return end(tx, run, RunStatus.CANCELLED, by=by.id, why=why)
