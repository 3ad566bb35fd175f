"""What `counterfoil serve` makes of a project and of its environment."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest
from langgraph_sdk import get_sync_client
from langgraph_sdk.runtime import ServerRuntime
from starlette.applications import Starlette

from counterfoil import InvalidInput
from counterfoil.server.options import Options
from tests.support.agents import agent, call, pipeline
from tests.support.effects import finder, make_refund
from tests.support.processes import at, die
from tests.support.server import APPROVE, HELLO, refusal
from tests.support.service import eventually

EMPTY = {"log": []}
SOURCE = """
import os
from langgraph.graph import START, StateGraph

builder = StateGraph(dict).add_node("say", lambda _: {"said": %s}).add_edge(START, "say")
graph = builder.compile()
"""


def saying(word):
    return pipeline(("say", lambda _: {"log": [word]}))


def test_graphs_come_from_files_and_modules_with_the_projects_environment(serve_on, sqlite_db):
    server = serve_on(sqlite_db, lambda: saying("unused"))
    folder = server.folder
    (folder / "lib" / "shop").mkdir(parents=True)
    (folder / "lib" / "shop" / "flow.py").write_text(SOURCE % "[os.environ['COLOUR'], os.environ['SHAPE']]")
    (folder / "agent.py").write_text(SOURCE % "open('prompt.txt').read()")
    (folder / "prompt.txt").write_text("Be brief")
    (folder / "settings.env").write_text("COLOUR=red\nSHAPE=round\nCOUNTERFOIL_MAX_QUEUED=1\n")
    graphs = {"file": "./agent.py:graph", "builder": {"path": "./agent.py:builder"}, "module": "shop.flow:graph"}
    image = {"python_version": "3.12", "dockerfile_lines": ["RUN true"], "image_distro": "wolfi", "$schema": "x"}
    server._manifest = {"graphs": graphs, "dependencies": [".", "./lib", "httpx"], "env": "settings.env", **image}

    server.restart(env={"SHAPE": "square"})

    sdk = server.sdk()
    assert [sdk.runs.wait(None, name, input={})["said"] for name in graphs] == ["Be brief"] * 2 + [["red", "square"]]
    sdk.runs.create(None, "file", input={}, after_seconds=60)
    assert refusal(sdk.runs.create, None, "file", input={}, after_seconds=60)["status"] == 429
    assert "Serving file, builder, module at" in server.log
    assert "Warning" not in server.log


def test_each_kind_of_factory_is_called_for_each_run(serve_on, sqlite_db, service):
    def build():
        def by_config(config):
            return saying(config["configurable"].get("word"))

        def by_runtime(runtime: ServerRuntime):
            running = runtime.execution_runtime
            return saying(running and running.context["word"])

        async def by_both(runtime: ServerRuntime, config):
            return saying(runtime.store and config["configurable"].get("word"))

        def using(word):
            return pipeline(("say", lambda _: service.send("use") and {"log": [word]}))

        @contextmanager
        def managed(config):
            service.send("open")
            yield using(config["configurable"].get("word"))
            service.send("close")

        @asynccontextmanager
        async def async_managed(config):
            with managed(config) as graph:
                yield graph

        return {it.__name__: it for it in (by_config, by_runtime, by_both, managed, async_managed)}

    server = serve_on(sqlite_db, build)
    sdk, threads = server.sdk(), {}
    for name in ("by_config", "by_runtime", "by_both", "managed", "async_managed"):
        thread = threads[name] = sdk.threads.create()["thread_id"]
        for word in ("one", "two"):
            output = sdk.runs.wait(thread, name, input=EMPTY, context={"word": word})
            eventually(lambda: service.count("open") == service.count("close"))
        assert output == {"log": ["one", "two"]}
    assert [it["what"] for it in service.requests()] == ["open", "use", "close"] * 4

    server.restart()
    for name, thread in threads.items():
        assert sdk.threads.get_state(thread)["values"] == {"log": ["one", "two"]}
        assert "say" in [node["id"] for node in sdk.assistants.get_graph(name)["nodes"]]


def test_a_factory_that_fails_fails_its_run(serve_on, sqlite_db):
    sdk = serve_on(sqlite_db, lambda: {"raising": lambda config: config["absent"], "wrong": lambda config: 5}).sdk()

    for name, cause in (("raising", "KeyError"), ("wrong", "int")):
        *_, last = sdk.runs.stream(None, name, input=EMPTY)
        assert (last.event, cause in last.data["message"]) == ("error", True)


def test_an_effect_made_in_a_factory_is_gated_and_recovered_across_restarts(serve_on, sqlite_db, service):
    def factory(config):
        refund = make_refund(service, approve=True, lookup=finder(service))
        return agent([refund], call("refund", order=config["configurable"]["order"], cents=5))

    server = serve_on(sqlite_db, lambda: factory)
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]
    [interrupt] = sdk.runs.wait(thread, "agent", input=HELLO, context={"order": "A"})["__interrupt__"]
    assert service.count() == 0

    server.restart(hooks=[at("effect.sent", lambda: (service.wait("accepted"), die()))])
    run = sdk.runs.create(thread, "agent", command={"resume": {interrupt["id"]: APPROVE}})["run_id"]
    service.signal("accepted")
    assert server.process.exit_code(30) == -9
    server.start()

    assert sdk.runs.join(thread, run)["messages"][-1]["content"] == "Done"
    assert service.received() == [{"order": "A", "cents": 5}]


def test_threads_expire_and_keys_that_do_nothing_here_are_named(serve_on, sqlite_db, service):
    manifest = {"checkpointer": {"ttl": {"default_ttl": 0.01}}, "ui": {"a": "b"}}
    server = serve_on(sqlite_db, lambda: pipeline(("hold", lambda _: service.wait("go"))), manifest=manifest)
    sdk = server.sdk()
    lasting = sdk.threads.create(ttl=60)["thread_id"]
    run = sdk.runs.create("busy", "agent", input=EMPTY, if_not_exists="create")["run_id"]
    sdk.threads.create()

    eventually(lambda: {it["thread_id"] for it in sdk.threads.search()} == {lasting, "busy"})
    assert sdk.runs.get("busy", run)["status"] in ("pending", "running")
    service.signal("go")
    eventually(lambda: [it["thread_id"] for it in sdk.threads.search()] == [lasting])
    assert re.findall(r"Warning: `(.*)` in langgraph.json is not supported", server.log) == ["ui"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("CONCURRENCY", ["0", "many", "1.5"]),
        ("LEASE", ["0", "-1", "soon", "nan", "inf", "1e999", "9" * 400, "²"]),
        ("DRAIN", ["-1", "1 fortnight"]),
        ("MAX_QUEUED", ["-1"]),
        ("RATE", ["5", "0/second", "fast"]),
        ("PUBLIC_URL", ["desk.example", "ftp://desk.example", "https://", "https://desk.example:99999"]),
        ("PUBLIC_URL", [f"https://{it}" for it in ("a:b@desk.example", "a/?b", "a/#/b", "a/console/", "a/b c", "a/>")]),
        ("WEBHOOK_URLS", ["hooks.example", "ftp://hooks.example", "https://unsigned.example"]),
        ("WEBHOOK_HOSTS", ["https://hooks.example", "hooks.example/path"]),
        ("WEBHOOK_SECRET", ["c2hvcnQ=", "not base64!", "é" * 40, "whsec_"]),
    ],
)
def test_a_setting_that_cannot_be_used_is_named(monkeypatch, name, values):
    for value in values:
        monkeypatch.setenv(f"COUNTERFOIL_{name}", value)
        with pytest.raises(InvalidInput, match=f"COUNTERFOIL_{name}") as refused:
            Options.from_environment()
        assert name != "WEBHOOK_SECRET" or value not in refused.value.message


def test_the_public_url_is_spelled_as_a_browser_spells_it():
    assert Options(public_url="HTTPS://Desk.Example:443/").public_url == "https://desk.example"
    assert Options(public_url="http://[::1]:8080/agents/").public_url == "http://[::1]:8080/agents"


def test_a_server_that_cannot_start_says_why_in_one_line(serve_on, sqlite_db):
    def why(build=lambda: saying("hello"), **options):
        with pytest.raises(ChildProcessError) as refused:
            serve_on(sqlite_db, build, **options)
        return str(refused.value).splitlines()

    @asynccontextmanager
    async def failing(_):
        raise OSError("no pool")
        yield

    with socket.create_server(("127.0.0.1", 0)) as taken:
        [in_use] = why(arguments=["--port", str(taken.getsockname()[1])])
    [encrypted] = why(manifest={"encryption": {"path": "./a.py:b"}})
    [setting] = why(env={"COUNTERFOIL_DRAIN": "soon"})
    [missing] = why(manifest={"graphs": {"agent": "./absent.py:graph"}})

    assert "Try another --port" in in_use
    assert "unencrypted" in encrypted
    assert "$COUNTERFOIL_DRAIN" in setting
    assert "absent.py" in missing
    assert "lifespan failed" in why(lambda: {"agent": saying("hello"), "app": Starlette(lifespan=failing)})[-1]


def test_a_second_signal_ends_the_drain_without_a_traceback(serve_on, sqlite_db, service):
    def hold(_):
        service.signal("held")
        threading.Event().wait()

    @asynccontextmanager
    async def lifespan(_):
        yield
        service.send("closing")

    def build():
        return {"agent": pipeline(hold), "app": Starlette(lifespan=lifespan)}

    server = serve_on(sqlite_db, build, env={"COUNTERFOIL_DRAIN": "1h"})
    http = server.http()
    http.post("/runs", json={"assistant_id": "agent", "input": EMPTY}).raise_for_status()
    service.wait("held")
    server.process.terminate()
    eventually(lambda: http.get("/ready").status_code == 503)

    assert server.stop() == 0
    assert "Traceback" not in server.log
    assert service.count("closing") == 1


@contextmanager
def reloading(folder):
    """Gives the parent process, and a function that waits for its next server and returns what that says."""
    (folder / "agent.py").write_text(SOURCE % "['first', os.getpid()]")
    (folder / "langgraph.json").write_text(json.dumps({"graphs": {"agent": "./agent.py:graph"}}))
    log, seen = folder / "log", []

    def next_server():
        seen.append(eventually(lambda: re.findall(r" at (http://.*)\n", log.read_text())[len(seen) :], 90)[0])
        with get_sync_client(url=seen[-1], api_key=None) as sdk:
            return sdk.runs.wait("t", "agent", input={}, if_not_exists="create")["said"]

    command = [sys.executable, "-m", "counterfoil", "serve", "--reload", "--port", "0"]
    with log.open("w") as out, subprocess.Popen(command, cwd=folder, stdout=out, stderr=out) as parent:
        try:
            yield parent, next_server
        finally:
            parent.terminate()
            print(log.read_text())


def has_ended(pid):
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")  # In a container there may be nobody to collect an orphan.
        return stat.exists() and ") Z " in stat.read_text()
    except (ProcessLookupError, FileNotFoundError):
        return True


def test_reload_restarts_on_a_change_and_outlasts_a_syntax_error(tmp_path):
    with reloading(tmp_path) as (parent, next_server):
        word, first = next_server()
        assert word == "first"

        (tmp_path / "agent.py").write_text("def (")
        eventually(lambda: "Waiting for a change" in (tmp_path / "log").read_text(), 90)
        assert "SyntaxError" in (tmp_path / "log").read_text()
        (tmp_path / "agent.py").write_text(SOURCE % "['the second', os.getpid()]")
        word, second = next_server()
        assert (word, has_ended(first)) == ("the second", True)

        parent.terminate()
        assert (parent.wait(60), has_ended(second)) == (0, True)


def test_reloads_server_does_not_outlive_a_parent_that_is_killed(tmp_path):
    with reloading(tmp_path) as (parent, next_server):
        _, child = next_server()
        parent.kill()
        try:
            eventually(lambda: has_ended(child))
        finally:
            if not has_ended(child):
                os.kill(child, 9)
