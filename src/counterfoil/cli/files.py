"""Files that a command was asked to write."""

import os
from pathlib import Path

from counterfoil.core.errors import InvalidInput


def require_writable(*paths: Path | None) -> None:
    """Refuse a path that cannot be written. Call this before long work, so that the work is not wasted."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InvalidInput(f"Cannot write to {path}. Name a file in a folder that exists.")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InvalidInput(f"Cannot write to {path}: {error.strerror}.") from error
