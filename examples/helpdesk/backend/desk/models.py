"""What a person reads. What the model remembers is in the agent service's own database."""

from typing import Literal

from django.contrib.auth.models import AbstractUser
from django.db import models

State = Literal["queued", "working", "review", "sending", "unknown", "answered", "with_staff"]
ENDED = ("succeeded", "failed", "cancelled")


class User(AbstractUser):
    tenant = models.SlugField()

    @property
    def principal(self) -> str:
        """Their name in the agent service."""
        return f"{'staff' if self.is_staff else 'customer'}-{self.pk}"

    def visible_tickets(self) -> "models.QuerySet[Ticket]":
        return Ticket.objects.filter(customer__tenant=self.tenant) if self.is_staff else self.tickets.all()


class Ticket(models.Model):
    customer = models.ForeignKey(User, models.PROTECT, related_name="tickets")
    subject = models.CharField(max_length=200)
    followed = models.BooleanField(default=True, db_index=True, help_text="Whether the agent has more to do or tell.")
    cursor = models.PositiveIntegerField(default=0, help_text="The last of the agent's events that is recorded here.")
    run_id = models.CharField(max_length=64, blank=True, help_text="The latest run, as of the cursor.")
    run_status = models.CharField(max_length=16, blank=True)

    @property
    def thread(self) -> str:
        return f"ticket-{self.pk}"

    @property
    def last_message(self) -> "Entry":
        return [it for it in self.entries.all() if it.kind == Entry.Kind.CUSTOMER][-1]

    @property
    def is_mailed(self) -> bool:
        """A message gets one mail at most: that is the effect's key."""
        return self.entries.filter(about=self.last_message, kind=Entry.Kind.MAIL).exists()

    @property
    def is_handed_over(self) -> bool:
        """Only a mail ends a hand-over, so an answer to a later "thanks" cannot hide it from staff."""
        entries = self.entries.all()
        mailed = max((it.about_id for it in entries if it.kind == Entry.Kind.MAIL), default=0)
        return any(it.kind == Entry.Kind.NOTE and it.about_id and it.about_id > mailed for it in entries)

    @property
    def next_job(self) -> "Job | None":
        return next((it for it in self.jobs.all() if not it.run_id and not it.refused), None)

    @property
    def is_working(self) -> bool:
        """Whether the last run that the agent accepted has yet to be seen to pause or end."""
        runs = [it.run_id for it in self.jobs.all() if it.run_id]
        return bool(runs) and (runs[-1] != self.run_id or self.run_status in ("queued", "running"))

    @property
    def state(self) -> State:
        replies, last = {it.status for it in self.replies.all()}, self.last_message
        if Reply.Status.UNKNOWN in replies:
            return "unknown"
        if replies & {Reply.Status.APPROVED, Reply.Status.SENDING}:
            return "sending"
        if self.is_working:
            return "working"
        if self.next_job:
            return "queued"
        if Reply.Status.PENDING in replies:
            return "review"
        answers = (Entry.Kind.ANSWER, Entry.Kind.QUESTION, Entry.Kind.MAIL)
        is_answered = any(it.about_id == last.pk and it.kind in answers for it in self.entries.all())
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
    key = models.UUIDField(null=True, db_index=True)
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
    """A draft, and what became of it: a copy of one approval and its effect, which only the agent's events change."""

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

    ticket = models.ForeignKey(Ticket, models.CASCADE, related_name="replies")
    about = models.ForeignKey(Entry, models.CASCADE)
    approval_id = models.CharField(max_length=64, unique=True)
    effect_id = models.CharField(max_length=64)
    to = models.TextField()
    subject = models.TextField()
    body = models.TextField()
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    attempt = models.PositiveIntegerField(null=True, help_text="The latest attempt to send it, counting from 1.")

    class Meta:
        ordering = ("pk",)
