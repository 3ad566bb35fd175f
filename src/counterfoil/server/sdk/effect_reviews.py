"""Holds a bare resume to the rule of approvals, where it answers the graph's own question about an effect.

A project that has moved keeps LangChain's approval middleware, or its questions for Agent Inbox, before a tool that is
now an effect. To the person that is an approval, so a stale page must not give it. Other questions are answered as on
LangGraph's server.
"""

from typing import Any

from counterfoil.gate.declare import catalog
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.streaming import sdk_json
from counterfoil.runtime.declared import described
from counterfoil.server.sdk import bare_resumes, resume_values
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import questions
from counterfoil.store.runs import pauses
from counterfoil.store.runs.pauses import History
from counterfoil.store.schema import QuestionRecord, RunRecord, ThreadRecord

Action = dict[str, Any]
"""An action as Agent Inbox echoes it, with `action` and `args`."""


def require_sole(
    tx: Tx, graph: LoadedGraph, run: RunRecord, thread: ThreadRecord, at: str | None, answered: str, value: Any
) -> None:
    """Raise `Conflict` if the question `answered` reviews an effect, and the value could be for another pause."""
    question = questions.get(tx, answered)
    shown = _actions_in(_asked(question))
    if not _has_effect(graph, {it["action"] for it in shown}):
        return
    if why := _doubt(pauses.history(tx, thread, run, at), question, shown, value):
        raise bare_resumes.undecided(why)


def _has_effect(graph: LoadedGraph, names: set[str]) -> bool:
    """Return whether one of the names is that of an effect, or of a tool that is seen to call one."""
    tools = (described(tool) for tool in graph.tools() if tool.name in names)
    return any(it.name in names for it in catalog.declared()) or any(it.effects for it in tools)


def _doubt(history: History, question: QuestionRecord, shown: list[Action], value: Any) -> str | None:
    if not history.is_whole:
        return bare_resumes.NOT_ON_RECORD
    others = [it for it in history.questions if it.id != question.id]
    given = resume_values.decisions_in(value)
    echoes = [it.echo for it in given if it.echo is not None]
    if not echoes or len(echoes) < len(given):
        return bare_resumes.SEVERAL_PAUSES if others or history.approvals or history.streamed - {question.id} else None
    if not all(_is_among(echo, shown) for echo in echoes):
        return "The action that it carries is not the one that the thread asks about."
    return bare_resumes.SEVERAL_PAUSES if any(_may_show(it, echo) for it in others for echo in echoes) else None


def _asked(question: QuestionRecord) -> Any:
    return sdk_json.plain(CODEC.unpack(question.value))


def _actions_in(asked: Any) -> list[Action]:
    match asked:
        case {"action_requests": [*requests]}:
            named = (it for it in requests if isinstance(it, dict) and isinstance(it.get("name"), str))
            return [{"action": it["name"], "args": it.get("args")} for it in named]
        case {"action_request": {"action": str(name)} as request}:
            return [{"action": name, "args": request.get("args")}]
        case [*parts]:
            return [action for part in parts for action in _actions_in(part)]
    return []


def _is_among(echo: Action, shown: list[Action]) -> bool:
    return {"action": echo.get("action"), "args": echo.get("args")} in shown


def _may_show(question: QuestionRecord, echo: Action) -> bool:
    """Return whether a question shows this action. In a shape that is not known, any mention of its name counts."""
    shown = _actions_in(asked := _asked(question))
    return _is_among(echo, shown) if shown else str(echo.get("action")) in repr(asked)
