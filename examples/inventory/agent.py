"""A stock clerk, whose tools are those of the inventory server."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain.messages import AIMessage, AnyMessage, ToolMessage
from langchain.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph

from counterfoil import mcp_tools
from counterfoil.testing import ScriptedModel

SERVER = {"command": sys.executable, "args": ["server.py"], "cwd": Path(__file__).parent}
TOOLS = {
    "inventory/*": {"approve": False},  # The server asks a manager where its rules need one.
    "inventory/list_items": {"read": True},
}
PROMPT = (
    "You keep a warehouse's stock. Use only the order and delivery numbers that you are given. "
    "If a tool refuses, say why, and do not try another way."
)


def build(tools: Sequence[BaseTool]) -> CompiledStateGraph:
    name = os.environ.get("INVENTORY_MODEL")
    return create_agent(init_chat_model(name) if name else ScriptedModel(script=_reply), tools, system_prompt=PROMPT)


def graph() -> CompiledStateGraph:
    """What langgraph.json points at."""
    return build(mcp_tools({"inventory": SERVER}, tools=TOOLS))


def _reply(messages: list[AnyMessage]) -> AIMessage | str:
    """Stands in for a language model, so that the clerk runs with no API key. It matches patterns and nothing more."""
    last = messages[-1]
    if isinstance(last, ToolMessage):
        return f"[scripted model] {'Not done' if last.status == 'error' else 'Done'}: {last.text}"

    def call(tool: str, **arguments: object) -> AIMessage:
        return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": f"call-{len(messages)}"}])

    if found := re.fullmatch(r"Create (\d+) (.+) in (.+)", last.text):
        return call("create_item", name=found[2], category=found[3], quantity=int(found[1]))
    if found := re.fullmatch(r"(Take|Add) (\d+) of item (\d+) for (.+)", last.text):
        change = int(found[2]) * (-1 if found[1] == "Take" else 1)
        return call("adjust_stock", item_id=int(found[3]), change=change, reference=found[4])
    if last.text == "List":
        return call("list_items")
    return '[scripted model] Say "Create 500 bolts in hardware", "Take 3 of item 1 for ORDER:1042" or "List".'
