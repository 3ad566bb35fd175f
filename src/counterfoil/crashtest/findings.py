"""Comparing a rerun with the run that nobody killed, and advising on each difference."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from counterfoil.crashtest.child import Call, Ending

Kind = Literal["ran twice", "lost", "unknown", "doubtful", "inconclusive"]
FAULTS = ("ran twice", "lost")


@dataclass
class Log:
    """The messages that one child process sent, and how it ended."""

    told: list[tuple[str, Any]] = field(default_factory=list)
    was_killed: bool = False
    trouble: str | None = None
    """Why the process reported no ending, if it was not meant to be killed."""

    def all(self, kind: str) -> list[Any]:
        return [what for its_kind, what in self.told if its_kind == kind]

    @property
    def ending(self) -> Ending | None:
        return next(iter(self.all("ending")), None)

    @property
    def outcome(self) -> str:
        if (it := self.ending) is None:
            return str(self.trouble)
        for name, why in it.doubtful.items():
            return f"a call of {name} was doubtful, and waits for a person. {why} {_cure_for_doubtful(name)}"
        for name in it.unknown:
            return f"{name} ended unknown. If its service calls back, give the outcome with --complete {name}=JSON."
        for name in it.awaited:
            return f"it waits for the signal {name!r}. Give it with --signal {name}=JSON."
        return f"its run {it.status}: {it.error}" if it.error else f"its run was {it.status}"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    what: str
    fix: str


@dataclass(frozen=True)
class Result:
    point: str
    findings: list[Finding]
    seconds: float

    @property
    def is_fault(self) -> bool:
        return any(it.kind in FAULTS for it in self.findings)


def _calls(harmless: Collection[str], *logs: Log) -> list[Call]:
    return [it for log in logs for it in log.all("call") if it.effect_id or it.name not in harmless]


def _names(calls: Iterable[Call]) -> Counter[str]:
    """Count calls by name alone, since a rerun's arguments may differ from the recording's, as by a receipt."""
    return Counter(it.name for it in calls)


def _beside(call: Call, earlier: Iterable[Call]) -> list[Call]:
    """Return the earlier calls that this one may repeat: not one that was undone, nor the undo of something else."""
    return [
        it for it in earlier if (it.name, it.undoes) == (call.name, call.undoes) and it.effect_id not in call.undone
    ]


def _most_at_once(calls: Sequence[Call], name: str) -> int:
    return max((1 + len(_beside(it, calls[:at])) for at, it in enumerate(calls) if it.name == name), default=0)


def _repeated(recorded: list[Call], before: list[Call], after: list[Call]) -> Iterator[Call]:
    """Yield a call for each name that both processes used, and that was done more than in the recording."""
    both = before + after
    for name in _names(after):
        again = [it for it in after if it.name == name and _beside(it, before)]
        exact = [it for it in again if any(one.arguments == it.arguments for one in _beside(it, before))]
        if exact and _names(both)[name] > _names(recorded)[name]:
            yield exact[0]
        elif again and _most_at_once(both, name) > _most_at_once(recorded, name):
            yield again[0]


def repeats(recording: Log, killed: Log, recovered: Log, harmless: Collection[str]) -> Iterator[Finding]:
    harmless = {*harmless, *killed.all("encloses"), *recovered.all("encloses")}
    for call in _repeated(*(_calls(harmless, log) for log in (recording, killed, recovered))):
        name = call.name
        fix = (
            f"Its key changed, or its lookup said NeverApplied. Make the key of {name} depend only on what was asked "
            "for, and answer NeverApplied only if the service is sure."
            if call.effect_id
            else f"If {name} changes anything, make it an effect: @effect(key=...). If not, pass --read-only {name}."
        )
        yield Finding("ran twice", f"{name} ran twice, with {call.arguments[:200]}", fix)


def doubts(recovered: Log, *, can_reset: bool) -> Iterator[Finding]:
    for name, has_lookup in (recovered.ending.unknown if recovered.ending else {}).items():
        fix = (
            f'Its lookup could not tell. If the service\'s "not found" becomes final, give {name} `settle`.'
            if has_lookup
            else f"To need no person, give {name} a `lookup`, or a `dedupe_window` if the service drops repeats."
        )
        if has_lookup and not can_reset:
            fix += " Or the service refused it because of an earlier rerun, which --reset would rule out."
        yield Finding("unknown", f"{name} ended unknown, and waits for a person", fix)
    for name, why in (recovered.ending.doubtful if recovered.ending else {}).items():
        yield Finding("doubtful", f"A call of {name} waits for a person. {why}", _cure_for_doubtful(name))


def _cure_for_doubtful(name: str) -> str:
    return (
        f"To need no person, give {name} a key that is the same each time that the node runs, or work out its "
        "arguments in an earlier node or a @task."
    )


def shortfall(recording: Log, harmless: Collection[str], *logs: Log) -> str | None:
    """Say how these processes fell short of the recording, if they did. A run that waits in doubt has not."""
    ending = logs[-1].ending
    if ending is not None and (ending.unknown or ending.doubtful):
        return None
    if ending is None or ending.status != "succeeded":
        return f"it never finished: {logs[-1].outcome}"
    done = _names(_calls(harmless, *logs)) + Counter(it.name for log in logs for it in log.all("resend"))
    missing = _names(_calls(harmless, recording)) - done
    return f"the run succeeded without {', '.join(missing)}" if missing else None


def loss(what: str) -> Finding:
    fix = "A new process has only the graph's state. Keep nothing that a later step needs in a global or a closure."
    return Finding("lost", f"After the kill {what}", fix)


def unclear(what: str, *, can_reset: bool) -> Finding:
    fix = (
        "Check that --reset undoes all that a run does"
        if can_reset
        else "Pass --reset with a command that undoes a run"
    )
    return Finding("inconclusive", what, f"{fix}, and that the graph does not branch on chance or the time.")
