"""Runs, events and checkpoints as text for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterfoil.cli.backends.base import Suggest
from counterfoil.cli.output import approvals, effects, waits
from counterfoil.cli.output.documents import plain
from counterfoil.cli.output.terminal import Part, exact, line, quote, status, table, when
from counterfoil.cli.output.wording import counted, hint, policy_name, short, short_hash, short_thread, under_policy
from counterfoil.core import budget
from counterfoil.core.approval import Approval
from counterfoil.core.effect import EffectStatus
from counterfoil.core.erasure import ERASED
from counterfoil.core.errors import RunProblem
from counterfoil.core.run import MCP_PREFIX, MOVING, Checkpoint, Event, Question, Run, RunStatus

_SUMMARY_LENGTH = 100
_ID_FIELDS = (
    "effect",
    "approval",
    "question",
    "parent",
    "same_as",
    "wait",
    "signal_id",
    "replaces",
    "undoes",
    "undone_by",
)


def outcome(run: Run, suggest: Suggest) -> None:
    """Print where a run has stopped, and what can be done about it."""
    heading(run)
    if run.status == RunStatus.SUCCEEDED and run.output is not None:
        line()
        _output(plain(run.output))
    details(run, suggest)


def heading(run: Run) -> None:
    what = f"undo of {counted(len(run.undoes), 'effect')}" if run.undoes else f"graph {run.graph}"
    what += "".join(f", {it}" for it in _descent(run))
    where = f"  {what}, thread {run.thread}{under_policy(run.policy_hash)}"
    line((f"Run {short(run.id)} ", "bold"), status(run.status), (where, "dim"))


def _descent(run: Run) -> list[str]:
    return [f"{run.parent.kind} of {short(run.parent.run_id)}"] if run.parent and not run.undoes else []


def usage(run: Run) -> None:
    it = run.usage
    work = counted(it.steps, "step"), counted(it.model_calls, "model call"), counted(it.tool_calls, "tool call")
    tokens = f"{it.input_tokens:,} tokens in and {it.output_tokens:,} out"
    line(f"  Used {', '.join(work)}, {tokens}, ${budget.plain(it.cost)} and {it.active_time:.2f} s of active time.")
    for model, prompts in run.models.items():
        hashes = f", system prompt{'s' * (len(prompts) > 1)} {', '.join(map(short_hash, prompts))}"
        line(f"  Model {model}{hashes if prompts else ''}")


def details(run: Run, suggest: Suggest) -> None:
    if sent := [effect for effect in run.effects if effect.status != EffectStatus.PROPOSED]:
        line()
        for effect in sent:
            effects.show(effect, suggest)
            if effect.run_id != run.id:
                whose = f"It belongs to run {short(effect.run_id)}" if effect.run_id else "Its run is no longer kept"
                line((f"  Answered from the ledger. {whose}.", "dim"))
    for pending in run.approvals:
        line()
        approvals.show(pending, suggest)
    for question in run.questions:
        line()
        _question(question, suggest)
    waits.show(waits.others(run.waits), suggest)
    if run.status in (RunStatus.FAILED, RunStatus.CANCELLED):
        effects.standing(run, suggest)
    if run.error:
        line()
        line((f"Error ({run.error.code}){_place(run.error)}:", "red"))
        quote(run.error.message)
    is_stored_refusal = any(effect.error and effect.error.message == str(run.error) for effect in run.effects)
    if run.graph.startswith(MCP_PREFIX):
        if run.status in (RunStatus.WAITING, RunStatus.QUEUED):
            line()
            line("The run is a call to an MCP server. It goes on when its client makes the same call again.")
        return
    # The run keeps its limit, and an erased result does not come back, so a retry would fail in the same way.
    is_final = run.error is not None and (run.error.code.startswith(budget.code("")) or run.error.code == ERASED)
    if run.status == RunStatus.FAILED and not (is_stored_refusal or is_final or _is_barred_by_undo(run)):
        hint("To try again from its last step", suggest("retry", short(run.id)))
    if suggest.is_server and run.status in MOVING:
        line()
        line(f"The run is {run.status}. A server that has the graph {run.graph!r} carries it on.")
        hint("To see how far it is", suggest("show", short(run.id)))
    elif run.status == RunStatus.QUEUED:
        line()
        line(f"The run is queued. It goes on in a process that has the graph {run.graph!r}.")
        hint("In that project", suggest("recover"))


def _is_barred_by_undo(run: Run) -> bool:
    """Return whether the run cannot be retried, as it is an undo or another run has undone one of its effects."""
    own = {effect.id for effect in run.effects}
    return bool(run.undoes) or any(effect.undone_by not in (None, *own) for effect in run.effects)


def _question(it: Question, suggest: Suggest) -> None:
    line((f"Question {short(it.id)} ", "bold"), f"from {it.node}")
    line("    ", (exact(plain(it.value)), "cyan"))
    if it.response_schema:
        line(f"  The answer must fit {exact(it.response_schema)}")
    hint("To answer", suggest("answer", short(it.id), "JSON"))


def _output(output: Any) -> None:
    """Print a conversation's last reply, and then the rest of the state."""
    if not isinstance(output, Mapping):
        line(exact(output))
        return
    reply = _text(_last_message(output))
    if reply:
        quote(reply)
    for key, value in output.items():
        if not (reply and key == "messages"):
            line(f"  {key} = {exact(value)}")


def _last_message(values: Any) -> Mapping[str, Any]:
    """Return the state's last LangChain message, or {}. It is read as JSON, since that is all that a server sends."""
    messages = values.get("messages") if isinstance(values, Mapping) else None
    last = messages[-1] if isinstance(messages, list) and messages else None
    return last if isinstance(last, Mapping) and last.keys() >= {"type", "content", "additional_kwargs"} else {}


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    blocks = content if isinstance(content, list) else [content]
    texts = (it.get("text") if isinstance(it, Mapping) and it.get("type") == "text" else it for it in blocks)
    return "".join(text for text in texts if isinstance(text, str))


def runs(rows: Sequence[Run]) -> None:
    def cells(it: Run) -> tuple[Part, ...]:
        policy, thread = policy_name(it.policy_hash), short_thread(it.thread)
        return short(it.id), status(it.status), when(it.created_at), policy, it.graph, thread, _note(it)

    table(("ID", "STATUS", "TIME", "POLICY", "GRAPH", "THREAD", "NOTE"), map(cells, rows))


def _kind_of(it: Approval) -> str:
    return "doubtful call" if it.doubtful else "approval" if it.effect_id else "budget approval"


def _note(run: Run) -> str:
    notes = [
        f"{_kind_of(it)} {short(it.id)}" + (f" ({approvals.tally(it)})" if it.approvers > 1 else "")
        for it in run.approvals
    ]
    notes += [f"question {short(it.id)}" for it in run.questions]
    notes += [f"unknown effect {short(it.id)}" for it in run.effects if it.status == EffectStatus.UNKNOWN]
    notes += [f"undo of {counted(len(run.undoes), 'effect')}"] if run.undoes else []
    notes += map(waits.brief, waits.others(run.waits))
    notes += _descent(run)
    return ", ".join([*notes, run.error.code + _place(run.error)] if run.error else notes)


def _place(error: RunProblem) -> str:
    return f" in {error.node}" if error.node else ""


def timeline(events: Sequence[Event]) -> None:
    table(("TIME", "EVENT", "DETAIL"), ((when(event.at), event.kind, _detail(event)) for event in events))


def latest(events: Sequence[Event]) -> str | None:
    return f"{events[-1].kind} {_detail(events[-1])}".strip() if events else None


def _detail(event: Event) -> str:
    def shown(key: str, value: Any) -> str:
        if key in _ID_FIELDS and isinstance(value, str):
            return short(value)
        return value if isinstance(value, str) and value.isidentifier() else exact(value)

    return " ".join(f"{key}={shown(key, value)}" for key, value in event.data.items() if value is not None)


def history(rows: Sequence[Checkpoint]) -> None:
    table(
        ("ID", "STEP", "NEXT", "STATE"),
        ((c.id, str(c.step), ", ".join(c.next), _summary(plain(c.values))) for c in rows),
    )


def _summary(values: Any) -> str:
    if message := _last_message(values):
        calls = ", ".join(f"calls {call['name']}" for call in message.get("tool_calls", ()))
        text = f"{message['type']}: {calls or _text(message)}"
    else:
        text = exact(values)
    return text if len(text) <= _SUMMARY_LENGTH else text[: _SUMMARY_LENGTH - 3] + "..."
