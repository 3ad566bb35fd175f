"""The commands with `--url`, against a real server, from a folder that has no project."""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypedDict

import pytest
from langgraph.types import interrupt
from langgraph_sdk import Auth

from counterfoil import current
from tests.cli.command import environment, python
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.processes import at, die
from tests.support.service import eventually


class Job(TypedDict, total=False):
    order: str
    answer: Any
    receipt: Any


def desk(service, **options):
    return lambda: agent([make_refund(service, **options)], call("refund", order="A\u202e", cents=5), "All\x1b[2J done")


def troubled(service):
    """It fails once, asks a question, and then loses the reply to its first refund."""

    def lose_reply():
        if service.first_time("reply"):
            raise TimeoutError

    def build():
        refund = make_refund(service, then=lose_reply)

        def ask(state):
            if service.first_time("ask"):
                raise ValueError("broken")
            return {"answer": [interrupt("Sure?"), current().context]}

        def pay(state):
            return {"receipt": refund(state["order"], 5)}

        return {"job": pipeline(ask, ("inner", pipeline(pay, state=Job)), state=Job), "other": agent([])}

    return build


def held(service):
    """Its refund arrives, and then takes until the test says so."""

    def hold():
        service.signal("sent")
        service.wait("go on")

    return desk(service, then=hold)


def suggested(said, verb):
    return shlex.split(re.search(rf"counterfoil ({verb} .*)", said)[1])


@pytest.fixture
def serve_one(serve_on, sqlite_db):
    return partial(serve_on, sqlite_db)


def test_a_server_and_its_database_give_the_same_output(serve, service, empty, project):
    server = serve(desk(service, approve=True))
    remote = partial(empty, COUNTERFOIL_URL=server.url)

    def same(*arguments):
        there, here = remote(*arguments), project(*arguments, COUNTERFOIL_DB=server.db)
        assert there == here
        return there

    waiting = empty("run", "Hello", "--url", server.url).exits(3)
    [approval] = same("approvals", "--json").json()
    assert "\\u202e" in same("approvals").exits(0).out
    assert service.count() == 0

    done = empty(*suggested(waiting.out, "approve"), "--reason", "Checked").exits(0)
    assert "  > All\\u001b[2J done\n" in done.out
    same("approve", approval["id"][:6].upper()).refuses(5, "already approved")
    assert service.count() == 1

    run, thread = approval["run_id"][:8], approval["thread"][:8]
    for arguments in (["runs"], ["show", run], ["effects", "--thread", thread], ["approvals", "--status", "all"]):
        assert run in same(*arguments).exits(0).out
        assert same(*arguments, "--json").json()
    assert "Raise --limit" in same("runs", "--limit", "1").err
    assert same("runs", "--status", "failed", "--thread", thread).out == "No failed runs.\n"
    same("runs", "--thread", "nowhere").refuses(4, "no thread")
    same("approve", "abc").refuses(2, "at least 4")
    for id in ("../x", "0" * 8, "0" * 32):
        same("approve", id).refuses(4, "no approval")
    assert [row.split(None, 2)[2] for row in remote("history", thread, "--limit", "3").out.splitlines()[2:]] == [
        'model  tool: {"number": 1}',
        "tools  ai: calls refund",
    ]
    assert empty.files() == {}

    named = "run", "Hello", "--configurable", '{"thread_id": "ticket-1"}'
    same(*named, "--thread", "ticket-2").refuses(2, "different threads")
    assert remote(*named, "--json").json()["thread"] == "ticket-1"


def test_retrying_answering_resolving_forking_and_cancelling(serve_one, service, empty):
    empty.env["COUNTERFOIL_URL"] = serve_one(troubled(service)).url
    start = "run", "--input", '{"order": "A"}', "--context", '{"shop": 1}', "--thread", "a/b ?é"
    empty(*start).refuses(2, "job, other")
    empty(*start, "--graph", "gone").refuses(4, "no graph")
    empty("run", "Hello", "--graph", "job").refuses(2, "none of the graph's state keys")
    failed = empty(*start, "--graph", "job").exits(1)
    asked = empty(*suggested(failed.out, "retry")).exits(3)
    empty(*start, "--graph", "job").refuses(5, "--supersede")

    answer = suggested(asked.out, "answer")[:2]
    doubtful = empty(*answer, "false").exits(3)
    empty(*answer, "true").refuses(5, "answered")
    done = empty(*suggested(doubtful.out, "resolve")[:-1], '{"number": 9}', "--json").json()
    assert done["output"] == {"order": "A", "answer": [False, {"shop": 1}], "receipt": {"number": 9}}

    last, before_pay, *older = empty("history", "a/b ?é", "--json").json()
    assert empty("history", "a/b ?é", "--before", before_pay["id"][:23], "--json").json() == older
    empty("fork", "a/b ?é", last["id"][:4]).refuses(2, "more than one checkpoint")
    change = "--update", '{"order": "B"}', "--as-node", "ask"
    assert empty("fork", "a/b ?é", before_pay["id"][:23], *change, "--json").json()["output"]["order"] == "B"
    assert [it["order"] for it in service.received()] == ["A", "B"]

    first = empty(*start, "--graph", "job", "--json").json(3)
    second = empty(*start, "--graph", "job", "--supersede", "--json").json(3)
    empty("cancel", second["id"][:8]).exits(0)
    assert [it["id"] for it in empty("runs", "--status", "cancelled", "--json").json()] == [second["id"], first["id"]]
    empty("recover").refuses(2, "by itself")
    empty("graph").refuses(2, "job, other")
    assert "ask --> " in empty("graph", "--graph", "job").exits(0).out


@pytest.mark.parametrize(("outcome", "sends"), [(["never-applied"], 2), (["declined", "--reason", "Leave it"], 1)])
def test_the_other_outcomes(serve_one, service, empty, outcome, sends):
    def lose_reply():
        if service.first_time("reply"):
            raise TimeoutError

    empty.env["COUNTERFOIL_URL"] = serve_one(desk(service, then=lose_reply)).url
    [effect] = empty("run", "Hello", "--json").json(3)["effects"]
    told = empty("resolve", effect["id"], *outcome, "--json").json()["output"]["messages"][2]["content"]
    assert (service.count(), "Leave it" in told) == (sends, sends == 1)


def test_a_graph_is_drawn_alike_and_langgraph_is_never_imported(serve_one, project, empty):
    source = (project.root / "graph.py").read_text()
    source += """
outer = StateGraph(State).add_node("inner", graph).add_node("again", act)
outer.add_edge(START, "inner")
outer.add_conditional_edges("inner", lambda _: False, {True: "again", False: "__end__"})
outer = outer.compile(interrupt_before=["again"])
"""
    project.write("graph.py", source)
    project.configure("./graph.py:outer")
    server = serve_one(dict, manifest={"graphs": {"shop/main": f"{project.root}/graph.py:outer"}})
    drawn = project("graph", "--json").json()
    assert "subgraph inner" in drawn["mermaid"]

    def imports(*arguments):
        done = python("-X", "importtime", "-m", "counterfoil", *arguments, "--url", server.url, cwd=empty.root)
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.err.splitlines()}
        assert "httpx" in imported
        assert imported.isdisjoint({"langgraph", "langgraph_sdk", "sqlalchemy"})
        return done

    assert imports("graph", "--json").json() == {**drawn, "graph": "shop/main"}
    assert "succeeded" in imports("run", "--input", "{}").exits(0).out


def test_the_key_says_who_acts(serve_one, service, empty):
    server = serve_one(desk(service, approve=True, role="finance"), manifest={"http": {"mount_prefix": "/api"}})
    empty.env["COUNTERFOIL_URL"] = f"{server.url}/api/"
    keys = server.key("ann"), server.key("bob", "finance"), server.key("eve", "finance", "operator", tenant="other")
    ann, bob, eve = (partial(empty, COUNTERFOIL_API_KEY=f"{key}\n") for key in keys)
    empty("runs").refuses(5, "Export your key as $COUNTERFOIL_API_KEY")

    run = ann("run", "Hello", "--json").json(3)
    id = run["approvals"][0]["id"][:8]
    ann("approve", id).refuses(5, "finance")
    eve("approve", id).refuses(4, "no approval")
    bob("show", run["id"]).exits(5)
    assert id in bob("approvals", "--thread", run["thread"]).exits(0).out
    bob("reject", id, "--reason", "Not ours").exits(0)
    [decided] = ann("approvals", "--status", "rejected", "--json").json()
    assert (decided["requester"], decided["decided_by"], decided["reason"]) == ("ann", "bob", "Not ours")
    assert service.count() == 0

    server.revoke(keys[0])
    assert json.loads(ann("runs", "--json").exits(5).err)["error"]["code"] == "unauthenticated"


def test_a_projects_own_auth_gets_the_key_both_ways_and_cannot_have_it_printed(serve_one, service, empty):
    def build():
        auth = Auth()

        @auth.authenticate
        def authenticate(authorization, headers):
            key = headers[b"x-api-key"].decode()
            if authorization != f"Bearer {key}" or not key.startswith("good-"):
                raise Auth.exceptions.HTTPException(401, f"Who is {key}?\n\x1b[2J")
            return key.removeprefix("good-")

        return {"agent": agent([]), "auth": auth}

    empty.env["COUNTERFOIL_URL"] = serve_one(build).url
    assert empty("run", "Hello", "--json", COUNTERFOIL_API_KEY="good-ann").json()["requester"] == "ann"
    empty("runs", COUNTERFOIL_API_KEY="hunter2").refuses(5, "Who is <key>? \\u001b[2J. Check $COUNTERFOIL_API_KEY")
    for key in ("hunter2", "hunter2\nmore", "hunter2é"):
        refused = empty("runs", COUNTERFOIL_API_KEY=key, COUNTERFOIL_TRACEBACK="1")
        assert (refused.code in (2, 5), "hunter2" in refused.err) == (True, False)


def test_nobody_approves_in_the_wrong_place(serve_one, service, project):
    server = serve_one(desk(service, approve=True))
    [there] = project("run", "Hello", "--url", server.url, "--json").json(3)["approvals"]
    [here] = project.start(pay="ada")["approvals"]
    url, db = {"COUNTERFOIL_URL": server.url}, {"COUNTERFOIL_DB": "counterfoil.db"}

    def sees(*arguments, **env):
        return project("approvals", "--json", *arguments, **env).json()

    assert sees(**url) == sees("--url", server.url, **url, **db) == [there]
    assert sees("--db", "counterfoil.db", **url) == sees("--config", ".", **url) == sees(COUNTERFOIL_URL="") == [here]
    approve = partial(project, "approve", there["id"])
    approve(**url, **db).refuses(2, "Both $COUNTERFOIL_URL and $COUNTERFOIL_DB")
    approve("--url", server.url, "--db", server.db).refuses(2, "not both")
    approve("--url", server.url, "--config", ".").refuses(2, "not both")
    approve("--url", server.url, "--tenant", "default").refuses(2, "takes the tenant from the key")
    approve("--tenant", "acme", **url).refuses(2, "takes the tenant from the key")

    project.write(".env", f"COUNTERFOIL_URL={server.url}\nCOUNTERFOIL_DB=counterfoil.db")
    project("approve", here["id"]).refuses(2, "read only from the shell")
    assert sees(**url) == [there]
    assert (service.count(), project.sent()) == (0, [])


def test_a_run_is_repeated_safely_after_its_connection_is_cut(serve, service, empty):
    server = serve(desk(service), hooks=[at("run.accepted", die)])
    run = partial(empty, "run", "Hello", "--request-id", "ticket 7", "--url", server.url)
    run().refuses(6, "With the same --request-id, it is safe to repeat")
    server.kill()
    server.start()
    done = run("--json").json()
    assert [it["id"] for it in empty("runs", "--url", server.url, "--json").json()] == [done["id"]]
    assert (done["request_id"], service.count()) == ("ticket 7", 1)
    run("--context", '{"other": 1}').refuses(5, "different request")
    run("--request-id", "né").refuses(2, "printable ASCII")


def test_a_cut_in_mid_send_says_where_to_look(serve_one, service, empty):
    server = serve_one(held(service))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(empty, "run", "Hello", "--url", server.url)
        service.wait("sent")
        server.kill()
    advice = waiting.result().exits(6).err.splitlines()[-1]
    assert "may have started" in advice
    server.start()
    eventually(lambda: "unknown effect" in empty(*suggested(advice, "runs")).exits(0).out)
    assert service.count() == 1


def test_progress_is_shown_and_ctrl_c_leaves_the_run_to_the_server(serve_one, service, empty):
    server, err = serve_one(held(service)), empty.root / "err"
    command = [sys.executable, "-m", "counterfoil", "run", "Hello", "--url", server.url]
    env = environment(TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", TERM="xterm", COLUMNS="120")
    with err.open("w") as file, subprocess.Popen(command, cwd=empty.root, env=env, stderr=file) as process:
        try:
            eventually(lambda: b"effect.started" in err.read_bytes())
        finally:
            process.terminate()
    assert process.returncode == 130
    assert "The server does not stop for this" in err.read_text()
    [run] = empty("runs", "--url", server.url, "--json").json()
    assert "carries it on" in empty("show", run["id"], "--url", server.url).exits(0).out
    service.signal("go on")
    eventually(lambda: server.http().get(f"/v1/runs/{run['id']}").json()["status"] == "succeeded")
    assert service.count() == 1


def test_a_wrong_path_and_a_rate_limit(serve_one, empty):
    server = serve_one(lambda: agent([]), env={"COUNTERFOIL_RATE": "1/day"})
    empty("runs", "--url", f"{server.url}/v1").refuses(2, "has no route GET /v1/runs")
    empty("runs", "--url", server.url).exits(0)
    empty("runs", "--url", server.url).refuses(6, "Wait")
