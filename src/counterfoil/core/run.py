"""`Run`, and the other records that callers read back."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from counterfoil.core.approval import Approval
from counterfoil.core.effect import Effect
from counterfoil.core.errors import RunProblem


class Pinned(NamedTuple):
    """A policy as it is stored."""

    hash: str
    mode: str | None
    text: str


NO_POLICY = Pinned(hashlib.sha256(b"{}").hexdigest(), None, "{}")

MCP_RUN = "served"
"""The `shape` of a run that has no graph, and is one call of an effect that an MCP client made."""
MCP_KEYED_SCOPE = "call"
"""The scope of an MCP call that has a client's key, in every run of its thread."""
MCP_PREFIX = "mcp:"
"""An MCP run's `graph` is this prefix and the effect's name."""
MCP_UNDO = "served_undo"
"""The `shape` of a run that undoes an MCP run's effect. It has no client, so any worker may drive it."""

THREAD_CREATED = "thread.created"
EVENTS_REMOVED = "events.removed"
"""The kind of the event that stands for all of a thread's events up to its own number, once retention has them."""


class RunStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


MOVING = (RunStatus.QUEUED, RunStatus.RUNNING)
# A thread has at most one run in these.
LIVE = (*MOVING, RunStatus.WAITING)


class WaitKind(StrEnum):
    """What a run can wait for."""

    APPROVAL = "approval"  # It is due when the approval expires.
    QUESTION = "question"
    UNKNOWN_EFFECT = "effect"  # It is due at the next lookup, and outlasts its run.
    SHARED_EFFECT = "shared_effect"  # Another run's open effect, which holds the key of one of this run's calls.
    ACCEPTED_EFFECT = "accepted_effect"  # Its service will say later how it went.
    STUCK_UNDO = "stuck_undo"  # An effect whose undo was refused. It holds up no run, and outlasts its own.
    TIMER = "timer"
    SIGNAL = "signal"  # It is due at its timeout.


class QuestionStatus(StrEnum):
    PENDING = "pending"
    ANSWERED = "answered"
    VOID = "void"


@dataclass(frozen=True)
class Question:
    """The graph's own `interrupt()`, or a stop at `interrupt_before` or `interrupt_after`."""

    id: str
    value: Any
    response_schema: dict[str, Any] | None
    node: str
    run_id: str
    thread: str
    created_at: datetime
    status: QuestionStatus
    answer: Any
    answered_by: str | None
    refusal: str | None
    """Why the graph would not take the last answer, if that is why it is pending again."""


@dataclass(frozen=True)
class Wait:
    """Something that a run waits for."""

    id: str
    """That of the approval, question or effect, where it waits for one."""
    kind: WaitKind
    name: str | None
    """The signal's or the effect's."""
    node: str
    until: datetime | None
    """When it ends, if nothing ends it sooner."""
    created_at: datetime
    run_id: str
    thread: str


@dataclass(frozen=True)
class Usage:
    """A run's own. Its budget also counts the runs that it was forked from."""

    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    steps: int = 0
    cost: Decimal = Decimal(0)
    """In US dollars, of the calls whose model has a price."""
    active_time: float = 0.0
    """In seconds."""


@dataclass(frozen=True)
class Parent:
    """The run that another was forked from, whose unfinished step it took over, or whose effects it undoes."""

    run_id: str
    kind: Literal["fork", "continuation", "undo"]
    checkpoint: str | None
    """Where a fork set out."""


@dataclass(frozen=True)
class Run:
    """A request, from its acceptance to its end, as it stood when it was read."""

    id: str
    thread: str
    status: RunStatus
    output: Any
    """The graph's state. None before the run has any, or where the app does not have its graph."""
    error: RunProblem | None
    approvals: list[Approval]
    """Those that are pending."""
    questions: list[Question]
    """Those that are pending."""
    waits: list[Wait]
    """All that it waits for, oldest first. Approvals and questions are here too."""
    effects: list[Effect]
    """Those that it asked for. One with another `run_id` answered its call from the ledger, and was not sent again."""
    undoes: tuple[str, ...]
    """The ids of the effects that it was made to undo. Only a run that has no graph has any."""
    usage: Usage
    models: dict[str, list[str]]
    """Those that it called, each with the SHA-256 of every system prompt that it was given."""
    policy_hash: str
    graph: str
    tenant: str
    requester: str
    request_id: str | None
    trace_id: str
    created_at: datetime
    updated_at: datetime
    request: str | None
    """The start of the last user message in its input, or else of that input as JSON. A fork has its parent's."""
    parent: Parent | None
    attempts: int
    """One, and one more for each retry."""
    undo_on: tuple[RunStatus, ...]
    """The endings at which its policy has its effects undone."""
    limited: bool
    """Whether this is an approver's view, which has only what their roles open."""


@dataclass(frozen=True)
class Event:
    """A line of a thread's record. `seq` counts from 1 with no gaps, and is the cursor for `after`.

    A `token` event is live only and no part of the record. It repeats the `seq` before it.
    """

    seq: int
    kind: str
    data: dict[str, Any]
    run_id: str | None
    """None for what happens to a thread between its runs."""
    at: datetime


@dataclass(frozen=True)
class Checkpoint:
    """A thread's state between two steps."""

    id: str
    parent_id: str | None
    step: int
    values: Any
    next: tuple[str, ...]
    created_at: datetime
