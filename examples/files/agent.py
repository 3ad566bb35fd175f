"""A scribe, whose tools are those of the files server."""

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

SERVER = {
    "command": sys.executable,
    "args": ["server.py"],
    "cwd": Path(__file__).parent,
    "env": {"FILES_ROOT": "${FILES_ROOT:-workspace}"},
}
TOOLS = {
    "files/write_file": {"approve": False},  # The server asks a person before it replaces a file.
    "files/read_file": {"read": True},
    "files/list_files": {"read": True},
}
PROMPT = "You keep notes in files. Replace a file only when you are told to. If a tool refuses, say why."


def build(tools: Sequence[BaseTool]) -> CompiledStateGraph:
    name = os.environ.get("FILES_MODEL")
    return create_agent(init_chat_model(name) if name else ScriptedModel(script=_reply), tools, system_prompt=PROMPT)


def graph() -> CompiledStateGraph:
    """What langgraph.json points at."""
    return build(mcp_tools({"files": SERVER}, tools=TOOLS))


def _reply(messages: list[AnyMessage]) -> AIMessage | str:
    """Stands in for a language model, so that the scribe runs with no API key. It only matches patterns."""
    last = messages[-1]
    if isinstance(last, ToolMessage):
        return f"[scripted model] {'Not done' if last.status == 'error' else 'Done'}: {last.text}"

    def call(tool: str, **arguments: object) -> AIMessage:
        return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": f"call-{len(messages)}"}])

    if found := re.fullmatch(r"(Write|Replace) (\S+): (.*)", last.text, re.DOTALL):
        return call("write_file", path=found[2], content=found[3], overwrite=found[1] == "Replace")
    if found := re.fullmatch(r"Read (.+)", last.text):
        return call("read_file", path=found[1])
    if found := re.fullmatch(r"List (.+)", last.text):
        return call("list_files", glob=found[1])
    return '[scripted model] Say "Write plan.md: Buy milk", "Replace plan.md: Buy tea", "Read plan.md" or "List *.md".'
