"""Decisions that 0.1.0 kept only as events are on their approvals, and in their makers' lists, after the upgrade."""

import json
from pathlib import Path

import pytest
from sqlalchemy import create_engine, text

from counterfoil import Principal
from counterfoil.runtime import views
from counterfoil.store.db import engines
from counterfoil.store.runs import queries
from tests.keeping.released.desk import STAFF
from tests.keeping.released.load import DATABASES, loaded
from tests.store.marked import opened

KEPT = Path(__file__).parents[2] / "keeping/released/0.1.0"
EVENT = """INSERT INTO cf_events (thread_id, seq, run_id, kind, data, at)
SELECT id, event_seq, :run_id, :kind, :data, :at FROM cf_threads WHERE id = :thread_id"""


def sign_and_reject(db):
    """The kept databases have no decided approval, so this adds the events that 0.1.0 writes for one."""
    engine = create_engine(engines.parse(db))
    with engine.begin() as connection:
        row = connection.execute(text("SELECT id, thread_id, run_id, created_at FROM cf_approvals")).one()
        for later, (kind, by) in enumerate((("signed", "Bob"), ("signed", "carol"), ("rejected", "Bob")), 1):
            data = json.dumps({"approval": row.id, "by": by, "role": "finance", "reason": f"Reason {later}"})
            event = {**row._asdict(), "kind": f"approval.{kind}", "data": data, "at": row.created_at + later}
            connection.execute(text("UPDATE cf_threads SET event_seq = event_seq + 1 WHERE id = :thread_id"), event)
            connection.execute(text(EVENT), event)
    engine.dispose()


@pytest.mark.parametrize("name", DATABASES)
def test_they_are_listed_with_their_reasons(request, name):
    db, _ = loaded(request, KEPT, name)
    sign_and_reject(db)

    def decided_by(tx, person):
        by, options = Principal(person, STAFF.tenant, {"finance"}), {"status": None, "thread": None, "limit": 9}
        return views.approvals_for(
            tx, queries.listing(tx, queries.ApprovalDetails, by, decided_by=person, **options), by
        )

    with opened(db) as database:
        [bobs], [carols], daves = database.read(lambda tx: [decided_by(tx, it) for it in ("bob", "carol", "dave")])

    assert (bobs, daves) == (carols, [])
    assert [(it.by, it.via, it.kind, it.reason) for it in bobs.decisions] == [
        ("Bob", None, "approved", "Reason 1"),
        ("carol", None, "approved", "Reason 2"),
        ("Bob", None, "rejected", "Reason 3"),
    ]
