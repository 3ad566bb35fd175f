"""A policy's data as text. Values are JSON, so nothing in one can pass for a key or start a line."""

import re
from collections.abc import Iterator
from typing import Any

from counterfoil.cli.output.terminal import exact

_BARE = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z_][A-Za-z0-9_]*")


def key(name: str) -> str:
    return name if _BARE.fullmatch(name) else exact(name)


def below(path: str, step: str | int) -> str:
    """Return `path` extended by a key or an index, as in `effects."mail_*"[0].when`."""
    return f"{path}[{step}]" if isinstance(step, int) else f"{path}.{key(step)}".removeprefix(".")


def lines(value: Any) -> Iterator[str]:
    """Yield the lines of `value`, laid out as YAML."""
    if not _is_block(value):
        yield exact(value)
    elif isinstance(value, list):
        for item in value:
            yield from (f"{'  ' if number else '- '}{text}" for number, text in enumerate(lines(item)))
    else:
        for name, item in value.items():
            if _is_block(item):
                yield f"{key(name)}:"
                yield from (f"  {text}" for text in lines(item))
            else:
                yield f"{key(name)}: {exact(item)}"


def _is_block(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict | list) for item in value)
    return isinstance(value, dict) and bool(value)
