"""Sending each channel the notices that the outbox holds for it, at least once.

Each message goes in a thread of its own, with no transaction open, so a service that hangs holds up only its channel.
"""

import asyncio
import logging
from collections import Counter
from functools import partial

from counterfoil.core.notice import EVERY, NoticeKind
from counterfoil.engine.slots import guarded
from counterfoil.gate.concurrency import await_thread, in_thread
from counterfoil.server.notices import services
from counterfoil.server.notices.channels import Channel
from counterfoil.server.notices.services import Outcome, Wordings
from counterfoil.server.notices.wording import LISTED, Digest
from counterfoil.store.db.database import Database, off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import ChannelRecord, filled
from counterfoil.store.streams import notices

log = logging.getLogger("counterfoil")

_POLL_SECONDS = 1.0
# Apprise's own timeouts do not bound a reply that trickles in, or its wait after a 429.
_TIMEOUT_SECONDS, _LEASE_SECONDS = 60.0, 75.0
_ORDER = list(NoticeKind)


def deliver(channel: Channel, console: str, wordings: Wordings) -> Outcome:
    try:
        return in_thread(partial(services.send, channel.address, console, wordings)).result(_TIMEOUT_SECONDS)
    except TimeoutError:
        return Outcome(False, "The service did not answer in time.")


class NoticeSender:
    def __init__(self, db: Database, channels: list[Channel], public_url: str | None) -> None:
        self._db, self._console = db, f"{public_url}/console/"
        self._channels = {it.id: it for it in channels}
        self._sending: dict[str, asyncio.Task[None]] = {}

    def subscribe(self) -> None:
        """Put this server's channels in the database, so that any process on it fills the outbox for them."""
        wanted = {id: (it.name, it.route) for id, it in self._channels.items()}
        if dropped := self._db.write(partial(notices.subscribe, wanted=wanted)):
            log.warning(
                "Notices no longer go to %s, which this server's settings leave out.", ", ".join(sorted(dropped))
            )

    async def send(self) -> None:
        while self._channels:
            await guarded(self._begin_due, "look for notices")
            await asyncio.sleep(_POLL_SECONDS)

    async def _begin_due(self) -> None:
        idle = self._channels.keys() - self._sending.keys()
        for seen in await off_loop(self._db.read, partial(notices.with_notices_due, ours=idle)):
            self._sending[seen.id] = asyncio.create_task(self._attempt(seen))

    async def _attempt(self, seen: ChannelRecord) -> None:
        try:
            await guarded(partial(await_thread, self.attend, seen), "send a notice")
        finally:
            del self._sending[seen.id]

    def attend(self, seen: ChannelRecord) -> None:
        """Send a channel one message with all that is ready for it, unless another server does."""
        db, channel = self._db, self._channels[seen.id]
        batch, digest = db.read(partial(self._compose, channel=channel))
        if batch.settled:
            db.write(partial(notices.remove, notices=batch.settled))
        if digest is None or not db.write(partial(notices.take, seen=seen, seconds=_LEASE_SECONDS)):
            return
        is_sent, problem = deliver(channel, self._console, digest.wordings)
        if problem not in (None, seen.problem):
            log.warning("Notices to %s are failing. %s", channel.name, problem)
        if is_sent:
            db.write(partial(notices.note_sent, seen=seen, notices=batch.ready, problem=problem))
        else:
            db.write(partial(notices.note_failure, seen=seen, problem=filled(problem)))

    def _compose(self, tx: Tx, channel: Channel) -> tuple[notices.Batch, Digest | None]:
        batch = notices.batch(tx, channel.id)
        # A subject is told of once, under the most pressing of its kinds.
        distinct: dict[str, notices.Unsent] = {}
        for it in sorted(batch.ready, key=lambda it: (_ORDER.index(NoticeKind(it.kind)), it.due_at)):
            distinct.setdefault(it.subject_id, it)
        if not (items := list(distinct.values())):
            return batch, None
        tenants = channel.route.tenants
        return batch, Digest(
            self._console,
            counts=Counter(NoticeKind(it.kind) for it in items),
            listed=[notices.subject_of(tx, it) for it in items[:LISTED]],
            run_id=items[0].run_id if len({it.run_id for it in items}) == 1 else None,
            names_tenants=len(tenants) > 1 or EVERY in tenants,
            has_arguments=channel.has_arguments,
        )
