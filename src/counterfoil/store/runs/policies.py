"""The text of each policy under which a run began, by tenant and hash, and what was decided under it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import bindparam, null, or_, select

from counterfoil.core import ids
from counterfoil.core.errors import NotFound
from counterfoil.core.run import NO_POLICY, Pinned
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import ApprovalRecord, EffectRecord, RunRecord, approvals, effects, policies, runs

_IS_IT = (policies.c.tenant == bindparam("tenant"), policies.c.hash == bindparam("hash"))
_BY_HASH = Prepared(select(*policies.c[Pinned._fields]).where(*_IS_IT))


def keep(tx: Tx, tenant: str, pinned: Pinned) -> None:
    if pinned.hash != NO_POLICY.hash:
        tx.append_if_absent(policies, {"tenant": tenant, **pinned._asdict()})


def undo_on(pinned: Pinned) -> list[str] | None:
    """Return the endings after which a policy has a run's effects undone. One that says nothing is not parsed."""
    stated = json.loads(pinned.text).get("undo_on") if '"undo_on"' in pinned.text else None
    return [stated] if isinstance(stated, str) else stated or None


def find(tx: Tx, tenant: str, hash: str) -> Pinned:
    """Return a tenant's policy by its hash, with the mode under which it was first used."""
    if hash == NO_POLICY.hash:
        return NO_POLICY
    if (pinned := tx.record(Pinned, _BY_HASH, tenant=tenant, hash=hash)) is None:
        raise NotFound(f"No run of this tenant has had the policy {hash!r:.80}. Check the hash and the database.")
    return pinned


def find_by_prefix(tx: Tx, tenant: str, prefix: str) -> Pinned:
    start = ids.checked_prefix(prefix, "policy")
    alike = select(policies.c.hash).where(
        policies.c.tenant == tenant, policies.c.hash.startswith(start, autoescape=True)
    )
    found = [row.hash for row in tx.all(alike.order_by(policies.c.hash).limit(ids.SHOWN + 1))]
    found += [NO_POLICY.hash] * NO_POLICY.hash.startswith(start)
    return find(tx, tenant, ids.only(found, "policy", prefix))


def of_run(tx: Tx, run: RunRecord) -> Pinned:
    return find(tx, run.tenant, run.policy_hash)._replace(mode=run.policy_mode)


@dataclass(frozen=True)
class RuledEffect(EffectRecord):
    """An effect, with who asked for it. It has no result, which can be large."""

    requester: str
    roles: list[str] | None


_CALL = [null().label(it.name) if it.name.endswith("result") else it for it in effects.c]
_RULED_ON = (
    select(*_CALL, runs.c.requester, runs.c.roles)
    .join_from(effects, runs, runs.c.id == effects.c.run_id)
    .order_by(effects.c.created_at.desc(), effects.c.id)
)


def ruled_on(tx: Tx, tenant: str, after: RuledEffect | None, limit: int) -> Sequence[RuledEffect]:
    """Return a page of effects with their requesters, newest first. `after` is the last of the page before."""
    query, at = _RULED_ON.where(effects.c.tenant == tenant), effects.c.created_at
    if after is not None:
        query = query.where(at <= after.created_at, or_(at < after.created_at, effects.c.id > after.id))
    return tx.records(RuledEffect, query.limit(limit))


def first_approvals(tx: Tx, of: Collection[RuledEffect]) -> dict[str, ApprovalRecord]:
    """Return each effect's first approval, by the effect's id. A later approval does not say why a person was asked."""
    asked = select(approvals).where(approvals.c.run_id.in_({row.run_id for row in of}))  # Which has an index.
    asked = asked.where(approvals.c.effect_id.in_([row.id for row in of]))
    return {
        row.effect_id: row
        for row in tx.records(ApprovalRecord, asked.order_by(approvals.c.created_at.desc()))
        if row.effect_id
    }
