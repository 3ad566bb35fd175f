"""What the ledger already has under a call's key, and under keys that only look different.

An effect is found by `identity`, a keyed digest of its key, and by `folded`, one of the key's folded form. Effects that
0.1.0 recorded have their keys as the arguments happened to spell them, so their `folded` is of the loose form.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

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
_RECENT_KEYS = 64  # A key is folded when its history is expected, and again when that is read.
_RELATED = Prepared(
    select(effects)
    .where(
        or_(
            effects.c.identity.in_([bindparam("identity"), bindparam("literal")]),
            effects.c.folded.in_([bindparam("folded"), bindparam("loose")]),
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
        tx, action = call.tx, action or call.action
        sought = _sought(tx, call.run.tenant, call.thread.name, action, call.site, call.slot)
        ours, literal, folded, loose = sought
        rows = tx.records(EffectRecord, _RELATED, **sought._asdict())
        bound = call.binding.effect_id if call.binding else None
        if bound is not None and all(row.id != bound for row in rows):
            rows = sorted([*rows, tx.get(effects, bound, lock=True)], key=lambda row: row.created_at)
        # A call is bound to another effect while it waits for that: an undo to its original, or the reverse.
        rows = [row for row in rows if row.identity == ours or (row.name, row.undoes) == (action.name, action.undoes)]
        same = [row for row in rows if row.identity in (ours, literal) or _is_respelled(tx, row, action, loose)]
        others = [row for row in rows if folded and row.folded in (folded, loose) and row not in same]
        return cls(ours, folded, next((row for row in rows if row.id == bound), None), same, others)

    def holder(self, action: Action) -> EffectRecord | None:
        """Return the effect that holds the key. Under 0.1.0's spellings there can be several."""
        holders = (row for row in self.same if row.status in HOLDS_KEY)
        return min(holders, key=lambda row: row.arguments_digest != action.arguments_digest, default=None)

    @property
    def held_lookalikes(self) -> list[EffectRecord]:
        return [row for row in reversed(self.lookalikes) if row.status in HOLDS_KEY]


class _Sought(NamedTuple):
    identity: str
    literal: str
    folded: str | None
    loose: str | None


def _sought(tx: Tx, tenant: str, thread: str, action: Action, site: Site, slot: int) -> _Sought:
    keyed = tx.encryption.digest
    ours = keyed(identity(tenant, thread, action, site, slot))
    if action.key is None or action.undoes is not None:
        return _Sought(ours, ours, None, None)
    literal = ours if action.literal_key is None else keyed(digest(tenant, action.name, action.literal_key))
    folded = keyed(_folded_digest(tenant, action.name, action.key))
    return _Sought(ours, literal, folded, loose_digest(tx, tenant, action.name, action.literal_key or action.key))


def expect_history(tx: Tx, tenant: str, thread: str, action: Action, site: Site) -> None:
    """Say that `History.of` is to come. A keyless call is taken to be the first of its equals."""
    tx.expect(_RELATED, **_sought(tx, tenant, thread, action, site, 0)._asdict())


@lru_cache(_RECENT_KEYS)
def _folded_digest(tenant: str, name: str, key: str, *, is_loose: bool = False) -> str:
    parts = (keys.folded(keys.loose(key)), "loose") if is_loose else (keys.folded(key),)
    return digest(tenant, name, *parts)


def _is_respelled(tx: Tx, effect: EffectRecord, action: Action, loose: str | None) -> bool:
    if effect.is_stub:
        return effect.folded == loose and effect.arguments_digest == tx.encryption.digest(action.arguments_digest)
    if effect.key is None or action.key is None or effect.arguments_digest != action.arguments_digest:
        return False
    return keys.loose(effect.key) in (keys.loose(action.key), keys.loose(action.literal_key or action.key))


def loose_digest(tx: Tx, tenant: str, name: str, literal_key: str) -> str:
    return tx.encryption.digest(_folded_digest(tenant, name, literal_key, is_loose=True))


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
