"""Draws cases whose programs take trips."""

from dataclasses import replace
from typing import get_args

from hypothesis import strategies as st

from conformance.programs.draws import CALL_POINTS, KILLS, one_of
from conformance.programs.model import (
    Case,
    Effect,
    Kill,
    Loop,
    Mishap,
    Outside,
    Part,
    Program,
    SignalFate,
    Step,
    Trip,
    TripEffects,
    TripLuck,
)
from conformance.programs.values import PEOPLE

_CARDS = (("bad", "good"), ("bad", "good"), ("good",), ("bad",), ("bad", "bad", "good"))
_WAITS = ("signal", "signal", "signal", "sleep", "sleep", "question", "hiccup", "hiccup")
_EFFECTS = ("book_flight", "book_hotel", "cancel_flight", "cancel_hotel", "charge", "refund")


def _trip(draw: st.DrawFn, name: str, may_send: bool, has_siblings: bool) -> Trip:
    branches = one_of(draw, 0, 0, 2) if may_send else 0
    # Beside other nodes, `undo()` would take their bookings too.
    cancels = ("direct",) if has_siblings and not branches else ("undo()", "undo()", "undo(effects)", "direct")
    trip = Trip(
        name,
        cards=one_of(draw, *_CARDS),
        cancel=one_of(draw, *cancels),
        waits=tuple(one_of(draw, *_WAITS) for _ in range(one_of(draw, 0, 1, 1, 1, 2))),
        catches_everything=one_of(draw, False, True),
        books_in_tasks=one_of(draw, False, False, False, True),
        branches=branches,
    )
    # A retry is hardest where it pays, and so never comes back to the undo of the attempt before it.
    is_retried = trip.catches_everything and "hiccup" in trip.waits
    return replace(trip, cards=("good",)) if is_retried and len(trip.cards) == 2 else trip


def _program(draw: st.DrawFn, outside: Outside | None) -> Program:
    layout, count = one_of(draw, "chain", "chain", "parallel", "entrypoint"), one_of(draw, 1, 1, 2)
    parts = []
    for number in range(count):
        place = one_of(draw, "node", "node", "node", "task", "subgraph", "invoked subgraph")
        may_send = place == "node" and layout != "entrypoint"
        trip = _trip(draw, ("Rome", "Oslo")[number], may_send, layout == "parallel" and count > 1)
        steps: list[Step] = [trip, *one_of(draw, [], [], ["question"])]
        if outside is None and not trip.branches and one_of(draw, False, False, True):
            steps.insert(one_of(draw, 0, 1), Loop(Effect("mail"), PEOPLE[2 * number :][:2], source="set"))
        parts.append(Part(tuple(steps), place))
    effects = TripEffects(
        recovery=one_of(draw, None, "lookup", "dedupe"),
        is_accepted=one_of(draw, False, True),
        charge_needs_approval=one_of(draw, False, False, True),
        undos_need_approval=one_of(draw, False, False, False, True),
    )
    undo_on = outside is not None and outside.how == "policy"
    return Program(tuple(parts), layout, draw(st.booleans()), effects, undo_on)


def _points(program: Program, luck: TripLuck) -> list[str]:
    """Return the points that the case can reach, the likelier ones more than once."""
    effects, waits = program.trip_effects, {wait for trip in program.trips for wait in trip.waits}
    points = [*CALL_POINTS, "effect.undone", "effect.undone", "checkpoint.committed", "leg.stopping"]
    points += ["undo.listed"] * 2 * any(trip.cancel != "direct" for trip in program.trips)
    points += ["wait.begun", "timer.fired"] * ("sleep" in waits)
    points += ["wait.begun", "signal.received", "signal.used", "signal.used"] * ("signal" in waits)
    points += ["effect.accepted", "effect.completed"] * effects.is_accepted
    points += ["approval.edited" if luck.edits else "approval.decided"] * effects.charge_needs_approval
    return points + ["undo.requested"] * (luck.outside is not None)


@st.composite
def cases(draw: st.DrawFn) -> Case:
    how = one_of(draw, *[None] * 6, "undo", "undo one", "cancel", "policy")
    outside = how and Outside(how, after_turns=one_of(draw, 0, 1, 2, 3, 9))
    program = _program(draw, outside)
    luck = TripLuck(
        mishaps=tuple(
            {one_of(draw, *_EFFECTS): one_of(draw, *get_args(Mishap)) for _ in range(one_of(draw, 0, 1, 2))}.items()
        ),
        signals=tuple(one_of(draw, *get_args(SignalFate)) for _ in range(one_of(draw, 1, 2))),
        callbacks=one_of(draw, "late", "early", "doubled", "lost"),
        edits=one_of(draw, False, True, True),
        outside=outside,
    )
    points = _points(program, luck)
    chosen = [one_of(draw, *points) for _ in range(one_of(draw, 0, 1, 1, 2, KILLS))]
    kills = [Kill(point, one_of(draw, *range(1, 6 if point in CALL_POINTS else 3))) for point in chosen]
    # A second request has the same keys, so it comes only where the first is sure to leave them free.
    is_cleared = how in ("cancel", "policy") and "declined" not in dict(luck.mishaps).values()
    return Case(
        program,
        tuple(kills),
        tickets=("T1", "T2") if is_cleared else ("T1",),
        restarts_at_pauses=one_of(draw, False, False, True),
        answers=one_of(draw, "oldest first", "newest first", "all at once"),
        trip_luck=luck,
    )
