"""Answers the tool calls that a cancelled or failed run left open, since providers reject a gap."""

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langgraph.channels import LastValue
from langgraph.constants import END
from langgraph.types import StateSnapshot

from counterfoil.core.effect import FATAL, HAPPENED, OPEN, EffectStatus
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.leg import Leg
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.loading.loaded_graph import Graph, address
from counterfoil.graph.state import state_history
from counterfoil.store.effects import ledger_queries
from counterfoil.store.effects.ledger_queries import CalledEffect


def answer_open_calls(leg: Leg, graph: Graph, saver: Saver, input: Any = None) -> Any:
    """Give each unanswered tool call a message that says what became of it. This is safe to repeat after a crash.

    Chat front ends answer open calls themselves, in the new input, and providers reject a second answer too. Theirs
    stands unless the call reached an effect. Return the input, with our account in the place of any such answer.
    """
    state, is_whole = state_history.present(graph, address(leg.current.thread))
    saved = graph.get_state(state.config).values
    if not isinstance(saved, dict) or not any(_unanswered(value) for value in saved.values()):
        return input
    tasks = _last_tasks(graph, state)
    effects = leg.journal.db.read(lambda tx: ledger_queries.calls_of(tx, leg.run.thread_id, tasks))
    answers = {
        channel: [_answer(leg, call, effects) for call in _unanswered(value)] for channel, value in state.values.items()
    }
    for channel, ours in answers.items():
        if not (ours and isinstance(input, dict)) or isinstance(graph.channels.get(channel), LastValue):
            continue
        given = input.get(channel, [])
        given = given if isinstance(given, list) else [given]
        reached = {it.tool_call_id: it for it in ours if any(it.tool_call_id == e.tool_call_id for e in effects)}
        missing = [it for it in ours if it.tool_call_id not in map(_answered_by, given)]
        if len(missing) < len(ours) or not state.tasks:  # With no task to write them, they go in with the input.
            input = {**input, channel: [*missing, *(reached.get(_answered_by(it), it) for it in given)]}
            ours.clear()
    _write(graph, saver, state, [it for it in answers.items() if it[1]], is_whole)
    return input


def _last_tasks(graph: Graph, state: StateSnapshot) -> set[str]:
    """Return the tasks of the open step, also where an edit has dropped them, as Agent Inbox does."""
    while not state.tasks and state.parent_config and (state.metadata or {}).get("source") == "update":
        state = graph.get_state(state.parent_config)
    return {task.id for task in state.tasks}


def _write(graph: Graph, saver: Saver, state: StateSnapshot, answers: list[tuple[str, Any]], is_whole: bool) -> None:
    if not is_whole:  # The step's writes cannot be applied, so the answers take the place of them all.
        graph.update_state(state.config, dict(answers), as_node=state.tasks[0].name)
        return
    if answers:
        unfinished = next((task.id for task in state.tasks if task.result is None), None)
        if unfinished is None:
            return
        saver.put_writes(state.config, answers, unfinished)
    head = address(state.config["configurable"]["thread_id"])
    graph.update_state(head, None, as_node=END)  # Applies those writes and drops the tasks.


def _answered_by(message: Any) -> str:
    """Return the id of the tool call that a message of the input answers, or nothing."""
    id = message.get("tool_call_id") if isinstance(message, dict) else getattr(message, "tool_call_id", None)
    return id if isinstance(id, str) else ""


def _unanswered(messages: Any) -> list[ToolCall]:
    answered: list[str] = []
    for message in reversed(messages) if isinstance(messages, list) else ():
        if isinstance(message, AIMessage):
            calls = list(message.tool_calls)
            for id in answered:
                if first := next((call for call in calls if call["id"] == id), None):
                    calls.remove(first)
            return [call for call in calls if call["id"]]
        if not isinstance(message, ToolMessage):
            break
        answered.append(message.tool_call_id)
    return []


def _answer(leg: Leg, call: ToolCall, effects: Sequence[CalledEffect]) -> ToolMessage:
    ours = {effect.id: effect for effect in effects if effect.tool_call_id == call["id"]}.values()
    if ours:
        content = "The run stopped during this call. " + " ".join(_account(leg, effect) for effect in ours)
    elif call["name"] in leg.services.catalog:
        content = "The run stopped before this call, which was not run."
    else:
        content = "The run stopped before this call finished, so it has no result."
    # Doubt is not shown as an error, or the model would try again.
    may_be_done = any(e.status in OPEN or (e.status in HAPPENED and not e.conflict) for e in ours)
    status = "success" if may_be_done else "error"
    return ToolMessage(content, tool_call_id=call["id"], name=call["name"], status=status)


def _account(leg: Leg, effect: CalledEffect) -> str:
    if effect.conflict and effect.call_name != effect.name:
        return f"{effect.call_name} was not run: it was waiting for the outcome of {effect.name}."
    if effect.conflict:
        return f"{effect.name} was not run: another call with other arguments had the same key. Do not repeat it."
    own = effect.thread_id == leg.run.thread_id  # Another thread's details are only given out by the gate.
    action = f"{effect.name} with {json.dumps(effect.arguments, ensure_ascii=False)}" if own else effect.name
    if effect.status == EffectStatus.ACCEPTED:
        return f"{action} was accepted, and will finish later. Do not repeat it."
    if effect.status in OPEN:
        return f"{action} was sent, and its outcome is unknown. Do not repeat it; it is being looked into."
    if effect.ending in FATAL:  # Its message was written for an operator.
        return f"{action} failed, and was not carried out."
    if effect.status == EffectStatus.UNDONE:
        return f"{action} was done, and has since been undone."
    if effect.status != EffectStatus.COMMITTED:
        return f"{action} was not run: {effect.problem.message}"
    definition = leg.services.catalog.find(effect)
    if own and effect.result is not None and definition and _is_allowed(leg, definition, effect):
        return f"{action} was done. Result: {json.dumps(effect.result, ensure_ascii=False)}"
    return f"{action} was done."


def _is_allowed(leg: Leg, definition: Definition, effect: CalledEffect) -> bool:
    try:
        return definition.allows(leg.current.principal, definition.parameters.restore(effect.arguments), leg.loop)
    except Exception:
        return False
