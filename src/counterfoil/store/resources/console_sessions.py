"""The sessions of people who signed in through an identity provider. Only a digest of each cookie is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, bindparam, select

from counterfoil.core.errors import Forbidden
from counterfoil.core.principal import Principal
from counterfoil.core.values import digest
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import SessionRecord
from counterfoil.store.schema import console_sessions as sessions

SIGN_IN_SECONDS = 900
"""How long a sign-in may take. A session's row is kept at least as long, so that its sign-in counts only once."""

_LIVE = Prepared(select(sessions).where(sessions.c.id == bindparam("id"), sessions.c.ends_at > bindparam("now")))


@dataclass(frozen=True)
class NewSession:
    id: str
    state: str
    person: Principal
    sub: str
    sid: str | None
    id_token: str = field(repr=False)
    seconds: float


def create(tx: Tx, new: NewSession) -> None:
    sign_in = digest(new.state)
    tx.lock_digest(sign_in)
    if earlier := tx.first(select(sessions.c.id).where(sessions.c.sign_in == sign_in)):
        if earlier.id == new.id:  # This transaction is being run again.
            return
        raise Forbidden("It was used before.", code="bad_state")
    tx.insert(
        sessions,
        id=new.id,
        sign_in=sign_in,
        tenant=new.person.tenant,
        user=new.person.id,
        roles=sorted(new.person.roles),
        subject=digest(str(new.sub)),
        provider_session=digest(str(new.sid)) if new.sid else None,
        id_token=new.id_token,
        created_at=tx.now,
        ends_at=tx.now + new.seconds,
    )


def find_live(tx: Tx, id: str) -> SessionRecord | None:
    return tx.record(SessionRecord, _LIVE, id=id, now=tx.now)


def listing(tx: Tx, tenant: str | None) -> Sequence[SessionRecord]:
    query = select(sessions).where(sessions.c.ends_at > tx.now).order_by(sessions.c.created_at)
    return tx.records(SessionRecord, query if tenant is None else query.where(sessions.c.tenant == tenant))


def end_all_of(tx: Tx, subject: str) -> int:
    """End a person's sessions, on every device. Return how many there were."""
    return _end(tx, sessions.c.subject == subject)


def end_for_provider(tx: Tx, sub: str | None, sid: str | None) -> int:
    """End the sessions that came of one of the provider's own or, if it names none, all of the person's."""
    return _end(tx, sessions.c.provider_session == digest(str(sid))) if sid else end_all_of(tx, digest(str(sub)))


def end_all(tx: Tx) -> int:
    return _end(tx)


def _end(tx: Tx, *which: ColumnElement[bool]) -> int:
    return tx.count_changed(sessions.update().where(sessions.c.ends_at > tx.now, *which).values(ends_at=0))


def purge(tx: Tx) -> None:
    tx.execute(sessions.delete().where(sessions.c.ends_at <= tx.now, sessions.c.created_at < tx.now - SIGN_IN_SECONDS))
