"""Telling whether a run is *asleep*: it waits only for timers, signals and accepted effects, and needs nobody."""

from sqlalchemy import ColumnElement, and_, bindparam, exists, or_, select

from counterfoil.core.effect_state import State
from counterfoil.core.run import RunStatus, WaitKind
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import effects, runs, waits

_IS_SHARED = waits.c.kind == WaitKind.SHARED_EFFECT
_IS_ACCEPTED = exists().where(effects.c.id == waits.c.subject_id, effects.c.state == State.ACCEPTED)


def _waits_for(shared: ColumnElement[bool], *kinds: WaitKind) -> ColumnElement[bool]:
    return exists().where(waits.c.run_id == runs.c.id, or_(_IS_SHARED & shared, *(waits.c.kind == it for it in kinds)))


IS_ASLEEP = and_(
    runs.c.status == RunStatus.WAITING,
    _waits_for(_IS_ACCEPTED, WaitKind.TIMER, WaitKind.SIGNAL, WaitKind.ACCEPTED_EFFECT),
    ~_waits_for(~_IS_ACCEPTED, WaitKind.APPROVAL, WaitKind.QUESTION, WaitKind.UNKNOWN_EFFECT),
)
"""A condition for a query of `runs`."""
_IF_ASLEEP = Prepared(select(runs.c.id).where(runs.c.id == bindparam("id"), IS_ASLEEP))


def is_asleep(tx: Tx, run_id: str | None) -> bool:
    return run_id is not None and tx.first(_IF_ASLEEP, id=run_id) is not None
