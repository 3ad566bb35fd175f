"""An effect: its record, its states, and what can be said about its outcome."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Generic, TypeVar
from uuid import UUID

from counterfoil.core.errors import CounterfoilError, Problem

T_co = TypeVar("T_co", covariant=True)


class EffectStatus(StrEnum):
    PROPOSED = "proposed"
    STARTED = "started"
    ACCEPTED = "accepted"
    COMMITTED = "committed"
    UNDONE = "undone"
    FAILED = "failed"
    UNKNOWN = "unknown"
    ABANDONED = "abandoned"


# It may have reached the service, and nobody has said how it went.
OPEN = (EffectStatus.STARTED, EffectStatus.ACCEPTED, EffectStatus.UNKNOWN)
# While an effect is in one of these, no other may use its key.
HOLDS_KEY = (*OPEN, EffectStatus.COMMITTED)
# It happened and has a result, whether or not it still stands.
HAPPENED = (EffectStatus.COMMITTED, EffectStatus.UNDONE)


class Ending(StrEnum):
    """Why an effect is failed or abandoned."""

    DECLINED = "declined"
    DENIED = "denied"
    REJECTED = "rejected"
    EXPIRED = "approval_expired"
    SUPERSEDED = "superseded"
    DUPLICATE = "duplicate"  # A person said that it is the same as one that was sent.
    MISMATCH = "undo_mismatch"  # An undo that does not fit its original.
    FAILED = "failed"
    NOT_SENT = "not_sent"
    NEVER_APPLIED = "never_applied"
    # The run ended or went another way, or another run did it first. If the call comes back, it is new.
    DROPPED = "dropped"


# These end the run, and `retry` gives the call a new attempt. The others are refusals, told to the caller.
FATAL = (Ending.FAILED, Ending.NOT_SENT, Ending.NEVER_APPLIED)


@dataclass(frozen=True)
class Effect:
    """One row of the ledger."""

    id: str
    name: str
    arguments: dict[str, Any]
    status: EffectStatus
    result: Any
    error: Problem | None
    key: str | None
    idempotency_key: str | None
    reference: str | None
    """The service's name for it, if the service has accepted it."""
    undoes: str | None
    """The id of the effect that it reverses."""
    undone_by: str | None
    run_id: str
    """Empty, like its arguments and result, where a run met its key after retention had removed its own."""
    thread: str
    """Empty where a run was only given its result, and the thread is another user's."""
    node: str
    attempts: int
    amount: Any
    approved_by: tuple[str, ...]
    approved_via: dict[str, str]
    """For each of `approved_by` in whose name another user decided, that user."""
    policy_hash: str
    created_at: datetime
    updated_at: datetime
    summary: str | None
    asked: dict[str, Any] | None
    """The arguments that were first asked for, if an approver changed them."""


@dataclass(frozen=True)
class Applied(Generic[T_co]):
    """The effect happened, with this result."""

    result: T_co


@dataclass(frozen=True)
class NeverApplied:
    """The effect did not happen and the attempt can no longer land, so it may be sent again."""


@dataclass(frozen=True)
class NotSeen:
    """The service knows nothing of the effect yet. The attempt may still land."""


class Accepted(BaseException):
    """Raise this in an effect's body: the service has the request, and will finish it later.

    The run waits for `app.complete` or the effect's lookup. After `within`, the effect is unknown.

    It is no `Exception`, so that a retry decorator does not send the request again. For the same reason its arguments
    are checked only once it has left the body.

    It also counts inside an exception group, or behind a later error. No lookup extends `within`. Once a request was
    accepted, neither `NeverApplied` nor a `dedupe_window` has it sent again: only a person's `resolve` does. The effect
    stays accepted if its run is cancelled, and becomes unknown if the database is restored.
    """

    def __init__(self, reference: str | int | UUID, within: timedelta | float | str = "24h") -> None:
        super().__init__(reference, within)
        self.reference, self.within = reference, within

    def __str__(self) -> str:
        return f"{self.reference!r:.80}. A run can wait for that only if it is raised in the body of an @effect."


class Declined(CounterfoilError, RuntimeError):
    """The action was refused and nothing changed. The message is shown to the model.

    A `RuntimeError`, so that LangGraph's default `RetryPolicy` leaves it alone.

    Raised while a timeout, a lost connection or an HTTP 5xx is being handled, it leaves the effect unknown. From a
    lookup, it also settles nothing over a failure to connect, or over HTTP 401, 403, 404, 409 or 429.
    """

    code = "declined"


class NotSent(CounterfoilError):
    """The request certainly never left, so it is tried again."""

    code = "not_sent"

    def __init__(self, message: str = "The request was not sent.", *, code: str | None = None) -> None:
        super().__init__(message, code=code)


class Failed(CounterfoilError):
    """Nothing changed and trying again will not help. Ends the run."""

    code = "failed"


def lookup_delay(lookups: int) -> float:
    """Return the seconds until the next lookup: from 1, doubling up to 5 minutes to spare a service that is down."""
    return float(min(2 ** min(lookups, 9), 300))
