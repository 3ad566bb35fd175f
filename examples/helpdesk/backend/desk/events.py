"""What each of the agent's events changes in a ticket."""

import logging

from agent_client.live import messages as wire
from django.db import transaction

from desk.models import Entry, Reply, Ticket, User

log = logging.getLogger(__name__)

Kind, Status = Entry.Kind, Reply.Status

ROUTES = {
    "answer": "Answering",
    "search": "Looking in the knowledge base",
    "handoff": "Passing this to a person",
    "draft": "Writing a reply for our staff to check",
}
AFTER_EFFECT = {
    "started": Status.SENDING,
    "unknown": Status.UNKNOWN,
    "not_applied": Status.SENDING,
    "committed": Status.SENT,
    "contradicted": Status.SENT,
    "failed": Status.FAILED,
}
SETTLEMENTS = {
    "committed": "confirmed that the mail arrived",
    "not_applied": "found that the mail did not arrive, and asked for it to be sent again",
    "failed": "found that the mail did not arrive. It was not sent again",
}


@transaction.atomic
def record(ticket_id: int, event: wire.IncomingMessage) -> Ticket:
    """The cursor moves in the transaction of the change, so no crash can lose an event or apply it twice."""
    ticket = Ticket.objects.locked().get(pk=ticket_id)
    if event.payload.seq > ticket.cursor:
        _apply(ticket, event)
        ticket.cursor = event.payload.seq
        ticket.save_state()
    return ticket


def note(ticket: Ticket, text: str) -> None:
    ticket.entries.create(kind=Kind.NOTE, text=text)


def leave_to_staff(ticket: Ticket, message: int, why: str) -> None:
    """A note about the message is a hand-over, so an answer to a later one cannot hide it."""
    _add(ticket, message, Kind.NOTE, why)
    if ticket.entries.filter(kind=Kind.NOTE).last().text != why:  # This message has been handed over before.
        note(ticket, why)


def _add(ticket: Ticket, message: int, kind: str, text: str, quotes: list[wire.Quote] | None = None) -> None:
    """A step that a crash cut short runs again, and reports again."""
    defaults = {"text": text, "quotes": [it.model_dump() for it in quotes or []]}
    ticket.entries.get_or_create(about=ticket.entries.get(pk=message), kind=kind, defaults=defaults)


def _name(principal: str | None) -> str:
    number = (principal or "").removeprefix("staff-")
    user = User.objects.filter(pk=number).first() if number.isdecimal() else None
    return user.first_name if user else str(principal)


def _apply(ticket: Ticket, event: wire.IncomingMessage) -> None:
    match event:
        case wire.RunMessage(payload=run) | wire.RunEndedMessage(payload=run):
            ticket.run_id, ticket.run_status = run.run_id, run.status
            if run.status == "failed" and (job := ticket.jobs.filter(run_id=run.run_id).first()):
                log.warning("The run of ticket %s failed: %s", ticket.pk, run.message)
                message = job.request["message"]
                is_mail = ticket.replies.filter(about=message, status=Status.FAILED).exists()
                why = "The mail server could not be reached" if is_mail else "The assistant failed"
                leave_to_staff(ticket, message, f"{why}, so this needs a person.")
        case wire.TriagedProgress(payload=wire.TriagedReport(value=it)):
            _add(ticket, it.message, Kind.TRIAGED, ROUTES[it.route])
        case wire.SearchingProgress(payload=wire.SearchingReport(value=it)):
            _add(ticket, it.message, Kind.SEARCHING, f"Searching for “{it.query}”")
        case wire.FoundProgress(payload=wire.FoundReport(value=it)):
            _add(ticket, it.message, Kind.FOUND, f"Found {', '.join(it.titles) or 'nothing'}")
        case wire.SaidProgress(payload=wire.SaidReport(value=it)):
            _add(ticket, it.message, it.kind, it.text, it.quotes)
        case wire.HandedOverProgress(payload=wire.HandedOverReport(value=it)):
            leave_to_staff(ticket, it.message, f"Handed over: {it.reason}")
        case wire.ApprovalMessage(payload=change) if change.approval.effect == "send_reply":
            _apply_approval(ticket, change)
        case wire.EffectMessage(payload=change) if change.name == "send_reply":
            _apply_effect(ticket, change)


def _apply_approval(ticket: Ticket, event: wire.ApprovalChange) -> None:
    approval = event.approval
    if event.change == "requested":
        mail = {name: approval.arguments[name] for name in ("to", "subject", "body")}
        about = ticket.entries.get(pk=approval.arguments["message"])
        ticket.replies.create(approval_id=approval.id, effect_id=approval.effect_id, about=about, **mail)
    elif event.change != "signed":
        ticket.replies.filter(approval_id=approval.id).update(status=event.change)
    if event.change in ("approved", "rejected"):
        why = f": {approval.reason}" if approval.reason else "."
        note(ticket, f"{_name(approval.decided_by)} {event.change} the draft{why}")
    elif event.change == "expired":
        note(ticket, "The draft expired, and was not sent.")


def _apply_effect(ticket: Ticket, event: wire.EffectChange) -> None:
    if event.change in ("conflict", "repeated"):
        note(ticket, "That message has had its mail, so no other was sent.")
    reply = ticket.replies.filter(effect_id=event.effect_id).last()
    if reply is None or event.change not in AFTER_EFFECT:
        return
    reply.status, reply.attempt = AFTER_EFFECT[event.change], event.attempt or reply.attempt
    reply.save()
    if event.by:
        note(ticket, f"{_name(event.by)} {SETTLEMENTS[event.change]}.")
    elif reply.status == Status.UNKNOWN:
        note(ticket, "Sending was cut short. The mail may or may not have gone out.")
    elif reply.status == Status.FAILED:
        note(ticket, "The mail was not sent.")
    if reply.status == Status.SENT:
        _add(ticket, reply.about_id, Kind.MAIL, reply.body)
