"""The same agent on plain LangGraph: `SqliteSaver`, `durability="sync"` and LangChain's approval middleware.

Its tools send a key that stays the same across restarts. Nothing in LangGraph records that a call had begun,
so they are never told to ask the airline about it.
"""

import sqlite3
from pathlib import Path
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from conformance.airline import tools
from conformance.airline.desk import Record
from conformance.airline.recordings import WRITING_TOOLS, Turn, is_decline
from conformance.airline.replay import Replay, transcript


class StockDesk:
    def __init__(self, db: Path, replay: Replay) -> None:
        self._replay = replay
        self._connection = sqlite3.connect(db, check_same_thread=False)
        self._agent = replay.agent(
            [StructuredTool.from_function(function, handle_tool_error=True) for function in tools.writing(self._send)],
            [HumanInTheLoopMiddleware(dict.fromkeys(WRITING_TOOLS, True))],
            SqliteSaver(self._connection),
        )

    def _send(self, runtime: ToolRuntime, tool: str, **arguments: Any) -> str:
        messages = runtime.state["messages"]
        result = self._replay.send(runtime, tool, arguments, f"{messages[0].id}/{len(messages)}")
        if is_decline(result):
            raise ToolException(result)
        return result

    def serve(self, turn: Turn) -> None:
        config = _config(turn.conversation)
        state = self._agent.get_state(config)
        # Not `state.next`, which is empty when a step's writes were saved and its checkpoint was not.
        values = self._drive(None, config) if state.tasks else state.values
        if all(message.id != turn.id for message in values.get("messages", ())):
            self._drive(turn.input, config)

    def _drive(self, input: Any, config: dict[str, Any]) -> dict[str, Any]:
        while True:
            values: dict[str, Any] = self._agent.invoke(input, config, durability="sync")
            if not values.get("__interrupt__"):
                return values
            self._replay.before_approving(values["messages"])
            input = Command(
                resume={asked.id: {"decisions": [{"type": "approve"}]} for asked in values["__interrupt__"]}
            )

    def record(self, conversation: str) -> Record:
        state = self._agent.get_state(_config(conversation))
        unfinished = [f"the task {task.name} is unfinished" for task in state.tasks]
        return Record(transcript(state.values.get("messages", ())), loose_ends=unfinished)

    def close(self) -> None:
        self._connection.close()


def _config(conversation: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": conversation}}
