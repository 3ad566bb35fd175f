"""Validating a request for an erasure, and carrying it out."""

from counterfoil.core.erasure import Erasure, Kind
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.values import checked_id
from counterfoil.graph.loading.run_config import Settings
from counterfoil.store.admin import erasure
from counterfoil.store.db.database import Database


def subject(thread: object, user: object, tenant: object) -> tuple[Kind, str]:
    given: dict[Kind, object] = {"thread": thread, "user": user, "tenant": tenant}
    named = [(kind, checked_id(name, f"The {kind} to erase")) for kind, name in given.items() if name is not None]
    if len(named) != 1:
        raise InvalidInput("Name exactly one of thread, user and tenant to erase.")
    return named[0]


def erase(db: Database, kind: Kind, name: str, by: Principal) -> Erasure:
    return erasure.erase(db, kind, name, by, Settings(None, {}, "async").pack())
