"""A stand-in for OpenAI and Anthropic: real HTTP on loopback, scripted replies, and a log of requests."""

import itertools
import json
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from counterfoil.testing.replies import APIS, Json, Reply

Scripted = Reply | str | Callable[[Json], Reply | str]


class Provider:
    """A mock model API that gives its replies in order and then repeats the last.

    Each is text, a `Reply`, or a function of the request.
    """

    def __init__(self, *replies: Scripted) -> None:
        self._lock, self._ids = threading.Lock(), itertools.count(1)
        self.script(*replies)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self) -> dict[str, str]:
        """Variables that lead the OpenAI and Anthropic clients here, with a key that is worth nothing."""
        addresses = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{self.url}/v1")
        addresses |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), self.url)
        return {**addresses, "OPENAI_API_KEY": "test", "ANTHROPIC_API_KEY": "test"}

    def script(self, *replies: Scripted) -> None:
        """Start again with these replies, and with `requests` empty."""
        with self._lock:
            self._replies, self.requests = replies or ("Done",), list[Json]()

    def _take(self, request: Json) -> tuple[int, Reply]:
        with self._lock:
            scripted = self._replies[min(len(self.requests), len(self._replies) - 1)]
            self.requests.append(request)
            number = next(self._ids)
        reply = scripted(request) if callable(scripted) else scripted
        return number, Reply(reply) if isinstance(reply, str) else reply


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, provider: Provider, *given: Any) -> None:
        self._provider = provider
        super().__init__(*given)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (api := APIS.get(self.path.partition("?")[0])) is None:
            return self._fail(404, f"There is no {self.path} here.")
        number, reply = self._provider._take(request)
        if unanswered := _unanswered(request):
            return self._fail(400, f"These tool calls have no result: {sorted(unanswered)}")
        if reply.status != 200:
            return self._fail(reply.status, reply.text or "Scripted failure")
        whole, stream = api
        body = whole(number, request, reply)
        if request.get("stream"):
            return self._send(200, "text/event-stream", stream(body))
        return self._send(200, "application/json", [json.dumps(body)])

    def _fail(self, status: int, message: str) -> None:
        self._send(status, "application/json", [json.dumps({"type": "error", "error": {"message": message}})])

    def _send(self, status: int, kind: str, texts: Iterable[str]) -> None:
        pieces = [text.encode() for text in texts]
        with suppress(ConnectionError):  # The test may have killed the client.
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(sum(map(len, pieces))))
            self.end_headers()
            self.wfile.writelines(pieces)

    def log_message(self, *_: Any) -> None:
        pass


def _unanswered(request: Json) -> set[str]:
    """Return the ids of the tool calls that have no result. Both providers refuse a conversation with any."""
    messages = request.get("messages") or [it for it in request.get("input", ()) if isinstance(it, dict)]
    blocks = [block for it in messages if isinstance(it.get("content"), list) for block in it["content"]]
    asked = {call["id"] for it in messages for call in it.get("tool_calls") or ()}
    asked |= {it["call_id"] for it in messages if it.get("type") == "function_call"}
    asked |= {block["id"] for block in blocks if block.get("type") == "tool_use"}
    answered = {it.get("call_id") for it in messages if it.get("type") == "function_call_output"}
    return asked - answered - {it.get("tool_call_id") for it in messages} - {it.get("tool_use_id") for it in blocks}
