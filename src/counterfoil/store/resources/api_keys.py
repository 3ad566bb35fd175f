"""API keys. Only a digest is kept. A key is 256 random bits, so a slow hash would add nothing."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from sqlalchemy import bindparam, select

from counterfoil.core import ids
from counterfoil.core.errors import NotFound
from counterfoil.core.principal import Principal
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import KeyRecord, crons, keys

PREFIX = "cfk_"
_ID_LENGTH = 12

_ANY = Prepared(select(keys.c.id).limit(1))
_BY_DIGEST = Prepared(select(keys).where(keys.c.digest == bindparam("digest")))

Status = Literal["active", "revoked", "expired", "suspended"]
ENDED: tuple[Status, ...] = ("revoked", "expired")


@dataclass(frozen=True)
class NewKey:
    id: str = field(default_factory=lambda: secrets.token_hex(_ID_LENGTH // 2))
    secret: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)

    @property
    def text(self) -> str:
        return f"{PREFIX}{self.id}_{self.secret}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def create(tx: Tx, key: NewKey, holder: Principal, expires_at: float | None = None) -> KeyRecord:
    who = {"tenant": holder.tenant, "user": holder.id, "roles": sorted(holder.roles)}
    times = {"created_at": tx.now, "revoked_at": None, "expires_at": expires_at}
    tx.upsert(keys, [{"id": key.id, "digest": _digest(key.text), **who, **times}])
    return tx.get(keys, key.id)


def are_in_use(tx: Tx) -> bool:
    """Return whether any key exists. Revoked ones count, or revoking the last would open the server to everyone."""
    return tx.first(_ANY) is not None


def find(tx: Tx, text: str) -> KeyRecord | None:
    return tx.record(KeyRecord, _BY_DIGEST, digest=_digest(text))


def status(tx: Tx, key: KeyRecord) -> Status:
    if key.revoked_at is not None:
        return "revoked"
    if key.expires_at is not None and key.expires_at <= tx.now:
        return "expired"
    return "active" if key.suspended_at is None else "suspended"


def status_of(tx: Tx, id: str | None) -> Status:
    """Return the status of the key with which something was begun. What was begun with none stays active."""
    return "active" if id is None else status(tx, tx.get(keys, id))


def suspend_all(tx: Tx) -> None:
    """Keep every key from working, in a database that may have forgotten its revocation."""
    tx.execute(keys.update().where(keys.c.revoked_at.is_(None)).values(suspended_at=tx.now))


def reinstate(tx: Tx, id: str | None) -> list[KeyRecord]:
    """End the suspension of the key `id`, or of all keys. Return the keys that work again."""
    chosen = (key for key in listing(tx, None) if id in (None, key.id) and status(tx, key) == "suspended")
    return [tx.update(keys, key.id, suspended_at=None) for key in chosen]


def listing(tx: Tx, tenant: str | None) -> Sequence[KeyRecord]:
    query = select(keys).order_by(keys.c.created_at, keys.c.id)
    return tx.records(KeyRecord, query if tenant is None else query.where(keys.c.tenant == tenant))


def starting_with(tx: Tx, given: str) -> KeyRecord:
    """Find a key by the start of its id. A whole key is cut down to its id, so that no error repeats the secret."""
    start = ids.checked_prefix(given.strip().removeprefix(PREFIX).partition("_")[0][:_ID_LENGTH], "key")
    found = tx.all(select(keys.c.id).where(keys.c.id.startswith(start, autoescape=True)).order_by(keys.c.id))
    if not found:
        raise NotFound(f"There is no key {start!r}. `counterfoil keys list` shows their ids.")
    return tx.get(keys, ids.only([row.id for row in found], "key", start))


def revoke(tx: Tx, id: str) -> KeyRecord:
    """Revoke a key, and stop the crons that were made with it."""
    key = tx.get(keys, id)
    tx.execute(crons.update().where(crons.c.key_id == id).values(enabled=False, next_at=None, updated_at=tx.now))
    return key if key.revoked_at is not None else tx.update(keys, id, revoked_at=tx.now)
