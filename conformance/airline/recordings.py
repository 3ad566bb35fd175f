"""The recorded conversations.

A call is known by its conversation and position. Its tool-call id will not do, since the recordings reuse
ids, and nor will its arguments, since some repeat a write that was declined.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WRITING_TOOLS = (
    "book_reservation",
    "cancel_reservation",
    "send_certificate",
    "update_reservation_baggages",
    "update_reservation_flights",
    "update_reservation_passengers",
)


@dataclass(frozen=True)
class Call:
    id: str
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    calls: tuple[Call, ...] = ()
    answers: str | None = None
    """The id of the call whose result this is."""
    is_error: bool = False


@dataclass(frozen=True)
class Write:
    conversation: str
    position: int
    """Of its result among the conversation's messages."""
    tool: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.tool} at message {self.position} of {self.conversation}"


@dataclass(frozen=True)
class Turn:
    """What the customer says, and so one run. A conversation's first also brings the system message."""

    conversation: str
    position: int
    input: dict[str, Any]

    @property
    def id(self) -> str:
        return f"{self.conversation}/{self.position}"


@dataclass(frozen=True)
class Conversation:
    name: str
    messages: tuple[Message, ...]

    @property
    def writes(self) -> list[Write]:
        return [
            Write(self.name, position + 1, call.tool, call.arguments)
            for position, message in enumerate(self.messages)
            for call in message.calls
            if call.tool in WRITING_TOOLS
        ]

    @property
    def turns(self) -> list[Turn]:
        # The first message's id is how the scripted model tells which conversation it is in.
        opening = [{"role": "system", "content": self.messages[0].text, "id": self.name}]
        turns: list[Turn] = []
        for position, message in enumerate(self.messages):
            if message.role == "user":
                said = {"role": "user", "content": message.text, "id": f"{self.name}/{position}"}
                turns.append(Turn(self.name, position, {"messages": [said] if turns else [*opening, said]}))
        return turns


def is_decline(result: str) -> bool:
    return result.startswith("Error")


def load(path: Path) -> list[Conversation]:
    """From `conversations.jsonl`, or the folder that holds it."""
    file = path / "conversations.jsonl" if path.is_dir() else path
    with file.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [
        Conversation(f"task-{row['task_id']}-trial-{row['trial']}", tuple(map(_message, row["messages"])))
        for row in rows
    ]


def _message(raw: dict[str, Any]) -> Message:
    calls = tuple(
        Call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in raw.get("tool_calls") or ()
    )
    text = raw["content"] or ""
    return Message(raw["role"], text, calls, raw.get("tool_call_id"), raw["role"] == "tool" and is_decline(text))


def sample(conversations: list[Conversation], count: int, seed: int) -> list[Conversation]:
    """Some of those that write, with one of each awkward kind among them."""
    pool = [conversation for conversation in conversations if conversation.writes]
    random.Random(seed).shuffle(pool)
    quirks: list[Callable[[Conversation], bool]] = [_reuses_an_id, _repeats_a_write, _ends_on_a_write]
    awkward = [next(filter(quirk, pool)) for quirk in quirks]
    return list({conversation.name: conversation for conversation in [*awkward, *pool]}.values())[:count]


def _reuses_an_id(conversation: Conversation) -> bool:
    ids = [message.answers for message in conversation.messages]
    return any(ids.count(ids[write.position]) > 1 for write in conversation.writes)


def _repeats_a_write(conversation: Conversation) -> bool:
    actions = [(write.tool, write.arguments) for write in conversation.writes]
    return any(actions.count(action) > 1 for action in actions)


def _ends_on_a_write(conversation: Conversation) -> bool:
    return conversation.writes[-1].position == len(conversation.messages) - 1
