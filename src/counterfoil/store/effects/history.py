"""What the ledger already has under a call's key, and under keys that only look different.

An effect is found by `identity`, a keyed digest of its key, and by `folded`, one of the key's folded form. Effects that
0.1.0 recorded have their keys as the arguments happened to spell them, so their `folded` is of the loose form.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import bindparam, or_, select

from counterfoil.core import keys
from counterfoil.core.action import Action, Site, idempotency_key, identity
from counterfoil.core.effect import HOLDS_KEY, EffectStatus
from counterfoil.core.values import digest
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects.calls import RecordedCall
from counterfoil.store.schema import EffectRecord, effects, filled

_USES_UP_KEY = (EffectStatus.FAILED, EffectStatus.UNDONE)
_RELATED = Prepared(
    select(effects)
    .where(
        or_(
            effects.c.identity.in_([bindparam("identity"), bindparam("literal")]),
            effects.c.folded.in_([bindparam("folded"), bindparam("loose")]),
            effects.c.id == bindparam("bound"),
        )
    )
    .order_by(effects.c.created_at)
    .with_for_update(key_share=True)
)


@dataclass(frozen=True)
class History:
    identity: str
    folded: str | None
    bound: EffectRecord | None
    """The effect that the call was given when it was made before."""
    same: list[EffectRecord]
    """The effects of this very action, oldest first."""
    lookalikes: list[EffectRecord]

    @classmethod
    def of(cls, call: RecordedCall, action: Action | None = None) -> "History":
        """Read the history of a call's action, or of another in its place, and lock its rows."""
        tx, tenant, action = call.tx, call.run.tenant, action or call.action
        ours = tx.encryption.digest(identity(tenant, call.thread.name, action, call.site, call.slot))
        literal, folded, loose = ours, None, None
        if action.key is not None and action.undoes is None:
            folded = tx.encryption.digest(digest(tenant, action.name, keys.folded(action.key)))
            loose = loose_digest(tx, tenant, action.name, action.literal_key or action.key)
        if action.literal_key is not None and action.undoes is None:
            literal = tx.encryption.digest(digest(tenant, action.name, action.literal_key))
        bound = call.binding.effect_id if call.binding else None
        rows = tx.records(
            EffectRecord, _RELATED, identity=ours, literal=literal, folded=folded, loose=loose, bound=bound
        )
        # A call is bound to another effect while it waits for that: an undo to its original, or the reverse.
        rows = [row for row in rows if row.identity == ours or (row.name, row.undoes) == (action.name, action.undoes)]
        same = [row for row in rows if row.identity in (ours, literal) or _is_respelled(row, action)]
        others = [row for row in rows if folded and row.folded in (folded, loose) and row not in same]
        return cls(ours, folded, next((row for row in rows if row.id == bound), None), same, others)

    def holder(self, action: Action) -> EffectRecord | None:
        """Return the effect that holds the key. Under 0.1.0's spellings there can be several."""
        holders = (row for row in self.same if row.status in HOLDS_KEY)
        return min(holders, key=lambda row: row.arguments_digest != action.arguments_digest, default=None)

    @property
    def held_lookalikes(self) -> list[EffectRecord]:
        return [row for row in reversed(self.lookalikes) if row.status in HOLDS_KEY]


def _is_respelled(effect: EffectRecord, action: Action) -> bool:
    if effect.key is None or action.key is None or effect.arguments_digest != action.arguments_digest:
        return False
    return keys.loose(effect.key) in (keys.loose(action.key), keys.loose(action.literal_key or action.key))


def loose_digest(tx: Tx, tenant: str, name: str, literal_key: str) -> str:
    return tx.encryption.digest(digest(tenant, name, keys.folded(keys.loose(literal_key)), "loose"))


def idempotency_key_of(tx: Tx, effect: EffectRecord, slot: int, history: list[EffectRecord]) -> str:
    """Return the key that a proposal is sent under. It needs no secret, so it is the same after a restore."""
    thread = tx.lock(effect.thread_id).name
    action = Action(effect.name, effect.key, effect.arguments, effect.arguments_digest)
    unkeyed = identity(effect.tenant, thread, action, Site(effect.scope), slot)
    released = digest(effect.tenant, effect.name, thread, effect.scope, slot)  # What 0.1.0 gave a keyless proposal.
    if effect.key is None and tx.encryption.digest(released) == effect.identity:
        unkeyed = released
    if effect.undoes is not None:
        unkeyed = undo_identity(tx, effect)
    return idempotency_key(unkeyed, keys_used(row for row in history if row.identity == effect.identity))


def undo_identity(tx: Tx, undo: EffectRecord) -> str:
    """Return what an undo's idempotency keys are made from. Its original's id would not be the same after a restore."""
    return digest(undo.tenant, undo.name, undo.key, tx.get(effects, filled(undo.undoes)).idempotency_key)


def keys_used(history: Iterable[EffectRecord]) -> int:
    """Return how many idempotency keys one action has used up, by failing or by being undone."""
    return sum(1 + (row.skipped_keys or 0) for row in history if row.status in _USES_UP_KEY)
