"""Effects that may have been sent in the time that a restored database has forgotten.

A run that was unfinished in the backup may have gone on to its end since, and `gaps` says which other calls may have
been sent. Such an effect is put on record as if it had been, with the key that it would have had, and is unknown. From
there it goes the way of any other, but its lookup also covers later attempts' keys. Two rules apply:

- One that had no approval yet is never sent on the strength of a lookup or a window. It becomes a proposal again.
- A keyless one that had no row would have had another idempotency key, since its task had another id. The service
  cannot deny it or deduplicate it, so only a receipt or a person ends the doubt.

An idempotency key changes after each definite failure or undo. So a lookup is asked about the next four keys too, and
about four more after each that it answers with `Declined`. It is also asked about the key as 0.1.0 spelled it, where
that differs. A dedupe window cannot cover two spellings, so it does not count for such a key.
"""

from decimal import Decimal

from sqlalchemy import bindparam, func, select

from counterfoil.core import budget
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.budget import Caps
from counterfoil.core.effect import HOLDS_KEY, EffectStatus
from counterfoil.core.effect_state import Change, State
from counterfoil.core.values import digest
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import budgets, ledger
from counterfoil.store.effects.gaps import RESTORED, Gap, of_run
from counterfoil.store.effects.history import idempotency_key_of, keys_used, undo_identity
from counterfoil.store.schema import EffectRecord, approvals, calls, effects, filled, runs

_HISTORY = select(effects).where(effects.c.identity == bindparam("identity"))


def presume(
    tx: Tx,
    gap: Gap,
    effect: EffectRecord,
    key: str,
    charge: budgets.Charge,
    *,
    lacks_approval: bool,
    why: str = RESTORED,
) -> EffectRecord:
    if approval := ledger.approval_of(tx, effect.id):
        if lacks_approval:  # A rejection or a lapse would put on record that it was not done.
            ledger.void(tx, approval, why)
        else:
            tx.update(approvals, approval.id, status=ApprovalStatus.USED)
    change = Change.PRESUME_SENT_UNAPPROVED if lacks_approval else Change.PRESUME_SENT
    attempt = {"attempts": ledger.next_attempt(effect), "idempotency_key": key, "charge": charge.make()}
    return ledger.presume_sent(tx, effect, gap.until, why, change, presumed_since=gap.since, **attempt)


def presume_proposal(tx: Tx, gap: Gap, effect: EffectRecord, why: str = RESTORED) -> None:
    """Presume a proposal sent, going by its row alone. Do nothing if another effect holds its key."""
    history = tx.records(EffectRecord, _HISTORY, identity=effect.identity)
    if any(row.status in HOLDS_KEY for row in history):
        return
    slot = tx.all(select(func.min(calls.c.slot)).where(calls.c.effect_id == effect.id))[0][0] or 0
    tx.change(effects, effect.id, shares_folded=True)  # A key that looks the same may have been sent as well.
    approval = ledger.approval_of(tx, effect.id)
    is_unchecked = effect.asked is not None and effect.edited_digest is None  # Its values may need someone else.
    presume(
        tx,
        gap,
        effect,
        idempotency_key_of(tx, effect, slot, history),
        budgets.Charge(tx, tx.get(runs, effect.run_id), Caps(), budget.size_of(effect.amount) or Decimal(0)),
        lacks_approval=approval is None or approval.status != ApprovalStatus.APPROVED or is_unchecked,
        why=why,
    )


def presume_on_word(tx: Tx, effect: EffectRecord, by: str) -> None:
    """Record a person's word that a proposal was sent without the ledger's knowledge.

    It is unknown and not committed, because its caller needs a result, which only a receipt or a person can give.
    """
    why = f"{by} said that this was already done, but its result was lost. Resolve it as applied, with that result."
    presume_proposal(tx, Gap(tx.now, tx.now), effect, why)
    if ledger.get(tx, effect.id).status == EffectStatus.UNKNOWN:
        tx.change(effects, effect.id, same_as=effect.id)


def forgotten_keys(tx: Tx, effect: EffectRecord) -> list[tuple[str, int]]:
    """Return the idempotency keys from which a forgotten attempt may have counted up, if there can have been one.

    Each is given as a spelling's identity, with the number of its keys that are on record as used up.
    """
    gap = of_run(tx.get(runs, effect.run_id))
    if effect.key is None or (effect.presumed_since is None and (gap is None or filled(effect.sent_at) > gap.until)):
        return []
    if effect.undoes is not None:
        return [(undo_identity(tx, effect), _keys_used(tx, effect.identity))]
    identities = [
        digest(effect.tenant, effect.name, key) for key in (effect.key, effect.literal_key) if key is not None
    ]
    return [(it, _keys_used(tx, tx.encryption.digest(it))) for it in identities]


def _keys_used(tx: Tx, identity: str) -> int:
    return keys_used(tx.records(EffectRecord, _HISTORY, identity=identity))


def with_window(tx: Tx, effect: EffectRecord, window: float | None) -> EffectRecord:
    """Set the end of a presumed effect's deduplication window.

    The service's window may have opened right after the backup. Only the effect's code says how long it is.
    """
    is_unsendable = effect.state == State.UNAPPROVED or ledger.has_lost_its_key(effect)
    if effect.presumed_since is None or window is None or is_unsendable:
        return effect
    return tx.update(effects, effect.id, resend_until=effect.presumed_since + window)
