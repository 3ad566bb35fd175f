"""A graph's values as the JSON that LangGraph's clients expect."""

from typing import Any

import pydantic_core
from langgraph.types import Send


def _other(value: Any) -> Any:
    if isinstance(value, Send):
        return {"node": value.node, "input": value.arg}
    if isinstance(value, BaseException):
        return {"error": type(value).__name__, "message": str(value)}
    return f"<{type(value).__name__}>"  # Not its repr, which for a client or a connection may hold a password.


def dumps(value: Any) -> bytes:
    try:
        return pydantic_core.to_json(value, fallback=_other, by_alias=False, bytes_mode="base64", inf_nan_mode="null")
    except ValueError as error:  # A cycle, or text that is not Unicode.
        return pydantic_core.to_json({"error": "NotJSON", "message": ascii(str(error))[:200]})


def plain(value: Any) -> Any:
    return pydantic_core.from_json(dumps(value), cache_strings="keys")  # Or each id would stay in its cache.
