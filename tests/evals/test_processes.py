"""Eval cases that script signals, callbacks and edits."""

import pytest

from counterfoil import App, Declined, Principal
from counterfoil.evals import case_files
from tests.cli.command import Project
from tests.evals.test_evals import evaluate, failures
from tests.support.agents import OPERATOR

GRAPH = """
from pathlib import Path
from counterfoil import Accepted, Declined, NotSeen, TimedOut, effect, sleep, undo, wait_for
from tests.support.agents import pipeline


@effect(key="{trip}")
def book(trip: str) -> None:
    Path("sent").touch()


@effect(key="{trip}", undoes=book)
def unbook(trip: str) -> None:
    Path("sent").touch()


@effect(key="{trip}", approve=True, editable=["cents"], lookup=lambda: Path("sent").touch() or NotSeen())
def charge(trip: str, cents: int) -> str:
    Path("sent").touch()
    raise Accepted("transfer-1", within="2d")


def order(state):
    book("T1")
    try:
        return {"log": [wait_for("passport", timeout="3d"), charge("T1", 120)]}
    except (Declined, TimedOut):
        undo()


trip = pipeline(order, ("rest", lambda _: sleep("30d")))
brief = pipeline(order)
broken = pipeline(("order", lambda _: book("T1")), ("fail", lambda _: 1 / 0))
"""
EMPTY = {"log": []}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("graph.py", GRAPH)
    return project


def test_cases_go_through_their_waits_side_by_side_and_nothing_is_sent(project):
    given = {"signals": {"passport": "X1"}, "results": {"charge": "receipt"}, "edits": {"charge": {"cents": 90}}}
    paid = {"standing": "book, charge", "output": {"log": ["X1", "receipt"]}}
    paid["effects"] = {"book": {}, "charge": {"cents": 90}}
    undone = {"standing": [], "effects": {"book": {}, "unbook": {}}}
    cases = {
        "paid": {**given, "completions": {"charge": "applied"}, "expect": paid},
        "declined": {**given, "completions": {"charge": "Declined"}, "expect": undone},
        "no passport": {"expect": undone},
        "wrong": {"expect": {"standing": "book"}},
    }

    report = evaluate(project, "trip", [{"name": name, "input": EMPTY, **it} for name, it in cases.items()]).json()

    assert failures(report) == {"paid": [], "declined": [], "no passport": [], "wrong": ["outcome"]}
    assert not (project.root / "sent").exists()


def test_a_run_that_the_policy_undoes_is_judged_after_that(project):
    project.policy(strict={"undo_on": ["failed"]})
    case = {"input": EMPTY, "name": "fails", "expect": {"status": "failed", "standing": []}}

    assert failures(evaluate(project, "broken", [case], COUNTERFOIL_POLICY="policy.yaml").json()) == {"fails": []}
    assert not (project.root / "sent").exists()


def test_a_stored_run_brings_its_signals_callbacks_and_edits(project):
    project.configure("./graph.py:brief")
    run, service = project.start(**EMPTY), Principal("bank", roles={"service"})
    with App({}, project.root / "counterfoil.db") as app:
        app.signal(run["thread"], "passport", ["X1"], by=service, wait=False)
        project("recover")
        project("approve", app.approvals(by=OPERATOR)[0].id, "--set", "cents=90").exits(3)
        app.complete("transfer-1", Declined("No funds."), by=service, wait=False)
    project("recover").exits(0)

    project.write("cases.yaml", project("eval", "case", run["id"]).exits(0).out)
    [case] = case_files.read(project.root / "cases.yaml")

    assert (case.signals, case.completions) == ({"passport": [["X1"]]}, {"charge": ["declined"]})
    assert (case.edits, case.expect.standing) == ({"charge": {"cents": 90}}, [])
    project("eval", "cases.yaml", "--min-pass", "1").exits(0)
