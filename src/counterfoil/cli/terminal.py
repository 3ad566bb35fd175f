"""Lines and tables. Everything that is printed for people passes through here, and is escaped here."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from counterfoil.cli.escaping import visible

Part = str | tuple[str, str]
"""Text, or text and its style."""

_COLOURS = {
    "green": ("succeeded", "committed", "approved", "used", "active"),
    "yellow": ("waiting", "queued", "running", "pending", "proposed", "started"),
    "red": ("failed", "unknown", "rejected"),
}
# In a pipe, a row stays on one line for grep.
_PIPE_WIDTH = 1_000_000


def status(name: str) -> Part:
    return name, next((colour for colour, names in _COLOURS.items() if name in names), "dim")


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def line(*parts: Part) -> None:
    """Never cut or wrapped by us, so it can be copied as it is."""
    text = Text.assemble(*map(_text, parts))
    if _is_terminal(sys.stdout):
        Console().print(text, soft_wrap=True)
    else:  # Many times faster, which counts when a whole ledger goes into a pipe.
        print(text.plain, flush=True)


@cache
def _is_terminal(stream: TextIO) -> bool:
    return Console(file=stream).is_terminal


def quote(text: str) -> None:
    """Each line is marked, so that a model's words cannot pass for ours."""
    for words in text.strip().split("\n"):
        line(("  > ", "dim"), words)


def table(headings: Sequence[str], rows: Iterable[Sequence[Part]]) -> None:
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading in ("ID", "TIME", "STATUS"))
    for row in rows:
        grid.add_row(*map(_text, row))
    console = Console()
    if console.is_terminal:
        console.print(grid)
        return
    for segments in Console(width=_PIPE_WIDTH).render_lines(grid, pad=False):
        print("".join(segment.text for segment in segments).rstrip())


def _text(part: Part) -> Text:
    """A `Text` is never read as markup."""
    return Text(visible(part)) if isinstance(part, str) else Text(visible(part[0]), part[1])
