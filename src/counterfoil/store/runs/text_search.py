"""Searching the ledger and the runs for a piece of text.

Python decides what matches, so the answer is the same on both databases, with or without encryption. SQL only leaves
out the rows that cannot match, where it can read them.
"""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, false, func, or_, select, type_coerce

from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs.waits import DETAILS
from counterfoil.store.schema import approvals, effects, runs, waits
from counterfoil.store.schema.columns import EncryptedJson

# As much of an id as the console and the command show. Less would match other rows by chance.
_ID_PREFIX = 8
_GENERATED_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[0-9]{0,23}[a-f])[0-9a-f]{24,}")
# What JSON stores as it is, and both databases compare without regard to case: ASCII but for controls, " and \.
# Nor has it ', which also finds a curly one.
_PLAIN = re.compile(r"[!#-&(-\[\]-~]+")
_AMOUNT = re.compile(r"([0-9]+)[.,]([0-9]{1,2})")
# A phone types curly quotes.
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# The planner prices a subquery for every row, though only those that match run it, and would then spend longer on
# compiling the search than on doing it.
_NO_JIT = select(func.set_config("jit", "off", True))
# By kind of record: the columns that match by their start, and those that match by any part.
_IDS = {
    "run": ("id",),
    "effect": ("id", "run_id", "idempotency_key"),
    "approval": ("id", "run_id", "effect_id"),
    "wait": ("id", "run_id"),
}
_TEXTS = {
    "run": ("thread", "requester", "request_id", "graph", "request", "error"),
    "effect": ("thread", "name", "summary", "key", "arguments", "approved_by"),
    "approval": ("thread", "name", "summary", "arguments", "requester", "approved_by", "decided_by"),
    "wait": ("thread", "name", "summary", "arguments", "requester"),
}


def matching(tx: Tx, kind: str, listing: Select[Any], text: str, limit: int | None) -> list[str]:
    """Return the ids of the first `limit` rows of a listing that have each word of `text`."""
    words = _words(text)
    ids = _IDS[kind] if any(len(it) >= _ID_PREFIX for it in words) else ()
    columns = {name: listing.selected_columns[name] for name in (*ids, *_TEXTS[kind])}
    query = listing.with_only_columns(*({"id": listing.selected_columns["id"]} | columns).values())
    is_encrypted = any(tx.encryption.keys.values()) and any(
        isinstance(it.type, EncryptedJson) for it in columns.values()
    )
    found_otherwise = _waits_at(text) if kind == "run" else false()
    query = query.add_columns(found_otherwise.label("is_found"))
    plain = max(_PLAIN.findall(_AMOUNT.sub(r"\1 ", unicodedata.normalize("NFC", text))), key=len, default="")
    if plain and not is_encrypted:
        query = query.where(
            or_(found_otherwise, *(_may_have(tx, name, column, plain) for name, column in columns.items()))
        )

    def matches(row: dict[str, Any]) -> bool:
        if row["is_found"]:
            return True
        if error := row.get("error"):  # Not its traceback, which only an operator may read.
            row["error"] = [error["code"], error["message"], error.get("node")]
        return all(
            (len(word) >= _ID_PREFIX and any(_folded(row[name] or "").startswith(word) for name in ids))
            or any(_has(row[name], word) for name in _TEXTS[kind])
            for word in words
        )

    if tx.connection.dialect.name == "postgresql":
        tx.execute(_NO_JIT)
    with closing(tx.scan(dict[str, Any], query)) as rows:
        return [row["id"] for row in islice(filter(matches, rows), limit)]


def is_in(text: str, value: Any) -> bool:
    """Return whether a search for `text` finds JSON data that SQL cannot read."""
    return all(_has(value, word) for word in _words(text))


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(_folded(text).split())) or [text]


def _has(value: Any, wanted: str) -> bool:
    if amount := _AMOUNT.fullmatch(wanted):  # A receipt's 35.50 or 35,50 is stored as 35.5.
        written = ".".join(amount.groups())
        shortest = written.rstrip("0")
        if not {written, shortest.rstrip("."), f"{shortest}0"}.isdisjoint(_texts_in(value)):
            return True
    found = (it for it in map(_folded, _texts_in(value)) if wanted in it)
    return any(len(wanted) >= _ID_PREFIX or any(wanted in part for part in _GENERATED_ID.split(it)) for it in found)


def _waits_at(text: str) -> ColumnElement[bool]:
    """Match the runs that wait in a node whose path has `text`."""
    is_there = DETAILS.selected_columns["node"].icontains(text, autoescape=True)
    return runs.c.id.in_(DETAILS.with_only_columns(waits.c.run_id).where(is_there).correlate(None))


def _may_have(tx: Tx, name: str, column: ColumnElement[Any], plain: str) -> ColumnElement[bool]:
    if name == "approved_by" and column is not approvals.c.approved_by:
        # One pass over the approvals, in place of a look-up for each effect.
        approved = select(approvals.c.effect_id).where(_may_have(tx, name, approvals.c.approved_by, plain))
        return effects.c.id.in_(approved)
    stored = type_coerce(column, Text)
    is_sqlite = tx.connection.dialect.name == "sqlite"  # Its LIKE ignores case, and `lower` would triple the time.
    return (stored.contains if is_sqlite else stored.icontains)(plain, autoescape=True)


def _texts_in(value: Any, *, is_nested: bool = False) -> Iterator[str]:
    """Yield the text and numbers in JSON data. The arguments' own names are left out, as every call has them."""
    if isinstance(value, dict):
        yield from value if is_nested else ()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item, is_nested=True)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    # `lower` gives a sigma another form at the end of a word.
    lower = unicodedata.normalize("NFC", text).lower().replace("\N{GREEK SMALL LETTER FINAL SIGMA}", "\u03c3")
    return lower.translate(_STRAIGHT)
