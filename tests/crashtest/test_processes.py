"""`counterfoil crashtest`, on a process with a timer, signals, callbacks, an edit and an undo."""

import pytest

from counterfoil.crashtest import findings
from counterfoil.crashtest.child import Call
from tests.cli.command import Project
from tests.crashtest.test_crashtest import crashtest, kinds

GRAPH = """
from langgraph.func import entrypoint
from counterfoil import Accepted, Declined, NeverApplied, TimedOut, current, effect, sleep, undo, wait_for


def note(text):
    with open("log", "a") as file:
        file.write(text + "\\n")


def build(timeout="3d", **recovery):
    @effect(key="{trip}", **recovery)
    def book(trip: str) -> None:
        note("book")

    @effect(key="{trip}", undoes=book, **recovery)
    def unbook(trip: str) -> None:
        note("unbook")

    @effect(key="{trip}", approve=True, editable=["cents"], dedupe_window="1h")
    def charge(trip: str, cents: int) -> str:
        note(f"charge {cents}")
        raise Accepted(current().idempotency_key, within="2d")

    @entrypoint()
    def order(_):
        sleep("30d")
        for _ in range(2):
            book("T1")
            try:
                return note(f"{wait_for('passport', timeout=timeout)} {charge('T1', 120)}")
            except (Declined, TimedOut):
                undo()

    return order


sound, lying = lambda: build(dedupe_window="1h"), lambda: build(lookup=lambda: NeverApplied())
patient = lambda: build(timeout=None)
"""
SIGNALS = "--signal", 'passport="X1"', "--signal", 'passport="X2"'
SCRIPT = *SIGNALS, "--complete", "charge=declined", "--complete", 'charge="paid"', "--edit", 'charge={"cents": 90}'
WHOLE = ["book", "charge 90", "unbook", "book", "charge 90", "X2 paid"]
NEW = "wait.begun timer.fired signal.received signal.used approval.edited effect.accepted effect.completed"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("graph.py", GRAPH)
    project.write("input.json", "{}")
    return project


def log(project):
    return (project.root / "log").read_text().splitlines()


@pytest.mark.slow
def test_it_is_killed_around_each_wait_and_undo_and_a_second_booking_is_no_repeat(project, pytestconfig):
    listed = crashtest(project, "sound", *SCRIPT, "--point", "nowhere").exits(2).err
    assert log(project) == WHOLE
    assert [it for it in (*NEW.split(), "undo.listed", "effect.undone") if it not in listed] == []

    only = () if pytestconfig.getoption("--full") else ("--point", "signal.received#2")
    found = kinds(crashtest(project, "sound", *SCRIPT, *only, "--json"), 0)

    assert {point: it for point, it in found.items() if it} == {}
    assert log(project).count("X2 paid") >= 2 + len(found)


@pytest.mark.parametrize("point", ["effect.sent:book#1", "effect.sent:unbook#1", "effect.sent:book#2"])
def test_a_real_repeat_is_found_before_in_and_after_an_undo(project, point):
    assert kinds(crashtest(project, "lying", *SCRIPT, "--point", point, "--json"), 1) == {point: ["ran twice"]}


def test_a_wait_with_no_signal_times_out_and_one_that_cannot_end_names_its_option(project):
    shown = crashtest(project, "sound", "--point", "undo.listed#1").exits(0).out
    assert (log(project), "--signal passport=JSON" in shown) == (["book", "unbook"] * 4, True)

    crashtest(project, "patient").refuses(2, "--signal passport=JSON")
    crashtest(project, "sound", *SIGNALS).refuses(2, "--complete charge=JSON")
    crashtest(project, "sound", "--signal", "passport").refuses(2, "takes a name")
    crashtest(project, "sound", "--edit", "charge=90").refuses(2, "takes an object")


def sends(*lines):
    """Each line is a name, its arguments, an effect's id, and the ids that were undone by then. `un` undoes an id."""
    calls = (
        Call(name, arguments, id, id[2:] if name == "unbook" else None, frozenset(undone))
        for name, arguments, id, *undone in map(str.split, lines)
    )
    return findings.Log([("call", it) for it in calls])


@pytest.mark.parametrize(
    ("recorded", "killed", "recovered", "twice"),
    [
        (["book A 1"], ["book A 1"], ["unbook A un1", "book A 2 1"], []),
        (["book A 1", "book B 2"], ["book A 1", "book B 2"], ["unbook B un2", "book B 3 2"], []),
        (["book A 1", "unbook A un1"], ["book A 1", "unbook A un1"], ["book A 2 1", "unbook A un2 1"], []),
        (["book A 1", "unbook A un1", "book A 2 1"], ["book A 1"], ["book A 1"], ["book"]),
        (["book A 1", "unbook A un1"], ["book A 1"], ["book B 2", "unbook B un2", "unbook A un1 2"], ["book"]),
        (
            ["book A 1", "book B 2", "book C 3 1 2"],
            ["book A 1", "book B 2", "book C 3 1 2"],
            ["book C 4 1 2"],
            ["book"],
        ),
    ],
)
def test_a_rerun_that_goes_another_way_is_judged_by_what_stood_at_each_send(recorded, killed, recovered, twice):
    found = findings.repeats(sends(*recorded), sends(*killed), sends(*recovered), ())

    assert [it.what.split()[0] for it in found] == twice
