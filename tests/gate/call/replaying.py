"""A mail effect, and graphs whose node does something else each time that it runs."""

import itertools
import uuid

from langgraph.func import entrypoint
from langgraph.types import interrupt

from counterfoil import current, effect

PEOPLE = [f"user{number}" for number in range(5)]


def draft():
    return f"Dear customer, we are on it. {uuid.uuid4()}"


def mailer(service, key=None, **options):
    @effect(key=key, **options)
    def mail(to: str, text: str = "Hello") -> str:
        service.send("mail", current().idempotency_key, to=to, text=text)
        return f"{to} was mailed"

    return mail


def lost_at_first(texts):
    @effect(key=None)
    def mail(to: str, text: str) -> str:
        texts.append(text)
        if len(texts) == 1:
            raise TimeoutError
        return "sent"

    return mail


def mailed(service):
    return sorted(request["arguments"]["to"] for request in service.requests())


def with_attempts(*attempts):
    """A graph whose node runs the next of these functions each time, and the last from then on."""
    turns = itertools.chain(attempts, itertools.repeat(attempts[-1]))
    return entrypoint()(lambda _: next(turns)())


def stop_after(work):
    return lambda: (work(), interrupt("Go on?"))


def go_on(app, run):
    return app.answer(run.questions[0].id, "yes")
