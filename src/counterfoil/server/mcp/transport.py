"""One MCP request and its reply.

Each gets a server of its own, made for its caller. So there is no session that another caller could take up, or
that a restart could lose, and any process can answer.
"""

from importlib.metadata import version

from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from counterfoil.core import limits
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.mcp.tools import Tools
from counterfoil.server.service import Service

_VERSION = version("counterfoil")


class Exchange(Response):
    def __init__(self, service: Service, caller: Caller, asked: bytes) -> None:
        super().__init__()
        self._tools, self._asked = Tools(service, caller), asked

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._asked}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        server = Server(
            "counterfoil",
            version=_VERSION,
            on_list_tools=self._tools.listed,
            on_call_tool=self._tools.called,
            get_tool_input_schema=lambda _: None,  # Or each call would list the tools, and so call every factory.
        )
        manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=limits.BODY_BYTES
        )
        async with manager.run():
            await manager.handle_request(scope, receive_again, send)
