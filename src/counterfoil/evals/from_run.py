"""A stored run as a case: what it was given, what people decided, and what it then did."""

from typing import Any

from counterfoil.core import edit
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import LIVE, QuestionStatus
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.loading.loaded_graph import address
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.state import state_history
from counterfoil.graph.streaming import plain_json
from counterfoil.runtime.graph_host import GraphWorker
from counterfoil.store.effects import questions
from counterfoil.store.runs import runs
from counterfoil.store.schema import RunRecord, filled
from counterfoil.store.state import checkpoints
from counterfoil.store.streams import events
from counterfoil.store.waiting import signals
from counterfoil.testing import path

_DECISIONS = {"approval.approved": "approve", "approval.rejected": "reject"}
_APPLIED = (EffectStatus.COMMITTED, EffectStatus.UNDONE)
_ALL = 2**31


def case_of(worker: GraphWorker, run_id: str) -> dict[str, Any]:
    db, taken = worker.db, path.of_run(worker, run_id)
    row = db.read(lambda tx: runs.get(tx, run_id))
    if row.status in LIVE:
        raise InvalidInput(f"Run {run_id} is {row.status}. Let it end first.")
    record = db.read(lambda tx: events.after(tx, row.thread_id, 0, run_id=run_id))
    names = {it.data["approval"]: it.data["name"] for it in record if it.kind == "approval.requested"}
    approvals = {names[it.data["approval"]]: _DECISIONS[it.kind] for it in record if it.kind in _DECISIONS}
    answers = []
    for question in sorted(db.read(lambda tx: questions.of_run(tx, run_id)), key=lambda it: it.created_at):
        if question.status != QuestionStatus.ANSWERED or question.task_id is None:
            continue
        asked, answer = CODEC.unpack(question.value), plain_json.plain(CODEC.unpack(filled(question.answer)))
        if isinstance(asked, dict) and "action_requests" in asked:
            for call, decision in zip(asked["action_requests"], answer["decisions"], strict=False):
                approvals[call["name"]] = "reject" if decision["type"] == "reject" else "approve"
        else:
            answers.append(answer)
    effects = taken.run.effects
    done = [it for it in effects if it.status in _APPLIED]
    received, completions = dict[str, list[Any]](), dict[str, list[str]]()
    for signal in db.read(lambda tx: signals.used_by(tx, run_id)):
        received.setdefault(signal.name, []).append(signal.value)
    for effect in (it for it in effects if it.reference is not None):
        completions.setdefault(effect.name, []).append("applied" if effect.status in _APPLIED else "declined")
    case = {
        "name": f"run-{run_id[:8]}",
        "input": _input_of(worker, row, taken.run.thread),
        "context": plain_json.plain(Settings.unpack(row.settings).context),
        "roles": row.roles,
        "approvals": approvals,
        "answers": answers,
        "edits": {it.name: edit.changes(it.asked, it.arguments) for it in effects if it.asked is not None},
        "signals": received,
        "completions": completions,
        "results": {it.name: plain_json.plain(it.result) for it in done},
        "expect": {
            "status": row.status.value,
            "route": taken.nodes,
            "tools": list(taken.tools),
            # Longer text is a model's wording, which the next run will not repeat.
            "effects": {it.name: {k: v for k, v in it.arguments.items() if len(str(v).split()) < 4} for it in done},
            **({"standing": taken.standing} if any(it.undoes for it in effects) else {}),
        },
    }
    return {name: value for name, value in case.items() if value or name == "input"}


def _input_of(worker: GraphWorker, row: RunRecord, thread: str) -> Any:
    """The state once its input had been applied, so that a later turn of a conversation brings the earlier ones."""
    loaded = worker.host.graphs.of(row)
    ids = worker.db.read(lambda tx: checkpoints.ids_of_run(tx, row.thread_id, row.id, None, _ALL))
    if loaded is None or len(ids) < 2:
        raise InvalidInput(
            f"The input of run {row.id} cannot be read: its thread is gone, or this project lacks its graph."
        )
    graph = state_history.reader(loaded, worker.db, row.thread_id)
    first = graph.get_state(address(thread, "", ids[-1]))
    state = first if (first.metadata or {}).get("source") != "input" else graph.get_state(address(thread, "", ids[-2]))
    if not isinstance(state.values, dict) or not state.values:
        raise InvalidInput("Only the run of a StateGraph can be turned into a case.")
    return _without_blanks(plain_json.plain(state.values))


def _without_blanks(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_blanks(it) for it in value]
    if isinstance(value, dict) and "additional_kwargs" in value:
        return {
            key: value[key]
            for key in ("type", "content", "tool_calls", "tool_call_id")
            if value.get(key) or key == "content"
        }
    return {key: _without_blanks(it) for key, it in value.items()} if isinstance(value, dict) else value
