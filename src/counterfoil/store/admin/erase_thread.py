"""Erasing one thread, a few hundred rows to a transaction. `erasure` decides which threads.

The thread is deleted first, so that nothing more is written to it, and loses its name and its starter last, so that
it is found again after a kill. Every piece of the work is safe to do twice.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Table, bindparam, select, tuple_

from counterfoil.core.erasure import ERASED, GONE
from counterfoil.core.principal import Principal
from counterfoil.core.values import digest
from counterfoil.core.vouching import folded
from counterfoil.store import schema
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.effects import stubs
from counterfoil.store.runs import runs as run_store
from counterfoil.store.runs import thread_search, threads
from counterfoil.store.schema import IS_IN_DOUBT, approvals, effects, events, runs
from counterfoil.store.streams import outbox

ROWS = 500
_PSEUDONYM = re.compile(rf"{ERASED}-[0-9a-f]{{32}}")
# Of an event or a webhook: ids, counts, and names from the code. Whatever else it has, now or later, is erased.
_KEPT = {
    *("approval", "checkpoint", "effect", "leg", "parent", "question", "run_id", "site", "policy_hash", "schema_hash"),
    *("attempt", "error_count", "step", "status", "same_as", "undone_by", "doubtful", "rest_of_node", "replaces"),
    *("contract", "graph", "name", "node", "role", "tenant", "type", "version"),
}

Piece = Callable[[Tx], int]
"""One part of an erasure, as a function that returns how many rows it changed."""


def pseudonym(tx: Tx, tenant: str, kind: str, name: str) -> str:
    return name if _PSEUDONYM.fullmatch(name) else f"{ERASED}-{tx.encryption.digest(digest(tenant, kind, name))[:32]}"


@dataclass(frozen=True)
class Terms:
    erasure_id: str
    by: Principal
    forgets: Callable[[str], bool]
    """Returns whether a user's id is to be replaced by a pseudonym too."""
    no_settings: bytes

    def person(self, tx: Tx, id: str | None) -> str | None:
        return pseudonym(tx, self.by.tenant, "user", id) if id is not None and self.forgets(id) else id


def open_effects(tx: Tx, thread_id: int) -> list[str]:
    """Return the effects that may have been sent. Their arguments are all that a lookup or a person can go by."""
    tx.lock(thread_id)
    query = select(effects.c.id).where(effects.c.thread_id == thread_id, IS_IN_DOUBT)
    return [row.id for row in tx.all(query)]


class Sweep:
    """A piece that deletes rows, and has to be done again for as long as it finds a full batch."""

    def __init__(self, table: Table, *where: ColumnElement[bool]) -> None:
        key = list(table.primary_key)
        self._statement = table.delete().where(tuple_(*key).in_(select(*key).where(*where).limit(ROWS)))

    def __call__(self, tx: Tx) -> int:
        return tx.count_changed(self._statement)


def advance(tx: Tx, pieces: list[Piece], at: int, thread_id: int | None) -> int:
    """Run one transaction's share of the pieces. Return the index at which the next transaction begins."""
    if thread_id is not None:
        tx.lock(thread_id)
    changed = 0
    while at < len(pieces) and changed < ROWS:
        count = pieces[at](tx)
        changed += count
        at += not (isinstance(pieces[at], Sweep) and count == ROWS)
    return at


def plan(tx: Tx, thread_id: int, terms: Terms) -> list[Piece]:
    """Return the pieces of work that erase a thread, which must have been withdrawn already."""

    def in_batches(table: Table, redact: Callable[[Tx, Row, Terms], dict[str, Any]]) -> Iterator[Piece]:
        ids = [row.id for row in tx.all(select(table.c.id).where(table.c.thread_id == thread_id))]
        for start in range(0, len(ids), ROWS):
            yield partial(_redact, table=table, ids=ids[start : start + ROWS], redact=redact, terms=terms)

    last = tx.lock(thread_id).event_seq
    return [
        *(
            Sweep(table, table.c.thread_id == thread_id)
            for table in (*threads.DISPOSABLE, schema.calls, schema.children)
        ),
        Sweep(schema.memories, schema.memories.c.written_in == thread_id),
        Sweep(schema.outbox, schema.outbox.c.thread_id == thread_id, schema.outbox.c.kind == outbox.SDK_RUN_CLOSED),
        *in_batches(schema.outbox, _webhook),
        *in_batches(runs, _run),
        *in_batches(approvals, _approval),
        *in_batches(effects, _effect),
        *(partial(_redact_events, thread_id=thread_id, terms=terms, after=seq) for seq in range(0, last, ROWS)),
        partial(_finish, thread_id=thread_id, terms=terms, after=last),
    ]


def _redact(
    tx: Tx, table: Table, ids: list[str], redact: Callable[[Tx, Row, Terms], dict[str, Any]], terms: Terms
) -> int:
    needed = (column for column in table.c if column.name not in ("input", "arguments", "result", "packed_result"))
    for row in tx.all(select(*needed).where(table.c.id.in_(ids))):
        tx.change(table, row.id, **redact(tx, row, terms))
    return len(ids)


def _data(tx: Tx, data: dict[str, Any], terms: Terms) -> dict[str, Any]:
    kept = {name: value if name in _KEPT else None for name, value in data.items()}
    return kept | _people(tx, data, terms)


def _people(tx: Tx, data: dict[str, Any], terms: Terms) -> dict[str, Any]:
    return {name: terms.person(tx, data[name]) for name in ("by", "via") if name in data}


def _webhook(tx: Tx, row: Row, terms: Terms) -> dict[str, Any]:
    """Redact a webhook. It is still sent, since the operator may be waiting to hear that a run has ended."""
    if row.subject_id is not None:  # A notice holds only that id.
        return {"data": {}}
    name = pseudonym(tx, terms.by.tenant, "thread", row.data["thread"])
    return {"data": _data(tx, row.data, terms) | {"thread": name}}


def _run(tx: Tx, run: Row, terms: Terms) -> dict[str, Any]:
    tx.execute(schema.spending.delete().filter_by(tenant=run.tenant, account=run.id))
    made_it = run.request_digest is not None  # Then its request, should it come again, has to be recognised.
    request_id = run.request_id if run.request_digest == ERASED else None
    return {
        **dict.fromkeys(("input", "request", "base_id", "leg_id", "checkpoint_id", "traceparent", "models")),
        "settings": terms.no_settings,
        "requester": terms.person(tx, run.requester),
        "request_id": request_id or (run_store.erased_request(tx, run.tenant, run.request_id) if made_it else None),
        "request_digest": ERASED if made_it else None,
        "error": run.error and {"code": ERASED, "message": GONE},
    }


def _approval(tx: Tx, approval: Row, terms: Terms) -> dict[str, Any]:
    decisions = [it | _people(tx, it, terms) | {"reason": None} for it in approval.decisions or ()]
    for was, now in zip(approval.decisions or (), decisions, strict=True):
        listed = schema.deciders.update().filter_by(approval_id=approval.id, person=folded(was["by"]))
        tx.execute(listed.values(person=folded(now["by"])))
    return {
        "decisions": decisions or None,
        "why": GONE,
        "already_sent": [],
        "reason": None,
        "former_arguments": None,
        "former_summary": None,
        "void_reason": None,
        "fingerprint": ERASED,
        **{name: terms.person(tx, getattr(approval, name)) for name in ("requester", "decided_by")},
        "approved_by": [terms.person(tx, id) for id in approval.approved_by],
    }


def _effect(tx: Tx, effect: Row, terms: Terms) -> dict[str, Any]:
    return stubs.without_text(effect.ending, effect.erased_at or tx.now)


def _redact_events(tx: Tx, thread_id: int, terms: Terms, after: int, count: int = ROWS) -> int:
    ours = events.c.thread_id == thread_id
    query = select(*events.c["seq", "data"]).where(ours, events.c.seq > after, events.c.seq <= after + count)
    rows = tx.all(query.where(events.c.kind != "thread.erased"))
    changed = [{"_seq": row.seq, "data": data} for row in rows if (data := _data(tx, row.data, terms)) != row.data]
    if changed:
        tx.connection.execute(events.update().where(ours, events.c.seq == bindparam("_seq")), changed)
    return len(rows)


def _finish(tx: Tx, thread_id: int, terms: Terms, after: int) -> int:
    thread = tx.lock(thread_id)
    _redact_events(tx, thread_id, terms, after, thread.event_seq - after)  # Such as that of a late receipt.
    thread_search.set_metadata(tx, tx.get(schema.threads, thread_id), None)
    thread.name = pseudonym(tx, thread.tenant, "thread", thread.name)
    thread.starter = terms.person(tx, thread.starter) or thread.starter
    if tx.get(schema.threads, thread_id).erased_at is None:
        tx.emit(thread_id, None, "thread.erased", by=terms.by.id, erasure=terms.erasure_id)
        record = schema.erasures
        tx.execute(record.update().where(record.c.id == terms.erasure_id).values(threads=record.c.threads + 1))
    tx.change(schema.threads, thread_id, erased_at=tx.now)
    return 1
