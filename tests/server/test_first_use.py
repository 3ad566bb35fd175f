"""What a server loads only when it is first needed: rare routes, and DBOS."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.routing import iter_route_contexts
from langgraph_sdk import get_sync_client

from counterfoil import App
from counterfoil.core.errors import Unavailable
from counterfoil.engine import graph_loop
from counterfoil.server import app
from counterfoil.server.manifest import Http
from counterfoil.store.runs import queue_entries
from tests.support.agents import pipeline
from tests.support.server import Worker
from tests.support.service import eventually

EMPTY = {"log": []}
LISTS_MODULES = """
import sys
from langgraph.graph import START, StateGraph

graph = StateGraph(dict).add_node("look", lambda _: {"modules": list(sys.modules)}).add_edge(START, "look").compile()
"""
LATER = {
    *("alembic", "apprise", "authlib", "cel", "chanx", "dbos", "fastmcp", "genai_prices", "jsonschema", "mcp"),
    *("numpy", "omegaconf", "prometheus_client", "structlog"),
    *(f"counterfoil.server.{name}" for name in ("mcp", "notices", "ops", "sso.routes", "v1", "websocket")),
    *(f"counterfoil.server.sdk.routes.{name}" for name in ("assistants", "graphs", "store")),
}


def greeter():
    return pipeline(("greet", lambda _: {"log": ["hello"]}))


def test_a_first_run_loads_nothing_that_it_does_not_need(db, tmp_path):
    (tmp_path / "agent.py").write_text(LISTS_MODULES)
    (tmp_path / "langgraph.json").write_text(json.dumps({"graphs": {"agent": "./agent.py:graph"}}))
    command = [sys.executable, "-m", "counterfoil", "serve", "--port", "0", "--db", db]

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            with get_sync_client(url=server.stdout.readline().split()[-1], api_key=None) as sdk:
                loaded = sdk.runs.wait(sdk.threads.create()["thread_id"], "agent", input={})["modules"]
        finally:
            server.kill()

    assert ("counterfoil.server.sdk.routes.runs" in loaded, LATER.intersection(loaded)) == (True, set())


def test_a_path_is_tried_against_the_same_routes_whatever_was_loaded_before():
    def listed(routes):  # None is included under a prefix.
        return [it.original_route for it in iter_route_contexts(routes.routes)]

    def candidates(routes, path):
        return [it for it in listed(routes) if it.path_regex.match(path)]

    whole = app.routes_for(Http())
    paths = {re.sub(r"\{.*?\}", "crons", it.path) for it in listed(whole)} - {"/openapi.json"}
    by_segment = {path.split("/")[1]: app.Routes(Http(), is_lazy=True) for path in paths}

    for path in sorted(paths):
        routes = by_segment[path.split("/")[1]]
        asyncio.run(routes.load_for(path))
        assert candidates(routes.app, path) == candidates(whole, path) != []
    assert json.dumps(by_segment["store"].app.openapi()) == json.dumps(whole.openapi())


def test_other_requests_are_answered_while_routes_load(serve_on, sqlite_db, service):
    def build():
        def load_slowly(http, load=app._GROUP_OF["v1"]):
            service.send("loading")
            service.wait("go")
            return load(http)

        app._GROUP_OF["v1"] = load_slowly
        return greeter()

    server = serve_on(sqlite_db, build)
    with ThreadPoolExecutor() as pool:
        firsts = [pool.submit(server.http().get, "/v1/me") for _ in range(2)]
        eventually(service.count)
        assert server.sdk().runs.wait(None, "agent", input=EMPTY) == {"log": ["hello"]}
        assert not any(it.done() for it in firsts)
        service.signal("go")

    assert ([it.result().status_code for it in firsts], service.count()) == ([200, 200], 1)


def test_a_run_that_a_dead_worker_had_queued_is_picked_up(serve_on, postgres_db, tmp_path, service):
    def build():
        return {
            "agent": greeter(),
            "other": pipeline(("hold", lambda _: (service.send("held"), service.wait("never")))),
        }

    with App(build(), postgres_db) as client:
        client.start(EMPTY, graph="other", wait=False)
        with Worker(tmp_path / "worker", postgres_db, build, arguments=["--concurrency", "1"]) as worker:
            eventually(service.count)
            run = client.start(EMPTY, graph="agent", wait=False)
            eventually(lambda: worker.write(lambda tx: queue_entries.is_any_queued(tx, ["agent"])))

        serve_on(postgres_db, greeter)

        eventually(lambda: client.run(run.id).status == "succeeded")


def test_the_queue_is_made_when_runs_first_wait_and_again_if_that_fails(serve_on, postgres, postgres_db, service):
    def build():
        from dbos import DBOS

        def launch(real=DBOS.launch):
            if service.first_time("launch"):
                raise Unavailable("The database is away.")
            real()
            service.signal("launched")

        DBOS.launch = launch
        graph_loop._BLOCKED_SECONDS = 3600  # Or a slow machine would add a warning to the log.
        return pipeline(("wait", lambda _: service.wait("launched")))

    postgres.execute("DROP SCHEMA cf_dbos CASCADE", postgres_db.rpartition("/")[2])
    server = serve_on(postgres_db, build, env={"COUNTERFOIL_CONCURRENCY": "1"})
    sdk = server.sdk()

    runs = [sdk.runs.create(sdk.threads.create()["thread_id"], "agent", input=EMPTY) for _ in range(3)]

    assert [sdk.runs.join(it["thread_id"], it["run_id"]) for it in runs] == [EMPTY] * 3
    assert server.log.splitlines()[2:] == ["Warning: Could not look for runs. The database is away."]


def test_a_role_that_may_not_make_the_queue_is_refused_at_the_start(serve_on, postgres, postgres_db):
    name = postgres_db.rpartition("/")[2]
    postgres.execute(f"DROP SCHEMA cf_dbos CASCADE; CREATE ROLE {name} LOGIN", name)
    postgres.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}", name)

    with pytest.raises(ChildProcessError, match="permission denied for database"):
        serve_on(postgres_db.replace("//test@", f"//{name}@"), greeter)


def test_a_project_that_uses_dbos_itself_is_refused_at_the_start(serve_on, postgres_db, tmp_path):
    def build():
        from dbos import DBOS

        DBOS(config={"name": "theirs", "system_database_url": f"sqlite:///{tmp_path}/theirs.db", "enable_otlp": False})
        return greeter()

    with pytest.raises(ChildProcessError, match="uses DBOS itself"):
        serve_on(postgres_db, build)
