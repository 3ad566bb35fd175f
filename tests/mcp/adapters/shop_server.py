"""A shop on version 1 of the MCP SDK. It appends each refund to the file that its first argument names.

With `http` as the second, it prints its port. The header `x-fault` then says how a gateway in front of it misbehaves.
"""

import os
import socket
import sys

import uvicorn
from mcp.server.fastmcp import FastMCP, Image
from mcp.types import CallToolResult
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

shop = FastMCP("shop", log_level="CRITICAL", stateless_http=True)


class Receipt(BaseModel):
    order: str
    cents: int


def pay(order):
    with open(sys.argv[1], "a") as file:
        print(order, file=file)


def has_paid():
    return os.path.getsize(sys.argv[1]) > 0


@shop.tool()
def refund(order: str, cents: int = 100) -> Receipt:
    """Refund an order."""
    if order == "closed":
        raise ValueError("That order is closed.")
    pay(order)
    if order == "slow-bank":
        raise ValueError("The bank timed out.")
    if order == "silent":
        raise TimeoutError
    if order == "crash":
        os._exit(1)
    return Receipt(order=order, cents=cents)


@shop.tool()
def voucher(order: str):
    """Issue a voucher."""
    pay(order)
    return (
        CallToolResult(content=[], isError=True) if order == "mute" else ["Issued.", Image(data=b"PNG", format="png")]
    )


def gateway(app):
    async def serve(scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        message, pending = await request.json(), [{"type": "http.request", "body": await request.body()}]
        method, _, fault = request.headers.get("x-fault", "").partition(" ")
        if method == "tools/list" and not has_paid():  # Only the listing that follows a call.
            method = None

        async def again():
            return pending.pop() if pending else await receive()

        async def headers_only(part):
            if part["type"] == "http.response.start" and fault == "cut":
                await send(part)

        if message.get("method") != method:
            return await app(scope, again, send)
        if fault in ("cut", "502"):  # The shop gets the request, and its reply is lost.
            await app(scope, again, headers_only)
        if fault.startswith("-"):
            error = {"code": int(fault), "message": "Not so."}
            return await JSONResponse({"jsonrpc": "2.0", "id": message["id"], "error": error})(scope, again, send)
        return None if fault == "cut" else await Response(status_code=int(fault))(scope, again, send)

    return serve


if sys.argv[2:] == ["http"]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(gateway(shop.streamable_http_app()), log_level="critical")).run([listener])
else:
    shop.run()
