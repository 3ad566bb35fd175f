"""One question, with all that a person needs to answer it or to learn what became of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from langchain_core.tools import BaseTool

from counterfoil.core.run import MOVING, Question, QuestionStatus
from counterfoil.graph.execution import graph_questions
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.runtime import views
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.v1 import permissions
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import questions
from counterfoil.store.runs import queries, runs
from counterfoil.store.runs.queries import QuestionDetails
from counterfoil.store.schema import RunRecord
from counterfoil.store.streams import events

routes = router("v1", "/v1")

Cause = Literal["answered", "cancelled", "superseded", "forked", "run_failed", "withdrawn"]

_CLOSING = ("question.answered", "question.void")
_CAUSES: dict[str | None, Cause] = {"superseded": "superseded", "interrupt": "superseded", "forked": "forked"}


@dataclass(frozen=True)
class Closing:
    cause: Cause
    by: str | None
    at: datetime


@dataclass(frozen=True)
class QuestionInFull(Question):
    """A question with how it closed, and with those that its node asked just before and after it."""

    is_breakpoint: bool
    is_run_moving: bool
    closing: Closing | None
    earlier: Question | None
    later: Question | None
    tool_schemas: dict[str, dict[str, Any]]


@routes.get("/questions/{id}", response_model=QuestionInFull)
async def get_question(service: ServiceDep, caller: CallerDep, id: Name) -> PlainJson:
    """`tool_schemas` has the arguments of the tools that LangChain's approval middleware asks about."""
    await permissions.record(service, caller, "read", QuestionDetails, id)

    def read(tx: Tx) -> tuple[QuestionDetails, RunRecord, dict[str, Any]]:
        row = queries.get(tx, QuestionDetails, id)
        near = {"earlier": questions.beside(tx, row, is_later=False), "later": questions.beside(tx, row, is_later=True)}
        shown = {name: it and views.question_of(queries.get(tx, QuestionDetails, it)) for name, it in near.items()}
        return row, runs.get(tx, row.run_id), {"closing": _closing(tx, row), **shown}

    row, run, found = await service.read(read)
    question, schemas = views.question_of(row), {}
    if row.status == QuestionStatus.PENDING and graph_questions.is_about_actions(row):
        await service.make_graph_of(run.id)
        if loaded := service.graphs.of(run):
            schemas = await off_loop(lambda: dict(_tool_schemas(loaded, question.value["action_requests"])))
    found |= {"is_breakpoint": row.task_id is None, "is_run_moving": run.status in MOVING, "tool_schemas": schemas}
    return PlainJson(QuestionInFull(**vars(question), **found))


def _closing(tx: Tx, row: QuestionDetails) -> Closing | None:
    if row.status == QuestionStatus.PENDING:
        return None
    story = events.of_kinds(tx, row.thread_id, row.run_id, (*_CLOSING, "run.cancelled", "run.failed"))
    last = next((it for it in reversed(story) if it.data.get("question") == row.id), None)
    if last is None:  # It was imported with its answer.
        return None
    if row.status == QuestionStatus.ANSWERED:
        return Closing("answered", row.answered_by, last.at)
    # A run's end voids its questions in its own transaction, whose events all have one time.
    end = next((it for it in story if it.at == last.at and it.kind not in _CLOSING), last)
    if end.kind == "run.cancelled":
        return Closing(_CAUSES.get(end.data.get("why"), "cancelled"), end.data.get("by"), last.at)
    return Closing("run_failed" if end.kind == "run.failed" else "withdrawn", None, last.at)


def _tool_schemas(loaded: LoadedGraph, requests: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each requested tool's schema. A name that two subgraphs give to different tools has none."""
    for name in {it.get("name") for it in requests if isinstance(it, dict)} if isinstance(requests, list) else ():
        with suppress(Exception):  # An argument's type may have no JSON form.
            first, *others = (_arguments_of(tool) for tool in loaded.tools() if tool.name == name)
            if all(it == first for it in others):
                yield str(name), first


def _arguments_of(tool: BaseTool) -> dict[str, Any]:
    schema: Any = tool.tool_call_schema
    return dict(schema if isinstance(schema, dict) else schema.model_json_schema())
