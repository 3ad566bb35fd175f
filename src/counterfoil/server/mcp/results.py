"""Runs and refusals as the results of tools."""

import json
from typing import Any, Literal

from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, Field

from counterfoil.core.effect import HOLDS_KEY, EffectStatus
from counterfoil.core.errors import Problem
from counterfoil.core.run import MOVING, Run, RunStatus, WaitKind
from counterfoil.graph.streaming import plain_json as values
from counterfoil.mcp import wire


class Wait(BaseModel):
    kind: Literal["approval", "question", "unknown_outcome", "accepted_effect", "timer", "signal"]
    id: str
    details: dict[str, Any]


class State(BaseModel):
    run_id: str
    thread: str
    status: RunStatus
    output: Any = Field(description="The graph's output, once the run has succeeded.")
    waiting_for: list[Wait] = Field(description="What has to be settled elsewhere before the run goes on.")
    next: str | None = Field(default=None, description="What to do, if the run has not ended.")


def _waits(run: Run) -> list[Wait]:
    def wait(kind: Any, it: Any, **details: Any) -> Wait:
        return Wait(kind=kind, id=it.id, details=values.plain(details))

    unknown = (it for it in run.effects if it.status == EffectStatus.UNKNOWN)
    accepted = {it.id: it for it in run.effects if it.status == EffectStatus.ACCEPTED}
    return [
        *(
            wait(
                "approval",
                it,
                effect=it.effect,
                arguments=it.arguments,
                roles=it.roles,
                why=it.why,
                doubtful=it.doubtful,
            )
            for it in run.approvals
        ),
        *(wait("question", it, value=it.value) for it in run.questions),
        *(wait("unknown_outcome", it, effect=it.name, arguments=it.arguments) for it in unknown),
        *(
            wait("accepted_effect", it, effect=it.name, arguments=accepted[it.id].arguments, until=it.until)
            for it in run.waits
            if it.id in accepted
        ),
        *(wait("timer", it, until=it.until) for it in run.waits if it.kind == WaitKind.TIMER),
        *(wait("signal", it, name=it.name, until=it.until) for it in run.waits if it.kind == WaitKind.SIGNAL),
    ]


def of_run(run: Run, asking_tool: str) -> CallToolResult:
    """Return a run as a tool's result. If it failed after an effect, our client must not let a model start another."""
    state = State(
        run_id=run.id,
        thread=run.thread,
        status=run.status,
        output=values.plain(run.output) if run.status == RunStatus.SUCCEEDED else None,
        waiting_for=_waits(run) if run.status == RunStatus.WAITING else [],
    ).model_dump(mode="json")
    if run.status in (RunStatus.FAILED, RunStatus.CANCELLED):
        problem = run.error or Problem("cancelled", "The run was cancelled.")
        has_acted = any(effect.status in HOLDS_KEY for effect in run.effects)
        meta = {wire.OUTCOME: {"status": "unknown", "code": problem.code}} if has_acted else None
        return _result({**state, "error": {"code": problem.code, "message": problem.message}}, is_error=True, meta=meta)
    if run.status != RunStatus.SUCCEEDED:
        why = "is still under way" if run.status in MOVING else "waits for something that no tool can give"
        state["next"] = f"The run {why}. Do not start it again: ask {asking_tool} about it later."
    return _result(state)


def of_refusal(code: str, message: str, status: wire.Status | None) -> CallToolResult:
    meta = {wire.OUTCOME: {"status": status, "code": code}} if status else None
    return _result({"error": {"code": code, "message": message}}, is_error=True, meta=meta)


def _result(data: dict[str, Any], *, is_error: bool = False, meta: dict[str, Any] | None = None) -> CallToolResult:
    text = TextContent(text=json.dumps(data, ensure_ascii=False))
    return CallToolResult(content=[text], structured_content=data, is_error=is_error, _meta=meta)
