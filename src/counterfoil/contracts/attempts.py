"""Recording a contract's verdicts, and counting the attempts of a repair that runs inside one node.

Such a node starts again after a crash or a pause, so its count is read back from the run's events. A *site* tells one
repair from another: it is the task and the repair's order within it, as for a keyless effect. A reply
that is replayed was an attempt when it first came, and is not counted again.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic
from weakref import WeakKeyDictionary

from counterfoil.contracts import branches
from counterfoil.contracts.built import Built, M
from counterfoil.contracts.verdict import ContractError, Flaw, Outcome, Verdict, brief
from counterfoil.gate.leg import Leg, active_leg
from counterfoil.gate.usage.model_replies import Watch
from counterfoil.store.runs.journal import Journal
from counterfoil.store.streams import events

_inherited: WeakKeyDictionary[Journal, dict[str, dict[str, Any]]] = WeakKeyDictionary()
watcher: ContextVar[Callable[[str, Verdict[Any]], None] | None] = ContextVar("counterfoil_watcher", default=None)
"""Called with each verdict. An eval sets it, since it knows what the value should have been."""


def record(built: Built[Any], verdict: Verdict[Any], **more: Any) -> None:
    """Record a verdict as an event and a span. The value is left out: it may be large or personal, and events stay."""
    if (leg := active_leg()) is None or leg.closure is not None:
        return
    if (watch := watcher.get()) is not None:
        watch(built.name, verdict)
    data = {"contract": built.name, "policy_hash": built.policy_hash, "schema_hash": built.schema_hash, **more}
    if "attempt" not in data and (branch := branches.present()):
        data["branch"] = branch
    if verdict.errors:
        data.update(errors=brief(verdict.errors), error_count=len(verdict.errors))
    leg.emit(f"gate.{verdict.outcome}", data)
    facts = {name: data.get(name) for name in ("contract", "attempt", "error_count", "schema_hash")}
    span = leg.tracer.begin("gate", f"gate {built.name}", {f"counterfoil.{name}": it for name, it in facts.items()})
    span.finish(None if verdict else str(verdict.outcome))


def make_durable() -> None:
    """Commit the count before a model is asked again, or a crash in that call could lose it. This blocks."""
    if leg := active_leg():
        leg.commit()


def giving_up(built: Built[Any], verdict: Verdict[Any], attempts: int) -> ContractError:
    return ContractError(verdict, f"The contract {built.name!r} was not met in {attempts} attempt(s)")


class Attempts(Generic[M]):
    def __init__(self, built: Built[M], route: str, input: Any, made: int = 0) -> None:
        """Begin a repair. Call this in the caller's own thread, so that repairs are numbered in the code's order."""
        self.built, self.input, self.made = built, input, made
        self._route, self._site = route, None
        self._replayed_to = self._recorded_to = made
        self._watch = Watch()
        self._watch.restart()
        if leg := active_leg():
            site = leg.host.locate(f"contract:{built.name}").site
            self._site = f"{site.scope}:{built.name}:{site.ordinal}"

    def resume(self) -> None:
        """Take up the count where an earlier leg left it. This blocks."""
        if (leg := active_leg()) is None or (last := _last_attempts(leg).get(self._site or "")) is None:
            return
        self._recorded_to = last["attempt"]
        if last["outcome"] == "passed":
            return
        self.made, outcome = max(self.made, last["attempt"]), Outcome(last["outcome"])
        flaws = (Flaw(**error) for error in last["errors"])
        self._stop_if_final(self.built.failed(*flaws) if outcome is Outcome.INVALID else self.built.ended(outcome))

    def judge(self, data: Any) -> Verdict[M]:
        was_replayed = self._watch.was_replayed
        verdict = self.built.judge(data, self.input)
        self._watch.was_replayed = was_replayed  # A check may have asked a model of its own.
        return self.count(verdict)

    def count(self, verdict: Verdict[M]) -> Verdict[M]:
        """Count an attempt, and return its verdict. Raises `ContractError` if it failed and was the last."""
        if self._watch.was_replayed and self._replayed_to < self._recorded_to:
            self._replayed_to += 1
            self.made = max(self.made, self._replayed_to)
        else:
            self.made += 1
            record(self.built, verdict, route=self._route, attempt=self.made, site=self._site)
        self._watch.restart()
        if not verdict:
            self._stop_if_final(verdict)
        return verdict

    def _stop_if_final(self, verdict: Verdict[M]) -> None:
        if verdict.outcome is not Outcome.INVALID or self.made > self.built.max_retries:
            raise giving_up(self.built, verdict, self.made)


def _last_attempts(leg: Leg) -> dict[str, dict[str, Any]]:
    """Return the last attempt of earlier legs, by site. A person's `retry` starts the count again."""
    if leg.journal not in _inherited:
        last: dict[str, dict[str, Any]] = {}
        for event in leg.transact(lambda tx: events.after(tx, leg.journal.thread_id, 0, run_id=leg.run.id)):
            if event.kind == "run.retried":
                last.clear()
            elif event.kind.startswith("gate.") and "site" in event.data:
                last[event.data["site"]] = {**event.data, "outcome": event.kind.removeprefix("gate.")}
        _inherited.setdefault(leg.journal, last)
    return _inherited[leg.journal]
