"""The part of the agent that every runtime shares: `create_agent`, with a model that says what was recorded."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import before_model
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from conformance.airline import tools
from conformance.airline.client import Airline
from conformance.airline.kills import Cue
from conformance.airline.recordings import Call, Conversation, Message, Write
from counterfoil.testing import ScriptedModel

_ROLES = {"human": "user", "ai": "assistant"}


class Replay:
    """It keeps no place of its own. What comes next depends only on the messages that the runtime has kept."""

    def __init__(self, conversations: list[Conversation], airline: Airline, reach: Callable[[Cue], None]) -> None:
        self._recorded = {conversation.name: conversation.messages for conversation in conversations}
        self.airline, self.reach = airline, reach

    def agent(self, writing_tools: Sequence[Any], middleware: Sequence[Any] = (), checkpointer: Any = None) -> Any:
        # A recording ends on the customer's goodbye or on a tool result, where an agent would speak again.
        @before_model(can_jump_to=["end"])
        def hang_up(state: AgentState[Any], _: Any) -> dict[str, Any] | None:
            conversation, position = _place(state["messages"])
            return {"jump_to": "end"} if position >= len(self._recorded[conversation]) else None

        return create_agent(
            ScriptedModel(script=self._speak),
            [*tools.reading(self._read), *writing_tools],
            middleware=[hang_up, *middleware],
            checkpointer=checkpointer,
        )

    def send(self, runtime: ToolRuntime, tool: str, arguments: dict[str, Any], key: str) -> str:
        place = _place(runtime.state["messages"])
        self.reach(Cue("write", *place))
        return self.airline.write(Write(*place, tool, arguments), key)

    def before_approving(self, messages: Sequence[BaseMessage]) -> None:
        self.reach(Cue("approval", *_place(messages)))

    def _speak(self, messages: list[BaseMessage]) -> AIMessage:
        conversation, position = _place(messages)
        self.reach(Cue("step", conversation, position))
        said = self._recorded[conversation][position]
        return AIMessage(said.text, tool_calls=[{"id": c.id, "name": c.tool, "args": c.arguments} for c in said.calls])

    def _read(self, runtime: ToolRuntime) -> str:
        conversation, position = _place(runtime.state["messages"])
        return self._recorded[conversation][position].text


def _place(messages: Sequence[BaseMessage]) -> tuple[str, int]:
    return str(messages[0].id), len(messages)


def transcript(messages: Sequence[BaseMessage]) -> tuple[Message, ...]:
    """A thread's messages in the form of a recording."""
    return tuple(map(_as_recorded, messages))


def _as_recorded(message: BaseMessage) -> Message:
    role, text = _ROLES.get(message.type, message.type), str(message.text)
    if isinstance(message, ToolMessage):
        return Message(role, text, answers=message.tool_call_id, is_error=message.status == "error")
    calls = message.tool_calls if isinstance(message, AIMessage) else []
    return Message(role, text, tuple(Call(str(call["id"]), call["name"], call["args"]) for call in calls))
