"""Saying in a line what a run was asked, for lists and for search."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import HumanMessage, convert_to_messages
from langgraph.types import Command

from counterfoil.graph.streaming import plain_json

LENGTH = 200
_LOOKED_AT = 20


def of(input: Any) -> str | None:
    """Return the start of the input's last user message or, if it has none, of the input as JSON."""
    if isinstance(input, Command):
        return None
    messages = input.get("messages") if isinstance(input, Mapping) else getattr(input, "messages", None)
    if isinstance(input, list):  # An `@entrypoint` may take the messages alone. Plain text there may be anything.
        messages = [it for it in input[-_LOOKED_AT:] if isinstance(it, Mapping | HumanMessage)]
    for message in reversed(messages) if isinstance(messages, list) else [messages] if messages is not None else ():
        with suppress(Exception):  # The graph may have its own idea of a message.
            if isinstance(said := convert_to_messages([message])[0], HumanMessage):
                return _cut(said.text)
    return _cut(input if isinstance(input, str) else plain_json.dumps(input)[: 5 * LENGTH].decode(errors="ignore"))


def _cut(text: str) -> str | None:
    line = " ".join(text[: 5 * LENGTH].encode(errors="replace").decode().split())
    return (line if len(line) <= LENGTH else f"{line[: LENGTH - 1]}…") or None
