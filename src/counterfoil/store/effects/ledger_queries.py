"""Finding effects by the calls that they answer, or by their need of attention. Nothing here changes one."""

from dataclasses import dataclass

from sqlalchemy import bindparam, or_, select

from counterfoil.core.effect import HAPPENED, OPEN
from counterfoil.core.run import MOVING
from counterfoil.store import schema
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects.ledger import is_sending
from counterfoil.store.runs.runs import Owner
from counterfoil.store.schema import (
    EffectRecord,
    approvals,
    calls,
    effects,
    runs,
    status_in,
    threads,
)


@dataclass(frozen=True)
class CalledEffect(EffectRecord):
    """An effect, with what is known of one call that it answers."""

    tool_call_id: str | None
    conflict: bool
    call_path: str
    call_name: str
    """Not the effect's, where an undo waits for its original or the reverse."""
    due_at: float | None
    """When the effect is next looked up."""


_WAITS = schema.waits
_IS_OWN_WAIT = (_WAITS.c.subject_id == effects.c.id) & (_WAITS.c.run_id == effects.c.run_id)
_CALLED = (
    select(effects, calls.c.tool_call_id, calls.c.conflict, calls.c.path.label("call_path"), _WAITS.c.due_at)
    .add_columns(calls.c.name.label("call_name"))
    .join_from(calls, effects)
    .outerjoin(_WAITS, _IS_OWN_WAIT)
    .order_by(effects.c.created_at)
)
_AT_REST = select(effects).join_from(effects, runs).where(~status_in(runs, MOVING))
_DUE = Prepared(_AT_REST.join(_WAITS, _IS_OWN_WAIT).where(_WAITS.c.due_at <= bindparam("now")))
_IN_FLIGHT = Prepared(_AT_REST.where(status_in(effects, OPEN), effects.c.sender_until.is_not(None)))


def unattended(tx: Tx, owner: Owner) -> list[EffectRecord]:
    """Return the open effects that are due or deserted, and that no leg of their own run is about to reach."""
    deserted = (effect for effect in tx.records(EffectRecord, _IN_FLIGHT) if not is_sending(effect, owner, tx.now))
    return list({effect.id: effect for effect in (*tx.records(EffectRecord, _DUE, now=tx.now), *deserted)}.values())


def awaiting_approval(tx: Tx) -> list[EffectRecord]:
    """Return the effects with a pending approval, across all tenants."""
    return tx.records(
        EffectRecord, select(effects).join_from(effects, approvals).join(_WAITS, _WAITS.c.subject_id == approvals.c.id)
    )


def calls_of(tx: Tx, thread_id: int, tasks: set[str]) -> list[CalledEffect]:
    """Return the effects that these top-level tasks asked for."""
    under = or_(False, *(calls.c.path.contains(task, autoescape=True) for task in tasks))
    family = [thread_id, *(tx.get(threads, thread_id).ancestors or ())]
    return tx.records(CalledEffect, _CALLED.where(calls.c.thread_id.in_(family), under))


def sent_in(tx: Tx, thread_id: int, scopes: set[str]) -> EffectRecord | None:
    """Return an effect that a call in one of these scopes has, or may have, carried out."""
    query = select(effects).join_from(calls, effects).where(calls.c.thread_id == thread_id, calls.c.scope.in_(scopes))
    bound = tx.records(EffectRecord, query.where(status_in(effects, (*OPEN, *HAPPENED)), ~calls.c.conflict))
    return next((effect for effect in bound if not effect.known_not_applied), None)


def awaited_by(tx: Tx, run_id: str) -> list[CalledEffect]:
    """Return the open effects that the run's calls were given."""
    rows = tx.records(CalledEffect, _CALLED.where(calls.c.run_id == run_id, status_in(effects, OPEN)))
    # One that is known not to have happened, and is at rest, waits for an answer and not for an outcome.
    awaited = (row for row in rows if not (row.known_not_applied and row.run_id == run_id and not row.sender))
    return list({row.id: row for row in awaited}.values())
