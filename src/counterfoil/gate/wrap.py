"""Putting the gate on a function."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from counterfoil.gate.call import Call
from counterfoil.gate.catalog import MARK
from counterfoil.gate.current import outside_run
from counterfoil.gate.definition import Definition
from counterfoil.gate.leg import Leg, Ungated, active
from counterfoil.gate.parameters import Parameters
from counterfoil.gate.running import in_thread, running_loop


def gated(function: Callable[..., Any], definition: Definition, parameters: Parameters) -> Callable[..., Any]:
    hides_coroutine = inspect.iscoroutinefunction(inspect.unwrap(function))  # Behind a sync decorator.

    def active_leg() -> Leg | Ungated:
        leg = active.get()
        if leg is None:
            raise outside_run(f"The effect {definition.name!r}")
        return leg

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if hides_coroutine and running_loop() is not None:  # Its caller is about to await it.
            return acall(*args, **kwargs)
        leg = active_leg()
        if isinstance(leg, Ungated):
            return parameters.call(function, parameters.take(args, kwargs))
        return Call(leg, definition, function, parameters, leg.loop).run(args, kwargs)

    @functools.wraps(function)
    async def acall(*args: Any, **kwargs: Any) -> Any:
        leg = active_leg()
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
