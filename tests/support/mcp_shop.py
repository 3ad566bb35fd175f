"""An MCP server on the official SDK, which knows nothing of Counterfoil and misbehaves as an order's name says.

Each caller names a folder, in $SHOP or the header X-Shop. Its shop.json has the stand-in service's account, and may
have a price, changes to the tools, and an HTTP status for a method.
Run it with a port, or with nothing for stdio.
"""

import json
import os
import socket
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from service import Service
from starlette.requests import Request
from starlette.responses import Response

ORDER = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
MONEY = {"cents": {"type": "integer"}, "currency": {"type": "string", "default": "EUR"}}
RECEIPT = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOLS = {
    "refund": {"inputSchema": {**ORDER, "properties": {**ORDER["properties"], **MONEY}}, "outputSchema": RECEIPT},
    "look": {"inputSchema": ORDER, "outputSchema": RECEIPT, "annotations": {"readOnlyHint": True}},
    "tag": {"inputSchema": ORDER, "annotations": {"idempotentHint": True}},
    "quote": {"inputSchema": ORDER},
    "whoami": {"inputSchema": {"type": "object"}},
}
GIVEN = [it.partition("=")[0] for it in Path("/proc/self/environ").read_text().split("\0") if it]
SURE = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


def _shop(ctx):
    folder = ctx.request.headers["x-shop"] if ctx.request else os.environ["SHOP"]
    return json.loads(Path(folder, "shop.json").read_text())


def _result(text, **fields):
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], **fields)


async def list_tools(ctx, params):
    changes = _shop(ctx).get("tools", {})
    names = [name for name in {**TOOLS, **changes} if changes.get(name, {}) is not None]
    described = ({"name": it, "description": f"{it}.", **TOOLS.get(it, {}), **changes.get(it, {})} for it in names)
    return types.ListToolsResult(tools=[types.Tool.model_validate(tool) for tool in described])


async def call_tool(ctx, params):
    shop, arguments = _shop(ctx), params.arguments or {}
    service, order = Service(shop["port"]), arguments.get("order")
    service.account = shop["account"]
    token = ctx.request.headers.get("authorization") if ctx.request else os.environ.get("SHOP_TOKEN")
    if params.name == "whoami":
        return _result(json.dumps({"pid": os.getpid(), "env": GIVEN, "token": token and token[::-1], **arguments}))
    if params.name == "quote":
        schema = {"type": "object", "properties": {}} if order == "plain" else SURE
        form = {"message": f"Refund {shop.get('price', 100)} on {order}?", "requested_schema": schema}
        if ctx.protocol_version < "2026":
            if order == "twice":
                async with anyio.create_task_group() as group:
                    await anyio.to_thread.run_sync(service.wait, "ask")
                    for _ in range(2):
                        group.start_soon(partial(ctx.session.elicit_form, **form, related_request_id=ctx.request_id))
                service.signal("slow")
                return _result("Not refunded.")
            answer = await ctx.session.elicit_form(**form, related_request_id=ctx.request_id)
        elif not (answer := next(iter((params.input_responses or {}).values()), None)):
            request = types.ElicitRequest(params=types.ElicitRequestFormParams(**form))
            return types.InputRequiredResult(input_requests={os.urandom(4).hex(): request})
        if answer.action != "accept" or not (order == "plain" or answer.content["sure"]):
            return _result("Not refunded.")
        arguments = {**arguments, "cents": shop.get("price", 100)}
    if params.request_state:
        raise MCPError(types.INVALID_PARAMS, "That state has expired.")
    receipt = service.send(params.name, (params.meta or {}).get("counterfoil/idempotency-key"), **arguments)
    if order == "die" and service.first_time("die"):
        os._exit(1)
    if order == "hang" and service.first_time("hang"):
        await anyio.sleep_forever()
    if order == "working":
        return types.InputRequiredResult(request_state="begun")
    if order == "slow":
        service.signal("ask")
        await anyio.to_thread.run_sync(service.wait, "slow")
    if order in ("crash", "invalid"):
        print(f"Failed with {token}", file=sys.stderr, flush=True)
        raise MCPError(types.INTERNAL_ERROR if order == "crash" else types.INVALID_PARAMS, f"Failed with {token}")
    if order == "error":
        return _result(f"No such order. You sent {token}", is_error=True)
    text = "x" * 1_200_000 if order == "large" else f"Done with {token}" if order == "echo" else "Done."
    return _result(text, structured_content={"number": "one"} if order == "misfit" else receipt)


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


def _refusal(request):
    statuses = _shop(SimpleNamespace(request=request)).get("statuses", {}) if "x-shop" in request.headers else {}
    if request.headers.get("authorization") != "Bearer renewed":
        return statuses.get(request.headers.get("mcp-method"), statuses.get("*"))
    return None


def over_http():
    streamable, sse = server.streamable_http_app(), SseServerTransport("/messages")

    async def app(scope, receive, send):
        if scope["type"] == "http" and (status := _refusal(Request(scope))):
            await Response(status_code=status)(scope, receive, send)
        elif scope.get("path") == "/sse":
            async with sse.connect_sse(scope, receive, send) as streams:
                await server.run(*streams, server.create_initialization_options())
        else:
            await (sse.handle_post_message if scope.get("path") == "/messages" else streamable)(scope, receive, send)

    return app


if __name__ == "__main__" and len(sys.argv) == 1:
    anyio.run(over_stdio)
elif __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(over_http(), log_level="critical")).run([listener])
