"""A mail that needs approval, and the real clients that draft it."""

from functools import partial

from pydantic import BaseModel, Field, field_validator

from counterfoil import effect
from tests.support.providers import chat_anthropic, chat_openai

EMPTY = {"log": []}
CLIENTS = {
    "openai": partial(chat_openai, stream_usage=True),
    "openai responses": partial(chat_openai, use_responses_api=True),
    "anthropic": chat_anthropic,
}


class Mail(BaseModel):
    text: str = Field(alias="body")

    @field_validator("text")
    @classmethod
    def signed(cls, text):
        return f"{text} Regards."


def mailer(sent, approve=True):
    @effect(key="{to}", approve=approve)
    def mail(to: str, text: str) -> None:
        sent.append((to, text))

    return mail


def approving(app, run):
    """Returns the run at its end, and each text that was approved."""
    approved = []
    while run.approvals and len(approved) < 9:
        approved.append(run.approvals[0].arguments["text"])
        run = app.approve(run.approvals[0].id)
    assert run.status == "succeeded", run.error
    return run, approved
