"""What is remembered of the runs that retention has removed, so that whatever comes late is not taken as new."""

from collections.abc import Collection, Iterable

from sqlalchemy import bindparam, select

from counterfoil.core.erasure import ERASED
from counterfoil.core.errors import Conflict
from counterfoil.store.db import shared_settings
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import SpentKeyRecord, runs, spent_keys

_TIME = Prepared(select(spent_keys.c.at).where(spent_keys.c.digest == bindparam("digest")))


def note_keys(tx: Tx, digests: Iterable[str], at: float) -> None:
    tx.upsert(spent_keys, [vars(SpentKeyRecord(digest, at)) for digest in sorted(set(digests))])


def time_of(tx: Tx, digest: str) -> float | None:
    """Return when a key was last used by a run that has been removed, or None if it was not."""
    row = tx.first(_TIME, digest=digest)
    return None if row is None else float(row.at)


def require_runs(tx: Tx, ids: Collection[str]) -> None:
    """Refuse an undo that would cover the effects of these runs, if it could no longer find them all."""
    if ids and (gone := set(ids) - {row.id for row in tx.all(select(runs.c.id).where(runs.c.id.in_(list(ids))))}):
        raise Conflict(
            f"This would also undo what run {min(gone)} sent, which retention has removed. Nothing was undone. Undo "
            "the effects that are left one by one, by their ids.",
            code=ERASED,
        )


def until(tx: Tx, tenant: str) -> float | None:
    """Return the time after which none of the tenant's records has been removed, or None if none has at all."""
    return shared_settings.read(tx, f"removed_until {tenant}")


def note_until(tx: Tx, tenant: str, at: float) -> None:
    shared_settings.state(tx, f"removed_until {tenant}", max(at, until(tx, tenant) or 0))
