"""A stand-in for the OpenAI and Anthropic chat APIs: real HTTP on loopback, scripted replies, and a log of requests."""

import itertools
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass(frozen=True)
class Reply:
    """One answer, which is put into the words of whichever API asks."""

    text: str = ""
    calls: tuple = ()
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


class Provider:
    """Gives its replies in order, and then repeats the last. Each is a `Reply`, or a function from request to one."""

    def __init__(self, *replies):
        self._lock, self._ids = threading.Lock(), itertools.count(1)
        self.script(*replies)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def script(self, *replies):
        """Start again with these replies and an empty log."""
        with self._lock:
            self._replies, self.requests = replies or (Reply("Done"),), []

    def _take(self, request):
        with self._lock:
            reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
            self.requests.append(request)
            number = next(self._ids)
        return number, reply(request) if callable(reply) else reply


# These take the address, not the provider, so that another process can call them.


def openai_options(url):
    """For `openai.OpenAI`, `openai.AsyncOpenAI` and `ChatOpenAI`."""
    return {"base_url": f"{url}/v1", "api_key": "test", "max_retries": 0}


def anthropic_options(url):
    """For `anthropic.Anthropic`, `anthropic.AsyncAnthropic` and `ChatAnthropic`."""
    return {"base_url": url, "api_key": "test", "max_retries": 0}


def chat_openai(url, model="gpt-4o-mini", **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=model, **openai_options(url), **options)


def chat_anthropic(url, model="claude-sonnet-4-5", **options):
    from langchain_anthropic import ChatAnthropic

    return ChatAnthropic(model=model, **anthropic_options(url), **{"max_tokens": 1024, **options})


def pydantic_ai_model(url, model="gpt-4o-mini"):
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(model, provider=OpenAIProvider(openai_client=AsyncOpenAI(**openai_options(url))))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = _APIS.get(self.path.partition("?")[0])
        if api is None:
            return self._fail(404, f"There is no {self.path} here.")
        number, reply = self.server.provider._take(request)
        if unanswered := _unanswered(request["messages"]):
            return self._fail(400, f"These tool calls have no result: {sorted(unanswered)}")
        if reply.status != 200:
            return self._fail(reply.status, reply.text or "Scripted failure")
        whole, stream = api
        body = whole(number, request, reply)
        if request.get("stream"):
            return self._send(200, "text/event-stream", "".join(stream(body)))
        return self._send(200, "application/json", json.dumps(body))

    def _fail(self, status, message):
        self._send(status, "application/json", json.dumps({"type": "error", "error": {"message": message}}))

    def _send(self, status, kind, text):
        try:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())
        except ConnectionError:  # The test killed the client.
            pass

    def log_message(self, *_):
        pass


def _unanswered(messages):
    """Both providers refuse a conversation in which a tool call has no result."""
    blocks = [block for m in messages if isinstance(m.get("content"), list) for block in m["content"]]
    asked = {call["id"] for m in messages for call in m.get("tool_calls") or ()}
    asked |= {block["id"] for block in blocks if block.get("type") == "tool_use"}
    return asked - {m.get("tool_call_id") for m in messages} - {block.get("tool_use_id") for block in blocks}


def _as_text(value):
    return value if isinstance(value, str) else json.dumps(value)


def _content(request, reply):
    if reply.data is None:
        return reply.text, reply.calls
    has_format = request.get("response_format") or request.get("output_config", {}).get("format")
    if has_format or not request.get("tools"):
        return _as_text(reply.data), reply.calls
    tool = request["tools"][-1]
    return reply.text, (*reply.calls, (tool.get("function", tool)["name"], reply.data))


def _openai(number, request, reply):
    text, calls = _content(request, reply)
    message = {"role": "assistant", "content": text or None}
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
        "model": reply.model or request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.input_tokens,
            "completion_tokens": reply.output_tokens,
            "total_tokens": reply.input_tokens + reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        },
    }


def _openai_stream(body):
    [choice] = body["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{**call, "index": i} for i, call in enumerate(delta["tool_calls"])]
    for choices, usage in (
        ([{"index": 0, "delta": delta, "finish_reason": None}], None),
        ([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}], None),
        ([], body["usage"]),
    ):
        yield f"data: {json.dumps({**body, 'object': 'chat.completion.chunk', 'choices': choices, 'usage': usage})}\n\n"
    yield "data: [DONE]\n\n"


def _anthropic(number, request, reply):
    text, calls = _content(request, reply)
    content = [{"type": "text", "text": text}] if text else []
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


def _anthropic_stream(body):
    def event(kind, **data):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **data})}\n\n"

    usage = body["usage"]
    opening = {**body, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 0}}
    yield event("message_start", message=opening)
    for index, block in enumerate(body["content"]):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield event("content_block_start", index=index, content_block={**block, **empty})
        yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": body["stop_reason"], "stop_sequence": None}, usage=usage)
    yield event("message_stop")


_APIS = {"/v1/chat/completions": (_openai, _openai_stream), "/v1/messages": (_anthropic, _anthropic_stream)}
