"""The graph's own questions, and their answers. An answer is stored first and delivered by a later leg."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import bindparam, or_, select

from counterfoil.core.errors import Conflict
from counterfoil.core.notice import Notice, NoticeKind, Route
from counterfoil.core.principal import Principal
from counterfoil.core.run import QuestionStatus, WaitKind
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, waits
from counterfoil.store.schema import QuestionRecord, RunRecord, questions
from counterfoil.store.streams import outbox


@dataclass(frozen=True)
class Asked:
    interrupt_id: str
    node: str
    ns: str
    checkpoint_id: str
    value: bytes
    task_id: str | None = None
    position: int = 0
    response_schema: dict[str, Any] | None = None


_OF_RUN = Prepared(
    select(questions)
    .where(questions.c.run_id == bindparam("id"), questions.c.status != QuestionStatus.VOID)
    .order_by(questions.c.created_at, questions.c.node, questions.c.id)
)


def of_run(tx: Tx, run_id: str) -> Sequence[QuestionRecord]:
    return tx.records(QuestionRecord, _OF_RUN, id=run_id)


def expect_of_run(tx: Tx, run_id: str) -> None:
    tx.expect(_OF_RUN, id=run_id)


def raised_as(tx: Tx, thread_id: int, interrupt_id: str) -> Sequence[QuestionRecord]:
    """Return a thread's questions that have this LangGraph interrupt id, which all questions of a task share."""
    return tx.records(
        QuestionRecord,
        select(questions).where(questions.c.thread_id == thread_id, questions.c.interrupt_id == interrupt_id),
    )


def get(tx: Tx, question_id: str) -> QuestionRecord:
    return tx.get(questions, question_id)


def beside(tx: Tx, question: QuestionRecord, *, is_later: bool) -> str | None:
    """Return the id of the question that the same node asked before or after this one, as when it asks again.

    Other tasks of the same step do not count: they are a fan-out, and ask about other things.
    """
    at = questions.c.created_at
    query = select(questions.c.id).filter_by(run_id=question.run_id, node=question.node, ns=question.ns)
    query = query.where(
        or_(questions.c.task_id == question.task_id, questions.c.checkpoint_id != question.checkpoint_id)
    )
    query = query.where(at > question.created_at if is_later else at < question.created_at)
    return next((row.id for row in tx.all(query.order_by(at if is_later else at.desc()).limit(1))), None)


def insert(tx: Tx, run: RunRecord, asked: Asked, answer: bytes | None = None) -> QuestionRecord:
    return tx.insert(
        questions,
        id=runs.new_id(),
        thread_id=run.thread_id,
        run_id=run.id,
        tenant=run.tenant,
        status=QuestionStatus.PENDING if answer is None else QuestionStatus.ANSWERED,
        answer=answer,
        created_at=tx.now,
        **asdict(asked),
    )


def ask(tx: Tx, run: RunRecord, asked: Asked, routes: Mapping[str, Route] | None = None) -> None:
    """Record a question and queue its notices. `routes` saves reading the channels for each of many."""
    question = insert(tx, run, asked)
    _await_answer(tx, question, routes)
    tx.emit(run.thread_id, run.id, "question.asked", question=question.id, node=asked.node)


def _await_answer(tx: Tx, question: QuestionRecord, routes: Mapping[str, Route] | None = None) -> None:
    waits.add(tx, WaitKind.QUESTION, question)
    outbox.add_notice(tx, question.thread_id, Notice(NoticeKind.QUESTION, question.id, question.tenant), routes)


def void(tx: Tx, question: QuestionRecord) -> None:
    tx.update(questions, question.id, status=QuestionStatus.VOID)
    waits.remove(tx, question.id)
    tx.emit(question.thread_id, question.run_id, "question.void", question=question.id)


def require_pending(question: QuestionRecord) -> None:
    if question.status == QuestionStatus.ANSWERED:
        raise Conflict(
            f"Question {question.id} was already answered by {question.answered_by}. "
            "Read the run again for what it is asking now.",
            code="already_answered",
        )
    if question.status == QuestionStatus.VOID:
        raise Conflict(f"Question {question.id} is no longer being asked. Read the run again.", code="question_void")


def answer_if_pending(tx: Tx, seen: QuestionRecord, answer: bytes, by: Principal) -> None:
    tx.lock(seen.thread_id)
    require_pending(get(tx, seen.id))
    tx.update(questions, seen.id, status=QuestionStatus.ANSWERED, answer=answer, answered_by=by.id, refusal=None)
    tx.emit(seen.thread_id, seen.run_id, "question.answered", question=seen.id, by=by.id)
    waits.wake(tx, seen)


def reopen(tx: Tx, question: QuestionRecord, why: str) -> None:
    tx.update(questions, question.id, status=QuestionStatus.PENDING, answer=None, answered_by=None, refusal=why)
    _await_answer(tx, question)
    tx.emit(question.thread_id, question.run_id, "question.reopened", question=question.id, why=why)
