"""Authenticating again a caller whose stream is still open, by their session or by the project's `Auth`."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from counterfoil.core.errors import Forbidden, NotFound
from counterfoil.engine.notifier import Listener, News
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.problems import Refused
from counterfoil.store.db.transaction import Tx
from counterfoil.store.streams import topics

# How long an answer of the project's `Auth` holds. docs/serve/identity.md states both.
RECHECK_SECONDS = 5.0
_ANSWER_SECONDS = 10.0


class Recheck:
    """Checks that one stream's reader is still admitted. Await it or `wait` between readings. It raises `Refused`.

    `authorize` repeats the check of the stream's route, for the caller as they are now. Without it they must
    keep their roles. An API key's roles never change. Each reading calls `require_key` in its own transaction, and
    `topics` wakes an idle stream for one when the key ends.
    """

    def __init__(self, caller: Caller, authorize: Callable[[Caller], Awaitable[object]] | None = None) -> None:
        self._caller, self._authorize, self._asked_at = caller, authorize, time.monotonic()
        self.topics = [topics.key(caller.key_id)] if caller.key_id else []

    def require_key(self, tx: Tx) -> None:
        self._caller.require_key(tx)

    async def wait(self, listener: Listener) -> News:
        """Wait for news or a token, or until the caller has had to be authenticated again."""
        due = self._caller.authenticate_again and self._asked_at + RECHECK_SECONDS - time.monotonic()
        news = await listener.wait(due)
        await self()
        return news

    async def __call__(self) -> None:
        again, now = self._caller.authenticate_again, time.monotonic()
        if again is None or now - self._asked_at < RECHECK_SECONDS:
            return
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._require_admitted(await again())
        except (Forbidden, NotFound):
            raise _lost_access() from None
        except TimeoutError:
            raise Refused(503, "refused", "Authentication did not answer in time. Join again.") from None
        self._asked_at = now

    async def _require_admitted(self, present: Caller) -> None:
        was, now = self._caller.by, present.by
        if (was.id, was.tenant) != (now.id, now.tenant):
            raise _lost_access()
        if self._authorize is not None:
            await self._authorize(present)
        elif not was.roles <= now.roles:
            raise _lost_access()


def _lost_access() -> Refused:
    return Refused(403, "forbidden", "You no longer have the access with which this stream was opened.")
