"""Counting each tenant's requests against the server's rate."""

import math
import time

from limits import parse
from limits.aio import storage, strategies  # The other kind starts a thread at nearly every request.


class RateLimit:
    def __init__(self, rate: str) -> None:
        self._rate, self._limiter = parse(rate), strategies.FixedWindowRateLimiter(storage.MemoryStorage())

    async def count(self, tenant: str) -> int:
        """Count a request, and return the seconds for which it has to wait: none, if it is within the rate."""
        if await self._limiter.hit(self._rate, tenant):
            return 0
        return max(1, math.ceil((await self._limiter.get_window_stats(self._rate, tenant)).reset_time - time.time()))
