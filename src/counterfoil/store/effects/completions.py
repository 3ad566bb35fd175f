"""Effects that a service has accepted, and the callbacks that complete them.

A callback races with the body that learns its reference. Both transactions first lock that reference, so either the
callback finds the effect, or the effect finds the callback among the early ones.

A callback may reach a process that lacks the effect's code. So its result is stored as it came, and the gate checks
it against the effect's type and `verify` before any caller gets it.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, func, select

from counterfoil.core import limits
from counterfoil.core.effect import HAPPENED, OPEN, EffectStatus, Ending
from counterfoil.core.errors import Conflict, Problem
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger, receipts
from counterfoil.store.effects.ledger import Receipt, reference_digest
from counterfoil.store.schema import EarlyCompletionRecord, EffectRecord, ReferenceRecord, effects, references
from counterfoil.store.schema import early_completions as early

log = logging.getLogger("counterfoil")

IsSame = Callable[[EffectRecord, Receipt], bool]
"""Returns whether a receipt has the result that a committed effect has."""

_BY_KEY = Prepared(select(effects).where(effects.c.key_digest == bindparam("digest")))
_BY_REFERENCE = Prepared(
    select(effects).join_from(references, effects).where(references.c.digest == bindparam("digest"))
)
_REFERENCES = Prepared(select(references).where(references.c.effect_id == bindparam("id")))
_IS_KEPT = early.c.created_at > bindparam("since")
_EARLY = Prepared(select(early).where(early.c.digest == bindparam("digest"), _IS_KEPT).order_by(early.c.created_at))
_COUNT = Prepared(select(func.count()).where(early.c.tenant == bindparam("tenant"), _IS_KEPT))
_PURGE = Prepared(early.delete().where(~_IS_KEPT))


@dataclass(frozen=True)
class Completion:
    """A service's word on how a request ended: a receipt, or why it was declined."""

    outcome: Receipt | Problem
    by: str
    effect: str | None = None
    """The name or the id of the effect that it is about."""

    def may_be_about(self, effect: EffectRecord) -> bool:
        return self.effect in (None, effect.name, effect.id)


def has_same_json(effect: EffectRecord, receipt: Receipt) -> bool:
    """Compare results as they are stored. `None` says nothing about a result, and so agrees with any."""
    return effect.result is None or receipt.json is None or bool(effect.result == receipt.json)


def accept(tx: Tx, seen: EffectRecord, reference: str, within: float, evidence: str | None = None) -> EffectRecord:
    """Record that the service has the attempt in `seen`, and apply the callbacks that came first.

    `evidence` is given where a lookup says so, and not the attempt itself.
    """
    digest = reference_digest(tx, seen.tenant, reference)
    tx.lock_digest(digest)
    effect = ledger.mark_accepted(tx, seen, reference, within, evidence)
    attempts = [row.attempt for row in _references(tx, effect) if row.digest == digest]
    named = ReferenceRecord(digest, effect.id, max([seen.attempts, *attempts]), is_applied=False)
    tx.upsert(references, [vars(named)], keep=("is_applied",))
    for row in [row for it in (digest, effect.key_digest) if it for row in _kept(tx, it)]:
        if (completion := _restored(row)).may_be_about(effect):
            tx.execute(early.delete().filter_by(digest=row.digest, content=row.content))
            _apply(tx, effect, row.digest, completion, has_same_json)
            effect = ledger.get(tx, effect.id)
    return effect


def complete(tx: Tx, tenant: str, reference: str, completion: Completion, is_same: IsSame) -> Conflict | None:
    """Record a callback. A refusal is returned and not raised, since a contradiction has to stay on record."""
    digest = reference_digest(tx, tenant, reference)
    tx.lock_digest(digest)
    named = (row for query in (_BY_KEY, _BY_REFERENCE) for row in tx.records(EffectRecord, query, digest=digest))
    match list({row.id: row for row in named if completion.may_be_about(row)}.values()):
        case []:
            return _keep(tx, tenant, digest, completion)
        case [effect]:
            return _apply(tx, effect, digest, completion, is_same)
        case _:  # Even if only one is open, this may be a repeat that is about another.
            return Conflict(
                f"Several effects have the reference {reference!r}, so nothing was recorded. Pass `effect=` with the "
                "name or the id of the one that you mean, or give its idempotency key as the reference.",
                code="ambiguous_reference",
            )


def _apply(tx: Tx, seen: EffectRecord, digest: str, completion: Completion, is_same: IsSame) -> Conflict | None:
    effect, evidence = ledger.locked(tx, seen), {"evidence": "callback", "by": completion.by}
    if effect.is_stub:
        return _check_against_stub(effect, completion)
    if isinstance(completion.outcome, Receipt):
        return _commit(tx, effect, digest, completion.outcome, is_same, evidence)
    return _decline(tx, effect, digest, completion.outcome, evidence)


def _check_against_stub(effect: EffectRecord, completion: Completion) -> Conflict | None:
    """Take a late callback as a repeat, unless it disagrees on whether the effect happened. No thread can be told."""
    if isinstance(completion.outcome, Receipt) == (effect.status in HAPPENED):
        return None
    log.error(
        "A callback from %r contradicts the %s effect %s (%s).", completion.by, effect.status, effect.id, effect.name
    )
    return Conflict(
        "This effect already has another outcome, which stands. Retention has removed its run, so the contradiction is "
        "only in the log. Tell an operator.",
        code="contradicted",
    )


def _commit(
    tx: Tx, effect: EffectRecord, digest: str, receipt: Receipt, is_same: IsSame, evidence: dict[str, Any]
) -> Conflict | None:
    known = _references(tx, effect)
    is_second = any(row.is_applied and row.digest != digest for row in known) and digest != effect.key_digest
    is_settled = effect.status not in OPEN and not effect.error  # A flawed result may still be put right.
    if effect.status == EffectStatus.FAILED or is_second or (is_settled and not is_same(effect, receipt)):
        return _contradict(tx, effect, result=receipt.json, **evidence)
    tx.execute(references.update().filter_by(digest=digest, effect_id=effect.id).values(is_applied=True))
    if effect.status in OPEN or (effect.error and effect.result != receipt.json):
        receipts.record(tx, effect, receipt, unverified=True, **evidence)
    return None


def _decline(tx: Tx, effect: EffectRecord, digest: str, why: Problem, evidence: dict[str, Any]) -> Conflict | None:
    attempts = {row.digest: row.attempt for row in _references(tx, effect)}
    if effect.status == EffectStatus.FAILED or attempts.get(digest, effect.attempts) < effect.attempts:
        return None  # The refusal of an earlier attempt says nothing about the one that followed it.
    if digest not in attempts and any(attempt < effect.attempts for attempt in attempts.values()):
        return Conflict(
            "The effect with this idempotency key was accepted and later sent again, and this refusal may be of either "
            "attempt, so it was not recorded. Give the service's own reference instead.",
            code="ambiguous_reference",
        )
    if effect.status not in OPEN:
        return _contradict(tx, effect, code=why.code, message=why.message, **evidence)
    ledger.fail(tx, effect, Ending.DECLINED, why.message, why.code, **evidence)
    return None


def _contradict(tx: Tx, effect: EffectRecord, **said: object) -> Conflict:
    ledger.note_contradiction(tx, effect, **said)
    return Conflict(
        "This effect already has another outcome, which stands. The contradiction is on record, as the event "
        "`effect.contradicted`, for an operator to look into.",
        code="contradicted",
    )


def _keep(tx: Tx, tenant: str, digest: str, completion: Completion) -> Conflict | None:
    """Keep a callback for the effect that may yet get its reference. One that contradicts another is kept too."""
    outcome, packed = completion.outcome, None
    if isinstance(outcome, Receipt):
        said, packed = {"result": outcome.json}, outcome.packed
    else:
        said = {"code": outcome.code, "message": outcome.message}
    content = tx.encryption.digest(json.dumps([completion.effect, said], sort_keys=True))
    rivals = [row for row in _kept(tx, digest) if row.effect == completion.effect]
    if all(row.content != content for row in rivals):
        if tx.one(_COUNT, tenant=tenant, since=_oldest(tx))[0] >= limits.EARLY_COMPLETIONS:
            return Conflict(
                f"No effect has this reference, and the tenant already has {limits.EARLY_COMPLETIONS:,} completions "
                "that wait for one, so it was not kept. Send it again later, and send only those that effects await.",
                code="too_many_completions",
            )
        row = EarlyCompletionRecord(digest, content, tenant, completion.effect, completion.by, said, packed, tx.now)
        tx.upsert(early, [vars(row)])
    if rivals and _disagree(_restored(rivals[0]).outcome, outcome):
        return Conflict("This reference already has another outcome, which stands.", code="contradicted")
    return None


def _disagree(first: Receipt | Problem, second: Receipt | Problem) -> bool:
    if isinstance(first, Receipt) and isinstance(second, Receipt):
        return None not in (first.json, second.json) and first.json != second.json
    return type(first) is not type(second)


def _restored(row: EarlyCompletionRecord) -> Completion:
    outcome = Receipt(row.outcome["result"], row.packed_result) if "result" in row.outcome else Problem(**row.outcome)
    return Completion(outcome, row.completed_by, row.effect)


def _references(tx: Tx, effect: EffectRecord) -> list[ReferenceRecord]:
    return tx.records(ReferenceRecord, _REFERENCES, id=effect.id)


def _kept(tx: Tx, digest: str) -> list[EarlyCompletionRecord]:
    return tx.records(EarlyCompletionRecord, _EARLY, digest=digest, since=_oldest(tx))


def _oldest(tx: Tx) -> float:
    return tx.now - limits.EARLY_COMPLETION_SECONDS


def purge(tx: Tx) -> None:
    """Delete the early completions for which no effect came."""
    tx.execute(_PURGE, since=_oldest(tx))
