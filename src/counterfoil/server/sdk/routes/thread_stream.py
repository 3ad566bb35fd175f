"""Refusing `threads.stream()`. Its clients drop the body of an HTTP error, so this uses the protocol's own errors."""

from typing import Any

from fastapi import Response, WebSocket

from counterfoil.graph.streaming import sdk_json
from counterfoil.server.http.routing import Json, router
from counterfoil.server.sdk import frames
from counterfoil.server.sdk.requests import Body

routes = router("threads", "/threads/{thread_id}")

# It has to fit the 123 bytes of a WebSocket's reason for closing.
_WHY = "`threads.stream()` is not supported. Use `runs.stream()` or `join_stream()`. @langchain/react needs 2.0."
_ERROR = {"type": "error", "id": None, "error": "not_supported", "message": _WHY}
_FOR_GOOD = 4422  # Clients read this as the status 422, and do not reconnect.


class Command(Body):
    id: Any = None


@routes.post("/commands", include_in_schema=False)
async def refuse_command(body: Command) -> Json:
    return Json({**_ERROR, "id": body.id})


@routes.post("/stream/events", include_in_schema=False)
async def refuse_events() -> Response:
    return Response(frames.event("error", sdk_json.dumps(_ERROR)), media_type="text/event-stream")


@routes.websocket("/stream/events")
async def refuse_socket(socket: WebSocket) -> None:
    await socket.accept()
    await socket.close(_FOR_GOOD, _WHY)
