"""Finds the tool calls in a node's input, and adds notes to their answers."""

import json
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage

from counterfoil.graph.execution import repeated_results


def given_in(node_input: Any) -> list[Any]:
    """Return the tool calls that a node was given, directly or in the last model message of its state."""
    if isinstance(node_input, Mapping) and isinstance(node_input.get("tool_call"), Mapping):
        node_input = [node_input["tool_call"]]
    if isinstance(node_input, list):
        if all(isinstance(call, Mapping) and {"id", "name", "args"} <= call.keys() for call in node_input):
            return node_input
        lists = [node_input]
    else:
        state = node_input if isinstance(node_input, Mapping) else getattr(node_input, "__dict__", {})
        lists = [state[key] for key in sorted(state, key=str) if isinstance(state[key], list)]
    latest = (next((m for m in reversed(items) if isinstance(m, AIMessage)), None) for items in lists)
    return [call for message in latest if message is not None for call in message.tool_calls]


def tell_of_repeat(output: Any, tool_call_id: str, names: list[str], reworded: list[tuple[str, Any]]) -> None:
    """Add a note to a tool's answer that these effects had been sent before, the reworded ones with other arguments."""
    done = ", ".join(sorted({*names, *(name for name, _ in reworded)}))
    sent = "".join(
        f" What was sent: {name} with {json.dumps(arguments, ensure_ascii=False) if arguments else 'other arguments'}."
        for name, arguments in reworded
    )
    note = f"({done} had already been done. This is its earlier result; it was not repeated.{sent})"
    for message in repeated_results.answers_in(output):
        if message.tool_call_id == tool_call_id:
            content = message.content
            message.content = (
                f"{content}\n{note}" if isinstance(content, str) else [*content, {"type": "text", "text": note}]
            )
