"""Authorization: what a caller may touch inside their own tenant. No query ever looks outside it.

Where the project's `Auth` has a handler for an action, that handler and its filter decide. Where it has none,
a thing is its creator's and the operators'.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import UUID

from langgraph_sdk import Auth

from counterfoil.core import limits
from counterfoil.core.errors import Forbidden, NotFound
from counterfoil.core.principal import OPERATOR, Principal, may_act_for
from counterfoil.core.values import as_json
from counterfoil.graph.langgraph_internals import handlers_of
from counterfoil.server.auth import filters
from counterfoil.server.auth.authentication import Caller, call_project
from counterfoil.server.auth.filters import Filter
from counterfoil.server.http.problems import Refused
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, thread_search
from counterfoil.store.runs.thread_search import ThreadDetails
from counterfoil.store.schema import ThreadRecord

Resource = Literal["threads", "assistants", "crons", "store"]

DENIALS = (Forbidden, NotFound, Refused)
"""What a check of access may raise. A project's handler chooses the status of a `Refused`."""


@dataclass(frozen=True)
class Grant:
    by: Principal
    is_ruled: bool = False
    """Whether a handler of the project's `Auth` decided this grant."""
    filter: Filter = field(default_factory=Filter)

    def fits(self, metadata: Mapping[str, Any] | None) -> bool:
        return self.filter.fits(metadata or {})

    def admits(self, owner: str | None, metadata: Mapping[str, Any] | None) -> bool:
        return self.fits(metadata) if self.is_ruled else may_act_for(self.by, owner or "")

    @property
    def starter(self) -> str | None:
        """The one user whose threads a search may find, if it is so confined."""
        return None if self.is_ruled or OPERATOR in self.by.roles else self.by.id

    def require(self, thread: ThreadRecord) -> None:
        if not self.is_ruled:
            runs.require_access(self.by, thread)
        elif not (self.fits(thread.metadata) or (thread.is_temporary and thread.starter == self.by.id)):
            raise no_thread(thread.name)

    def thread(self, tx: Tx, name: str) -> ThreadDetails:
        row = thread_search.find(tx, self.by.tenant, name)
        if row is None:
            raise no_thread(name)
        self.require(row)
        return row


def no_thread(name: str) -> NotFound:
    return NotFound(f"There is no thread {name!r}.")


def as_uuid(id: str | None) -> UUID | str | None:
    """Return the id as a UUID if it is one. Handlers expect UUIDs, but a thread can have any name."""
    with suppress(ValueError):
        if id is not None and str(UUID(id)) == id:
            return UUID(id)
    return id


async def grant(service: Service, caller: Caller, resource: Resource, action: Any, value: dict[str, Any]) -> Grant:
    """Ask the project's handler what the caller may do. It may change `value`, as by adding an owner to `metadata`."""
    auth, user = service.auth, caller.user
    if auth is None or user is None or not (handlers := handlers_of(auth, resource, action)):
        return Grant(caller.by)
    context = Auth.types.AuthContext(user.permissions, user, resource, action)

    async def ask() -> Grant | None:
        answer = await handlers[-1](ctx=context, value=value)
        if answer is False:
            return None
        return Grant(caller.by, True, Filter() if answer in (None, True) else filters.parse(answer))

    refusal = Forbidden(f"The project's auth does not allow {resource}.{action} for this user.")
    if (granted := await call_project(service, ask, refusal)) is None:
        raise refusal
    return granted


async def thread(service: Service, caller: Caller, action: str, name: str, /, **value: Any) -> ThreadDetails:
    granted = await grant(service, caller, "threads", action, {"thread_id": as_uuid(name), **value})
    return await service.peek(lambda tx: granted.thread(tx, name))


def stamped(value: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated metadata of a value that a handler has seen, and may have changed."""
    return checked_metadata(value.get("metadata") or {})


def checked_metadata(given: Any, what: str = "The metadata") -> dict[str, Any]:
    metadata: dict[str, Any] = as_json(given, what, limits.METADATA_BYTES)
    return metadata
