"""Previewing an undo, asking for one, and dismissing one that is stuck."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from counterfoil.core import faults
from counterfoil.core.effect import OPEN
from counterfoil.core.errors import Conflict, InvalidInput, NotFound, Problem
from counterfoil.core.principal import Principal, require_operator
from counterfoil.core.run import Run, RunStatus
from counterfoil.core.undo import UNDONE, UndoPlan, UndoStep
from counterfoil.engine.decisions import check_reason
from counterfoil.engine.undoing.survey import Subject, Survey
from counterfoil.engine.worker import Worker
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, stops
from counterfoil.store.runs.queries import EffectDetails
from counterfoil.store.undoing import stuck_undos, undo_runs


@asynccontextmanager
async def _surveyed(worker: Worker[Any], id: str, by: Principal) -> AsyncIterator[tuple[Survey, Catalog | None]]:
    """Yield a survey, and the catalog of the run's effects if this process has them. A factory makes them anew."""
    subject = await off_loop(worker.db.read, partial(Subject.find, id=id, by=by))
    async with worker.host.effects_of(subject.run, subject.run.thread) as catalog:
        yield await off_loop(worker.db.read, partial(Survey.take, subject=subject, catalog=catalog)), catalog


async def plan(worker: Worker[Any], id: str, by: Principal) -> UndoPlan:
    """Say what `undo` would do with a run or an effect, and change nothing."""
    async with _surveyed(worker, id, by) as (survey, catalog):
        if catalog is None:
            raise _no_code(survey)
        return await off_loop(_shown, worker, survey, by)


def _no_code(survey: Survey) -> NotFound:
    what = f"A plan needs the code of {survey.subject.run.graph!r}, which this app does not have."
    return NotFound(f"{what} Ask where that is loaded.", code="no_graph")


def _shown(worker: Worker[Any], survey: Survey, by: Principal) -> UndoPlan:
    effect_of, refusal = worker.services.effect_of, survey.refusal(by)
    return UndoPlan(
        survey.id,
        survey.subject.run.id,
        survey.subject.run.thread,
        steps=[
            UndoStep(effect_of(it.original.id), it.undo.name, it.arguments, it.original.id in survey.shared)
            for it in survey.steps
            if it.undo is not None  # One whose undo is missing here is the obstacle.
        ],
        without_undo=[effect_of(row.id) for row in survey.without_undo],
        ends=tuple(run.id for run in survey.ends),
        obstacle=None if refusal is None else Problem(refusal.code, refusal.message),
    )


async def undo(
    worker: Worker[Any], id: str, by: Principal, *, reason: str | None = None, plan: str | None = None, wait: bool
) -> Run:
    """Have a run or an effect undone, and return the run that does it. The same request again gets the same run."""
    check_reason(reason)
    if not isinstance(plan, str | None):
        raise InvalidInput(f"`plan` must be the `id` of a plan from undo_plan. Got a {type(plan).__name__}.")
    # It is a new run, so it has the current policy. A process that has none must not be a way out of the old one.
    policy = None if worker.policy.current() is None else worker.policy.for_new_run()

    def record(tx: Tx, subject: Subject, catalog: Catalog | None) -> str:
        tx.lock(subject.run.thread_id)
        survey = Survey.take(tx, subject, catalog)
        if earlier := survey.answered_by(plan):
            return earlier.id
        if plan is not None and catalog is None:
            raise _no_code(survey)
        if plan not in (None, survey.id):
            raise Conflict("Things have changed since that plan was made. Look at a new one.", code="plan_changed")
        if refusal := survey.refusal(by):
            raise refusal
        if survey.live is not None:
            why = f"{by.id} asked for an effect that this run relies on to be undone, so it cannot go on."
            stops.end(tx, survey.live, RunStatus.FAILED, Problem(UNDONE, why), follows_policy=False)
        listed = [*survey.effect_ids, *(row.id for row in survey.without_undo if row.status in OPEN)]
        return undo_runs.begin(tx, subject.run, listed, by, policy=policy, plan=plan, reason=reason).id

    async with _surveyed(worker, id, by) as (seen, catalog):  # Whatever has to be imported is, before the write.
        run_id = await off_loop(worker.db.write, partial(record, subject=seen.subject, catalog=catalog))
    faults.reach("undo.requested")
    return await worker.outcome(run_id, wait=wait)


async def dismiss(worker: Worker[Any], effect_id: str, by: Principal, *, reason: str | None = None) -> None:
    """Take a stuck undo out of the inbox. Its effect stays as it is, and can still be undone."""
    check_reason(reason)

    def record(tx: Tx) -> None:
        effect = queries.find(tx, EffectDetails, effect_id, by)
        require_operator(by, "dismiss a stuck undo")
        tx.lock(effect.thread_id)
        if not stuck_undos.remove(tx, effect.id):
            raise Conflict(f"No undo of effect {effect.id} is stuck, so there is none to dismiss.", code="not_stuck")
        about = {"effect": effect.id, "name": effect.name, "by": by.id, "reason": reason}
        tx.emit(effect.thread_id, effect.run_id, "undo.dismissed", **about)

    await off_loop(worker.db.write, record)
