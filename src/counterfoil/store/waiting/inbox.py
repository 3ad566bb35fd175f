"""The waits that need a person: approvals, doubtful calls, questions, unknown effects and stuck undos.

Who may decide each is the engine's rule, which SQL does not repeat. So `entries` reads a few plain columns of all that
a caller sees, and `contents` reads the encrypted ones for a single page.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from itertools import groupby
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Text, and_, case, cast, func, null, or_, select, type_coerce

from counterfoil.core.approval import Doubt
from counterfoil.core.budget import RAISE_BUDGET
from counterfoil.core.principal import Principal
from counterfoil.core.run import WaitKind
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries, text_search
from counterfoil.store.schema import approvals, effects, questions, runs, threads, waits


class InboxKind(StrEnum):
    APPROVAL = "approval"
    DOUBTFUL = "doubtful"
    QUESTION = "question"
    EFFECT = "effect"
    STUCK = "stuck"


@dataclass(frozen=True, eq=False)
class SharedTerms:
    """Who decides an approval. Entries with equal terms share one of these, so a rule is applied to it once."""

    roles: list[str]
    approved_by: list[str]
    requester: str
    self_approval: bool
    doubt: Doubt | None


@dataclass(slots=True)
class Entry:
    """What places a wait in a caller's inbox. Only an approval has `expires_at` and `terms`."""

    id: str
    wait_kind: WaitKind
    name: str | None
    run_id: str
    created_at: float
    thread_metadata: dict[str, Any] | None
    is_opened_by_role: bool | None
    expires_at: float | None
    terms: SharedTerms | None

    @property
    def roles(self) -> list[str]:
        return self.terms.roles if self.terms else []

    @property
    def kind(self) -> InboxKind:
        return InboxKind.DOUBTFUL if self.terms and self.terms.doubt else _KINDS[self.wait_kind]


@dataclass(frozen=True)
class Content:
    id: str
    requester: str
    summary: str | None
    arguments: dict[str, Any] | None
    asked: dict[str, Any] | None
    why: str | None
    question: bytes | None


_KINDS = {
    WaitKind.APPROVAL: InboxKind.APPROVAL,
    WaitKind.QUESTION: InboxKind.QUESTION,
    WaitKind.UNKNOWN_EFFECT: InboxKind.EFFECT,
    WaitKind.STUCK_UNDO: InboxKind.STUCK,
}
# The kind of record that each opens, which says who sees it.
_RECORDS = {kind: "effect" if kind == WaitKind.STUCK_UNDO else kind.value for kind in _KINDS}
_SUBJECTS = (
    waits.outerjoin(approvals, approvals.c.id == waits.c.subject_id)
    .outerjoin(effects, effects.c.id == func.coalesce(approvals.c.effect_id, waits.c.subject_id))
    .join(threads, threads.c.id == func.coalesce(effects.c.thread_id, waits.c.thread_id))
)
_ID = waits.c.subject_id.label("id")
_NAME = case((approvals.c.budget.is_not(None), RAISE_BUDGET), else_=effects.c.name).label("name")
_TERMS = (
    *(type_coerce(it, Text) for it in approvals.c["roles", "approved_by"]),
    *approvals.c["requester", "self_approval", "doubt"],
)
_CONTENTS = (
    select(_ID, runs.c.requester, effects.c.summary)
    .add_columns(func.coalesce(effects.c.arguments, approvals.c.budget).label("arguments"), effects.c.asked)
    .add_columns(approvals.c.why, questions.c.value.label("question"))
    .select_from(_SUBJECTS)
    .join(runs, runs.c.id == waits.c.run_id)
    .outerjoin(questions, questions.c.id == waits.c.subject_id)
)
_SUMS = (
    select(
        *waits.c["tenant", "kind"],
        func.count(),
        func.sum(cast(waits.c.created_at * 1000, BigInteger)),
        func.sum(func.length(type_coerce(approvals.c.approved_by, Text))),
        func.sum(effects.c.attempts),
    )
    .select_from(_SUBJECTS)
    .group_by(*waits.c["tenant", "kind"])
    .order_by(*waits.c["tenant", "kind"])
)


def _seen_by(by: Principal) -> ColumnElement[bool]:
    each = (and_(waits.c.kind == kind, queries.visible(record, by)) for kind, record in _RECORDS.items())
    return and_(waits.c.tenant == by.tenant, waits.c.kind.in_(_KINDS), or_(*each))


def entries(tx: Tx, by: Principal, *, with_metadata: bool) -> list[Entry]:
    """Return all that the caller sees, in no order. A thread's metadata is large, so it is read only if asked for."""
    metadata = threads.c.metadata if with_metadata else null()
    is_opened = case((approvals.c.id.is_(None), queries.has_opened_approval(by)), else_=queries.opened_by_roles(by))
    own = _ID, waits.c.kind, _NAME, waits.c.run_id, waits.c.created_at, metadata, is_opened, approvals.c.expires_at
    rows = tx.all(select(*own, *_TERMS).select_from(_SUBJECTS).where(_seen_by(by)))

    @cache
    def terms(roles: str | None, approved_by: str, *rest: Any) -> SharedTerms | None:
        return None if roles is None else SharedTerms(json.loads(roles), json.loads(approved_by), *rest)

    return [Entry(*row[: len(own)], terms=terms(*row[len(own) :])) for row in rows]  # type: ignore[misc]


def contents(tx: Tx, ids: Collection[str]) -> dict[str, Content]:
    """Return what there is to show of these waits. The caller must have had the ids from `entries`."""
    query = _CONTENTS.where(waits.c.subject_id.in_(ids), waits.c.kind.in_(_KINDS))
    return {row.id: row for row in tx.records(Content, query)}


def matching(tx: Tx, by: Principal, text: str) -> set[str]:
    """Return the ids of the waits that have `text`, leaving aside what a question asks."""
    listing = _CONTENTS.add_columns(_NAME, waits.c.run_id, threads.c.name.label("thread")).where(_seen_by(by))
    return set(text_search.matching(tx, "wait", listing, text, limit=None))


def asked(tx: Tx, by: Principal) -> list[Content]:
    """Return the questions that the caller sees."""
    return tx.records(Content, _CONTENTS.where(_seen_by(by), waits.c.kind == WaitKind.QUESTION))


def fingerprint(tx: Tx, by: Principal) -> list[tuple[Any, ...]]:
    """Return a few sums that change when an item comes, goes, gets a signature or is sent again."""
    return [tuple(row) for row in tx.all(_SUMS.where(_seen_by(by)))]


def fingerprints(tx: Tx, tenants: Sequence[str]) -> dict[str, object]:
    """Return the same for whole tenants."""
    rows = tx.all(_SUMS.where(waits.c.tenant.in_(tenants), waits.c.kind.in_(_KINDS)))
    return {tenant: list(map(tuple, its)) for tenant, its in groupby(rows, lambda row: row.tenant)}
