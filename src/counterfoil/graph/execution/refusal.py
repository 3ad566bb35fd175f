"""The exception in which a refusal leaves the gate: a `Declined` that each host also takes for a tool error."""

import logging
import sys
from functools import cache

from langgraph.prebuilt.tool_node import ToolInvocationError

from counterfoil.core.effect import Declined

# Each is used only if its package is already loaded, since only then can it be the caller.
_TOOL_ERRORS = (("pydantic_ai.exceptions", "ToolFailed"), ("fastmcp.exceptions", "ToolError"))

UNCAUGHT = (
    "The run failed because nothing caught this refusal. To go on, catch `counterfoil.Declined` where the effect is "
    "called, and in a tool node give its text to the model in a ToolMessage."
)


class _Refusal(Declined, ToolInvocationError):
    log_level = logging.INFO  # FastMCP reads this.

    def __init__(self, message: str, code: str) -> None:
        Exception.__init__(self, message)  # The hosts' constructors each want something else.
        self.message, self.code = message, code


@cache
def _type_for(others: tuple[type, ...]) -> type[_Refusal]:
    return type("Declined", (_Refusal, *others), {"__module__": "counterfoil"})


def refusal(message: str, code: str) -> Declined:
    loaded = (getattr(sys.modules.get(module), name, None) for module, name in _TOOL_ERRORS)
    return _type_for(tuple(filter(None, loaded)))(message, code)
