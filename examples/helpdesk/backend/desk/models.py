"""What a person reads. What the model remembers is in the agent service's own database."""

from typing import Literal

from django.contrib.auth.models import AbstractUser
from django.db import models

State = Literal["queued", "working", "review", "sending", "unknown", "with_staff", "answered", "closed"]
NEEDS_STAFF = ("review", "unknown", "with_staff")
DONE = ("answered", "closed")
# In these the agent has nothing more to do or tell.
AT_REST = ("with_staff", *DONE)


class User(AbstractUser):
    tenant = models.SlugField()

    @property
    def principal(self) -> str:
        """Their name in the agent service."""
        return f"{'staff' if self.is_staff else 'customer'}-{self.pk}"

    def visible_tickets(self) -> "Tickets":
        return Ticket.objects.filter(customer__tenant=self.tenant) if self.is_staff else self.tickets.all()


class Tickets(models.QuerySet):
    def locked(self) -> "Tickets":
        return self.select_related("customer").select_for_update(of=["self"])


class Ticket(models.Model):
    customer = models.ForeignKey(User, models.PROTECT, related_name="tickets")
    subject = models.CharField(max_length=200)
    state = models.CharField(max_length=16, default="queued", db_index=True, help_text="Set by `save_state`.")
    closed_after = models.PositiveBigIntegerField(default=0, help_text="The last message that staff closed it on.")
    cursor = models.PositiveIntegerField(default=0, help_text="The last of the agent's events that is recorded here.")
    run_id = models.CharField(max_length=64, blank=True, help_text="The latest run, as of the cursor.")
    run_status = models.CharField(max_length=16, blank=True)

    objects = Tickets.as_manager()

    @property
    def thread(self) -> str:
        return f"ticket-{self.pk}"

    @property
    def revision(self) -> int:
        """Return a number that grows with each message and each draft by staff."""
        return self.jobs.last().pk

    @property
    def last_message(self) -> "Entry":
        return self.entries.filter(kind=Entry.Kind.CUSTOMER).last()

    @property
    def is_mailed(self) -> bool:
        """A message gets one mail at most: that is the effect's key."""
        return self.entries.filter(about=self.last_message, kind=Entry.Kind.MAIL).exists()

    @property
    def is_handed_over(self) -> bool:
        """Only staff end a hand-over, so an answer to a later "thanks" cannot hide it from them."""
        mail = self.entries.filter(kind=Entry.Kind.MAIL).last()
        dealt_with = max(self.closed_after, mail.about_id if mail else 0)
        return self.entries.filter(kind=Entry.Kind.NOTE, about__gt=dealt_with).exists()

    @property
    def waiting_jobs(self) -> "models.QuerySet[Job]":
        return self.jobs.filter(run_id="", refused=False)

    @property
    def unsent(self) -> list[str]:
        """Return the text of each draft that is neither sent nor on its way, staff's latest first."""
        replies = list(self.replies.all())
        live = {it.body for it in replies if it.status not in Reply.NOT_SENT}
        texts = [it.body for it in replies] + [it.request["text"] for it in self.jobs.filter(request__kind="edit")]
        return [it for it in dict.fromkeys(reversed(texts)) if it not in live]

    def save_state(self) -> None:
        """Work out the state, and save the ticket. Call it in the transaction of each change."""
        self.state = self._work_out_state()
        self.save()

    def _work_out_state(self) -> State:
        replies = list(self.replies.all())
        if any(it.status == Reply.Status.UNKNOWN for it in replies):
            return "unknown"
        if any(it.is_on_its_way for it in replies):
            return "sending"
        has_draft = any(it.status == Reply.Status.PENDING for it in replies)
        has_stopped = self.run_status in ("succeeded", "failed", "cancelled") or (
            self.run_status == "waiting" and has_draft
        )
        if (started := self.jobs.exclude(run_id="").last()) and not (started.run_id == self.run_id and has_stopped):
            return "working"
        if self.waiting_jobs.exists():
            return "queued"
        if has_draft:
            return "review"
        message, answers = self.last_message, (Entry.Kind.ANSWER, Entry.Kind.QUESTION, Entry.Kind.MAIL)
        if message.pk == self.closed_after:
            return "closed"
        is_answered = self.entries.filter(about=message, kind__in=answers).exists()
        return "answered" if is_answered and not self.is_handed_over else "with_staff"


class Entry(models.Model):
    """One line of a ticket's thread."""

    class Kind(models.TextChoices):
        CUSTOMER = "customer"
        TRIAGED = "triaged"
        SEARCHING = "searching"
        FOUND = "found"
        ANSWER = "answer"
        QUESTION = "question"
        MAIL = "mail"
        NOTE = "note", "Note, for staff only"

    ticket = models.ForeignKey(Ticket, models.CASCADE, related_name="entries")
    kind = models.CharField(max_length=16, choices=Kind)
    about = models.ForeignKey("self", models.CASCADE, null=True, help_text="The customer's message that led to it.")
    text = models.TextField()
    quotes = models.JSONField(default=list)
    at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ("pk",)
        constraints = (models.UniqueConstraint(fields=("about", "kind"), name="once_for_a_message"),)


class Job(models.Model):
    """A run to be started. It is saved with the message that calls for it, so the agent can be down."""

    ticket = models.ForeignKey(Ticket, models.CASCADE, related_name="jobs")
    by = models.ForeignKey(User, models.PROTECT)
    request = models.JSONField()
    traceparent = models.CharField(max_length=55, blank=True)
    run_id = models.CharField(max_length=64, blank=True)
    refused = models.BooleanField(default=False)

    class Meta:
        ordering = ("pk",)

    @property
    def request_id(self) -> str:
        return f"edit-{self.pk}" if self.request["kind"] == "edit" else f"message-{self.request['message']}"


class Reply(models.Model):
    """A draft, and what became of it: a copy of one approval and its effect. The agent's events set its status."""

    class Status(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        REJECTED = "rejected"
        EXPIRED = "expired"
        VOID = "void"
        SENDING = "sending"
        UNKNOWN = "unknown"
        SENT = "sent"
        FAILED = "failed"

    NOT_SENT = (Status.REJECTED, Status.EXPIRED, Status.VOID, Status.FAILED)

    ticket = models.ForeignKey(Ticket, models.CASCADE, related_name="replies")
    about = models.ForeignKey(Entry, models.CASCADE)
    approval_id = models.CharField(max_length=64, unique=True)
    effect_id = models.CharField(max_length=64)
    to = models.TextField()
    subject = models.TextField()
    body = models.TextField()
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    attempt = models.PositiveIntegerField(null=True, help_text="The latest attempt to send it, counting from 1.")
    approver = models.ForeignKey(User, models.PROTECT, null=True, help_text="The relay passes their approval on.")

    class Meta:
        ordering = ("pk",)

    @property
    def is_for_last_message(self) -> bool:
        return self.about_id == self.ticket.last_message.pk

    @property
    def is_on_its_way(self) -> bool:
        if self.status == self.Status.PENDING:
            return self.approver_id is not None
        return self.status in (self.Status.APPROVED, self.Status.SENDING)
