"""Comparing a rerun with the run that nobody killed, and advising on each difference."""

from collections import Counter
from collections.abc import Collection, Iterator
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


def _calls(harmless: Collection[str], *logs: Log) -> Counter[Call]:
    return Counter(it for log in logs for it in log.all("call") if it.is_effect or it.name not in harmless)


def _names(calls: Counter[Call]) -> Counter[str]:
    """Count calls by name alone, since a rerun's arguments may differ from the recording's, as by a receipt."""
    return Counter(it.name for it in calls.elements())


def repeats(recording: Log, killed: Log, recovered: Log, harmless: Collection[str]) -> Iterator[Finding]:
    before, after = _calls(harmless, killed), _calls(harmless, recovered)
    extra = _names(before + after) - _names(_calls(harmless, recording))
    for name in (name for name in extra if name in _names(before) and name in _names(after)):
        call = next(it for it in (*(before & after), *after) if it.name == name)
        fix = (
            f"Its key changed, or its lookup said NeverApplied. Make the key of {name} depend only on what was asked "
            "for, and answer NeverApplied only if the service is sure."
            if call.is_effect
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
