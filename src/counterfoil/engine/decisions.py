"""What people tell a run: approve, reject, answer, resolve, retry. Each is stored before it is acted on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from counterfoil.core import faults, limits
from counterfoil.core.approval import Answer, ApprovalStatus
from counterfoil.core.effect import Applied, Declined, EffectStatus, Ending, NeverApplied
from counterfoil.core.errors import Conflict, Expired, InvalidInput
from counterfoil.core.principal import Principal, require_operator
from counterfoil.core.run import QuestionStatus, Run
from counterfoil.core.values import moment
from counterfoil.core.vouching import caller_of
from counterfoil.engine import approver_view, edits
from counterfoil.engine.host import Host
from counterfoil.engine.worker import Worker
from counterfoil.gate.call import disabled_effects
from counterfoil.gate.declare.results import ResultType
from counterfoil.store.db.database import Database, off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import approvals, ledger, questions, receipts
from counterfoil.store.effects.edits import record_if_pending
from counterfoil.store.runs import queries, runs
from counterfoil.store.runs.queries import ApprovalDetails, EffectDetails, QuestionDetails, RunDetails
from counterfoil.store.schema import ApprovalRecord, EffectRecord, QuestionRecord
from counterfoil.store.streams import events

T = TypeVar("T")


@dataclass(frozen=True)
class Decision:
    """A person's answer to an approval. `Answer.NEW` approves it, and `by` may be one who is `Vouched` for."""

    approval_id: str
    by: Principal
    answer: Answer
    reason: str | None = None
    rest_of_node: bool = False
    same_as: str | None = None
    change: edits.Change | None = None

    def __post_init__(self) -> None:
        check_reason(self.reason)

    def check(self, seen: ApprovalRecord) -> None:
        """Refuse what can be refused before anything is written."""
        approvals.require_decider(self.by, seen)
        approvals.require_undecided(seen)

    def record(self, tx: Tx, seen: ApprovalRecord) -> ApprovalRecord:
        """Record the decision and wake its run. An approval that is past its time is returned as expired."""
        if self.change is not None:
            return record_if_pending(tx, seen, self.by, self.reason, self.change.values, self.change.checked)
        return approvals.decide_if_pending(tx, seen, self.by, self.answer, self.reason, self.rest_of_node, self.same_as)


def read_to_decide(db: Database, read: Callable[[Tx], T]) -> T:
    """Run the reading that comes before a decision, once the approvals of withheld tools are void."""
    disabled_effects.void_approvals(db)
    return db.read(read)


async def decide(worker: Worker[Any], decision: Decision, *, wait: bool, arguments: object = None) -> Run:
    """Record a decision and carry its run on. `arguments` has the values that an approver changes."""

    def read() -> ApprovalDetails:
        seen = read_to_decide(
            worker.db, lambda tx: queries.find(tx, ApprovalDetails, decision.approval_id, decision.by)
        )
        decision.check(seen)
        if seen.status == ApprovalStatus.PENDING:
            worker.require_can_go_on(seen.run_id)
        return seen

    seen = await off_loop(read)
    if arguments is not None:
        decision = replace(decision, change=await edits.change_of(worker, seen, decision.by, arguments))
    approval = await off_loop(worker.db.write, partial(decision.record, seen=seen))
    faults.reach("approval.decided" if approval.id == decision.approval_id else "approval.edited")
    run = await worker.outcome(approval.run_id, wait=wait)
    if approval.status == ApprovalStatus.EXPIRED:
        raise Expired(
            f"Approval {approval.id} expired at {moment(approval.expires_at):%Y-%m-%d %H:%M:%S} UTC, and nothing "
            "was sent. The action has to be asked for again."
        )
    edits.require_kept(run, approval)
    return await off_loop(
        worker.db.read, lambda tx: approver_view.unless_reader(tx, run, caller_of(decision.by), worker.host.codec)
    )


def checked_answer(host: Host, question: QuestionRecord, value: Any, by: Principal) -> Callable[[Tx], None]:
    """Check an answer to a graph's question, and return the work that records it."""
    questions.require_pending(question)
    return partial(questions.answer_if_pending, seen=question, answer=host.packed_answer(question, value), by=by)


async def answer(worker: Worker[Any], question_id: str, value: Any, by: Principal, *, wait: bool) -> Run:
    def record() -> QuestionDetails:
        seen = worker.db.read(lambda tx: queries.find_own(tx, QuestionDetails, question_id, by))
        recording = checked_answer(worker.host, seen, value, by)
        worker.require_can_go_on(seen.run_id)
        worker.db.write(recording)
        return seen

    question = await off_loop(record)
    faults.reach("question.answered")
    run = await worker.outcome(question.run_id, wait=wait)
    if any(pending.id == question.id for pending in run.questions):
        latest = await off_loop(worker.db.read, partial(questions.get, question_id=question.id))
        if latest.status == QuestionStatus.PENDING:
            raise worker.host.bad_answer(latest)
    return run


async def resolve(
    worker: Worker[Any],
    effect_id: str,
    outcome: object,
    by: Principal,
    *,
    attempt: int | None,
    reason: str | None,
    wait: bool,
) -> Run:
    """End an unknown effect. The outcome is a fact, so it is recorded even if the run then cannot go on."""
    check_reason(reason)
    if not isinstance(outcome, Applied | NeverApplied | Declined):
        raise InvalidInput(
            f"The outcome must be Applied(result), NeverApplied() or Declined(...). Got {outcome!r:.80}."
        )
    if attempt is not None and type(attempt) is not int:
        raise InvalidInput(
            f"`attempt` must be a whole number: the `effect.attempts` that you saw. Got {attempt!r:.80}."
        )

    def record() -> tuple[str, list[str]]:
        seen = worker.db.read(lambda tx: queries.find(tx, EffectDetails, effect_id, by))
        require_operator(by, "resolve an effect")
        receipt = _receipt(worker, seen, outcome.result) if isinstance(outcome, Applied) else None

        def settle(tx: Tx) -> list[str]:
            effect = ledger.mark_unknown_if_deserted(tx, seen, worker.owner)
            _require_resolvable(effect, outcome)
            _require_latest_attempt(tx, effect, outcome, attempt)
            evidence: dict[str, Any] = {"by": by.id, "reason": reason}
            if receipt is not None:
                receipts.record(tx, effect, receipt, **evidence)
            elif isinstance(outcome, Declined):
                ledger.fail(tx, effect, Ending.DECLINED, outcome.message, outcome.code, **evidence)
            else:
                ledger.mark_not_applied(tx, effect, **evidence)
            return tx.queued_runs

        return seen.run_id, worker.db.write(settle)

    run_id, woken = await off_loop(record)
    run = await worker.outcome(run_id, wait=wait)
    for other in woken if wait else ():  # Runs of other threads that were waiting on the same key.
        if other != run_id:
            with suppress(Conflict):  # One whose graph has changed stays queued.
                await worker.see_through(other)
    return run


def _receipt(worker: Worker[Any], effect: EffectRecord, result: Any) -> ledger.Receipt:
    definition = worker.host.catalog.find(effect)
    result_type = definition.result if definition else ResultType()
    receipt = result_type.store(result_type.check(result), worker.host.codec)
    if receipt.flaw:
        raise InvalidInput(receipt.flaw)
    return receipt


def _require_resolvable(effect: EffectRecord, outcome: object) -> None:
    if effect.status == EffectStatus.COMMITTED and effect.error and isinstance(outcome, Applied):
        return
    if effect.status not in (EffectStatus.UNKNOWN, EffectStatus.ACCEPTED):
        raise Conflict(
            f"Effect {effect.id} is {effect.status}. Only an unknown or accepted effect can be resolved.",
            code="not_unknown",
        )
    if effect.known_not_applied and isinstance(outcome, NeverApplied):
        raise Conflict(f"Effect {effect.id} is already known never to have been applied.", code="already_decided")


def _require_latest_attempt(tx: Tx, effect: EffectRecord, outcome: object, attempt: int | None) -> None:
    """Refuse a resolution that speaks, or may speak, of an attempt that has since been followed by another.

    One that names no attempt cannot be told from a repeat of the request that caused a resend. After a resend only
    `Applied` is safe without a number: `NeverApplied` sends again, and `Declined` frees the key.
    """
    latest = effect.attempts
    if attempt is None:
        if isinstance(outcome, Applied) or not events.was_cleared_by_person(tx, effect):
            return
        problem = "It was resolved before, and this resolution names no attempt"
    elif attempt == latest:
        return
    else:
        problem = f"This resolution is about attempt {attempt}"
    raise Conflict(
        f"Effect {effect.id} is at attempt {latest}. {problem}, so it was not recorded. Find out what became of "
        f"attempt {latest}, and name it with `attempt={latest}` (`--attempt {latest}` in a command).",
        code="stale_attempt",
    )


async def retry(worker: Worker[Any], run_id: str, by: Principal, *, attempt: int | None = None, wait: bool) -> Run:
    if attempt is not None and (type(attempt) is not int or attempt < 1):
        raise InvalidInput(f"`attempt` must be the run's `attempts`, as you saw it. Got {attempt!r:.80}.")

    def record() -> None:
        seen = worker.db.read(lambda tx: queries.find_own(tx, RunDetails, run_id, by))
        worker.require_can_go_on(run_id)
        worker.db.write(lambda tx: runs.retry_if_failed(tx, seen, by, attempt))

    await off_loop(record)
    return await worker.outcome(run_id, wait=wait)


def check_reason(reason: object) -> None:
    if reason is not None and not (isinstance(reason, str) and len(reason) <= limits.REASON_LENGTH):
        raise InvalidInput(f"A reason must be text of at most {limits.REASON_LENGTH} characters.")
