"""Doubtful calls in the commands that work on a database or a graph's file."""

import csv
import json

import pytest

from tests.cli.command import Project, suggested

GRAPH = """
import uuid
from pathlib import Path
from counterfoil import effect
from tests.support.agents import pipeline


@effect(key="{to}")
def pay(to: str) -> str:
    with Path(__file__).with_name("sent.jsonl").open("a") as log:
        print(f'"{to}"', file=log)
    return f"paid {to}"


@effect(key=None)
def note(reference: str) -> None:
    pass


graph = pipeline(("act", lambda state: {"log": [pay(it) for it in state["log"]]}))
random = pipeline(("act", lambda _: note(uuid.uuid4().hex)))
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("graph.py", GRAPH)
    project.configure()
    return project


def test_a_doubt_is_listed_answered_and_audited(on_each_db):
    project = on_each_db
    ann, bob = (it["id"] for it in project.start(log=["ann", "bob"], code=0)["effects"])
    waiting = project("run", "--input", '{"log": ["Ann", "Bob"]}').exits(3)
    assert "doubtful call" in project("runs").exits(0).out
    assert project("status", "--json").json()["doubtful_calls"]["count"] == 1
    assert '{"to": "ann"}' in project("approvals").exits(0).out

    done = project(*suggested(waiting, "same"), "--rest-of-node", "--reason", "Capitals", "--json").json()
    [new] = project.start(log=["BOB"])["approvals"]
    project("approve", new["id"], "--on-behalf-of", "olga", "--role", "operator").exits(0)

    assert (done["output"]["log"][2:], project.sent()) == (["paid ann", "paid bob"], ["ann", "bob", "BOB"])
    assert "effect.reworded" in project("show", done["id"]).exits(0).out
    rows = [json.loads(line) for line in project("audit", "-").exits(0).out.splitlines()]
    told = [(it["outcome"], it["doubtful"], it["same_as"] or it["effect_id"]) for it in rows[2:]]
    assert told == [
        ("duplicate", True, ann),
        ("reworded", False, ann),
        ("reworded", False, bob),
        ("committed", True, new["effect_id"]),
    ]
    assert (rows[-1]["approved_by"], rows[-1]["decided_via"]) == (["olga"], {"olga": new["requester"]})
    same = rows[2]
    assert (same["resolved_by"], same["reason"], same["approved_by"]) == (new["requester"], "Capitals", [])
    assert [(it["kind"], it["rest_of_node"]) for it in same["steps"]] == [("approval.same", True)]
    project("audit", "out.csv").exits(0)
    with (project.root / "out.csv").open(encoding="utf-8-sig") as file:
        assert [it["doubtful"] for it in csv.DictReader(file)] == [json.dumps(it["doubtful"]) for it in rows]


def test_an_ordinary_approval_takes_neither_answer(tmp_path):
    project = Project(tmp_path)
    project.write("graph.py", GRAPH.replace('key="{to}"', 'key="{to}", approve=True'))
    project.configure()
    [approval] = project.start(log=["ann"])["approvals"]

    for words in (["same"], ["same", "--as", "abcd"], ["approve", "--rest-of-node"]):
        project(*words, approval["id"]).refuses(2, "not for a doubtful call")

    assert (project("approvals", "--json").json(), project.sent()) == ([approval], [])


def crashtest(project, graph, log, *arguments):
    project.write("input.json", json.dumps({"log": log}))
    return project("crashtest", f"graph:{graph}", "--input", "input.json", "--yes", *arguments)


def test_the_crash_test_reports_a_call_that_a_kill_makes_doubtful(project):
    said = crashtest(project, "random", [], "--point", "effect.recorded:note#1").exits(0).out

    for words in ("doubtful", "A call of note waits for a person", "give note a key", "At 1 the run stopped"):
        assert words in said
    assert "ran twice" not in said


def test_neither_a_crash_test_nor_an_eval_answers_a_doubtful_call(project):
    crashtest(project, "graph", ["ann", "Ann"]).refuses(2, "a call of pay was doubtful")
    assert project.sent() == ["ann"]

    project.write("cases.jsonl", json.dumps({"name": "twins", "input": {"log": ["ann", "Ann"]}}))
    [trial] = project("eval", "cases.jsonl", "--json", "--min-pass", "1").json(1)["trials"]

    assert "A call of pay is doubtful" in trial["checks"]["outcome"]


def test_after_a_restore_a_call_is_not_compared_with_itself(project):
    project.start(log=[], code=0)
    project("db", "backup", "old.backup").exits(0)
    project.start(log=["ann"], code=0)
    project.env["COUNTERFOIL_DB"] = f"sqlite:///{project.root / 'new.db'}"
    project("db", "restore", "old.backup").exits(0)

    waiting = project("run", "--input", '{"log": ["ann"]}').exits(3)

    assert ("cannot tell whether it was sent" in waiting.out, "It may repeat" in waiting.out) == (True, False)
    unknown = project(*suggested(waiting, "same")).exits(3)
    project(*suggested(unknown, r"resolve \w+ applied")[:-1], '"paid before"').exits(0)
    assert project.sent() == ["ann"]


def test_of_sends_that_differ_in_as_many_arguments_the_nearest_in_words_comes_first(project):
    graph = GRAPH.replace("to: str)", "to: str, text: str)").replace("pay(it)", "pay(*it)")
    project.write("graph.py", graph)
    project.start(log=[["ann", "We have refunded your lamp"]], code=0)
    project("approve", project.start(log=[["Ann", "Your chair has shipped today"]])["approvals"][0]["id"]).exits(0)

    for key, text, nearest in (
        (" ann", "We have now refunded the lamp", "ann"),
        ("ANN", "The chair has shipped", "Ann"),
    ):
        project.start(log=[[key, text]])
        assert project("approvals", "--json").json()[0]["already_sent"][0]["arguments"]["to"] == nearest
