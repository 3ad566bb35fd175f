"""The WebSocket's messages. docs/live.md says when each is sent."""

from abc import ABC
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from counterfoil.core import limits
from counterfoil.core.approval import Approval
from counterfoil.core.run import Question, RunStatus
from counterfoil.graph.progress import Progress
from counterfoil.server.http.problems import ProblemDetails
from counterfoil.server.http.routing import Name
from counterfoil.server.v1.actions import Finding, Reasons, RunRequest, SameAs
from counterfoil.server.v1.lists import Me, Seq
from counterfoil.server.websocket.chanx_imports import BaseMessage

Ref = Annotated[str, Field(max_length=limits.NAME_LENGTH)]


class Given(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Request(BaseMessage, Given, ABC):
    ref: Ref | None = Field(None, description="Comes back on the reply.")


class Credentials(Given):
    token: Annotated[str, Field(pattern="^[ -~]+$", max_length=16 * limits.KB)] | None = Field(
        default=None,
        description="Stands in for the headers `X-Api-Key` and `Authorization: Bearer`, which a page cannot set.",
    )


class Hello(Request):
    action: Literal["hello"] = "hello"
    payload: Credentials = Credentials()


class OfThread(Given):
    thread: Name


class Position(OfThread):
    cursor: Seq = Field(0, description="The `seq` of the last event that was read.")
    after_token: Seq = Field(0, description="The `number` of the last token that was read.")


class Subscribe(Request):
    action: Literal["subscribe"] = "subscribe"
    payload: Position


class Unsubscribe(Request):
    action: Literal["unsubscribe"] = "unsubscribe"
    payload: OfThread


class WatchInbox(Request):
    action: Literal["watch_inbox"] = "watch_inbox"
    payload: None = None


class NewRun(RunRequest):
    request_id: Name | None = Field(None, description="The same one returns the same run.")
    traceparent: Name | None = None


class StartRun(Request):
    action: Literal["start"] = "start"
    payload: NewRun


class OfRecord(Given):
    id: Name


class Reasoned(Reasons, OfRecord):
    pass


class Approve(Request):
    action: Literal["approve"] = "approve"
    payload: Reasoned


class Reject(Request):
    action: Literal["reject"] = "reject"
    payload: Reasoned


class Sameness(SameAs, OfRecord):
    pass


class Same(Request):
    action: Literal["same"] = "same"
    payload: Sameness


class Answered(OfRecord):
    value: Any = None


class AnswerQuestion(Request):
    action: Literal["answer"] = "answer"
    payload: Answered


class Resolved(Finding, OfRecord):
    pass


class Resolve(Request):
    action: Literal["resolve"] = "resolve"
    payload: Resolved


class Cancel(Request):
    action: Literal["cancel"] = "cancel"
    payload: OfRecord


class Reply(BaseMessage, ABC):
    ref: str | None = None


class Welcome(Reply):
    action: Literal["welcome"] = "welcome"
    payload: Me


class Done(Reply):
    action: Literal["done"] = "done"
    payload: None = None


class RunState(BaseModel):
    run_id: str
    thread: str
    status: RunStatus
    trace_id: str


class Accepted(Reply):
    action: Literal["accepted"] = "accepted"
    payload: RunState


class Refusal(Reply):
    action: Literal["refused"] = "refused"
    payload: ProblemDetails


class InboxChanged(BaseMessage):
    action: Literal["inbox_changed"] = "inbox_changed"
    payload: None = None


class Happening(BaseModel):
    thread: str
    seq: int = Field(description="Counts a thread's events from 1, with no gaps. A token repeats the one before it.")
    run_id: str | None
    at: datetime


class Token(Happening):
    number: int
    node: str
    message: str = Field(description="The same for all the tokens of one reply.")
    text: str


class TokenMessage(BaseMessage):
    action: Literal["token"] = "token"
    payload: Token


class Step(Happening):
    node: str


class StepMessage(BaseMessage):
    action: Literal["step"] = "step"
    payload: Step


class ApprovalChange(Happening):
    change: Literal["requested", "signed", "approved", "rejected", "same", "expired", "void"]
    approval: Approval = Field(description="As it stands now.")


class ApprovalMessage(BaseMessage):
    action: Literal["approval"] = "approval"
    payload: ApprovalChange


class QuestionChange(Happening):
    change: Literal["asked", "answered", "reopened", "void"]
    question: Question


class QuestionMessage(BaseMessage):
    action: Literal["question"] = "question"
    payload: QuestionChange


class EffectChange(Happening):
    change: Literal[
        "proposed",
        "started",
        "committed",
        "failed",
        "unknown",
        "abandoned",
        "not_applied",
        "contradicted",
        "repeated",
        "reworded",
        "conflict",
        "withheld",
    ]
    effect_id: str
    name: str
    attempt: int | None = Field(None, description="Which one was started or is unknown. A resolution names it.")
    by: str | None = Field(None, description="Who resolved it, where this change is a person's word.")


class EffectMessage(BaseMessage):
    action: Literal["effect"] = "effect"
    payload: EffectChange


class RunChange(Happening):
    status: Literal["queued", "running", "waiting"]


class RunMessage(BaseMessage):
    action: Literal["run"] = "run"
    payload: RunChange


class RunEnd(Happening):
    status: Literal["succeeded", "failed", "cancelled"]
    code: str | None
    message: str | None


class RunEndedMessage(BaseMessage):
    action: Literal["run_ended"] = "run_ended"
    payload: RunEnd


class OtherEvent(Happening):
    kind: str
    data: dict[str, Any]


class EventMessage(BaseMessage):
    """Any event that has no message of its own."""

    action: Literal["event"] = "event"
    payload: OtherEvent


class Reported(Happening):
    node: str
    value: Any


@cache
def for_progress(kind: type[Progress]) -> type[BaseMessage]:
    action = f"progress.{kind.__name__}"
    value: Any = kind
    try:
        kind.model_json_schema(mode="serialization")
    except PydanticUserError:  # One type with no schema must not cost the whole document.
        value = dict[str, Any]
    payload = create_model(f"{kind.__name__}Report", __base__=Reported, value=(value, ...))
    fields: dict[str, Any] = {"action": (Literal[action], action), "payload": (payload, ...)}
    return create_model(f"{kind.__name__}Progress", __base__=BaseMessage, **fields)


def with_progress(kind: type[Progress], where: dict[str, Any], node: str, value: Any) -> BaseMessage:
    """Build a progress message from the stored value, unvalidated: a type may refuse what its serializers wrote."""
    return for_progress(kind).model_construct(payload=Reported(**where, node=node, value=value))


PUSHED: list[type[BaseMessage]] = [
    *(TokenMessage, StepMessage, ApprovalMessage, QuestionMessage, EffectMessage, RunMessage, RunEndedMessage),
    *(EventMessage, InboxChanged),
]
