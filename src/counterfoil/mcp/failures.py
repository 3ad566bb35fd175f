"""Tells an MCP tool's refusal from an error after which it may have acted. This needs no MCP library."""

import re

from counterfoil.core.errors import CounterfoilError
from counterfoil.gate.call.lost_replies import tells_of_lost_reply

TURNED_AWAY = (-32602, -32601)
"""With "invalid params" and "method not found" a server turns a request away unread. Others may follow the work."""

# What the Python SDKs say of a tool that crashed, when they hide its exception or that has no text, as timeouts do not.
_CRASHED = re.compile(r"Error (calling|executing) tool [^\s:]+:?\s*")
_BAD_RESULT = "Output validation error"  # The SDKs for Python and TypeScript say so of a tool that has returned.


class Refused(CounterfoilError):
    code = "tool_error"


class NoOutcome(CounterfoilError):
    code = "no_outcome"


def may_have_acted(text: str) -> bool:
    """Return whether the text of a tool's error leaves it open that the work was done."""
    return not text or tells_of_lost_reply(text) or _CRASHED.fullmatch(text) is not None or _BAD_RESULT in text
