"""Looking for damage, in one moment of a database or a backup. Nothing is changed, so it can run beside traffic."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from sqlalchemy import (
    URL,
    ColumnElement,
    Connection,
    Select,
    Table,
    and_,
    case,
    exists,
    func,
    inspect,
    or_,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError

from counterfoil.core.approval import STANDING, ApprovalStatus
from counterfoil.core.effect import OPEN, EffectStatus
from counterfoil.core.errors import CounterfoilError, Unavailable, describe
from counterfoil.core.run import EVENTS_REMOVED, LIVE, QuestionStatus, WaitKind
from counterfoil.store import migrations, schema
from counterfoil.store.admin import backups, copy_rows, sessions
from counterfoil.store.admin.copy_rows import Report
from counterfoil.store.db import engines
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import (
    NO_RUN,
    BlobRecord,
    CheckpointRecord,
    approvals,
    checkpoints,
    effects,
    events,
    metadata,
    runs,
    status_in,
    threads,
)

Check = Callable[[Tx], Iterable[str]]
"""A function that yields a message for each fault that it finds."""

# Enough to see the kind of damage. One lost page can spoil thousands of rows.
_SHOWN = 10
_FETCHED = 32


@dataclass(frozen=True)
class Finding:
    check: str
    status: str
    """ok, failed or skipped."""
    details: list[str]


def examine(url: URL, of_payloads: Mapping[str, Check], report: Report) -> list[Finding]:
    """Run every check. `of_payloads` are further checks that read payloads, and so need the encryption keys."""

    def run(name: str, check: Callable[[], Iterable[str]]) -> Finding:
        report(name)
        found: list[str] = []
        try:
            with connection.begin_nested():  # An error would end PostgreSQL's whole transaction.
                found.extend(islice(check(), _SHOWN + 1))
        except DBAPIError as error:
            if error.connection_invalidated:
                raise
            found.append(f"It could not be read: {engines.cause_of(error)}.")
        except CounterfoilError as error:
            if error.code == "encryption_key_missing":
                return Finding(name, "skipped", [error.message])
            if error.code != "damaged" and not isinstance(error, Unavailable):
                raise
            found.append(error.message)
        return Finding(name, "failed" if found else "ok", [*found[:_SHOWN], *["And more."] * len(found[_SHOWN:])])

    def decrypting(check: Check) -> Iterator[str]:
        try:
            with sessions.decrypting(connection) as tx:
                yield from check(tx)
        except ValueError as error:
            yield f"The table {schema.vault.name} cannot be read: {describe(error)}"

    with sessions.reading(url) as connection:
        tx, mark = Tx(connection), sessions.required_mark(connection)
        findings = [run("schema", lambda: _schema(connection, mark)), run("storage", lambda: _storage(connection))]
        plain: dict[str, Check] = {"references": _references, "events": _events, "counters": _counters}
        plain |= {"runs": _runs, "ledger": _ledger} | ({"backup": _manifest} if mark.role == migrations.BACKUP else {})
        encrypted = {"payloads": _payloads, **of_payloads}
        if mark.revision != migrations.REVISIONS[-1]:
            return findings + [
                Finding(name, "skipped", ["It needs this release's schema."]) for name in plain | encrypted
            ]
        findings += [run(name, partial(check, tx)) for name, check in plain.items()]
        return findings + [run(name, partial(decrypting, check)) for name, check in encrypted.items()]


def _schema(connection: Connection, mark: migrations.Mark) -> Iterator[str]:
    try:
        mark.require_role(migrations.LIVE, migrations.BACKUP)
        mark.require_current()
    except CounterfoilError as error:
        yield error.message
        return
    found = inspect(connection)
    for table in metadata.sorted_tables:
        if not found.has_table(table.name):
            yield f"The table {table.name} is missing."
            continue
        for name in sorted({*table.c.keys()} - {it["name"] for it in found.get_columns(table.name)}):
            yield f"The column {table.name}.{name} is missing."
        for name in sorted(
            {str(it.name) for it in table.indexes} - {it["name"] for it in found.get_indexes(table.name)}
        ):
            yield f"The index {name} is missing."


def _storage(connection: Connection) -> Iterator[str]:
    if connection.dialect.name == "sqlite":
        yield from (it for it in connection.scalars(text(f"PRAGMA integrity_check({_SHOWN + 1})")).all() if it != "ok")
        return
    ours = "FROM pg_index WHERE indrelid::regclass::text = ANY(:tables)"
    tables = {"tables": list(metadata.tables)}
    for name in connection.scalars(text(f"SELECT indexrelid::regclass::text {ours} AND NOT indisvalid"), tables).all():
        yield f"The index {name} is not valid, so it enforces nothing."
    if connection.scalar(
        text("SELECT has_function_privilege(to_regprocedure('bt_index_check(regclass,bool)'), 'execute')")
    ):
        connection.execute(text(f"SELECT bt_index_check(indexrelid::regclass, true) {ours} AND indisvalid"), tables)
    # PostgreSQL has no check of its own for tables, but notices a bad page when it reads it.
    copy_rows.sums_of(connection)


def _each(tx: Tx, query: Select[*tuple[Any, ...]], message: str) -> Iterator[str]:
    return (message.format(*row) for row in tx.all(query.limit(_SHOWN + 1)))


def _references(tx: Tx) -> Iterator[str]:
    for table in metadata.sorted_tables:
        for key in sorted(table.foreign_keys, key=lambda it: it.parent.name):
            orphans = select(key.parent).where(key.parent.is_not(None), ~exists().where(key.column == key.parent))
            message = f"{table.name} refers to the row {{!r}} of {key.column.table.name}, which is missing."
            yield from _each(tx, orphans.distinct(), message)


def _of_thread(table: Table, aggregate: ColumnElement[Any]) -> ColumnElement[Any]:
    return func.coalesce(select(aggregate).where(table.c.thread_id == threads.c.id).scalar_subquery(), 0)


def _events(tx: Tx) -> Iterator[str]:
    count, last = _of_thread(events, func.count()), _of_thread(events, func.max(events.c.seq))
    first = _of_thread(events, func.max(case((events.c.kind == EVENTS_REMOVED, events.c.seq - 1)))) + 1
    broken = or_(count != threads.c.event_seq - first + 1, last != threads.c.event_seq)
    query = select(threads.c.name, first, threads.c.event_seq, count, last).where(broken)
    return _each(tx, query, "Thread {!r} should have the events {} to {}. It has {}, and the last is {}.")


def _counters(tx: Tx) -> Iterator[str]:
    for numbered, counter in ((checkpoints, threads.c.checkpoint_seq), (schema.stream, threads.c.part_seq)):
        last = _of_thread(numbered, func.max(numbered.c.seq))
        query = select(threads.c.name, counter, last).where(counter < last)
        yield from _each(tx, query, f"Thread {{!r}} has counted to {{}} in {numbered.name}, which holds number {{}}.")
    for table in metadata.sorted_tables if tx.connection.dialect.name == "postgresql" else ():
        if (serial := table.autoincrement_column) is not None:
            given = func.coalesce(func.pg_sequence_last_value(copy_rows.sequence_of(table)), 0)
            behind = select(func.max(serial)).having(func.max(serial) > given)
            yield from _each(
                tx, behind, f"The sequence of {table.name} is behind the id {{}}, so new rows would clash."
            )


def _runs(tx: Tx) -> Iterator[str]:
    is_last = and_(runs.c.thread_id == threads.c.id, runs.c.id == threads.c.last_run_id)
    query = select(threads.c.name).where(threads.c.last_run_id.is_not(None), ~exists().where(is_last))
    yield from _each(tx, query, "The last run of thread {!r} is missing.")
    query = select(runs.c.id).where(status_in(runs, LIVE), runs.c.undoing.is_(None), ~exists().where(is_last))
    yield from _each(tx, query, "Run {} has not ended, but is not the last of its thread.")
    has_state = exists().where(checkpoints.c.thread_id == runs.c.thread_id, checkpoints.c.id == runs.c.checkpoint_id)
    query = select(runs.c.id).where(runs.c.status == "waiting", runs.c.checkpoint_id.is_not(None), ~has_state)
    yield from _each(tx, query, "Run {} waits at a checkpoint that is missing.")
    for table, pending in ((approvals, ApprovalStatus.PENDING), (schema.questions, QuestionStatus.PENDING)):
        stale = select(runs.c.id).join_from(table, runs).where(table.c.status == pending, runs.c.status.not_in(LIVE))
        yield from _each(tx, stale, f"Run {{}} has ended, but has a pending row in {table.name}.")
    yield from _timers_and_signals(tx)


def _timers_and_signals(tx: Tx) -> Iterator[str]:
    waits, calls = schema.waits, schema.wait_calls
    is_pending = calls.c.status == schema.WaitCallStatus.PENDING
    has_call = exists().where(calls.c.id == waits.c.subject_id, is_pending)
    query = select(waits.c.run_id).where(waits.c.kind.in_([WaitKind.TIMER, WaitKind.SIGNAL]), ~has_call)
    yield from _each(tx, query, "Run {} waits for a timer or a signal that has no pending call.")
    is_sending = exists().where(effects.c.run_id == runs.c.id, status_in(effects, OPEN))
    is_stranded = (runs.c.status == "waiting", ~exists().where(waits.c.run_id == runs.c.id), ~is_sending)
    query = select(runs.c.id).join_from(calls, runs).where(is_pending, *is_stranded).distinct()
    yield from _each(tx, query, "Run {} waits for a timer or a signal, but nothing will wake it.")
    has_signal = exists().where(schema.signals.c.id == calls.c.signal_id)
    query = select(calls.c.run_id).where(calls.c.signal_id.is_not(None), ~has_signal)
    yield from _each(tx, query, "Run {} was given a signal that is missing.")


def _ledger(tx: Tx) -> Iterator[str]:
    joined = select(effects.c.id).join_from(effects, approvals)
    query = joined.where(effects.c.attempts > 0, approvals.c.status.in_(STANDING))
    yield from _each(tx, query, "Effect {} was sent, but its approval was not used.")
    query = joined.where(effects.c.attempts == 0, approvals.c.status == ApprovalStatus.USED)
    yield from _each(tx, query, "Effect {} was never sent, but its approval was used.")
    query = select(effects.c.id).where(status_in(effects, OPEN), effects.c.sent_at.is_(None))
    yield from _each(tx, query, "Effect {} is open, but has no time of sending.")
    query = select(effects.c.id).join_from(effects, runs)
    query = query.where(status_in(effects, [EffectStatus.PROPOSED]), runs.c.status.not_in(LIVE))
    yield from _each(tx, query, "Effect {} is still proposed, but its run has ended.")
    awaited = ((approvals, ["pending"]), (schema.questions, ["pending"]), (effects, ["unknown", "accepted"]))
    undo = effects.alias()
    is_undone = exists().where(
        undo.c.id == effects.c.undone_by, undo.c.undoes == effects.c.id, undo.c.state == "committed"
    )
    query = select(effects.c.id).where(effects.c.undone_by.is_not(None), effects.c.run_id != NO_RUN, ~is_undone)
    yield from _each(tx, query, "Effect {} is undone, but its undo is not on record as committed.")
    for subjects, statuses in awaited:
        has_wait = exists().where(
            schema.waits.c.subject_id == subjects.c.id,
            schema.waits.c.run_id == subjects.c.run_id,
            schema.waits.c.kind != WaitKind.STUCK_UNDO,
        )
        query = select(subjects.c.id).where(status_in(subjects, statuses) != has_wait)
        yield from _each(tx, query, f"The row {{}} of {subjects.name} disagrees with {schema.waits.name}.")
    if any(tx.first(select(it).limit(1)) for it in (effects.c.id, schema.spent_keys.c.digest)) and not tx.first(
        select(schema.vault.c.id)
    ):
        yield f"The table {schema.vault.name} is empty, so no business key would be recognised."


def _manifest(tx: Tx) -> Iterator[str]:
    for name in copy_rows.differences(copy_rows.sums_of(tx.connection), backups.manifest_of(tx.connection).sums):
        yield f"The table {name} no longer matches what was written."


def _payloads(tx: Tx) -> Iterator[str]:
    """Read every value, which decrypts and parses it, and report the tables in which that fails."""
    for table in metadata.sorted_tables:
        try:
            for _ in tx.scan(dict[str, Any], select(table), _FETCHED):
                pass
        except (ValueError, CounterfoilError) as error:
            yield f"A value in {table.name} cannot be read. {describe(error)}"


def states(tx: Tx) -> Iterator[tuple[str, Iterator[BlobRecord], Iterator[CheckpointRecord]]]:
    """Yield each thread's name, blobs and checkpoints."""
    for thread in tx.scan(dict[str, Any], select(threads.c.id, threads.c.name).where(threads.c.checkpoint_seq > 0)):
        blobs, saved = (select(it).where(it.c.thread_id == thread["id"]) for it in (schema.blobs, checkpoints))
        yield thread["name"], tx.scan(BlobRecord, blobs, _FETCHED), tx.scan(CheckpointRecord, saved, _FETCHED)
