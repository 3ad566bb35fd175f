"""The database drops its connections, restarts, fills up or goes away."""

import resource
import signal
import threading

import pytest

from counterfoil import App, Unavailable
from counterfoil.store.db import database
from counterfoil.store.effects import ledger
from tests.support.agents import HELLO, agent, call, recovered
from tests.support.effects import finder, make_mail, make_refund
from tests.support.processes import Process, at, freeze_anywhere
from tests.support.wire import Wire

REFUND, DUE = call("refund", order="A1", cents=50), call("mail", to="ann")


def finish(app, service):
    run = app.approve(app.start(HELLO).approvals[0].id)
    assert app.runs() == [run]
    assert (run.status, service.count("refund"), service.count("mail")) == ("succeeded", 1, 1)
    events = app.events(run.thread)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert [event.kind for event in events].count("effect.started") == 2


def desk(service):
    return agent([make_refund(service, approve=True), make_mail(service)], REFUND, DUE)


def test_connections_are_dropped_at_every_fault_point(postgres, postgres_db, service, hooks):
    hooks.append(lambda _: postgres.cut_connections())

    with App(desk(service), postgres_db) as app:
        finish(app, service)


def test_sqlite_is_reopened_at_every_fault_point(sqlite_db, service, hooks):
    with App(desk(service), sqlite_db) as app:
        hooks.append(lambda _: app._app._worker.db.close())
        finish(app, service)


@pytest.mark.parametrize("point", ["effect.starting", "effect.sent"])
def test_the_server_restarts(postgres, postgres_db, service, hooks, point):
    restart = threading.Timer(0.3, postgres.start)
    hooks.append(at(point, lambda: (postgres.crash(), restart.start())))

    with App(desk(service), postgres_db) as app:
        finish(app, service)
    restart.join()


@pytest.mark.parametrize("delivers", [True, False])
def test_the_connection_is_cut_during_commits(postgres_db, service, delivers, monkeypatch):
    write = database.Database.write

    def cut_once(self, work):
        wire.cut_commit(lambda: delivers)
        return write(self, work)

    with Wire(postgres_db) as wire, App(desk(service), wire.url) as app:
        app.runs()
        monkeypatch.setattr(database.Database, "write", cut_once)
        finish(app, service)
        assert wire.cuts >= 8


def test_a_lost_database_lets_no_effect_start(postgres, postgres_db, service, hooks, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE", 0.3)
    hooks.append(at("effect.starting", postgres.crash))

    with App(agent([make_refund(service)], REFUND), postgres_db, lease=1) as app:
        try:
            with pytest.raises(Unavailable, match="cannot be used"):
                app.start(HELLO)
        finally:
            postgres.start()
        monkeypatch.undo()
        assert service.count() == 0
        assert (recovered(app).status, service.count()) == ("succeeded", 1)


@pytest.mark.parametrize(("point", "sent"), [("effect.starting", 0), ("effect.sent", 1)])
def test_a_full_disk_lets_no_effect_start_unrecorded(sqlite_db, service, point, sent):
    def graph():
        return agent([make_refund(service, lookup=finder(service))], REFUND)

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))  # The kernel then refuses every write to a file.

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with pytest.raises(Unavailable, match="disk"):
            App(graph(), sqlite_db).start(HELLO)

    Process(work, at(point, fill_disk)).result()

    assert service.count() == sent
    with App(graph(), sqlite_db) as app:
        assert (recovered(app).status, service.count()) == ("succeeded", 1)


def test_a_worker_frozen_inside_a_transaction_loses_its_thread(postgres_db, service):
    def graph():
        return agent([make_mail(service)], DUE)

    def work():
        start = ledger.start
        ledger.start = lambda *args, **changes: (service.signal("frozen"), freeze_anywhere(), start(*args, **changes))[
            2
        ]
        return App(graph(), postgres_db, lease=1).start(HELLO, durability="sync").status

    with Process(work) as old, App(graph(), postgres_db) as app:
        service.wait("frozen")
        assert recovered(app).status == "succeeded"
        old.thaw()

        assert (old.result(), service.count()) == ("succeeded", 1)
