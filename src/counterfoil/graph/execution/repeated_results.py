"""Fits an effect's stored result to the call that repeats it, and tells the model that it is a repeat.

A result can hold parts of the run that first asked: a `Command` with its state and its next node, a `Send`, the
conversation, a `ToolMessage` addressed to its call. `call_id` is the id of the repeating tool call, or None in a node.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel

# For a tool whose `Command` answered its call with no message.
_DONE = "Done."
# A `Command` comes back as a dict from inside a Pydantic model, and where the effect's declared type is not at hand.
_NO_COMMAND = asdict(Command())


def for_another_thread(result: Any, call_id: str | None) -> Any:
    """Return the result without its first thread: of a `Command`, only the tool's own message is left."""
    is_answered = call_id is None or bool(_answers_in(result))

    def cut(command: Command[Any]) -> Command[Any]:
        nonlocal is_answered
        for key, messages in _message_lists(command) if call_id is not None else ():
            if (at := _answer_at(messages)) is not None:
                own: Any = messages[at]
                answer = [ToolMessage(own.content, tool_call_id=call_id, name=own.name, status=own.status)]
                return Command(update=answer if key is None else {key: answer})
        if is_answered:
            return Command()
        is_answered = True
        return Command(update={"messages": [ToolMessage(_DONE, tool_call_id=call_id)]})

    def fitted(value: Any) -> Any:
        if isinstance(value, Command):
            return cut(value)
        if isinstance(value, ToolMessage):
            return value.model_copy(update={**_address(call_id), "artifact": fitted(value.artifact)})
        if isinstance(value, dict) and value.keys() == _NO_COMMAND.keys():
            return dict(_NO_COMMAND)
        if isinstance(value, list) and any(map(_is_of_a_thread, value)):  # Jumps, or a conversation.
            return []
        return None if _is_of_a_thread(value) else _with_parts(value, fitted)

    return fitted(result)


def for_an_approver(stored: Any) -> Any:
    """Return a result's JSON without its thread. Of a `Command`, nothing is left."""
    result = for_another_thread(stored, None)
    return None if result == _NO_COMMAND else result


def for_its_own_thread(result: Any, call_id: str | None) -> Any:
    """Return the result as the answer to a later call. A `Command` still updates and jumps."""
    if call_id is None:
        return result
    if isinstance(result, list):
        return [
            for_its_own_thread(item, call_id) if isinstance(item, Command | ToolMessage) else item for item in result
        ]
    if isinstance(result, ToolMessage):
        return result.model_copy(update=_address(call_id))
    for key, messages in _message_lists(result) if isinstance(result, Command) else ():
        if (at := _answer_at(messages)) is not None:
            answered = _answered_again(messages, at, call_id, is_for_parent=result.graph is not None)
            return replace(result, update=answered if key is None else {**_parts_of(result.update), key: answered})
    return result


def tell_of_repeat(output: Any, tool_call_id: str, names: list[str], reworded: list[tuple[str, Any]]) -> None:
    """Add a note to a tool's answer that these effects had been sent before, the reworded ones with other arguments."""
    done = ", ".join(sorted({*names, *(name for name, _ in reworded)}))
    sent = "".join(
        f" What was sent: {name} with {json.dumps(arguments, ensure_ascii=False) if arguments else 'other arguments'}."
        for name, arguments in reworded
    )
    tell(output, tool_call_id, f"{done} had already been done. This is its earlier result; it was not repeated.{sent}")


def tell(output: Any, tool_call_id: str, text: str) -> None:
    """Add a note for the model to a tool's answer."""
    note = f"({text})"
    for message in _answers_in(output):
        if message.tool_call_id == tool_call_id:
            content = message.content
            message.content = (
                f"{content}\n{note}" if isinstance(content, str) else [*content, {"type": "text", "text": note}]
            )


def _answers_in(output: Any) -> list[ToolMessage]:
    """Return the messages with which a tool's output answers its own call, and none that it only passes on."""
    answers: list[Any] = []
    for item in output if isinstance(output, list) else [output]:
        if isinstance(item, ToolMessage):
            answers.append(item)
        for _, messages in _message_lists(item) if isinstance(item, Command) else ():
            answers += [] if (at := _answer_at(messages)) is None else [messages[at]]
    return answers


def _is_of_a_thread(value: Any) -> bool:
    """Return whether it is a `Send` or something that a user said, which inside another message is stored as a dict."""
    is_said = isinstance(value, dict) and value.get("type") == "human" and "additional_kwargs" in value
    return is_said or isinstance(value, Send | HumanMessage)


def _address(call_id: str | None) -> dict[str, Any]:
    return {"tool_call_id": call_id or "", "id": None}


def _answered_again(messages: list[BaseMessage], at: int, call_id: str, *, is_for_parent: bool) -> list[BaseMessage]:
    """Drop the history that an update carries, since it would overwrite what the thread has become.

    A parent graph has not seen the repeating call, and a provider refuses an answer that has none. So it gets both.
    """
    own: Any = messages[at]
    rest = [own.model_copy(update=_address(call_id)), *messages[at + 1 :]]
    if (asked_at := _last_request_at(messages)) is None:
        return [*messages[:at], *rest]
    request: Any = messages[asked_at]
    calls = [{**call, "id": call_id} for call in request.tool_calls if call["id"] == own.tool_call_id]
    return [AIMessage("", tool_calls=calls[:1], name=request.name), *rest] if is_for_parent and calls else rest


def _last_request_at(messages: Sequence[BaseMessage]) -> int | None:
    return max((at for at, it in enumerate(messages) if isinstance(it, AIMessage) and it.tool_calls), default=None)


def _answer_at(messages: Sequence[BaseMessage]) -> int | None:
    """Find the tool's own message: the last that follows the model's last request.

    Beside other calls it must also be new, which shows in its having no id. The state may hold a sibling's answer.
    """
    asked_at = _last_request_at(messages)
    has_siblings = asked_at is not None and len(getattr(messages[asked_at], "tool_calls", ())) > 1
    later = range(0 if asked_at is None else asked_at + 1, len(messages))
    answers = (at for at in later if isinstance(messages[at], ToolMessage) and not (has_siblings and messages[at].id))
    return max(answers, default=None)


def _message_lists(command: Command[Any]) -> Iterator[tuple[str | None, list[BaseMessage]]]:
    """Yield the messages under each key of an update, or under None where the update is itself a list of them."""
    parts: Mapping[Any, Any] = _parts_of(command.update) or {None: command.update}
    for key in sorted(parts, key=lambda key: key != "messages"):
        value = parts[key].value if isinstance(parts[key], Overwrite) else parts[key]
        try:
            yield key, convert_to_messages(value if isinstance(value, list | tuple) else [value])
        except (ValueError, TypeError, KeyError, NotImplementedError):  # It is some other part of the state.
            continue


def _parts_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict | BaseModel):
        return dict(value)
    is_record = is_dataclass(value) and not isinstance(value, type)
    return {field.name: getattr(value, field.name) for field in fields(value)} if is_record else {}


def _with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a container with `change` applied to each part, or the same object if that changes none."""
    parts: dict[Any, Any] = dict(enumerate(value)) if isinstance(value, list | tuple) else _parts_of(value)
    changed = {key: new for key, part in parts.items() if (new := change(part)) is not part}
    if not changed:
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))((parts | changed).values())
    if isinstance(value, dict):
        return value | changed
    if isinstance(value, BaseModel):
        return value.model_copy(update=changed)
    twin = copy(value)
    for name, part in changed.items():
        object.__setattr__(twin, name, part)
    return twin
