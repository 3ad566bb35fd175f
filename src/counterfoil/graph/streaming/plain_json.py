"""Encodes values as Pydantic does, for everything but the SDK's routes: `/v1`, the WebSocket, events and evals.

Here a decimal is text, so that an amount keeps its digits.
"""

from typing import Any

import pydantic_core
from langgraph.types import Send

from counterfoil.graph.streaming import sdk_json


def _other(value: Any) -> Any:
    if isinstance(value, Send):
        return {"node": value.node, "input": value.arg}
    if isinstance(value, BaseException):
        return {"error": type(value).__name__, "message": str(value)}
    return f"<{type(value).__name__}>"  # Not its repr, which for a client or a connection may hold a password.


def _strictly(value: Any) -> bytes:
    return pydantic_core.to_json(value, fallback=_other, by_alias=False, bytes_mode="base64", inf_nan_mode="null")


def _leaf(value: Any) -> Any:
    try:
        return pydantic_core.from_json(_strictly(value))
    except ValueError:
        return None


def dumps(value: Any) -> bytes:
    try:
        return _strictly(value)
    except ValueError:  # A cycle, or text that is not Unicode.
        return _strictly(sdk_json.repaired(value, _leaf))


def plain(value: Any) -> Any:
    return pydantic_core.from_json(dumps(value), cache_strings="keys")  # Or each id would stay in its cache.
