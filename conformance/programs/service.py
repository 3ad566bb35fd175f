"""Stands in for the outside world of a generated program. All that it knows is in the log."""

import threading
from pathlib import Path

from conformance.programs.log import Log
from conformance.programs.model import Mishap
from counterfoil import Applied, Declined, NeverApplied, NotSent, current


class Service:
    def __init__(self, program: str, mishaps: dict[str, Mishap]) -> None:
        self._log, self._mishaps = Log(Path(program).parent), mishaps
        self._lock = threading.Lock()

    def send(self, effect: str, to: str, text: str, *, dedupe: bool = False) -> str:
        """Carry out a request as often as it arrives, unless `dedupe` is set, and return its receipt."""
        key = current().idempotency_key
        request = {"effect": effect, "to": to, "ticket": current().thread, "text": text, "key": key}
        with self._lock:
            mishap = self._mishaps.get(to)
            if mishap == "declined":
                self._log.add("declined", **request)
                raise Declined(f"The account of {to} is closed.")
            if dedupe and (earlier := self._log.read("sent", key=key)):
                self._log.add("deduplicated", **request)
                return earlier[0]["receipt"]
            if self._log.read("mishap", to=to):
                mishap = None
            elif mishap:
                self._log.add("mishap", what=mishap, **request)
            if mishap == "not sent":
                raise NotSent
            receipt = f"receipt {len(self._log.read('sent')) + 1}"
            if mishap != "request lost":
                self._log.add("sent", receipt=receipt, **request)
            if mishap:
                raise TimeoutError("The service did not answer.")
            return receipt

    def lookup(self) -> Applied[str] | NeverApplied:
        """Say what became of a request. The answer is final, since no request outlives its sender."""
        with self._lock:
            sent = self._log.read("sent", key=current().idempotency_key)
        return Applied(sent[0]["receipt"]) if sent else NeverApplied()

    def not_yet(self, effect: str, people: list[str]) -> list[str]:
        """Return those for whom this ticket has not had the effect carried out."""
        served = {entry["to"] for entry in self._log.read("sent", effect=effect, ticket=current().thread)}
        return [to for to in people if to not in served]

    def hiccup(self, name: str) -> None:
        """Fail the first time, as a read over a network may."""
        with self._lock:
            if not self._log.read("hiccup", name=name):
                self._log.add("hiccup", name=name)
                raise ConnectionError("The connection was reset.")

    def note_done(self, effect: str, to: str, receipt: str) -> None:
        """Record that the program was told that its call had been carried out."""
        self._log.add("told done", effect=effect, to=to, ticket=current().thread, receipt=receipt)

    def note_error(self, effect: str, to: str, error: Exception) -> None:
        """Record an error that the program caught."""
        if isinstance(error, Declined):
            self._log.add("told refused", effect=effect, to=to, ticket=current().thread, code=error.code)
        else:
            self._log.add("swallowed", effect=effect, to=to, ticket=current().thread, error=type(error).__name__)
