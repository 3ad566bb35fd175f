"""Plays the operator, who knows what the program is meant to do and answers truthfully from the service's log."""

import inspect
from collections.abc import Callable
from functools import partial

from conformance.programs.log import Log
from conformance.programs.model import Action, Case
from counterfoil import App, Applied, Approval, Effect, NeverApplied, Principal, Question, Run

OPERATOR = Principal("olga", roles={"operator"})
# After this many requests about one action, the person gives the run up.
PATIENCE = 10
# Release 0.1.0 has neither of these, and is run to show that the checker finds its faults.
_CAN_SAY_SAME = hasattr(App, "same")
_NAMES_ATTEMPT = "attempt" in inspect.signature(App.resolve).parameters


class Person:
    def __init__(self, app: App, case: Case, log: Log) -> None:
        self._app, self._case, self._program, self._log = app, case, case.program, log

    def follow(self, run: Run) -> Run:
        """Return the run that is to be looked after, given that of the request."""
        return run

    def inbox(self, run: Run) -> list[Callable[[], object]]:
        """Return a function for each thing that the run asks. It records the answer, and leaves the run queued."""
        for approval in run.approvals:
            if "to" in approval.arguments and not self._log.read("asked", id=approval.id):
                self._note("asked", approval, about="doubtful call" if _is_doubtful(approval) else "approval")
        return [
            *(partial(self._resolve, effect) for effect in run.effects if self._needs_resolving(effect, run)),
            *(partial(self._decide, approval) for approval in run.approvals),
            *(partial(self._answer, question) for question in run.questions),
        ]

    def has_had_enough(self, run: Run) -> bool:
        return any(
            len(self._log.read("approved", "rejected", "same", ticket=run.thread, to=approval.arguments["to"]))
            >= PATIENCE
            for approval in run.approvals
            if "to" in approval.arguments
        )

    def _note(self, event: str, approval: Approval, **facts: object) -> None:
        to, text = approval.arguments["to"], approval.arguments["text"]
        self._log.add(event, effect=approval.effect, to=to, ticket=approval.thread, text=text, id=approval.id, **facts)

    def _answer(self, question: Question) -> None:
        self._app.answer(question.id, "yes", by=OPERATOR, wait=False)

    def _needs_resolving(self, effect: Effect, run: Run) -> bool:
        """A lookup is promised to need nobody, and so is a dedupe window while its run lives. They get no help."""
        if "to" not in effect.arguments:
            return False
        recovery = self._program.effect(effect.name).recovery
        return (
            effect.status == "unknown"
            and (recovery is None or (recovery == "dedupe" and effect.run_id != run.id))
            and not self._log.read("asked", id=effect.id, attempt=effect.attempts)
        )

    def _resolve(self, effect: Effect) -> None:
        facts = {"effect": effect.name, "to": effect.arguments["to"], "ticket": effect.thread}
        self._log.add("asked", **facts, id=effect.id, attempt=effect.attempts, about="unknown effect")
        sent = self._log.read("sent", key=effect.idempotency_key)
        outcome = Applied(sent[0]["receipt"]) if sent else NeverApplied()
        attempt = {"attempt": effect.attempts} if _NAMES_ATTEMPT else {}
        self._app.resolve(effect.id, outcome, by=OPERATOR, wait=False, **attempt)

    def _decide(self, approval: Approval) -> None:
        """Only a doubtful call is compared with the log. Nobody expects a plain approval to be a repeat."""
        if approval.id not in {pending.id for pending in self._app.run(approval.run_id, by=OPERATOR).approvals}:
            return  # An earlier answer has covered it.
        action = self._program.action(approval.effect, approval.arguments["to"], approval.thread)
        twins = self._twins_of(approval)
        is_repeat = _is_doubtful(approval) and (self._is_done(action) or (bool(twins) and action.ticket is None))
        if is_repeat and twins and _CAN_SAY_SAME:
            # A call that differs from a sent one only in its text is the same, unless a list names someone twice.
            rest = self._case.uses_rest_of_node and max(self._program.intended(approval.thread).values()) == 1
            self._note("same", approval, rest_of_node=rest)
            self._app.same(approval.id, effect=twins[0], rest_of_node=rest, by=OPERATOR, wait=False)
        elif is_repeat or action.to in self._case.rejected:
            self._note("rejected", approval, is_repeat=is_repeat, was_shown=bool(twins))
            self._app.reject(approval.id, by=OPERATOR, wait=False)
        else:
            rest = {"rest_of_node": True} if _is_doubtful(approval) and self._knows_the_rest_is_new() else {}
            self._note("approved", approval, **rest)
            self._app.approve(approval.id, by=OPERATOR, wait=False, **rest)

    def _twins_of(self, approval: Approval) -> list[str]:
        """Return the ids of the shown effects that are for the same person. Those that the service got come first."""
        ledger = {effect.id: effect for effect in self._app.effects(by=OPERATOR)} if approval.already_sent else {}
        shown = [ledger[sent["id"]] for sent in approval.already_sent]
        twins = [effect for effect in shown if effect.arguments["to"] == approval.arguments["to"]]
        return [twin.id for twin in sorted(twins, key=lambda it: not self._log.read("sent", key=it.idempotency_key))]

    def _is_done(self, action: Action) -> bool:
        where = {"ticket": action.ticket} if action.ticket else {}
        sent = self._log.read("sent", effect=action.effect, to=action.to, **where)
        return len(sent) >= self._program.intended(action.ticket or "")[action]

    def _knows_the_rest_is_new(self) -> bool:
        """That is so where every repeat has the very arguments of its original, and comes from the same task."""
        return (
            _CAN_SAY_SAME
            and self._case.uses_rest_of_node
            and not any("hiccup" in part.steps for part in self._program.parts)
            and all(
                (loop.text == "fixed" or loop.source == "query")
                and loop.runner not in ("tasks", "subgraphs")
                and loop.effect.detail != "address"
                for loop in self._program.loops
            )
        )


def _is_doubtful(approval: Approval) -> bool:
    return bool(getattr(approval, "doubtful", False) or approval.already_sent)
