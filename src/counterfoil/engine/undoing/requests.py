"""Previewing an undo, asking for one, cancelling a run with or without one, and dismissing one that is stuck."""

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
from counterfoil.engine.undoing.survey import Subject, Survey, require_may_undo
from counterfoil.engine.worker import Worker
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, stops
from counterfoil.store.runs.queries import EffectDetails, RunDetails
from counterfoil.store.schema import RunRecord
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


def _check_plan(plan: object) -> None:
    if not isinstance(plan, str | None):
        raise InvalidInput(f"`plan` must be the `id` of a plan from undo_plan. Got a {type(plan).__name__}.")


def _require_as_planned(survey: Survey, plan: str | None, catalog: Catalog | None, by: Principal) -> None:
    if plan is not None and catalog is None:
        raise _no_code(survey)
    if plan not in (None, survey.id):
        raise Conflict("Things have changed since that plan was made. Look at a new one.", code="plan_changed")
    if refusal := survey.refusal(by):
        raise refusal


async def undo(
    worker: Worker[Any], id: str, by: Principal, *, reason: str | None = None, plan: str | None = None, wait: bool
) -> Run:
    """Have a run or an effect undone, and return the run that does it. The same request again gets the same run."""
    check_reason(reason)
    _check_plan(plan)
    # It is a new run, so it has the current policy. A process that has none must not be a way out of the old one.
    policy = None if worker.policy.current() is None else worker.policy.for_new_run()

    def record(tx: Tx, subject: Subject, catalog: Catalog | None) -> str:
        tx.lock(subject.run.thread_id)
        survey = Survey.take(tx, subject, catalog)
        if earlier := survey.answered_by(plan):
            return earlier.id
        _require_as_planned(survey, plan, catalog, by)
        if survey.live is not None:
            why = f"{by.id} asked for an effect that this run relies on to be undone, so it cannot go on."
            stops.end(tx, survey.live, RunStatus.FAILED, Problem(UNDONE, why), follows_policy=False)
        listed = [*survey.effect_ids, *(row.id for row in survey.without_undo if row.status in OPEN)]
        return undo_runs.begin(tx, subject.run, listed, by, policy=policy, plan=plan, reason=reason).id

    async with _surveyed(worker, id, by) as (seen, catalog):  # Whatever has to be imported is, before the write.
        run_id = await off_loop(worker.db.write, partial(record, subject=seen.subject, catalog=catalog))
    faults.reach("undo.requested")
    return await worker.outcome(run_id, wait=wait)


async def cancel(
    worker: Worker[Any], run_id: str, by: Principal, *, undo: bool = False, plan: str | None = None, wait: bool = False
) -> Run:
    """End a run, and queue the undoing of its effects if the caller or its policy asks. `wait` is for that undo."""
    if not isinstance(undo, bool):
        raise InvalidInput(f"`undo` must be True or False. Got {undo!r:.80}.")
    _check_plan(plan)
    if plan is not None and not undo:
        raise InvalidInput("`plan` goes only with `undo`. Ask for that too, or leave the plan out.")

    def record(tx: Tx, catalog: Catalog | None = None) -> RunRecord | None:
        seen = queries.find_own(tx, RunDetails, run_id, by)
        if undo:
            require_may_undo(by, seen)
        tx.lock(seen.thread_id)
        survey = None if plan is None else Survey.take(tx, Subject.find(tx, run_id, by), catalog)
        cancelled = stops.cancel_if_live(tx, seen, by)
        if survey is not None:  # A refusal takes the cancellation back.
            _require_as_planned(survey, plan, catalog, by)
        return undo_runs.follow(tx, cancelled, by if undo else None)

    if plan is None:
        undo_run = await off_loop(worker.db.write, record)
    else:
        async with _surveyed(worker, run_id, by) as (_, catalog):
            undo_run = await off_loop(worker.db.write, partial(record, catalog=catalog))
    if undo_run is not None:
        faults.reach("undo.requested")
        await worker.outcome(undo_run.id, wait=wait)
    return await worker.outcome(run_id, wait=False)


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
