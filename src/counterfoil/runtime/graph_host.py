"""LangGraph as a host of the engine: finding a run's graph, and making the driver for each of its legs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from langgraph.runtime import RunControl
from langgraph_sdk.runtime import AccessContext

from counterfoil.core import limits
from counterfoil.core.effect import Effect
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.run import MCP_PREFIX, MCP_RUN, MCP_UNDO, Run
from counterfoil.engine.host import UNREAD, Finished, StopReason
from counterfoil.engine.worker import Worker, current_of
from counterfoil.gate.current import using
from counterfoil.gate.declare.catalog import Catalog, declared
from counterfoil.gate.declare.results import Codec
from counterfoil.gate.leg import Leg
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.execution import graph_questions, thread_pools
from counterfoil.graph.execution.driver import Beginning, Driver
from counterfoil.graph.loading.factory import RUNNING, Factory, Occasion
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.memory_store import Memory
from counterfoil.graph.state import graph_migration
from counterfoil.graph.streaming.feed import Feed
from counterfoil.policy.source import Source, restored
from counterfoil.runtime import tool_tracking, views
from counterfoil.runtime.admin import retention
from counterfoil.runtime.declared import Declared
from counterfoil.runtime.environment import Retention, Tracing
from counterfoil.runtime.project.registry import Graphs
from counterfoil.runtime.state import sdk_interrupts
from counterfoil.runtime.undo_driver import UndoProgram
from counterfoil.store.db.database import Database, off_loop
from counterfoil.store.db.engines import URL
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import policies, queries, sdk_runs
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.queries import EffectDetails, RunRows
from counterfoil.store.runs.runs import QueuedRun
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import QuestionRecord, RunRecord, SdkRunRecord, ThreadRecord
from counterfoil.store.streams import spans

log = logging.getLogger("counterfoil")

W = TypeVar("W")


class Awaited:
    """Gets the output of an SDK run that succeeds in this process, once its end has committed."""

    output: Any = UNREAD

    @property
    def has_output(self) -> bool:
        return self.output is not UNREAD


class GraphHost:
    def __init__(self, url: URL, lease: float, graphs: Graphs, codec: Codec) -> None:
        self.graphs, self.catalog, self.codec, self.graph_names = graphs, graphs.catalog, codec, list(graphs.sources)
        self.tracing, self._retention = Tracing.from_environment(), Retention.from_environment()
        self._exporter = None
        if self.tracing.trace_export != "off":
            from counterfoil.runtime.telemetry.export import Exporter

            self._exporter = Exporter(self.tracing)
        self.db = Database(url, lease)
        if self._exporter is not None:
            self._exporter.start(self.db)
        self.awaited: WeakValueDictionary[str, Awaited] = WeakValueDictionary()
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop of the project's code, in a server. Elsewhere that is the caller's."""

    def close(self) -> None:
        if self._exporter is not None:
            self._exporter.close()

    def awaiting(self, sdk_run_id: str) -> Awaited:
        """Return the place for an SDK run's output, which lasts as long as the caller keeps a reference to it."""
        return self.awaited.setdefault(sdk_run_id, Awaited())

    def memory(self, by: Principal, leg: Leg | None = None, loaded: LoadedGraph | None = None) -> Memory:
        return Memory(self.db, by, self.graphs.memory_ttl, leg, self.graphs.memory_index_for(loaded), self.loop)

    def graph_name(self, run: RunRecord | QueuedRun) -> str | None:
        if run.shape == MCP_UNDO:  # It belongs to no graph, so the queue of any will do.
            return next(iter(self.graph_names), run.graph) if _declares_served(run) else None
        return source.name if (source := self.graphs.source_of(run)) else None

    def at_hand(self, run: RunRecord, new_on: Thread | None = None) -> "_Program | None":
        loaded = self.graphs.of(run) if new_on is None else self.graphs.source_of(run)
        if run.undoing is not None:
            return None
        if not isinstance(loaded, LoadedGraph) or (new_on and new_on.checkpoint_seq and loaded.migrations):
            return None
        return _Program(self, loaded, loaded.version, loaded.shape)

    @asynccontextmanager
    async def open(self, run: RunRecord, thread: str) -> AsyncIterator["_Program | UndoProgram"]:
        if run.undoing is None:
            async with self._graph_to_run(run, thread) as loaded:
                yield _Program(self, loaded, loaded.version, loaded.shape)
            return
        async with self.effects_of(run, thread):
            yield UndoProgram(self, run.version, run.shape)

    @asynccontextmanager
    async def effects_of(self, run: RunRecord, thread: str) -> AsyncIterator[Catalog | None]:
        if run.shape in (MCP_RUN, MCP_UNDO):
            for effect in await off_loop(self.db.read, partial(queries.effects_of, run_id=run.id)):
                await off_loop(self.catalog.find, effect)  # This imports its module, where that can be done.
            yield self.catalog if _declares_served(run) else None
        elif self.graphs.source_of(run) is None:
            yield None
        else:
            async with self._graph_to_run(run, thread):
                yield self.catalog

    @asynccontextmanager
    async def _graph_to_run(self, run: RunRecord, thread: str) -> AsyncIterator[LoadedGraph]:
        async with self.graph_of(run, thread, RUNNING) as loaded:
            for effect in loaded.effects() if isinstance(self.graphs.source_of(run), Factory) else ():
                self.catalog.add(effect)
            yield loaded

    @asynccontextmanager
    async def graph_of(self, run: RunRecord, thread: str, access: AccessContext) -> AsyncIterator[LoadedGraph]:
        """Open the run's graph. A factory is given the run's own settings, whoever is asking."""
        source = self.graphs.required_for(run)
        at_hand = self.graphs.of(run) if access == "threads.read" or isinstance(source, LoadedGraph) else None
        if at_hand is not None:
            yield at_hand
            return
        assert isinstance(source, Factory)
        settings = Settings.unpack(run.settings)
        policy = restored(await off_loop(self.db.read, partial(policies.of_run, run=run)))
        current = current_of(run, thread, settings.context, policy)
        config = settings.config_for(thread, run.leg_id)
        occasion = Occasion(access, config, self.memory(current.principal), settings.user, settings.context)
        async with AsyncExitStack() as stack:
            with using(current):  # Which also marks the effects that the factory makes as this run's own.
                loaded = await stack.enter_async_context(source.open(occasion))
            yield loaded

    def context_of(self, run: RunRecord) -> Any:
        loaded, settings = self.graphs.of(run), Settings.unpack(run.settings)
        return loaded.context_of(settings) if loaded else settings.context

    def packed_answer(self, question: QuestionRecord, value: Any) -> bytes:
        packed = CODEC.pack(value, "The answer", limits.VALUE_BYTES)
        graph_questions.check_answer(question, value)
        return packed

    def bad_answer(self, question: QuestionRecord) -> InvalidInput:
        return graph_questions.malformed(question, f"the graph raised {question.refusal}")

    def effect_view(self, row: EffectDetails) -> Effect:
        return views.effect_of(row, self.catalog)

    def view(self, rows: RunRows, output: Any = UNREAD) -> Run:
        return views.run_of(rows, self.graphs, self.db, output)

    def do_what_is_due(self) -> None:
        for sdk_run in self.db.read(sdk_runs.done_lingering):
            self.db.write(partial(sdk_interrupts.stop_lingering, seen=sdk_run))
        retention.sweep(self.db, self._retention)

    def purge(self, tx: Tx) -> None:
        spans.purge(tx, self.tracing.trace_keep)


def _declares_served(run: RunRecord | QueuedRun) -> bool:
    """Return whether this process has the effect that an MCP client called."""
    return any(MCP_PREFIX + effect.name == run.graph for effect in declared())


GraphWorker = Worker[GraphHost]


def open_worker(
    kind: Callable[..., W], url: URL, lease: float, graphs: Graphs, policy: Source, codec: Codec = CODEC
) -> W:
    """Open the database, and make a `Worker` or a `DispatchedWorker` for these graphs."""
    declared, rules = Declared.so_far(), policy.current()
    # A process with neither graphs nor effects only reads and decides, and cannot tell what the rules are for.
    for warning in declared.warnings(rules) if rules is not None and (graphs.sources or declared.effects) else ():
        log.warning("%s", warning)
    host = GraphHost(url, lease, graphs, codec)
    return kind(host.db, host, policy, lease, traces_content=host.tracing.trace_content)


@dataclass(frozen=True)
class _Program:
    host: GraphHost
    loaded: LoadedGraph
    version: str | None
    shape: str

    def carry_over(self, run: RunRecord, thread: ThreadRecord) -> Batch:
        return graph_migration.carry_over(self.loaded, self.host.db, run, thread)

    def begin(self, tx: Tx, run: RunRecord, thread: Thread, sdk_run: SdkRunRecord | None) -> "_LegDriver":
        return _LegDriver(self.host, self.loaded, run, Beginning.read(tx, run, thread, sdk_run))


class _LegDriver:
    def __init__(self, host: GraphHost, loaded: LoadedGraph, run: RunRecord, beginning: Beginning) -> None:
        self._host, self._loaded, self._run, self._beginning = host, loaded, run, beginning
        self._control = RunControl()

    def context(self) -> Any:
        self._settings = Settings.unpack(self._run.settings)
        return self._loaded.context_of(self._settings)

    async def drive(self, leg: Leg, feed: Feed | None) -> StopReason | BaseException:
        store = self._host.memory(leg.current.principal, leg, self._loaded)
        driver = Driver(leg, self._loaded, self._settings, self._beginning, feed, store, self._control)
        with thread_pools.of_its_own(), tool_tracking.tracked():
            return await driver.drive()

    def drain(self) -> None:
        self._control.request_drain()

    def note_stop(self, tx: Tx, run: RunRecord, stop: StopReason) -> None:
        if isinstance(stop, Pause):
            sdk_interrupts.after_parking(tx, run, stop)
        elif isinstance(stop, Finished) and stop.output is not UNREAD:
            awaited = self._host.awaited.get(run.leg_id or "")
            if awaited is not None and self._loaded.keeps_its_output:
                tx.after_commit.append(partial(setattr, awaited, "output", stop.output))
