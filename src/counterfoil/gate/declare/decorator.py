"""Wraps a function so that each call goes through the gate."""

import asyncio
import functools
import inspect
import os
import traceback
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.gate.call.flow import Call
from counterfoil.gate.concurrency import await_thread, running_loop
from counterfoil.gate.current import outside_run
from counterfoil.gate.declare.catalog import MARK, declare, definition_of
from counterfoil.gate.declare.definition import Definition
from counterfoil.gate.declare.parameters import Parameters
from counterfoil.gate.leg import Leg, Ungated, active

# What this process was forked in. A request that is found there is the parent's, as is a leg with another pid:
# each child would count its calls from the same number, and take the others' for replays.
_inherited = Context()


def _note_fork() -> None:
    global _inherited
    _inherited = copy_context()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@dataclass(frozen=True)
class Invocation:
    definition: Definition
    function: Callable[..., Any]
    parameters: Parameters
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ServerRequest(Protocol):
    """Gives each effect that is called in a server's request a run of its own."""

    def call(self, invocation: Invocation) -> Any: ...

    async def acall(self, invocation: Invocation) -> Any: ...


FindRequest = Callable[[], ServerRequest | None]


def _served(definition: Definition, find_request: FindRequest) -> ServerRequest:
    if (request := find_request()) is None or request is _inherited.copy().run(find_request):
        raise outside_run(f"The effect {definition.name!r}")
    return request


def own_leg() -> Leg | Ungated | None:
    leg = active.get()
    return None if isinstance(leg, Leg) and leg.journal.pid != os.getpid() else leg


def _note_schema(definition: Definition) -> None:
    """Give an editable effect the schema of the tool that is calling it, if that tool was made from it.

    Below `@tool` an effect does not see its tool, and no graph lists the tools of an agent that a node invokes.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()) if definition.editable else ():
        if (
            frame.f_code.co_name in ("_run", "_arun")
            and definition_of(tool := frame.f_locals.get("self")) is definition
        ):
            definition.parameters.add_schema(getattr(tool, "args_schema", None))


def gated(
    function: Callable[..., Any], definition: Definition, parameters: Parameters, find_request: FindRequest
) -> Callable[..., Any]:
    """Wrap a function in the gate. Outside a graph, `find_request` gives the server's request that it runs in."""
    hides_coroutine = inspect.iscoroutinefunction(inspect.unwrap(function))  # Behind a sync decorator.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if hides_coroutine and running_loop() is not None:  # Its caller is about to await it.
            return acall(*args, **kwargs)
        if (leg := own_leg()) is None:
            return _served(definition, find_request).call(Invocation(definition, function, parameters, args, kwargs))
        if isinstance(leg, Ungated):
            return leg.call(definition, function, parameters, parameters.take(args, kwargs))
        _note_schema(definition)
        return Call(leg, definition, function, parameters, leg.loop).run(args, kwargs)

    @functools.wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        if (leg := own_leg()) is None:
            request = _served(definition, find_request)
            return await request.acall(Invocation(definition, function, parameters, args, kwargs))
        if isinstance(leg, Ungated):
            return await leg.acall(definition, function, parameters, parameters.take(args, kwargs))
        _note_schema(definition)
        passing = Call(leg, definition, function, parameters, asyncio.get_running_loop())
        try:
            return await await_thread(passing.run, args, kwargs)
        except asyncio.CancelledError:
            passing.abandon()
            raise

    wrapper = acall if inspect.iscoroutinefunction(function) else call
    setattr(wrapper, MARK, definition)
    declare(definition)
    return wrapper
