"""What a server's effects are governed with: a database, a policy, and a way to tell who is calling."""

import logging
import os
import threading
import time
import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from fastmcp.exceptions import ToolError
from fastmcp.server.auth import AccessToken

from counterfoil.core.errors import InvalidInput, describe
from counterfoil.core.principal import LOCAL, Principal
from counterfoil.core.run import MCP_RUN, MCP_UNDO
from counterfoil.engine.worker import Worker
from counterfoil.gate.concurrency import in_thread, outcome_of
from counterfoil.mcp.serving.results import ResultCodec
from counterfoil.policy.source import Given, Source
from counterfoil.store.db import engines
from counterfoil.store.runs import runs

log = logging.getLogger("counterfoil")

Identify = Callable[[AccessToken | None], Principal]

_LEASE = 10  # As an app's.
_SWEEP_SECONDS = 10  # A client that comes back waits for no sweep, so there is no hurry.


class Setup:
    def __init__(self, db: str | os.PathLike[str] | None, policy: Given, principal: Identify | None) -> None:
        if principal is not None and not callable(principal):
            raise InvalidInput(f"principal must be a function of the access token. Got {principal!r:.80}.")
        self._url = engines.parse(db)
        self._policy = Source(os.environ.get("COUNTERFOIL_POLICY") or None if policy is None else policy)
        self._identify = principal or _bearer_of
        self._worker: Worker[Any] | None = None
        self._opening, self._sweeping = threading.Lock(), threading.Lock()
        self._sweep_at = 0.0

    def principal(self, token: AccessToken | None) -> Principal:
        try:
            found = self._identify(token)
            if not isinstance(found, Principal):
                raise InvalidInput(f"`principal` must return a Principal. It returned a {type(found).__name__}.")
        except Exception as error:
            # Only the kind of a stranger's error: its text may quote the token.
            why = describe(error) if isinstance(error, InvalidInput) else type(error).__name__
            log.warning("A caller could not be identified: %s", why)
            raise ToolError("The server could not tell who is calling, so this call was not carried out.") from None
        return found

    def worker(self) -> Worker[Any]:
        """Return the worker. It opens at the first effect, so a server starts quickly and reads need no database."""
        from counterfoil.runtime.graph_host import open_worker
        from counterfoil.runtime.project.registry import Graphs

        with self._opening:
            if self._worker is None or self._worker.pid != os.getpid():
                self._worker = open_worker(Worker, self._url, _LEASE, Graphs({}, None, {}), self._policy, ResultCodec())
                weakref.finalize(self, self._worker.abandon).atexit = False
            return self._worker

    def sweep_if_due(self, loop: AbstractEventLoop) -> None:
        """Start a background sweep if one is due, for the calls whose clients have not come back, and for undos."""
        if self._worker is not None and time.monotonic() >= self._sweep_at and self._sweeping.acquire(blocking=False):
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS
            Context().run(in_thread, partial(self._sweep, self._worker, loop))  # It is no part of this request.

    def _sweep(self, worker: Worker[Any], loop: AbstractEventLoop) -> None:
        from counterfoil.engine import sweeper

        try:
            for effect in sweeper.do_what_is_due(worker):
                if worker.db.read(partial(runs.get, run_id=effect.run_id)).shape in (MCP_RUN, MCP_UNDO):
                    sweeper.attend(worker, effect, loop)
            for run in worker.db.read(partial(runs.claimable, owner=worker.owner)):
                if run.shape == MCP_UNDO:
                    outcome_of(worker.carry_on(run.id), loop)
        except Exception as error:
            log.warning("Could not do what is due: %s", describe(error))
        finally:
            self._sweeping.release()


def _bearer_of(token: AccessToken | None) -> Principal:
    """Return the principal that a token names. Scopes are not roles, since a client chooses its own scopes."""
    if token is None:
        return LOCAL
    claims = token.claims
    id = token.subject or claims.get("sub") or token.client_id
    roles = claims.get("roles") or []
    if not isinstance(roles, list | tuple):
        raise InvalidInput("The token's claim `roles` must be a list of names.")
    return Principal(id, claims.get("tenant", "default"), roles)
