"""Workers on DBOS and PostgreSQL, as real processes beside an API that drives nothing."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
import typer
import yaml
from dbos import DBOS
from langgraph.config import get_stream_writer

from conformance.chaos import checker
from counterfoil import App, Principal, current
from counterfoil.cli.program import program
from counterfoil.store.db import engines
from tests.cli.command import Project
from tests.support.agents import HELLO, agent, call, pipeline
from tests.support.effects import finder, make_refund
from tests.support.postgres import POOLED_SESSIONS, SPACED, pgbouncer
from tests.support.processes import at, die, freeze
from tests.support.server import APPROVE, Worker
from tests.support.service import eventually

EMPTY = {"log": []}


@pytest.fixture
def start_worker(tmp_path, postgres_db):
    with ExitStack() as workers:
        folders = (tmp_path / f"worker-{number}" for number in itertools.count())
        yield lambda build, *arguments, **options: workers.enter_context(
            Worker(next(folders), postgres_db, build, arguments=arguments, **options)
        )


@pytest.fixture
def app_of(postgres_db):
    with ExitStack() as apps:
        yield lambda **graphs: apps.enter_context(App(graphs, postgres_db))


@pytest.fixture
def status(tmp_path, postgres_db):
    return lambda *arguments: Project(tmp_path)("status", "--db", postgres_db, *arguments)


def ended(app, run, **options):
    return eventually(lambda: (it := app.run(run.id, **options)).status not in ("queued", "running") and it)


def test_an_api_streams_and_approves_what_workers_drive(serve_on, postgres, postgres_db, start_worker, service, status):
    def build():
        refund = make_refund(service, approve=True, then=lambda: get_stream_writer()("paid"))
        return agent([refund], call("refund", order="A1", cents=50), "It is on its way")

    sdk = serve_on(postgres_db, build, arguments=["--no-worker"]).sdk()
    thread = sdk.threads.create()["thread_id"]
    run = sdk.runs.create(thread, "agent", input={"messages": ["Hi"]})
    assert "Queued for agent, which no worker has 1" in " ".join(status().exits(0).out.split())
    postgres.execute("DROP SCHEMA cf_dbos CASCADE", postgres_db.rpartition("/")[2])
    with ThreadPoolExecutor(2) as pool:  # Both make DBOS's tables at once.
        workers = list(pool.map(start_worker, [build] * 2))

    [interrupt] = sdk.runs.join(thread, run["run_id"])["__interrupt__"]
    found = status("--json").json()
    assert ([it["running"] for it in found["workers"]], found["queued"], found["approvals"]["count"]) == ([0, 0], {}, 1)
    resume, modes = {"resume": {interrupt["id"]: APPROVE}}, ["custom", "messages-tuple"]
    parts = list(sdk.runs.stream(thread, "agent", command=resume, stream_mode=modes))

    tokens = [it.data[0]["content"] for it in parts if it.event == "messages" and it.data[0]["type"] != "tool"]
    assert ("".join(tokens), len(tokens) > 1, service.count()) == ("It is on its way", True, 1)
    assert [it.data for it in parts if it.event == "custom"] == ["paid"]
    with psycopg.connect(postgres_db, autocommit=True) as connection:
        eventually(lambda: not connection.execute("SELECT 1 FROM cf_dbos.workflow_status").fetchall())
    assert ([worker.stop() for worker in workers], status("--json").json()["workers"]) == ([0, 0], [])
    assert [len(worker.log.splitlines()) for worker in workers] == [2, 2]


@pytest.mark.parametrize("fault", [die, freeze])
def test_a_run_is_taken_over_from_a_dead_or_frozen_worker_and_pays_once(start_worker, app_of, service, fault):
    def build():
        return agent([make_refund(service, lookup=finder(service))], call("refund", order="A1", cents=50))

    first, app = start_worker(build, "--lease", "2", hooks=[at("effect.sent", fault)]), app_of(agent=build())
    run = app.start(HELLO, wait=False)
    eventually(service.count)
    second = start_worker(build)

    assert (eventually(lambda: app.run(run.id).status == "succeeded"), service.count()) == (True, 1)
    if fault is freeze:
        second.kill()
        first.process.thaw()
        assert (ended(app, app.start(HELLO, wait=False)).status, service.count()) == ("succeeded", 1)


def test_a_run_that_a_worker_had_dequeued_but_not_claimed_is_queued_again(start_worker, app_of, service):
    def build():
        def make(config):
            if service.first_time("factory"):
                die()
            return pipeline(("note", lambda _: {"log": ["ran"]}))

        return {"agent": make}

    app = app_of(agent=pipeline(("note", lambda _: None)))
    runs = [app.start(EMPTY, wait=False) for _ in range(3)]  # More than it has room for, so they are queued.
    first = start_worker(build, "--lease", "2", "--concurrency", "1")
    assert first.process.exit_code(60) is not None
    start_worker(build)

    assert [ended(app, run).output for run in runs] == [{"log": ["ran"]}] * 3


def slow_if_asked(service):
    def work(state):
        service.send("run")
        if state["log"]:
            service.wait("go")

    return pipeline(work)


def test_a_worker_with_room_takes_what_waits_in_a_full_one_ahead_of_the_queue(
    start_worker, app_of, service, postgres_db
):
    build = partial(slow_if_asked, service)
    start_worker(build, "--concurrency", "1")
    app = app_of(agent=build())
    slow = app.start({"log": ["slow"]}, wait=False)
    eventually(service.count)
    quick = [app.start(EMPTY, wait=False) for _ in range(3)]
    with psycopg.connect(postgres_db, autocommit=True) as connection:
        statuses = "SELECT status FROM cf_dbos.workflow_status ORDER BY status"
        eventually(lambda: connection.execute(statuses).fetchall() == [("ENQUEUED",), ("PENDING",), ("PENDING",)])
        with connection.transaction():
            connection.execute("LOCK cf_dbos.workflow_status IN SHARE MODE")  # The queue stands still.
            start_worker(build, "--concurrency", "1")
            eventually(lambda: [app.run(run.id).status for run in quick].count("succeeded") == 2)

    assert ({ended(app, run).status for run in quick}, app.run(slow.id).status) == ({"succeeded"}, "running")
    service.signal("go")
    assert (ended(app, slow).status, service.count()) == ("succeeded", 4)


def test_runs_that_keep_dying_go_one_at_a_time_and_hold_up_no_other(start_worker, app_of, service, postgres_db):
    build = partial(slow_if_asked, service)
    app = app_of(agent=build())
    suspects = [app.start({"log": ["slow"]}, wait=False) for _ in range(4)]
    with psycopg.connect(postgres_db) as connection:
        connection.execute("UPDATE cf_runs SET recoveries = 2")
    start_worker(build, "--concurrency", "2")
    eventually(service.count)

    assert (ended(app, app.start(EMPTY, wait=False)).status, service.count()) == ("succeeded", 2)
    service.signal("go")
    assert [ended(app, run).status for run in suspects] == ["succeeded"] * 4


def test_a_worker_takes_only_its_graphs_and_no_tenant_waits_behind_anothers_backlog(start_worker, app_of, service):
    def build():
        def work(_):
            service.send("run", tenant=current().principal.tenant)

        return {"agent": pipeline(work)}

    app, small = app_of(**build(), other=pipeline(("note", lambda _: None))), Principal("ann", "small")
    other = app.start(EMPTY, graph="other", wait=False)
    backlog = [app.start(EMPTY, graph="agent", wait=False) for _ in range(40)]
    late = app.start(EMPTY, graph="agent", by=small, wait=False)
    start_worker(build, "--concurrency", "1")

    assert ended(app, late, by=small).status == "succeeded"
    assert service.received().index({"tenant": "small"}) < 30
    assert (ended(app, backlog[-1]).status, app.run(other.id).status, service.count()) == ("succeeded", "queued", 41)


def test_sigterm_finishes_the_send_and_new_code_finishes_the_run(start_worker, app_of, service, status):
    def build(version):
        refund = make_refund(service, then=lambda: service.wait("go"))
        return pipeline(("pay", lambda _: refund("A1", 50) and None), ("note", lambda _: {"log": [version]}))

    old, app = start_worker(lambda: build("old"), "--lease", "60"), app_of(agent=build("none"))
    run = app.start(EMPTY, wait=False)
    eventually(service.count)
    old.process.terminate()
    start_worker(lambda: build("new"))
    assert [it["running"] for it in status("--json").json()["workers"]] == [1, 0]
    service.signal("go")

    assert (old.process.exit_code(60), ended(app, run).output, service.count()) == (0, {"log": ["new"]}, 1)


def test_behind_pgbouncer_in_transaction_mode_polling_is_enough(serve_on, postgres, postgres_db, tmp_path, service):
    def build():
        return agent([make_refund(service, key=None, approve=True)], call("refund", order="A1", cents=50))

    with pgbouncer(postgres) as port:
        pooled = postgres_db.replace(f":{postgres.port}/", f":{port}/")
        api = serve_on(pooled, build, arguments=["--no-worker"])

        def refund(sdk):
            thread = sdk.threads.create()["thread_id"]
            [interrupt] = sdk.runs.wait(thread, "agent", input={"messages": ["Hi"]})["__interrupt__"]
            resume = {"resume": {interrupt["id"]: APPROVE}}
            return list(sdk.runs.stream(thread, "agent", command=resume))[-1].data["messages"][-1]["content"]

        few_slots = ["--concurrency", "1"]  # So that runs go through the queue.
        with Worker(tmp_path / "worker", pooled, build, arguments=few_slots) as worker, ThreadPoolExecutor(8) as pool:
            assert (list(pool.map(refund, [api.sdk()] * 8)), service.count()) == (["Done"] * 8, 8)
        api.kill()
        with ExitStack() as stack:  # An open transaction on each of the pooler's sessions.
            neighbours = [stack.enter_context(psycopg.connect(pooled)) for _ in range(POOLED_SESSIONS)]
            found = {it.execute("SHOW idle_in_transaction_session_timeout").fetchone() for it in neighbours}
        assert (found, [len(process.log.splitlines()) for process in (api, worker)]) == ({("0",)}, [2, 2])

        postgres.execute("DROP SCHEMA cf_dbos CASCADE", postgres_db.rpartition("/")[2])
        with pytest.raises(ChildProcessError, match="once on a direct connection"):
            worker.start()


def test_a_url_with_spaces_serves_a_worker_and_a_backup(tmp_path, postgres_db, app_of):
    def build():
        return pipeline(("greet", lambda _: {"log": ["hello"]}))

    with Worker(tmp_path / "worker", postgres_db + SPACED, build):
        app = app_of(agent=build())
        assert ended(app, app.start(EMPTY, wait=False)).output == {"log": ["hello"]}

    Project(tmp_path)("db", "backup", str(tmp_path / "backup"), "--db", postgres_db + SPACED).exits(0)


def test_a_worker_outlives_a_restart_of_postgresql(start_worker, app_of, postgres):
    start_worker(lambda: agent([]))
    app = app_of(agent=agent([]))
    assert ended(app, app.start(HELLO, wait=False)).status == "succeeded"

    postgres.crash()
    postgres.start()

    assert ended(app, app.start(HELLO, wait=False)).status == "succeeded"


def test_an_outage_while_the_queue_is_set_up_exits_like_any_other(start_worker, postgres, postgres_db):
    server, name = postgres.url(), postgres_db.rpartition("/")[2]

    def build_and_cut_off():
        def migrate(*arguments, real=DBOS.migrate, **options):
            with psycopg.connect(server, autocommit=True) as connection:
                connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            real(*arguments, **options)

        DBOS.migrate = migrate
        return agent([])

    (worker := start_worker(lambda: agent([]))).kill()

    with pytest.raises(ChildProcessError, match=r"\AError: The database postgresql://.* cannot be used: .*\n\Z"):
        worker.start(build_and_cut_off)
    assert worker.process.exit_code() == 6


def test_status_does_not_say_that_no_worker_has_an_unnamed_graph(start_worker, postgres_db, service, status):
    def queues():
        return [" ".join(line.split()[:-2]) for line in status().exits(0).out.splitlines() if "Queued" in line]

    build = partial(slow_if_asked, service)
    with App(build(), postgres_db) as app:
        runs = [app.start({"log": ["slow"]}, wait=False) for _ in range(2)]
        assert queues() == ["Queued for an App's unnamed graph, which no worker has"]
        start_worker(build, "--concurrency", "1")
        eventually(service.count)

        assert queues() == ["Queued for an App's unnamed graph"]
        service.signal("go")
        assert [ended(app, run).status for run in runs] == ["succeeded"] * 2


def test_dboss_engine_waits_for_the_database_and_does_not_fail(postgres, postgres_db, monkeypatch):
    allow = f"ALTER DATABASE {postgres_db.rpartition('/')[2]} ALLOW_CONNECTIONS "
    postgres.execute(allow + "false")
    monkeypatch.setattr(engines, "time", SimpleNamespace(sleep=lambda _: postgres.execute(allow + "true")))
    engines.wait_out_outages(engine := engines.create(engines.parse(postgres_db), 10))

    assert engines.look_for_schema(engine, "cf_dbos") == (False, True)
    engine.dispose()


@pytest.mark.parametrize(("streamed", "count"), [(2, 0), (1, 1), (0, 1)])
def test_the_chaos_checker_finds_a_stream_that_stopped_short(streamed, count):
    events = [{"seq": 1, "kind": "run.accepted"}, {"seq": 2, "kind": "run.succeeded"}]
    items = {"/runs": [{"id": "r", "status": "succeeded", "effects": []}], "/events": events}
    followed = {"order": "A1", "run": "r", "events": [list(it.values()) for it in events[:streamed]]}
    api = SimpleNamespace(call=lambda _, path, params: {"items": items[path]})
    mail = SimpleNamespace(received=lambda: [{"order": "A1"}])
    diary = SimpleNamespace(received={"approved": [], "followed": [followed]}.get)

    assert len(list(checker.findings(api, SimpleNamespace(requests=list), mail, diary, ["A1"], Counter()))) == count


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["worker"], "A worker needs PostgreSQL"),
        (["serve", "--port", "0", "--no-worker"], "--no-worker needs PostgreSQL"),
        (["worker", "--lease", "soon"], "--lease cannot be used"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, arguments, words):
    (project := Project(tmp_path)).configure()

    project(*arguments).refuses(2, words)


def test_the_compose_files_commands_exist():
    services = yaml.safe_load((Path(__file__).parents[2] / "deploy" / "compose.yaml").read_text())["services"]
    commands = typer.main.get_command(program).commands

    given = [
        commands[name].make_context(name, rest).params
        for name, *rest in (services[it]["command"] for it in ("api", "worker"))
    ]

    assert (given[0]["no_worker"], given[1]["concurrency"]) == (True, 64)
