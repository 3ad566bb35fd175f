"""The REST API. Every ticket is reached through `visible_tickets`, so another's is a 404."""

from agent_client.live import messages as wire
from asgiref.sync import async_to_sync
from django.contrib import auth
from django.db import transaction
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from ninja import NinjaAPI, Status
from ninja.errors import HttpError
from ninja.security import SessionAuth
from ninja.utils import check_csrf

from desk import agent, events, live, relay, schemas, tracing
from desk.models import AT_REST, DONE, NEEDS_STAFF, Entry, Job, Reply, Ticket, User

DONE_LISTED = 200
# Each event reads its whole ticket, and each message pays for model calls.
MOST_MESSAGES = 50
DECIDED = "That has been decided already."


class PageAuth(SessionAuth):
    """Tabs share one cookie, so each says whose page it shows. It cannot act for one who logged in after."""

    def authenticate(self, request: HttpRequest, key: str | None) -> User | None:
        user = super().authenticate(request, key)
        return user if user and request.headers.get("X-User") in (None, str(user.pk)) else None


api = NinjaAPI(title="Help desk", auth=PageAuth(), docs_url=None)


@api.exception_handler(Http404)
def not_found(request: HttpRequest, error: Http404) -> HttpResponse:
    return api.create_response(request, {"detail": "There is no such ticket, or it is not yours to read."}, status=404)


def _require(condition: object, status: int, otherwise: str) -> None:
    if not condition:
        raise HttpError(status, otherwise)


def _summary(ticket: Ticket) -> schemas.Summary:
    return schemas.Summary(
        id=ticket.pk, subject=ticket.subject, customer=ticket.customer.first_name, state=ticket.state
    )


def _locked(user: User, pk: int) -> Ticket:
    return get_object_or_404(user.visible_tickets().locked(), pk=pk)


def _save(ticket: Ticket) -> None:
    ticket.save_state()
    transaction.on_commit(lambda: async_to_sync(relay.wake)(ticket))


def _queue(ticket: Ticket, by: User, kind: str, message: Entry, text: str) -> None:
    known = {"ticket": ticket.pk, "subject": ticket.subject, "email": ticket.customer.email}
    with tracing.tracer.start_as_current_span(f"helpdesk {kind}", attributes={"helpdesk.ticket": ticket.pk}):
        request = {**known, "kind": kind, "message": message.pk, "text": text}
        Job.objects.create(ticket=ticket, by=by, request=request, traceparent=tracing.traceparent())
    _save(ticket)


def _is_repeat(ticket: Ticket, user: User, body: schemas.NewText) -> bool:
    return ticket.jobs.filter(pk__gt=body.seen, by=user, request__text=body.text).exists()


def _add_message(ticket: Ticket, text: str) -> None:
    count = ticket.entries.filter(kind=Entry.Kind.CUSTOMER).count()
    _require(count < MOST_MESSAGES, 409, f"A ticket takes {MOST_MESSAGES} messages. Open a new one.")
    _queue(ticket, ticket.customer, "message", ticket.entries.create(kind=Entry.Kind.CUSTOMER, text=text), text)


def _require_staff(user: User) -> None:
    _require(user.is_staff, 403, "Only staff can do that.")


def _require_read(ticket: Ticket, body: schemas.Seen) -> None:
    if newer := ticket.jobs.filter(pk__gt=body.seen).last():
        what = "another draft" if newer.by.is_staff else "again"
        raise HttpError(409, f"{newer.by.first_name} has written {what}. Read that first.")


def _reply(user: User, pk: int) -> Reply:
    _require_staff(user)
    return get_object_or_404(Reply, pk=pk, ticket__in=user.visible_tickets())


def _decide(user: User, request: wire.OutgoingMessage) -> Status[None]:
    """The agent service has the last word, and the ticket changes when its event comes back."""
    try:
        async_to_sync(agent.ask)(user, request)
    except agent.Away:
        raise HttpError(503, "The assistant is not answering. Try again if the ticket does not change.") from None
    except agent.Refused as refusal:
        raise HttpError(*((409, DECIDED) if refusal.status == 409 else (502, str(refusal)))) from None
    return Status(202, None)


@api.post("/session", auth=None, response={204: None})
def log_in(request: HttpRequest, body: schemas.Credentials) -> Status[None]:
    _require(check_csrf(request) is None, 403, "Reload the page, and log in again.")
    user = auth.authenticate(request, username=body.username, password=body.password)
    _require(user, 401, "That name and password do not match.")
    last = request.session.session_key
    auth.login(request, user)
    live.hang_up(last)
    return Status(204, None)


@api.get("/session", response=schemas.Me)
def get_me(request: HttpRequest) -> schemas.Me:
    user = request.user
    return schemas.Me(id=user.pk, name=user.first_name, tenant=user.tenant, is_staff=user.is_staff)


@api.delete("/session", response={204: None})
def log_out(request: HttpRequest) -> Status[None]:
    last = request.session.session_key
    auth.logout(request)
    live.hang_up(last)
    return Status(204, None)


@api.get("/tickets", response=list[schemas.Summary])
def list_tickets(request: HttpRequest) -> list[schemas.Summary]:
    """Staff get all that need them, oldest first, and then the rest, newest first. Only done ones are left off."""
    tickets = request.user.visible_tickets().select_related("customer")
    found = tickets.filter(~Q(state__in=DONE) | Q(pk__in=tickets.filter(state__in=DONE).order_by("-pk")[:DONE_LISTED]))
    first = NEEDS_STAFF if request.user.is_staff else ()
    return [_summary(it) for it in sorted(found, key=lambda it: (0, it.pk) if it.state in first else (1, -it.pk))]


@api.post("/tickets", response={201: schemas.Summary})
@transaction.atomic
def open_ticket(request: HttpRequest, body: schemas.NewTicket) -> Status[schemas.Summary]:
    _require(not request.user.is_staff, 403, "Only a customer can open a ticket.")
    customer = User.objects.select_for_update().get(pk=request.user.pk)
    ticket = customer.tickets.filter(pk__gt=body.seen, subject=body.subject, entries__text=body.text).first()
    if ticket is None:
        ticket = customer.tickets.create(subject=body.subject)
        _add_message(ticket, body.text)
    return Status(201, _summary(ticket))


@api.get("/tickets/{int:id}", response=schemas.Ticket)
@transaction.atomic
def get_ticket(request: HttpRequest, id: int) -> schemas.Ticket:
    """A customer gets no drafts and no notes."""
    ticket, is_staff = _locked(request.user, id), request.user.is_staff
    return schemas.Ticket(
        **dict(_summary(ticket)),
        revision=ticket.revision,
        can_draft=is_staff and ticket.state in AT_REST and not ticket.is_mailed,
        entries=list(ticket.entries.all() if is_staff else ticket.entries.exclude(kind=Entry.Kind.NOTE)),
        replies=list(ticket.replies.all()) if is_staff else [],
        unsent=ticket.unsent if is_staff else [],
    )


@api.post("/tickets/{int:id}/messages", response={202: None})
@transaction.atomic
def add_message(request: HttpRequest, id: int, body: schemas.NewText) -> Status[None]:
    _require(not request.user.is_staff, 403, "Staff answer with a draft.")
    ticket = _locked(request.user, id)
    if not _is_repeat(ticket, request.user, body):
        _add_message(ticket, body.text)
    return Status(202, None)


@api.post("/tickets/{int:id}/drafts", response={202: None})
@transaction.atomic
def write_draft(request: HttpRequest, id: int, body: schemas.NewText) -> Status[None]:
    """It takes the place of any draft that is waiting, and needs an approval of its own."""
    _require_staff(request.user)
    ticket = _locked(request.user, id)
    if not _is_repeat(ticket, request.user, body):
        _require_read(ticket, body)
        _require(ticket.state not in ("sending", "unknown"), 409, "The last mail has to be settled first.")
        _require(not ticket.is_mailed, 409, "That message has had its mail.")
        ticket.closed_after = 0
        events.note(ticket, f"{request.user.first_name} wrote a new draft.")
        _queue(ticket, request.user, "edit", ticket.last_message, body.text)
    return Status(202, None)


@api.post("/tickets/{int:id}/close", response={204: None})
@transaction.atomic
def close_ticket(request: HttpRequest, id: int, body: schemas.Seen) -> Status[None]:
    """Say that it needs no mail. A new message or draft opens it again."""
    _require_staff(request.user)
    ticket = _locked(request.user, id)
    _require_read(ticket, body)
    _require(ticket.state == "with_staff", 409, DECIDED)
    ticket.closed_after = ticket.last_message.pk
    events.note(ticket, f"{request.user.first_name} closed the ticket.")
    _save(ticket)
    return Status(204, None)


@api.post("/replies/{int:id}/approve", response={202: None})
@transaction.atomic
def approve(request: HttpRequest, id: int) -> Status[None]:
    """It is saved here first, under the ticket's lock, so that no later message can cancel the run that is sending."""
    reply = _reply(request.user, id)
    ticket = _locked(request.user, reply.ticket_id)
    _require(ticket.state not in ("queued", "working"), 409, "A newer message or draft is taking this one's place.")
    is_first = ticket.replies.filter(pk=id, status=Reply.Status.PENDING, approver=None).update(approver=request.user)
    _require(is_first, 409, DECIDED)
    _save(ticket)
    return Status(202, None)


@api.post("/replies/{int:id}/reject", response={202: None})
def reject(request: HttpRequest, id: int, body: schemas.Rejection) -> Status[None]:
    reply = _reply(request.user, id)
    _require(reply.approver is None, 409, DECIDED)
    return _decide(request.user, wire.Reject(payload=wire.Reasoned(id=reply.approval_id, reason=body.reason)))


@api.post("/replies/{int:id}/settle", response={202: None})
def settle(request: HttpRequest, id: int, body: schemas.Settlement) -> Status[None]:
    """Say what became of a mail whose outcome is unknown."""
    shown = {"id": _reply(request.user, id).effect_id, "attempt": body.attempt}
    findings = {
        # The effect's result is a Message-ID, and the crash lost it.
        "arrived": wire.Resolved(**shown, outcome="applied", result="unrecorded"),
        "send_again": wire.Resolved(**shown, outcome="never_applied"),
        "give_up": wire.Resolved(**shown, outcome="declined", message="The mail did not arrive."),
    }
    return _decide(request.user, wire.Resolve(payload=findings[body.outcome]))
