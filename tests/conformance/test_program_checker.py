"""The checker of generated programs finds each kind of fault in a log, and passes a right one."""

from itertools import islice

import pytest
from langgraph.pregel import Pregel

from conformance.programs import source, strategies
from conformance.programs.checker import check
from conformance.programs.findings import Kind
from conformance.programs.model import Effect, Loop, Part, Program, Trip, TripEffects

DUE, REFUND = Effect("mail"), Effect("refund", key="template", approve=True)
PROGRAM = Program((Part((Loop(DUE, ("ann", "bob"), catches="Declined"), Loop(REFUND, ("cyd",)))),))


def entry(event, to, **facts):
    effect = "refund" if to == "cyd" else "mail"
    return {"event": event, "effect": effect, "to": to, "ticket": "T1", "text": "Hello", "receipt": to, **facts}


def ended(status, **facts):
    return {"event": "ended", "ticket": "T1", "status": status, **facts}


ANN = [entry("sent", "ann"), entry("told done", "ann")]
BOB = [entry("sent", "bob"), entry("told done", "bob")]
CYD = [entry("sent", "cyd"), entry("told done", "cyd")]
YES, SUCCEEDED = entry("approved", "cyd"), ended("succeeded")
RIGHT = [*ANN, *BOB, YES, *CYD, SUCCEEDED]


@pytest.mark.parametrize(
    "log",
    [
        RIGHT,
        [*RIGHT, entry("sent", "ann", ticket="T2")],
        [*ANN, entry("declined", "bob"), entry("told refused", "bob", code="declined"), YES, *CYD, SUCCEEDED],
        [*ANN, *BOB, entry("rejected", "cyd", is_repeat=False), ended("failed", code="rejected")],
    ],
)
def test_a_right_log_passes(log):
    assert check(PROGRAM, log) == []


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        (Kind.TWICE, [*RIGHT, entry("sent", "ann", text="Reworded")]),
        (Kind.TWICE, [*RIGHT, YES, entry("sent", "cyd", ticket="T2")]),
        (Kind.UNAPPROVED, [*ANN, *BOB, *CYD, YES, SUCCEEDED]),
        (Kind.UNAPPROVED, [*ANN, *BOB, entry("approved", "cyd", text="Other"), *CYD, SUCCEEDED]),
        (Kind.FALSELY_DONE, [*ANN, YES, *CYD, SUCCEEDED]),
        (Kind.FALSELY_DONE, [*RIGHT, entry("told done", "bob", receipt="ann")]),
        (Kind.FALSELY_DONE, [*ANN, entry("told refused", "bob", code="key_conflict"), YES, *CYD, SUCCEEDED]),
        (Kind.REFUSED, [*RIGHT, entry("told refused", "bob", code="key_conflict")]),
        (Kind.BLIND, [*RIGHT, entry("rejected", "bob", is_repeat=True, was_shown=False)]),
        (Kind.FAILED, [ended("failed", code="key_conflict")]),
        (Kind.FAILED, [entry("declined", "bob"), ended("failed", code="declined")]),
        (Kind.FAILED, [ended("failed", code="arguments_keep_changing")]),
        (Kind.FAILED, [ended("failed", code="pause_swallowed")]),
        (Kind.FAILED, [ended("failed", code="refused_repeatedly")]),
        (Kind.STUCK, [ended("stuck")]),
        (Kind.ASKING, [ended("asking")]),
        (Kind.CRASHED, [ended("crashed")]),
    ],
)
def test_a_fault_is_found(kind, log):
    assert [finding.kind for finding in check(PROGRAM, log)] == [kind]


TRIP = Program((Part((Trip("Rome", ("bad", "good")),)),), trip_effects=TripEffects(charge_needs_approval=True))


def on_trip(event, **facts):
    return {"event": event, "ticket": "T1", "trip": "Rome", **facts}


def booked(attempt):
    made = [on_trip("made", effect=f"book_{it}", what=it, receipt=f"{it} {attempt}") for it in ("flight", "hotel")]
    return [*made, *(on_trip("held", attempt=attempt, receipt=it["receipt"]) for it in made)]


def cancel(receipt):
    return on_trip("reversed", effect="cancel", of=receipt, cents=None)


def wait(site, value):
    return [on_trip("waiting", site=site), on_trip("waited", site=site, value=value)]


UNDOING, CANCELLED = on_trip("undoing", attempt=0, whole_run=True, code="declined"), on_trip("cancelled", attempt=0)
FIRST_CARD = [*booked(0), UNDOING, cancel("hotel 0"), cancel("flight 0"), CANCELLED]
ALLOWED = on_trip("allowed", effect="charge", cents=90, is_doubtful=False)
CHARGE = on_trip("made", effect="charge", what="charge", cents=90, receipt="charge")
SIGNAL, EMPTY_INBOX = on_trip("signalled", value="passport"), on_trip("inbox", receipts=[])
TOO_LATE = [*booked(0), UNDOING, on_trip("turned down", of="hotel 0", code="too_late")]


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        (None, [*FIRST_CARD, *booked(1), SIGNAL, *wait("a", "passport"), ALLOWED, CHARGE, EMPTY_INBOX, SUCCEEDED]),
        (None, [*TOO_LATE, on_trip("inbox", receipts=["hotel 0"]), ended("failed", code="too_late")]),
        (Kind.TWICE, [*booked(0), *booked(1)[:1]]),
        (Kind.UNAPPROVED, [*booked(0), ALLOWED, CHARGE | {"cents": 120}]),
        (Kind.UNDONE_TWICE, [*FIRST_CARD, cancel("hotel 0")]),
        (Kind.UNDONE_WRONGLY, [*FIRST_CARD, *booked(1), cancel("hotel 1")]),
        (Kind.AS_IF_IT_STOOD, [*FIRST_CARD, ALLOWED, CHARGE]),
        (Kind.AS_IF_IT_STOOD, [*FIRST_CARD, on_trip("held", attempt=1, receipt="hotel 0")]),
        (Kind.LEFT_STANDING, [*booked(0), UNDOING, cancel("hotel 0"), CANCELLED]),
        (Kind.LEFT_STANDING, [*TOO_LATE, EMPTY_INBOX, ended("failed", code="too_late")]),
        (Kind.SIGNAL_TWICE, [SIGNAL, *wait("a", "passport"), *wait("b", "passport")]),
        (Kind.BAD_WAIT, wait("a", None)),
        (Kind.FAILED, [*FIRST_CARD, ended("failed", code="undone")]),
    ],
)
def test_a_trip_is_judged_by_what_stands(kind, log):
    assert [finding.kind for finding in check(TRIP, log)] == [kind] * bool(kind)


def test_a_seed_gives_the_same_programs_again():
    first, again, other = (
        [source.render(case) for _, case in islice(strategies.generate(seed), 10)] for seed in (0, 0, 1)
    )
    assert first == again != other


def test_generated_programs_compile_to_graphs(tmp_path):
    for _, case in islice(strategies.generate(0), 100):
        names = {"__name__": "program", "__file__": str(tmp_path / "program.py")}
        exec(source.render(case), names)
        assert isinstance(names["graph"], Pregel)
