"""Draws cases with Hypothesis. A seed and a number name one case, however many are asked for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, groupby
from typing import get_args

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st

from conformance.programs.draws import CALL_POINTS, KILLS, one_of
from conformance.programs.model import Case, Detail, Effect, Kill, Loop, Mishap, Part, Program, Step
from conformance.programs.trips import strategies as trips
from conformance.programs.values import PEOPLE

_BATCH = 100
_EFFECTS = ("mail", "refund", "invite")
# Most kills fall among a node's calls, where a replay is hardest.
_POINTS = (*CALL_POINTS * 4, "checkpoint.queued", "checkpoint.committed", "leg.claimed", "leg.stopping")
_APPROVAL_POINTS = ("effect.proposed", "approval.decided") * 2


def _effect(draw: st.DrawFn, name: str, is_async: bool) -> Effect:
    key = one_of(draw, None, None, "template", "function")
    return Effect(
        name,
        key,
        detail=one_of(draw, *get_args(Detail)) if key else one_of(draw, "text", "text", "text", "set", "instant"),
        approve=one_of(draw, False, False, True),
        recovery=one_of(draw, None, None, "lookup", "dedupe"),
        in_thread=is_async and one_of(draw, False, False, True),
    )


def _loop(draw: st.DrawFn, effects: list[Effect], earlier: list[Loop], is_async: bool, may_send: bool) -> Loop:
    effect = one_of(draw, *effects)
    together = ("gather", "gather", "semaphore") if is_async else ("pool",) * 3
    loop = Loop(
        effect,
        people=PEOPLE[4 * len(earlier) :][: one_of(draw, 1, 2, 2, 3, 3, 3, 4)],
        source=one_of(draw, "list", "set", "query"),
        runner=one_of(draw, *["for"] * 4, *together, "tasks", "subgraphs", *["Send"] * 2 * may_send),
        text=one_of(draw, *["fixed"] * 5, "clock", "pid", "model"),
        catches=one_of(draw, *[None] * 6, *["Declined"] * 5, "Exception"),
        spelling=one_of(draw, 0, 1, 2),
    )
    if loop.text != "fixed":
        return loop
    # The same key from another place with other text is a conflict by design, so only fixed text is repeated.
    twins = [other for other in earlier if other.effect == effect and other.text == "fixed"]
    if effect.key and twins and one_of(draw, False, True, True):
        return replace(loop, people=twins[0].people)
    if loop.source == "list" and (effect.key or loop.runner == "for") and one_of(draw, False, False, True):
        return replace(loop, people=(*loop.people, loop.people[0]))
    return loop


@st.composite
def programs(draw: st.DrawFn) -> Program:
    layout, is_async = one_of(draw, "chain", "chain", "parallel", "entrypoint"), draw(st.booleans())
    effects = [_effect(draw, name, is_async) for name in _EFFECTS[: one_of(draw, 1, 2, 2, 3)]]
    parts: list[Part] = []
    loops: list[Loop] = []
    for _ in range(one_of(draw, 1, 1, 2, 2, 3)):
        place = one_of(draw, "node", "node", "node", "task", "subgraph", "invoked subgraph")
        steps: list[Step] = []
        for _ in range(one_of(draw, 1, 1, 2)):
            may_send = not steps and place == "node" and layout != "entrypoint"
            loops.append(loop := _loop(draw, effects, loops, is_async, may_send))
            steps += [loop, *one_of(draw, [], [], [], [], ["question"], ["hiccup"])]
            if loop.runner == "Send":  # The rest of its part would run once for each branch.
                break
        parts.append(Part(tuple(steps), place))
    return Program(tuple(parts), layout, is_async)


@st.composite
def cases(draw: st.DrawFn) -> Case:
    program = draw(programs())
    loops = program.loops
    people = sorted({to for loop in loops for to in loop.people})
    approved = [to for loop in loops if loop.effect.approve for to in loop.people]
    points = [*_POINTS, *_APPROVAL_POINTS * bool(approved)]
    points += ["effect.looked_up"] * any(loop.effect.recovery == "lookup" for loop in loops)
    points += ["effect.held"] * any(not loop.effect.key and loop.source != "list" for loop in loops)
    kills, calls_left = [], len(people)
    for _ in range(one_of(draw, 0, 1, 1, 1, 1, 2, 2, KILLS)):
        point = one_of(draw, *points)
        most = max(calls_left, 1) if point in CALL_POINTS else 4 if point.startswith("checkpoint") else 1
        kills.append(Kill(point, one_of(draw, *range(1, most + 1))))
        calls_left -= kills[-1].nth * (point in CALL_POINTS)
    mishaps = {one_of(draw, *people): one_of(draw, *get_args(Mishap)) for _ in range(one_of(draw, 0, 0, 0, 1, 1, 2))}
    may_repeat = all(loop.text == "fixed" for loop in loops if loop.effect.key)
    return Case(
        program,
        tuple(kills),
        tuple(mishaps.items()),
        rejected=(one_of(draw, *approved),) if approved and one_of(draw, False, False, False, True) else (),
        tickets=("T1", "T2") if may_repeat and one_of(draw, False, False, True) else ("T1",),
        restarts_at_pauses=draw(st.booleans()),
        answers=one_of(draw, "oldest first", "newest first", "all at once"),
        uses_rest_of_node=one_of(draw, False, False, True),
    )


def _explore(kind: str, seed: int, batch: int, visit: Callable[[Case], None]) -> None:
    @hypothesis.seed(f"{seed}:{batch}")
    @hypothesis.settings(
        max_examples=_BATCH,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(trips.cases() if kind == "trips" else cases())
    def explore(case: Case) -> None:
        visit(case)

    explore()


def generate(seed: int, kind: str | None = None) -> Iterator[tuple[int, Case]]:
    """Yield cases without end, each with the number of its batch. Unless a kind is given, every third takes trips."""
    streams = {it: _generate(it, seed) for it in ("loops", "trips")}
    return (next(streams[it]) for it in cycle([kind] if kind else ["loops", "loops", "trips"]))


def _generate(kind: str, seed: int) -> Iterator[tuple[int, Case]]:
    seen: set[Program] = set()
    for batch in count():
        drawn: list[Case] = []
        _explore(kind, seed, batch, drawn.append)
        # Hypothesis follows a new example with several near copies, which mostly keep its first two choices.
        for _, copies in groupby(drawn, lambda case: (case.program.layout, case.program.is_async)):
            if (case := next(copies)).program not in seen:
                seen.add(case.program)
                yield batch, case


class _StillFails(Exception):
    pass


def shrink(seed: int, batch: int, case: Case, fails: Callable[[Case], bool]) -> Case:
    """Draw the case's batch again, and let Hypothesis look for the simplest case that fails as it does."""
    verdicts = {case: True}  # Each case is run once, since threads can make a second run end differently.
    simplest: Case | None = None

    def visit(candidate: Case) -> None:
        nonlocal simplest
        if simplest is None and candidate != case:
            return
        if candidate not in verdicts:
            verdicts[candidate] = fails(candidate)
        if verdicts[candidate]:
            simplest = candidate
            raise _StillFails

    with suppress(_StillFails):
        _explore("trips" if case.program.trips else "loops", seed, batch, visit)
    return simplest or case
