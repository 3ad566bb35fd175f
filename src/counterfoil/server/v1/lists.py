"""The routes for lists and single records. Every list is newest first, except that of events."""

import json
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Header, Query, Response
from pydantic import BaseModel, Field, TypeAdapter

from counterfoil.core import ids, limits
from counterfoil.core.approval import Approval
from counterfoil.core.effect import Effect
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import AUDITOR, confining_roles, require_operator, stored_roles
from counterfoil.core.run import Checkpoint, Event, Question, QuestionStatus, Run, RunStatus, Wait, WaitKind
from counterfoil.engine import approver_view, follower
from counterfoil.graph.streaming import plain_json
from counterfoil.runtime import id_prefixes, views
from counterfoil.runtime.state import thread_state
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import Grant
from counterfoil.server.auth.recheck import Recheck
from counterfoil.server.http.routing import CallerDep, Limit, Name, PlainJson, ServiceDep, router
from counterfoil.server.sdk import frames, sse
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import policies, queries, run_lists
from counterfoil.store.runs.queries import (
    ApprovalDetails,
    EffectDetails,
    InThread,
    ListedWait,
    QuestionDetails,
    R,
    RunDetails,
)
from counterfoil.store.streams import events

routes, histories = router("v1", "/v1"), router("v1", "/v1")

T = TypeVar("T")
Listed = TypeVar("Listed", bound=InThread | ListedWait)

Seq = Annotated[int, Field(ge=0, lt=2**63)]

_POSITION = TypeAdapter(tuple[Annotated[float, Field(allow_inf_nan=False)], Name])


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")


class Paging(BaseModel):
    thread: Name | None = None
    limit: Limit = 100
    cursor: Name | None = None


class Listing(Paging):
    id_prefix: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")] | None = None


class RunListing(Listing):
    status: RunStatus | None = None
    graph: Name | None = None
    search: Name | None = Field(None, description="Part of a request, error, node, graph, thread or requester.")


class QuestionListing(Listing):
    status: QuestionStatus = QuestionStatus.PENDING


class WaitListing(Paging):
    kind: WaitKind | None = None


class Me(BaseModel):
    id: str
    tenant: str
    roles: list[str] | None = Field(description="Null is every role.")
    read_only: bool = Field(description="True for an auditor, who reads the ledger and approvals and changes nothing.")


class PolicyText(BaseModel):
    hash: str
    mode: str | None
    text: str
    """JSON, of which `hash` is the SHA-256."""


class Ids(BaseModel):
    thread: str
    checkpoint: str | None


def _position(cursor: str | None) -> tuple[float, str] | None:
    try:
        return _POSITION.validate_json(urlsafe_b64decode(cursor)) if cursor else None
    except ValueError:
        raise InvalidInput("cursor: It must be the `next` of an earlier page.") from None


def page_of(
    query: Paging,
    listing: Callable[..., Sequence[Listed]],
    keep: Callable[[Sequence[Listed]], Iterable[Listed]],
    time_of: Callable[[Listed], float] = lambda row: row.created_at,
) -> tuple[list[Listed], str | None]:
    """Return a page of the rows that `keep` lets through, and the cursor of the next. `time_of` is their order.

    It reads on past what a handler hides, or a cursor alone would tell that a hidden record has what was searched for.
    """
    kept: list[Listed] = []
    after, limit = _position(query.cursor), query.limit + 1
    while True:
        rows = listing(after=after, limit=limit)
        kept += keep(rows)
        if len(kept) > query.limit:
            last = kept[query.limit - 1]
            return kept[: query.limit], urlsafe_b64encode(json.dumps([time_of(last), last.id]).encode()).decode()
        if len(rows) < limit:
            return kept, None
        after, limit = (time_of(rows[-1]), rows[-1].id), limits.PAGE


async def page(
    service: Service,
    caller: Caller,
    kind: type[R],
    query: RunListing | QuestionListing,
    show: Callable[[Tx, list[R]], Iterable[Any]],
    **options: Any,
) -> PlainJson:
    """Return a page of the records of the caller's threads, as far as the project's handler lets them see those."""
    granted = await grant_to_search(service, caller, query)
    options |= {"status": query.status, "thread": query.thread, "prefix": query.id_prefix}

    def read(tx: Tx) -> dict[str, Any]:
        listing = partial(queries.listing, tx, kind, caller.by, **options)
        rows, cursor = page_of(query, listing, partial(_fitting, granted))
        return {"items": [*show(tx, rows)], "next": cursor}

    return PlainJson(await service.read(read))


def _fitting(granted: Grant, rows: Sequence[Listed]) -> list[Listed]:
    return [row for row in rows if granted.fits(row.thread_metadata)]


async def grant_to_search(service: Service, caller: Caller, query: Paging) -> Grant:
    thread = authorization.as_uuid(query.thread)
    return await permissions.grant(service, caller, "search", limit=query.limit, offset=0, thread_id=thread)


@routes.get("/me")
async def get_me(caller: CallerDep) -> Me:
    """Who the server takes the caller to be."""
    by = caller.by
    return Me(id=by.id, tenant=by.tenant, roles=stored_roles(by), read_only=AUDITOR in confining_roles(by))


@routes.get("/ids")
async def expand_ids(service: ServiceDep, caller: CallerDep, thread: Name, checkpoint: Name | None = None) -> Ids:
    """The whole of a generated thread name, and of one of that thread's checkpoint ids, from their starts."""
    names = await service.read(lambda tx: id_prefixes.thread_names(tx, thread, caller.by.tenant))
    if names != [thread]:  # Only those that the caller may read count, so that an ambiguity names nobody else's.
        readable = []
        for name in names:
            with suppress(*authorization.DENIALS):
                readable.append((await permissions.thread(service, caller, "read", name)).name)
        names = readable
    row = await permissions.thread(service, caller, "read", ids.only(names, "thread", thread))
    if checkpoint is not None:
        checkpoint = await service.read(partial(id_prefixes.checkpoint, of=row, prefix=checkpoint, by=caller.by))
    return Ids(thread=row.name, checkpoint=checkpoint)


@routes.get("/runs", response_model=Page[Run])
async def list_v1_runs(service: ServiceDep, caller: CallerDep, query: Annotated[RunListing, Query()]) -> PlainJson:
    """Here `output` is always null."""

    def show(tx: Tx, found: list[RunDetails]) -> Iterator[Run]:
        for rows in run_lists.with_rows(tx, found):
            yield permissions.as_shown(caller, views.run_of(rows, service.graphs, service.db, None))

    return await page(service, caller, RunDetails, query, show, search=query.search, graph=query.graph)


@routes.get("/runs/{id}", response_model=Run)
async def get_v1_run(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """An approver who may not read its thread gets it `limited`."""
    _, is_whole = await permissions.readable(service, caller, RunDetails, id)
    await service.make_graph_of(id)
    run = await off_loop(service.worker.read_run, id)
    if not is_whole:
        return PlainJson(await service.read(lambda tx: approver_view.of_run(tx, run, caller.by, service.host.codec)))
    return PlainJson(permissions.as_shown(caller, run))


async def require_readable(service: Service, caller: Caller, run_id: str) -> None:
    await permissions.record(service, caller, "read", RunDetails, run_id)
    await service.make_graph_of(run_id)


@routes.get("/approvals/{id}", response_model=Approval)
async def get_approval(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    row, _ = await permissions.readable(service, caller, ApprovalDetails, id)
    return PlainJson(await service.read(lambda tx: views.approval_for(tx, row, caller.by)))


@routes.get("/questions", response_model=Page[Question])
async def list_questions(
    service: ServiceDep, caller: CallerDep, query: Annotated[QuestionListing, Query()]
) -> PlainJson:
    return await page(service, caller, QuestionDetails, query, lambda _, rows: map(views.question_of, rows))


@routes.get("/effects/{id}", response_model=Effect)
async def get_effect(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """Also for an approver whose role it needed, though without an exception's text."""
    row, is_whole = await permissions.readable(service, caller, EffectDetails, id)
    effect = views.effect_of(row, service.graphs.catalog)
    if not is_whole:
        return PlainJson(await service.read(lambda tx: approver_view.of_effect(tx, effect, service.host.codec)))
    return PlainJson(effect)


@routes.get("/waits", response_model=Page[Wait])
async def list_waits(service: ServiceDep, caller: CallerDep, query: Annotated[WaitListing, Query()]) -> PlainJson:
    """What the runs of the caller's threads wait for, and what is left for a person from those that have ended."""
    granted = await grant_to_search(service, caller, query)

    def read(tx: Tx) -> dict[str, Any]:
        listing = partial(queries.list_waits, tx, caller.by, kind=query.kind, thread=query.thread)
        rows, cursor = page_of(query, listing, partial(_fitting, granted))
        return {"items": [*map(views.wait_of, rows)], "next": cursor}

    return PlainJson(await service.read(read))


@routes.get("/policies/{hash}")
async def get_policy(service: ServiceDep, caller: CallerDep, hash: Name) -> PolicyText:
    """For an operator, since its thresholds would show anyone else how to stay under them.

    The hash may be cut to any unambiguous start of four or more characters.
    """
    tenant, is_cut = caller.by.tenant, re.fullmatch(r"[0-9a-f]{4,63}", hash)
    pinned = None if is_cut else await service.read(lambda tx: policies.find(tx, tenant, hash))
    require_operator(caller.by, "read a policy")  # Ahead of a search, whose ambiguity would list hashes.
    pinned = pinned or await service.read(lambda tx: policies.find_by_prefix(tx, tenant, hash))
    return PolicyText(**pinned._asdict())


@routes.get("/events", response_model=Page[Event])
async def list_events(
    service: ServiceDep, caller: CallerDep, thread: Name, cursor: Seq = 0, limit: Limit = 100, run: Name | None = None
) -> PlainJson:
    """Oldest first. The cursor is the `seq` of the last event that was read."""
    if run is not None and (row := await permissions.record(service, caller, "read", RunDetails, run)).thread == thread:
        thread_id = row.thread_id  # Also of a deleted thread, which is not found by name.
    else:
        thread_id = (await permissions.thread(service, caller, "read", thread)).id
    found = await service.read(lambda tx: events.after(tx, thread_id, cursor, limit + 1, run))
    return PlainJson({"items": found[:limit], "next": str(found[limit - 1].seq) if len(found) > limit else None})


@routes.get("/events/stream", response_class=sse.EventStream)
async def follow_events(
    service: ServiceDep,
    caller: CallerDep,
    thread: Name,
    cursor: Seq = 0,
    after_token: Seq = 0,
    last_event_id: Annotated[str | None, Header(pattern=r"^[0-9]{1,18}(-[0-9]{1,18})?$")] = None,
) -> Response:
    """The same events as they are written, and tokens, until the caller leaves.

    An id is the `seq`, and once there has been a token, a dash and the `number` of the last.
    """
    row = await permissions.thread(service, caller, "read", thread)
    recheck = Recheck(caller, lambda present: permissions.thread(service, present, "read", thread))
    if last_event_id is not None:
        seq, _, number = last_event_id.partition("-")
        cursor, after_token = int(seq), int(number or after_token)

    async def follow(number: int) -> AsyncIterator[bytes]:
        async with aclosing(follower.follow(service.worker, row.id, cursor, number, recheck)) as followed:
            async for it in followed:
                number = it.data["number"] if it.kind == "token" else number
                yield frames.event(it.kind, plain_json.dumps(it), f"{it.seq}-{number}" if number else it.seq)

    return sse.EventStream(follow(after_token))


@histories.get("/checkpoints", response_model=Page[Checkpoint])
async def list_checkpoints(
    service: ServiceDep,
    caller: CallerDep,
    thread: Name,
    cursor: Name | None = None,
    limit: Limit = 100,
    run: Name | None = None,
) -> PlainJson:
    row = await permissions.thread(service, caller, "read", thread)
    user = caller.user_fields
    found = await service.loops.run(lambda: thread_state.history(service.host, row, cursor, limit + 1, user, run))
    return PlainJson({"items": found[:limit], "next": found[limit - 1].id if len(found) > limit else None})
