"""How `serve --workers` starts, refuses and ends."""

import json
import os
import signal
import socket
from contextlib import suppress

import psutil
import pytest

from counterfoil.store import schema
from counterfoil.store.resources import metrics
from tests.cli.command import Project
from tests.server.background.test_webhooks import listen as listen
from tests.server.background.test_webhooks import settings
from tests.server.workers.conftest import PROJECT
from tests.support.inboxes import Chat
from tests.support.service import eventually

long_form = pytest.mark.usefixtures("only_in_full")


def have_ended(pids):
    def is_running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return not any(map(is_running, pids))


def hold_a_run(server, service, asked):
    sdk = server.client()
    sdk.runs.create(sdk.threads.create()["thread_id"], "agent", input=asked(hold="go"))
    eventually(lambda: service.count("ran"))


def statuses(server):
    return [it.status for it in server.write(lambda tx: tx.all(schema.runs.select()))]


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--workers", "2", "--reload"], {}, "--reload restarts a single process"),
        (["--workers", "2", "--no-worker"], {}, "--no-worker drives no runs"),
        (["--workers", "2", "--db", "sqlite:///:memory:"], {}, "must name a file"),
        (["--workers", "2"], {}, "Address already in use"),
        (["--workers", "1000"], {}, "--workers cannot be used"),
        ([], {"COUNTERFOIL_WORKERS": "0"}, "$COUNTERFOIL_WORKERS cannot be used"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(tmp_path, arguments, env, words):
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": {"agent": f"{PROJECT}:agent"}}))

    with socket.create_server(("127.0.0.1", 0)) as taken:
        Project(tmp_path)("serve", "--port", taken.getsockname()[1], *arguments, **env).refuses(2, words)

    assert not (tmp_path / "counterfoil.db").exists()


@long_form
def test_a_project_that_does_not_load_is_refused_once(supervised, sqlite_db):
    server = supervised(sqlite_db, graph="./missing.py:graph")

    assert server.process.wait(120) == 2
    [line] = server.log.splitlines()
    assert line.startswith("Error: ")
    assert "missing.py" in line
    with pytest.raises(ProcessLookupError):
        os.killpg(server.process.pid, 0)


@pytest.mark.slow
def test_the_rate_is_that_of_all_workers_and_ctrl_c_drains_them(supervised, sqlite_db, service, asked):
    server = supervised(sqlite_db, COUNTERFOIL_RATE="6/day", COUNTERFOIL_DRAIN="120")
    hold_a_run(server, service, asked)
    clients, workers = server.both(), server.workers
    assert [it.raw.get("/v1/me").status_code for it in clients * 3] == [200] * 4 + [429] * 2

    os.killpg(server.process.pid, signal.SIGINT)

    eventually(lambda: not server.is_listening and any(have_ended([it]) for it in workers))
    assert statuses(server) == ["running"]
    service.signal("go")
    assert (server.process.wait(60), have_ended(workers), statuses(server)) == (0, True, ["succeeded"])
    assert (server.deaths, "Traceback" in server.log) == ([], False)


@long_form
def test_a_second_sigterm_has_the_workers_hand_their_runs_back(supervised, db, service, asked):
    server = supervised(db, COUNTERFOIL_DRAIN="120")
    hold_a_run(server, service, asked)

    server.process.terminate()
    eventually(lambda: not server.is_listening)
    server.process.terminate()

    assert (server.process.wait(30), statuses(server), server.write(metrics.status)["workers"]) == (0, ["queued"], [])


@long_form
def test_the_workers_drain_and_end_when_their_supervisor_is_killed(supervised, db, service, asked):
    server = supervised(db, COUNTERFOIL_DRAIN="120")
    hold_a_run(server, service, asked)
    workers = server.workers

    server.process.kill()

    eventually(lambda: any(have_ended([it]) for it in workers))
    service.signal("go")
    eventually(lambda: have_ended(workers))
    assert statuses(server) == ["succeeded"]


@long_form
def test_a_replacement_that_cannot_start_leaves_the_others_serving(supervised, sqlite_db, tmp_path):
    (source := tmp_path / "agent.py").write_text(good := f"from {PROJECT} import agent")
    server = supervised(sqlite_db, graph="./agent.py:agent")
    one, other = server.both()
    source.write_text("raise RuntimeError('Half deployed')")

    os.kill(one.pid, signal.SIGKILL)

    eventually(lambda: "Half deployed" in server.log and "Starting another in 1 s." in server.log, 120)
    assert {server.client().pid for _ in range(2)} == {other.pid}
    source.write_text(good)
    assert server.client(other_than=other.pid).pid != one.pid


@long_form
def test_each_webhook_and_notice_is_sent_once(supervised, db, service, asked, listen):
    hooks = listen()
    with Chat() as chat:
        notices = {"COUNTERFOIL_NOTICE_URLS": chat.address, "COUNTERFOIL_PUBLIC_URL": "https://desk.example"}
        server = supervised(db, **settings(hooks), **notices)
        sdk = server.client()

        sdk.runs.wait(sdk.threads.create()["thread_id"], "agent", input=asked(refund="A"))

        eventually(lambda: len(server.write(lambda tx: tx.all(schema.outbox.select()))) == 1, 60)  # Its reminder.
        server.process.terminate()
        server.process.wait(60)

    ids = [headers["webhook-id"] for headers, _ in hooks.requests]
    assert (len(ids), len(chat.posts)) == (len(set(ids)), 1)
    assert ids
