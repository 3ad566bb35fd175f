"""Reading and editing a thread's state, with the graph that it belongs to."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from langgraph_sdk.runtime import AccessContext

from counterfoil.core.errors import Conflict, InvalidInput, NotFound
from counterfoil.core.principal import Principal
from counterfoil.core.run import Checkpoint
from counterfoil.graph import asking, editing, travel
from counterfoil.graph.editing import Edit, Update
from counterfoil.graph.factory import Occasion
from counterfoil.graph.hosted import Hosted
from counterfoil.graph.settings import Settings
from counterfoil.runtime.worker import Worker
from counterfoil.store import backlog, checkpoints, questions, runs, stops, threads
from counterfoil.store.database import off_loop
from counterfoil.store.transaction import Row, Tx


def author_of(tx: Tx, thread: Row) -> Row | None:
    """The run whose graph the thread's state is of."""
    head = checkpoints.find(tx, thread.id, "")
    run_id = head.run_id if head else thread.last_run_id
    return runs.get(tx, run_id) if run_id else None


def graph_name(thread: Row) -> str | None:
    name = thread.graph or (thread.metadata or {}).get("graph_id")
    return name if isinstance(name, str) else None


@asynccontextmanager
async def graph_of(
    worker: Worker, thread: Row, author: Row | None, access: AccessContext, user: dict[str, Any] | None = None
) -> AsyncIterator[Hosted]:
    """`user` is a server's caller. A factory is given them only where there is no run to take a user from."""
    if author is not None:
        async with worker.graph_of(author, thread.name, access) as hosted:
            yield hosted
        return
    if (name := graph_name(thread)) is None:
        raise InvalidInput(
            f"Thread {thread.name!r} has no graph yet. Run it once, or give it `graph_id` in its metadata.",
            code="no_graph",
        )
    settings = Settings(None, {}, "async", {"assistant_id": name, "graph_id": name, "user": user})
    config = settings.config_for(thread.name, None)
    store = worker.memory(Principal(thread.starter, thread.tenant))
    async with worker.graphs.opened(name, Occasion(access, config, store, settings.user)) as hosted:
        yield hosted


async def history(
    worker: Worker,
    thread: Row,
    before: str | None,
    limit: int,
    user: dict[str, Any] | None = None,
    run_id: str | None = None,
) -> list[Checkpoint]:
    author = await off_loop(worker.db.read, lambda tx: author_of(tx, thread))
    if author is None and not thread.checkpoint_seq:
        return []
    async with graph_of(worker, thread, author, "threads.read", user) as hosted:
        return await off_loop(travel.history, hosted, worker.db, thread, before, limit, run_id)


@dataclass(frozen=True)
class Revision:
    """An edit that has been worked out, and is yet to be stored."""

    thread: Row
    by: Principal
    graph: str
    base: Row | None
    edit: Edit
    is_of_present: bool
    """Whether it changes the step at which the thread stands, and not an earlier one."""
    since: int

    def store(self, tx: Tx) -> None:
        """A waiting run carries on from the edit only if its own requester made it.

        It acts as that requester, so anyone else's edit would be a way to act in their name. The same goes for
        a request that has not begun.
        """
        thread = runs.lock_thread(tx, self.thread.id)
        live = threads.still_run(tx, thread)
        if thread.checkpoint_seq != self.thread.checkpoint_seq:
            raise Conflict(f"Thread {thread.name!r} changed meanwhile. Read its state again.", code="thread_moved")
        goes_on = self.is_of_present and (self.edit.has_tasks or bool(self.edit.ns))
        if live is not None and not (goes_on and live.requester == self.by.id):
            stops.cancel_if_live(tx, live, self.by, "its state was edited")
            live = None
        for leg in backlog.held(tx, thread.id):
            if leg.opener != self.by.id:
                backlog.drop(tx, leg.id, "its state was edited")
        tx.emit(
            thread.id, live.id if live else None, "thread.edited", by=self.by.id, checkpoint=self.edit.checkpoint_id
        )
        thread.graph, thread.updated_at = self.graph, tx.now
        if live is None:
            threads.note_redo(thread, self.since)
            self.edit.batch.save_state(tx, thread, self.base.run_id if self.base else None)
            return
        threads.reopen_decisions(tx, live, self.since)
        self.edit.batch.save_state(tx, thread, live.id)
        moved = {it.id: self.edit.place_of(it, self.base) for it in questions.of_run(tx, live.id)}
        if not threads.move_questions(tx, live, moved):  # As at a breakpoint, so that anyone can see what to do.
            questions.ask(tx, live, asking.breakpoint_at("", self.edit.checkpoint_id, {"after": ["update_state"]}))
        stops.note_shown(tx, live.id, checkpoints.head_id(tx, thread.id))


async def revise(
    worker: Worker,
    thread: Row,
    by: Principal,
    updates: Sequence[Update],
    ns: str = "",
    checkpoint_id: str | None = None,
    user: dict[str, Any] | None = None,
) -> Revision:
    def read(tx: Tx) -> tuple[Row | None, Row | None, Row | None, Row | None]:
        latest = checkpoints.find(tx, thread.id, ns)
        base = checkpoints.required(tx, thread, ns, checkpoint_id) if checkpoint_id else latest
        if base is None and ns:
            raise NotFound(f"Thread {thread.name!r} has no subgraph at {ns!r}. Take the namespace from its tasks.")
        return base, latest, checkpoints.find(tx, thread.id, ""), author_of(tx, thread)

    base, latest, head, author = await off_loop(worker.db.read, read)
    async with graph_of(worker, thread, author, "threads.update", user) as hosted:
        edit = await editing.edit(hosted, worker.db, thread, base, updates)
    revision = Revision(thread, by, hosted.name, base, edit, is_of_present=True, since=runs.EVER)
    if base is None or latest is None or head is None:
        return revision
    since = runs.EVER if edit.jumps else min(base.seq, head.seq)
    return replace(revision, is_of_present=base.id == latest.id and base.seq >= head.seq, since=since)
