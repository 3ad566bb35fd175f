"""Reads a log in order, keeping track of what stands at the agency, and checks each trip against that."""

from collections import Counter
from collections.abc import Iterator

from conformance.programs.findings import Finding, Kind
from conformance.programs.log import Entry
from conformance.programs.model import Program

# What a program may be told without a fault. None is a hiccup's.
_CAUSES = ("declined", "timed_out", None)


def has_cause(program: Program, log: list[Entry], ending: Entry) -> bool:
    """Say whether a run that did not succeed ended as its trips and those around it had it end."""
    ours = [entry for entry in log if entry.get("ticket") == ending["ticket"]]
    is_undone = any(entry["event"] == "outside" for entry in ours)
    match ending["status"], ending.get("code"):
        case "cancelled", _:
            return is_undone
        case "failed", "too_late":
            return any(entry["event"] == "turned down" and entry["code"] == "too_late" for entry in ours)
        case "failed", "undone":  # A retried step cannot send anew what a task or an earlier step sent.
            retried = {entry["trip"] for entry in ours if entry["event"] == "undoing" and entry["code"] is None}
            is_first = [program.trips[0].name == name.split()[0] for name in retried]
            return is_undone or any(program.trip(name).books_in_tasks for name in retried) or not all(is_first)
    return False


class TripChecker:
    def __init__(self, program: Program, log: list[Entry]) -> None:
        self._program, self._log = program, log
        self._past: list[Entry] = []
        self._standing: dict[str, Entry] = {}
        """By its receipt, each booking and charge that has not been reversed."""
        self._allowed: Counter[tuple[str, str, int | None]] = Counter()

    def findings(self) -> Iterator[Finding]:
        for entry in self._log:
            yield from getattr(self, f"_on_{entry['event'].replace(' ', '_')}", lambda _: ())(entry)
            self._past.append(entry)

    def _earlier(self, *events: str, since: Entry | None = None, **facts: object) -> list[Entry]:
        past = self._past[self._past.index(since) :] if since else self._past
        return [entry for entry in past if entry["event"] in events and facts.items() <= entry.items()]

    def _stands(self, **facts: object) -> list[str]:
        return [receipt for receipt, made in self._standing.items() if facts.items() <= made.items()]

    def _on_allowed(self, entry: Entry) -> Iterator[Finding]:
        if entry["is_doubtful"]:
            yield Finding(Kind.ASKING, f"{entry['effect']} of {entry['trip']} has a steady key, but was doubted")
        self._allowed[entry["effect"], entry["trip"], entry.get("cents")] += 1

    def _use_approval(self, entry: Entry, is_needed: bool) -> Iterator[Finding]:
        action = entry["effect"], entry["trip"], entry.get("cents")
        if self._allowed[action]:
            self._allowed[action] -= 1
        elif is_needed:
            yield Finding(Kind.UNAPPROVED, f"{action[0]} of {action[1]} was sent with {action[2]} cents")

    def _on_made(self, entry: Entry) -> Iterator[Finding]:
        what, trip, ticket = entry["what"], entry["trip"], entry["ticket"]
        reasons = len({(it["trip"], it["attempt"], it["code"]) for it in self._earlier("undoing", ticket=ticket)})
        if (
            self._stands(trip=trip, what=what)
            or len(self._earlier("made", trip=trip, what=what, ticket=ticket)) > reasons
        ):
            yield Finding(Kind.TWICE, f"{trip} got another {what}: {entry['receipt']}")
        if what == "charge":
            yield from self._use_approval(entry, self._program.trip_effects.charge_needs_approval)
            if len(self._stands(trip=trip)) < 2:
                yield Finding(Kind.AS_IF_IT_STOOD, f"{trip} was charged with only {self._stands(trip=trip)} booked")
        self._standing[entry["receipt"]] = entry

    def _on_reversed(self, entry: Entry) -> Iterator[Finding]:
        yield from self._use_approval(entry, self._program.trip_effects.undos_need_approval)
        if (made := self._standing.pop(entry["of"], None)) is None:
            yield Finding(Kind.UNDONE_TWICE, f"{entry['of']} was reversed again")
        elif entry["cents"] != made.get("cents"):
            yield Finding(Kind.UNDONE_WRONGLY, f"{entry['cents']} of {made['cents']} cents were refunded")
        elif not self._was_asked_to_undo(made):
            yield Finding(Kind.UNDONE_WRONGLY, f"Nobody asked for {entry['of']} of {made['trip']} to be undone")

    def _was_asked_to_undo(self, made: Entry) -> bool:
        """The program must have set out to undo since it was made, in that attempt or in a later trip."""
        ticket, held = made["ticket"], self._earlier("held", receipt=made["receipt"])
        if any(entry["only"] in (None, made["receipt"]) for entry in self._earlier("outside", ticket=ticket)):
            return True
        if self._program.undo_on and self._earlier("turned down", "undoing", ticket=ticket, code="too_late"):
            return True
        own = self._earlier("undoing", since=made, ticket=ticket, trip=made["trip"])
        later = self._earlier("undoing", since=made, ticket=ticket, whole_run=True)
        return any(held and it["attempt"] == held[0]["attempt"] for it in own) or any(it not in own for it in later)

    def _on_held(self, entry: Entry) -> Iterator[Finding]:
        if entry["receipt"] not in self._stands(trip=entry["trip"]):
            yield Finding(Kind.AS_IF_IT_STOOD, f"{entry['trip']} was given {entry['receipt']}, which does not stand")

    def _on_undoing(self, entry: Entry) -> Iterator[Finding]:
        if entry["code"] not in _CAUSES:
            yield Finding(Kind.REFUSED, f"{entry['trip']} got {entry['code']}")

    def _on_cancelled(self, entry: Entry) -> Iterator[Finding]:
        covered = {} if self._program.trip(entry["trip"]).undoes_whole_run else {"trip": entry["trip"]}
        if left := self._stands(ticket=entry["ticket"], **covered):
            yield Finding(Kind.LEFT_STANDING, f"{entry['trip']} was told that it had undone {left}")

    def _on_confirmed(self, entry: Entry) -> Iterator[Finding]:
        if sorted(entry["receipts"]) != sorted(self._stands(trip=entry["trip"])):
            yield Finding(Kind.AS_IF_IT_STOOD, f"{entry['trip']} was confirmed with {entry['receipts']}")

    def _on_waited(self, entry: Entry) -> Iterator[Finding]:
        ticket, site, value = entry["ticket"], entry["site"], entry["value"]
        if self._earlier("waited", "timed out", ticket=ticket, site=site):
            yield Finding(Kind.BAD_WAIT, f"{site} had another outcome when it was replayed")
        if value is None:
            [began] = self._earlier("waiting", ticket=ticket, site=site)
            if not self._earlier("clock", since=began):
                yield Finding(Kind.BAD_WAIT, f"{site} ended before its time")
        elif self._earlier("waited", ticket=ticket, value=value):
            yield Finding(Kind.SIGNAL_TWICE, f"{value} was also given to {site}")
        elif not self._earlier("signalled", ticket=ticket, value=value):
            yield Finding(Kind.BAD_WAIT, f"{site} got {value}, which nobody sent")

    def _on_timed_out(self, entry: Entry) -> Iterator[Finding]:
        yield from self._on_waited(entry | {"value": None})
        if clock := self._earlier("clock"):
            ours = [it for it in self._log if it.get("ticket") == entry["ticket"]]
            in_time = {
                it["value"]
                for it in self._past[: self._past.index(clock[-1])]
                if it in ours and it["event"] == "delivered"
            }
            if unused := in_time - {it["value"] for it in ours if it["event"] == "waited"}:
                yield Finding(Kind.BAD_WAIT, f"{entry['site']} timed out, though {sorted(unused)} had come")

    def _on_ended(self, entry: Entry) -> Iterator[Finding]:
        """Each trip has everything and one charge, or nothing standing, or an item in the inbox."""
        ticket = entry["ticket"]
        if not (inboxes := self._earlier("inbox", ticket=ticket)):
            return
        inbox, standing = set(inboxes[-1]["receipts"]), set(self._stands(ticket=ticket))
        refused = {it["of"] for it in self._earlier("turned down", ticket=ticket, code="too_late")}
        wanted = refused & standing
        for asked in self._earlier("outside", ticket=ticket):
            if not self._earlier("nothing to undo", ticket=ticket):
                wanted |= standing & {asked["only"]} if asked["only"] else standing
        if self._program.undo_on and entry["status"] != "succeeded":
            wanted |= standing
        if missed := wanted - inbox:
            yield Finding(Kind.LEFT_STANDING, f"{sorted(missed)} of {ticket} neither was undone nor is in the inbox")
        if stale := inbox - standing:
            yield Finding(Kind.ASKING, f"The inbox has {sorted(stale)}, which does not stand")
        if entry["status"] == "succeeded" and not self._earlier("outside", ticket=ticket):
            for trip, count in Counter(self._standing[receipt]["trip"] for receipt in standing).items():
                if count != 3:
                    yield Finding(Kind.LEFT_STANDING, f"{trip} ended with only {self._stands(trip=trip)}")
            for trip in (name for it in self._program.trips for name in it.names):
                if not self._earlier("confirmed", "cancelled", ticket=ticket, trip=trip):
                    yield Finding(Kind.FALSELY_DONE, f"{ticket} succeeded without taking {trip}")
