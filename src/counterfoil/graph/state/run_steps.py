"""Works out a run's steps from its checkpoints.

It needs no graph, because an agent that a tool calls is known to none. A fixed number of queries reads the whole tree,
and no state is loaded but the `Send`s.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from langgraph.checkpoint.serde.types import ERROR, INTERRUPT
from langgraph.constants import TASKS
from langgraph.types import Send

from counterfoil.core.run import LIVE, RunStatus
from counterfoil.core.steps import GraphCall, RunSteps, Step, StepTask, TaskStatus
from counterfoil.graph import checkpoint_internals
from counterfoil.graph.checkpoint import channel_storage
from counterfoil.graph.checkpoint.codec import CODEC, Codec
from counterfoil.graph.checkpoint.saver import Body
from counterfoil.graph.replay import child_calls
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import CheckpointRecord, RunRecord, filled
from counterfoil.store.state import checkpoints, run_checkpoints
from counterfoil.store.state.run_checkpoints import WriteOutline

ROOT_STEPS, NESTED_STEPS = 1000, 5000
"""How many of a run's newest checkpoints are read."""

_OPEN: dict[RunStatus, TaskStatus] = {
    RunStatus.QUEUED: "running",
    RunStatus.RUNNING: "running",
    RunStatus.WAITING: "waiting",
}


@dataclass
class _Saved:
    """A checkpoint, with what is on record about its step."""

    row: CheckpointRecord
    body: Body
    metadata: dict[str, Any]
    sends: Sequence[Send] = ()
    writes: list[WriteOutline] = field(default_factory=list)
    subgraphs: defaultdict[str, list["_Saved"]] = field(default_factory=lambda: defaultdict(list))
    """By namespace, the checkpoints of those that its tasks called."""

    @classmethod
    def of(cls, row: CheckpointRecord, codec: Codec) -> "_Saved":
        return cls(row, body := Body.of(row), codec.unpack(body.metadata))

    @property
    def number(self) -> int:
        return int(self.metadata.get("step", -1)) + 1

    @property
    def ends_a_step(self) -> bool:
        """Return whether a step made it, and not an input, an edit or a fork."""
        return self.metadata.get("source") == "loop"


def of_run(tx: Tx, run: RunRecord, codec: Codec) -> RunSteps:
    rows = run_checkpoints.newest(tx, run, ROOT_STEPS, is_root=True)
    last = next((row for row in rows if row.id == run.checkpoint_id and run.status not in LIVE), None)
    roots = [_Saved.of(row, codec) for row in rows if last is None or row.seq <= last.seq]  # Later ones are edits.
    nested = [_Saved.of(row, codec) for row in run_checkpoints.newest(tx, run, NESTED_STEPS, is_root=False)]
    is_whole = not roots[0].ends_a_step if roots else run.checkpoint_id is None or run.input is not None
    if not is_whole and run.forked_from:  # It may have taken over the open step of the run before it.
        base_id = roots[0].row.parent_id if roots else run.checkpoint_id
        if base_id and (base := checkpoints.find(tx, run.thread_id, "", base_id)) and base.run_id != run.id:
            roots, is_whole = [_Saved.of(base, codec), *roots], True
    by_id = {saved.row.id: saved for saved in (*roots, *nested)}
    _add_sends(tx, run, [*by_id.values()], codec)
    for write in run_checkpoints.writes_at(tx, run.thread_id, by_id, (ERROR, child_calls.CHANNEL)):
        by_id[write.checkpoint_id].writes.append(write)
    for saved in nested:
        if above := by_id.get(next(reversed(saved.metadata.get("parents", {}).values()), "")):
            above.subgraphs[saved.row.ns].append(saved)
    tree = _Tree(codec, (run.error or {}).get("task") or "")
    call = tree.call("", roots, _OPEN.get(run.status, "unfinished"))
    return RunSteps(**vars(call), is_whole=is_whole and len(nested) < NESTED_STEPS)


def number_at(checkpoint: CheckpointRecord) -> int:
    """Return the number of the step that begins at a checkpoint."""
    return _Saved.of(checkpoint, CODEC).number


def _add_sends(tx: Tx, run: RunRecord, every: Sequence[_Saved], codec: Codec) -> None:
    references = [(it, it.body.references[TASKS]) for it in every if TASKS in it.body.references]
    blobs = checkpoints.chains(tx, run.thread_id, {it[0] for _, it in references if not isinstance(it, bytes)})
    for saved, reference in references:
        saved.sends = channel_storage.load(reference, blobs).value(codec)


class _Tree:
    def __init__(self, codec: Codec, failed_task: str) -> None:
        self.codec, self.failed_task = codec, failed_task

    def call(self, ns: str, history: Sequence[_Saved], open_as: TaskStatus) -> GraphCall:
        """Return one call of a graph. `open_as` is the status of whatever its last step has yet to finish."""
        ends = {it.row.parent_id: it.row.id for it in history if it.ends_a_step}
        steps = []
        for saved in history:
            end, is_last = ends.get(saved.row.id), saved is history[-1]
            rest: TaskStatus = "done" if end else open_as if is_last else "unfinished"
            if tasks := _Step(self, saved, is_last=is_last).tasks(rest):
                began = datetime.fromisoformat(self.codec.unpack(saved.body.checkpoint)["ts"])
                steps.append(Step(saved.row.id, end, saved.number, began, tasks))
        return GraphCall(ns, steps, is_finished=bool(steps and steps[-1].next_checkpoint))


class _Step:
    """Finds the tasks of one checkpoint. A task that was cut short has no writes, so it is known by other traces."""

    def __init__(self, tree: _Tree, saved: _Saved, *, is_last: bool) -> None:
        self._tree, self._saved, self._is_last = tree, saved, is_last
        self._written: defaultdict[str | None, dict[str, bytes | None]] = defaultdict(dict)
        notes = []
        for write in saved.writes:
            self._written[write.task_id][write.channel] = write.value
            if write.channel == child_calls.CHANNEL:
                notes.append(tree.codec.unpack(filled(write.value)))
        self._called: defaultdict[str, list[str]] = defaultdict(list)
        """By a caller's namespace, the `name:id` of each `@task` that it called."""
        for note in sorted(notes, key=lambda note: note["index"]):
            if note.get("call", {}).get("kind") == "task":
                self._called[note["caller"]].append(note["call"]["segment"])
        self._calls_by_id = {_last_task(ns)[1]: list(dict.fromkeys(it)) for ns, it in self._called.items()}
        self._subgraphs: defaultdict[str | None, list[str]] = defaultdict(list)
        """By its caller's id or, for a subgraph with a memory of its own, by its caller's name."""
        for ns in saved.subgraphs:
            name, id = _last_task(ns)
            self._subgraphs[id or name].append(ns)

    def tasks(self, open_as: TaskStatus) -> list[StepTask]:
        saved = self._saved
        names = checkpoint_internals.sent_tasks(saved.row.ns, saved.row.id, saved.number, saved.sends)
        for write in sorted(saved.writes, key=lambda write: write.task_path):
            if name := checkpoint_internals.node_of(write.task_path, saved.sends):
                names[write.task_id] = name
        due = checkpoint_internals.woken_nodes(saved.body.references, self._tree.codec) if open_as != "done" else []
        may_have_failed = self._is_last and (due or not saved.ends_a_step)
        for ns in (*self._called, *saved.subgraphs, self._tree.failed_task if may_have_failed else ""):
            name, id = _first_task(ns, saved.row.ns)
            if id and id not in names and name not in names.values():
                names[id] = name
        found = [*names.items(), *((None, name) for name in due if name not in names.values())]
        return [self._task(id, name, open_as) for id, name in found]

    def _task(self, id: str | None, name: str, open_as: TaskStatus) -> StepTask:
        written = self._written.get(id, {})
        error = str(self._tree.codec.unpack(filled(written[ERROR]))) if ERROR in written else None
        status: TaskStatus = open_as
        if id is not None and id in self._tree.failed_task:
            status = "failed"
        elif written.keys() - checkpoint_internals.CONTROL_WRITES:
            status = "done"
        elif error is not None and open_as != "running" and not (open_as == "waiting" and INTERRUPT in written):
            status = "unfinished" if error.startswith("CancelledError") else "failed"
        inner = status if status in ("running", "waiting") else "unfinished"
        subgraphs = [
            self._tree.call(ns, self._saved.subgraphs[ns], inner)
            for ns in (*self._subgraphs.get(id, ()), *self._subgraphs.get(name, ()))
        ]
        called = (_last_task(segment) for segment in self._calls_by_id.get(id or "", ()))
        tasks = [self._task(its_id, its_name, inner) for its_name, its_id in called]
        return StepTask(id, name, status, error if status == "failed" else None, subgraphs, tasks)


def _first_task(ns: str, inside: str) -> tuple[str, str]:
    """Return the name and the id of the task of the graph at `inside` through which `ns` leads, if there is one."""
    prefix = f"{inside}|" if inside else ""
    name, _, id = ns.removeprefix(prefix).partition("|")[0].partition(":")
    return name, id if ns.startswith(prefix) else ""


def _last_task(ns: str) -> tuple[str, str]:
    """Return the name and the id of the innermost task in a namespace. The id is empty if it is left out there."""
    name, _, id = next(part for part in reversed(ns.split("|")) if not part.isdigit()).partition(":")
    return name, id
