"""A tenant's assistants, each of which is a graph with settings, and their earlier versions."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Table, bindparam, func, select

from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import AssistantRecord, AssistantVersionRecord, assistant_versions, assistants, crons

_IS_IT = (assistants.c.tenant == bindparam("tenant"), assistants.c.id == bindparam("id"))
_ONE = Prepared(select(assistants).where(*_IS_IT))


def _of(table: Table, assistant: AssistantRecord) -> list[ColumnElement[bool]]:
    return [table.c.tenant == assistant.tenant, table.c.id == assistant.id]


def find(tx: Tx, tenant: str, id: str, *, lock: bool = False) -> AssistantRecord | None:
    return tx.record(AssistantRecord, _ONE.statement.with_for_update() if lock else _ONE, tenant=tenant, id=id)


def expect(tx: Tx, tenant: str, id: str) -> None:
    tx.expect(_ONE, tenant=tenant, id=id)


def of_tenant(tx: Tx, tenant: str) -> Sequence[AssistantRecord]:
    return tx.records(
        AssistantRecord, select(assistants).where(assistants.c.tenant == tenant).order_by(assistants.c.id)
    )


def create(tx: Tx, tenant: str, id: str, content: dict[str, Any], creator: str | None) -> AssistantRecord:
    first = {"tenant": tenant, "id": id, "version": 1, "content": content, "created_at": tx.now}
    tx.append(assistant_versions, [first])
    return tx.insert(assistants, **first, creator=creator, updated_at=tx.now)


def add_version(tx: Tx, assistant: AssistantRecord, content: dict[str, Any]) -> AssistantRecord:
    [(highest,)] = tx.all(select(func.max(assistant_versions.c.version)).where(*_of(assistant_versions, assistant)))
    where = {"tenant": assistant.tenant, "id": assistant.id, "version": highest + 1}
    return use_version(tx, assistant, tx.insert(assistant_versions, **where, content=content, created_at=tx.now))


def use_version(tx: Tx, assistant: AssistantRecord, version: AssistantVersionRecord) -> AssistantRecord:
    values = {"version": version.version, "content": version.content, "updated_at": tx.now}
    return tx.records(
        AssistantRecord, assistants.update().where(*_of(assistants, assistant)).values(values).returning(assistants)
    )[0]


def versions(tx: Tx, assistant: AssistantRecord) -> Sequence[AssistantVersionRecord]:
    """Return an assistant's versions, newest first."""
    query = select(assistant_versions).where(*_of(assistant_versions, assistant))
    return tx.records(AssistantVersionRecord, query.order_by(assistant_versions.c.version.desc()))


def delete(tx: Tx, assistant: AssistantRecord) -> None:
    for table in (assistants, assistant_versions):
        tx.execute(table.delete().where(*_of(table, assistant)))
    tx.execute(crons.delete().where(crons.c.tenant == assistant.tenant, crons.c.assistant_id == assistant.id))
