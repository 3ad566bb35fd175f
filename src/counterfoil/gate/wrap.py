"""Putting the gate on a function."""

import asyncio
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from counterfoil.gate.call import Call
from counterfoil.gate.catalog import MARK
from counterfoil.gate.current import outside_run
from counterfoil.gate.definition import Definition
from counterfoil.gate.leg import Ungated, active
from counterfoil.gate.parameters import Parameters
from counterfoil.gate.running import in_thread, running_loop

# Servers in whose requests an effect needs no graph: the framework's module, and what finds its present request.
# By name, since the gate imports no framework, and only one that is already loaded can be the caller.
_SERVERS = {"fastmcp.server.context": "counterfoil.mcp.serving.request:present"}


@dataclass(frozen=True)
class Invocation:
    definition: Definition
    function: Callable[..., Any]
    parameters: Parameters
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Served(Protocol):
    """A request to a server, which gives each call of an effect a run of its own."""

    def call(self, invocation: Invocation) -> Any: ...

    async def acall(self, invocation: Invocation) -> Any: ...


def _served(definition: Definition) -> Served:
    for module, finder in _SERVERS.items():
        request: Served | None = pkgutil.resolve_name(finder)() if module in sys.modules else None
        if request is not None:
            return request
    raise outside_run(f"The effect {definition.name!r}")


def gated(function: Callable[..., Any], definition: Definition, parameters: Parameters) -> Callable[..., Any]:
    hides_coroutine = inspect.iscoroutinefunction(inspect.unwrap(function))  # Behind a sync decorator.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if hides_coroutine and running_loop() is not None:  # Its caller is about to await it.
            return acall(*args, **kwargs)
        if (leg := active.get()) is None:
            return _served(definition).call(Invocation(definition, function, parameters, args, kwargs))
        if isinstance(leg, Ungated):
            return parameters.call(function, parameters.take(args, kwargs))
        return Call(leg, definition, function, parameters, leg.loop).run(args, kwargs)

    @functools.wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        if (leg := active.get()) is None:
            return await _served(definition).acall(Invocation(definition, function, parameters, args, kwargs))
        if isinstance(leg, Ungated):
            return await parameters.call(function, parameters.take(args, kwargs))
        passing = Call(leg, definition, function, parameters, asyncio.get_running_loop())
        try:
            return await asyncio.wrap_future(in_thread(lambda: passing.run(args, kwargs)))
        except asyncio.CancelledError:
            passing.abandon()
            raise

    wrapper = acall if inspect.iscoroutinefunction(function) else call
    setattr(wrapper, MARK, definition)
    return wrapper
