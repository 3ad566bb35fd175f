"""Erasing a thread, a user or a tenant: finding the subject's data, and keeping a record of the erasure."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import Select, select

from counterfoil.core.erasure import Erasure, Kind
from counterfoil.core.errors import Conflict, Forbidden, NotFound
from counterfoil.core.principal import Principal, require_operator
from counterfoil.core.values import moment
from counterfoil.store.admin import erase_thread
from counterfoil.store.admin.erase_thread import Piece, Sweep, Terms, pseudonym
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.resources import api_keys, assistants
from counterfoil.store.runs import threads as thread_store
from counterfoil.store.runs.runs import new_id
from counterfoil.store.schema import (
    ErasureRecord,
    console_sessions,
    crons,
    early_completions,
    erasures,
    keys,
    memories,
    threads,
)

_SHOWN = 10
_THREADS = select(*threads.c["id", "starter", "erased_at"])


def erase(db: Database, kind: Kind, name: str, by: Principal, no_settings: bytes) -> Erasure:
    """Erase the subject. `no_settings` replaces each run's settings."""
    require_operator(by, "erase")
    if kind == "tenant" and name != by.tenant:
        raise Forbidden(f"Only an operator of the tenant {name!r} can erase it, and {by.id} is in {by.tenant!r}.")
    if kind == "thread" and not db.read(partial(_threads_of, kind=kind, name=name, tenant=by.tenant)):
        raise NotFound(f"There is no thread {name!r}. Check the name, the tenant and the database.")
    record = db.write(partial(_begin, kind=kind, name=name, by=by))
    terms = Terms(record.id, by, lambda id: kind == "tenant" or (kind, name) == ("user", id), no_settings)
    user = name if kind == "user" else None
    if kind != "thread":  # First, or a cron or a key could go on making threads.
        _work_off(db, _access_of(by.tenant, user, terms))
    in_doubt: list[str] = []
    for thread in db.read(partial(_threads_left, kind=kind, name=name, record=record, terms=terms)):
        held_by, pieces = db.write(partial(_withdraw_unless_in_doubt, thread_id=thread, terms=terms))
        in_doubt += held_by
        _work_off(db, pieces, thread)
    if kind != "thread":
        written_by = [] if user is None else [memories.c.written_by == user]
        _work_off(db, [Sweep(memories, memories.c.tenant == by.tenant, *written_by)])
        sent_by = [] if user is None else [early_completions.c.completed_by == user]
        _work_off(db, [Sweep(early_completions, early_completions.c.tenant == by.tenant, *sent_by)])
    db.scrub()
    if in_doubt:
        raise Conflict(
            f"The erasure is not complete. Nobody knows yet whether these effects happened, so their threads were left "
            f"as they are: {', '.join(in_doubt[:_SHOWN])}{' and more' * (len(in_doubt) > _SHOWN)}. Resolve them, or "
            "wait for their outcome, and erase again.",
            code="effects_open",
        )
    return _shown(db.write(lambda tx: tx.update(erasures, record.id, finished_at=tx.now)))


def listing(tx: Tx, tenant: str, limit: int) -> list[Erasure]:
    """Return the tenant's erasures, newest first."""
    query = select(erasures).where(erasures.c.tenant == tenant).order_by(erasures.c.started_at.desc())
    return [_shown(row) for row in tx.records(ErasureRecord, query.limit(limit))]


def _shown(row: ErasureRecord) -> Erasure:
    times = moment(row.started_at), moment(row.finished_at) if row.finished_at else None
    return Erasure(row.id, row.kind, row.subject, row.erased_by, row.threads, *times)


def _begin(tx: Tx, kind: Kind, name: str, by: Principal) -> ErasureRecord:
    """Record a new erasure, or return the subject's unfinished one."""
    subject = name if kind == "tenant" else pseudonym(tx, by.tenant, kind, name)
    same = {"tenant": by.tenant, "kind": kind, "subject": subject}
    unfinished = tx.record(ErasureRecord, select(erasures).filter_by(**same, finished_at=None))
    return unfinished or tx.insert(erasures, id=new_id(), **same, erased_by=by.id, threads=0, started_at=tx.now)


def _threads_of(tx: Tx, kind: Kind, name: str, tenant: str) -> Sequence[Row]:
    """Return the subject's threads, even deleted or erased ones, and their copies, which hold the same text."""
    ours = _THREADS.where(threads.c.tenant == tenant)
    if kind == "tenant":
        return tx.all(ours)
    names = [name, pseudonym(tx, tenant, kind, name)]
    queries: list[Select[tuple[int]]] = [ours.where(threads.c.starter.in_(names))]
    if kind == "thread":  # Each of these has an index.
        named = ours.where(threads.c.name.in_(names))
        queries = [named.where(threads.c.deleted_at.is_(None)), named.where(threads.c.deleted_at.is_not(None))]
    found = {row.id: row for query in queries for row in tx.all(query)}
    copies = tx.all(ours.add_columns(threads.c.ancestors).where(threads.c.ancestors.is_not(None)))
    return list(({row.id: row for row in copies if not found.keys().isdisjoint(row.ancestors)} | found).values())


def _threads_left(tx: Tx, kind: Kind, name: str, record: ErasureRecord, terms: Terms) -> list[int]:
    def is_done(thread: Row) -> bool:
        is_recent = (thread.erased_at or 0) >= record.started_at
        return bool(is_recent and terms.person(tx, thread.starter) == thread.starter)

    return sorted(thread.id for thread in _threads_of(tx, kind, name, record.tenant) if not is_done(thread))


def _withdraw_unless_in_doubt(tx: Tx, thread_id: int, terms: Terms) -> tuple[list[str], list[Piece]]:
    if held_by := erase_thread.open_effects(tx, thread_id):
        return held_by, []
    thread_store.withdraw(tx, thread_id, terms.by)
    return [], erase_thread.plan(tx, thread_id, terms)


def _work_off(db: Database, pieces: list[Piece], thread_id: int | None = None) -> None:
    at = 0
    while at < len(pieces):
        at = db.write_and_rest(partial(erase_thread.advance, pieces=pieces, at=at, thread_id=thread_id))


def _access_of(tenant: str, user: str | None, terms: Terms) -> list[Piece]:
    """Return the work that removes a user's keys, sessions, crons and assistants, or with no user the tenant's."""

    def revoke_keys(tx: Tx) -> int:
        """Revoke the keys without deleting them, since a server whose database has no keys asks for none."""
        theirs = [key for key in api_keys.listing(tx, tenant) if user in (None, key.user)]
        for key in theirs:
            api_keys.revoke(tx, key.id)
            tx.change(keys, key.id, user=terms.person(tx, key.user))
        return len(theirs)

    def delete_assistants(tx: Tx) -> int:
        theirs = [assistant for assistant in assistants.of_tenant(tx, tenant) if user in (None, assistant.creator)]
        for assistant in theirs:
            assistants.delete(tx, assistant)
        return len(theirs)

    made_by = [] if user is None else [crons.c.creator == user]
    held_by = [] if user is None else [console_sessions.c.user == user]
    sessions = Sweep(console_sessions, console_sessions.c.tenant == tenant, *held_by)
    return [revoke_keys, sessions, Sweep(crons, crons.c.tenant == tenant, *made_by), delete_assistants]
