"""Notifications between processes, and a URL that has to reach libpq as it was written."""

import pytest

from counterfoil.store.db import engines, notify
from counterfoil.store.db.database import Database
from tests.support.postgres import SPACED
from tests.support.service import eventually


@pytest.mark.parametrize("query", ["", SPACED])
def test_a_listener_hears_another_process(postgres_db, query, request):
    db, heard = Database(engines.parse(postgres_db + query), lease=30), []
    request.addfinalizer(db.close)
    request.addfinalizer(notify.Notifications(db, lambda *subjects: heard.append(subjects)).close)

    eventually(lambda: notify.send(db, [7, notify.WORK]) or heard)

    assert heard[0] == (7, notify.WORK)


def test_a_direct_connection_gets_the_urls_settings(postgres_db):
    with engines.connect_directly(engines.parse(postgres_db + SPACED)) as connection:
        shown = [connection.execute(f"SHOW {it}").fetchone()[0] for it in ("work_mem", "application_name")]

    assert shown == ["5MB", "a b+c"]


def test_two_listeners_hear_each_other_and_not_themselves_even_after_a_cut(postgres, postgres_db, request):
    db, heard = Database(engines.parse(postgres_db), lease=30), (set(), set())
    request.addfinalizer(db.close)
    first, second = (notify.Notifications(db, lambda *subjects, it=it: it.update(subjects)) for it in heard)
    request.addfinalizer(first.close)
    request.addfinalizer(second.close)

    eventually(lambda: first.tell(["a"]) or second.tell(["b"]) or all(heard))
    first.tell(many := range(10**18, 10**18 + 1000))  # More than one payload holds.
    eventually(lambda: heard[1] == {"a", *many})
    postgres.cut_connections()
    eventually(lambda: second.tell(["again"]) or "again" in heard[0])

    assert heard == ({"b", "again"}, {"a", *many})
