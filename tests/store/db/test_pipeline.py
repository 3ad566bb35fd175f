"""On PostgreSQL statements travel together. Nothing but the count of round trips may show it."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest
from sqlalchemy import bindparam, column, func, select, table, text
from sqlalchemy.exc import DBAPIError, IntegrityError

from counterfoil import Principal
from counterfoil.store import schema
from counterfoil.store.db import engines, pipeline
from counterfoil.store.db.database import Database
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.runs import runs
from tests.support.postgres import pgbouncer
from tests.support.processes import Process, freeze_anywhere
from tests.support.service import eventually
from tests.support.wire import Wire

NOTES = table("cf_notes", column("id"), column("body"))
ADD = Prepared(NOTES.insert())
SET = Prepared(NOTES.update().where(NOTES.c.id == bindparam("which")))
IDS = Prepared(select(NOTES.c.id).order_by(NOTES.c.id))
COUNT = Prepared(select(func.count()).select_from(NOTES))
ECHO = Prepared(select(bindparam("text", "").label("echo")))
IN_TRANSACTION = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND backend_xid IS NOT NULL"
SETTINGS = Prepared(select(schema.settings.c.value))


class Notes(Database):
    """A database with one thread and a table to write in."""

    def __init__(self, url, lease=600):
        super().__init__(engines.parse(url), lease)
        self.write(lambda tx: tx.execute(text("CREATE TABLE IF NOT EXISTS cf_notes (id int PRIMARY KEY, body text)")))
        self.thread = self.write(lambda tx: runs.open_thread(tx, Principal("ann"), "notes").id)

    def locked(self, work):
        return self.write(lambda tx: (tx.lock(self.thread), work(tx))[1])

    def ids(self):
        return self.read(ids)


def ids(tx):
    return [row.id for row in tx.all(IDS)]


def add(tx, *numbers, body=""):
    tx.execute_many(ADD, [{"id": number, "body": body} for number in numbers])


def verbs(wire):
    return [[statement.split()[0] for statement in trip] for trip in wire.trips]


@pytest.fixture
def wire(postgres_db):
    with Wire(postgres_db) as wire:
        yield wire


@pytest.fixture
def notes(wire):
    with closing(Notes(wire.url)) as notes:
        wire.trips.clear()
        yield notes


@pytest.fixture
def other(postgres_db):
    with psycopg.connect(postgres_db, autocommit=True) as connection:
        yield connection


def await_a_blocked_session(other):
    eventually(lambda: other.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())


def test_begin_goes_with_the_lock_as_do_expected_reads_and_writes_go_with_the_commit(notes, wire):
    def work(tx):
        tx.expect(IDS)
        tx.lock(notes.thread)
        add(tx, len(ids(tx)), 7)
        tx.emit(notes.thread, None, "noted")

    notes.write(work)

    assert verbs(wire) == [["BEGIN", "SELECT", "SELECT"], ["INSERT", "INSERT", "INSERT", "UPDATE", "COMMIT"]]
    assert notes.ids() == [0, 7]


def test_every_way_to_run_a_statement_keeps_its_place_among_deferred_writes(notes):
    def work(tx):
        add(tx, 1)
        seen = [tx.connection.scalar(text("SELECT count(*) FROM cf_notes WHERE body LIKE '%'"))]
        add(tx, 2)
        for id in tx.scan(lambda id: id, IDS.statement, rows=1):
            add(tx, id + 10)
            seen.append(id)
        seen.append(tx.count_changed(NOTES.update().values(body="100%s")))
        add(tx, 3)
        return [*seen, tx.count_changed(SET, which=3, body=""), tx.count_changed(SET, which=4, body="")]

    assert notes.write(work) == [1, 1, 2, 4, 1, 0]
    assert notes.ids() == [1, 2, 3, 11, 12]


def test_a_savepoint_takes_back_its_own_writes_and_errors_only(notes):
    def work(tx):
        add(tx, 1)
        with suppress(IntegrityError), tx.connection.begin_nested():
            add(tx, 2, 1)
        add(tx, 3)

    notes.locked(work)

    assert notes.ids() == [1, 3]


def test_an_error_that_work_swallows_is_not_taken_for_a_commit(notes):
    def work(tx):
        add(tx, 1, 1)
        with suppress(DBAPIError):
            ids(tx)

    with pytest.raises(IntegrityError):
        notes.locked(work)
    notes.locked(lambda tx: add(tx, 2))

    assert notes.ids() == [2]


def test_nothing_is_sent_of_work_that_raises(notes, wire):
    with pytest.raises(ZeroDivisionError):
        notes.locked(lambda tx: (add(tx, 1), 1 / 0))

    assert verbs(wire) == [["BEGIN", "SELECT"], ["ROLLBACK"]]
    assert notes.ids() == []


def test_a_race_for_a_key_that_is_lost_at_the_commit_is_run_again(notes, wire, other):
    def work(tx):
        taken = ids(tx)
        other.execute("INSERT INTO cf_notes VALUES (0) ON CONFLICT DO NOTHING")
        add(tx, len(taken), 100)
        tx.emit(notes.thread, None, "noted")
        return taken

    assert notes.locked(work) == [0]
    assert verbs(wire)[2:4] == [["INSERT", "INSERT", "INSERT", "UPDATE", "COMMIT"], ["ROLLBACK"]]
    assert verbs(wire)[4][0] == "BEGIN"
    assert notes.ids() == [0, 1, 100]


def test_a_deadlock_that_is_found_at_the_commit_is_run_again(notes, other):
    notes.locked(lambda tx: add(tx, 1, 2))
    other.execute("BEGIN; SET deadlock_timeout = '1h'; UPDATE cf_notes SET body = 'theirs' WHERE id = 2")
    theirs = []

    def work(tx):
        if theirs:
            theirs[0].result()
        tx.execute(text("SET LOCAL deadlock_timeout = '1ms'"))
        tx.count_changed(SET, which=1, body="ours")
        if not theirs:
            theirs.append(pool.submit(other.execute, "UPDATE cf_notes SET body = 'theirs' WHERE id = 1; COMMIT"))
            eventually(lambda: tx.first(text("SELECT 1 FROM pg_locks WHERE NOT granted")))
        tx.execute(SET, which=2, body="ours")

    with ThreadPoolExecutor() as pool:
        notes.locked(work)

    assert other.execute("SELECT body FROM cf_notes").fetchall() == [("ours",), ("ours",)]


def test_a_read_that_goes_with_the_lock_sees_what_the_last_holder_wrote(notes, other):
    other.execute("BEGIN; SELECT FROM cf_threads FOR UPDATE; INSERT INTO cf_notes VALUES (1)")

    with ThreadPoolExecutor() as pool:
        seen = pool.submit(notes.write, lambda tx: (tx.expect(IDS), tx.lock(notes.thread), ids(tx))[2])
        await_a_blocked_session(other)
        other.execute("COMMIT")

    assert seen.result() == [1]


def test_a_read_that_was_made_ahead_is_not_used_after_a_write_or_a_lock(notes, other):
    def insert(number):
        other.execute("INSERT INTO cf_notes VALUES (%s)", [number])

    def ahead(tx, between, *also):
        for query in (IDS, *also):
            tx.expect(query)
        tx.all(Prepared(select(1)))
        between(tx)
        return ids(tx)[-1]

    assert notes.write(lambda tx: ahead(tx, lambda tx: add(tx, 1))) == 1
    assert notes.write(lambda tx: ahead(tx, lambda tx: tx.execute(NOTES.insert().values(id=2)))) == 2
    assert notes.write(lambda tx: ahead(tx, lambda tx: (insert(3), tx.lock(notes.thread)))) == 3
    assert notes.write(lambda tx: ahead(tx, lambda tx: (insert(4), tx.lock_digest("ab")))) == 4
    assert notes.write(lambda tx: ahead(tx, lambda tx: (insert(5), tx.first(select(1))))) == 5
    assert notes.write(lambda tx: ahead(tx, lambda tx: (insert(6), tx.all(SETTINGS)), SETTINGS)) == 6


def test_a_read_has_one_snapshot_and_the_write_after_it_has_not(notes, other):
    def work(tx):
        before = ids(tx)
        other.execute("INSERT INTO cf_notes VALUES (%s)", [len(before)])
        return before, ids(tx)

    assert [notes.read(work), notes.write(work)] == [([], []), ([0], [0, 1])]


def cut_everywhere(wire, direction, write, step):
    """Do the write again and again, each time with a cut `step` bytes further on. Return how many there were."""
    for _ in range(3):  # So that its statements are prepared.
        write()
    for number in range(10_000):
        wire.cut(direction, after=number * step)
        write()
        if wire.cuts == number:
            wire.cut(direction, after=float("inf"))
            return number
    raise AssertionError("Every write was cut.")


@pytest.mark.parametrize("direction", ["requests", "replies"])
@pytest.mark.parametrize("is_new", [False, True], ids=["old thread", "new thread"])
def test_a_write_lands_once_wherever_its_connection_is_cut(notes, wire, other, direction, is_new, pytestconfig):
    reported = []

    def work(tx):
        thread = runs.open_thread(tx, Principal("ann"), None) if is_new else tx.lock(notes.thread)
        add(tx, number := tx.one(COUNT)[0])
        tx.emit(thread.id, None, "noted")
        return number

    step = {"requests": 110, "replies": 20}[direction] // (20 if pytestconfig.getoption("--full") else 1)
    cuts = cut_everywhere(wire, direction, lambda: reported.append(notes.write(work)), step)

    assert cuts > 5
    assert reported == notes.ids() == list(range(len(reported)))
    assert other.execute("SELECT count(*) FROM cf_events WHERE kind = 'noted'").fetchone() == (len(reported),)


@pytest.mark.parametrize("lock", ["old thread", "new thread", "row"])
def test_a_commit_that_arrives_after_its_connection_is_cut_is_waited_for(notes, wire, other, lock):
    notes.locked(lambda tx: add(tx, 0))
    tries = []

    def once_the_next_try_waits():
        await_a_blocked_session(other)
        return True

    def work(tx):
        if not tries:
            wire.cut_commit(once_the_next_try_waits)
        tries.append(tx.now)
        if lock == "row":
            tx.execute(SET, which=0, body=f"try {len(tries)}")
        else:
            thread = runs.open_thread(tx, Principal("ann"), None) if lock == "new thread" else tx.lock(notes.thread)
            tx.emit(thread.id, None, "noted")

    wire.trips.clear()
    notes.write(work)

    if lock == "row":
        assert ["COMMIT"] in verbs(wire)[:3]
        assert other.execute("SELECT body FROM cf_notes").fetchall() == [("try 2",)]
    else:
        assert (wire.cuts, len(tries)) == (1, 1)
        assert other.execute("SELECT count(*) FROM cf_events WHERE kind = 'noted'").fetchone() == (1,)


def test_an_interrupt_leaves_no_result_to_be_taken_for_a_later_one(notes, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def work(tx):
        add(tx, 1)
        monkeypatch.setattr(pipeline.Pipeline, "_next_result", interrupt)
        ids(tx)

    with pytest.raises(KeyboardInterrupt):
        notes.locked(work)
    notes.locked(lambda tx: add(tx, 2))

    assert notes.ids() == [2]


def test_more_than_the_sockets_hold_goes_both_ways_at_once(postgres_db):
    size = 20_000_000
    large = Prepared(select(func.repeat("x", size)))

    def work(tx):
        tx.expect(ECHO, text="y" * size)
        sizes = len(tx.one(large)[0]), len(tx.one(ECHO, text="y" * size)[0])
        add(tx, *range(3000), body="z" * 1000)
        return sizes

    with closing(Notes(postgres_db)) as notes:
        assert notes.locked(work) == (size, size)
        assert len(notes.ids()) == 3000


@pytest.mark.parametrize(("how", "sending"), [("frozen", "writes"), ("frozen", "its lock"), ("killed", "writes")])
def test_a_process_that_stops_while_sending_leaves_no_row_and_no_lock(notes, postgres_db, other, how, sending, service):
    def work():
        ours, start = Notes(postgres_db, lease=1), pipeline.Pipeline._start

        def start_and_stop(self, statement):
            start(self, statement)
            if b"stop" in statement.values:
                service.signal("stopping")
                freeze_anywhere()

        def write(tx):
            for body in ["x" * 1000] * 30 + ["stop"] if sending == "its lock" else ():
                tx.expect(ECHO, text=body)
            tx.lock(ours.thread)
            add(tx, *range(30), body="x" * 1000)
            add(tx, 30, body="stop")

        pipeline.Pipeline._start = start_and_stop
        ours.write(write)

    with Process(work) as process:
        service.wait("stopping")
        if how == "killed":
            process.kill()
        eventually(lambda: not other.execute(IN_TRANSACTION).fetchall())
        notes.locked(lambda tx: add(tx, 100))

        assert notes.ids() == [100]


def test_statements_are_prepared_and_forgotten_without_a_trace(notes, monkeypatch):
    def prepared(tx):
        return [row[0] for row in tx.all(text("SELECT statement FROM pg_prepared_statements"))]

    notes.locked(lambda tx: add(tx, 1))
    with pytest.raises(IntegrityError):  # The second read is skipped just as it is about to be prepared.
        notes.locked(lambda tx: (tx.all(SETTINGS), add(tx, 1), tx.all(SETTINGS)))
    assert notes.read(lambda tx: tx.all(SETTINGS)) == notes.read(lambda tx: tx.all(SETTINGS))
    assert any("cf_settings" in it for it in notes.read(prepared))

    monkeypatch.setattr(pipeline, "_REMEMBERED_STATEMENTS", 20)
    for number in range(60):
        assert notes.read(lambda tx, n=number: [tx.first(text(f"SELECT {n}"))[0] for _ in range(2)]) == [number] * 2
    assert len(notes.read(prepared)) <= 22


def test_many_threads_share_a_few_sessions_of_pgbouncer(postgres, postgres_db):
    def work(tx):
        tx.expect(IDS)
        tx.lock(notes.thread)
        add(tx, *range(count := len(ids(tx)), count + 3), body="x" * 5000)
        return tx.first(text("SHOW idle_in_transaction_session_timeout"))[0]

    def write_and_read(_):
        return notes.write(work), len(notes.ids()) % 3

    with pgbouncer(postgres) as port, closing(Notes(postgres_db.replace(f":{postgres.port}/", f":{port}/"))) as notes:
        with ThreadPoolExecutor(10) as pool:
            assert set(pool.map(write_and_read, range(60))) == {("10min", 0)}
        assert notes.ids() == list(range(180))


def test_a_forked_child_leaves_its_parents_unread_results_alone(postgres_db):
    def work():
        notes = Notes(postgres_db)
        session = text("SELECT pg_backend_pid()")
        before = notes.read(lambda tx: tx.first(session))
        if (child := os.fork()) == 0:
            notes.locked(lambda tx: add(tx, 1))
            notes.close()
            os._exit(0)
        os.waitpid(child, 0)
        return notes.ids(), notes.read(lambda tx: tx.first(session)) == before

    assert Process(work).result() == ([1], True)
