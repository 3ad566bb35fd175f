"""Following a thread's events as they are written, by any process."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from counterfoil.core import limits
from counterfoil.core.run import Event
from counterfoil.engine.worker import Worker
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.streams import events

# Quick while tokens flow, and easy on the database while a run waits for a person.
_SHORTEST_POLL, _LONGEST_POLL = 0.02, 0.25


async def follow(
    worker: Worker[Any],
    thread_id: int,
    after: int,
    check: Callable[[Tx], None] = lambda _: None,
    pause: Callable[[], Awaitable[None]] | None = None,
    after_token: int | None = None,
    recheck: Callable[[], Awaitable[None]] | None = None,
) -> AsyncIterator[Event]:
    """Yield a thread's events past `after`. `pause` lasts until there may be more to read.

    `recheck` comes before each reading and `check` inside it, and either may raise. Without `after_token`, which is the
    `number` of one, tokens begin with the next to be written.
    """

    def read(tx: Tx) -> tuple[Sequence[Event], int]:
        check(tx)
        return events.with_tokens(tx, thread_id, seq=after, token=token, limit=limits.PAGE)

    mark = partial(off_loop, worker.db.write, partial(events.mark_followed, thread_id=thread_id))
    latest: int = await mark()
    token = latest if after_token is None else after_token
    marked_at, delay = time.monotonic(), _SHORTEST_POLL
    while not worker.is_closing:
        if recheck is not None:
            await recheck()
        page, token = await off_loop(worker.db.read, read)
        for event in page:
            after = max(after, event.seq)
            yield event
        if time.monotonic() - marked_at > events.FOLLOW_SECONDS / 3:
            await mark()
            marked_at = time.monotonic()
        delay = _SHORTEST_POLL if page else min(delay * 1.5, _LONGEST_POLL)
        if len(page) < limits.PAGE:
            await (pause() if pause else asyncio.sleep(delay))
