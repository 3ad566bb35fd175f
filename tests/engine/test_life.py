"""A server is killed, told to stop, kept busy or left without its database, and its runs still finish."""

import asyncio
import os
import re
import sys
import threading
import time

import httpx
import pytest
from langgraph.config import get_config

from counterfoil import NotSeen, current, effect
from counterfoil.engine.dispatcher import Dispatcher
from tests.support.agents import agent, call, pipeline
from tests.support.effects import finder, make_refund
from tests.support.processes import at, die
from tests.support.server import APPROVE, HELLO, refusal
from tests.support.service import eventually

EMPTY = {"log": []}
SOON = {"COUNTERFOIL_LEASE": "2"}
REFUND = call("refund", order="A", cents=5)


def start(sdk, graph="agent", input=EMPTY, **options):
    run = sdk.runs.create(None, graph, input=input, on_completion="keep", **options)
    return run["thread_id"], run["run_id"]


def status(sdk, run):
    return sdk.runs.get(*run)["status"]


def quick():
    return pipeline(("done", lambda _: {"log": ["done"]}))


def holding(service):
    """It says that it has begun, and ends when the test signals the first word of its log, or else "go"."""

    def hold(state):
        name = next(iter(state["log"]), "go")
        service.send("held", name=name)
        service.wait(name)
        return {"log": ["held"]}

    return pipeline(hold)


@pytest.mark.slow
def test_killed_with_fifty_runs_in_flight_it_finishes_them_all_and_repeats_nothing(serve, service):
    stages = ["before", "paying", "between", "mailing", "after"]

    def build():
        def reach(stage, number):
            if stages[number % len(stages)] == stage and not os.environ.get("RESTARTED"):
                service.send("stuck")
                threading.Event().wait()

        @effect(key="{number}", lookup=finder(service))
        def pay(number: int) -> dict:
            receipt = service.send("pay", current().idempotency_key, number=number)
            reach("paying", number)
            return receipt

        @effect(key=None, dedupe_window="1h")
        def mail(number: int) -> dict:
            receipt = service.send_deduplicated("mail", current().idempotency_key, number=number)
            reach("mailing", number)
            return receipt

        def step(stage, action):
            def node(state):
                reach(stage, number := state["log"][0])
                return {"log": [action(number)["number"] if action else "done"]}

            return stage, node

        return pipeline(step("before", pay), step("between", mail), step("after", None))

    server = serve(build)
    sdk = server.sdk()
    runs = [start(sdk, input={"log": [number]}) for number in range(50)]
    eventually(lambda: service.count("stuck") == 50, 60)

    server.restart(env={"RESTARTED": "1"})
    outputs = [sdk.runs.join(*run) for run in runs]

    paid, mailed = service.requests("pay"), [it for it in service.requests("mail") if it["applied"]]
    receipts = [{it["arguments"]["number"]: it["number"] for it in sent} for sent in (paid, mailed)]
    assert (len(paid), len(mailed), service.count("mail")) == (50, 50, 60)
    assert outputs == [{"log": [n, receipts[0][n], receipts[1][n], "done"]} for n in range(50)]
    for thread, run in runs:
        assert [(it["run_id"], it["status"]) for it in sdk.runs.list(thread)] == [(run, "success")]


@pytest.mark.parametrize("route", ["create", "wait"])  # The second has been claimed by then.
def test_killed_right_after_accepting_a_run_it_finishes_that_run(serve, service, route):
    server = serve(lambda: agent([make_refund(service, lookup=finder(service))], REFUND), env=SOON)
    thread = server.sdk().threads.create()["thread_id"]
    server.restart(hooks=[at("run.accepted", die)])
    with pytest.raises(httpx.TransportError):
        getattr(server.sdk().runs, route)(thread, "agent", input=HELLO)

    server.restart()
    sdk = server.sdk()
    [run] = sdk.runs.list(thread)

    assert (sdk.runs.join(thread, run["run_id"])["messages"][-1]["content"], service.count()) == ("Done", 1)


def test_killed_with_every_slot_busy_old_runs_go_on_and_new_ones_start(serve, service):
    server = serve(lambda: holding(service), env={**SOON, "COUNTERFOIL_CONCURRENCY": "2"})
    sdk = server.sdk()
    runs = [start(sdk) for _ in range(3)]
    runs.append((runs[0][0], sdk.runs.create(runs[0][0], "agent", input=EMPTY)["run_id"]))
    eventually(lambda: service.count() == 2)
    assert [status(sdk, run) for run in runs] == ["running", "running", "pending", "pending"]

    server.restart()
    runs.append(start(sdk))
    service.signal("go")
    service.signal("held")

    assert [len(sdk.runs.join(*run)["log"]) for run in runs] == [1, 1, 1, 2, 1]


def test_a_run_that_always_kills_its_server_fails_and_takes_no_other_with_it(serve_on, sqlite_db, service):
    def poison(_):
        service.wait("all are here")
        die()

    def slow(_):
        service.wait("all are here")
        time.sleep(0.5)  # So that it never gets further while the other is running beside it.
        return {"log": ["done"]}

    server = serve_on(sqlite_db, lambda: {"poison": pipeline(poison), "slow": pipeline(slow)})
    sdk = server.sdk()
    guilty, innocent = start(sdk, "poison"), start(sdk, "slow")
    eventually(lambda: status(sdk, guilty) == status(sdk, innocent) == "running")
    service.signal("all are here")
    for _ in range(5):
        assert server.process.exit_code(60) == -9
        server.start()

    assert sdk.runs.join(*guilty)["__error__"]["error"] == "crash_loop"
    assert sdk.runs.join(*innocent) == {"log": ["done"]}
    assert sdk.runs.wait(guilty[0], "slow", input=EMPTY) == {"log": ["done"]}


def test_sigterm_lets_a_send_be_recorded_and_the_run_finishes_after_a_restart(serve, service):
    def build():
        refund = make_refund(service, then=lambda: service.wait("go"))
        return pipeline(("pay", lambda _: {"log": [refund("A", 5)]}), ("last", lambda _: service.send("last") and {}))

    server = serve(build, env={"COUNTERFOIL_LEASE": "60"})
    sdk, http = server.sdk(), server.http()
    run = start(sdk)
    eventually(service.count)
    assert http.get("/ready").status_code == 200

    server.process.terminate()
    eventually(lambda: http.get("/ready").status_code == 503)
    service.signal("go")
    assert (server.process.exit_code(60), service.count("last")) == (0, 0)

    server.start()
    assert sdk.runs.join(*run) == {"log": [{"number": 1}]}
    assert [it["what"] for it in service.requests()] == ["refund", "last"]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("kind", ["sync", "async", "effect"])
def test_a_node_that_never_ends_does_not_hold_up_the_exit(serve_on, sqlite_db, service, kind):
    def build():
        def stick():
            if service.first_time("stuck"):
                service.signal("stuck")
                threading.Event().wait()

        async def blocking(_):
            stick()

        refund = make_refund(service, then=stick, lookup=finder(service))
        nodes = {"sync": lambda _: stick(), "async": blocking, "effect": lambda _: refund("A", 5) and None}
        return pipeline(("node", nodes[kind]), ("last", lambda _: {"log": ["done"]}))

    server = serve_on(sqlite_db, build, env={"COUNTERFOIL_DRAIN": "0.2"})
    run = start(server.sdk())
    service.wait("stuck")

    assert server.stop() == 0
    server.start()
    assert (server.sdk().runs.join(*run), service.count()) == ({"log": ["done"]}, kind == "effect")


def test_blocked_sync_nodes_stop_neither_health_checks_nor_other_runs(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, lambda: {"sync": holding(service), "quick": quick()})
    sdk, http = server.sdk(), server.http()

    runs = [start(sdk, "sync") for _ in range(40)]
    eventually(lambda: service.count("held") == 40)

    assert (http.get("/ok").status_code, http.get("/ready").status_code) == (200, 200)
    assert sdk.runs.wait(None, "quick", input=EMPTY) == {"log": ["done"]}
    assert {status(sdk, run) for run in runs} == {"running"}
    service.signal("go")
    assert [sdk.runs.join(*run)["log"] for run in runs] == [["held"]] * 40


def test_sys_exit_in_a_projects_code_ends_no_more_than_its_run(serve_on, sqlite_db, service):
    def build():
        async def leave(_):
            sys.exit(3)

        def lookup():
            return NotSeen() if service.first_time("lookup") else sys.exit(3)

        refund = make_refund(service, then=lambda: 1 / 0, lookup=lookup)
        return {
            "sync": pipeline(("leave", lambda _: sys.exit(3))),
            "async": pipeline(leave),
            "factory": lambda config: sys.exit(3),
            "lookup": pipeline(("pay", lambda _: refund("A", 5))),
            "quick": quick(),
        }

    server = serve_on(sqlite_db, build)
    sdk = server.sdk()
    start(sdk, "lookup")

    for graph in ("sync", "async", "factory"):
        assert "SystemExit" in str(sdk.runs.join(*start(sdk, graph))["__error__"])
    eventually(lambda: re.search(r"look.?up.*SystemExit", server.log))
    assert sdk.runs.wait(None, "quick", input=EMPTY) == {"log": ["done"]}


def test_a_free_slot_goes_to_the_tenant_that_has_fewest(serve_on, sqlite_db, service):
    server = serve_on(sqlite_db, lambda: holding(service), env={"COUNTERFOIL_CONCURRENCY": "2"})
    busy, quiet = (server.sdk(server.key("alice", tenant=name)) for name in ("busy", "quiet"))
    for number in range(5):
        start(busy, input={"log": [f"busy-{number}"]})
    eventually(lambda: service.count() == 2)
    start(quiet, input={"log": ["quiet"]})

    service.signal("busy-0")
    eventually(lambda: service.count() == 3)
    service.signal("quiet")
    eventually(lambda: service.count() == 4)

    assert [it["name"] for it in service.received()[2:]] == ["quiet", "busy-2"]


def test_a_client_that_waits_gets_no_extra_slot_and_passes_nobody(serve_on, sqlite_db, service):
    def build():
        async def find_work_late(self, find_work=Dispatcher._find_work):
            await asyncio.sleep(0.3)  # So that a freed slot stays free for a while.
            await find_work(self)

        Dispatcher._find_work = find_work_late
        return holding(service)

    sdk = serve_on(sqlite_db, build, env={"COUNTERFOIL_CONCURRENCY": "1"}).sdk()
    for name in ("warm", "second", "third"):
        service.signal(name)
    sdk.runs.wait(None, "agent", input={"log": ["warm"]})
    time.sleep(0.7)
    first, second = (sdk.runs.stream(None, "agent", input={"log": [name]}) for name in ("first", "second"))
    next(first), next(second)
    eventually(lambda: service.count() == 2)
    time.sleep(0.4)
    assert service.count() == 2

    service.signal("first")
    list(first)
    sdk.runs.wait(None, "agent", input={"log": ["third"]})
    list(second)

    assert [it["name"] for it in service.received()] == ["warm", "first", "second", "third"]


def test_the_sweep_expires_approvals_and_asks_about_unknown_outcomes(serve_on, sqlite_db, service):
    def build():
        def lookup():
            return NotSeen() if service.first_time("lookup") else finder(service)()

        doubtful = make_refund(service, name="doubtful", then=lambda: 1 / 0, lookup=lookup)
        return {
            "expiring": agent([make_refund(service, approve=True, expires=0.5)], REFUND),
            "doubtful": pipeline(("pay", lambda _: {"log": [doubtful("B", 5)]})),
        }

    sdk = serve_on(sqlite_db, build).sdk()
    expiring, doubtful = start(sdk, "expiring", HELLO), start(sdk, "doubtful")
    [interrupt] = sdk.runs.join(*expiring)["__interrupt__"]

    assert sdk.runs.join(*doubtful) == {"log": [{"number": 1}]}
    eventually(lambda: sdk.threads.get(expiring[0])["status"] == "idle")
    assert "expired" in sdk.threads.get(expiring[0])["values"]["messages"][-2]["content"]
    late = refusal(sdk.runs.wait, expiring[0], "expiring", command={"resume": {interrupt["id"]: APPROVE}})
    assert (late["status"], service.received()) == (409, [{"order": "B", "cents": 5}])


def test_runs_that_the_library_queues_are_picked_up(serve, make_app, service):
    def build():
        return {"agent": agent([make_refund(service, approve=True)], REFUND)}

    server, app = serve(build), make_app({**build(), "other": quick()})
    other = app.start(EMPTY, graph="other", wait=False)
    run = app.start(HELLO, graph="agent", wait=False)

    [approval] = eventually(lambda: app.run(run.id).approvals)
    app.approve(approval.id, wait=False)
    eventually(lambda: app.run(run.id).status == "succeeded")

    assert server.sdk().threads.get(run.thread)["values"]["messages"][-1]["content"] == "Done"
    assert (service.count(), app.run(other.id).status) == (1, "queued")


def test_two_servers_share_a_database_and_one_outlives_the_other(serve, service):
    def build():
        refund = make_refund(service, key=None)

        def hold(_):
            service.send("held", pid=os.getpid(), thread=get_config()["configurable"]["thread_id"])
            service.wait("go")

        return pipeline(("pay", lambda _: refund("A", 5) and None), hold, ("last", lambda _: {"log": ["done"]}))

    first, second = (serve(build, env={"COUNTERFOIL_CONCURRENCY": "3"}) for _ in range(2))
    runs = [start(first.sdk()) for _ in range(6)]
    eventually(lambda: service.count("held") == 6)
    held = service.received("held")
    assert (len({it["pid"] for it in held}), len({it["thread"] for it in held})) == (2, 6)

    first.kill()
    service.signal("go")

    sdk = second.sdk()
    assert [list(sdk.runs.join_stream(*run))[-1].data for run in runs] == [{"log": ["done"]}] * 6
    assert (service.count("refund"), service.count("held")) == (6, 9)


def test_it_is_not_ready_while_postgresql_is_down_and_goes_on_after(serve_on, postgres, postgres_db, service):
    def build():
        refund = make_refund(service, then=lambda: service.wait("go"))
        return pipeline(("pay", lambda _: {"log": [refund("A", 5)]}))

    server = serve_on(postgres_db, build)
    sdk, http = server.sdk(), server.http()
    run = start(sdk)
    stream = sdk.runs.join_stream(*run)
    next(stream)
    eventually(service.count)

    postgres.crash()
    try:
        service.signal("go")
        assert (http.get("/ready").status_code, http.get("/ok").status_code) == (503, 200)
    finally:
        postgres.start()

    eventually(lambda: http.get("/ready").status_code == 200)
    assert list(stream)[-1].data == sdk.runs.join(*start(sdk)) == {"log": [{"number": 1}]}
    assert service.count() == 1


def test_a_run_whose_node_is_gone_at_restart_says_so_and_goes_on_once_it_is_back(serve_on, sqlite_db, service):
    def build(name):
        refund, asking = make_refund(service), make_refund(service, name="asking", approve=True)

        def pay(_):
            receipt = refund("A", 5)
            service.signal("paid")
            service.wait("go")
            return {"log": [receipt]}

        return {"agent": pipeline((name, pay)), "asking": pipeline((name, lambda _: {"log": [asking("B", 5)]}))}

    server = serve_on(sqlite_db, lambda: build("old"))
    sdk = server.sdk()
    run, paused = start(sdk), start(sdk, "asking")
    approve = {"resume": {sdk.runs.join(*paused)["__interrupt__"][0]["id"]: APPROVE}}
    service.wait("paid")

    server.restart(lambda: build("new"))
    service.signal("go")
    error, refused = sdk.runs.join(*run)["__error__"], refusal(sdk.runs.wait, paused[0], "asking", command=approve)
    assert (error["error"], refused["code"], service.count()) == ("graph_changed", "graph_changed", 1)
    assert "'old'" in error["message"]

    server.restart(lambda: build("old"))
    assert sdk.runs.wait(run[0], "agent") == {"log": [{"number": 1}]}
    assert (sdk.runs.wait(paused[0], "asking", command=approve), service.count()) == ({"log": [{"number": 2}]}, 2)
