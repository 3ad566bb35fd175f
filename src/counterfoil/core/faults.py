"""Named moments at which a test can kill, freeze or hold the process, instead of guessing with sleeps."""

from collections.abc import Callable
from typing import Literal, get_args

Point = Literal[
    "run.accepted",  # the run is on record; the graph has not begun
    "leg.claimed",  # the lease is held; nothing of this leg is written
    "checkpoint.queued",  # a checkpoint waits in memory
    "checkpoint.committed",  # a batch of checkpoints and task writes is durable
    "effect.proposed",  # the approval is on record; the task has not paused
    "effect.starting",  # the call is about to go to the ledger
    "effect.started",  # the start is on record; the body has not run
    "effect.sent",  # the body is over; its outcome is not on record
    "effect.recorded",  # the outcome is on record; the graph has not seen it
    "effect.accepted",  # the service's reference is on record; the task has not paused
    "effect.completed",  # a callback is on record; the run has not gone on
    "effect.looked_up",  # the service has answered a lookup; the answer is not on record
    "undo.listed",  # what `undo()` will reverse is on record; none of it has been
    "effect.undone",  # an undo and its original's new state are on record; the graph has not seen that
    "approval.decided",  # the decision is on record; the run has not gone on
    "approval.edited",  # likewise for a change to its arguments
    "question.answered",  # likewise for an answer
    "wait.begun",  # a timer, or a wait for a signal, is on record; the task has not paused
    "timer.fired",  # the timer's end is on record; the graph has not seen it
    "signal.received",  # the signal is on record; the run has not gone on
    "signal.used",  # a wait has taken its signal; the graph has not seen the value
    "undo.requested",  # an undo from outside is on record; its run has not begun
    "leg.stopping",  # the graph has paused or ended; the run still reads as running
    "leg.stopped",  # the stop is on record; the caller has not been told
]
POINTS: tuple[Point, ...] = get_args(Point)
# These are no part of an ordinary run.
Chore = Literal[
    "effect.held",  # a call that may repeat an earlier one has begun to wait for its siblings
    "prune.committed",  # a batch of a thread's checkpoints, blobs or runs is gone, or the thread itself
    "audit.read",  # a page of the audit has been read; the export is not complete
]

hooks: list[Callable[[str], None]] = []


def reach(point: Point | Chore) -> None:
    for hook in hooks:
        hook(point)
