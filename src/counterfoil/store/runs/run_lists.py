"""Reading what a page of runs has sent and waits for, in the same few queries however long the page is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import true

from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.run import LIVE, QuestionStatus, WaitKind
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import ApprovalDetails, QuestionDetails, R, RunDetails, RunEffect, RunRows
from counterfoil.store.runs.waits import DETAILS, WaitDetails
from counterfoil.store.schema import approvals, calls, effects, questions, waits


@dataclass(frozen=True)
class _CalledEffect(RunEffect):
    caller: str
    """The id of the run that it is listed for."""


def with_rows(tx: Tx, runs: Sequence[RunDetails]) -> list[RunRows]:
    """Return for each run what `RunRows.read` does."""
    ids, live = [run.id for run in runs], {run.id for run in runs if run.status in LIVE}
    awaited: defaultdict[str, list[WaitDetails]] = defaultdict(list)
    query = DETAILS.where(waits.c.run_id.in_(ids)).order_by(waits.c.created_at, waits.c.subject_id)
    for wait in tx.records(WaitDetails, query):
        if wait.run_id in live or wait.kind == WaitKind.STUCK_UNDO:
            awaited[wait.run_id].append(wait)

    def pending(kind: type[R], status: str) -> defaultdict[str, list[R]]:
        table, found = approvals if kind is ApprovalDetails else questions, defaultdict(list)
        query = queries.selection(kind).where(table.c.run_id.in_(live), table.c.status == status)
        for row in tx.records(kind, query.order_by(table.c.created_at, table.c.id)) if live else ():
            found[vars(row)["run_id"]].append(row)
        return found

    to_approve = pending(ApprovalDetails, ApprovalStatus.PENDING)
    to_answer = pending(QuestionDetails, QuestionStatus.PENDING)
    sent = _effects_by_run(tx, ids)
    return [RunRows(run, to_approve[run.id], to_answer[run.id], awaited[run.id], sent[run.id]) for run in runs]


def _effects_by_run(tx: Tx, ids: list[str]) -> defaultdict[str, list[RunEffect]]:
    selection = queries.selection(RunEffect)
    own = selection.add_columns(true().label("is_asked_for"), effects.c.run_id.label("caller"))
    given = selection.add_columns(queries.ASKS_FOR_IT.label("is_asked_for"), calls.c.run_id.label("caller"))
    given = given.join(calls, calls.c.effect_id == effects.c.id).where(calls.c.run_id != effects.c.run_id)
    rows = [
        *tx.records(_CalledEffect, own.where(effects.c.run_id.in_(ids))),
        *tx.records(_CalledEffect, given.where(calls.c.run_id.in_(ids))),
    ]
    rows.sort(key=lambda row: (row.created_at, row.id, row.is_asked_for))
    found: defaultdict[str, list[RunEffect]] = defaultdict(list)
    for row in {(row.caller, row.id): row for row in rows}.values():  # Of several calls, one that asked for it counts.
        found[row.caller].append(row)
    return found
