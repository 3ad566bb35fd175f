"""Journals that are due at once share a transaction, and none of them holds up or fails the others."""

import time
from contextlib import ExitStack, closing
from decimal import Decimal

import psycopg
import pytest

from counterfoil import Principal
from counterfoil.core.errors import LeaseLost, Unavailable
from counterfoil.core.stream import Part
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.runs import heartbeat, runs
from counterfoil.store.runs.heartbeat import Heartbeat
from counterfoil.store.runs.journal import Journal, commit_together
from counterfoil.store.streams import stream_parts
from tests.support.service import eventually
from tests.support.wire import Wire

ANN = Principal("ann")
HOUR = 3600


def opened(url):
    return closing(Database(engines.parse(url), HOUR))


def claims(database, count):
    def claim(tx, name):
        thread = runs.open_thread(tx, ANN, name)
        run = runs.accept(tx, thread, runs.Request(ANN, name, "default", None, "", None, b""))
        return thread, runs.claim(tx, run, runs.Owner("here", HOUR, lambda _: False)).id

    return database.write(lambda tx: [claim(tx, str(number)) for number in range(count)])


def three_with_a_part(database):
    """Nothing commits these but the test."""
    journals = [Journal(database, *claim, HOUR, lambda *_: None) for claim in claims(database, 3)]
    for journal in journals:
        with journal.adding() as batch:
            batch.parts.append(Part("run", "custom", b"1"))
    return journals


def rows(journals):
    return [len(it.db.read(lambda tx, it=it: stream_parts.page(tx, it.thread_id, 0))) for it in journals]


def sizes_of_commits(database):
    sizes = []
    database.on_commit.append(lambda tx: sizes.append(len(tx.locked_threads)))
    return sizes


@pytest.fixture
def database(db):
    with opened(db) as database:
        yield database


def test_tokens_that_come_at_different_moments_are_stored_together(database, monkeypatch):
    monkeypatch.setattr(heartbeat, "_LONGEST_BEAT", HOUR)
    with closing(Heartbeat(database, HOUR)) as beating, ExitStack() as stack:
        journals = [stack.enter_context(beating.journal(*claim)) for claim in claims(database, 3)]
        sizes = sizes_of_commits(database)
        for journal in journals:
            journal.hand_over = lambda *_: True

        def stream_until_all_share_a_commit():
            for journal in journals:
                journal.add_token("run", "messages", b"1", is_first=False)
                eventually(lambda journal=journal: rows([journal]) != [0])
            eventually(lambda: not any(it.pending for it in journals))
            sizes.clear()
            for journal in journals:
                journal.add_token("run", "messages", b"2", is_first=False)
                time.sleep(0.03)
            eventually(lambda: sum(sizes) >= 3)
            return sizes == [3]

        eventually(stream_until_all_share_a_commit)


def test_leases_are_renewed_together(database, monkeypatch):
    monkeypatch.setattr(heartbeat, "_LONGEST_BEAT", 0.05)
    with closing(Heartbeat(database, HOUR)) as beating, ExitStack() as stack:
        threads = [stack.enter_context(beating.journal(*claim)).thread_id for claim in claims(database, 3)]

        def leases():
            return [database.write(lambda tx, id=id: tx.lock(id).lease_until) for id in threads]

        before, sizes = leases(), sizes_of_commits(database)

        eventually(lambda: 3 in sizes)
        eventually(lambda: all(now > then for now, then in zip(leases(), before, strict=True)))


def test_one_that_has_lost_its_lease_writes_nothing(database):
    journals = three_with_a_part(database)
    database.write(lambda tx: runs.release(tx.lock(journals[1].thread_id)))

    assert commit_together(database, journals) == [journals[1]]

    with pytest.raises(LeaseLost):
        journals[1].flush()
    assert rows(journals) == [1, 0, 1]


def test_one_that_is_held_keeps_its_batch(database):
    journals = three_with_a_part(database)
    journals[1]._held_until = time.monotonic() + HOUR

    assert commit_together(database, journals) == [journals[1]]

    assert rows(journals) == [1, 0, 1]
    assert len(journals[1].pending) == 1


def test_one_that_cannot_be_saved_leaves_each_to_commit_alone(database):
    journals = three_with_a_part(database)
    with journals[1].adding() as batch:
        batch.events.append(("gate.failed", {}))

    assert commit_together(database, journals) == journals

    journals[0].flush()
    journals[2].flush()
    with pytest.raises(KeyError):
        journals[1].flush()
    assert rows(journals) == [1, 0, 1]


def test_one_whose_row_the_database_refuses_breaks_no_other(database):
    journals = three_with_a_part(database)
    with journals[1].adding() as batch:
        batch.parts.append(Part("run", Decimal(1) if database.path else "\0", b"1"))

    assert commit_together(database, journals) == journals

    journals[0].flush()
    journals[2].flush()
    with pytest.raises(Unavailable):
        journals[1].flush()
    assert rows(journals) == [1, 0, 1]


def test_parts_that_landed_are_not_put_back_when_the_next_try_fails(postgres_db):
    with Wire(postgres_db) as wire, opened(wire.url) as database, psycopg.connect(postgres_db) as other:
        journals = three_with_a_part(database)
        with journals[1].adding() as batch:
            batch.events.append(("gate.failed", {}))
        other.execute("SELECT FROM cf_threads WHERE id = %s FOR UPDATE", [journals[1].thread_id])  # For the first try.
        wire.cut_commit(lambda: other.rollback() or True)

        assert commit_together(database, journals) == journals

        journals[0].flush()
        journals[2].flush()
        assert rows(journals) == [1, 0, 1]


def test_a_thread_that_is_locked_is_not_waited_for(postgres_db):
    with opened(postgres_db) as database:
        journals = three_with_a_part(database)
        with psycopg.connect(postgres_db) as other:
            other.execute("SELECT FROM cf_threads WHERE id = %s FOR UPDATE", [journals[1].thread_id])

            assert commit_together(database, journals) == [journals[1]]

        journals[1].flush()
        assert rows(journals) == [1, 1, 1]


@pytest.mark.parametrize("commit", ["lost", "landed", "late"])
def test_each_part_is_stored_once_when_the_connection_is_cut(postgres_db, commit):
    with Wire(postgres_db) as wire, opened(wire.url) as database, psycopg.connect(postgres_db) as other:
        journals, other.autocommit = three_with_a_part(database), True

        def is_delivered():
            if commit == "late":
                eventually(lambda: other.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall())
            return commit != "lost"

        wire.cut_commit(is_delivered)
        for journal in commit_together(database, journals):
            journal.flush()

        assert wire.cuts == 1
        assert rows(journals) == [1, 1, 1]
