"""FastMCP's private names. `tests/mcp/test_fastmcp_internals.py` pins each one."""

from typing import Any

TOOL_CALLER = "fastmcp.tools.function_tool"  # The module that is next on the stack when a function is the tool itself.


def message_of(request_context: Any) -> tuple[str, Any]:
    """Return a request's method and its `name` parameter, which FastMCP shows publicly only to middleware."""
    return request_context._srctx.method, (request_context._srctx.params or {}).get("name")
