"""Firing crons. The transaction that accepts a cron's run also moves the cron on, so each time fires once."""

import asyncio
import logging
from datetime import UTC, datetime
from functools import partial
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from counterfoil.core import faults
from counterfoil.core.errors import CounterfoilError, InvalidInput, Unavailable
from counterfoil.server.bell import POLL_SECONDS
from counterfoil.server.dispatcher import guarded
from counterfoil.server.identity import Caller
from counterfoil.server.sdk import starting
from counterfoil.server.sdk.bodies import RunCreate
from counterfoil.server.service import Service
from counterfoil.store import crons, keys
from counterfoil.store.transaction import Row, Tx

log = logging.getLogger("counterfoil")


def next_time(schedule: str, timezone: str | None, after: float, end: float | None) -> float | None:
    try:
        zone = ZoneInfo(timezone) if timezone else UTC
    except (LookupError, ValueError, OSError):
        raise InvalidInput(f'timezone: There is no zone {timezone!r}. Use a name such as "Europe/Paris".') from None
    try:
        following = next(CronSim(schedule, datetime.fromtimestamp(after, zone)), None)
    except (CronSimError, ValueError) as error:
        raise InvalidInput(f'schedule: {error}. Use a cron expression, such as "0 9 * * 1-5".') from None
    return following.timestamp() if following and (end is None or following.timestamp() <= end) else None


def run_for(assistant_id: str, payload: dict[str, object]) -> RunCreate:
    """With no input a run would go on from wherever its thread was paused."""
    ending = payload.get("on_run_completed")
    return RunCreate.model_validate({"input": {}, **payload, "assistant_id": assistant_id, "on_completion": ending})


async def keep(service: Service) -> None:
    async def fire_due() -> None:
        for cron in await service.read(crons.due):
            await guarded(partial(_fire, service, cron), f"fire cron {cron.id}")

    while not service.worker.is_closing:
        await guarded(fire_due, "look for crons")
        await asyncio.sleep(POLL_SECONDS)


async def _fire(service: Service, cron: Row) -> None:
    """Times that passed while no server ran come to one run."""

    def advance(tx: Tx) -> bool:
        is_revoked = cron.key_id is not None and keys.is_revoked(tx, cron.key_id)
        following = (
            None if is_revoked else next_time(cron.schedule, cron.timezone, max(tx.now, cron.next_at), cron.end_at)
        )
        is_over = cron.end_at is not None and tx.now > cron.end_at + 60
        return crons.advance_if_unchanged(tx, cron, following) and not (is_revoked or is_over)

    try:
        body = run_for(cron.assistant_id, cron.payload)
        body.metadata["cron_id"] = cron.id
        commit = await starting.prepare(service, Caller.restored(cron.caller, cron.key_id), cron.thread, body)
        service.worker.drop(await service.write(lambda tx: commit(tx)[1] if advance(tx) else None))
        faults.reach("run.accepted")
    except Unavailable:
        raise
    except CounterfoilError as refusal:
        if await service.write(advance):
            log.warning("Cron %s was passed over this time. %s", cron.id, refusal)
