"""Editing a thread's state: worked out with its graph first, and then stored in one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from counterfoil.core.errors import Conflict
from counterfoil.core.principal import Principal
from counterfoil.graph.execution import graph_questions
from counterfoil.graph.state import state_edit
from counterfoil.graph.state.state_edit import Edit, Update
from counterfoil.runtime.graph_host import GraphHost
from counterfoil.runtime.state.thread_state import author_of, graph_of
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import questions
from counterfoil.store.runs import held_requests, runs, stops, threads
from counterfoil.store.schema import CheckpointRecord, RunRecord, ThreadRecord
from counterfoil.store.state import checkpoints


@dataclass(frozen=True)
class Revision:
    """An edit that has been worked out, and is yet to be stored."""

    thread: ThreadRecord
    by: Principal
    graph: str
    base: CheckpointRecord | None
    edit: Edit
    is_of_present: bool
    """Whether it changes the step at which the thread stands, and not an earlier one."""
    since: int

    def store(self, tx: Tx) -> None:
        """Store the edit. A waiting run carries on from it only if the run's own requester made it.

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
        for sdk_run in held_requests.held(tx, thread.id):
            if sdk_run.opener != self.by.id:
                held_requests.drop(tx, sdk_run.id, "its state was edited")
        made = {"checkpoint": self.edit.checkpoint_id, "parent": self.base and self.base.id}
        tx.emit(thread.id, live.id if live else None, "thread.edited", by=self.by.id, **made)
        thread.graph, thread.updated_at = self.graph, tx.now
        if live is None:
            threads.note_redo(thread, self.since)
            self.edit.batch.save_state(tx, thread, self.base.run_id if self.base else None)
            return
        threads.reopen_decisions(tx, live, self.since)
        self.edit.batch.save_state(tx, thread, live.id)
        moved = {it.id: self.edit.place_of(it, self.base) for it in questions.of_run(tx, live.id)}
        if not threads.move_questions(tx, live, moved):  # As at a breakpoint, so that anyone can see what to do.
            questions.ask(
                tx, live, graph_questions.breakpoint_at("", self.edit.checkpoint_id, {"after": ["update_state"]})
            )
        stops.note_shown(tx, live.id, checkpoints.head_id(tx, thread.id))


async def revise(
    host: GraphHost,
    thread: ThreadRecord,
    by: Principal,
    updates: Sequence[Update],
    ns: str = "",
    checkpoint_id: str | None = None,
    user: dict[str, Any] | None = None,
) -> Revision:
    def read(
        tx: Tx,
    ) -> tuple[CheckpointRecord | None, CheckpointRecord | None, CheckpointRecord | None, RunRecord | None]:
        base = checkpoints.addressed(tx, thread, ns, checkpoint_id)
        latest = checkpoints.find(tx, thread.id, ns) if checkpoint_id else base
        return base, latest, checkpoints.find(tx, thread.id, ""), author_of(tx, thread)

    base, latest, head, author = await off_loop(host.db.read, read)
    async with graph_of(host, thread, author, "threads.update", user) as loaded:
        edit = await state_edit.edit(loaded, host.db, thread, base, updates)
    revision = Revision(thread, by, loaded.name, base, edit, is_of_present=True, since=runs.EVER)
    if base is None or latest is None or head is None:
        return revision
    since = runs.EVER if edit.jumps else min(base.seq, head.seq)
    return replace(revision, is_of_present=base.id == latest.id and base.seq >= head.seq, since=since)
