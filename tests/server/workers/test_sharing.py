"""Two workers behind one port act as one server."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from counterfoil.store import schema
from counterfoil.store.resources import crons, metrics
from tests.server.workers.conftest import Supervised
from tests.support.server import APPROVE
from tests.support.service import eventually


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with ExitStack() as stack:
        db, env = f"sqlite:///{folder}/test.db", {"NO_POLLING": "1", "COUNTERFOIL_LEASE": "120"}
        if request.param == "postgres":
            if not request.config.getoption("--full"):
                pytest.skip("It starts several processes from nothing. Use --full.")
            postgres = request.getfixturevalue("postgres")
            stack.callback(postgres.drop, name := postgres.create())
            db, env = postgres.url(name), {"COUNTERFOIL_LEASE": "5"}  # A lapsed lease is found only by a poll.
        yield stack.enter_context(Supervised(folder, db, COUNTERFOIL_DRAINN="1", **env))


@pytest.fixture
def server(shared):
    yield shared
    print(shared.log)  # Shown if the test has failed.


def held(server, service, input):
    """Begin a run that stops in its node. Return it, the pid of its worker, and a client of the other worker."""
    sdk = server.client()
    run = sdk.runs.create(sdk.threads.create()["thread_id"], "agent", input=input, stream_mode="custom")
    [ran] = eventually(lambda: service.received("ran"))
    return (run["thread_id"], run["run_id"]), ran["pid"], server.client(other_than=ran["pid"])


def test_it_warns_and_announces_itself_once(server):
    assert server.port
    assert [it.split()[0] for it in server.log.splitlines()[:4]] == ["Warning:", "Serving", "Database:", "Workers:"]
    assert "Workers: 2, each driving up to 64 runs at a time." in server.log


def test_connections_are_dealt_out_evenly(server):
    server.both()

    assert Counter(server.client().pid for _ in range(10)) == dict.fromkeys(server.workers, 5)


def test_background_runs_from_one_connection_are_shared(server, service, asked):
    if "sqlite" not in server.db:
        pytest.skip("Only with no polling is the other worker sure to be in time.")
    one, other = server.both()

    one.runs.create_batch([{"assistant_id": "agent", "input": asked(hold="go")}] * 8)

    eventually(lambda: service.count("ran") == 8)
    service.signal("go")
    assert [it["pid"] for it in service.received("ran")].count(other.pid) >= 4


def test_a_run_is_streamed_joined_and_approved_through_another_worker(server, service, asked, join):
    run, pid, other = held(server, service, asked(hold="go", refund=service.account))
    sockets = [join(server), join(server)]
    for socket in sockets:
        socket.ask("subscribe", thread=run[0])
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(server.client(other_than=pid).runs.join, *run)
        parts = other.runs.join_stream(*run, last_event_id="-1")
        assert next(parts).event == "metadata"
        service.signal("go")
        list(parts)
        [interrupt] = joined.result()["__interrupt__"]

    parts = other.runs.stream(run[0], "agent", command={"resume": {interrupt["id"]: APPROVE}}, stream_mode="custom")

    assert ([it.data for it in parts if it.event == "custom"], service.count("refund")) == (["done"], 1)
    assert [socket.until("run_ended")["status"] for socket in sockets] == ["succeeded"] * 2


def test_a_run_is_cancelled_through_another_worker(server, service, asked):
    run, _, other = held(server, service, asked(hold="go", refund=service.account))
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(server.client(other_than=other.pid).runs.join, *run)

        other.runs.cancel(*run, wait=True)

        joined.result()
    service.signal("go")
    assert (other.runs.get(*run)["status"], service.count("refund")) == ("interrupted", 0)


def test_each_worker_gives_the_figures_of_all(server, service, asked):
    eventually(lambda: server.write(metrics.status)["running"]["count"] == 0)
    run, pid, other = held(server, service, asked(hold="go"))
    one = server.client(other_than=other.pid)

    for sdk in (one, other):
        assert 'counterfoil_runs_running{graph="agent",tenant="default"} 1.0' in sdk.raw.get("/metrics").text
    assert one.assistants.search() == other.assistants.search()
    assert {it["pid"]: it["running"] for it in server.write(metrics.status)["workers"]} == {pid: 1, other.pid: 0}
    service.signal("go")
    one.runs.join(*run)


def test_a_cron_fires_once(server, service, asked):
    one, _ = server.both()
    cron = one.crons.create("agent", schedule="0 0 29 2 *", input=asked(), on_run_completed="keep")["cron_id"]
    before = len(server.write(lambda tx: tx.all(schema.runs.select())))

    for times in (1, 2):
        server.write(lambda tx: crons.change(tx, cron, next_at=tx.now - 1))
        eventually(lambda: service.count("ran") >= times)  # noqa: B023

    assert len(server.write(lambda tx: tx.all(schema.runs.select()))) - before == 2


def test_a_killed_worker_is_replaced_and_its_run_taken_over(server, service, asked):
    run, pid, other = held(server, service, asked(pay=service.account, hold="go"))

    os.kill(pid, signal.SIGSTOP)  # So that it dies with a connection that it was given and has not taken.
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(server.http().get, "/ok") for _ in range(2)]
        eventually(lambda: any(it.done() for it in answers))
        os.kill(pid, signal.SIGKILL)
        assert [it.result().status_code for it in answers] == [200, 200]
    service.signal("go")

    assert (other.runs.join(*run)["pid"] != pid, service.count("pay")) == (True, 1)
    new = server.client(other_than=other.pid)
    eventually(lambda: {it["pid"] for it in server.write(metrics.status)["workers"]} == {other.pid, new.pid})
    assert server.deaths == [f"Warning: Worker {pid} was killed by signal 9. Starting another."]
