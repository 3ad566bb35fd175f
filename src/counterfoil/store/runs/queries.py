"""Finding runs, effects, approvals and questions for a caller, within the caller's tenant."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from sqlalchemy import ColumnElement, Select, Table, and_, bindparam, case, exists, func, or_, select, true, tuple_

from counterfoil.core.approval import STANDING, ApprovalStatus
from counterfoil.core.budget import RAISE_BUDGET
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.ids import is_whole
from counterfoil.core.principal import OPERATOR, Principal, reads_whole_ledger
from counterfoil.core.run import LIVE, QuestionStatus, WaitKind
from counterfoil.core.vouching import VOUCH_REQUESTERS, folded, vouched_roles
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs as run_store
from counterfoil.store.runs.text_search import matching
from counterfoil.store.runs.waits import DETAILS, WaitDetails, details_of_run
from counterfoil.store.schema import (
    ApprovalRecord,
    EffectRecord,
    QuestionRecord,
    RunRecord,
    ThreadRecord,
    approvals,
    calls,
    checkpoints,
    deciders,
    effects,
    questions,
    runs,
    status_in,
    threads,
    waits,
)


@dataclass(frozen=True)
class InThread:
    """The fields on which a caller's rights over a record depend."""

    noun: ClassVar[str]

    id: str
    tenant: str
    thread_id: int
    created_at: float
    thread: str
    starter: str
    thread_metadata: dict[str, Any] | None


@dataclass(frozen=True)
class RunDetails(RunRecord, InThread):
    noun = "run"


@dataclass(frozen=True)
class QuestionDetails(QuestionRecord, InThread):
    noun = "question"


@dataclass(frozen=True)
class EffectDetails(EffectRecord, InThread):
    noun = "effect"

    approved_by: list[str] | None
    decisions: list[dict[str, Any]] | None


@dataclass(frozen=True)
class RunEffect(EffectDetails):
    is_asked_for: bool
    """False if the run only met its key, with other arguments."""


@dataclass(frozen=True)
class ApprovalDetails(ApprovalRecord, InThread):
    """An approval with its effect's fields, or with those of the limit that it would raise."""

    noun = "approval"

    policy_hash: str
    same_as: str | None
    name: str
    arguments: dict[str, Any]
    asked: dict[str, Any] | None
    summary: str | None
    node: str
    path: str


@dataclass(frozen=True)
class ListedWait(WaitDetails):
    id: str
    """Its subject's and its run's together, since several runs can wait for one effect."""
    thread_metadata: dict[str, Any] | None


R = TypeVar("R", bound=InThread)
KINDS: dict[str, type[InThread]] = {
    kind.noun: kind for kind in (RunDetails, ApprovalDetails, EffectDetails, QuestionDetails)
}

_TABLES: dict[str, Table] = {"run": runs, "approval": approvals, "effect": effects, "question": questions}
_OWNER = (threads.c.name.label("thread"), threads.c.starter, threads.c.metadata.label("thread_metadata"))
_WITHOUT_EFFECT = {"name": RAISE_BUDGET, "node": "", "path": ""}
_SHOWN = (
    func.coalesce(approvals.c.former_arguments, effects.c.arguments, approvals.c.budget).label("arguments"),
    case((approvals.c.former_arguments.is_(None), effects.c.summary), else_=approvals.c.former_summary).label(
        "summary"
    ),
    effects.c.asked,
)
_OF_ITS_APPROVAL = [
    select(column)
    .where(approvals.c.effect_id == effects.c.id, status_in(approvals, (*STANDING, ApprovalStatus.USED)))
    .scalar_subquery()
    .label(column.name)
    for column in approvals.c["approved_by", "decisions"]
]
_SELECTS: dict[str, Select[Any]] = {
    "run": select(runs, *_OWNER).join_from(runs, threads),
    "effect": select(effects, *_OWNER, *_OF_ITS_APPROVAL).join_from(effects, threads),
    "question": select(questions, *_OWNER).join_from(questions, threads),
    "approval": select(approvals, *_OWNER, runs.c.policy_hash, effects.c.same_as, *_SHOWN)
    .add_columns(*(func.coalesce(effects.c[name], other).label(name) for name, other in _WITHOUT_EFFECT.items()))
    .join_from(approvals, threads)
    .join(runs, runs.c.id == approvals.c.run_id)
    .outerjoin(effects, effects.c.id == approvals.c.effect_id),
}
_BY_ID = {kind: Prepared(query.where(_TABLES[kind].c.id == bindparam("id"))) for kind, query in _SELECTS.items()}
# The inbox: the status in which each kind waits for a person. Its noun is also its `WaitKind`.
AWAITING: dict[type[InThread], str] = {
    ApprovalDetails: ApprovalStatus.PENDING,
    QuestionDetails: QuestionStatus.PENDING,
    EffectDetails: EffectStatus.UNKNOWN,
}


def selection(kind: type[InThread]) -> Select[Any]:
    """Return the query for every record of a kind, in all tenants."""
    return _SELECTS[kind.noun]


def get(tx: Tx, kind: type[R], id: str) -> R:
    """Return a record without checking its tenant. Use this only for ids that came from the database."""
    if (row := tx.record(kind, _BY_ID[kind.noun], id=id)) is None:  # Retention has removed it since.
        raise NotFound(f"The {kind.noun} is no longer on record.")
    return row


def find(tx: Tx, kind: type[R], id: object, by: Principal) -> R:
    if not isinstance(id, str):
        raise InvalidInput(f"The {kind.noun}'s id must be text, such as `{kind.noun}.id`. Got a {type(id).__name__}.")
    row = tx.record(kind, _BY_ID[kind.noun], id=id) if is_whole(id) else None
    if row is None or row.tenant != by.tenant:
        raise NotFound(f"There is no {kind.noun} {id!r:.80}. Check the id, the tenant and the database.")
    return row


def find_own(tx: Tx, kind: type[R], id: object, by: Principal) -> R:
    row = find(tx, kind, id, by)
    run_store.require_access(by, tx.get(threads, row.thread_id))
    return row


def thread(tx: Tx, name: str, by: Principal) -> ThreadRecord:
    row = run_store.find_thread(tx, by.tenant, name)
    if row is None:
        raise NotFound(f"There is no thread {name!r}. Check the name, the tenant and the database.")
    run_store.require_access(by, row)
    return row


def listing(
    tx: Tx,
    kind: type[R],
    by: Principal,
    *,
    status: str | None,
    thread: str | None,
    limit: int,
    after: tuple[float, str] | None = None,
    prefix: str | None = None,
    search: str | None = None,
    graph: str | None = None,
    since: float | None = None,
    time_from: float | None = None,
    time_before: float | None = None,
    decided_by: str | None = None,
) -> Sequence[R]:
    """Return the records that the caller owns or may decide, newest first. `after` is a row's time and id.

    With `decided_by`, a row's time is that of this person's decision.
    """
    table = _TABLES[kind.noun]
    query, index = _SELECTS[kind.noun].where(visible(kind.noun, by)), table
    if status is not None and status == AWAITING.get(kind):
        query, index = query.join(waits, waits.c.subject_id == table.c.id).where(waits.c.kind == kind.noun), waits
    elif status is not None:
        query = query.where(status_in(table, [status]))
    time = index.c.created_at
    if decided_by is not None:
        query = query.join(deciders, deciders.c.approval_id == table.c.id)
        query, index, time = query.where(deciders.c.person == folded(decided_by)), deciders, deciders.c.decided_at
    if thread is not None and (live := run_store.find_thread(tx, by.tenant, thread)):
        query = query.where(table.c.thread_id == live.id, table.c.tenant.concat("") == by.tenant)  # Not its stubs.
    else:  # A deleted thread's rows stay on record, and are found the slow way.
        query = query.where(index.c.tenant == by.tenant, true() if thread is None else threads.c.name == thread)
    if graph is not None:
        query = query.where(runs.c.graph == graph)
    if since is not None:
        query = query.where(table.c.updated_at >= since)
    if time_from is not None:
        query = query.where(time >= time_from)
    if time_before is not None:
        query = query.where(time < time_before)
    if after is not None:
        at, id = after
        query = query.where(time <= at, or_(time < at, table.c.id > id))
    if prefix is not None:
        query = query.where(table.c.id.startswith(prefix, autoescape=True))
    query = query.order_by(time.desc(), table.c.id)
    if search is not None:
        query = query.where(table.c.id.in_(matching(tx, kind.noun, query, search, limit)))
    return tx.records(kind, query.limit(limit))


def list_waits(
    tx: Tx, by: Principal, *, kind: str | None, thread: str | None, limit: int, after: tuple[float, str] | None = None
) -> Sequence[ListedWait]:
    """Return the waits of the caller's threads, newest first. `after` is a row's time and id."""
    key, id = waits.c["subject_id", "run_id"], waits.c.subject_id.concat(waits.c.run_id)
    order = waits.c.created_at.desc(), id
    page = select(*key).join_from(waits, threads).where(visible("wait", by))
    if kind is not None:
        page = page.where(waits.c.kind == kind)
    if thread is not None and (live := run_store.find_thread(tx, by.tenant, thread)):
        page = page.where(waits.c.run_id.in_(select(runs.c.id).where(runs.c.thread_id == live.id)))
    else:  # What outlasts a deleted thread is found the slow way.
        page = page.where(waits.c.tenant == by.tenant, true() if thread is None else threads.c.name == thread)
    if after is not None:
        page = page.where(waits.c.created_at <= after[0], or_(waits.c.created_at < after[0], id > after[1]))
    # The page is chosen first, so that a tenant's many timers are not each joined to their subject.
    query = DETAILS.where(tuple_(*key).in_(page.order_by(*order).limit(limit).correlate(None))).order_by(*order)
    return tx.records(ListedWait, query.add_columns(id.label("id"), threads.c.metadata.label("thread_metadata")))


def visible(kind: str, by: Principal) -> ColumnElement[bool]:
    if OPERATOR in by.roles or (kind in ("approval", "effect") and reads_whole_ledger(by)):
        return true()
    own = threads.c.starter == by.id
    if kind == "effect" and by.roles:
        return or_(own, has_opened_approval(by))
    return or_(own, opened_by_roles(by)) if kind == "approval" else own


def has_opened_approval(by: Principal) -> ColumnElement[bool]:
    """Match the effects that the user's roles open in anyone's thread."""
    its_own = approvals.c.run_id == effects.c.run_id, approvals.c.effect_id == effects.c.id
    return exists().where(*its_own, opened_by_roles(by)).correlate(effects)


def opened_effects(tx: Tx, by: Principal, ids: Collection[str]) -> set[str]:
    """Return those of these effects that the user's roles open in anyone's thread."""
    return {row.id for row in tx.all(select(effects.c.id).where(effects.c.id.in_(ids), has_opened_approval(by)))}


def opened_by_roles(by: Principal) -> ColumnElement[bool]:
    """Match the approvals that the user's roles open in anyone's thread, as `approver_view.is_theirs` does."""
    vouched, has_no_role = vouched_roles(by), approvals.c.role.is_(None)
    opened: list[ColumnElement[bool]] = [approvals.c.role.in_(by.roles | vouched)]
    if OPERATOR in vouched:
        opened += [has_no_role, approvals.c.doubt.is_not(None)]
    if VOUCH_REQUESTERS in by.roles:
        opened.append(has_no_role & approvals.c.doubt.is_(None))
    return or_(*opened)


def _pending(kind: str, status: str) -> Select[Any]:
    table = _TABLES[kind]
    ours = and_(table.c.run_id == bindparam("id"), table.c.status == status)
    return _SELECTS[kind].where(ours).order_by(table.c.created_at, table.c.id)


_PENDING_APPROVALS = Prepared(_pending("approval", ApprovalStatus.PENDING))
_PENDING_QUESTIONS = Prepared(_pending("question", QuestionStatus.PENDING))
ASKS_FOR_IT = and_(~calls.c.conflict, or_(calls.c.reworded.is_not(True), calls.c.thread_id == effects.c.thread_id))
"""Whether a call asked for its effect, and did not only meet its key."""
_ASKED_FOR = exists().where(calls.c.run_id == bindparam("id"), calls.c.effect_id == effects.c.id, ASKS_FOR_IT)
_EFFECTS = Prepared(
    _SELECTS["effect"]
    .add_columns(or_(effects.c.run_id == bindparam("id"), _ASKED_FOR).label("is_asked_for"))
    .where(
        effects.c.id.in_(
            select(calls.c.effect_id)
            .where(calls.c.run_id == bindparam("id"))
            .union_all(select(effects.c.id).where(effects.c.run_id == bindparam("id")).correlate(None))
        )
    )
    .order_by(effects.c.created_at, effects.c.id)
)


def pending_approvals(tx: Tx, run_id: str) -> Sequence[ApprovalDetails]:
    return tx.records(ApprovalDetails, _PENDING_APPROVALS, id=run_id)


def approvals_of(tx: Tx, run_id: str) -> Sequence[ApprovalRecord]:
    """Return every approval that a run has asked for."""
    return tx.records(ApprovalRecord, select(approvals).where(approvals.c.run_id == run_id))


def needs_role_of(tx: Tx, by: Principal, run_id: str, effect_id: str | None = None) -> bool:
    """Return whether any approval of a run, or of one of its effects, is opened by one of the user's roles."""
    query = select(approvals.c.id).where(approvals.c.run_id == run_id, opened_by_roles(by)).limit(1)
    return tx.first(query if effect_id is None else query.where(approvals.c.effect_id == effect_id)) is not None


def paths_of_calls(tx: Tx, thread_id: int) -> list[str]:
    """Return the namespace of each task of a thread that has called an effect."""
    return [row.path for row in tx.all(select(calls.c.path).where(calls.c.thread_id == thread_id).distinct())]


def pending_questions(tx: Tx, run_id: str) -> Sequence[QuestionDetails]:
    return tx.records(QuestionDetails, _PENDING_QUESTIONS, id=run_id)


def shown_at(tx: Tx, kind: type[R], thread_id: int, checkpoint_ids: Collection[str]) -> Sequence[R]:
    """Return the approvals or questions for which the thread has ever waited at these checkpoints."""
    table = _TABLES[kind.noun]
    query = _SELECTS[kind.noun].where(table.c.thread_id == thread_id, table.c.shown_at.in_(checkpoint_ids))
    return tx.records(kind, query.order_by(table.c.created_at, table.c.id))


def ever_shown(tx: Tx, kind: type[R], thread_ids: Collection[int], run_id: str, at: str | None) -> Sequence[R]:
    """Return these threads' approvals or questions. With `at`, those shown there, and the run's that note no place."""
    table = _TABLES[kind.noun]
    query = _SELECTS[kind.noun].where(table.c.thread_id.in_(thread_ids))
    if at is not None:
        query = query.where(or_(table.c.shown_at == at, and_(table.c.shown_at.is_(None), table.c.run_id == run_id)))
    return tx.records(kind, query)


def in_thread(tx: Tx, kind: type[R], thread_id: int, id: str) -> R | None:
    row = tx.record(kind, _BY_ID[kind.noun], id=id)
    return row if row is not None and row.thread_id == thread_id else None


def effects_of(tx: Tx, run_id: str) -> Sequence[RunEffect]:
    """Return the effects that the run proposed, and those of other runs that answered its calls."""
    return tx.records(RunEffect, _EFFECTS, id=run_id)


def ids_starting_with(tx: Tx, kind: str, prefix: str, tenant: str, limit: int) -> list[str]:
    """Return a tenant's ids of one kind that begin with `prefix`. For threads, return names."""
    if kind == "checkpoint":
        column = checkpoints.c.id
        query = select(column).join(threads).where(threads.c.tenant == tenant, checkpoints.c.ns == "")
    else:
        table = threads if kind == "thread" else _TABLES[kind]
        column = threads.c.name if kind == "thread" else table.c.id
        query = select(column).where(table.c.tenant == tenant).distinct()
    rows = tx.all(query.where(column.startswith(prefix, autoescape=True)).order_by(column).limit(limit))
    return [row[0] for row in rows if row[0].startswith(prefix)]  # SQLite's LIKE ignores case.


def graphs_of(tx: Tx, tenant: str) -> list[str]:
    return sorted(row.graph for row in tx.all(select(runs.c.graph).where(runs.c.tenant == tenant).distinct()))


@dataclass(frozen=True)
class RunRows:
    """A run with its effects and what it waits for, read at one moment."""

    run: RunDetails
    approvals: Sequence[ApprovalDetails]
    questions: Sequence[QuestionDetails]
    waits: Sequence[WaitDetails]
    effects: Sequence[RunEffect]

    @classmethod
    def read(cls, tx: Tx, run_id: str) -> "RunRows":
        tx.expect(_EFFECTS, id=run_id)
        run, effects = get(tx, RunDetails, run_id), effects_of(tx, run_id)
        awaited = details_of_run(tx, run_id) if run.status in LIVE or run.undoing or run.has_undone else ()
        awaited = [wait for wait in awaited if run.status in LIVE or wait.kind == WaitKind.STUCK_UNDO]
        kinds = {wait.kind for wait in awaited}
        return cls(
            run,
            pending_approvals(tx, run_id) if WaitKind.APPROVAL in kinds else (),
            pending_questions(tx, run_id) if WaitKind.QUESTION in kinds else (),
            awaited,
            effects,
        )
