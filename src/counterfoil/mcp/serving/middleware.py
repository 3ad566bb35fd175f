"""The middleware that `govern` adds. It only informs the client: the gate on the function does the enforcing."""

from collections.abc import Awaitable, Sequence
from typing import Any

from fastmcp import Context
from fastmcp.exceptions import ValidationError
from fastmcp.server.middleware import CallNext, Middleware, MiddlewareContext
from fastmcp.tools import Tool, ToolResult
from mcp.types import CallToolRequestParams, ListToolsRequest, TextContent

from counterfoil.gate.concurrency import await_thread, setting
from counterfoil.gate.declare.catalog import definition_of
from counterfoil.gate.declare.definition import Definition
from counterfoil.mcp import wire
from counterfoil.mcp.serving import outcomes
from counterfoil.mcp.serving.outcomes import Unanswered
from counterfoil.mcp.serving.request import Request, governed
from counterfoil.mcp.serving.run import invalid
from counterfoil.mcp.serving.setup import Setup

_REPEAT = "This action had already been done. It was not done again, and this is its result from then."


class GovernMiddleware(Middleware):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    async def on_list_tools(
        self, context: MiddlewareContext[ListToolsRequest], call_next: CallNext[ListToolsRequest, Sequence[Tool]]
    ) -> Sequence[Tool]:
        """Mark the tools that are effects. One that merely calls effects is not, since its other code runs again."""
        return [
            tool.model_copy(update={"meta": {**(tool.meta or {}), wire.EFFECT: True}}) if _effect_of(tool) else tool
            for tool in await call_next(context)
        ]

    async def on_call_tool(
        self, context: MiddlewareContext[CallToolRequestParams], call_next: CallNext[CallToolRequestParams, ToolResult]
    ) -> ToolResult:
        serving = context.fastmcp_context
        assert serving is not None
        request = Request(self._setup, serving, context.message.name)
        try:
            with setting(governed, request):
                result = await self._call(request, serving, context.message.name, call_next(context))
        except Exception as error:
            if request.is_nested or not (request.waits or isinstance(error, Unanswered)):
                raise
            return _in_place_of_result(request, error)
        if request.is_nested:
            return result
        if request.waits:  # Whatever the tool made of that, it has not done its job.
            return _in_place_of_result(request, None)
        notes = [note for done in request.done for note in done.edits]
        if request.done and all(done.is_repeat for done in request.done):
            notes.append(_REPEAT)
        if isinstance(result, ToolResult) and notes:
            note = TextContent(type="text", text=" ".join(notes))
            return result.model_copy(update={"content": [*result.content, note]})
        return result

    async def _call(self, request: Request, serving: Context, name: str, call: Awaitable[ToolResult]) -> ToolResult:
        """Await the tool. If it is an effect, add to FastMCP's own errors whether the effect was done."""
        done_before = len(request.done)
        try:
            return await call
        except Exception as error:
            effect = None if isinstance(error, Unanswered) else _effect_of(await serving.fastmcp.get_tool(name))
            if effect is not None and len(request.done) > done_before:  # Its timeout throws a late result away.
                raise outcomes.unknown("result_lost", "Its result could not be sent.").as_error() from error
            if effect is not None and isinstance(error, ValidationError):
                outcome = await await_thread(invalid, self._setup, request.caller(effect.name), str(error))
                raise outcome.as_error() from error
            raise


def _in_place_of_result(request: Request, error: Exception | None) -> ToolResult:
    if request.waits:
        return max(request.waits, key=lambda outcome: outcome.status == "unknown").as_result()
    assert isinstance(error, Unanswered)
    if error.outcome.status == "declined" and request.done:  # That status would say that nothing was.
        done = ", ".join(dict.fromkeys(it.name for it in request.done))
        return ToolResult(f"{error} Other parts of this call were done: {done}.", is_error=True)
    return error.outcome.as_result()


def _effect_of(tool: Any) -> Definition | None:
    return definition_of(getattr(tool, "fn", None))
