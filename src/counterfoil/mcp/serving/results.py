"""Storing FastMCP's own kinds of result in the ledger. LangGraph's format would garble or refuse them."""

from typing import Any

from fastmcp.tools import ToolResult
from fastmcp.utilities.types import Audio, File, Image
from mcp.types import CallToolResult

from counterfoil.graph.checkpoint.codec import Codec

_RESULT, _BLOCK = "counterfoil/tool-result", "counterfoil/content-block"


class ResultCodec(Codec):
    def pack(self, value: Any, what: str, limit: int) -> bytes:
        return super().pack(_plain(value), what, limit)

    def unpack(self, data: bytes) -> Any:
        return _revived(super().unpack(data))


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, ToolResult):
        parts = {"structured_content": value.structured_content, "is_error": value.is_error, "_meta": value.meta}
        result = CallToolResult.model_validate({"content": value.content, **parts})
        return {_RESULT: result.model_dump_json(by_alias=True)}
    if isinstance(value, Image | Audio | File):
        return {_BLOCK: CallToolResult(content=ToolResult(value).content).model_dump_json(by_alias=True)}
    return value


def _revived(value: Any) -> Any:
    """Undo `_plain`. An image, a sound or a file comes back as the content block that FastMCP would have made."""
    if type(value) is list:
        return [_revived(item) for item in value]
    if isinstance(value, dict) and value.keys() == {_RESULT}:
        return ToolResult.from_mcp_result(CallToolResult.model_validate_json(value[_RESULT]))
    if isinstance(value, dict) and value.keys() == {_BLOCK}:
        return CallToolResult.model_validate_json(value[_BLOCK]).content[0]
    return value
