"""The tables of encryption and erasure."""

from dataclasses import dataclass
from typing import Annotated

from sqlalchemy import Index, Text

from counterfoil.core.erasure import Kind
from counterfoil.store.schema.columns import (
    AsJson,
    Big,
    Encrypted,
    Key,
    Stored,
    table,
)


@dataclass(frozen=True)
class KeyringRecord:
    """The state of encryption: one row, made when the database is first opened. It must go wherever the ledger goes."""

    id: Key[Annotated[int, Stored(autoincrement=False)]]
    stamp: str
    current: str  # The id of the key with which values are written.
    in_use: AsJson[list[str]]  # Of those under which a value may still be stored.
    retired: AsJson[list[str]]
    secret: Encrypted[str]  # Of the keyed digests. It never changes.


vault = table("cf_vault", KeyringRecord)


@dataclass(frozen=True)
class ErasureRecord:
    id: Key[str]
    tenant: str
    kind: Annotated[Kind, Stored(type_=Text)]
    subject: str  # The pseudonym of a thread or a user, or the tenant's name.
    erased_by: str
    threads: Big
    started_at: float
    finished_at: float | None


erasures = table(
    "cf_erasures",
    ErasureRecord,
    Index("cf_erasures_subject", "tenant", "subject"),
)
