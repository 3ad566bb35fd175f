"""Building the HTTP request that a WebSocket message stands for.

A project's `authenticate` may go by the method or the path, as it does to make a token read-only. If it were shown
the handshake for every message, an approval would pass for a GET.
"""

import re
from typing import Any
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.types import Message, Scope

from counterfoil.graph.streaming import plain_json
from counterfoil.server.websocket import messages
from counterfoil.server.websocket.chanx_imports import BaseMessage

_ROUTES = {
    "subscribe": ("GET", "/v1/events/stream"),
    "watch_inbox": ("GET", "/v1/approvals"),
    "start": ("POST", "/v1/runs"),
    "approve": ("POST", "/v1/approvals/{id}/approve"),
    "reject": ("POST", "/v1/approvals/{id}/reject"),
    "same": ("POST", "/v1/approvals/{id}/same"),
    "answer": ("POST", "/v1/questions/{id}/answer"),
    "resolve": ("POST", "/v1/effects/{id}/resolve"),
    "cancel": ("POST", "/v1/runs/{id}/cancel"),
    "signal": ("POST", "/v1/threads/{thread}/signals/{name}"),
    "complete": ("POST", "/v1/completions"),
    "undo_run": ("POST", "/v1/runs/{id}/undo"),
    "undo_effect": ("POST", "/v1/effects/{id}/undo"),
    "dismiss": ("POST", "/v1/effects/{id}/dismiss"),
}


def request_for(message: BaseMessage, handshake: Scope, token: str | None, *, with_body: bool) -> Request:
    method, path, payload = "GET", handshake["path"], message.payload
    named = {}
    if message.action in _ROUTES:
        method, route = _ROUTES[message.action]
        named = {name: getattr(payload, name) for name in re.findall(r"{(\w+)}", route)}
        path = handshake.get("root_path", "") + route.format(**named)
    query = {"thread": payload.thread, "cursor": payload.cursor} if isinstance(payload, messages.Position) else {}
    body = payload.model_dump(exclude_unset=True, exclude=set(named)) if with_body and method == "POST" else None
    given = {b"x-api-key": token.encode(), b"authorization": f"Bearer {token}".encode()} if token else {}
    scope: dict[str, Any] = {
        **handshake,
        "type": "http",
        "scheme": "https" if handshake.get("scheme") == "wss" else "http",
        "method": method,
        "path": path,
        "raw_path": quote(path).encode(),
        "path_params": named,
        "query_string": urlencode(query).encode(),
        "headers": [*(header for header in handshake["headers"] if header[0] not in given), *given.items()],
        "counterfoil.body": body,
    }

    async def receive() -> Message:
        return {"type": "http.request", "body": b"" if body is None else plain_json.dumps(body)}

    return Request(scope, receive)
