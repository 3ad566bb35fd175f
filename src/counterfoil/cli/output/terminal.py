"""Lines and tables. Everything that is printed for people passes through here, and is escaped here.

A model or a customer may have written the text, and whoever approves an action must see all of it. Nothing in it may
move the cursor, reorder a line or hide.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, TextIO

from counterfoil.core.escapes import visible as visible

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Part = str | tuple[str, str]
"""Text, or text and its style."""

_COLOURS = {
    "green": ("succeeded", "committed", "done", "active"),
    "yellow": ("waiting", "queued", "running", "pending", "proposed", "started", "accepted", "approved", "sending"),
    "red": ("failed", "unknown", "rejected", "refused", "blocked", "run_failed"),
}
# In a pipe, a row stays on one line for grep.
_PIPE_WIDTH = 1_000_000


def exact(value: Any) -> str:
    """Return plain data as one line of JSON, in which `"5"` is not `5` and `"\\n"` is not a line break."""
    return visible(json.dumps(value, ensure_ascii=False))


def status(name: str) -> Part:
    return name, next((colour for colour, names in _COLOURS.items() if name in names), "dim")


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def console(**options: Any) -> "Console":
    from rich.console import Console

    return Console(**options)


def line(*parts: Part) -> None:
    """Print one line, never cut or wrapped, so that it can be copied as it is."""
    text = _text(*parts)
    if _is_terminal(sys.stdout):
        console().print(text, soft_wrap=True)
    else:  # Many times faster, which counts when a whole ledger goes into a pipe.
        print(text.plain, flush=True)


@cache
def _is_terminal(stream: TextIO) -> bool:
    return console(file=stream).is_terminal


def quote(text: str) -> None:
    """Print text with each line marked, so that a model's words cannot pass for ours."""
    for words in text.strip().split("\n"):
        line(("  > ", "dim"), words)


def table(headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading in ("ID", "TIME", "UNTIL", "STATUS", "KIND"))
    for row in rows:
        grid.add_row(*map(_text, row))
    if console().is_terminal:
        console().print(grid)
        return
    for segments in console(width=_PIPE_WIDTH).render_lines(grid, pad=False):
        print("".join(segment.text for segment in segments).rstrip())


def _text(*parts: Part) -> "Text":
    """Escape the parts and join them in a `Text`, which Rich never reads as markup."""
    from rich.text import Text

    return Text.assemble(*(visible(it) if isinstance(it, str) else (visible(it[0]), it[1]) for it in parts))
