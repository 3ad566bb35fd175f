"""Statements that skip SQLAlchemy's execution must behave as if they had not."""

from contextlib import closing

import pytest
from sqlalchemy import bindparam, select
from sqlalchemy.exc import IntegrityError

from counterfoil import App
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.db.prepared import Prepared
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund


@pytest.fixture
def used(db, service):
    with App(agent([make_refund(service)], call("refund", order="Ä\x00", cents=5)), db) as app:
        app.start(HELLO)
    with closing(Database(engines.parse(db), 10)) as database:
        yield database


def test_every_table_reads_the_same_either_way(used):
    def both(tx, table):
        query = select(table).order_by(*table.primary_key)
        return [[row._asdict() for row in tx.all(it)] for it in (query, Prepared(query))]

    read = used.read(lambda tx: {table.name: both(tx, table) for table in schema.metadata.sorted_tables})

    assert read["cf_effects"][1][0]["arguments"] == {"order": "Ä\x00", "cents": 5}
    for usual, prepared in read.values():
        assert repr(prepared) == repr(usual)  # Which also tells True from 1.


def test_errors_are_sqlalchemys_and_the_connection_outlives_them(used):
    event = used.read(lambda tx: tx.first(select(schema.events)))._asdict()

    with pytest.raises(IntegrityError):
        used.write(lambda tx: tx.append(schema.events, [event | {"seq": 1000}, event]))

    assert used.write(lambda tx: tx.first(select(schema.events).where(schema.events.c.seq == 1000))) is None


def test_what_it_cannot_do_is_in_no_table_and_is_refused(used):
    assert not [
        column for table in schema.metadata.sorted_tables for column in table.c if column.default or column.onupdate
    ]
    query = Prepared(select(schema.runs).where(schema.runs.c.id.in_(bindparam("ids", expanding=True))))
    with pytest.raises(AssertionError, match="expanding"):
        used.read(lambda tx: tx.all(query, ids=["a"]))
