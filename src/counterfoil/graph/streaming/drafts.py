"""Drafts: the messages that readers have been shown, and whose tasks have not finished.

If its leg stops, such a task runs again and says its messages anew, in the same words or in others. So the next leg
begins by withdrawing them. A draft is queued ahead of its first token and deleted with its task's writes. It is stored
beside the models' replies, which last exactly as long.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import RemoveMessage

from counterfoil.gate.leg import Leg
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.runs import new_id

_PREFIX = "draft:"
_FOLLOWERS = "followers"


class Draft(NamedTuple):
    message: str
    task: str
    """The namespace of its task."""
    graph: list[str]
    """The namespace in which a stream showed it."""
    attempt: int
    shown_to: str | None
    """The followers, an SDK run, or with None a stream of the library's."""

    def removal(self) -> dict[str, Any]:
        """Return the stream part by which LangGraph's clients drop a message."""
        node = self.task.rpartition("|")[2].partition(":")[0]
        metadata = {"langgraph_node": node, "langgraph_checkpoint_ns": self.task}
        return {"type": "messages", "ns": tuple(self.graph), "data": (RemoveMessage(self.message), metadata)}


def without_drafts(stored: Mapping[str, bytes]) -> dict[str, bytes]:
    return {id: value for id, value in stored.items() if not id.startswith(_PREFIX)}


def withdrawal_of(drafts: list[Draft]) -> dict[str, Any]:
    return {"attempt": drafts[0].attempt, "messages": [draft.message for draft in drafts]}


class Drafts:
    def __init__(self, leg: Leg, stored: Mapping[str, bytes]) -> None:
        self._leg = leg
        kept = sorted((ormsgpack.unpackb(value), id) for id, value in stored.items() if id.startswith(_PREFIX))
        self._left = {id: Draft(*fields) for (_, fields), id in kept}
        self._open: dict[str, str] = {}
        """The tasks of this leg's drafts. The journal's lock guards it."""
        self._shown: set[tuple[str | None, str]] = set()
        self._finished: set[str] = set()
        self.were_taken_from_followers = False

    def withdraw(self, from_stream: Callable[[list[Draft]], None]) -> None:
        """Withdraw what an earlier leg left. An SDK run that has closed since is not told."""
        if followed := [it for it in self._left.values() if it.shown_to == _FOLLOWERS]:
            self._leg.emit("reply.withdrawn", withdrawal_of(followed))
            self.were_taken_from_followers = True
        if streamed := [it for it in self._left.values() if it.shown_to == self._leg.run.leg_id]:
            from_stream(streamed)
        if self._left and self._leg.closure is None:
            with self._leg.journal.adding() as batch:
                batch.drafts |= dict.fromkeys(self._left)

    def note_streamed(self, message: str, metadata: Mapping[str, Any], graph: tuple[str, ...] = ()) -> None:
        self._note(message, metadata.get("langgraph_checkpoint_ns", ""), graph, self._leg.run.leg_id)

    def note_followed(self, message: str, task: str) -> None:
        self._note(message, task, (), _FOLLOWERS)

    def _note(self, message: str, task: str, graph: tuple[str, ...], shown_to: str | None) -> None:
        if (shown_to, message) in self._shown or self._leg.closure is not None:
            return
        with self._leg.journal.adding() as batch:
            self._shown.add((shown_to, message))
            # A stream's parts wait in LangGraph's queue, so a quick task's writes can come first.
            if self._finished.isdisjoint(_task_ids(task)):
                id, draft = _PREFIX + new_id(), Draft(message, task, [*graph], self._leg.journal.attempt, shown_to)
                self._open[id], batch.drafts[id] = task, ormsgpack.packb([len(self._shown), tuple(draft)])

    def finish(self, task_id: str, batch: Batch) -> None:
        """Let the messages of a task stand, and those of the tasks below it. `batch` is taking its writes."""
        self._finished.add(task_id)
        for id in [id for id, task in self._open.items() if task_id in task]:
            del self._open[id]
            if batch.drafts.pop(id, None) is None:
                batch.drafts[id] = None


def _task_ids(ns: str) -> list[str]:
    return [level.rpartition(":")[2] for level in ns.split("|")]
