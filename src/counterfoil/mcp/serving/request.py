"""The MCP request in which an effect is called: who is calling, under which key, and what its effects came to."""

import asyncio
import inspect
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

import anyio
from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.server.dependencies import get_access_token, get_context

from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.principal import refuse_confined
from counterfoil.core.values import checked_name, digest
from counterfoil.gate.call import calling_tools
from counterfoil.gate.concurrency import await_thread, running_loop
from counterfoil.gate.declare.decorator import Invocation
from counterfoil.mcp import wire
from counterfoil.mcp.fastmcp_internals import TOOL_CALLER, message_of
from counterfoil.mcp.serving import outcomes
from counterfoil.mcp.serving.outcomes import Outcome
from counterfoil.mcp.serving.run import Caller, Done, ServedCall
from counterfoil.mcp.serving.setup import Setup

governed: ContextVar["Request | None"] = ContextVar("counterfoil_mcp_request", default=None)

# For servers that nobody has set up. A request is found by the id of FastMCP's record of it, while that lives.
_ungoverned: dict[int, "Request"] = {}
_defaults: weakref.WeakKeyDictionary[FastMCP[Any], Setup] = weakref.WeakKeyDictionary()


class Request:
    def __init__(self, setup: Setup, context: Context, tool: str | None = None) -> None:
        received, outer = context.request_context, governed.get()
        self.setup, self._loop, self._received = setup, _server_loop(), id(received)
        self._key = (received.meta or {}).get(wire.KEY) if received else None
        self._tool = message_of(received)[1] if received else None
        self._tools: list[str] = [*(outer._tools if outer else ()), *filter(None, (self._tool, tool))]
        self.done: list[Done] = []
        self.waits: list[Outcome] = []
        self._ordinals: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self.is_nested = False
        """Whether another tool called this one, or its server is mounted. Both then share one key and one answer."""
        if outer is not None and outer._received == self._received:
            self.is_nested, self.done, self.waits, self._ordinals = True, outer.done, outer.waits, outer._ordinals

    def call(self, invocation: Invocation) -> Any:
        return self._deliver(self._prepare(invocation)())

    async def acall(self, invocation: Invocation) -> Any:
        running = await_thread(self._prepare(invocation))
        try:
            return self._deliver(await asyncio.shield(running))
        except asyncio.CancelledError:
            # As FastMCP does for a sync tool. The body may be using what the request lent it, and a server
            # whose client has left must not exit between a send and its record.
            with anyio.CancelScope(shield=True):
                await asyncio.wait([running])
            raise

    def caller(self, effect: str, ordinal: int = 0) -> Caller:
        by = self.setup.principal(get_access_token())
        try:
            refuse_confined(by)
        except Forbidden as error:
            raise outcomes.declined(error.code, error.message).as_error() from None
        if self._key is None:
            return Caller(by, None, None)
        try:
            key = checked_name(self._key, f"The idempotency key in _meta[{wire.KEY!r}]")
        except InvalidInput as error:
            raise outcomes.declined("invalid_key", error.message).as_error() from None
        return Caller(by, key, digest(self._tool, key, effect, ordinal))

    def _prepare(self, invocation: Invocation) -> Callable[[], Done | Outcome]:
        """Number the call and return a function that makes it. The caller's own thread keeps the code's order."""
        if self.waits:  # Code that caught it may believe that the action was done.
            return lambda: self.waits[0]
        name, loop = invocation.definition.name, running_loop() or self._loop
        try:
            caller = self.caller(name, next(self._ordinals[name]))
        except outcomes.Refused as refused:
            outcome = refused.outcome
            return lambda: outcome

        def run() -> Done | Outcome:
            with calling_tools.only(self._tools):
                answer = ServedCall(self.setup, caller, invocation, loop).answer()
            if isinstance(answer, Done):
                self.done.append(answer)
            elif answer.status != "declined":
                self.waits.append(answer)
            self.setup.sweep_if_due(loop)
            return answer

        return run

    def _deliver(self, answer: Done | Outcome) -> Any:
        if isinstance(answer, Done):
            return answer.result
        if governed.get() is None and _is_the_tool():
            return answer.as_result()
        raise answer.as_error()


def present() -> Request | None:
    """Return the tool call that this code is part of, if any. A server that nobody has set up gets the defaults."""
    if (request := governed.get()) is not None:
        return request
    try:
        context = get_context()
    except RuntimeError:
        return None
    received = context.request_context
    if context.is_background_task or (received is not None and message_of(received)[0] != "tools/call"):
        raise ToolError("An effect can be called only by a tool, while its client waits for the result.")
    anchor, server = received or context, context.fastmcp
    if id(anchor) not in _ungoverned:
        setup = _defaults.get(server) or _defaults.setdefault(server, Setup(None, None, None))
        _ungoverned.setdefault(id(anchor), Request(setup, context))
        weakref.finalize(anchor, _ungoverned.pop, id(anchor), None)
    return _ungoverned[id(anchor)]


def _is_the_tool() -> bool:
    """Return whether the effect returns straight to FastMCP. Any other code would take an error result for success."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, Invocation.__module__):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == TOOL_CALLER


def _server_loop() -> asyncio.AbstractEventLoop:
    """Return the server's loop. An effect's async options run there, since their clients may be bound to it."""
    with suppress(RuntimeError):  # This is a thread of the tool's own.
        return running_loop() or anyio.from_thread.run_sync(asyncio.get_running_loop)
    return _no_loop()


@cache
def _no_loop() -> asyncio.AbstractEventLoop:
    """Return a closed loop. Given that, the gate runs each coroutine on a loop of its own."""
    loop = asyncio.new_event_loop()
    loop.close()
    return loop
