"""Converting the store's records to the public ones that callers get."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar, cast

from counterfoil.core.approval import Approval, ApprovalDecision, ApprovalStatus, DecisionKind
from counterfoil.core.effect import HAPPENED, Effect, EffectStatus
from counterfoil.core.errors import InvalidInput, RunProblem, Unavailable, describe
from counterfoil.core.principal import Principal, reads_whole_ledger
from counterfoil.core.run import LIVE, Question, QuestionStatus, Run, RunStatus, Wait
from counterfoil.core.trace import trace_id_of
from counterfoil.core.values import moment
from counterfoil.core.vouching import may_vouch_on
from counterfoil.engine import approver_view
from counterfoil.engine.host import UNREAD
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.gate.declare.results import ResultType
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.execution import repeated_results
from counterfoil.graph.state import state_history
from counterfoil.runtime import approval_outcomes
from counterfoil.runtime.project.registry import Graphs
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import approvals, budgets, decisions
from counterfoil.store.effects.aftermath import Aftermath
from counterfoil.store.runs import relatives
from counterfoil.store.runs.queries import (
    ApprovalDetails,
    EffectDetails,
    QuestionDetails,
    RunDetails,
    RunEffect,
    RunRows,
)
from counterfoil.store.runs.waits import WaitDetails

log = logging.getLogger("counterfoil")

P = TypeVar("P", Run, Effect, Approval, Question, Wait)
_UNTYPED = ResultType()


def run_of(rows: RunRows, graphs: Graphs, db: Database, output: Any = UNREAD) -> Run:
    run = rows.run
    if output is UNREAD:
        loaded, output = graphs.of(run), None
        if loaded is not None and run.input is None and run.undoing is None:
            at = None if run.status in LIVE else run.checkpoint_id
            try:
                output = state_history.output_at(loaded, db, run.thread_id, run.thread, at)
            except Unavailable:
                raise
            except Exception as error:  # The run must stay readable, or it could not even be cancelled.
                log.warning("The state of run %s cannot be read by this graph: %s", run.id, describe(error))
    return _public(
        Run,
        run,
        status=RunStatus(run.status),
        output=output,
        error=RunProblem(**run.error) if run.error else None,
        parent=relatives.parent_of(run),
        attempts=1 + (run.retries or 0),
        undo_on=tuple(map(RunStatus, run.undo_on or ())),
        approvals=[approval_of(row) for row in rows.approvals],
        questions=[question_of(row) for row in rows.questions],
        waits=[wait_of(row) for row in rows.waits],
        effects=[_as_seen_by_run(run, row, graphs.catalog) for row in rows.effects],
        undoes=tuple(run.undoing["effects"]) if run.undoing else (),
        usage=budgets.usage_in(run.usage),
        models=run.models or {},
        trace_id=trace_id_of(run.id, run.traceparent),
        limited=False,
    )


def _as_seen_by_run(run: RunDetails, row: RunEffect, catalog: Catalog) -> Effect:
    """Return an effect as a run may see it.

    `authorize` passed this run for its own arguments, not for those of an effect that merely has its key.
    """
    effect = effect_of(row, catalog)
    if row.thread_id != run.thread_id and row.status in HAPPENED:
        thread = row.thread if row.starter == run.starter else ""
        effect = replace(effect, result=repeated_results.for_another_thread(effect.result, None), thread=thread)
    return (
        effect
        if row.is_asked_for
        else replace(
            effect,
            arguments={},
            result=None,
            amount=None,
            error=None,
            approved_by=(),
            approved_via={},
            summary=None,
            asked=None,
        )
    )


def effect_of(row: EffectDetails, catalog: Catalog) -> Effect:
    result = row.result
    if row.status in HAPPENED:
        definition = catalog.find(row, importing=False)
        with suppress(InvalidInput):  # One that does not fit its type is shown as it was stored.
            result = (definition.result if definition else _UNTYPED).load(row.result, row.packed_result, CODEC)
    return _public(
        Effect,
        row,
        status=EffectStatus(row.status),
        result=result,
        error=row.problem if row.error else None,
        approved_by=tuple(row.approved_by or ()),
        approved_via=decisions.vias(row.decisions),
        asked=_asked(row),
    )


def listed_effect(row: EffectDetails, catalog: Catalog, *, is_whole: bool) -> Effect:
    """Return an effect whole, or else as an approver sees it."""
    effect = effect_of(row, catalog)
    return effect if is_whole else approver_view.of_listed_effect(effect, row, CODEC)


def approval_of(row: ApprovalDetails) -> Approval:
    """Return a pending approval. Any other needs `approval_for`, which reads its outcome."""
    return _public(
        Approval,
        row,
        effect=row.name,
        status=ApprovalStatus(row.status),
        roles=tuple(row.roles),
        approved_by=tuple(row.approved_by),
        decisions=tuple(map(_decision_of, row.decisions or ())),
        doubtful=row.doubt is not None,
        already_sent=tuple(row.already_sent),
        rest_of_node=row.rest_of_node is not None,
        editable=tuple(row.editable or ()),
        outcome=approval_outcomes.so_far(row),
        asked=_asked(row),
    )


def _decision_of(it: dict[str, Any]) -> ApprovalDecision:
    return ApprovalDecision(it["by"], it["via"], DecisionKind(it["kind"]), it["reason"], moment(it["at"]))


def _asked(row: EffectDetails | ApprovalDetails) -> dict[str, Any] | None:
    return None if row.asked == row.arguments else row.asked


def approval_for(tx: Tx, row: ApprovalDetails, by: Principal) -> Approval:
    return approvals_for(tx, [row], by)[0]


def approvals_for(tx: Tx, rows: Sequence[ApprovalDetails], by: Principal) -> list[Approval]:
    """Return approvals as this person sees them. Anyone who may decide a doubtful call sees what any thread sent."""
    after = Aftermath(tx, rows)

    def seen(row: ApprovalDetails) -> Approval:
        approval = replace(approval_of(row), outcome=approval_outcomes.of(after, row))
        if not (approval.doubtful and _may_compare(by, row)):
            return approval
        return replace(approval, already_sent=tuple(map(as_it_is_now, approval.already_sent)))

    def as_it_is_now(sent: dict[str, Any]) -> dict[str, Any]:
        if (it := after.effects.get(sent["id"])) is None:  # Retention has removed it.
            return sent | {"arguments": None}
        return {"id": it.id, "status": it.status, "arguments": None if it.erased_at else it.arguments}

    return list(map(seen, rows))


def _may_compare(by: Principal, row: ApprovalDetails) -> bool:
    may_vouch = may_vouch_on(by, row.role, is_doubtful=True)
    return may_vouch or approvals.is_decider(by, row) or reads_whole_ledger(by)


def question_of(row: QuestionDetails) -> Question:
    answer = None if row.answer is None else CODEC.unpack(row.answer)
    return _public(Question, row, status=QuestionStatus(row.status), value=CODEC.unpack(row.value), answer=answer)


def wait_of(row: WaitDetails) -> Wait:
    return _public(Wait, row, id=row.subject_id, until=None if row.until is None else moment(row.until))


def _public(kind: type[P], row: object, /, **given: Any) -> P:
    """Build a public record. Fields that are not given are copied from the row, with `*_at` as datetimes."""
    names, times = _copied_fields(cast(type, kind), *given)
    copied = {name: getattr(row, name) for name in names}
    copied |= {name: moment(at) for name in times if (at := copied[name]) is not None}
    return kind(**copied, **given)


@cache
def _copied_fields(kind: type, *given: str) -> tuple[list[str], list[str]]:
    names = [field.name for field in fields(kind) if field.name not in given]
    return names, [name for name in names if name.endswith("_at")]
