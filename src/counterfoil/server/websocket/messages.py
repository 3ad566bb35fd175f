"""The WebSocket's messages. docs/serve/live.md says when each is sent."""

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
from counterfoil.server.v1.actions import CancelTerms, Consent, Finding, Reasons, RunRequest, SameAs
from counterfoil.server.v1.callbacks import Callback
from counterfoil.server.v1.lists import Me, Seq
from counterfoil.server.v1.undo import Dismissal, UndoTerms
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


class Approved(Consent, OfRecord):
    pass


class Approve(Request):
    action: Literal["approve"] = "approve"
    payload: Approved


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


class Cancelled(CancelTerms, OfRecord):
    pass


class Cancel(Request):
    action: Literal["cancel"] = "cancel"
    payload: Cancelled


class NewSignal(OfThread):
    name: Name
    value: Any = None
    request_id: Name | None = Field(None, description="The same one counts once.")


class Signal(Request):
    action: Literal["signal"] = "signal"
    payload: NewSignal


class Completed(Callback, Given):
    pass


class Complete(Request):
    action: Literal["complete"] = "complete"
    payload: Completed


class Undone(UndoTerms, OfRecord):
    pass


class UndoRun(Request):
    action: Literal["undo_run"] = "undo_run"
    payload: Undone


class UndoEffect(Request):
    action: Literal["undo_effect"] = "undo_effect"
    payload: Undone


class Dismissed(Dismissal, OfRecord):
    pass


class Dismiss(Request):
    action: Literal["dismiss"] = "dismiss"
    payload: Dismissed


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
    attempt: int = Field(description="It grows each time that a run is taken up again.")
    node: str
    message: str = Field(description="The same for all the tokens of one reply.")
    text: str


class TokenMessage(BaseMessage):
    action: Literal["token"] = "token"
    payload: Token


class Withdrawal(Happening):
    attempt: int
    messages: list[str] = Field(description="Drop the tokens that have one of these as their `message`.")


class WithdrawnMessage(BaseMessage):
    """The step that was writing these replies stopped short. It runs again, and writes them anew."""

    action: Literal["withdrawn"] = "withdrawn"
    payload: Withdrawal


class Step(Happening):
    node: str


class StepMessage(BaseMessage):
    action: Literal["step"] = "step"
    payload: Step


class ApprovalChange(Happening):
    change: Literal["requested", "signed", "approved", "rejected", "same", "expired", "void", "edited"]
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
        "accepted",
        "undone",
    ]
    effect_id: str
    name: str
    attempt: int | None = Field(None, description="Which one was started or is unknown. A resolution names it.")
    by: str | None = Field(None, description="Who resolved or completed it, where this change is their word.")
    reference: str | None = Field(None, description="For `accepted`: the service's name for it.")
    undone_by: str | None = Field(None, description="For `undone`: the id of the effect that reversed it.")


class EffectMessage(BaseMessage):
    action: Literal["effect"] = "effect"
    payload: EffectChange


class WaitChange(Happening):
    kind: Literal["timer", "signal"]
    change: Literal["started", "fired", "awaited", "received", "used", "refused", "timed_out", "timeout_held"]
    wait_id: str | None = Field(description="Null for `received`, since a signal may come before its wait.")
    name: str | None = Field(description="The signal's.")
    until: datetime | None = Field(None, description="For `started` and `awaited`.")
    by: str | None = Field(None, description="For `received`: who sent it.")
    why: str | None = Field(None, description="For `refused`: what is wrong with its value.")


class WaitMessage(BaseMessage):
    action: Literal["wait"] = "wait"
    payload: WaitChange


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
    *(WithdrawnMessage, WaitMessage, EventMessage, InboxChanged),
]
