"""A record that is made in Python must be the one that the database would have given."""

from contextlib import closing, suppress

import pytest
from sqlalchemy import bindparam, select

from counterfoil import App
from counterfoil.core.run import RunStatus
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund

RUNS = schema.runs
RENAME = Prepared(RUNS.update().where(RUNS.c.id == bindparam("which")))


def stored(tx, table, record):
    key = [column == getattr(record, column.name) for column in table.primary_key]
    return tx.record(table.record, select(table).where(*key))


@pytest.fixture
def run_id(db):
    with App(agent([]), db) as app:
        return app.start(HELLO).id


@pytest.fixture
def database(db):
    with closing(Database(engines.parse(db), 10)) as database:
        yield database


def test_the_records_of_an_approved_effect_are_as_stored(db, service, monkeypatch):
    pairs = []

    def comparing(write):
        def compare(tx, table, /, *id, **values):
            record = write(tx, table, *id, **values)
            pairs.append((record, stored(tx, table, record)))
            return record

        return compare

    for name in ("insert", "update"):
        monkeypatch.setattr(Tx, name, comparing(getattr(Tx, name)))
    with App(agent([make_refund(service, approve=True)], call("refund", order="Ä\x00", cents=5)), db) as app:
        app.approve(app.start(HELLO).approvals[0].id)

    assert {type(made) for made, _ in pairs} >= {schema.RunRecord, schema.EffectRecord, schema.ApprovalRecord}
    assert [repr(made) for made, _ in pairs] == [repr(read) for _, read in pairs]  # Which also tells 1 from 1.0.


def test_values_come_back_as_the_database_gives_them(database, run_id):
    def work(tx):
        tx.get(RUNS, run_id, lock=True)
        made = tx.update(RUNS, run_id, status="failed", graph=RunStatus.FAILED, updated_at=1, forked_from={1: (2,)})
        return made, stored(tx, RUNS, made)

    made, read = database.write(work)

    assert repr(made) == repr(read)


def test_a_held_record_is_read_again_after_any_other_write(database, run_id):
    def undone(tx):
        with suppress(ZeroDivisionError), tx.connection.begin_nested():
            tx.update(RUNS, run_id, graph="undone")
            raise ZeroDivisionError

    writes = [
        lambda tx: tx.change(RUNS, run_id, graph="a"),
        lambda tx: tx.execute(RENAME, which=run_id, graph="b"),
        lambda tx: tx.count_changed(RENAME, which=run_id, graph="c"),
        lambda tx: tx.execute(RUNS.update().values(graph="d")),
        lambda tx: tx.all(RUNS.update().values(graph="e").returning(RUNS.c.id)),
        lambda tx: tx.all(Prepared(RUNS.update().values(graph="f").returning(RUNS.c.id))),
        lambda tx: tx.connection.exec_driver_sql("UPDATE cf_runs SET graph = 'g'"),
        undone,
    ]

    def after(tx, write):
        tx.get(RUNS, run_id, lock=True)
        write(tx)
        return tx.get(RUNS, run_id).graph

    assert database.write(lambda tx: "".join(after(tx, write) for write in writes)) == "abcdefgg"


def test_no_write_reaches_another_table():
    """Or a read of that table could wrongly be made ahead of it."""
    keys = [key for table in schema.metadata.sorted_tables for key in table.foreign_keys]

    assert keys
    assert not [key for key in keys if key.ondelete or key.onupdate]
