"""The ledger: the tables of effects, and of the calls that they answer."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import CheckConstraint, Index, and_

from counterfoil.core.effect import HOLDS_KEY, OPEN, EffectStatus, Ending
from counterfoil.core.effect_state import KNOWN_NOT_APPLIED, STATUS, State, states_of
from counterfoil.core.errors import Problem
from counterfoil.store.schema.columns import (
    Big,
    EffectId,
    Encrypted,
    EncryptedBytes,
    EncryptedValue,
    Key,
    RunId,
    ThreadId,
    among,
    filled,
    index_where,
    status_in,
    table,
)
from counterfoil.store.schema.threads_and_runs import NO_RUN


def _in_status(*statuses: str) -> str:
    return among(states_of(*statuses), "state")


HOLDS_FOLDED = f"{_in_status(*HOLDS_KEY)} AND folded IS NOT NULL AND shares_folded IS NULL"


@dataclass(frozen=True)
class EffectRecord:
    id: Key[str]
    thread_id: ThreadId
    run_id: RunId
    tenant: str
    state: State
    name: str
    key: Encrypted[str] | None
    identity: str  # A keyed digest, which outlasts an erasure.
    idempotency_key: Encrypted[str] | None
    arguments: Encrypted[dict[str, Any]]
    arguments_digest: Encrypted[str]
    facts: Encrypted[dict[str, Any]] | None  # The arguments as a policy's conditions see them, where that differs.
    amount: EncryptedValue
    charge: Encrypted[list[str]] | None  # The day on which its amount was counted, and that amount.
    origin: str
    version: str | None
    policy_hash: str
    scope: str
    path: str
    node: str
    unsettled_under: str | None
    checkpoint_seq: Big
    attempts: int
    sent_at: float | None
    resend_until: float | None  # The end of the service's deduplication window.
    presumed_since: float | None  # Its one attempt is only what a restore may have forgotten, from this time on.
    sender: str | None  # The process whose attempt is running, and how long it has vouched for that.
    sender_until: float | None
    lookups: int
    result: EncryptedValue
    packed_result: EncryptedBytes | None  # Where JSON and the declared type would not bring it back.
    ending: Ending | None
    error: Encrypted[dict[str, Any]] | None
    created_at: float
    updated_at: float
    erased_at: float | None
    folded: str | None  # Like `identity`, but shared by keys that only look different.
    was_shared: bool | None  # A run that retention has since removed was given it as a repeat.
    shares_folded: bool | None  # It may hold its key beside another with the same `folded`.
    same_as: str | None  # The effect of which a person said that it is a duplicate.
    literal_key: Encrypted[str] | None  # Of one that is presumed sent: its key as 0.1.0 spelled it, if that differs.
    undoes: str | None  # The id of its original, if it is an undo that found one.
    had_undo: bool | None  # An undo was declared for it, in the process that proposed it.
    is_listed: bool | None  # It is an undo that `undo()` or an operator asked for, and not the graph's own code.
    undone_by: str | None
    skipped_keys: int | None  # How many idempotency keys before its own were used by attempts that a restore forgot.
    voided: int | None  # How many approvals of its call were voided before it, by replays that changed it.
    summary: Encrypted[str] | None
    # An approver changed `arguments` from these. `arguments_digest` is still theirs.
    asked: Encrypted[dict[str, Any]] | None
    edited_digest: Encrypted[str] | None  # Of the changed arguments, once the effect's code has checked them.
    key_digest: str | None  # Keyed, of the idempotency key, by which a callback may name it.
    reference: Encrypted[str] | None
    accepted_until: float | None  # It stays set, because from then on only a person can have it sent again.
    unverified: bool | None  # Its result came by a callback, and so has not been through `verify`.

    @property
    def status(self) -> EffectStatus:
        return STATUS[self.state]

    @property
    def is_stub(self) -> bool:
        """Return whether retention has removed its run. See `store.effects.stubs`."""
        return self.run_id == NO_RUN

    @property
    def first_arguments(self) -> dict[str, Any]:
        return self.arguments if self.asked is None else self.asked

    def has_arguments(self, digest: str) -> bool:
        """Return whether the digest is that of the arguments that were asked for, or of those that were sent."""
        return digest in (self.arguments_digest, self.edited_digest)

    @property
    def known_not_applied(self) -> bool:
        """Return whether it is known that no attempt so far was applied, or still can be."""
        return self.state in KNOWN_NOT_APPLIED

    @property
    def problem(self) -> Problem:
        """Return why the effect failed, was abandoned or is unknown."""
        return Problem(**filled(self.error))


effects = table(
    "cf_effects",
    EffectRecord,
    CheckConstraint(_in_status(*EffectStatus), name="cf_effects_state"),
    CheckConstraint(f"(attempts = 0) = ({_in_status('proposed', 'abandoned')})", name="cf_effects_sent"),
    CheckConstraint(f"(ending IS NOT NULL) = ({_in_status('failed', 'abandoned')})", name="cf_effects_ending"),
    CheckConstraint("(undone_by IS NOT NULL) = (state = 'undone')", name="cf_effects_undone"),
    index_where("cf_effects_one_per_key", "identity", condition=_in_status(*HOLDS_KEY), unique=True),
    index_where("cf_effects_one_per_folded", "folded", condition=HOLDS_FOLDED, unique=True),
    index_where("cf_effects_folded", "folded", condition="folded IS NOT NULL"),
    index_where("cf_effects_open", "sender_until", condition=_in_status(*OPEN)),
    index_where("cf_effects_key_digest", "key_digest", condition="key_digest IS NOT NULL"),
    Index("cf_effects_identity", "identity"),
    Index("cf_effects_run", "run_id", "state"),
    Index("cf_effects_thread", "thread_id", "checkpoint_seq"),
    Index("cf_effects_recent", "tenant", "created_at"),
)


# It may have been applied, and nobody has said whether it was.
IS_IN_DOUBT = status_in(effects, OPEN) & and_(*(effects.c.state != state for state in KNOWN_NOT_APPLIED))


@dataclass(frozen=True)
class CallRecord:
    """Binds each call site to its row in the ledger."""

    thread_id: Key[ThreadId]
    scope: Key[str]
    name: Key[str]
    digest: Key[str]  # Keyed. Of the key and the arguments.
    slot: Key[int]
    run_id: RunId
    effect_id: EffectId
    repeat: bool
    conflict: bool  # The effect has this call's key, but other arguments.
    path: str
    tool_call_id: Encrypted[str] | None
    checkpoint_seq: Big | None  # The thread's, when the call was made. NULL for one that 0.1.0 recorded.
    reworded: bool | None  # The effect is what this call asks for, though its arguments may differ.


calls = table(
    "cf_calls",
    CallRecord,
    Index("cf_calls_run", "run_id"),
    Index("cf_calls_effect", "effect_id"),
)
