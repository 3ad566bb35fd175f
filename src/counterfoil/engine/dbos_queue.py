"""The queue of runs between workers, built on DBOS: a queue for each graph, in which tenants take turns.

A workflow is one try at one leg, and carries only the run's id. The lease decides whether it may do anything, so one
that runs twice, or late, is harmless. DBOS does not take back what a dead process had dequeued; `_tidy` does.

A run that need not wait is not queued: a worker with room, and nothing in its queues, claims it at once. The way
through a queue is five transactions longer. So a server loads DBOS, which takes half a second, only once a run has to
wait. It does so as it starts wherever that might be refused, so that the refusal does not come at its busiest moment.
"""

import asyncio
import contextvars
import logging
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from counterfoil.core.errors import InvalidInput
from counterfoil.engine.run_queue import Queue, in_turns
from counterfoil.engine.slots import SUSPECT, Slots
from counterfoil.gate.concurrency import in_thread
from counterfoil.store.db import engines
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.notify import WORK
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queue_entries, workers
from counterfoil.store.runs.runs import QueuedRun

if TYPE_CHECKING:
    from dbos import EnqueueOptions

_APPLICATION, _SCHEMA, _WORKFLOW = "counterfoil", "cf_dbos", "leg"
# DBOS gives a workflow only to the version that queued it. A run has to pass from old code to new.
_VERSION = "any"
_OVER = ["SUCCESS", "ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_AT_ONCE = 200
# Notifications wake a queue sooner. This is for the ones that are lost.
_POLL_SECONDS = 0.25
# Dequeued beyond a worker's slots, so that a freed slot need not wait for the queue.
_AHEAD = 1
# DBOS has room again once it has recorded a workflow's end, and does not say when that is.
_FREED_AFTER = 0.03
# Its transactions are as short as ours.
_CONNECTIONS = 5

QUEUED = "queued"
"""Notified when a run has been put in a queue."""


def _queue_of(graph: str) -> str:
    return f"graph:{graph}"


def _migrate(engine: engines.Engine, address: str) -> None:
    """Create or upgrade DBOS's tables, unless the connection goes through a pooler.

    DBOS's migrations take a lock and a setting for the session, which a pooler would pass on to other clients.
    """
    from dbos import DBOS

    is_pooled, exists = engines.look_for_schema(engine, _SCHEMA)
    if not is_pooled:
        DBOS.migrate(address, schema=_SCHEMA)
    elif not exists:
        raise InvalidInput(
            "The workers' queue cannot be set up through PgBouncer. Start `counterfoil worker` once on a direct "
            "connection to PostgreSQL.",
            code="needs_session",
        )


def _require_no_other_dbos() -> None:
    """Refuse a project that has set DBOS up, which the queue would take from it when a run first has to wait."""
    if getattr(sys.modules.get("dbos._dbos"), "_dbos_global_instance", None) is not None:  # Nothing public tells.
        raise InvalidInput(
            "This project uses DBOS itself. A process can have only one, and on PostgreSQL the workers' queue needs "
            "it. Run the project's workflows in another process, and start them with a DBOSClient.",
            code="bad_project",
        )


class DbosQueue(Queue):
    """The queue between machines. A process can have only one, since DBOS is global."""

    def __init__(self, slots: Slots, drain_seconds: float, *, is_lazy: bool) -> None:
        if find_spec("dbos") is None:
            message = "Driving runs on PostgreSQL needs the postgres extra. Install it with: pip install 'dbos>=3.9'"
            raise InvalidInput(message, code="missing_extra")
        self._slots, self._worker, self._db, self._drain_seconds = slots, slots.worker, slots.worker.db, drain_seconds
        self._graphs = slots.worker.host.graph_names
        self._queues = [_queue_of(name) for name in self._graphs]
        self._ours: set[str] = set()
        self._unheard_of: set[str] = set()
        self._stopping: Future[None] | None = None
        self._is_lazy, self._is_launched, self._launching = is_lazy, False, asyncio.Lock()

    async def start(self) -> None:
        _require_no_other_dbos()
        if not (self._is_lazy and await off_loop(self._db.read, queue_entries.may_create_queue)):
            await self._launch()

    async def _launch(self) -> None:
        async with self._launching:
            if self._is_launched or self._worker.is_closing:
                return
            await off_loop(self._launch_or_undo, asyncio.get_running_loop())
            self._is_launched = True
            self._listening = asyncio.create_task(self._wake_when_notified())
            if self._worker.is_closing:
                self.stop()

    def _launch_or_undo(self, loop: asyncio.AbstractEventLoop) -> None:
        """Launch DBOS, or leave nothing of it behind, so that it can be tried again after an outage."""
        from dbos import DBOS

        engine = engines.create(self._db.url, self._worker.owner.lease, connections=_CONNECTIONS)
        with engines.explaining(self._db.url), ExitStack() as undo:
            undo.callback(engine.dispose)
            undo.callback(DBOS.destroy, destroy_registry=True)
            self._set_up(engine, loop)
            DBOS.launch()
            undo.pop_all()

    def _set_up(self, engine: engines.Engine, loop: asyncio.AbstractEventLoop) -> None:
        from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer

        serializer = DBOSPortableJSONSerializer()
        address = self._db.url.render_as_string(hide_password=False)
        logging.getLogger("dbos").addHandler(logging.NullHandler())  # Or it would log to the console by itself.
        _migrate(engine, address)
        # DBOS doubles its rest after each failure, so the queues would stand still for up to 90 s after an outage.
        engines.wait_out_outages(engine)
        self._client = DBOSClient(
            system_database_engine=engine,
            dbos_system_schema=_SCHEMA,
            serializer=serializer,
            application_name=_APPLICATION,
        )
        others = self._db.read(workers.alive).values()
        for graph in self._graphs:
            # DBOS has one limit for all of a queue's workers, and a small one must not slow the others down.
            slots = _AHEAD + max([self._slots.concurrency, *(it.concurrency for it in others if graph in it.graphs)])
            self._client.register_queue(
                _queue_of(graph),
                worker_concurrency=slots,
                partition_worker_concurrency=slots,
                polling_interval_sec=_POLL_SECONDS,
            )
        DBOS(
            config={
                "name": _APPLICATION,
                "system_database_url": address,
                "system_database_engine": engine,
                "dbos_system_schema": _SCHEMA,
                "application_version": _VERSION,
                "executor_id": self._worker.owner.id,
                "serializer": serializer,
                "run_migrations": False,
                "use_listen_notify": False,
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )

        @DBOS.workflow(name=_WORKFLOW)
        def leg(run_id: str) -> None:
            work = self._take(run_id, str(DBOS.workflow_id))
            # Outside DBOS's context, which the graph would otherwise inherit.
            contextvars.Context().run(asyncio.run_coroutine_threadsafe, work, loop).result()

        DBOS.listen_queues(self._queues)

    def stop(self) -> None:
        if self._is_launched:
            from dbos import DBOS

            self._stopping = in_thread(partial(DBOS.destroy, workflow_completion_timeout_sec=int(self._drain_seconds)))

    async def _wake_when_notified(self) -> None:
        with self._slots.notifier.listening(QUEUED) as pause:
            while True:
                await pause()
                self._wake()

    def _wake(self) -> None:
        from dbos import DBOS

        for name in self._queues if self._stopping is None else ():
            DBOS.wake_queue(name)

    def look_for_waiting(self, tx: Tx) -> Callable[[], bool]:
        return queue_entries.look_for_queued(tx, self._graphs)

    def _has_waiting(self, tx: Tx) -> bool:
        return queue_entries.is_any_queued(tx, self._graphs)

    async def hand_out(self) -> bool:
        slots, taken = self._slots, set(self._slots.driving)

        def read(tx: Tx) -> tuple[list[QueuedRun], bool]:
            due = [run for run in queue_entries.due(tx) if self._worker.host.graph_name(run) and run.id not in taken]
            return due, bool(due) and self._has_waiting(tx)

        found, others_wait = await off_loop(self._db.read, read)
        for run in found:
            if run.recoveries >= SUSPECT:  # Waiting in the queue for each other, these would fill the slots.
                slots.begin(run)
        due = [run for run in found if run.recoveries < SUSPECT and run.id not in slots.driving]
        if not others_wait and len(due) <= slots.room:
            for run in due:
                slots.begin(run)
            return False
        if not self._is_launched:
            if not others_wait:  # No slot stands empty while DBOS loads.
                for run in in_turns(due, (it.tenant for it in slots.driving.values()))[: max(slots.room, 0)]:
                    slots.begin(run)
            await self._launch()
            slots.notifier.notify_here(WORK)
            return True
        for start in range(0, len(due), _AT_ONCE):
            await off_loop(self._db.write, partial(self._enqueue, due=due[start : start + _AT_ONCE]))
        return True

    def _enqueue(self, tx: Tx, due: Sequence[QueuedRun]) -> None:
        issued = queue_entries.issue(tx, due)
        for run in (run for run in due if run.id in issued):
            options: EnqueueOptions = {
                "workflow_name": _WORKFLOW,
                "workflow_id": issued[run.id],
                "queue_name": _queue_of(str(self._worker.host.graph_name(run))),
                "queue_partition_key": run.tenant,
                "app_version": _VERSION,
            }
            self._client.enqueue_in_transaction(tx.connection, options, run.id)
            tx.notifications.add(QUEUED)

    async def _take(self, run_id: str, ticket: str) -> None:
        self._ours.add(ticket)
        self._slots.reserved += 1
        try:
            await self._slots.take_turn(run_id)
        finally:
            self._slots.reserved -= 1
            self._ours.discard(ticket)
            self._slots.notifier.notify_here(WORK)
            asyncio.get_running_loop().call_later(_FREED_AFTER, self._wake)

    async def tidy(self) -> None:
        if not self._is_launched:
            if await off_loop(self._db.read, self._has_waiting):  # Another process queued it, and may have died.
                await self._launch()
            return
        for run in await off_loop(self._tidy):
            if self._slots.room > 0:
                self._slots.begin(run)  # Queued again, it would lose its place.

    def _tidy(self) -> Sequence[QueuedRun]:
        """Forget the workflows that are over or lost. Any run that one of them did not claim is queued again.

        Return the runs that full workers have dequeued and not begun, if this one has room.
        """
        listed = partial(self._client.list_workflows, load_input=False, load_output=False)
        pending = listed(status="PENDING")
        # Read second, so that it has any worker that has just begun.
        alive, loads = self._db.read(lambda tx: (workers.alive(tx), workers.loads(tx) if pending else {}))
        has_room = self._slots.room > 0
        full = {id for id, worker in alive.items() if loads.get(id, 0) >= worker.concurrency} if has_room else ()
        held = [it.workflow_id for it in pending if it.executor_id in full and it.queue_name in self._queues]
        unheard_of = {it.workflow_id for it in pending if it.executor_id == self._worker.owner.id} - self._ours
        lost = [it.workflow_id for it in pending if it.executor_id not in alive]
        lost += unheard_of & self._unheard_of  # One that has just been dequeued is heard of by the next sweep.
        self._unheard_of = unheard_of
        if done := [*lost, *(it.workflow_id for it in listed(status=_OVER, limit=5 * _AT_ONCE))]:
            self._db.write(partial(queue_entries.withdraw, tickets=done))
            self._client.delete_workflows(done)
            self._slots.notifier.notify_here(WORK)
        return self._db.read(partial(queue_entries.unclaimed, tickets=held)) if held else ()
