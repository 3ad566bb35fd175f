"""Timers and signals under backup, restore, copying, checking, encryption, retention and erasure."""

import pytest
from sqlalchemy import func, select

from counterfoil import App, NotFound, sleep, wait_for
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.admin import copy_database
from counterfoil.store.db import engines
from counterfoil.store.effects import gaps
from counterfoil.store.encryption import cipher, rotation
from counterfoil.store.runs import threads
from counterfoil.store.streams import outbox
from tests.keeping.whole import back_up, findings, restore
from tests.store.desk import by_hand
from tests.store.marked import MARK, columns_with, opened
from tests.support.agents import OPERATOR
from tests.support.waiting import DAY, count, or_late, process


def journey(name="n"):
    return process(lambda: [wait_for(name), sleep("30d"), wait_for(name)])


def asleep(app, name="n"):
    """A run that has used one signal, and has another waiting for it."""
    run = app.start({})
    for value in (f"{MARK}-1", f"{MARK}-2"):
        app.signal(run.thread, name, value, request_id=value)
    return run


def woken(app, clock):
    clock.advance("30d")
    return [run.output for run in app.recover()] == [[f"{MARK}-1", None, f"{MARK}-2"]]


def rows(db):
    with opened(db) as store:
        tables = schema.waits, schema.wait_calls, schema.signals
        return [store.read(lambda tx, it=it: tx.all(select(func.count()).select_from(it))[0][0]) for it in tables]


def goes_on(db, run, clock):
    with App(journey(), db) as app:
        app.signal(run.thread, "n", f"{MARK}-1", request_id=f"{MARK}-1")
        assert (rows(db), findings(db)) == ([1, 2, 2], {})
        return woken(app, clock)


def test_a_run_goes_on_after_a_restore(db, blank, clock, tmp_path):
    with App(journey(), db) as app:
        run = asleep(app)
    restore(back_up(db, tmp_path / "backup"), new := blank())
    assert goes_on(new, run, clock)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_a_run_goes_on_after_a_copy(db, postgres, request, clock):
    with App(journey(), db) as app:
        run = asleep(app)
    new = postgres.url(name := postgres.create())
    request.addfinalizer(lambda: postgres.drop(name))
    copy_database.move(engines.parse(db), engines.parse(new), str)
    assert goes_on(new, run, clock)


class TestARestoredRun:
    @pytest.fixture
    def restored(self, db, blank, clock, tmp_path):
        """Its timeout passed while the database was down."""
        graph, new = process(lambda: or_late("passport", timeout="1d")), blank()
        with App(graph, db) as app:
            run = app.start({})
        restore(back_up(db, tmp_path / "backup"), new)
        clock.advance("2d")
        with App(graph, new) as app, opened(new) as store:
            store.write(lambda tx: outbox.subscribe(tx, ["http://127.0.0.1/never-sent"]))
            [held] = app.recover()
            assert (held.status, held.waits[0].until, app.recover()) == ("waiting", None, [])
            assert count(app, run, "signal.timeout_held") == 1
            assert [it.kind for it in store.read(lambda tx: tx.all(schema.outbox.select()))] == ["signal.timeout_held"]
            yield app, run, lambda: store.write(gaps.reconcile)

    def test_times_out_only_once_an_operator_has_reconciled(self, restored):
        app, _, reconcile = restored
        reconcile()
        assert [run.output for run in app.recover()] == ["late"]

    def test_takes_a_signal_that_was_sent_again_meanwhile(self, restored):
        app, run, reconcile = restored
        app.signal(run.thread, "passport", "X1", wait=False)
        reconcile()
        assert [run.output for run in app.recover()] == ["X1"]


def test_values_are_encrypted_and_outlast_their_key(db, make_app, clock, monkeypatch):
    old, new = cipher.new_key(), cipher.new_key()
    monkeypatch.setenv(cipher.VARIABLE, old)
    with App(journey(), db) as app:
        asleep(app)
    assert columns_with(db) == set()
    monkeypatch.setenv(cipher.VARIABLE, f"{new},{old}")
    with opened(db) as store:
        rotation.rotate(store)
    monkeypatch.setenv(cipher.VARIABLE, new)
    assert woken(make_app(journey()), clock)


def test_erasure_takes_values_and_names(db, make_app):
    app = make_app(journey(MARK))
    run = asleep(app, MARK)
    assert columns_with(db) == {"signals.name", "signals.value", "wait_calls.name", "events.data"}
    app.erase(thread=run.thread, by=OPERATOR)
    assert (columns_with(db), rows(db)) == (set(), [0, 0, 0])


@pytest.mark.parametrize("by_ttl", [True, False])
def test_retention_leaves_a_sleeping_run_alone_and_takes_its_rows_afterwards(db, make_app, clock, by_ttl):
    app, rules = make_app(journey()), Retention(keep_threads=None if by_ttl else DAY, keep_checkpoints=1)
    run = asleep(app)
    with opened(db) as store:
        if by_ttl:
            store.write(lambda tx: threads.set_ttl(tx, tx.lock(1), DAY))

        def sweep_later():
            clock.advance("2d")
            retention.sweep(store, rules)

        sweep_later()
        retention.apply_to_all(store, rules, dry_run=False)
        assert woken(app, clock)
        sweep_later()

    assert (rows(db), findings(db)) == ([0, 0, 0], {})
    with pytest.raises(NotFound):
        app.signal(run.thread, "n")


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        ("DELETE FROM cf_waits", "nothing will wake it"),
        ("DELETE FROM cf_wait_calls", "no pending call"),
        ("DELETE FROM cf_signals", "signal that is missing"),
    ],
)
def test_a_check_finds_damage(db, make_app, damage, says):
    asleep(make_app(journey()))
    with by_hand(db) as run:
        run(damage)
    assert says in findings(db)["runs"]
