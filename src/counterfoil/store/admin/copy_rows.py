"""Copying every table's rows in constant memory, as they are stored, so that encrypted values stay encrypted."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ormsgpack
from sqlalchemy import (
    Connection,
    Table,
    TableClause,
    TypeDecorator,
    column,
    func,
    inspect,
    literal,
    null,
    select,
    table,
)
from sqlalchemy.exc import IntegrityError

from counterfoil.core.errors import Conflict, InvalidInput
from counterfoil.store import migrations, schema
from counterfoil.store.admin import sessions
from counterfoil.store.db import engines
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.migrations import ARRIVING, LIVE
from counterfoil.store.schema import metadata

Report = Callable[[str], object]
"""A function that is called with each step as it begins."""
Sums = dict[str, list[int]]
"""By table, the number of rows and a checksum that does not depend on their order."""

# One row can be as large as a run's input.
_FETCHED = 32
_BATCH_BYTES, _BATCH_ROWS = 2 << 20, 2000
# What merely opening a database, or serving it, leaves there.
_NO_DATA = (schema.vault, schema.workers, schema.endpoints, schema.channels, schema.settings, schema.embedders)


def _as_stored(of: Table) -> TableClause:
    kinds = {it.name: it.type.impl_instance if isinstance(it.type, TypeDecorator) else it.type for it in of.c}
    return table(of.name, *(column(name, kind) for name, kind in kinds.items()))


def _batches(source: Connection, of: Table, sums: Sums) -> Iterator[Sequence[Row]]:
    batch, size, total = [], 0, sums.setdefault(of.name, [0, 0])
    derived = schema.derived_in(of)
    columns = [null().label(it.name) if it.name in derived else it for it in _as_stored(of).c]
    with engines.explaining(source.engine.url):
        for row in source.execute(select(*columns).execution_options(yield_per=_FETCHED)):
            packed = ormsgpack.packb(tuple(row))
            total[:] = total[0] + 1, (total[1] + zlib.crc32(packed)) % 2**63
            batch.append(row)
            size += len(packed)
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_ROWS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def sums_of(source: Connection, tables: Iterable[Table] | None = None) -> Sums:
    sums: Sums = {}
    for of in metadata.sorted_tables if tables is None else tables:
        for _ in _batches(source, of, sums):
            pass
    return sums


def last_change(source: Connection) -> float:
    """Return the time of the database's last event. The database had got at least that far."""
    return source.scalar(select(func.max(schema.events.c.at))) or Tx(source).now


def differences(found: Sums, expected: Sums) -> list[str]:
    return [name for name in sorted({*found, *expected}) if found.get(name) != expected.get(name)]


def transfer(source: Connection, target: Connection, report: Report) -> Sums:
    """Copy all tables into a database that has none of them. Return the checksums of what was read."""
    sums: Sums = {}
    metadata.create_all(target, checkfirst=False)
    for of in metadata.sorted_tables:
        report(of.name)
        insert = _as_stored(of).insert()
        for batch in _batches(source, of, sums):
            with engines.explaining(target.engine.url), _blaming(source, of):
                target.execute(insert, [row._asdict() for row in batch])
        if (serial := of.autoincrement_column) is not None and target.dialect.name == "postgresql":
            target.execute(select(func.setval(sequence_of(of), func.max(serial))))
    return sums


@contextmanager
def _blaming(source: Connection, of: Table) -> Iterator[None]:
    """Report a row that breaks a constraint as damage in the source database."""
    try:
        yield
    except IntegrityError as error:
        raise InvalidInput(
            f"{sessions.name_of(source.engine.url)} is damaged: a row of {of.name} cannot be copied "
            f"({engines.cause_of(error)}). Run `counterfoil db check` on it. Nothing was changed.",
            code="damaged",
        ) from error


def sequence_of(of: Table) -> Any:
    assert of.autoincrement_column is not None
    return func.pg_get_serial_sequence(of.name, of.autoincrement_column.name)


def make_room(target: Connection, leftover: str | None = None) -> None:
    """Drop our tables if they hold nothing, or only an unfinished copy whose token begins with `leftover`."""
    if target.dialect.name == "postgresql" and target.scalar(select(func.getdatabaseencoding())) != "UTF8":
        raise InvalidInput(
            f"The database {sessions.name_of(target.engine.url)} cannot hold all text. Create one with "
            "`ENCODING 'UTF8' TEMPLATE template0`. Nothing was changed."
        )
    if (mark := migrations.mark_of(target)) is None:
        return
    present = [it for it in metadata.sorted_tables if inspect(target).has_table(it.name)]
    if target.dialect.name == "postgresql":
        target.exec_driver_sql(f"LOCK TABLE {', '.join(it.name for it in present)}")
    if not (leftover and mark.role == ARRIVING and mark.token.startswith(leftover)):
        kept = (it for it in present if it not in _NO_DATA)
        if mark.role != LIVE or any(target.scalar(select(literal(1)).select_from(it).limit(1)) for it in kept):
            raise Conflict(
                f"The database {sessions.name_of(target.engine.url)} already holds data, which is never written over. "
                "Name a new file or an empty database. Nothing was changed.",
                code="not_empty",
            )
        mark.require_known()
        sessions.require_no_workers(target)
    metadata.drop_all(target, present, checkfirst=False)


def release_holds(target: Connection) -> None:
    """Clear a copy's leases, queue entries and workers. The processes and the queue belong to the original."""
    threads, runs, effects = schema.threads, schema.runs, schema.effects
    held = threads.update().where(threads.c.holder.is_not(None))
    target.execute(held.values(holder=None, lease_until=None, epoch=threads.c.epoch + 1))
    target.execute(runs.update().where(runs.c.ticket.is_not(None)).values(ticket=None))
    target.execute(effects.update().where(effects.c.sender.is_not(None)).values(sender_until=0))
    target.execute(schema.workers.delete())
