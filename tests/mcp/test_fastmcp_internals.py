"""What Counterfoil relies on in FastMCP without its promising it."""

import inspect

from fastmcp import Client, Context, FastMCP

from counterfoil.mcp.fastmcp_internals import TOOL_CALLER, message_of


async def test_a_tool_can_find_its_request_and_its_caller():
    server, seen = FastMCP(), []

    @server.tool
    async def look(context: Context) -> None:
        seen.extend([message_of(context.request_context), inspect.currentframe().f_back.f_globals["__name__"]])

    async with Client(server) as client:
        await client.call_tool("look")

    assert seen == [("tools/call", "look"), TOOL_CALLER]
