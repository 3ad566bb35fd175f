"""Describes a generated program, and what happens to it while it runs."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

Detail = Literal["text", "address", "set", "mapping", "instant", "decimal"]
Source = Literal["list", "set", "query"]
Runner = Literal["for", "gather", "semaphore", "pool", "tasks", "subgraphs", "Send"]
Text = Literal["fixed", "clock", "pid", "model"]
Place = Literal["node", "task", "subgraph", "invoked subgraph"]
SignalFate = Literal["late", "doubled", "early", "unfit first", "lost"]
Mishap = Literal["reply lost", "request lost", "not sent", "declined"]


@dataclass(frozen=True)
class Effect:
    """An effect takes `to`, which names the action, a `detail` that follows from `to`, and a `text`."""

    name: str
    key: Literal["template", "function"] | None = None
    """A key is made from the detail alone."""
    detail: Detail = "text"
    approve: bool = False
    recovery: Literal["lookup", "dedupe"] | None = None
    in_thread: bool = False
    """Whether an async program declares it sync, and calls it through `asyncio.to_thread`."""


@dataclass(frozen=True)
class Loop:
    """A loop calls one effect for each of some people."""

    effect: Effect
    people: tuple[str, ...]
    source: Source = "list"
    runner: Runner = "for"
    text: Text = "fixed"
    catches: Literal["Declined", "Exception"] | None = None
    spelling: int = 0
    """Which of several equal forms of the detail it passes."""


@dataclass(frozen=True)
class Trip:
    """A trip books a flight and a hotel, waits, and pays. When that fails it cancels them, and tries its next card."""

    name: str
    cards: tuple[Literal["good", "bad"], ...] = ("good",)
    cancel: Literal["undo()", "undo(effects)", "direct"] = "undo()"
    waits: tuple[Literal["sleep", "signal", "question", "hiccup"], ...] = ()
    catches_everything: bool = False
    """Whether it also cancels after a hiccup, which it then raises again."""
    books_in_tasks: bool = False
    branches: int = 0
    """How many trips a `Send` makes of it."""

    @property
    def names(self) -> list[str]:
        return [f"{self.name} {number}" for number in range(1, self.branches + 1)] or [self.name]

    @property
    def undoes_whole_run(self) -> bool:
        return self.cancel != "direct" and not self.branches


@dataclass(frozen=True)
class TripEffects:
    recovery: Literal["lookup", "dedupe"] | None = None
    is_accepted: bool = False
    """Whether the bank accepts a charge, and calls back later."""
    charge_needs_approval: bool = False
    undos_need_approval: bool = False


# A question is an `interrupt()`. A hiccup raises the first time, and a retry policy runs its part again.
Step = Loop | Trip | Literal["question", "hiccup"]


@dataclass(frozen=True)
class Part:
    """A part is a node of a graph, or a function that an entrypoint calls."""

    steps: tuple[Step, ...]
    place: Place = "node"

    @property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    @property
    def trips(self) -> list[Trip]:
        return [step for step in self.steps if isinstance(step, Trip)]

    @property
    def has_hiccup(self) -> bool:
        return "hiccup" in self.steps or any("hiccup" in trip.waits for trip in self.trips)


class Action(NamedTuple):
    effect: str
    to: str
    ticket: str | None
    """The request that it belongs to. A keyed action belongs to none, as all requests share it."""

    def __str__(self) -> str:
        return f"{self.effect}({self.to})" + (f" of {self.ticket}" if self.ticket else "")


@dataclass(frozen=True)
class Program:
    parts: tuple[Part, ...]
    layout: Literal["chain", "parallel", "entrypoint"] = "chain"
    is_async: bool = False
    trip_effects: TripEffects = TripEffects()
    undo_on: bool = False
    """Whether its policy undoes a run that fails or is cancelled."""

    @property
    def trips(self) -> list[Trip]:
        return [trip for part in self.parts for trip in part.trips]

    def trip(self, name: str) -> Trip:
        return next(trip for trip in self.trips if name in trip.names)

    @property
    def loops(self) -> list[Loop]:
        return [loop for part in self.parts for loop in part.loops]

    def loops_of(self, action: Action) -> list[Loop]:
        return [loop for loop in self.loops if loop.effect.name == action.effect and action.to in loop.people]

    def effect(self, name: str) -> Effect:
        return next(loop.effect for loop in self.loops if loop.effect.name == name)

    def action(self, effect: str, to: str, ticket: str) -> Action:
        return Action(effect, to, None if self.effect(effect).key else ticket)

    def intended(self, ticket: str) -> Counter[Action]:
        """Count how often one request means to carry out each action."""
        calls = Counter(self.action(loop.effect.name, to, ticket) for loop in self.loops for to in loop.people)
        return Counter({action: count if action.ticket else 1 for action, count in calls.items()})


class Kill(NamedTuple):
    """The process gets SIGKILL at the nth arrival at a point, counted from the previous kill."""

    point: str
    nth: int


class Outside(NamedTuple):
    """An operator undoes the run or one booking, or cancels it, once it has had so many answers or has ended."""

    how: Literal["undo", "undo one", "cancel", "policy"]
    after_turns: int


@dataclass(frozen=True)
class TripLuck:
    mishaps: tuple[tuple[str, Mishap], ...] = ()
    """What goes wrong at the agency, by the name of the effect."""
    signals: tuple[SignalFate, ...] = ("late",)
    """The waits for a signal have these fates in turn."""
    callbacks: Literal["late", "early", "doubled", "lost"] = "late"
    edits: bool = False
    """Whether the approver lowers each charge."""
    outside: Outside | None = None


@dataclass(frozen=True)
class Case:
    """A case is a program together with its bad luck and the habits of the person who looks after it."""

    program: Program
    kills: tuple[Kill, ...] = ()
    mishaps: tuple[tuple[str, Mishap], ...] = ()
    """What goes wrong at the service, by the `to` of the action."""
    rejected: tuple[str, ...] = ()
    """The person rejects the actions with these `to`."""
    tickets: tuple[str, ...] = ("T1",)
    """Each is a request on a thread of its own, and begins in a new process."""
    restarts_at_pauses: bool = False
    answers: Literal["oldest first", "newest first", "all at once"] = "oldest first"
    uses_rest_of_node: bool = False
    trip_luck: TripLuck = TripLuck()
