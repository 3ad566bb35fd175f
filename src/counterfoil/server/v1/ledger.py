"""The lists of approvals and effects. A role opens some of each in anyone's thread, whatever a handler says."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from counterfoil.core.approval import Approval, ApprovalStatus
from counterfoil.core.effect import Effect, EffectStatus
from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.principal import reads_whole_ledger
from counterfoil.runtime import views
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import Grant
from counterfoil.server.http.problems import Refused
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.server.v1.lists import Listing, Page, grant_to_search, page_of
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import decisions
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import ApprovalDetails, EffectDetails, InThread, R
from counterfoil.store.streams import events

routes = router("v1", "/v1")


def _seconds(time: datetime | None) -> float | None:
    return None if time is None else time.replace(tzinfo=time.tzinfo or UTC).timestamp()


class Period(BaseModel):
    """Bounds on the time by which a list is ordered."""

    since: datetime | None = Field(None, description="From this time on. In UTC, unless it names a zone.")
    until: datetime | None = Field(None, description="Up to this time, which is left out.")

    def bounds(self) -> tuple[float | None, float | None]:
        since, until = _seconds(self.since), _seconds(self.until)
        if since is not None and until is not None and since >= until:
            raise InvalidInput("until: It must be later than `since`. For one whole day, give the next day.")
        return since, until


class ApprovalListing(Listing, Period):
    status: ApprovalStatus | None = None
    search: Name | None = Field(None, description="Part of a summary, an argument or a name, or an id's start.")
    decided_by: Literal["me"] | None = Field(None, description="Only what the caller decided, newest decision first.")


class EffectListing(Listing, Period):
    status: EffectStatus | None = None
    search: Name | None = Field(None, description="Part of a summary, a thread, a name or a key, or an id's start.")


class Ledger(Page[Effect]):
    scope: Literal["tenant", "own_and_roles", "roles"] = Field(
        description="Whose effects are listed: all, or those of the caller's threads and those that their roles open."
    )
    contradicted: list[str] = Field(description="The ids of the items whose service has since said something else.")


@routes.get("/approvals", response_model=Page[Approval])
async def list_approvals(
    service: ServiceDep, caller: CallerDep, query: Annotated[ApprovalListing, Query()]
) -> PlainJson:
    """Those of the caller's threads, and those that need one of the caller's roles."""
    granted, by = await _grant_if_any(service, caller, query), caller.by

    def keep(rows: Sequence[ApprovalDetails]) -> list[ApprovalDetails]:
        return [it for it in rows if permissions.is_theirs_to_decide(caller, it) or _fits(granted, it)]

    def time_of(row: ApprovalDetails) -> float:
        return decisions.last_decided_at(row, by.id) if query.decided_by else row.created_at

    def read(tx: Tx) -> dict[str, Any]:
        listing = partial(_listing(tx, ApprovalDetails, caller, query), decided_by=query.decided_by and by.id)
        rows, cursor = page_of(query, listing, keep, time_of)
        return {"items": views.approvals_for(tx, rows, by), "next": cursor}

    return PlainJson(await service.read(read))


@routes.get("/effects", response_model=Ledger)
async def list_effects(service: ServiceDep, caller: CallerDep, query: Annotated[EffectListing, Query()]) -> PlainJson:
    """Those of the caller's threads, and those whose approval needed one of the caller's roles."""
    by = caller.by
    granted = await (_grant_if_any if by.roles else grant_to_search)(service, caller, query)
    scope = "tenant" if reads_whole_ledger(by) else "own_and_roles" if granted else "roles"

    def is_whole(row: EffectDetails) -> bool:
        return reads_whole_ledger(by) or (row.starter == by.id and _fits(granted, row))

    def keep(tx: Tx, rows: Sequence[EffectDetails]) -> list[EffectDetails]:
        hidden = {it.id for it in rows if it.starter == by.id and not is_whole(it)}  # Unless a role opens them.
        closed = hidden - queries.opened_effects(tx, by, hidden) if hidden else hidden
        return [it for it in rows if it.id not in closed]

    def read(tx: Tx) -> dict[str, Any]:
        rows, cursor = page_of(query, _listing(tx, EffectDetails, caller, query), partial(keep, tx))
        items = [views.listed_effect(it, service.graphs.catalog, is_whole=is_whole(it)) for it in rows]
        against = events.contradicted_in(tx, {it.run_id for it in items})
        contradicted = [it.id for it in items if it.id in against]
        return {"items": items, "next": cursor, "scope": scope, "contradicted": contradicted}

    return PlainJson(await service.read(read))


async def _grant_if_any(service: Service, caller: Caller, query: Listing) -> Grant | None:
    with suppress(Forbidden, Refused):
        return await grant_to_search(service, caller, query)
    return None


def _fits(granted: Grant | None, row: InThread) -> bool:
    return granted is not None and granted.fits(row.thread_metadata)


def _listing(
    tx: Tx, kind: type[R], caller: Caller, query: ApprovalListing | EffectListing
) -> Callable[..., Sequence[R]]:
    wanted: dict[str, Any] = {"status": query.status, "thread": query.thread, "prefix": query.id_prefix}
    since, until = query.bounds()
    return partial(
        queries.listing, tx, kind, caller.by, search=query.search, time_from=since, time_before=until, **wanted
    )
