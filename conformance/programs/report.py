"""Adds up the cases that were run, and shows one that failed."""

from collections import Counter, defaultdict

from conformance.programs import source
from conformance.programs.findings import Finding, Kind
from conformance.programs.log import Entry
from conformance.programs.model import Case, Loop, Program

_ASKED = ("doubtful call", "unknown effect")
_TOTALS = {
    "process": "Processes",
    "killed": "SIGKILLs",
    "sent": "Sends that the service carried out",
    "made": "Bookings and charges",
    "reversed": "Undos",
    "delivered": "Signals",
    "called back": "Callbacks",
    "outside": "Undos asked for from outside",
}


def _shapes(program: Program, loop: Loop) -> list[str]:
    """Name the rows of the table in which a loop counts."""
    place = next(part.place for part in program.parts if loop in part.loops).removeprefix("invoked ")
    if loop.effect.key:
        calls = "keyed, by an address in any case" if loop.effect.detail == "address" else "keyed"
    else:
        calls = f"keyless, {loop.source}, {'changing' if loop.text in ('clock', 'pid') else loop.text} text"
    return ["All", f"Calls: {calls}", f"Run by: {loop.runner}", f"Inside: {place}"]


class Tally:
    def __init__(self) -> None:
        self.programs = self.failing = 0
        self._events: Counter[str] = Counter()
        self._programs_asking: Counter[str] = Counter()
        self._endings: Counter[str] = Counter()
        self._kinds: Counter[Kind] = Counter()
        self._shapes: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, case: Case, log: list[Entry], findings: list[Finding]) -> None:
        program = case.program
        self.programs += 1
        self.failing += bool(findings)
        self._kinds.update({finding.kind for finding in findings})
        self._events.update(entry["event"] for entry in log)
        endings = [entry for entry in log if entry["event"] == "ended"]
        self._endings.update(": ".join(filter(None, [entry["status"], entry.get("code")])) for entry in endings)
        for action in {action for entry in endings for action in program.intended(entry["ticket"])}:
            for shape in _shapes(program, program.loops_of(action)[0]):
                self._shapes[shape]["actions"] += 1
        asked = [entry for entry in log if entry["event"] == "asked"]
        self._programs_asking.update({entry["about"] for entry in asked})
        for entry in asked:
            action = program.action(entry["effect"], entry["to"], entry["ticket"])
            for shape in _shapes(program, program.loops_of(action)[0]):
                self._shapes[shape][entry["about"]] += 1

    def lines(self) -> list[str]:
        lines = [_row("Programs", self.programs), *(_row(name, self._events[it]) for it, name in _TOTALS.items())]
        lines += ["", "Runs that ended as", *(_row(f"  {name}", runs) for name, runs in self._endings.most_common())]
        lines += ["", "Programs in which a person was asked about"]
        for about in ("approval", *_ASKED):
            asking = self._programs_asking[about]
            lines.append(_row(f"  {about}s", asking, f"{asking / self.programs:.1%}"))
        lines += [
            "",
            _row("Times that a person was asked, by shape", "Actions", "Doubtful", "Per 100", "Unknown", "Per 100"),
        ]
        for shape, counts in sorted(self._shapes.items()):
            cells = [cell for it in _ASKED for cell in (counts[it], f"{100 * counts[it] / counts['actions']:.1f}")]
            lines.append(_row(f"  {shape}", counts["actions"], *cells))
        lines += ["", _row("Programs with a finding", self.failing)]
        return lines + [_row(f"  {kind}", self._kinds[kind]) for kind in Kind]


def _row(label: str, *cells: object) -> str:
    return f"{label:<56}" + "".join(f"{cell:>10}" for cell in cells)


def describe(case: Case, log: list[Entry], findings: list[Finding]) -> str:
    """Return the program as Python, followed by comments that give its log and the findings."""
    kills = ", then ".join(f"arrival {kill.nth} at {kill.point}" for kill in case.kills) or "none"
    restarts = "in a new process" if case.restarts_at_pauses else "in the same process"
    notes = [f"Kills: {kills}.", f"The person answers {case.answers}, {restarts}.", ""]
    notes[2:2] = [f"{case.trip_luck}"] * bool(case.program.trips)
    for entry in log:
        facts = (f"{name}={value!r}" for name, value in entry.items() if name not in ("event", "key", "id", "message"))
        notes.append(f"{entry['event']:<12} {' '.join(facts)}")
    notes += ["", *(line for kind, detail in findings for line in f"FOUND: {kind}: {detail}".splitlines())]
    return source.render(case) + "\n" + "\n".join(f"# {note}".rstrip() for note in notes)
