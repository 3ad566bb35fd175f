"""A scripted reply, in the words of OpenAI's two APIs and of Anthropic's, whole or as a stream.

A stream cuts text and arguments into small pieces, so that a client has to put them together.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_PIECE = 7


@dataclass(frozen=True)
class Reply:
    """One answer, which is put into the words of whichever API asks."""

    text: str = ""
    calls: Sequence[tuple[str, Any]] = ()
    """Pairs of a tool's name and its arguments. Arguments that are text are sent as they are."""
    data: Any = None
    """Structured output: a call of the last tool offered, or JSON text if the request has a format or no tools."""
    ending: str = "stop"
    """Or "length", "refusal" or "content_filter"."""
    input_tokens: int = 10
    output_tokens: int = 5
    cached_tokens: int = 0
    """How many of `input_tokens` were read from the provider's cache."""
    model: str | None = None
    """By default, the one that was asked for."""
    status: int = 200


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _pieces(text: str) -> list[str]:
    return [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]


def _event(kind: str, /, **data: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n"


def _content(request: Json, reply: Reply) -> tuple[str, Sequence[tuple[str, Any]]]:
    if reply.data is None:
        return reply.text, reply.calls
    formats = (request.get(name, {}).get("format") for name in ("output_config", "text"))
    if request.get("response_format") or any(formats) or not request.get("tools"):
        return _as_text(reply.data), reply.calls
    tool = request["tools"][-1]
    return reply.text, (*reply.calls, (tool.get("function", tool)["name"], reply.data))


def _chat(number: int, request: Json, reply: Reply) -> Json:
    text, calls = _content(request, reply)
    message: Json = {"role": "assistant", "content": text or None}
    if reply.ending == "refusal":
        message.update(content=None, refusal=text or "I cannot help with that.")
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{number}_{i}", "type": "function", "function": {"name": name, "arguments": _as_text(args)}}
            for i, (name, args) in enumerate(calls)
        ]
    finish = reply.ending if reply.ending in ("length", "content_filter") else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1_700_000_000,
        "provider": "mock",  # OpenRouter adds this, and Pydantic AI's client for it requires it.
        "model": reply.model or request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
    }


def _chat_stream(body: Json) -> Iterator[str]:
    def chunk(choices: list[Json], usage: Json | None = None) -> str:
        return (
            f"data: {json.dumps({**body, 'object': 'chat.completion.chunk', 'choices': choices, 'usage': usage})}\n\n"
        )

    [choice] = body["choices"]
    message = choice["message"]
    deltas: list[Json] = [{"role": "assistant", **({"refusal": message["refusal"]} if "refusal" in message else {})}]
    deltas += ({"content": piece} for piece in _pieces(message["content"] or ""))
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        pieces = _pieces(call["function"]["arguments"])
        deltas += ({"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces)
    yield from (chunk([{"index": 0, "delta": delta, "finish_reason": None}]) for delta in deltas)
    yield chunk([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])
    yield chunk([], body["usage"])
    yield "data: [DONE]\n\n"


def _response(number: int, request: Json, reply: Reply) -> Json:
    text, calls = _content(request, reply)
    part: Json = {"type": "output_text", "text": text, "annotations": []}
    if reply.ending == "refusal":
        part = {"type": "refusal", "refusal": text or "I cannot help with that."}
    message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed", "content": [part]}
    output: list[Json] = [message] if text or reply.ending == "refusal" else []
    for at, (name, args) in enumerate(calls):
        ids = {"id": f"fc_{number}_{at}", "call_id": f"call_{number}_{at}"}
        output.append(
            {"type": "function_call", **ids, "name": name, "arguments": _as_text(args), "status": "completed"}
        )
    cut = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(reply.ending)
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1_700_000_000,
        "model": reply.model or request["model"],
        "status": "incomplete" if cut else "completed",
        "incomplete_details": cut and {"reason": cut},
        "output": output,
        "text": request.get("text"),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.input_tokens,
            "output_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _response_stream(body: Json) -> Iterator[str]:
    events: list[tuple[str, Json]] = [
        ("created", {"response": {**body, "status": "in_progress", "output": [], "usage": None}})
    ]
    for index, item in enumerate(body["output"]):
        where = {"output_index": index, "item_id": item["id"]}
        empty: Json = {"arguments": ""} if "arguments" in item else {"content": []}
        events.append(("output_item.added", {"output_index": index, "item": {**item, **empty}}))
        events += (
            ("function_call_arguments.delta", {**where, "delta": it}) for it in _pieces(item.get("arguments", ""))
        )
        for part in item.get("content", ()):
            field, at = "text" if "text" in part else "refusal", {**where, "content_index": 0}
            events.append(("content_part.added", {**at, "part": {**part, field: ""}}))
            events += ((f"{part['type']}.delta", {**at, "delta": it, "logprobs": []}) for it in _pieces(part[field]))
            events.append((f"{part['type']}.done", {**at, field: part[field], "logprobs": []}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    for number, (kind, data) in enumerate([*events, (body["status"], {"response": body})]):
        yield _event(f"response.{kind}", sequence_number=number, **data)


def _message(number: int, request: Json, reply: Reply) -> Json:
    text, calls = _content(request, reply)
    content: list[Json] = [{"type": "text", "text": text}] if text else []
    for i, (name, args) in enumerate(calls):  # This API cannot send arguments that are not an object.
        given = args if isinstance(args, dict) else {}
        content.append({"type": "tool_use", "id": f"toolu_{number}_{i}", "name": name, "input": given})
    endings = {"length": "max_tokens", "refusal": "refusal", "content_filter": "refusal"}
    return {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": reply.model or request["model"],
        "content": content,
        "stop_reason": endings.get(reply.ending, "tool_use" if calls else "end_turn"),
        "stop_sequence": None,
        "usage": {
            "input_tokens": reply.input_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": reply.output_tokens,
        },
    }


def _message_stream(body: Json) -> Iterator[str]:
    usage = body["usage"]
    opening: Json = {**body, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 0}}
    yield _event("message_start", message=opening)
    for index, block in enumerate(body["content"]):
        is_text = block["type"] == "text"
        yield _event(
            "content_block_start", index=index, content_block={**block, **({"text": ""} if is_text else {"input": {}})}
        )
        for piece in _pieces(block["text"] if is_text else json.dumps(block["input"])):
            delta = (
                {"type": "text_delta", "text": piece}
                if is_text
                else {"type": "input_json_delta", "partial_json": piece}
            )
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta={"stop_reason": body["stop_reason"], "stop_sequence": None}, usage=usage)
    yield _event("message_stop")


APIS: dict[str, tuple[Callable[[int, Json, Reply], Json], Callable[[Json], Iterator[str]]]] = {
    "/v1/chat/completions": (_chat, _chat_stream),
    "/v1/responses": (_response, _response_stream),
    "/v1/messages": (_message, _message_stream),
}
