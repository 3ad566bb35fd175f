"""The REST API. Every ticket is reached through `visible_tickets`, so another's is a 404."""

from agent_client.live import messages as wire
from asgiref.sync import async_to_sync
from django.contrib import auth
from django.db import transaction
from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import NinjaAPI, Status
from ninja.errors import HttpError
from ninja.security import SessionAuth
from ninja.utils import check_csrf

from desk import agent, events, live, relay, schemas, tracing
from desk.models import Entry, Job, Reply, Ticket, User

LISTED = 200
# Each event reads its whole ticket, and each message pays for model calls.
MOST_MESSAGES = 50

api = NinjaAPI(title="Help desk", auth=SessionAuth(), docs_url=None)


def _require(condition: object, status: int, otherwise: str) -> None:
    if not condition:
        raise HttpError(status, otherwise)


def _summary(ticket: Ticket) -> schemas.Summary:
    return schemas.Summary(
        id=ticket.pk, subject=ticket.subject, customer=ticket.customer.first_name, state=ticket.state
    )


def _locked(user: User, pk: int) -> Ticket:
    return get_object_or_404(user.visible_tickets().select_related("customer").select_for_update(of=["self"]), pk=pk)


def _queue(ticket: Ticket, by: User, kind: str, message: Entry, text: str) -> None:
    known = {"ticket": ticket.pk, "subject": ticket.subject, "email": ticket.customer.email}
    with tracing.tracer.start_as_current_span(f"helpdesk {kind}", attributes={"helpdesk.ticket": ticket.pk}):
        request = {**known, "kind": kind, "message": message.pk, "text": text}
        Job.objects.create(ticket=ticket, by=by, request=request, traceparent=tracing.traceparent())
    ticket.followed = True
    ticket.save()
    transaction.on_commit(lambda: async_to_sync(relay.wake)(ticket))
    transaction.on_commit(lambda: async_to_sync(live.announce)(ticket))


def _add_message(ticket: Ticket, body: schemas.NewMessage) -> None:
    messages = ticket.entries.filter(kind=Entry.Kind.CUSTOMER)
    if body.key and messages.filter(key=body.key, text=body.text).exists():
        return
    _require(messages.count() < MOST_MESSAGES, 409, f"A ticket takes {MOST_MESSAGES} messages. Open a new one.")
    message = ticket.entries.create(kind=Entry.Kind.CUSTOMER, text=body.text, key=body.key)
    _queue(ticket, ticket.customer, "message", message, body.text)


def _reply(user: User, pk: int) -> Reply:
    _require(user.is_staff, 403, "Only staff can do that.")
    return get_object_or_404(Reply, pk=pk, ticket__in=user.visible_tickets())


def _decide(user: User, request: wire.OutgoingMessage) -> Status[None]:
    """The agent service has the last word, and the ticket changes when its event comes back."""
    try:
        async_to_sync(agent.ask)(user, request)
    except agent.Away:
        raise HttpError(503, "The assistant is not answering. Try again if the ticket does not change.") from None
    except agent.Refused as refusal:
        raise HttpError(409 if refusal.status == 409 else 502, str(refusal)) from None
    return Status(202, None)


@api.post("/session", auth=None, response={204: None})
def log_in(request: HttpRequest, body: schemas.Credentials) -> Status[None]:
    _require(check_csrf(request) is None, 403, "Reload the page, and log in again.")
    user = auth.authenticate(request, username=body.username, password=body.password)
    _require(user, 401, "That name and password do not match.")
    auth.login(request, user)
    return Status(204, None)


@api.get("/session", response=schemas.Me)
def get_me(request: HttpRequest) -> schemas.Me:
    return schemas.Me(name=request.user.first_name, tenant=request.user.tenant, is_staff=request.user.is_staff)


@api.delete("/session", response={204: None})
def log_out(request: HttpRequest) -> Status[None]:
    auth.logout(request)
    return Status(204, None)


@api.get("/tickets", response=list[schemas.Summary])
def list_tickets(request: HttpRequest) -> list[schemas.Summary]:
    """Those that are under way come first, and then the newest."""
    tickets = request.user.visible_tickets().prefetch_related("customer", "jobs", "replies", "entries")
    return [_summary(it) for it in tickets.order_by("-followed", "-pk")[:LISTED]]


@api.post("/tickets", response={201: schemas.Summary})
@transaction.atomic
def open_ticket(request: HttpRequest, body: schemas.NewTicket) -> Status[schemas.Summary]:
    _require(not request.user.is_staff, 403, "Only a customer can open a ticket.")
    customer = User.objects.select_for_update().get(pk=request.user.pk)
    same = customer.tickets.filter(subject=body.subject, entries__key=body.key, entries__text=body.text)
    ticket = (body.key and same.first()) or customer.tickets.create(subject=body.subject)
    _add_message(ticket, body)
    return Status(201, _summary(ticket))


@api.get("/tickets/{int:id}", response=schemas.Ticket)
@transaction.atomic
def get_ticket(request: HttpRequest, id: int) -> schemas.Ticket:
    """A customer gets no drafts and no notes."""
    ticket, is_staff = _locked(request.user, id), request.user.is_staff
    return schemas.Ticket(
        **dict(_summary(ticket)),
        last_message=ticket.last_message.pk,
        can_draft=is_staff and ticket.state in ("answered", "with_staff") and not ticket.is_mailed,
        entries=list(ticket.entries.all() if is_staff else ticket.entries.exclude(kind=Entry.Kind.NOTE)),
        replies=list(ticket.replies.all()) if is_staff else [],
    )


@api.post("/tickets/{int:id}/messages", response={202: None})
@transaction.atomic
def add_message(request: HttpRequest, id: int, body: schemas.NewMessage) -> Status[None]:
    _require(not request.user.is_staff, 403, "Staff answer with a draft.")
    _add_message(_locked(request.user, id), body)
    return Status(202, None)


@api.post("/tickets/{int:id}/drafts", response={202: None})
@transaction.atomic
def write_draft(request: HttpRequest, id: int, body: schemas.NewDraft) -> Status[None]:
    """It takes the place of any draft that is waiting, and needs an approval of its own."""
    _require(request.user.is_staff, 403, "Only staff can do that.")
    ticket = _locked(request.user, id)
    message = ticket.last_message
    _require(body.message == message.pk, 409, "The customer has written again. Read that first.")
    _require(ticket.state not in ("sending", "unknown"), 409, "The last mail has to be settled first.")
    _require(not ticket.is_mailed, 409, "That message has had its mail.")
    events.note(ticket, f"{request.user.first_name} wrote a new draft.")
    _queue(ticket, request.user, "edit", message, body.text)
    return Status(202, None)


@api.post("/replies/{int:id}/approve", response={202: None})
def approve(request: HttpRequest, id: int) -> Status[None]:
    reply = _reply(request.user, id)
    _require(not reply.ticket.next_job, 409, "A newer message or draft is about to take this one's place.")
    return _decide(request.user, wire.Approve(payload=wire.Approved(id=reply.approval_id)))


@api.post("/replies/{int:id}/reject", response={202: None})
def reject(request: HttpRequest, id: int, body: schemas.Rejection) -> Status[None]:
    reply = _reply(request.user, id)
    return _decide(request.user, wire.Reject(payload=wire.Reasoned(id=reply.approval_id, reason=body.reason)))


@api.post("/replies/{int:id}/settle", response={202: None})
def settle(request: HttpRequest, id: int, body: schemas.Settlement) -> Status[None]:
    """Say what became of a mail whose outcome is unknown."""
    shown = {"id": _reply(request.user, id).effect_id, "attempt": body.attempt}
    findings = {
        # The effect's result is a Message-ID, and the crash lost it.
        "arrived": wire.Resolved(**shown, outcome="applied", result="unrecorded"),
        "send_again": wire.Resolved(**shown, outcome="never_applied"),
        "give_up": wire.Resolved(**shown, outcome="declined"),
    }
    return _decide(request.user, wire.Resolve(payload=findings[body.outcome]))
