"""Calls that move a run. Each returns the run as it stands or, with `wait`, at its next stop."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Header
from pydantic import BaseModel, ConfigDict, Field

from counterfoil.core import limits, vouching
from counterfoil.core.approval import Answer as ApprovalAnswer
from counterfoil.core.effect import Applied, Declined, NeverApplied
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.run import Run
from counterfoil.engine import approver_view, decisions
from counterfoil.engine.undoing import requests as undoing
from counterfoil.graph.loading.run_config import Settings
from counterfoil.runtime import run_requests
from counterfoil.runtime.state import thread_state
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import DENIALS
from counterfoil.server.http.routing import CallerDep, Name, PlainJson, ServiceDep, router
from counterfoil.server.runs import assistants, run_request
from counterfoil.server.sdk.requests import Config
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import thread_search
from counterfoil.store.runs.queries import ApprovalDetails, QuestionDetails, RunDetails
from counterfoil.store.schema import filled
from counterfoil.store.streams import events

routes, starts, forks = (router("v1", "/v1") for _ in range(3))


class Move(BaseModel):
    model_config = ConfigDict(extra="forbid")

    wait: bool = False


class StartConfig(Config):
    model_config = ConfigDict(extra="forbid")


class RunRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: Any
    graph: Name | None = Field(None, description="Needed only if the project has several.")
    thread: Name | None = None
    context: dict[str, Any] | None = None
    config: StartConfig = StartConfig()
    supersede: bool = False
    last_run: Name | None = Field(default=None, description="The thread's last run, as you saw it. A newer is a 409.")
    durability: Literal["async", "sync"] = "async"


class Start(RunRequest, Move):
    follow: bool = Field(default=False, description="Keep its first tokens, for a client that will follow its thread.")


class Fork(Move):
    thread: Name
    checkpoint: Name
    update: Any = None
    as_node: Name | None = None
    last_run: Name | None = Field(None, description="The thread's last run, as you saw it. If it has a newer, a 409.")


class Retry(Move):
    attempt: int | None = Field(
        default=None, ge=1, strict=True, description="The run's `attempts`, as you saw it. If it has more now, a 409."
    )


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: Name
    roles: list[Name] = Field(default=[], max_length=limits.PAGE, description="Each needs the caller's `vouch:ROLE`.")


class Reasons(BaseModel):
    on_behalf_of: Person | None = Field(default=None, description="Who decided, if the caller only passes it on.")
    reason: str | None = Field(default=None, max_length=limits.REASON_LENGTH)
    rest_of_node: bool = Field(
        default=False, description="For a doubtful call: the answer also covers the rest of its node."
    )


class Decision(Reasons, Move):
    pass


class Consent(Reasons):
    arguments: dict[str, Any] | None = Field(default=None, description="New values for those that are `editable`.")


class Approving(Consent, Move):
    pass


class SameAs(Reasons):
    effect: Name | None = Field(default=None, description="An id in `already_sent`. Needed only if it has several.")


class SameDecision(SameAs, Move):
    pass


class CancelTerms(BaseModel):
    undo: bool = Field(default=False, description="Also undo its effects.")
    plan: Name | None = Field(default=None, description="The `id` of the undo's plan. If it has changed, a 409.")


class Cancellation(CancelTerms, Move):
    pass


class Answer(Move):
    value: Any = None


class Finding(BaseModel):
    reason: str | None = Field(default=None, max_length=limits.REASON_LENGTH)
    outcome: Literal["applied", "never_applied", "declined"]
    attempt: int | None = Field(
        None,
        ge=1,
        strict=True,
        description="The effect's `attempts`, as you saw it. If it has been sent again since, the answer is a 409.",
    )
    result: Any = Field(None, description="For `applied`: what the effect would have returned.")
    message: str | None = Field(
        None, max_length=limits.REASON_LENGTH, description="For `declined`: what the model is told."
    )


class Resolution(Finding, Move):
    pass


def shown(caller: Caller, run: Run) -> PlainJson:
    return PlainJson(permissions.as_shown(caller, run))


@starts.post("/runs", response_model=Run)
async def start_run(
    service: ServiceDep, caller: CallerDep, body: Start, idempotency_key: Annotated[Name | None, Header()] = None
) -> PlainJson:
    """The same `Idempotency-Key` returns the same run. With another body it is a 409."""
    run_id = await start(service, caller, body, idempotency_key, is_followed=body.follow)
    return shown(caller, await service.worker.outcome(run_id, wait=body.wait))


async def start(
    service: Service, caller: Caller, body: RunRequest, request_id: str | None, *, is_followed: bool = False
) -> str:
    """Record a run, and return its id. `is_followed` keeps its first tokens for someone who is about to follow."""
    if body.input is None:
        raise InvalidInput("input: A new run needs one. It may be {}.")
    graph, by = service.graphs.named(body.graph).name, caller.by
    config = body.config.model_dump(exclude_unset=True)
    name = run_requests.thread_named(body.thread, Settings.checked(body.context, config, body.durability))
    asked = run_request.RunRequest(graph, name, body.input, body.context, config, durability=body.durability)
    asked = replace(asked, multitask_strategy="interrupt" if body.supersede else "reject", creates_thread=True)
    permit = await run_request.authorize(service, caller, asked)
    # Of what the caller sent: a retry has other headers, and the assistant may have been changed.
    content, input = [body.input, body.context, body.config.configurable], permit.asked.input
    packed, identity = await off_loop(
        lambda: (run_requests.packed_input(input), run_requests.identity(request_id or None, by, name, graph, content))
    )

    def accept(tx: Tx) -> str:
        accepted = run_request.accept(
            tx,
            service,
            permit,
            lambda intent: replace(intent.request(input, packed), **identity),
            "supersede" if body.supersede else "refuse",
            last_run=body.last_run,
        )
        run = filled(accepted.run)
        if accepted.policy is None:  # The request had made it before.
            permit.grant.require(thread_search.get(tx, run.thread_id))
        elif is_followed:
            events.mark_followed(tx, run.thread_id)
        return run.id

    return await service.dispatcher.submit(accept)


@forks.post("/forks", response_model=Run)
async def fork_thread(service: ServiceDep, caller: CallerDep, body: Fork) -> PlainJson:
    """Run a thread on from an earlier checkpoint, as a new run. This cancels a run that is waiting."""
    thread = await permissions.thread(service, caller, "update", body.thread)
    if (author := await service.read(lambda tx: thread_state.author_of(tx, thread))) is None:
        raise InvalidInput(f"Thread {thread.name!r} has had no run, so there is none to fork. Start one.")
    asked = run_request.RunRequest(assistants.id_for(service.graphs.required_for(author).name), thread.name)
    permit = await run_request.authorize(service, caller, asked)
    permit.grant.require(thread)
    intent, _ = await service.read(lambda tx: run_request.look_up(tx, service, permit))
    await service.read(lambda tx: run_request.require_room(tx, service, caller.by.tenant))
    ours: dict[str, Any] = {"origin": intent.settings.origin, "sdk_run": intent.new_sdk_run, "last_run": body.last_run}
    update = body.update, body.as_node
    run = await service.loops.run(
        lambda: run_requests.fork(service.worker, thread.name, body.checkpoint, update, caller.by, wait=False, **ours)
    )
    return shown(caller, await service.worker.see_through(run.id) if body.wait else run)


@routes.post("/runs/{id}/cancel", response_model=Run)
async def cancel_v1_run(
    service: ServiceDep,
    caller: CallerDep,
    id: Name,
    body: Cancellation = Cancellation(),  # noqa: B008
) -> PlainJson:
    """Nothing is undone unless `undo` says so, and a send in flight is still recorded."""
    return shown(caller, await cancel(service, caller, id, body, wait=body.wait))


async def cancel(service: Service, caller: Caller, id: str, body: CancelTerms, *, wait: bool = False) -> Run:
    await permissions.record(service, caller, "update", RunDetails, id, action="interrupt")
    if body.undo:
        await permissions.may_carry_on(service, caller, RunDetails, id)
    cancelling = partial(undoing.cancel, service.worker, id, caller.by, undo=body.undo, plan=body.plan, wait=wait)
    return await (service.loops.run(cancelling) if body.plan else cancelling())  # A plan may call the graph's factory.


@starts.post("/runs/{id}/retry", response_model=Run)
async def retry_run(service: ServiceDep, caller: CallerDep, id: Name, body: Retry = Retry()) -> PlainJson:  # noqa: B008
    """Carry a failed run on from its last checkpoint."""
    await permissions.may_carry_on(service, caller, RunDetails, id)
    return shown(caller, await decisions.retry(service.worker, id, caller.by, attempt=body.attempt, wait=body.wait))


async def decide(
    service: Service, caller: Caller, id: str, body: Reasons, answer: ApprovalAnswer, *, wait: bool = False
) -> Run:
    await permissions.may_carry_on(service, caller, ApprovalDetails, id)
    same_as = body.effect if isinstance(body, SameAs) else None
    person = body.on_behalf_of and Principal(body.on_behalf_of.id, caller.by.tenant, body.on_behalf_of.roles)
    decision = decisions.Decision(
        id, vouching.decider(caller.by, person), answer, body.reason, body.rest_of_node, same_as
    )
    arguments = body.arguments if isinstance(body, Consent) else None
    deciding = partial(decisions.decide, service.worker, decision, wait=wait, arguments=arguments)
    # A change is checked by the effect's own options, which may use what is open on the project's loop.
    return await _as_decider_sees(service, caller, await (service.loops.run(deciding) if arguments else deciding()))


async def _as_decider_sees(service: Service, caller: Caller, run: Run) -> Run:
    try:
        await permissions.record(service, caller, "read", RunDetails, run.id)
    except DENIALS:  # An approver's role opens the approval, and not the conversation.
        return await service.read(lambda tx: approver_view.of_run(tx, run, caller.by, service.host.codec))
    return run


@routes.post("/approvals/{id}/approve", response_model=Run)
async def approve(
    service: ServiceDep,
    caller: CallerDep,
    id: Name,
    body: Approving = Approving(),  # noqa: B008
) -> PlainJson:
    """Let one effect go ahead, with the arguments that the approval shows or the given ones. A doubtful call is new."""
    return shown(caller, await decide(service, caller, id, body, ApprovalAnswer.NEW, wait=body.wait))


@routes.post("/approvals/{id}/reject", response_model=Run)
async def reject(service: ServiceDep, caller: CallerDep, id: Name, body: Decision = Decision()) -> PlainJson:  # noqa: B008
    """The model gets the reason as a tool error."""
    return shown(caller, await decide(service, caller, id, body, ApprovalAnswer.REJECT, wait=body.wait))


@routes.post("/approvals/{id}/same", response_model=Run)
async def same(service: ServiceDep, caller: CallerDep, id: Name, body: SameDecision = SameDecision()) -> PlainJson:  # noqa: B008
    """Say that a doubtful call is an effect that was already sent. Nothing is sent, and it gets that one's outcome."""
    return shown(caller, await decide(service, caller, id, body, ApprovalAnswer.SAME, wait=body.wait))


@routes.post("/questions/{id}/answer", response_model=Run)
async def answer(service: ServiceDep, caller: CallerDep, id: Name, body: Answer) -> PlainJson:
    return shown(caller, await give_answer(service, caller, id, body.value, wait=body.wait))


async def give_answer(service: Service, caller: Caller, id: str, value: Any, *, wait: bool = False) -> Run:
    await permissions.may_carry_on(service, caller, QuestionDetails, id)
    return await decisions.answer(service.worker, id, value, caller.by, wait=wait)


@routes.post("/effects/{id}/resolve", response_model=Run)
async def resolve(service: ServiceDep, caller: CallerDep, id: Name, body: Resolution) -> PlainJson:
    """An operator ends an unknown effect. `never_applied` sends it again; `declined` does not."""
    return shown(caller, await resolve_effect(service, caller, id, body, wait=body.wait))


def check_outcome(outcome: str, result: Any, message: str | None) -> None:
    for name, value, needed in (("result", result, "applied"), ("message", message, "declined")):
        if value is not None and outcome != needed:
            raise InvalidInput(f"{name}: It goes only with the outcome `{needed}`.")


async def resolve_effect(service: Service, caller: Caller, id: str, body: Finding, *, wait: bool = False) -> Run:
    check_outcome(body.outcome, body.result, body.message)
    outcomes = {
        "applied": Applied(body.result),
        "never_applied": NeverApplied(),
        "declined": Declined(
            body.message or body.reason or "A person found that this was not done, and it will not be."
        ),
    }
    return await decisions.resolve(
        service.worker, id, outcomes[body.outcome], caller.by, attempt=body.attempt, reason=body.reason, wait=wait
    )
