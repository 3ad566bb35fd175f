"""Plays everyone that a trip waits for: the approver, the traveller, the bank's callbacks, the operator and time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

from conformance.programs.log import Log
from conformance.programs.model import Case
from conformance.programs.person import OPERATOR, Person
from conformance.programs.trips.agency import Agency, outcome_under
from counterfoil import App, Approval, Conflict, Effect, Principal, Run, Wait
from counterfoil.store.db import engines
from counterfoil.testing.clock import Clock

_SERVICE = Principal("webhooks", roles={"service"})
_LIVE = ("queued", "running", "waiting")


class TravelAgent(Person):
    def __init__(self, app: App, case: Case, log: Log, ticket: str, db: str) -> None:
        super().__init__(app, case, log)
        self._luck, self._ticket, self._clock = case.trip_luck, ticket, Clock(db)
        engines.clock_offset.seconds = max((entry["offset"] for entry in log.read("clock")), default=0)
        Agency.on_accept = self._call_back_early

    def follow(self, run: Run) -> Run:
        """Undo from outside when its time has come. Return the undo's run for as long as that lives."""
        outside, log = self._luck.outside, self._log
        if outside is not None and not log.read("asked from outside", ticket=self._ticket):
            has_waited = run.status == "waiting" and len(log.read("turn", ticket=self._ticket)) >= outside.after_turns
            if run.status in _LIVE and not has_waited:
                return run
            self._undo(run, outside.how)
            log.add("asked from outside", ticket=self._ticket)
        if outside is not None:
            self._app.recover()
        runs = self._app.runs(by=OPERATOR, thread=self._ticket)
        if live := [it for it in runs if it.status in _LIVE]:
            return live[0]
        effects = {effect.id: effect for effect in self._effects()}
        stuck = [effects[wait.id].result for it in runs for wait in it.waits if wait.kind == "stuck_undo"]
        log.add("inbox", ticket=self._ticket, receipts=stuck)
        return runs[-1]

    def _undo(self, run: Run, how: str) -> None:
        log, ticket = self._log, self._ticket
        if not log.read("outside", ticket=ticket):  # A process that follows a kill asks for the same again.
            bookings = [it for it in self._effects() if it.name.startswith("book_") and it.status == "committed"]
            chosen = bookings[0] if bookings and how == "undo one" else None
            log.add(
                "outside", ticket=ticket, how=how, id=chosen.id if chosen else run.id, only=chosen and chosen.result
            )
        if run.status in _LIVE and how in ("cancel", "policy"):
            self._app.cancel(run.id, by=OPERATOR, undo=how == "cancel", wait=False)
            return
        if run.status == "cancelled":
            return
        try:
            self._app.undo(log.read("outside", ticket=ticket)[0]["id"], by=OPERATOR, wait=False)
        except Conflict as refusal:
            if refusal.code != "nothing_to_undo":
                raise
            log.add("nothing to undo", ticket=ticket)

    def _effects(self) -> list[Effect]:
        return self._app.effects(by=OPERATOR, thread=self._ticket, limit=1000)

    def inbox(self, run: Run) -> list[Callable[[], object]]:
        if run.status != "waiting":
            return []
        effects = [it for it in self._effects() if "trip" in it.arguments]
        accepted = [it for it in effects if it.status == "accepted"]
        signals = [wait for wait in run.waits if wait.kind == "signal" and self._fate_of(wait) != "lost"]
        answers = [
            *super().inbox(run),
            *(partial(self._resolve_trip, it) for it in effects if self._is_lost(it, run)),
            *(partial(self._call_back, it.reference) for it in accepted if self._luck.callbacks != "lost"),
            *(partial(self._signal, self._fate_of(wait)) for wait in signals),
        ]
        if "early" in self._luck.signals and not self._log.read("signalled", ticket=self._ticket) and not run.undoes:
            answers = [partial(self._signal, "early")]
        if not answers and (accepted or any(wait.kind in ("timer", "signal") for wait in run.waits)):
            answers = [partial(self._let_time_pass, run)]
        return [partial(self._take_turn, answer) for answer in answers]

    def _take_turn(self, answer: Callable[[], object]) -> None:
        self._log.add("turn", ticket=self._ticket)
        answer()

    def has_had_enough(self, run: Run) -> bool:
        return len(self._log.read("turn", ticket=self._ticket)) > 200 or super().has_had_enough(run)

    def _is_lost(self, effect: Effect, run: Run) -> bool:
        """A lookup gets no help, nor does a dedupe window while its run lives and the bank has not accepted it."""
        recovery = self._program.trip_effects.recovery
        is_left = effect.undoes and self._log.read("undoing", code=None)  # Its retry may not come back to it.
        is_on_its_own = effect.run_id != run.id or effect.reference or is_left
        is_helpless = recovery is None or (recovery == "dedupe" and is_on_its_own)
        is_new = not self._log.read("resolved", id=effect.id, attempt=effect.attempts)
        return effect.status == "unknown" and bool(is_helpless) and is_new

    def _resolve_trip(self, effect: Effect) -> None:
        self._log.add("resolved", effect=effect.name, id=effect.id, attempt=effect.attempts)
        outcome = outcome_under(self._log, effect.idempotency_key)
        self._app.resolve(effect.id, outcome, attempt=effect.attempts, by=OPERATOR, wait=False)

    def _decide(self, approval: Approval) -> None:
        if "trip" not in approval.arguments:
            super()._decide(approval)
            return
        edit = {"cents": 90} if approval.editable and self._luck.edits else {}
        facts = {"effect": approval.effect, "ticket": self._ticket, "id": approval.id, **approval.arguments, **edit}
        self._log.add("allowed", **facts, is_doubtful=approval.doubtful)
        self._app.approve(approval.id, arguments=edit or None, by=OPERATOR, wait=False)

    def _call_back(self, reference: str) -> None:
        outcome = outcome_under(self._log, reference.removeprefix("transfer "))
        for _ in range(1 + (self._luck.callbacks == "doubled")):
            self._log.add("called back", key=reference)
            self._app.complete(reference, outcome, by=_SERVICE, wait=False)

    def _call_back_early(self, reference: str) -> None:
        if self._luck.callbacks == "early":
            with ThreadPoolExecutor(1) as outside_the_run:
                outside_the_run.submit(self._call_back, reference).result()

    def _fate_of(self, wait: Wait) -> str:
        if not (known := self._log.read("fate", id=wait.id)):
            fates = self._luck.signals
            self._log.add("fate", id=wait.id, fate=fates[len(self._log.read("fate")) % len(fates)])
            return self._fate_of(wait)
        return known[0]["fate"]

    def _signal(self, fate: str) -> None:
        """Send a new signal. A doubled one comes twice, after a late copy of the last."""
        earlier = [entry["value"] for entry in self._log.read("signalled", ticket=self._ticket)]
        value = f"passport {len(earlier) + 1}"
        self._log.add("signalled", ticket=self._ticket, value=value)
        values = {"doubled": [*earlier[-1:], value, value], "unfit first": [len(earlier), value]}.get(fate, [value])
        for it in values:
            self._app.signal(self._ticket, "passport", it, request_id=str(it), by=_SERVICE, wait=False)
        self._log.add("delivered", ticket=self._ticket, value=value)

    def _let_time_pass(self, run: Run) -> None:
        deadlines = [wait.until for wait in run.waits if wait.until is not None]
        self._clock.advance(to=min(deadlines, default=self._clock.now() + timedelta(hours=3)))
        self._clock.advance(1)
        self._log.add("clock", offset=engines.clock_offset.seconds)
        self._app.recover()
