"""Doing what has come due, and carrying on the runs that nobody is driving. Safe to run anywhere, at any time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import Conflict, Unavailable
from counterfoil.core.run import MOVING, Run
from counterfoil.engine import resumption
from counterfoil.engine.host import Host
from counterfoil.engine.run_queue import in_turns
from counterfoil.engine.worker import Turn, Worker
from counterfoil.gate.call import disabled_effects
from counterfoil.gate.call.reconcile import reconcile
from counterfoil.gate.concurrency import in_thread
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import approvals, completions, ledger, ledger_queries
from counterfoil.store.runs import held_requests, mcp_runs, runs, waits
from counterfoil.store.runs.runs import QueuedRun
from counterfoil.store.schema import EffectRecord
from counterfoil.store.state import memories
from counterfoil.store.streams import stream_parts
from counterfoil.store.waiting import timers

log = logging.getLogger("counterfoil")

T = TypeVar("T")
R = TypeVar("R", EffectRecord, QueuedRun)

# Runs mostly wait on models and services. This many keeps a backlog moving without flooding either.
_AT_ONCE = 16


async def recover(worker: Worker[Any]) -> list[Run]:
    loop = asyncio.get_running_loop()
    await wake_timers(worker)
    due = await off_loop(do_what_is_due, worker)
    await _each(due, lambda effect: asyncio.wrap_future(in_thread(partial(attend, worker, effect, loop))), _AT_ONCE)
    for thread_id in await off_loop(worker.db.read, held_requests.ready_threads):
        await off_loop(worker.db.write, partial(held_requests.promote, thread_id=thread_id))
    found = await off_loop(worker.db.read, partial(runs.claimable, owner=worker.owner))
    # Runs that have already died twice go last and alone, so that the one to blame takes no other with it.
    sound, suspect = [run for run in found if not run.recoveries], [run for run in found if run.recoveries]
    carry_on = partial(_carry_on, worker)
    moved = [*await _each(in_turns(sound), carry_on, _AT_ONCE), *await _each(suspect, carry_on, 1)]
    return [run for run in moved if run is not None]


async def _each(rows: Sequence[R], work: Callable[[R], Awaitable[T]], at_once: int) -> list[T | None]:
    slots = asyncio.Semaphore(at_once)

    async def one(row: R) -> T | None:
        async with slots:
            try:
                return await work(row)
            except Unavailable:
                raise
            except Conflict as refusal:
                log.warning("%s", refusal)
            except Exception:
                log.exception("Could not attend to %s", row.id)
            return None

    return await asyncio.gather(*map(one, rows))


async def wake_timers(worker: Worker[Any]) -> None:
    """Queue the runs whose timers and timeouts are due. Other writers get their turn between batches."""
    while not worker.is_closing and (batch := await off_loop(worker.db.read, timers.next_batch)):
        await off_loop(worker.db.write_and_rest, partial(timers.wake_if_due, seen=batch))
        if len(batch) < timers.BATCH:
            return


def do_what_is_due(worker: Worker[Any], *, purges: bool = True) -> list[EffectRecord]:
    """End the waits whose time has come, and delete what has expired. Return the effects that need a lookup."""
    db = worker.db
    overdue, deserted, resumes = db.read(
        lambda tx: (approvals.overdue(tx), mcp_runs.deserted(tx, worker.owner), held_requests.due_resumes(tx))
    )
    for approval in overdue:
        db.write(partial(approvals.expire_if_due, seen=approval))
    for run in deserted:
        db.write(partial(mcp_runs.tidy_if_deserted, seen=run, owner=worker.owner))
    disabled_effects.void_approvals(db)
    resumption.record_due(db, resumes)
    if purges:
        db.write(partial(_purge, host=worker.host))
    worker.host.do_what_is_due()
    return db.read(partial(ledger_queries.unattended, owner=worker.owner))


def _purge(tx: Tx, host: Host) -> None:
    memories.purge_expired(tx)
    stream_parts.purge(tx)
    completions.purge(tx)
    host.purge(tx)


def attend(worker: Worker[Any], seen: EffectRecord, loop: asyncio.AbstractEventLoop) -> None:
    """Look up an unknown or accepted effect, and wake its run if that could now send it again."""
    db = worker.db
    run = db.read(partial(runs.get, run_id=seen.run_id))
    definition = worker.host.catalog.find(seen)
    if definition is not None and definition.is_transient:
        definition = None
    if definition is None and worker.host.graph_name(run) is None:  # Left as it is, for a process that has the code.
        db.write(partial(ledger.mark_unknown_if_deserted, seen=seen, owner=worker.owner))
        return
    effect = db.write(partial(ledger.take_if_due, seen=seen, owner=worker.owner))
    if effect is None:
        return
    if definition is not None:
        effect = reconcile(worker.services, definition, effect, worker.services.current_of(run.id), loop)

    def wake_if_useful(tx: Tx) -> None:
        # An effect that cannot be found from here may still be found by running the graph up to it.
        if definition is None or ledger.may_resend(effect, tx.now):
            runs.wake_if_waiting(tx, run.thread_id, run.id)
            waits.mark_woken(tx, run.id, effect.id)

    if effect.status in (EffectStatus.UNKNOWN, EffectStatus.ACCEPTED):
        db.write(wake_if_useful)


async def _carry_on(worker: Worker[Any], queued: QueuedRun) -> Run | None:
    """Return the run if this process drove it, or gave up on it, and it has stopped."""
    turn = Turn(is_moving=False) if worker.is_closing else await worker.carry_on(queued.id)
    if not (turn.was_driven or turn.is_moving):
        return None
    run = await off_loop(turn.stopped or partial(worker.read_run, queued.id))
    gave_up = run.error is not None and run.error.code in ("crash_loop", "factory_failed")
    return run if gave_up or (turn.was_driven and run.status not in MOVING) else None
