"""The bodies of the REST API."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationInfo
from pydantic_core import PydanticCustomError

from desk.models import State


def _checked(most: int, forbidden: str, rule: str) -> AfterValidator:
    """Return a check of what a person typed, with errors that the page can show as they are."""

    def check(text: str, info: ValidationInfo) -> str:
        if not text:
            fault = "cannot be blank"
        elif len(text) > most:
            fault = f"can have {most:,} characters at most"
        elif re.search(forbidden, text):
            fault = rule
        else:
            return text
        raise PydanticCustomError("bad_text", f"The {info.field_name} {fault}.")

    return AfterValidator(check)


Stripped = Annotated[str, StringConstraints(strip_whitespace=True)]
# A subject becomes a mail header, so it is one line.
Line = Annotated[Stripped, _checked(150, r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", "must be one line, with no tabs")]
Text = Annotated[Stripped, _checked(8000, r"\x00", "has a character that cannot be saved. Type it anew")]


class Credentials(BaseModel):
    username: Line
    password: Annotated[str, StringConstraints(max_length=200)]


class Me(BaseModel):
    id: int
    name: str
    tenant: str
    is_staff: bool


class Seen(BaseModel):
    seen: int = Field(ge=0, lt=2**63, description="The ticket's `revision` that was on show.")


class NewText(Seen):
    """The same words after the same revision, as from a second click, tab or try, are saved once."""

    text: Text


class NewTicket(NewText):
    seen: int = Field(ge=0, lt=2**63, description="The id of the newest ticket that was on show, or 0.")
    subject: Line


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
    is_for_last_message: bool


class Summary(BaseModel):
    id: int
    subject: str
    customer: str
    state: State


class Ticket(Summary):
    revision: int
    can_draft: bool
    entries: list[Entry]
    replies: list[Reply]
    unsent: list[str]
