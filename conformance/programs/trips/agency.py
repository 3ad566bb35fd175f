"""Stands in for an airline, a hotel and a bank. All that they know is in the log."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from conformance.programs.log import Log
from conformance.programs.model import Mishap
from counterfoil import Accepted, Applied, Declined, NeverApplied, NotSent, TimedOut, current


def outcome_under(log: Log, key: str | None) -> Applied[str] | Declined | NeverApplied:
    """Say what became of a request. The answer is final, since no request outlives its sender."""
    match log.read("made", "reversed", "turned down", key=key):
        case []:
            return NeverApplied()
        case [{"event": "turned down", "code": code}, *_]:
            return Declined("The agency said no.", code=code)
        case found:
            return Applied(found[0]["receipt"])


class Agency:
    on_accept: ClassVar[Callable[[str], None]]
    """Is given a transfer's reference before the bank has replied with it."""

    def __init__(self, program: str, mishaps: dict[str, Mishap], *, dedupes: bool, accepts: bool) -> None:
        self._log, self._mishaps = Log(Path(program).parent), mishaps
        self._dedupes, self._accepts = dedupes, accepts
        self._lock = threading.Lock()

    def book(self, what: str, trip: str) -> str:
        return self._result(self._request("made", f"book_{what}", trip, what=what))

    def reverse(self, receipt: str, cents: int | None = None) -> str:
        [made] = self._log.read("made", receipt=receipt)
        effect = "refund" if made["what"] == "charge" else f"cancel_{made['what']}"
        return self._result(self._request("reversed", effect, made["trip"], of=receipt, cents=cents))

    def charge(self, trip: str, card: str, cents: int) -> str:
        key = self._request("made", "charge", trip, is_refused=card != "good", what="charge", cents=cents)
        if not self._accepts:
            return self._result(key)
        Agency.on_accept(f"transfer {key}")
        raise Accepted(f"transfer {key}", within="3h")

    def _request(self, event: str, effect: str, trip: str, *, is_refused: bool = False, **facts: object) -> str:
        """Carry out a request as often as it arrives, unless the agency deduplicates, and return its key."""
        key, mishap = current().idempotency_key, self._mishaps.get(effect)
        request = {"effect": effect, "trip": trip, "ticket": current().thread, "key": key, **facts}
        with self._lock:
            if self._dedupes and not isinstance(outcome_under(self._log, key), NeverApplied):
                self._log.add("deduplicated", **request)
                return key
            is_refused |= mishap == "declined"
            if mishap == "declined" or self._log.read("mishap", effect=effect):
                mishap = None
            elif mishap:
                self._log.add("mishap", **request, how=mishap)
            if mishap == "not sent":
                raise NotSent
            if mishap != "request lost" and is_refused:
                self._log.add("turned down", **request, code="too_late" if event == "reversed" else "declined")
            elif mishap != "request lost":
                self._log.add(event, **request, receipt=f"{effect} {len(self._log.read('made', 'reversed')) + 1}")
        if mishap:
            raise TimeoutError("The agency did not answer.")
        return key

    def _result(self, key: str) -> str:
        latest = self._log.read("made", "reversed", "turned down", key=key)[-1]
        if latest["event"] == "turned down":
            raise Declined("The agency said no.", code=latest["code"])
        return latest["receipt"]

    def lookup(self) -> Applied[str] | NeverApplied:
        with self._lock:
            outcome = outcome_under(self._log, current().idempotency_key)
        if isinstance(outcome, Declined):
            raise outcome
        return outcome

    def _note(self, event: str, **facts: object) -> None:
        """Record what the program was told or is about to do. A replay's note is like the first, and is left out."""
        with self._lock:
            if not self._log.read(event, ticket=current().thread, **facts):
                self._log.add(event, ticket=current().thread, **facts)

    def note_held(self, trip: str, attempt: int, receipt: str) -> None:
        self._note("held", trip=trip, attempt=attempt, receipt=receipt)

    def note_waiting(self, site: str) -> None:
        self._note("waiting", site=site)

    def note_outcome(self, site: str, value: str | None) -> None:
        self._note("waited", site=site, value=value)

    @contextmanager
    def noting_timeout(self, site: str) -> Iterator[None]:
        try:
            yield
        except TimedOut:
            self._note("timed out", site=site)
            raise

    def note_undoing(self, trip: str, attempt: int, error: Exception, *, whole_run: bool) -> None:
        if isinstance(error, Declined | TimedOut | ConnectionError):  # Anything else is a pause, which undoes nothing.
            # A task that a retry runs anew books again. Its note is then no replay's.
            held = [it["receipt"] for it in self._log.read("held", ticket=current().thread, trip=trip, attempt=attempt)]
            code = getattr(error, "code", None)
            self._note("undoing", trip=trip, attempt=attempt, whole_run=whole_run, code=code, held=held)

    def note_cancelled(self, trip: str, attempt: int) -> None:
        self._note("cancelled", trip=trip, attempt=attempt)

    def note_confirmed(self, trip: str, receipts: list[str]) -> None:
        self._note("confirmed", trip=trip, receipts=receipts)
