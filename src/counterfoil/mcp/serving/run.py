"""One call of an effect in an MCP server, as a run with no graph. This finds the run, and the gate decides.

A call's thread is named for its principal and either the client's key or, without one, the effect and its
arguments. So the same call comes back to the run that waits for it, and twins take turns under one lease.

Once that run has ended, the same call begins another, and the ledger answers it. But a refusal is final for a
client's key, while a call without one is a new try.
"""

import logging
import time
from asyncio import AbstractEventLoop
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from counterfoil.core.action import NOT_VALID, digest_of
from counterfoil.core.budget import Spent
from counterfoil.core.effect import HOLDS_KEY, Declined, EffectStatus
from counterfoil.core.erasure import ERASED
from counterfoil.core.errors import Conflict, Forbidden, InvalidInput, LegClosed, Problem, Unavailable
from counterfoil.core.principal import Principal, stored_roles
from counterfoil.core.run import LIVE, MCP_KEYED_SCOPE, MCP_PREFIX, MCP_RUN, RunStatus
from counterfoil.core.undo import UNDONE
from counterfoil.core.values import digest
from counterfoil.engine import claims, intake, stopping
from counterfoil.engine.claims import Claim
from counterfoil.engine.host import Finished, StopReason
from counterfoil.engine.worker import Worker
from counterfoil.gate.call.flow import Call
from counterfoil.gate.concurrency import LONGEST_BLOCK, is_current
from counterfoil.gate.current import using
from counterfoil.gate.declare.decorator import Invocation
from counterfoil.gate.host import GraphlessHost, Paused
from counterfoil.gate.leg import Leg, activated
from counterfoil.gate.usage import span_recorder
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.loading.run_config import Settings
from counterfoil.mcp.serving import outcomes
from counterfoil.mcp.serving.outcomes import Outcome
from counterfoil.mcp.serving.setup import Setup
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger, ledger_queries
from counterfoil.store.effects.ledger_queries import CalledEffect
from counterfoil.store.runs import mcp_runs, queries, runs
from counterfoil.store.runs.stops import Pause
from counterfoil.store.schema import RunRecord, filled

log = logging.getLogger("counterfoil")

# How long a call waits for its twin: past the lease of a server that died, and inside most clients' patience.
_LONGEST_WAIT = 30.0
_LONGEST_POLL = 0.1
_SETTINGS = Settings(None, {}, "sync")
_UNDONE = "This action was done and has since been undone, so it does not stand. A new call would do it again."
_FORGOTTEN = "This key was used before, and its record is no longer kept."
# These problems quote the server's own exceptions. They are on the run, for an operator.
_PRIVATE = {
    "effect_error": "The server could not make the call. Its log says why.",
    "contract": "The server cannot use the result that it got, and an operator has to look at it.",
}


@dataclass(frozen=True)
class Caller:
    by: Principal
    key: str | None
    """The client's idempotency key."""
    site: str | None
    """That key, with the tool and the position of this effect among the tool's effects."""

    def thread(self, *otherwise: str) -> str:
        return f"mcp-{digest(self.by.id, self.site or otherwise)[:32]}"


@dataclass(frozen=True)
class Done:
    name: str
    result: Any
    is_repeat: bool
    edits: Sequence[str]
    """What the client is told of an approver's change."""


class ServedCall:
    def __init__(self, setup: Setup, caller: Caller, invocation: Invocation, loop: AbstractEventLoop) -> None:
        self._setup, self._caller, self._invocation, self._loop = setup, caller, invocation, loop
        self._name = invocation.definition.name

    def answer(self) -> Done | Outcome:
        """Carry the call out, blocking. No cancellation reaches this, so a send and its record stay together."""
        it = self._invocation
        if self._caller.key is None and not it.definition.is_keyed:
            return outcomes.declined(
                "key_required",
                f"{self._name!r} cannot tell a repeat from a new call, so it was not done. It needs a client "
                "that sends an idempotency key.",
            )
        try:
            arguments = it.parameters.take(it.args, it.kwargs).arguments
            content = digest_of(arguments)
        except InvalidInput as error:
            return invalid(self._setup, self._caller, error.message)
        try:
            return self._see_through(self._setup.worker(), content)
        except Unavailable as error:
            return _unavailable(error)
        except (Conflict, Forbidden):
            return outcomes.unknown("thread_busy", "The thread that keeps its record is in use for something else.")

    def _see_through(self, worker: Worker[Any], content: str) -> Done | Outcome:
        request = runs.Request(
            self._caller.by,
            thread=None,
            graph=MCP_PREFIX + self._name,
            version=None,
            shape=MCP_RUN,
            input=CODEC.dump(content, "The call"),
            settings=_SETTINGS.pack(),
            policy=worker.policy.for_new_run(),
            request_id=self._caller.key,
            traceparent=span_recorder.inherited(),
        )
        deadline, delay = time.monotonic() + (LONGEST_BLOCK if is_current(self._loop) else _LONGEST_WAIT), 0.005
        while True:
            claim = worker.db.write(partial(self._claim, request=request, content=content, owner=worker.owner))
            answer = self._drive(worker, *claim) if isinstance(claim, tuple) else claim
            if answer is not None:
                return answer
            if time.monotonic() > deadline:
                return outcomes.unknown("in_progress", "The same call is still under way.")
            time.sleep(delay)
            delay = min(delay * 2, _LONGEST_POLL)

    def _claim(
        self, tx: Tx, request: runs.Request, content: str, owner: runs.Owner
    ) -> tuple[Claim, CalledEffect | None] | Outcome | None:
        """Claim the call's run, and return that with what it has sent. Return None while a twin has the run."""
        # A thread's name is never encrypted, so it must not let anyone test a guess at the arguments.
        thread = runs.open_thread(tx, request.by, self._caller.thread(self._name, tx.encryption.digest(content)))
        run = runs.get(tx, thread.last_run_id) if thread.last_run_id else None
        sent = None if self._caller.key is None else _sent(tx, thread.id, MCP_KEYED_SCOPE)
        if run is not None and run.shape != MCP_RUN:
            raise Conflict(f"Thread {thread.name!r} has run a graph.")
        is_other = run is not None and run.input != request.input
        if run is None and self._caller.key is not None:  # Its thread may have been deleted, or removed.
            earlier = (_sent(tx, id, MCP_KEYED_SCOPE) for id in mcp_runs.earlier_threads(tx, thread))
            sent = next(filter(None, earlier), None)
            is_other = sent is not None and sent.erased_at is None and not sent.has_arguments(content)
            if sent is None and mcp_runs.is_forgotten(tx, thread):
                return outcomes.unknown(ERASED, _FORGOTTEN)
        if is_other:
            message = "This idempotency key was already used with other arguments, so this call was not carried out."
            return outcomes.declined("key_conflict", message)
        if sent is not None and sent.erased_at is not None:  # Its business key is gone, and may come out differently.
            return outcomes.unknown(ERASED, _FORGOTTEN, sent.id)
        if run is None or run.status not in LIVE:
            if run is not None and self._caller.key is not None and sent is None:
                return self._ending(tx, run)
            run = filled(intake.accept(tx, intake.Start(request), lambda _: thread).run)
        elif not owner.outlived(thread.holder, thread.lease_until, tx.now):
            return None
        return claims.claim(tx, run, owner, roles=stored_roles(request.by)), sent

    def _scope(self, run: RunRecord) -> str:
        return str(run.id) if self._caller.key is None else MCP_KEYED_SCOPE

    def _drive(self, worker: Worker[Any], claim: Claim, sent: CalledEffect | None) -> Done | Outcome | None:
        """Run the call's leg. Return None if a decision came while the run was parking."""
        with worker.leg(claim, lambda: None, self._loop) as leg:
            leg.host = host = GraphlessHost(self._scope(claim.run), sent.key if sent else None)
            reason = self._call(leg, host)
            try:
                answer = stopping.stop(leg, reason, partial(self._answer, leg, reason))
            except (LegClosed, Unavailable):  # A result is true whether or not its run could be ended.
                done: Done | None = reason.output if isinstance(reason, Finished) else None
                return done or outcomes.unknown("interrupted", "The call was interrupted.")
        if isinstance(reason, Problem) and reason.code in _PRIVATE:
            log.warning("Run %s failed: %s", claim.run.id, reason)
        return answer

    def _call(self, leg: Leg, host: GraphlessHost) -> StopReason:
        it = self._invocation
        try:
            with activated(leg), using(leg.current), leg.tracer.leg.running():
                result = Call(leg, it.definition, it.function, it.parameters, self._loop).run(it.args, it.kwargs)
            return Finished(Done(self._name, result, bool(host.attempt.repeats), host.attempt.edits))
        except Declined as refusal:
            return Problem(refusal.code, refusal.message)
        except (Paused, LegClosed):
            if isinstance(leg.closure, Problem):
                return leg.closure
        spent = leg.closure if isinstance(leg.closure, Spent) else leg.spent
        if spent is not None and (failure := leg.failure_for(spent)):
            return Problem(failure.code, str(spent))  # Without its advice, which is of no use to a client.
        if (asked := _asked_of_us(leg)) is not None and "approval_id" not in asked:
            return Problem("question", "A service asked a question that nobody can answer here, so nothing was done.")
        awaited = {call.effect_id for call in leg.paused_calls.values() if call.effect_id}
        return Pause(effects=awaited, complete=spent is None, spent=spent)

    def _answer(self, leg: Leg, reason: StopReason, tx: Tx, run: RunRecord) -> Done | Outcome | None:
        if isinstance(reason, Finished):
            done: Done = reason.output
            return done
        if not isinstance(reason, Pause):
            return self._ending(tx, run)
        if run.status != RunStatus.WAITING:
            return None
        if asked := queries.pending_approvals(tx, run.id):
            return (outcomes.pending if asked[-1].doubt is None else outcomes.doubtful)(asked[-1].id, asked[-1].why)
        if (asked_of_us := _asked_of_us(leg)) is not None:
            return outcomes.pending(asked_of_us["approval_id"], "Another server asks for it.")
        effect_id = min(reason.effects, default=None)
        if effect_id is not None and ledger.get(tx, effect_id).status == EffectStatus.ACCEPTED:
            return outcomes.accepted(effect_id)
        return outcomes.unknown("unknown", "The server has not learned how it went.", effect_id)

    def _ending(self, tx: Tx, run: RunRecord) -> Outcome:
        """Return the outcome of a run that gave no result. It is declined only if the ledger agrees."""
        bound = ledger_queries.calls_of(tx, run.thread_id, {self._scope(run)})
        if undone := next((it for it in bound if it.status == EffectStatus.UNDONE and not it.conflict), None):
            return outcomes.declined(UNDONE, _UNDONE, undone.id)
        problem = Problem(**run.error) if run.error else Problem("cancelled", "The call was cancelled.")
        message = _PRIVATE.get(problem.code, problem.message)
        if sent := _sent_among(bound):
            return outcomes.unknown(problem.code, message, sent.id)
        if problem.code == ERASED:  # It was done, and perhaps under this very key.
            return outcomes.unknown(problem.code, message)
        ours = [effect.id for effect in queries.effects_of(tx, run.id) if effect.is_asked_for]
        return outcomes.declined(problem.code, message, ours[-1] if ours else None)


def _asked_of_us(leg: Leg) -> Any:
    """Return the question of a further server's tool, which this one has loaded. Only a graph could pass it on."""
    return next((call.asking.value for call in leg.paused_calls.values() if call.asking), None)


def invalid(setup: Setup, caller: Caller, why: str) -> Outcome:
    """Return the outcome for arguments that cannot be taken. An earlier version of the server may have taken them."""

    def find(tx: Tx) -> CalledEffect | None:
        thread = runs.find_thread(tx, caller.by.tenant, caller.thread())
        return _sent(tx, thread.id, MCP_KEYED_SCOPE) if thread else None

    try:
        sent = None if caller.key is None else setup.worker().db.read(find)
    except Unavailable as error:
        return _unavailable(error)
    if sent is not None:
        return outcomes.unknown(
            "invalid_arguments", f"Its key was used, but these arguments are not valid. {why}", sent.id
        )
    return outcomes.declined("invalid_arguments", f"{NOT_VALID} {why}")


def _sent(tx: Tx, thread_id: int, scope: str) -> CalledEffect | None:
    return _sent_among(ledger_queries.calls_of(tx, thread_id, {scope}))


def _sent_among(bound: Sequence[CalledEffect]) -> CalledEffect | None:
    """Return the effect that answers for the call, if one was or may have been carried out."""
    return next((effect for effect in bound if effect.status in HOLDS_KEY and not effect.conflict), None)


def _unavailable(error: Unavailable) -> Outcome:
    log.warning("%s", error)
    return outcomes.unknown(error.code, "The server cannot reach its ledger.")
