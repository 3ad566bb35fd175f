"""`counterfoil audit`."""

import csv
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

from typer import Argument, Option

from counterfoil.cli import files
from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.options import OnDatabase, Tenant
from counterfoil.cli.output.terminal import visible
from counterfoil.cli.output.wording import counted
from counterfoil.core.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from counterfoil.store.effects.audit import Entry

_JSON_COLUMNS = ("arguments", "approved_by", "result", "error", "steps", "asked", "edited_by")
_SIGNS = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"  # With their full-width forms, which some spreadsheets take alike.
# What a spreadsheet would run, or turn into a number or a date. And the apostrophe itself, so that it can be undone.
_NOT_TEXT = re.compile(rf"\s*{_SIGNS}|'|[\d\s.,:/%$()eE+-]+\Z|(?i:true|false)\Z")
# Where the list separator is a semicolon, a spreadsheet begins a new cell there, quoted or not.
_NEW_FORMULA = re.compile(rf';(?=[\s"]*{_SIGNS})')
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def audit(
    file: Annotated[
        str, Argument(metavar="FILE", help="Ending in .jsonl or .csv. With - it is JSONL on standard output.")
    ],
    since: Annotated[
        str | None, Option(metavar="TIME", help="From this ISO date or time on. In UTC, unless it says otherwise.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Up to this date or time, which is left out.")] = None,
    tenant: Tenant = None,
    *,
    scope: OnDatabase,
) -> None:
    """Export who asked for each effect, who decided it, and what happened."""
    from counterfoil.store.effects import audit

    path, first, last = None if file == "-" else Path(file), _time(since, "--since"), _time(until, "--until")
    if path is not None and path.suffix.lower() not in (".jsonl", ".csv"):
        raise InvalidInput(f"The file's name must end in .jsonl or .csv, which chooses the format. Got {file!r}.")
    if first is not None and last is not None and first >= last:
        raise InvalidInput("--until must be later than --since. For one whole day, give the next day as --until.")
    files.require_writable(path)
    space, is_csv = replace(scope, tenant=tenant).database(), path is not None and path.suffix.lower() == ".csv"
    name = space.by.tenant
    with space.database() as database, if_interrupted("The export is not complete."):
        if not database.read(lambda tx: audit.has_tenant(tx, name)):  # An empty audit must not come of a typing error.
            raise NotFound(f"The tenant {name!r} has never had a thread in {space.address}. Check --tenant and --db.")
        # Excel reads UTF-8 only after a byte order mark.
        with _whole(path, "utf-8-sig" if is_csv else "utf-8") if path else nullcontext(sys.stdout) as out:
            count = (_write_csv if is_csv else _write_jsonl)(out, audit.entries(database, name, first, last))
    print(visible(f"Exported {counted(count, 'row')} of the tenant {name}."), file=sys.stderr)


def _time(text: str | None, option: str) -> float | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{option} must be such as 2026-03-01 or 2026-03-01T09:00+01:00. Got {text!r}.") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


@contextmanager
def _whole(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a temporary file for writing, and rename it to `path` only once all of it is on the disk."""
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)
        with open(descriptor, "w", encoding=encoding, newline="") as out:
            yield out
            out.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except OSError as error:
        raise InvalidInput(f"Cannot write to {path}: {error.strerror}.") from error
    finally:
        if partial is not None:
            Path(partial).unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else value.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _write_jsonl(out: TextIO, entries: Iterable["Entry"]) -> int:
    count = 0
    for count, entry in enumerate(entries, 1):  # noqa: B007
        out.write(json.dumps(entry, default=_plain) + "\n")  # ASCII only, so it is safe in a terminal.
    return count


def _write_csv(out: TextIO, entries: Iterable["Entry"]) -> int:
    from counterfoil.store.effects.audit import Entry

    writer, count = csv.writer(out), 0
    writer.writerow(field.name for field in fields(Entry))
    for count, entry in enumerate(entries, 1):  # noqa: B007
        writer.writerow(_cell(name, value) for name, value in vars(entry).items())
    return count


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return str(_plain(value))
    if column in ("attempts", "amount") and _NUMBER.fullmatch(str(value)):
        return str(value)
    if isinstance(value, bool) and column not in _JSON_COLUMNS:
        return json.dumps(value)
    is_text = isinstance(value, str) and column not in _JSON_COLUMNS
    text = value.replace("\\", "\\\\") if is_text else json.dumps(value, ensure_ascii=False, default=_plain)
    text = _NEW_FORMULA.sub(r"\\u003b", visible(text))
    return f"'{text}" if _NOT_TEXT.match(text) else text
