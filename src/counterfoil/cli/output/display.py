"""Runs, approvals, effects and events as text for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterfoil.cli.backends.base import Suggest
from counterfoil.cli.output.documents import plain
from counterfoil.cli.output.terminal import Part, exact, line, quote, status, table, when
from counterfoil.core import budget
from counterfoil.core.approval import Approval, ApprovalStatus
from counterfoil.core.effect import Effect, EffectStatus
from counterfoil.core.run import MCP_PREFIX, MOVING, NO_POLICY, Checkpoint, Event, Question, Run, RunStatus

_ID_LENGTH = 8
_HASH_LENGTH = 12
_SUMMARY_LENGTH = 100
_ID_FIELDS = ("effect", "approval", "question", "parent", "same_as")


def short(id: str) -> str:
    return id[:_ID_LENGTH]


def short_hash(hash: str) -> str:
    return hash[:_HASH_LENGTH]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named_roles(roles: Sequence[str]) -> str:
    return f"the role{'s' * (len(roles) > 1)} {' and '.join(roles)}"


def _policy(hash: str) -> str:
    return "none" if hash == NO_POLICY.hash else short_hash(hash)


def _under(hash: str) -> str:
    return "" if hash == NO_POLICY.hash else f", policy {short_hash(hash)}"


def outcome(run: Run, suggest: Suggest) -> None:
    """Print where a run has stopped, and what can be done about it."""
    heading(run)
    if run.status == RunStatus.SUCCEEDED and run.output is not None:
        line()
        _output(plain(run.output))
    details(run, suggest)


def heading(run: Run) -> None:
    where = f"  graph {run.graph}, thread {run.thread}{_under(run.policy_hash)}"
    line((f"Run {short(run.id)} ", "bold"), status(run.status), (where, "dim"))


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
            line(f"Effect {short(effect.id)} ", _effect_status(effect), f"  {effect.name} {exact(effect.arguments)}")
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
    if run.graph.startswith(MCP_PREFIX):
        if run.status in (RunStatus.WAITING, RunStatus.QUEUED):
            line()
            line("The run is a call to an MCP server. It goes on when its client makes the same call again.")
        return
    # The run keeps its limit, so the error's own advice is the one to follow.
    is_spent = run.error is not None and run.error.code.startswith(budget.code(""))
    if run.status == RunStatus.FAILED and not is_stored_refusal and not is_spent:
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
    doubt = [("  (doubtful: it may already have been sent)", "yellow")] if it.doubtful else []
    line((f"Approval {short(it.id)} ", "bold"), status(it.status), "  ", (it.effect, "bold"), *doubt)
    for name, value in it.arguments.items():
        line(f"    {name if name.isidentifier() else exact(name)} = ", (exact(value), "cyan"))
    line(f"  {it.why}")
    for earlier in it.already_sent:
        if earlier["id"] == it.effect_id:
            line(f"  The ledger cannot tell whether it was sent ({short(earlier['id'])}). Check the service's records.")
        else:
            _already_sent(earlier, it.arguments)
    if it.replaces:
        line(f"  It replaces approval {short(it.replaces)}, which is void.")
    deciders = [*([named_roles(it.roles)] if it.roles else []), *(["an operator"] if it.doubtful else [])]
    roles = f" Needs {', or '.join(deciders)}." if deciders else ""
    line(f"  Asked by {it.requester} in run {short(it.run_id)}{_under(it.policy_hash)}.{roles}")
    if it.approvers > 1:
        line(f"  It has {_tally(it)}" + (f", from {', '.join(it.approved_by)}." if it.approved_by else "."))
    if it.decided_by and it.decided_at:
        line(f"  Decided by {it.decided_by} at {when(it.decided_at)}" + (f": {exact(it.reason)}" if it.reason else "."))
    if it.same_as and it.same_as == it.effect_id:
        line(f"  It had been done already, so it was not sent. Effect {short(it.same_as)} stands for it.")
    elif it.same_as:
        line(f"  It is the same as effect {short(it.same_as)}, so it was not sent.")
    if it.rest_of_node:
        line(f"  The answer covers the rest of the node {it.node}.")
    if it.status == ApprovalStatus.PENDING:
        if barred := dict.fromkeys([*([] if it.self_approval else [it.requester]), *it.approved_by]):
            line(f"  It needs someone other than {' or '.join(barred)}.")
        line(f"  Expires at {when(it.expires_at)}.")
        yes, no = ("To send it", "To refuse") if it.effect_id else ("To raise the limit", "To fail the run")
        yes = "If it is new, to send it" if it.doubtful else yes
        is_last = len(it.approved_by) + 1 >= it.approvers
        _suggest(yes if is_last else "To approve", suggest("approve", short(it.id)))
        if it.doubtful and it.already_sent:
            which = ("--as", "EFFECT") if len(it.already_sent) > 1 else ()
            _suggest("If it is the same", suggest("same", short(it.id), *which))
        _suggest(no, suggest("reject", short(it.id), "--reason", "TEXT"))
        if it.doubtful:
            line(f"  With --rest-of-node, the answer covers the rest of the node {it.node}.")


def _already_sent(earlier: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    from counterfoil.core import likeness

    heading, sent = f"  It may repeat effect {short(earlier['id'])} ({earlier['status']})", earlier["arguments"]
    if sent is None:
        line(f"{heading} of another thread. `approvals` shows its arguments to whoever may decide.")
        return
    line(f"{heading}: {exact(sent)}")
    names = likeness.names_of(likeness.differences(dict(arguments), sent))
    line("    ", (f"They differ in: {', '.join(names)}" if names else "The arguments are the same.", "yellow"))


def _tally(it: Approval) -> str:
    return f"{len(it.approved_by)} of {it.approvers} approvals"


def _question(it: Question, suggest: Suggest) -> None:
    line((f"Question {short(it.id)} ", "bold"), f"from {it.node}")
    line("    ", (exact(plain(it.value)), "cyan"))
    if it.response_schema:
        line(f"  The answer must fit {exact(it.response_schema)}")
    _suggest("To answer", suggest("answer", short(it.id), "JSON"))


def _advise_on_unknown(effect: Effect, suggest: Suggest) -> None:
    def resolve(outcome: str, *options: str) -> str:
        return suggest("resolve", short(effect.id), outcome, "--attempt", str(effect.attempts), *options)

    line(f"  It may or may not have happened. Ask the service about the key {effect.idempotency_key}.")
    _suggest("If it happened", resolve("applied", "--result", "JSON"))
    _suggest("If not, to send it", resolve("never-applied"))
    _suggest("If not, to leave it", resolve("declined"))


def _effect_status(effect: Effect) -> Part:
    is_resent = effect.status == EffectStatus.UNKNOWN and effect.attempts > 1
    return (f"unknown (attempt {effect.attempts})", "red") if is_resent else status(effect.status)


def _suggest(purpose: str, command: str) -> None:
    line(f"  {purpose + ':':<11} ", (command, "bold"))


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
        policy, thread = _policy(it.policy_hash), _thread(it.thread)
        return short(it.id), status(it.status), when(it.created_at), policy, it.graph, thread, _note(it)

    table(("ID", "STATUS", "TIME", "POLICY", "GRAPH", "THREAD", "NOTE"), map(cells, rows))


def _kind_of(it: Approval) -> str:
    return "doubtful call" if it.doubtful else "approval" if it.effect_id else "budget approval"


def _note(run: Run) -> str:
    waits = [
        f"{_kind_of(it)} {short(it.id)}" + (f" ({_tally(it)})" if it.approvers > 1 else "") for it in run.approvals
    ]
    waits += [f"question {short(it.id)}" for it in run.questions]
    waits += [f"unknown effect {short(it.id)}" for it in run.effects if it.status == EffectStatus.UNKNOWN]
    return ", ".join([*waits, run.error.code] if run.error else waits)


def effects(rows: Sequence[Effect]) -> None:
    def cells(it: Effect) -> tuple[Part, ...]:
        call = f"{it.name} {exact(it.arguments)}"
        return short(it.id), _effect_status(it), when(it.created_at), _policy(it.policy_hash), short(it.run_id), call

    table(("ID", "STATUS", "TIME", "POLICY", "RUN", "EFFECT"), map(cells, rows))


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
    from counterfoil.core.ids import is_generated

    return short(name) if is_generated(name) else name
