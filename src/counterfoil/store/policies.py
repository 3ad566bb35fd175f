"""The text of each policy under which a run began, by tenant and hash."""

from sqlalchemy import bindparam, select

from counterfoil.core.errors import NotFound
from counterfoil.core.run import NO_POLICY, Pinned
from counterfoil.store.schema import policies
from counterfoil.store.transaction import Row, Tx

_OF_TENANT = select(policies).where(policies.c.tenant == bindparam("tenant"))
_BY_HASH = _OF_TENANT.where(policies.c.hash == bindparam("hash"))


def keep(tx: Tx, tenant: str, pinned: Pinned) -> None:
    if pinned.hash != NO_POLICY.hash:
        tx.append_if_absent(policies, {"tenant": tenant, **pinned._asdict()})


def find(tx: Tx, tenant: str, hash: str) -> Pinned:
    """With the mode under which it was first used."""
    if hash == NO_POLICY.hash:
        return NO_POLICY
    row = tx.first(_BY_HASH, tenant=tenant, hash=hash)
    if row is None:
        raise NotFound(f"No run of this tenant has had the policy {hash!r:.80}. Check the hash and the database.")
    return Pinned(row.hash, row.mode, row.text)


def of_run(tx: Tx, run: Row) -> Pinned:
    return find(tx, run.tenant, run.policy_hash)._replace(mode=run.policy_mode)
