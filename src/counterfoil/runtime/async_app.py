"""`AsyncApp`: the one implementation of the public calls."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from enum import StrEnum
from typing import Any, Literal, Self, TypeVar, get_args, overload
from uuid import UUID

from langgraph.store.base import IndexConfig
from langgraph.types import StreamMode

from counterfoil.core import limits
from counterfoil.core.approval import Answer, Approval, ApprovalStatus
from counterfoil.core.effect import Applied, Declined, Effect, EffectStatus, NeverApplied
from counterfoil.core.erasure import Erasure
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import (
    AUDITOR,
    LOCAL,
    SERVICE,
    Principal,
    may_act_for,
    reads_whole_ledger,
    refuse_confined,
)
from counterfoil.core.run import Checkpoint, Event, Run, RunStatus, Wait, WaitKind
from counterfoil.core.undo import UndoPlan
from counterfoil.core.values import Duration, checked_id, checked_name, seconds
from counterfoil.core.vouching import decider
from counterfoil.engine import approver_view, callbacks, decisions, follower, signals, sweeper
from counterfoil.engine.decisions import Decision
from counterfoil.engine.intake import Start
from counterfoil.engine.undoing import requests as undoing
from counterfoil.engine.worker import Worker
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.memory_index import MemoryIndex
from counterfoil.graph.streaming.feed import Feed
from counterfoil.policy.document import Policy
from counterfoil.policy.source import Given, Source, restored
from counterfoil.runtime import run_requests, views
from counterfoil.runtime.admin import erase as erasing
from counterfoil.runtime.graph_host import GraphWorker, open_worker
from counterfoil.runtime.project.registry import Graphs, Migrations
from counterfoil.runtime.state import thread_state
from counterfoil.store.db import engines
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import policies, queries
from counterfoil.store.runs.queries import ApprovalDetails, EffectDetails, R, RunDetails
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.streams import events

T = TypeVar("T")

Durability = Literal["async", "sync"]


class AsyncApp:
    """Runs LangGraph graphs durably, on a database that it opens at first use.

    A call that moves a run drives it to its next stop and returns it, failed or not. With `wait=False`
    it only queues the run, for `recover` in this process or another. Cancelling such a call leaves the
    run going.

    Args:
        graph: A graph, or a dict of them by name. Name them if several programs share the database.
        db: A SQLite or PostgreSQL URL. By default `$COUNTERFOIL_DB`, or `counterfoil.db` in this folder.
        policy: A `Policy`, or the path of a policy file, which new runs follow as it changes.
        lease: How long a silent process keeps a run before another may take it over.
        version: Of the graphs. Changing it voids the approvals that are still unused.
        migrations: By older version, how to carry a thread over to this one.
        index: Turns on semantic search in the store: `embed`, `dims` and `fields`, as LangGraph's stores take them.
    """

    def __init__(
        self,
        graph: Any,
        db: str | os.PathLike[str] | None = None,
        *,
        policy: Given = None,
        lease: Duration = 10,
        version: str | int | None = None,
        migrations: Migrations | None = None,
        index: IndexConfig | None = None,
    ) -> None:
        indexed = None if index is None else MemoryIndex(index, "index")
        self._graphs = graph if isinstance(graph, Graphs) else Graphs(graph, version, migrations or {}, None, indexed)
        self._policy = Source(policy)
        self._url, self._lease = engines.parse(db), seconds(lease, "lease")
        self._worker: GraphWorker | None = None
        self._opening = {os.getpid(): threading.Lock()}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.close(wait=kind is None)

    async def close(self, *, wait: bool = True) -> None:
        """Let this app's runs reach their next stop or, with `wait=False`, queue them again at once.

        Either way, sends in flight are finished and recorded. The app opens again if it is used.
        """
        worker, self._worker = self._worker, None
        if worker is not None and worker.pid == os.getpid():
            await worker.close(hand_back=not wait)

    async def _opened(self) -> GraphWorker:
        worker = self._worker
        return worker if worker is not None and worker.pid == os.getpid() else await off_loop(self._open)

    def _open(self) -> GraphWorker:
        with self._opening.setdefault(os.getpid(), threading.Lock()):  # A lock may cross a fork while held.
            if self._worker is None or self._worker.pid != os.getpid():
                self._worker = open_worker(Worker, self._url, self._lease, self._graphs, self._policy)
                weakref.finalize(self, self._worker.abandon).atexit = False
            return self._worker

    async def start(
        self,
        input: Any,
        *,
        by: Principal = LOCAL,
        thread: str | None = None,
        request_id: str | None = None,
        context: Any = None,
        config: Any = None,
        graph: str | None = None,
        supersede: bool = False,
        durability: Durability = "async",
        wait: bool = True,
    ) -> Run:
        """Begin a run. The same `request_id` returns the same run, and carries it on if its process died.

        `context` and `config` are stored and restored on every leg, so keep clients and secrets out of them.
        `supersede` cancels the thread's unfinished run, which is otherwise a `Conflict`. With
        `durability="sync"`, each step waits for its checkpoint to commit.
        """
        source = self._graphs.named(graph)
        settings = Settings.checked(context, config or {}, durability)
        request = run_requests.request_for(
            source, input, _principal(by), thread, request_id, settings, self._policy.for_new_run()
        )
        worker = await self._opened()
        return await worker.spawn(worker.start(Start(request, "supersede" if supersede else "refuse"), wait=wait))

    async def stream(
        self,
        input: Any,
        *,
        by: Principal = LOCAL,
        thread: str | None = None,
        request_id: str | None = None,
        context: Any = None,
        config: Any = None,
        graph: str | None = None,
        supersede: bool = False,
        durability: Durability = "async",
        stream_mode: StreamMode | Sequence[StreamMode] | None = None,
        subgraphs: bool = False,
    ) -> AsyncIterator[Any]:
        """`start`, yielding LangGraph's v2 stream parts and last the `Run`. Leaving early cancels nothing."""
        source = self._graphs.named(graph)
        modes = _stream_modes(
            stream_mode or (source.graph.stream_mode if isinstance(source, LoadedGraph) else "updates")
        )
        settings = Settings.checked(context, config or {}, durability)
        request = run_requests.request_for(
            source, input, _principal(by), thread, request_id, settings, self._policy.for_new_run()
        )
        worker = await self._opened()
        parts: asyncio.Queue[Any] = asyncio.Queue()
        feed = Feed(modes, subgraphs, parts.put_nowait)
        run = worker.spawn(worker.start(Start(request, "supersede" if supersede else "refuse"), wait=True, feed=feed))
        run.add_done_callback(parts.put_nowait)
        try:
            while (part := await parts.get()) is not run:
                yield part
        finally:
            modes.clear()  # Nobody is reading, so keep no more.
        yield run.result()

    async def approve(
        self,
        id: str,
        *,
        arguments: Mapping[str, Any] | None = None,
        by: Principal = LOCAL,
        on_behalf_of: Principal | None = None,
        reason: str | None = None,
        rest_of_node: bool = False,
        wait: bool = True,
    ) -> Run:
        """Let one effect go ahead, with exactly the arguments that the approval shows.

        `arguments` changes some that are `editable`. That voids the approval and makes a new one, which the editor has
        signed. If the new values need someone else, it waits for them.

        Of a doubtful call this says that it is new, and with `rest_of_node` that the node's other doubtful calls are.

        `on_behalf_of` is the person who decided, where `by` only passes it on and may vouch for their roles.
        """
        person = decider(_principal(by), on_behalf_of)
        return await self._decide(Decision(id, person, Answer.NEW, reason, rest_of_node), wait, arguments)

    async def reject(
        self,
        id: str,
        *,
        by: Principal = LOCAL,
        on_behalf_of: Principal | None = None,
        reason: str | None = None,
        rest_of_node: bool = False,
        wait: bool = True,
    ) -> Run:
        """Refuse an effect. The model gets the reason as a tool error."""
        person = decider(_principal(by), on_behalf_of)
        return await self._decide(Decision(id, person, Answer.REJECT, reason, rest_of_node), wait)

    async def same(
        self,
        id: str,
        effect: str | None = None,
        *,
        by: Principal = LOCAL,
        on_behalf_of: Principal | None = None,
        reason: str | None = None,
        rest_of_node: bool = False,
        wait: bool = True,
    ) -> Run:
        """Say that a doubtful call is an action that was already sent. It gets that effect's result.

        `effect` is the id of one in the approval's `already_sent`, and can be left out where there is only one.
        """
        person = decider(_principal(by), on_behalf_of)
        return await self._decide(Decision(id, person, Answer.SAME, reason, rest_of_node, effect), wait)

    async def _decide(self, decision: Decision, wait: bool, arguments: object = None) -> Run:
        worker = await self._opened()
        return await worker.spawn(decisions.decide(worker, decision, wait=wait, arguments=arguments))

    async def answer(self, question_id: str, value: Any = None, *, by: Principal = LOCAL, wait: bool = True) -> Run:
        """Answer the graph's own `interrupt()`. Any value releases `interrupt_before` or `interrupt_after`."""
        worker = await self._opened()
        return await worker.spawn(decisions.answer(worker, question_id, value, _principal(by), wait=wait))

    async def signal(
        self,
        thread: str,
        name: str,
        value: Any = None,
        *,
        request_id: str | None = None,
        by: Principal = LOCAL,
        wait: bool = True,
    ) -> None:
        """Give a value to the thread's `wait_for(name)`. If its run is not waiting for that yet, it is kept.

        One that is sent again under the same `request_id` counts once.
        """
        signal = signals.Signal.checked(thread, name, value, request_id, _principal(by, SERVICE))
        worker = await self._opened()
        await worker.spawn(signals.send(worker, signal, wait=wait))

    async def resolve(
        self,
        effect_id: str,
        outcome: Applied[Any] | NeverApplied | Declined,
        *,
        attempt: int | None = None,
        by: Principal = LOCAL,
        reason: str | None = None,
        wait: bool = True,
    ) -> Run:
        """End an unknown effect: it happened, it did not and should be sent again, or it did not and should not.

        `attempt` is the `effect.attempts` that you saw. If the effect has been sent again since, this is a `Conflict`.
        """
        worker = await self._opened()
        return await worker.spawn(
            decisions.resolve(worker, effect_id, outcome, _principal(by), attempt=attempt, reason=reason, wait=wait)
        )

    async def complete(
        self,
        reference: str | int | UUID,
        outcome: Applied[Any] | Declined,
        *,
        effect: Any = None,
        by: Principal = LOCAL,
        wait: bool = True,
    ) -> None:
        """Say how an accepted effect ended, by its service's reference or its idempotency key.

        It needs the role `service` or `operator`. A repeat is harmless, and a contradiction is a `Conflict`. Where
        references could clash, `effect` is the effect, its name or its id.
        """
        worker = await self._opened()
        by = _principal(by, SERVICE)
        await worker.spawn(callbacks.complete(worker, reference, outcome, by, effect=effect, wait=wait))

    async def cancel(
        self, run_id: str, *, by: Principal = LOCAL, undo: bool = False, plan: str | None = None, wait: bool = True
    ) -> Run:
        """End a run. A send in flight is still recorded. Nothing is undone, unless `undo` or the policy asks for it.

        `plan` is the `id` of the `undo_plan` that you saw. If it has changed, a `Conflict` leaves the run as it is.
        """
        worker = await self._opened()
        return await worker.spawn(undoing.cancel(worker, run_id, _principal(by), undo=undo, plan=plan, wait=wait))

    async def undo_plan(self, id: str, *, by: Principal = LOCAL) -> UndoPlan:
        """Say what `undo` would do with a run or an effect, and change nothing."""
        return await undoing.plan(await self._opened(), id, _principal(by))

    async def undo(
        self, id: str, *, by: Principal = LOCAL, reason: str | None = None, plan: str | None = None, wait: bool = True
    ) -> Run:
        """Reverse a run's effects, newest first, or one effect. Return the run that does so, which has no graph.

        `plan` is the `id` of the plan that you saw. If anything else would now be done, this is a `Conflict`.
        """
        worker = await self._opened()
        return await worker.spawn(undoing.undo(worker, id, _principal(by), reason=reason, plan=plan, wait=wait))

    async def dismiss(self, effect_id: str, *, by: Principal = LOCAL, reason: str | None = None) -> None:
        """Take a stuck undo out of the inbox, and leave its effect standing. Only an operator may."""
        await undoing.dismiss(await self._opened(), effect_id, _principal(by), reason=reason)

    async def retry(self, run_id: str, *, attempt: int | None = None, by: Principal = LOCAL, wait: bool = True) -> Run:
        """Carry a failed run on from its last checkpoint. An effect that failed gets a new attempt.

        `attempt` is the `run.attempts` that you saw. If the run has been retried since, this is a `Conflict`.
        """
        worker = await self._opened()
        return await worker.spawn(decisions.retry(worker, run_id, _principal(by), attempt=attempt, wait=wait))

    async def recover(self) -> list[Run]:
        """In every tenant: fire timers, expire approvals, look up effects, and drive queued and orphaned runs."""
        worker = await self._opened()
        return await worker.spawn(sweeper.recover(worker))

    async def history(
        self, thread: str, *, by: Principal = LOCAL, before: str | None = None, limit: int = 100
    ) -> list[Checkpoint]:
        """A thread's checkpoints, newest first. `before` is the id of the last one of the previous page."""
        _check_limit(limit)
        before = before and checked_name(before, "A checkpoint's id")
        worker, row = await self._opened(), await self._thread(thread, by)
        return await thread_state.history(worker.host, row, before, limit)

    async def fork(
        self,
        thread: str,
        checkpoint: str | Checkpoint,
        *,
        update: Any = None,
        as_node: str | None = None,
        by: Principal = LOCAL,
        wait: bool = True,
    ) -> Run:
        """Run the thread on from an earlier checkpoint, as a new run. This cancels a run that is waiting.

        A keyed effect is neither undone nor repeated. A keyless one that was already sent needs an approval.
        """
        id = checked_name(checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint, "A checkpoint's id")
        name, worker = checked_id(thread, "A thread's name"), await self._opened()
        return await worker.spawn(run_requests.fork(worker, name, id, (update, as_node), _principal(by), wait=wait))

    async def erase(
        self, *, thread: str | None = None, user: str | None = None, tenant: str | None = None, by: Principal = LOCAL
    ) -> Erasure:
        """Remove for good what one thread, user or tenant said and was told. Only an operator may.

        Their live runs are cancelled, and their business keys stay used. A thread with an effect in doubt is left
        as it is, with a `Conflict`. After that or an interruption, the same call finishes the job.
        """
        (kind, name), by = erasing.subject(thread, user, tenant), _principal(by)
        worker = await self._opened()
        return await worker.spawn(off_loop(erasing.erase, worker.db, kind, name, by))

    async def run(self, id: str, *, by: Principal = LOCAL) -> Run:
        """An approver who may not read its thread gets it `limited`."""
        by, worker = _principal(by), await self._opened()
        row = await self._read(lambda tx: approver_view.find_run(tx, id, by))
        run = await off_loop(worker.read_run, row.id)
        if may_act_for(by, row.starter):
            return run
        return await self._read(lambda tx: approver_view.of_run(tx, run, by, worker.host.codec))

    async def runs(
        self, *, by: Principal = LOCAL, status: str | None = None, thread: str | None = None, limit: int = 100
    ) -> list[Run]:
        """The caller's runs, or the tenant's for an operator. Newest first."""
        rows = await self._list(RunDetails, by, _status(status, RunStatus), thread, limit)
        worker = await self._opened()
        return await off_loop(lambda: [worker.read_run(row.id) for row in rows])

    async def approvals(
        self, *, by: Principal = LOCAL, status: str | None = None, thread: str | None = None, limit: int = 100
    ) -> list[Approval]:
        """Those of the caller's threads and those that need one of the caller's roles. Newest first."""
        rows = await self._list(ApprovalDetails, by, _status(status, ApprovalStatus), thread, limit)
        return await self._read(lambda tx: views.approvals_for(tx, rows, by))

    async def effects(
        self, *, by: Principal = LOCAL, status: str | None = None, thread: str | None = None, limit: int = 100
    ) -> list[Effect]:
        """The effects of the caller's threads and those that their roles open, or the tenant's. Newest first."""
        rows = await self._list(EffectDetails, by, _status(status, EffectStatus), thread, limit)
        catalog, sees_all = self._graphs.catalog, reads_whole_ledger(by)
        return [views.listed_effect(it, catalog, is_whole=sees_all or it.starter == by.id) for it in rows]

    async def waits(
        self, *, by: Principal = LOCAL, kind: str | None = None, thread: str | None = None, limit: int = 100
    ) -> list[Wait]:
        """What the caller's runs wait for, or the tenant's for an operator, and stuck undos. Newest first."""
        _check_limit(limit)
        by, name = _principal(by), None if thread is None else checked_id(thread, "A thread's name")
        kind = _status(kind, WaitKind, "kind")
        rows = await self._read(lambda tx: queries.list_waits(tx, by, kind=kind, thread=name, limit=limit))
        return list(map(views.wait_of, rows))

    async def policy(self, hash: str, *, by: Principal = LOCAL) -> Policy:
        """The policy behind a `policy_hash`, if a run of the caller's tenant has had it."""
        hash, tenant = checked_name(hash, "A policy's hash"), _principal(by).tenant
        return await self._read(lambda tx: restored(policies.find(tx, tenant, hash)))

    @overload
    def events(
        self, thread: str, *, after: int = 0, follow: Literal[False] = False, by: Principal = LOCAL
    ) -> Awaitable[list[Event]]: ...

    @overload
    def events(
        self, thread: str, *, after: int = 0, after_token: int = 0, follow: Literal[True], by: Principal = LOCAL
    ) -> AsyncIterator[Event]: ...

    def events(
        self, thread: str, *, after: int = 0, after_token: int = 0, follow: bool = False, by: Principal = LOCAL
    ) -> Awaitable[list[Event]] | AsyncIterator[Event]:
        """A thread's events past the cursor `after`, as a list.

        With `follow`, an iterator that goes on as they are written, until the caller leaves. It also has the
        tokens since `after`, but for those up to the `number` that is given as `after_token`.
        """
        if not isinstance(after, int) or not 0 <= after < 2**63:
            raise InvalidInput(f"after must be the seq of an event, or 0. Got {after!r:.80}.")
        if not isinstance(after_token, int):
            raise InvalidInput(f"after_token must be the number of a token, or 0. Got {after_token!r:.80}.")
        return self._follow(thread, after, after_token, by) if follow else self._events(thread, after, by)

    async def _events(self, thread: str, after: int, by: Principal) -> list[Event]:
        row = await self._thread(thread, by)
        return await self._read(lambda tx: events.after(tx, row.id, after))

    async def _follow(self, thread: str, after: int, after_token: int, by: Principal) -> AsyncIterator[Event]:
        row = await self._thread(thread, by)
        async with aclosing(follower.follow(await self._opened(), row.id, after, after_token)) as followed:
            async for event in followed:
                yield event

    async def _read(self, work: Callable[[Tx], T]) -> T:
        return await off_loop((await self._opened()).db.read, work)

    async def _thread(self, thread: str, by: Principal) -> ThreadRecord:
        name, by = checked_id(thread, "A thread's name"), _principal(by)
        return await self._read(lambda tx: queries.thread(tx, name, by))

    async def _list(
        self, kind: type[R], by: Principal, status: str | None, thread: str | None, limit: int
    ) -> Sequence[R]:
        _check_limit(limit)
        by = _principal(by) if kind is RunDetails else _principal(by, AUDITOR)
        name = None if thread is None else checked_id(thread, "A thread's name")
        return await self._read(lambda tx: queries.listing(tx, kind, by, status=status, thread=name, limit=limit))


def _principal(by: object, *open_to: str) -> Principal:
    """Return the caller, who may be a service or an auditor only if the call is `open_to` that role."""
    if not isinstance(by, Principal):
        raise InvalidInput(f'by must be a Principal, such as Principal("alice"). Got {by!r:.80}.')
    refuse_confined(by, open_to)
    return by


def _status(status: str | None, kind: type[StrEnum], what: str = "status") -> str | None:
    if status is not None and status not in list(kind):
        raise InvalidInput(f"{what} must be one of {', '.join(kind)}. Got {status!r:.80}.")
    return status


def _check_limit(limit: object) -> None:
    if not isinstance(limit, int) or not 1 <= limit <= limits.PAGE:
        raise InvalidInput(f"limit must be from 1 to {limits.PAGE}. Got {limit!r:.80}.")


def _stream_modes(given: StreamMode | Sequence[StreamMode]) -> list[StreamMode]:
    modes, known = [given] if isinstance(given, str) else list(given), get_args(StreamMode)
    if any(mode not in known for mode in modes):
        raise InvalidInput(f"stream_mode must be among {', '.join(known)}. Got {given!r:.80}.")
    return modes
