"""The tables by which a service's callback finds its effect."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Index

from counterfoil.store.schema.columns import EffectId, Encrypted, EncryptedBytes, Key, table


@dataclass(frozen=True)
class ReferenceRecord:
    """A service's name for an attempt that it accepted. An effect that was sent again can have several."""

    digest: Key[str]  # Keyed, of the tenant and the reference. It outlasts an erasure.
    effect_id: Key[EffectId]
    attempt: int
    is_applied: bool  # A callback has said so. Two of those would be two payments, whatever their results.


references = table("cf_references", ReferenceRecord, Index("cf_references_effect", "effect_id"))


@dataclass(frozen=True)
class EarlyCompletionRecord:
    """A completion whose reference no effect has yet."""

    digest: Key[str]  # As in `ReferenceRecord`.
    content: Key[str]  # A keyed digest of the rest, so that a repeat makes no second row.
    tenant: str
    effect: Encrypted[str] | None
    completed_by: str
    outcome: Encrypted[dict[str, Any]]
    packed_result: EncryptedBytes | None
    created_at: float


early_completions = table(
    "cf_early_completions",
    EarlyCompletionRecord,
    Index("cf_early_completions_age", "created_at"),
    Index("cf_early_completions_tenant", "tenant"),
)
