"""Stopping a leg: closing its span and its meter, and recording what becomes of its run."""

from collections.abc import Callable
from typing import TypeVar

from counterfoil.core import faults
from counterfoil.core.errors import Problem
from counterfoil.core.run import RunStatus
from counterfoil.engine.host import Finished, StopReason
from counterfoil.gate.leg import Leg
from counterfoil.policy import rules
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import approvals
from counterfoil.store.runs import stops
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import RunRecord

T = TypeVar("T")


def stop(leg: Leg, reason: StopReason, then: Callable[[Tx, RunRecord], T]) -> T:
    """Record the stop and give up the lease. `then` gets the stopped run in the same transaction.

    Raises `LeaseLost` if the run was cancelled or taken over meanwhile.
    """
    leg.tracer.leg.finish(reason.code if isinstance(reason, Problem) else None)
    leg.meter.finish(settle=isinstance(reason, Problem) or leg.spent is not None)
    faults.reach("leg.stopping")
    result = leg.journal.transact(lambda tx: then(tx, _record(tx, leg, reason)))
    faults.reach("leg.stopped")
    return result


def _record(tx: Tx, leg: Leg, reason: StopReason) -> RunRecord:
    match reason:
        case Finished():
            return stops.end(tx, leg.run, RunStatus.SUCCEEDED)
        case Problem():
            return stops.end(tx, leg.run, RunStatus.FAILED, reason)
        case Pause():
            if reason.spent is not None:
                approvals.ask_for_more(tx, leg.run, reason.spent, *rules.terms_of_grant(leg.current.policy))
            return stops.park(tx, leg.run, reason, leg.services.heartbeat.owner)
    return stops.hand_back(tx, leg.run)
