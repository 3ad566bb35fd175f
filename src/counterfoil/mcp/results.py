"""A tool's result: as the ledger keeps it, which is the protocol's own JSON, and as a model is shown it."""

import json
from contextlib import suppress
from typing import Any

from langchain_core.messages.content import create_audio_block, create_file_block, create_image_block, create_text_block
from mcp import types
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

LEFT_OUT = "leftOut"


def stored(result: types.CallToolResult) -> dict[str, Any]:
    content = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    structured = result.structured_content
    return {"content": content, **({} if structured is None else {"structuredContent": structured})}


def left_out(why: str) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": why}], LEFT_OUT: True}


def normal(result: Any) -> dict[str, Any]:
    """Return a result in the protocol's form. A lookup, or a person who resolves an effect, may give a plain value."""
    data = to_jsonable_python(result)
    if isinstance(data, dict) and data.keys() <= {"content", "structuredContent", LEFT_OUT}:
        with suppress(ValidationError):
            types.CallToolResult.model_validate(data)
            return data
    if isinstance(data, str):
        return {"content": [{"type": "text", "text": data}]}
    return {"content": [{"type": "text", "text": json.dumps(data)}], "structuredContent": data}


def text_of(result: dict[str, Any]) -> str:
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def for_model(result: dict[str, Any]) -> tuple[list[Any], dict[str, Any] | None]:
    """Return the content and the artifact of the result's `ToolMessage`."""
    blocks, structured = [_block(block) for block in result["content"]], result.get("structuredContent")
    blocks = blocks or [create_text_block("Done." if structured is None else json.dumps(structured))]
    return blocks, None if structured is None else {"structured_content": structured}


def _block(block: dict[str, Any]) -> Any:
    """Convert a content block for LangChain. A link stays text, or the provider would fetch what a server named."""
    part = block.get("resource", block)
    kind, data = part.get("mimeType", ""), part.get("data", part.get("blob"))
    if "text" in part:
        return create_text_block(part["text"])
    if data and kind.startswith(("image/", "audio/")):
        return (create_image_block if kind.startswith("image/") else create_audio_block)(base64=data, mime_type=kind)
    return create_file_block(base64=data, mime_type=kind) if data and kind else create_text_block(json.dumps(part))
