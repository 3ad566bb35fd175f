"""Compares a case's log with what its program intends. It reads nothing from Counterfoil's database."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from conformance.programs.findings import Finding, Kind
from conformance.programs.log import Entry
from conformance.programs.model import Action, Program
from conformance.programs.trips import checker as trips

# The run ends when a person has rejected one action this often.
_REFUSALS = 3


def check(program: Program, log: list[Entry]) -> list[Finding]:
    return list(dict.fromkeys([*trips.TripChecker(program, log).findings(), *_Checker(program, log).findings()]))


class _Checker:
    def __init__(self, program: Program, log: list[Entry]) -> None:
        self._program, self._log = program, log
        self._events: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in log:
            self._events[entry["event"]].append(entry)
        self._sent = self._count("sent")
        self._refused = self._count("rejected") + self._count("declined")

    def _action(self, entry: Entry) -> Action:
        return self._program.action(entry["effect"], entry["to"], entry["ticket"])

    def _count(self, event: str) -> Counter[Action]:
        return Counter(map(self._action, self._events[event]))

    def findings(self) -> Iterator[Finding]:
        for action, times in self._sent.items():
            if times > (intended := self._program.intended(action.ticket or "")[action]):
                yield Finding(Kind.TWICE, f"{action} was sent {times} times, not {intended}")
        yield from self._in_order()
        for entry in self._events["rejected"]:
            if entry["is_repeat"] and not entry["was_shown"]:
                yield Finding(Kind.BLIND, f"{self._action(entry)} could only be rejected")
        for entry in self._events["told refused"]:
            if (action := self._action(entry)) not in self._refused:
                # A conflict tells its caller that the action was already done.
                is_false = entry["code"] == "key_conflict" and action not in self._sent
                yield Finding(Kind.FALSELY_DONE if is_false else Kind.REFUSED, f"{action} got {entry['code']}")
        for ending in self._events["ended"]:
            yield from self._ending(ending)

    def _in_order(self) -> Iterator[Finding]:
        """Check that each send follows an approval of its own, and each report follows the send that it cites."""
        approvals: Counter[tuple[Action, str]] = Counter()
        receipts: dict[str, Action] = {}
        for entry in self._log:
            if entry["event"] == "approved":
                approvals[self._action(entry), entry["text"]] += 1
            elif entry["event"] == "sent":
                receipts[entry["receipt"]] = action = self._action(entry)
                if approvals[action, entry["text"]]:
                    approvals[action, entry["text"]] -= 1
                elif self._program.effect(action.effect).approve:
                    yield Finding(Kind.UNAPPROVED, f"{action} was sent with {entry['text']!r}")
            elif entry["event"] == "told done" and (owner := receipts.get(entry["receipt"])) != self._action(entry):
                yield Finding(Kind.FALSELY_DONE, f"{self._action(entry)} got the receipt of {owner or 'nothing'}")

    def _ending(self, ending: Entry) -> Iterator[Finding]:
        ticket, status, message = ending["ticket"], ending["status"], ending.get("message", "")
        if status == "succeeded":
            told_refused = self._count("told refused")
            for action, intended in self._program.intended(ticket).items():
                if self._sent[action] < intended and action not in told_refused:
                    detail = f"{ticket} succeeded with {action} sent {self._sent[action]} times, not {intended}"
                    yield Finding(Kind.FALSELY_DONE, detail)
        elif self._program.trips and trips.has_cause(self._program, self._log, ending):
            return
        elif status != "failed" or not self._has_cause(ending):
            kind = {"stuck": Kind.STUCK, "asking": Kind.ASKING, "crashed": Kind.CRASHED}.get(status, Kind.FAILED)
            yield Finding(kind, f"{ticket}: {ending.get('code', status)}. {message}".strip())

    def _has_cause(self, ending: Entry) -> bool:
        """Say whether a failure is the documented result of what this program does and what it was told."""
        program, actions = self._program, self._program.intended(ending["ticket"])
        match ending["code"]:
            case "rejected" | "declined" as event:
                refused = self._count(event).keys() & actions.keys()
                return any(loop.catches is None for action in refused for loop in program.loops_of(action))
            case "refused_repeatedly":
                return any(self._count("rejected")[action] >= _REFUSALS for action in actions)
            case "pause_swallowed":
                return any(entry["ticket"] == ending["ticket"] for entry in self._events["swallowed"])
            case "arguments_keep_changing":
                return any(loop.effect.approve and loop.text in ("clock", "pid") for loop in program.loops)
        return False
