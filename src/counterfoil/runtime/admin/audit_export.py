"""The audit as JSON Lines or CSV, for the command and the server alike."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any, Literal

from counterfoil.core.escapes import visible
from counterfoil.store.effects.audit import Entry

Format = Literal["jsonl", "csv"]

_JSON_COLUMNS = ("arguments", "approved_by", "result", "error", "steps", "asked", "edited_by", "decided_via")
_SIGNS = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"  # With their full-width forms, which some spreadsheets take alike.
# What a spreadsheet would run, or turn into a number or a date. And the apostrophe itself, so that it can be undone.
_NOT_TEXT = re.compile(rf"\s*{_SIGNS}|'|[\d\s.,:/%$()eE+-]+\Z|(?i:true|false)\Z")
# Where the list separator is a semicolon, a spreadsheet begins a new cell there, quoted or not.
_NEW_FORMULA = re.compile(rf';(?=[\s"]*{_SIGNS})')
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def lines(entries: Iterable[Entry], format: Format) -> Iterator[bytes]:
    """Yield the export line by line. An entry is always one line, since its own line breaks are escaped."""
    if format == "jsonl":  # ASCII only, so it is safe in a terminal.
        yield from ((json.dumps(entry, default=_plain) + "\n").encode() for entry in entries)
        return
    # Excel reads UTF-8 only after a byte order mark.
    yield _row(field.name for field in fields(Entry)).encode("utf-8-sig")
    for entry in entries:
        yield _row(_cell(name, value) for name, value in vars(entry).items()).encode()


def _plain(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else value.isoformat(timespec="microseconds").replace("+00:00", "Z")


def _row(cells: Iterable[str]) -> str:
    csv.writer(row := io.StringIO()).writerow(cells)
    return row.getvalue()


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
