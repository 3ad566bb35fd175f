"""The route of the inbox: one list of all that waits for a person, with what the caller can decide first."""

import heapq
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, Field

from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import OPERATOR, Principal
from counterfoil.core.run import WaitKind
from counterfoil.core.values import moment
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.streaming import plain_json
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import DENIALS, Grant
from counterfoil.server.http.routing import CallerDep, Limit, Name, PlainJson, ServiceDep, router
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import approvals
from counterfoil.store.runs import text_search
from counterfoil.store.schema import filled
from counterfoil.store.waiting import inbox
from counterfoil.store.waiting.inbox import Content, Entry, InboxKind

routes = router("v1", "/v1")

_NEVER = 10**11  # In seconds: later than any time on record.
# For each order, the time by which an entry is placed, earliest first.
_TIMES: dict[str, Callable[[Entry], float]] = {
    "oldest": lambda it: it.created_at,
    "newest": lambda it: _NEVER - it.created_at,
    "expiring": lambda it: it.expires_at or _NEVER + it.created_at,
}


class InboxQuery(BaseModel):
    search: Name | None = Field(None, description="Part of a summary, an argument, a question, a name or a requester.")
    kind: InboxKind | None = None
    name: Name | None = Field(None, description="An effect's.")
    role: Name | None = Field(None, description="One that an approval needs.")
    run: Name | None = None
    mine: bool = Field(False, description="Only what the caller can decide.")
    order: Literal["oldest", "newest", "expiring"] = "oldest"
    limit: Limit = 100
    cursor: Name | None = None

    def admits(self, it: Entry) -> bool:
        return (
            self.kind in (None, it.kind)
            and self.name in (None, it.name)
            and self.run in (None, it.run_id)
            and (self.role is None or self.role in it.roles)
        )


@dataclass(frozen=True)
class InboxItem:
    """Something that waits for a person."""

    id: str
    """That of the approval, the question or the effect."""
    kind: InboxKind
    can_decide: bool
    """Whether it waits for the caller. A request that they may only reject, such as their own, does not."""
    position: str
    """The list is sorted by this text. As a `cursor` it gives the items after this one, even if this has gone."""
    name: str | None
    """The effect's, or `raise_budget`. None for a question."""
    summary: str | None
    arguments: dict[str, Any] | None
    asked: dict[str, Any] | None
    """The arguments that were first asked for, if an approver has changed them."""
    why: str | None
    """Why an approval is needed."""
    question: Any
    roles: list[str]
    requester: str
    run_id: str
    created_at: datetime
    expires_at: datetime | None


class InboxCounts(BaseModel):
    all: int
    mine: int = Field(description="Those that the caller can decide.")


class Inbox(BaseModel):
    items: list[InboxItem]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")
    found: InboxCounts = Field(description="What fits the search and the filters, on all pages.")
    waiting: InboxCounts = Field(description="All that the caller sees, whatever the search and the filters.")
    names: list[str] = Field(description="The effects' names among all that the caller sees.")
    roles: list[str] = Field(description="The roles that those need.")


@routes.get("/inbox", response_model=Inbox)
async def list_inbox(service: ServiceDep, caller: CallerDep, query: Annotated[InboxQuery, Query()]) -> PlainJson:
    """Approvals, doubtful calls, questions, unknown effects and stuck undos. What the caller can decide comes first."""
    if query.cursor is not None and not query.cursor.startswith(f"{query.order}-"):
        raise InvalidInput("cursor: It must be the `next` of an earlier page in the same `order`.")
    by = caller.by
    reading = await _grant(service, caller, "search", limit=query.limit, offset=0)

    def read(tx: Tx) -> tuple[list[Entry], set[str] | None, float]:
        entries = inbox.entries(tx, by, with_metadata=service.auth is not None and OPERATOR not in by.roles)
        seen = [it for it in entries if _is_open_to(reading, it)]
        return seen, None if query.search is None else _matching(tx, by, query.search), tx.now

    seen, matches, now = await service.read(read)
    # A handler may count its calls, so this one is asked only if its answer matters.
    is_own = any(not it.is_opened_by_role for it in seen)
    deciding = await _grant(service, caller, "create_run", **permissions.going_on()) if is_own else None

    def reply() -> PlainJson:
        is_awaited = _awaiting(by, now)
        mine = [is_awaited(it) and _is_open_to(deciding, it) for it in seen]
        found = [
            (_position(it, query.order, is_mine), it, is_mine)
            for it, is_mine in zip(seen, mine, strict=True)
            if query.admits(it) and (is_mine or not query.mine) and (matches is None or it.id in matches)
        ]
        later = [row for row in found if row[0] > (query.cursor or "")]
        page = heapq.nsmallest(query.limit, later, key=lambda row: row[0])
        contents = service.db.read(lambda tx: inbox.contents(tx, [it.id for _, it, _ in page]))
        return PlainJson(
            {
                "items": [_item(it, contents[it.id], at, is_mine) for at, it, is_mine in page if it.id in contents],
                "next": page[-1][0] if len(later) > len(page) else None,
                "found": {"all": len(found), "mine": sum(is_mine for _, _, is_mine in found)},
                "waiting": {"all": len(seen), "mine": sum(mine)},
                "names": sorted({it.name for it in seen if it.name}),
                "roles": sorted({role for it in seen for role in it.roles}),
            }
        )

    return await off_loop(reply)


async def _grant(service: Service, caller: Caller, action: str, /, **value: Any) -> Grant | None:
    """Ask the project's handler once for the whole list. If it refuses, an approver still has their approvals."""
    with suppress(*DENIALS):
        return await permissions.grant(service, caller, action, thread_id=None, **value)
    return None


def _is_open_to(granted: Grant | None, it: Entry) -> bool:
    return it.is_opened_by_role or (granted is not None and granted.fits(it.thread_metadata))


def _awaiting(by: Principal, now: float) -> Callable[[Entry], bool]:
    """Return the test of whether the engine would take this user's answer to something that they see."""
    awaits = cache(partial(approvals.awaits, by))

    def test(it: Entry) -> bool:
        if it.terms is not None:
            return filled(it.expires_at) > now and awaits(it.terms)
        return it.wait_kind == WaitKind.QUESTION or OPERATOR in by.roles

    return test


def _matching(tx: Tx, by: Principal, text: str) -> set[str]:
    in_questions = (it.id for it in inbox.asked(tx, by) if text_search.is_in(text, _question_of(it)))
    return inbox.matching(tx, by, text).union(in_questions)


def _question_of(content: Content) -> Any:
    return content.question and plain_json.plain(CODEC.unpack(content.question))


def _position(it: Entry, order: str, is_mine: bool) -> str:
    return f"{order}-{not is_mine:d}-{_TIMES[order](it):019.6f}-{it.id}-{it.wait_kind}"


def _item(it: Entry, content: Content, position: str, is_mine: bool) -> InboxItem:
    return InboxItem(
        id=it.id,
        kind=it.kind,
        can_decide=is_mine,
        position=position,
        name=it.name,
        summary=content.summary,
        arguments=content.arguments,
        asked=None if content.asked == content.arguments else content.asked,
        why=content.why,
        question=_question_of(content),
        roles=it.roles,
        requester=content.requester,
        run_id=it.run_id,
        created_at=moment(it.created_at),
        expires_at=None if it.expires_at is None else moment(it.expires_at),
    )
