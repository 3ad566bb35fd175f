"""Progress on standard error while a command works."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

from counterfoil.cli.output import terminal
from counterfoil.cli.output.terminal import visible
from counterfoil.core.errors import CounterfoilError

# A terminal's line is redrawn in place. Anywhere else each report is a new line, so they are rarer.
_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 5.0


@dataclass
class Progress:
    doing: str
    latest: Callable[[], str | None] = lambda: None
    """Returns a description of what happened last."""

    def line(self, seconds: float) -> str:
        detail = None
        with suppress(CounterfoilError):  # The thread may not exist yet. Anything worse, the command will report.
            detail = self.latest()
        return visible(f"{self.doing} ({seconds:.0f} s)" + (f": {detail}" if detail else ""))


@contextmanager
def showing(doing: str) -> Iterator[Progress]:
    from rich.text import Text

    console, progress = terminal.console(file=sys.stderr), Progress(doing)
    status = console.status(Text(doing)) if console.is_interactive else None
    began, over = time.monotonic(), threading.Event()

    def report() -> None:
        while not over.wait(_TERMINAL_SECONDS if status else _LOG_SECONDS):
            line = progress.line(time.monotonic() - began)
            if status:
                status.update(Text(line))
            elif not over.is_set():
                print(line, file=sys.stderr, flush=True)

    reporter = threading.Thread(target=report, name="counterfoil-progress", daemon=True)
    with status or nullcontext():
        reporter.start()
        try:
            yield progress
        finally:
            over.set()
            reporter.join(1)  # It may be waiting for a database that has gone.


@contextmanager
def counting(doing: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Show a bar, and yield a function to call after each item. No thread is started, so the process can fork."""
    from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
    from rich.progress import Progress as Bar

    console, reported = terminal.console(file=sys.stderr), time.monotonic()
    columns = TextColumn(doing), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
    bar = Bar(*columns, console=console, **options)  # type: ignore[arg-type]
    task = bar.add_task("", total=total, completed=done)

    def advance(latest: str) -> None:
        nonlocal done, reported
        done += 1
        bar.update(task, completed=done, description=visible(latest)[:60], refresh=console.is_interactive)
        if not console.is_interactive and time.monotonic() - reported > _LOG_SECONDS:
            print(visible(f"{doing} {done}/{total}: {latest}"), file=sys.stderr, flush=True)
            reported = time.monotonic()

    with bar if console.is_interactive else nullcontext():
        yield advance
