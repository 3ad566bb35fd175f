"""The states of an effect in the ledger, and every transition between them.

Users see an `EffectStatus`. The ledger's states are finer, since they also say what may safely happen next.
"""

from enum import Enum, StrEnum, auto

from counterfoil.core.effect import EffectStatus


class State(StrEnum):
    PROPOSED = "proposed"
    REPROPOSED = "reproposed"  # It was presumed sent after a restore, was not, and still needs its approval.
    STARTED = "started"
    NOT_SENT = "not_sent"  # Its attempt reported that the request never left, so it may be sent again.
    ACCEPTED = "accepted"  # The service has it, and will say how it ends.
    UNKNOWN = "unknown"
    UNAPPROVED = "unapproved"  # It is presumed sent after a restore, and its approval is not on record.
    NOT_APPLIED = "not_applied"  # A lookup or a person found that no attempt was applied, so it may be sent again.
    COMMITTED = "committed"
    UNDONE = "undone"
    FAILED = "failed"
    ABANDONED = "abandoned"


class Change(Enum):
    START = auto()
    ABANDON = auto()
    ACCEPT = auto()
    LOSE_REPLY = auto()
    FIND_NOT_APPLIED = auto()
    COMMIT = auto()
    UNDO = auto()
    FAIL = auto()
    PRESUME_SENT = auto()
    PRESUME_SENT_UNAPPROVED = auto()


STATUS = {
    **{State(status): status for status in EffectStatus},
    State.REPROPOSED: EffectStatus.PROPOSED,
    State.NOT_SENT: EffectStatus.STARTED,
    State.UNAPPROVED: EffectStatus.UNKNOWN,
    State.NOT_APPLIED: EffectStatus.UNKNOWN,
}
KNOWN_NOT_APPLIED = (State.REPROPOSED, State.NOT_SENT, State.NOT_APPLIED)

_PROPOSALS = (State.PROPOSED, State.REPROPOSED)
_SENT = (State.STARTED, State.NOT_SENT, State.UNKNOWN, State.NOT_APPLIED)
_OPEN = (*_SENT, State.ACCEPTED, State.UNAPPROVED)

TRANSITIONS: dict[Change, dict[State, State]] = {
    Change.START: dict.fromkeys((*_PROPOSALS, *_SENT), State.STARTED),
    Change.ABANDON: dict.fromkeys(_PROPOSALS, State.ABANDONED),
    Change.ACCEPT: dict.fromkeys(_SENT, State.ACCEPTED),
    Change.LOSE_REPLY: dict.fromkeys((State.STARTED, State.ACCEPTED), State.UNKNOWN),
    Change.FIND_NOT_APPLIED: {
        **dict.fromkeys((State.STARTED, State.NOT_SENT), State.NOT_SENT),
        **dict.fromkeys((State.ACCEPTED, State.UNKNOWN, State.NOT_APPLIED), State.NOT_APPLIED),
        State.UNAPPROVED: State.REPROPOSED,
    },
    # A person may replace a committed result that does not fit its type.
    Change.COMMIT: dict.fromkeys((*_OPEN, State.COMMITTED), State.COMMITTED),
    Change.UNDO: {State.COMMITTED: State.UNDONE},
    Change.FAIL: dict.fromkeys(_OPEN, State.FAILED),
    Change.PRESUME_SENT: {**dict.fromkeys((*_PROPOSALS, *_OPEN), State.UNKNOWN), State.UNAPPROVED: State.UNAPPROVED},
    Change.PRESUME_SENT_UNAPPROVED: dict.fromkeys(_PROPOSALS, State.UNAPPROVED),
}
"""For each change, the state that it leads to from each state in which it is allowed."""


def states_of(*statuses: str) -> list[State]:
    """Return the states that users see as one of these statuses."""
    return [state for state in State if STATUS[state] in statuses]
