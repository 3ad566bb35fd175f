"""The WebSocket's route, with its checks of the handshake, and the route of its AsyncAPI document."""

import asyncio
from contextlib import suppress
from importlib import import_module
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, WebSocket

from counterfoil.core.errors import InvalidInput
from counterfoil.server.auth.authentication import Admitter
from counterfoil.server.http import problems
from counterfoil.server.http.problems import Refused
from counterfoil.server.http.routing import Json
from counterfoil.server.sso.cookies import origin_of

PATH = "/v1/ws"

routes, documents = APIRouter(), APIRouter()


@routes.websocket(PATH)
async def connect(socket: WebSocket) -> None:
    admitter: Admitter = socket.app.state.admitter
    if socket.scope["query_string"]:
        refusal = InvalidInput("This address takes no query, which logs would keep. Send a key in `hello`.")
        await socket.send_denial_response(problems.response_to(refusal))
    elif not await _may_connect(admitter, socket):
        message = "A page of another origin cannot connect. Name it in langgraph.json, under http.cors.allow_origins."
        await socket.send_denial_response(problems.response_to(Refused(403, "foreign_origin", message)))
    else:
        await asyncio.to_thread(import_module, "counterfoil.server.websocket.consumer")  # No stream waits for it.
        from counterfoil.server.websocket.consumer import LiveConsumer

        await LiveConsumer(admitter)(socket.scope, socket.receive, socket.send)


async def _may_connect(admitter: Admitter, socket: WebSocket) -> bool:
    """Return whether the origin may connect. Any page's handshake has cookies, and no CORS, so `*` does not count."""
    if (origin := socket.headers.get("origin")) is None or await admitter.is_open():  # `OuterMiddleware` guards that.
        return True
    cors, is_own = admitter.service.server_manifest.http.cors, False
    with suppress(ValueError):
        is_own = urlsplit(origin).netloc == socket.headers.get("host")
    if public_url := admitter.service.options.public_url:  # A proxy may have rewritten `Host`.
        is_own |= origin == origin_of(public_url)
    return is_own or (cors is not None and cors.names(origin))


@documents.get("/asyncapi.json", include_in_schema=False)
def get_asyncapi(request: Request) -> Json:  # Not async, so that it loads and runs in a thread.
    from counterfoil.server.websocket.asyncapi import asyncapi

    path = request.scope.get("root_path", "") + PATH
    return Json(asyncapi(path, request.url.netloc, is_secure=request.url.scheme == "https"))
