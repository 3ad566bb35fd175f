"""Saying what `admission` is going to read, in its order, so that on PostgreSQL it all goes in one round trip.

These follow the way of a call that is new. For any other, some of the reads are made again, or go unused.
"""

from dataclasses import replace

from counterfoil.core.action import Action, Site
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets, calls, gaps, history, refusals
from counterfoil.store.schema import RunRecord


def with_fence(tx: Tx, run: RunRecord, thread: str, action: Action, site: Site, recorded: calls.Recorded) -> None:
    """Call this before the thread is locked."""
    if tx.dialect == "postgresql":  # SQLite would only pay for the digests.
        calls.expect_calls(tx, run, action, site, recorded)
        if action.reversal is None and action.undo is None:  # The others lock no effect until `undos.take_turn`.
            _for_proposal(tx, run, thread, action, site)


def after_turn(call: calls.RecordedCall) -> None:
    if call.tx.dialect == "postgresql" and call.action.undo is not None and call.binding is None:
        _for_proposal(call.tx, call.run, call.thread.name, call.action, call.site)


def _for_proposal(tx: Tx, run: RunRecord, thread: str, action: Action, site: Site) -> None:
    history.expect_history(tx, run.tenant, thread, action, site)
    if action.undo is not None:
        history.expect_history(tx, run.tenant, thread, replace(action, name=action.undo), site)
    if action.key is None:
        refusals.expect_keyless(tx, run, action.name)
    for_start(tx, run)


def for_start(tx: Tx, run: RunRecord) -> None:
    gaps.expect_current(tx)
    budgets.expect_charge(tx, run)
