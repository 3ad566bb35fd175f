"""Finds the `Accepted` in how a body or a lookup ended, and records it."""

from counterfoil.core.effect import Accepted
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import checked_id, seconds
from counterfoil.gate.call.lost_replies import inner_errors
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import completions, ledger
from counterfoil.store.schema import EffectRecord


def acceptances_in(error: BaseException, unrelated: BaseException | None) -> list[Accepted]:
    """Return each `Accepted` in an error, its group and its chain, since no later error takes the request back.

    `unrelated` is what the caller was already handling.
    """
    seen, pending, found = {id(unrelated)} - {id(error)}, [error], []
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            found += [link] if isinstance(link, Accepted) else []
            pending += inner_errors(link)
    return found


def record(tx: Tx, effect: EffectRecord, found: list[Accepted], evidence: str | None = None) -> EffectRecord:
    """Record an acceptance. One that cannot be waited for leaves the effect unknown, and is still not sent again."""
    try:
        reference, *others = {checked_id(it.reference, "Its reference") for it in found}
        within = min(seconds(it.within, "`within`") for it in found)
        if others:
            raise InvalidInput("It has several references, but an effect makes one outside change.")
    except InvalidInput as error:
        return ledger.mark_badly_accepted(tx, effect, f"The service has it, but `Accepted` cannot be used. {error}")
    return completions.accept(tx, effect, reference, within, evidence)
