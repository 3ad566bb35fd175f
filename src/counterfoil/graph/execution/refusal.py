"""The exception in which a refusal leaves the gate: a `Declined` that each host also takes for a tool error.

A refusal is always raised. Returned as a `ToolMessage`, it would let a calling tool carry on as if it had paid.
"""

import logging
import sys
from functools import cache
from typing import TypeVar

from langgraph.prebuilt.tool_node import ToolInvocationError

from counterfoil.core.effect import Declined
from counterfoil.core.errors import CounterfoilError

E = TypeVar("E", bound=CounterfoilError)

# Each is used only if its package is already loaded, since only then can it be the caller.
_TOOL_ERRORS = (("pydantic_ai.exceptions", "ToolFailed"), ("fastmcp.exceptions", "ToolError"))

UNCAUGHT = (
    "The run failed because nothing caught this refusal. To go on, catch `counterfoil.Declined` where the effect is "
    "called, and in a tool node give its text to the model in a ToolMessage."
)
UNCAUGHT_TIMEOUT = (
    "The run failed because nothing caught `counterfoil.TimedOut`, which is no `TimeoutError`. A retry times out "
    "again, so catch it first, or fork the run to wait anew."
)


class _ToolError(ToolInvocationError):
    log_level = logging.INFO  # FastMCP reads this.

    def __init__(self, message: str, code: str) -> None:
        Exception.__init__(self, message)  # The hosts' constructors each want something else.
        self.message, self.code = message, code


@cache
def _type_for(kind: type, others: tuple[type, ...]) -> type:
    return type(
        kind.__name__, (kind, _ToolError, *others), {"__module__": "counterfoil", "__init__": _ToolError.__init__}
    )


def as_tool_error(error: E) -> E:
    """Return the same error as one whose message a host gives to the model, if it comes out of a tool."""
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in _TOOL_ERRORS)
    kind: type = type(error)
    converted: E = _type_for(kind, tuple(filter(None, loaded)))(error.message, error.code)
    return converted


def refusal(message: str, code: str) -> Declined:
    return as_tool_error(Declined(message, code=code))
