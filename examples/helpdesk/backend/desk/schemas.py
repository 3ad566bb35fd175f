"""The bodies of the REST API."""

from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, Field, StringConstraints

from desk.models import State

# A subject becomes a mail header, so it is one line.
Line = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=150, pattern=r"^[^\p{Cc}\p{Zl}\p{Zp}]*$")
]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=8000, pattern=r"^[^\x00]*$")]


class Credentials(BaseModel):
    username: Line
    password: Annotated[str, StringConstraints(max_length=200)]


class Me(BaseModel):
    name: str
    tenant: str
    is_staff: bool


class NewMessage(BaseModel):
    """Sent again with the same key and words, as after a lost answer, it is saved once."""

    text: Text
    key: UUID | None = None


class NewTicket(NewMessage):
    subject: Line


class NewDraft(BaseModel):
    text: Text
    message: int


class Rejection(BaseModel):
    reason: Line | None = None


class Settlement(BaseModel):
    """It names the attempt that staff were shown, so a second click cannot send a mail a third time."""

    outcome: Literal["arrived", "send_again", "give_up"]
    attempt: Annotated[int, Field(ge=1)] | None = None


class Quote(BaseModel):
    article: str
    text: str


class Entry(BaseModel, from_attributes=True):
    id: int
    kind: Literal["customer", "triaged", "searching", "found", "answer", "question", "mail", "note"]
    text: str
    quotes: list[Quote]
    at: datetime


class Reply(BaseModel, from_attributes=True):
    id: int
    to: str
    subject: str
    body: str
    status: Literal["pending", "approved", "rejected", "expired", "void", "sending", "unknown", "sent", "failed"]
    attempt: int | None


class Summary(BaseModel):
    id: int
    subject: str
    customer: str
    state: State


class Ticket(Summary):
    last_message: int
    can_draft: bool
    entries: list[Entry]
    replies: list[Reply]
