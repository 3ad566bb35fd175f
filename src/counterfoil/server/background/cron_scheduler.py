"""Firing crons. The transaction that accepts a cron's run also moves the cron on, so each time fires once.

Crons are not DBOS schedules, because a firing, the check of its owner's key and its next time have to share that
transaction, by the database's clock.
"""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from counterfoil.core import beat
from counterfoil.core.errors import Conflict, CounterfoilError, Unavailable
from counterfoil.engine.notifier import POLL_SECONDS
from counterfoil.engine.slots import guarded
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.background.cron_schedule import next_time
from counterfoil.server.runs import assistants
from counterfoil.server.sdk import new_runs
from counterfoil.server.sdk.requests import RunCreate
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.resources import api_keys, crons
from counterfoil.store.resources.crons import CronDetails
from counterfoil.store.runs import thread_search, workers
from counterfoil.store.schema import filled
from counterfoil.store.waiting.asleep import is_asleep

log = logging.getLogger("counterfoil")


def payload_of(cron: CronDetails) -> dict[str, Any]:
    """Return what a cron's runs are asked with: its creator's options, and its id in `configurable`."""
    config = cron.payload.get("config") or {}
    configurable = {**(config.get("configurable") or {}), "cron_id": cron.id}
    return {**cron.payload, "config": {**config, "configurable": configurable}}


def run_for(assistant_id: str, payload: dict[str, object]) -> RunCreate:
    """Return the request for a cron's run. Its input defaults to {}, since none would resume a paused thread."""
    ending = payload.get("on_run_completed")
    return RunCreate.model_validate({"input": {}, **payload, "assistant_id": assistant_id, "on_completion": ending})


async def keep(service: Service) -> None:
    async def fire_due() -> None:
        for cron in await service.read(partial(_due_here, service=service)):
            await guarded(partial(_fire, service, cron), f"fire cron {cron.id}")

    while not service.worker.is_closing:
        await guarded(fire_due, "look for crons")
        await asyncio.sleep(beat.about(POLL_SECONDS))


def _due_here(tx: Tx, service: Service) -> Sequence[CronDetails]:
    """Return the crons that are due, but for those whose graph only another process has. That one fires them."""
    if not (due := crons.due(tx)):
        return due
    theirs = {graph for it in workers.alive(tx).values() for graph in it.graphs} - {*service.graphs.sources}
    their_assistants = set(map(assistants.id_for, theirs))

    def is_theirs(cron: CronDetails) -> bool:
        known = assistants.find(tx, service, cron.tenant, cron.assistant_id)
        return cron.assistant_id in their_assistants if known is None else known.graph in theirs

    return [cron for cron in due if not (theirs and is_theirs(cron))]


def _require_awake(tx: Tx, thread_id: int) -> None:
    """Refuse to queue behind a run that sleeps. Days of firings would fill the tenant's queue, and then all run."""
    if is_asleep(tx, thread_search.get(tx, thread_id).last_run_id):
        raise Conflict("Its thread's run waits for a timer, a signal or an accepted effect.", code="thread_busy")


async def _fire(service: Service, cron: CronDetails) -> None:
    """Start a due cron's run, and set its next time. Times that passed while no server ran come to one run."""

    def advance(tx: Tx) -> bool:
        key = api_keys.status_of(tx, cron.key_id)
        if key in api_keys.ENDED:
            if crons.advance_if_unchanged(tx, cron, None):
                crons.change(tx, cron.id, enabled=False)
                log.warning("Cron %s has stopped, since the API key that made it is %s.", cron.id, key)
            return False
        after = max(tx.now, filled(cron.next_at))
        following = next_time(cron.schedule, cron.timezone, after, cron.end_at)
        is_over = cron.end_at is not None and tx.now > cron.end_at + 60
        return crons.advance_if_unchanged(tx, cron, following) and key == "active" and not is_over

    try:
        body = run_for(cron.assistant_id, payload_of(cron))
        body.metadata["cron_id"] = cron.id
        commit = await new_runs.prepare(service, Caller.restored(cron.caller, cron.key_id), cron.thread, body)
        if cron.thread_id is not None and body.multitask_strategy == "enqueue":
            await service.read(partial(_require_awake, thread_id=cron.thread_id))
        await service.dispatcher.submit(lambda tx: commit(tx) if advance(tx) else None)
    except Unavailable:
        raise
    except CounterfoilError as refusal:
        if await service.write(advance):
            log.warning("Cron %s was passed over this time. %s", cron.id, refusal)
