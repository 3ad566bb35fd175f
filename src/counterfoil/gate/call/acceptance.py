"""Finds the `Accepted` in how a body or a lookup ended, and records it."""

import sys
from functools import cache
from typing import Any

from counterfoil.core.effect import Accepted
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import checked_id, seconds
from counterfoil.gate.call.lost_replies import errors_in
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import completions, ledger
from counterfoil.store.schema import EffectRecord


def keep_from_retries() -> None:
    """Let `Accepted` through tenacity, which catches every `BaseException` and asks the user's rule whether to retry.

    Under a rule such as `retry_if_not_exception_type(Declined)`, it would send an accepted request again.
    """
    if (state := getattr(sys.modules.get("tenacity"), "RetryCallState", None)) is not None:
        _reraise_in(state)


@cache
def _reraise_in(state: Any) -> None:
    original = state.set_exception

    def set_exception(self: Any, exc_info: Any) -> None:
        if acceptances_in(exc_info[1], None):
            raise exc_info[1]
        original(self, exc_info)

    state.set_exception = set_exception


def acceptances_in(error: BaseException, unrelated: BaseException | None) -> list[Accepted]:
    """Return each `Accepted` in an error, its group and its chain, since no later error takes the request back.

    `unrelated` is what the caller was already handling.
    """
    return [it for it in errors_in(error, unrelated) if isinstance(it, Accepted)]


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
