"""What a service tells a run: how a request that it accepted has ended."""

from contextlib import suppress
from functools import partial
from typing import Any

from counterfoil.core import faults, limits
from counterfoil.core.effect import Applied, Declined
from counterfoil.core.errors import Conflict, Forbidden, InvalidInput, Problem
from counterfoil.core.principal import OPERATOR, SERVICE, Principal
from counterfoil.core.values import checked_id, checked_name
from counterfoil.engine.host import Host
from counterfoil.engine.worker import Worker
from counterfoil.gate.declare.catalog import definition_of
from counterfoil.gate.declare.results import ResultType
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import completions
from counterfoil.store.effects.ledger import Receipt
from counterfoil.store.schema import EffectRecord

_NO_REASON = "The service declined it."


async def complete(
    worker: Worker[Any], reference: object, outcome: object, by: Principal, *, effect: object = None, wait: bool
) -> None:
    """End the effect that has this reference or idempotency key, or keep the outcome until one has."""
    if SERVICE not in by.roles and OPERATOR not in by.roles:  # A requester must not vouch for their own payment.
        raise Forbidden(f"Only a caller with the role {SERVICE!r} or {OPERATOR!r} can complete an effect.")
    name = checked_id(reference, "A reference")
    if definition := definition_of(effect):
        effect = definition.name
    which = None if effect is None else checked_name(effect, "`effect`")

    def record() -> tuple[Conflict | None, list[str]]:
        completion = completions.Completion(_stored(worker.host, outcome), by.id, which)

        def write(tx: Tx) -> tuple[Conflict | None, list[str]]:
            refusal = completions.complete(tx, by.tenant, name, completion, partial(_is_same, worker.host))
            return refusal, tx.queued_runs

        return worker.db.write(write)

    refusal, woken = await off_loop(record)
    if refusal is not None:
        raise refusal
    faults.reach("effect.completed")
    # Only runs that were parked. One that is running may be inside the very request that this callback answers.
    for run_id in woken:
        with suppress(Conflict):  # One whose graph has changed stays queued.
            await worker.outcome(run_id, wait=wait)


def _stored(host: Host, outcome: object) -> Receipt | Problem:
    if isinstance(outcome, Declined):
        message = str(outcome.message)[: limits.REASON_LENGTH] or _NO_REASON
        return Problem(checked_name(outcome.code, "A refusal's code"), message)
    if not isinstance(outcome, Applied):
        raise InvalidInput(f"The outcome must be Applied(result) or Declined(message). Got {outcome!r:.80}.")
    receipt = ResultType().store(outcome.result, host.codec)
    if receipt.flaw:
        raise InvalidInput(receipt.flaw)
    return receipt


def _is_same(host: Host, effect: EffectRecord, receipt: Receipt) -> bool:
    """Compare results as their declared type, since a lookup and a callback may spell one result in two ways."""
    if completions.has_same_json(effect, receipt):
        return True
    if (definition := host.catalog.find(effect, importing=False)) is None:
        return False
    load = partial(definition.result.load, codec=host.codec)
    try:
        return bool(load(effect.result, effect.packed_result) == load(receipt.json, receipt.packed))
    except InvalidInput:
        return False
