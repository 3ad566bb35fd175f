"""Finding a call among those that earlier attempts of its task made, and recording which effect answers it.

A call is recorded under its scope, a digest of its key and arguments, and a slot that tells equal calls apart. So a
replay finds it in any order. An effect that the scope's calls were given, and that no call of the present attempt has
come back for, is *unaccounted for*.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sqlalchemy import bindparam, select

from counterfoil.core import likeness
from counterfoil.core.action import Action, Site, call_digest
from counterfoil.core.effect import OPEN, EffectStatus
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import CallRecord, EffectRecord, RunRecord, calls, effects

_IN_SCOPE = select(calls).where(*(calls.c[name] == bindparam(name) for name in ("thread_id", "scope", "name")))
_ALL = Prepared(_IN_SCOPE)
_EQUAL = Prepared(_IN_SCOPE.where(calls.c.digest.in_([bindparam("digest"), bindparam("literal")])))
_EFFECT = Prepared(select(effects).where(effects.c.id == bindparam("id")))


@dataclass
class Recorded:
    """What a leg knows of one scope's calls of one effect, so that a long loop does not read them all at each turn."""

    is_read: bool = False
    effects: dict[str, EffectRecord | None] = field(default_factory=dict)
    """By id, each effect that a call was given, with its record once that can no longer change."""
    outlines: dict[str, likeness.Outline] = field(default_factory=dict)


def expect_calls(tx: Tx, run: RunRecord, action: Action, site: Site, recorded: Recorded) -> None:
    """Say that a `RecordedCall` is to come."""
    query, parameters = _lookup(tx, run, action, site, recorded)
    tx.expect(query, **parameters)


def _lookup(tx: Tx, run: RunRecord, action: Action, site: Site, recorded: Recorded) -> tuple[Prepared, dict[str, Any]]:
    where = {"thread_id": run.thread_id, "scope": site.scope, "name": action.name}
    return (_EQUAL, where | _digests_of(tx, action)) if recorded.is_read else (_ALL, where)


def _digests_of(tx: Tx, action: Action) -> dict[str, str]:
    """Return the digest under which a call is recorded, and the one that it had in 0.1.0."""

    def under(key: str | None) -> str:
        if action.reversal is not None and action.reversal.is_listed:
            key = action.undoes
        return tx.encryption.digest(call_digest(key, action.arguments_digest))[:32]

    ours = under(action.key)
    return {"digest": ours, "literal": ours if action.literal_key is None else under(action.literal_key)}


class RecordedCall:
    """One call, in the transaction that admits it."""

    def __init__(self, tx: Tx, run: RunRecord, action: Action, site: Site, recorded: Recorded) -> None:
        self.tx, self.run, self.action, self.site, self._recorded = tx, run, action, site, recorded
        self.thread = tx.lock(run.thread_id)
        site.claims.release(site.ordinal)  # Its transaction may be running again.
        self._digest, self._literal = _digests_of(tx, action).values()
        self.slot, self.binding = self._take_slot()
        self.is_repeat, self.is_conflict, self.is_reworded = (
            bool(self.binding and getattr(self.binding, flag)) for flag in ("repeat", "conflict", "reworded")
        )

    def _take_slot(self) -> tuple[int, CallRecord | None]:
        taken, ordinal, equal = self.site.claims.slots, self.site.ordinal, self._equal_calls()
        ours = [row for row in equal if taken.get((row.digest, row.slot)) == ordinal]
        free = [row for row in equal if (row.digest, row.slot) not in taken]
        is_keyless = self.action.key is None
        if binding := min(ours or free, key=lambda row: (row.conflict and is_keyless, row.slot), default=None):
            self._digest, slot = binding.digest, binding.slot
        else:
            used = {row.slot for row in equal}
            slots = (slot for slot in itertools.count() if slot not in used)
            slot = next(slot for slot in slots if taken.get((self._digest, slot), ordinal) == ordinal)
        taken[self._digest, slot] = ordinal
        # 0.1.0 refused a keyless call that came where another had been. It was not sent, so it is a new call.
        return slot, None if binding is not None and binding.conflict and is_keyless else binding

    def _equal_calls(self) -> Sequence[CallRecord]:
        query, parameters = _lookup(self.tx, self.run, self.action, self.site, self._recorded)
        rows = self.tx.records(CallRecord, query, **parameters)
        if not self._recorded.is_read:
            self._recorded.effects.update(dict.fromkeys(row.effect_id for row in rows if not row.conflict))
            self._recorded.is_read = True
        return [row for row in rows if row.digest in (self._digest, self._literal)]

    def account_for(self, effect: EffectRecord) -> None:
        self._recorded.effects.setdefault(effect.id, None)
        self.site.claims.claim(self.site.ordinal, effect.id)

    def bind(
        self, effect: EffectRecord, *, repeat: bool = False, conflict: bool = False, reworded: bool = False
    ) -> EffectRecord:
        """Record that the effect answers this call, now and whenever the call is replayed."""
        self.is_repeat, self.is_conflict, self.is_reworded = repeat, conflict, reworded
        binding = {
            "thread_id": self.thread.id,
            "scope": self.site.scope,
            "name": self.action.name,
            "digest": self._digest,
            "slot": self.slot,
            "run_id": self.run.id,
            "effect_id": effect.id,
            "repeat": repeat,
            "conflict": conflict,
            "reworded": reworded,
            "path": self.site.path,
            "checkpoint_seq": self.thread.checkpoint_seq,
            "tool_call_id": self.site.tool_call_id,
        }
        self.tx.upsert(calls, [binding])
        if not conflict:
            self.account_for(effect)
        if reworded and (changed := likeness.differences(effect.arguments, self.action.arguments)):
            self.emit("effect.reworded", effect, changed=likeness.names_of(changed))
        elif repeat:
            self.emit("effect.conflict" if conflict else "effect.repeated", effect)
        return effect

    def emit(self, kind: str, effect: EffectRecord, **data: object) -> None:
        self.tx.emit(self.thread.id, self.run.id, kind, effect=effect.id, name=effect.name, node=self.site.node, **data)

    def is_unaccounted(self, effect: EffectRecord) -> bool:
        return effect.id in self._recorded.effects and effect.id not in self.site.claims.effects

    def unaccounted(self) -> list[EffectRecord]:
        """Return the scope's effects that no call of this attempt has come back for, oldest first."""
        known, claimed = self._recorded.effects, self.site.claims.effects
        if len(known) == len(claimed):
            return []
        rows = (row or self._read(id) for id, row in list(known.items()) if id not in claimed)
        return sorted((row for row in rows if row is not None), key=lambda row: row.created_at)

    def _read(self, effect_id: str) -> EffectRecord | None:
        row = self.tx.record(EffectRecord, _EFFECT, id=effect_id)  # There is none if its transaction was rolled back.
        is_final = row is not None and row.status not in (EffectStatus.PROPOSED, *OPEN)
        if row is not None and is_final and row.updated_at < self.tx.now:  # This transaction may yet be rolled back.
            self._recorded.effects[effect_id] = row
        return row

    def restates(self, effect: EffectRecord) -> bool:
        """Return whether this looks like the effect's own call, come back with a new draft, time or random id."""
        outlines = self._recorded.outlines
        if effect.id not in outlines:
            outlines[effect.id] = self._outline_of(effect, effect.created_at)
        ours, theirs = self._outline, outlines[effect.id]
        if (names := effect.arguments.keys()) != self.action.arguments.keys():  # The effect's parameters have changed.
            shared = names & self.action.arguments.keys()
            ours, theirs = (frozenset(leaf for leaf in it if leaf[0][0] in shared) for it in (ours, theirs))
        return ours == theirs and not self.is_another_turn(effect)

    def differs_by_chance(self, effect: EffectRecord) -> bool:
        """Return whether the calls differ only in what may be random ids and times, or may be the ids of two rows."""
        times = effect.created_at, self.tx.now
        is_alike = likeness.differ_by_chance(facts_of(effect), facts_of(self.action), times)
        return is_alike and not self.is_another_turn(effect)

    def is_another_turn(self, effect: EffectRecord) -> bool:
        """Return whether the two calls are for different items of their task's input."""
        return likeness.are_items_of(self.site.given(), facts_of(effect), facts_of(self.action))

    @cached_property
    def _outline(self) -> likeness.Outline:
        return self._outline_of(self.action, self.tx.now)

    def _outline_of(self, call: Action | EffectRecord, at: float) -> likeness.Outline:
        return likeness.outline(facts_of(call), keyed_at=None if self.action.key is None else at)


def facts_of(call: Action | EffectRecord) -> likeness.Arguments:
    """Return a call's or an effect's arguments, with each decimal as a number."""
    return call.facts or call.arguments
