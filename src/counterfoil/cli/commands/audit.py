"""`counterfoil audit`."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Option

from counterfoil.cli import files
from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.options import Anywhere
from counterfoil.cli.output.terminal import visible
from counterfoil.cli.output.wording import counted
from counterfoil.core.errors import InvalidInput


def audit(
    file: Annotated[
        str, Argument(metavar="FILE", help="Ending in .jsonl or .csv. With - it is JSONL on standard output.")
    ],
    since: Annotated[
        str | None, Option(metavar="TIME", help="From this ISO date or time on. In UTC, unless it says otherwise.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Up to this date or time, which is left out.")] = None,
    *,
    scope: Anywhere,
) -> None:
    """Export who asked for each effect, who decided it, and what happened."""
    path, first, last = None if file == "-" else Path(file), _time(since, "--since"), _time(until, "--until")
    if path is not None and path.suffix.lower() not in (".jsonl", ".csv"):
        raise InvalidInput(f"The file's name must end in .jsonl or .csv, which chooses the format. Got {file!r}.")
    if first is not None and last is not None and first >= last:
        raise InvalidInput("--until must be later than --since. For one whole day, give the next day as --until.")
    files.require_writable(path)
    backend, is_csv, lines = scope.backend(), path is not None and path.suffix.lower() == ".csv", 0
    with (
        if_interrupted("The export is not complete."),
        backend.audit("csv" if is_csv else "jsonl", first, last) as (tenant, pieces),
        _whole(path) if path else nullcontext(sys.stdout.buffer) as out,
    ):
        for piece in pieces:
            out.write(piece)
            lines += piece.count(b"\n")
        out.flush()
    print(visible(f"Exported {counted(lines - is_csv, 'row')} of the tenant {tenant}."), file=sys.stderr)


def _time(text: str | None, option: str) -> datetime | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{option} must be such as 2026-03-01 or 2026-03-01T09:00+01:00. Got {text!r}.") from None
    return time.replace(tzinfo=time.tzinfo or UTC)


@contextmanager
def _whole(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file for writing, and rename it to `path` only once all of it is on the disk."""
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)
        with open(descriptor, "wb") as out:
            yield out
            out.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except OSError as error:
        raise InvalidInput(f"Cannot write to {path}: {error.strerror}.") from error
    finally:
        if partial is not None:
            Path(partial).unlink(missing_ok=True)
