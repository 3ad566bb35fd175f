"""Pins, which record each tool as it was reviewed, and the lock file that keeps them."""

import difflib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from counterfoil.mcp import settings, wire
from counterfoil.mcp.files import config

if TYPE_CHECKING:
    from mcp.types import Tool

Pin = dict[str, Any]
"""All that a model is shown of a tool, or that decides how it is governed, under the protocol's own names."""
Pins = dict[str, dict[str, Pin]]
"""Pins by server and then by tool."""


def of(tool: "Tool") -> Pin:
    fields = {"title", "description", "input_schema", "output_schema", "annotations"}
    pin = tool.model_dump(mode="json", by_alias=True, include=fields)
    pin["annotations"] = {key: value for key, value in (pin["annotations"] or {}).items() if value is not None}
    pin["governed"] = (tool.meta or {}).get(wire.EFFECT) is True
    return {key: value for key, value in pin.items() if value or key == "inputSchema"}


def _text(data: Any) -> str:
    """Return JSON in ASCII, so that a reviewer sees characters that a model would read and a terminal would hide."""
    return json.dumps(data, indent=2, sort_keys=True)


def version(pin: Pin) -> str:
    return hashlib.sha256(_text(pin).encode()).hexdigest()[:32]


def diff(pinned: Pin | None, found: Pin | None) -> str:
    before, after = ([] if pin is None else _text(pin).splitlines() for pin in (pinned, found))
    return "\n".join(difflib.unified_diff(before, after, "pinned", "server", lineterm="", n=2))


def beside(file: Path) -> Path:
    return file.with_name(f"{file.name.removesuffix('.json')}.lock.json")


class _Lock(BaseModel):
    version: Literal[1]
    servers: Pins


def read(path: Path) -> Pins:
    return settings.checked(_Lock, config.json_in(path), str(path)).servers


def write(path: Path, pins: Mapping[str, Mapping[str, Pin]]) -> None:
    """Write the lock file atomically."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(_text({"version": 1, "servers": pins}) + "\n")
        draft.replace(path)
    except OSError as error:
        raise config.unusable(f"{path} cannot be written: {error.strerror}") from None
