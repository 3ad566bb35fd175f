"""Runs, approvals and the rest, as people read them."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterfoil.cli.documents import plain
from counterfoil.cli.escaping import exact
from counterfoil.cli.place import Suggest
from counterfoil.cli.terminal import line, quote, status, table, when
from counterfoil.core.approval import Approval, ApprovalStatus
from counterfoil.core.effect import Effect, EffectStatus
from counterfoil.core.ids import is_generated
from counterfoil.core.run import MOVING, SERVED_PREFIX, Checkpoint, Event, Question, Run, RunStatus

_ID_LENGTH = 8
_SUMMARY_LENGTH = 100
_ID_FIELDS = ("effect", "approval", "question", "parent")


def short(id: str) -> str:
    return id[:_ID_LENGTH]


def outcome(run: Run, suggest: Suggest) -> None:
    """Where a run has stopped, and what can be done about it."""
    heading(run)
    if run.status == RunStatus.SUCCEEDED and run.output is not None:
        line()
        _output(plain(run.output))
    details(run, suggest)


def heading(run: Run) -> None:
    line((f"Run {short(run.id)} ", "bold"), status(run.status), (f"  graph {run.graph}, thread {run.thread}", "dim"))


def details(run: Run, suggest: Suggest) -> None:
    if sent := [effect for effect in run.effects if effect.status != EffectStatus.PROPOSED]:
        line()
        for effect in sent:
            line(f"Effect {short(effect.id)} ", status(effect.status), f"  {effect.name} {exact(effect.arguments)}")
            if effect.error:
                quote(effect.error.message)
            if effect.status == EffectStatus.UNKNOWN:
                _advise_on_unknown(effect, suggest)
    for pending in run.approvals:
        line()
        _approval(pending, suggest)
    for question in run.questions:
        line()
        _question(question, suggest)
    if run.error:
        line()
        line((f"Error ({run.error.code}):", "red"))
        quote(run.error.message)
    is_stored_refusal = any(effect.error and effect.error.message == str(run.error) for effect in run.effects)
    if run.graph.startswith(SERVED_PREFIX):
        if run.status in (RunStatus.WAITING, RunStatus.QUEUED):
            line()
            line("The run is a call to an MCP server. It goes on when its client makes the same call again.")
        return
    if run.status == RunStatus.FAILED and not is_stored_refusal:
        _suggest("To try again from its last step", suggest("retry", short(run.id)))
    if suggest.is_server and run.status in MOVING:
        line()
        line(f"The run is {run.status}. A server that has the graph {run.graph!r} carries it on.")
        _suggest("To see how far it is", suggest("show", short(run.id)))
    elif run.status == RunStatus.QUEUED:
        line()
        line(f"The run is queued. It goes on in a process that has the graph {run.graph!r}.")
        _suggest("In that project", suggest("recover"))


def approvals(rows: Sequence[Approval], suggest: Suggest) -> None:
    for number, row in enumerate(rows):
        if number:
            line()
        _approval(row, suggest)


def _approval(it: Approval, suggest: Suggest) -> None:
    line((f"Approval {short(it.id)} ", "bold"), status(it.status), "  ", (it.effect, "bold"))
    for name, value in it.arguments.items():
        line(f"    {name if name.isidentifier() else exact(name)} = ", (exact(value), "cyan"))
    line(f"  {it.why}")
    for earlier in it.already_sent:
        line(f"  It may repeat effect {short(earlier['id'])} ({earlier['status']}): {exact(earlier['arguments'])}")
    if it.replaces:
        line(f"  It replaces approval {short(it.replaces)}, which is void.")
    role = f" Needs the role {it.role}." if it.role else ""
    line(f"  Asked by {it.requester} in run {short(it.run_id)}.{role}")
    if it.decided_by and it.decided_at:
        line(f"  Decided by {it.decided_by} at {when(it.decided_at)}" + (f": {exact(it.reason)}" if it.reason else "."))
    if it.status == ApprovalStatus.PENDING:
        line(f"  Expires at {when(it.expires_at)}.")
        _suggest("To send it", suggest("approve", short(it.id)))
        _suggest("To refuse", suggest("reject", short(it.id), "--reason", "TEXT"))


def _question(it: Question, suggest: Suggest) -> None:
    line((f"Question {short(it.id)} ", "bold"), f"from {it.node}")
    line("    ", (exact(plain(it.value)), "cyan"))
    if it.response_schema:
        line(f"  The answer must fit {exact(it.response_schema)}")
    _suggest("To answer", suggest("answer", short(it.id), "JSON"))


def _advise_on_unknown(effect: Effect, suggest: Suggest) -> None:
    line(f"  It may or may not have happened. Ask the service about the key {effect.idempotency_key}.")
    _suggest("If it happened", suggest("resolve", short(effect.id), "applied", "--result", "JSON"))
    _suggest("If not, to send it", suggest("resolve", short(effect.id), "never-applied"))
    _suggest("If not, to leave it", suggest("resolve", short(effect.id), "declined"))


def _suggest(purpose: str, command: str) -> None:
    line(f"  {purpose + ':':<11} ", (command, "bold"))


def _output(output: Any) -> None:
    """A conversation's last reply, and then the rest of the state."""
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
    """One of LangChain's, as JSON, since that is all that a server sends. Empty if there is none."""
    messages = values.get("messages") if isinstance(values, Mapping) else None
    last = messages[-1] if isinstance(messages, list) and messages else None
    return last if isinstance(last, Mapping) and last.keys() >= {"type", "content", "additional_kwargs"} else {}


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    blocks = content if isinstance(content, list) else [content]
    texts = (it.get("text") if isinstance(it, Mapping) and it.get("type") == "text" else it for it in blocks)
    return "".join(text for text in texts if isinstance(text, str))


def runs(rows: Sequence[Run]) -> None:
    table(
        ("ID", "STATUS", "TIME", "GRAPH", "THREAD", "NOTE"),
        ((short(r.id), status(r.status), when(r.created_at), r.graph, _thread(r.thread), _note(r)) for r in rows),
    )


def _note(run: Run) -> str:
    waits = [f"approval {short(it.id)}" for it in run.approvals]
    waits += [f"question {short(it.id)}" for it in run.questions]
    waits += [f"unknown effect {short(it.id)}" for it in run.effects if it.status == EffectStatus.UNKNOWN]
    return ", ".join([*waits, run.error.code] if run.error else waits)


def effects(rows: Sequence[Effect]) -> None:
    table(
        ("ID", "STATUS", "TIME", "RUN", "EFFECT"),
        (
            (short(e.id), status(e.status), when(e.created_at), short(e.run_id), f"{e.name} {exact(e.arguments)}")
            for e in rows
        ),
    )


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


def _thread(name: str) -> str:
    return short(name) if is_generated(name) else name
