"""Admitting a request: authenticating its caller, and applying their tenant's rate limit."""

import math
import time
from contextlib import suppress

from limits import parse
from limits.aio import storage, strategies  # The other kind starts a thread at nearly every request.
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Receive, Scope

from counterfoil.core.errors import CounterfoilError
from counterfoil.server.auth.authentication import Caller, Identities
from counterfoil.server.http.problems import too_many
from counterfoil.server.http.request_body import CheckedRequest
from counterfoil.server.service import Service


class Admitter:
    def __init__(self, service: Service) -> None:
        self.service, self.identities = service, Identities(service)
        self._rate = parse(service.options.rate)
        self._limiter = strategies.FixedWindowRateLimiter(storage.MemoryStorage())

    async def admit(self, request: HTTPConnection) -> Caller:
        caller = await self.identities.of(request)
        if not await self._limiter.hit(self._rate, caller.by.tenant):
            wait = (await self._limiter.get_window_stats(self._rate, caller.by.tenant)).reset_time - time.time()
            message = f"This tenant has passed its rate of requests, {self._rate}. Wait, and send this one again."
            raise too_many("rate_limited", message, max(1, math.ceil(wait)))
        return caller

    async def admit_to_custom(self, scope: Scope, receive: Receive) -> Caller:
        """Admit a request to the project's own app, whose routes may take a body of any kind and size."""
        if scope["type"] != "http":
            return await self.admit(HTTPConnection(scope))
        request = CheckedRequest(scope, receive)
        if self.identities.asks_for("body"):
            with suppress(CounterfoilError, ClientDisconnect):
                await request.json()
        return await self.admit(request)
