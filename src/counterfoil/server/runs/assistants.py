"""Assistants: those that a tenant has stored, and the one that each graph comes with."""

import uuid
from dataclasses import dataclass
from typing import Any, Self

from counterfoil.core.errors import Forbidden, NotFound
from counterfoil.core.principal import OPERATOR
from counterfoil.core.values import moment
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import Grant
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.resources import assistants
from counterfoil.store.schema import AssistantRecord

# LangGraph's server derives the same ids, so those that a client has saved still work.
_NAMESPACE = uuid.UUID("6ba7b821-9dad-11d1-80b4-00c04fd430c8")


@dataclass(frozen=True)
class Assistant(AssistantRecord):
    @classmethod
    def of(cls, row: AssistantRecord) -> Self:
        return cls(**vars(row))

    @property
    def graph(self) -> str:
        return str(self.content["graph_id"])

    def document(self) -> dict[str, Any]:
        times = {"created_at": moment(self.created_at), "updated_at": moment(self.updated_at)}
        return {"assistant_id": self.id, **self.content, "version": self.version, **times}

    def is_visible(self, grant: Grant) -> bool:
        """Return whether a user may read and run it. Either would show them its config, which may hold secrets."""
        metadata = self.content["metadata"]
        is_shared = not grant.is_ruled and metadata.get("shared") is True
        return self.creator is None or is_shared or grant.admits(self.creator, metadata)

    def require_editor(self, grant: Grant) -> None:
        """Raise unless the user may change this assistant.

        Everyone's runs use a graph's own assistant, so no handler's filter makes it one user's to change.
        """
        if not (grant.admits(self.creator, self.content["metadata"]) if self.creator else OPERATOR in grant.by.roles):
            raise Forbidden(f"Assistant {self.id} can be changed only by its creator, or the role {OPERATOR!r}.")


def id_for(graph: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, graph))


def id_of(service: Service, given: str) -> str:
    """Return the assistant id that `given` stands for. A graph's name stands for the graph's own assistant."""
    return id_for(given) if given in service.graphs.sources else given


def built_in(service: Service, tenant: str) -> dict[str, Assistant]:
    """Return each graph's own assistant, by id. Such an assistant gets a row only when it is changed."""
    plain = {"description": None, "config": {}, "context": {}, "metadata": {"created_by": "system"}}
    at = service.started_at
    made = (
        Assistant(tenant, id_for(name), 1, {"graph_id": name, "name": name, **plain}, at, None, at)
        for name in service.graphs.sources
    )
    return {assistant.id: assistant for assistant in made}


def find(tx: Tx, service: Service, tenant: str, id: str, *, lock: bool = False) -> Assistant | None:
    id = id_of(service, id)
    row = assistants.find(tx, tenant, id, lock=lock)
    return built_in(service, tenant).get(id) if row is None else Assistant.of(row)


def expect(tx: Tx, service: Service, tenant: str, id: str) -> None:
    assistants.expect(tx, tenant, id_of(service, id))


def visible(tx: Tx, service: Service, grant: Grant, id: str, *, lock: bool = False) -> Assistant:
    found = find(tx, service, grant.by.tenant, id, lock=lock)
    if found is None or not found.is_visible(grant):
        raise NotFound(f"There is no assistant or graph {id!r}. The graphs are: {', '.join(service.graphs.sources)}.")
    return found


def of_tenant(tx: Tx, service: Service, tenant: str) -> list[Assistant]:
    stored = {row.id: Assistant.of(row) for row in assistants.of_tenant(tx, tenant)}
    return list({**built_in(service, tenant), **stored}.values())


async def read(service: Service, caller: Caller, id: str) -> Assistant:
    value: dict[str, Any] = {"assistant_id": authorization.as_uuid(id_of(service, id)), "metadata": {}}
    granted = await authorization.grant(service, caller, "assistants", "read", value)
    return await service.read(lambda tx: visible(tx, service, granted, id))


async def to_run(service: Service, caller: Caller, id: str) -> Assistant:
    """Return the assistant to run. A graph's own needs no permission, as projects often deny all of `assistants`."""
    found = await service.peek(lambda tx: find(tx, service, caller.by.tenant, id))
    return found if found is not None and found.creator is None else await read(service, caller, id)
