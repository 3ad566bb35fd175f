"""Rows as the records that callers get."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.core.approval import Approval, ApprovalStatus
from counterfoil.core.effect import Effect, EffectStatus
from counterfoil.core.errors import InvalidInput, Problem, Unavailable, describe
from counterfoil.core.run import LIVE, Question, Run, RunStatus
from counterfoil.core.trace import trace_id_of
from counterfoil.core.values import moment
from counterfoil.gate.catalog import Catalog
from counterfoil.gate.results import ResultType
from counterfoil.graph import travel
from counterfoil.graph.codec import CODEC
from counterfoil.graph.driver import UNREAD as UNREAD
from counterfoil.runtime.graphs import Graphs
from counterfoil.store import records, spending
from counterfoil.store.database import Database
from counterfoil.store.transaction import Row, Tx

log = logging.getLogger("counterfoil")

_UNTYPED = ResultType()


@dataclass(frozen=True)
class RunRows:
    """A run and what hangs on it, read at one moment."""

    run: Row
    approvals: Sequence[Row]
    questions: Sequence[Row]
    effects: Sequence[Row]

    @classmethod
    def read(cls, tx: Tx, run_id: str) -> "RunRows":
        run = records.get(tx, "run", run_id)
        if run.status not in LIVE:
            return cls(run, (), (), records.effects_of(tx, run_id))
        pending = records.pending_approvals(tx, run_id), records.pending_questions(tx, run_id)
        return cls(run, *pending, records.effects_of(tx, run_id))


def run_of(rows: RunRows, graphs: Graphs, db: Database, output: Any = UNREAD) -> Run:
    run = rows.run
    if output is UNREAD:
        hosted, output = graphs.of(run), None
        if hosted is not None and run.input is None:
            at = None if run.status in LIVE else run.checkpoint_id
            try:
                output = travel.output_at(hosted, db, run.thread_id, run.thread, at)
            except Unavailable:
                raise
            except Exception as error:  # The run must stay readable, or it could not even be cancelled.
                log.warning("The state of run %s cannot be read by this graph: %s", run.id, describe(error))
    return Run(
        id=run.id,
        thread=run.thread,
        status=RunStatus(run.status),
        output=output,
        error=_problem(run),
        approvals=[approval_of(row) for row in rows.approvals],
        questions=[question_of(row) for row in rows.questions],
        effects=[_as_seen_by_run(row, graphs.catalog) for row in rows.effects],
        usage=spending.usage_in(run.usage),
        models=run.models or {},
        policy_hash=run.policy_hash,
        graph=run.graph,
        tenant=run.tenant,
        requester=run.requester,
        request_id=run.request_id,
        trace_id=trace_id_of(run.id, run.traceparent),
        created_at=moment(run.created_at),
        updated_at=moment(run.updated_at),
    )


def _as_seen_by_run(row: Row, catalog: Catalog) -> Effect:
    """`authorize` passed this run for its own arguments, not for those of an effect that merely has its key."""
    effect = effect_of(row, catalog)
    return (
        effect
        if row.is_asked_for
        else replace(effect, arguments={}, result=None, amount=None, error=None, approved_by=())
    )


def effect_of(row: Row, catalog: Catalog) -> Effect:
    result = row.result
    if row.status == EffectStatus.COMMITTED:
        definition = catalog.find(row, importing=False)
        with suppress(InvalidInput):  # One that does not fit its type is shown as it was stored.
            result = (definition.result if definition else _UNTYPED).load(row.result, row.packed_result, CODEC)
    return Effect(
        id=row.id,
        name=row.name,
        arguments=row.arguments,
        status=EffectStatus(row.status),
        result=result,
        error=_problem(row),
        key=row.key,
        idempotency_key=row.idempotency_key,
        run_id=row.run_id,
        thread=row.thread,
        node=row.node,
        attempts=row.attempts,
        amount=row.amount,
        approved_by=tuple(row.approved_by or ()),
        policy_hash=row.policy_hash,
        created_at=moment(row.created_at),
        updated_at=moment(row.updated_at),
    )


def approval_of(row: Row) -> Approval:
    return Approval(
        id=row.id,
        effect=row.name,
        arguments=row.arguments,
        status=ApprovalStatus(row.status),
        role=row.role,
        roles=tuple(row.roles),
        approvers=row.approvers,
        approved_by=tuple(row.approved_by),
        self_approval=row.self_approval,
        requester=row.requester,
        why=row.why,
        already_sent=tuple(row.already_sent),
        replaces=row.replaces,
        effect_id=row.effect_id,
        run_id=row.run_id,
        thread=row.thread,
        node=row.node,
        policy_hash=row.policy_hash,
        created_at=moment(row.created_at),
        expires_at=moment(row.expires_at),
        decided_by=row.decided_by,
        decided_at=row.decided_at and moment(row.decided_at),
        reason=row.reason,
    )


def question_of(row: Row) -> Question:
    value = CODEC.unpack(row.value)
    return Question(row.id, value, row.response_schema, row.node, row.run_id, row.thread, moment(row.created_at))


def _problem(row: Row) -> Problem | None:
    return Problem(**row.error) if row.error else None
