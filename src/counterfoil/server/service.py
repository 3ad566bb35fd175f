"""What every route and background task of one server shares."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from langgraph_sdk import Auth

from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.engine.dbos_queue import DbosQueue
from counterfoil.engine.dispatcher import DispatchedWorker, Dispatcher
from counterfoil.engine.graph_loop import GraphLoop
from counterfoil.engine.run_queue import LocalQueue, Queue
from counterfoil.engine.slot_loans import SlotLoans
from counterfoil.engine.slots import Slots
from counterfoil.gate.concurrency import in_thread
from counterfoil.graph.loading.factory import Occasion
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.policy.source import Source
from counterfoil.runtime.graph_host import GraphHost, open_worker
from counterfoil.runtime.project.registry import Graphs
from counterfoil.runtime.state import thread_state
from counterfoil.server.manifest import ServerManifest
from counterfoil.server.options import Options
from counterfoil.server.sso.settings import SsoSettings
from counterfoil.server.workers.link import Link
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.engines import URL
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs
from counterfoil.store.schema import ThreadRecord

T = TypeVar("T")

_PROBE_SECONDS = 2.0


def _queue_for(slots: Slots, options: Options, *, listens: bool) -> Queue:
    return LocalQueue(slots) if slots.worker.db.path else DbosQueue(slots, options.drain, is_lazy=listens)


class Service:
    def __init__(
        self,
        url: URL,
        graphs: Graphs,
        policy: Source,
        options: Options,
        server_manifest: ServerManifest,
        auth: Auth | None,
        *,
        drives: bool,
        listens: bool,
        link: Link | None,
    ) -> None:
        self.graphs, self.options, self.server_manifest, self.auth = graphs, options, server_manifest, auth
        self.sso = SsoSettings.if_set(options.public_url)
        self.worker: DispatchedWorker[GraphHost] = open_worker(DispatchedWorker, url, options.lease, graphs, policy)
        self.db, self.host, self.notifier = self.worker.db, self.worker.host, self.worker.notifier
        self.peek, self.loops = self.db.peek, GraphLoop()
        self.host.loop = self.loops.shared
        self.slots = Slots(self.worker, self.notifier, self.loops, options.concurrency, options.workers if link else 1)
        self.loans = SlotLoans(self.slots)
        self.dispatcher = Dispatcher(self.slots, _queue_for(self.slots, options, listens=listens) if drives else None)
        self.link, self.started_at = link, link.started_at if link else time.time()
        if link and self.db.path:  # SQLite has no notifications of its own.
            self.notifier.others = link
        self._probe: asyncio.Future[float] | None = None

    async def read(self, work: Callable[[Tx], T]) -> T:
        return await off_loop(self.db.read, work)

    async def write(self, work: Callable[[Tx], T]) -> T:
        return await off_loop(self.db.write, work)

    async def database_answers(self) -> bool:
        """Probe the database without waiting out a restart. Callers share one probe, so that none pile up."""
        if self._probe is None or self._probe.done():  # Asking the time also checks the encryption keys.
            self._probe = asyncio.wrap_future(in_thread(partial(self.db.read, lambda tx: tx.now)))
        probe = self._probe
        await asyncio.wait([probe], timeout=_PROBE_SECONDS)
        return probe.done() and probe.exception() is None

    async def graph_for(self, by: Principal, name: str, settings: Settings) -> LoadedGraph:
        """Return a graph to look at, where there is no thread to take it from."""
        occasion = Occasion("assistants.read", settings.config_for(None, None), self.host.memory(by), settings.user)

        async def make() -> LoadedGraph:
            async with self.graphs.opened(name, occasion) as loaded:
                return loaded

        return await self.loops.run(make)

    async def make_graph_of(self, run_id: str) -> None:
        """Call the factory of a run's graph, if it has one that this process has not called yet."""
        run, thread = await self.read(partial(runs.with_thread, run_id=run_id))
        if self.graphs.source_of(run) and not self.graphs.of(run) and run.shape and thread.deleted_at is None:
            with suppress(InvalidInput):
                await self.graph_to_read(thread)

    async def graph_to_read(self, thread: ThreadRecord, user: dict[str, Any] | None = None) -> LoadedGraph:
        """Return the graph that reads a thread. Give the caller as `user` wherever it may have had no run."""
        author = await self.peek(lambda tx: thread_state.author_of(tx, thread))

        async def make() -> LoadedGraph:
            async with thread_state.graph_of(self.host, thread, author, "threads.read", user) as loaded:
                return loaded

        return (self.graphs.of(author) if author else None) or await self.loops.run(make)
