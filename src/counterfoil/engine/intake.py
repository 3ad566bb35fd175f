"""Accepting a request for a run. Every entry point builds a `Start`, which `accept` checks and records."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from counterfoil.core.errors import Conflict
from counterfoil.core.run import Pinned, RunStatus, WaitKind
from counterfoil.core.sdk_run import NewSdkRun
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects import ledger
from counterfoil.store.runs import held_requests, runs, sdk_runs, stops, threads, waits
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.runs import Request
from counterfoil.store.runs.sdk_runs import SdkRun
from counterfoil.store.schema import RunRecord, filled
from counterfoil.store.state import checkpoints
from counterfoil.store.undoing import reliance
from counterfoil.store.waiting.asleep import is_asleep

# The library's two ways with a thread that has a live run, and the SDK's four `multitask_strategy` values.
IfBusy = Literal["refuse", "supersede", "reject", "enqueue", "interrupt", "rollback"]


@dataclass(frozen=True)
class Fork:
    parent_id: str
    checkpoint_seq: int
    """The thread's `checkpoint_seq` when `state` was worked out."""
    state: Batch


@dataclass(frozen=True)
class Start:
    request: Request
    if_busy: IfBusy = "refuse"
    sdk_run: NewSdkRun | None = None
    """Set for every request that a server accepts. Only such a request can be held."""
    delay: float = 0
    dismisses: bool = False
    """Whether the request drops what a paused run waits for."""
    drops_questions: bool = False
    """Whether new input replaces a run that waits for nothing but the graph's own questions, as in LangGraph."""
    fork: Fork | None = None
    last_run: str | None = None
    """The thread's last run as the caller saw it. The request is refused if the thread has had another since."""


@dataclass(frozen=True)
class Intake:
    """What was put on record for a request."""

    run: RunRecord | None
    """None for a request that is held until its thread is free, or its time has come."""
    sdk_run: SdkRun | None = None
    policy: Pinned | None = None
    """The policy of a new run. None if the request had made its run before, or carries a run on."""


def accept(tx: Tx, start: Start, open_thread: Callable[[Tx], Thread] | None = None) -> Intake:
    """Record a request as a queued run, or hold it. `open_thread` locks its thread, under the caller's own rules."""
    request = start.request
    if earlier := runs.find_request(tx, request):
        return Intake(earlier)
    thread = open_thread(tx) if open_thread else runs.open_thread(tx, request.by, request.thread)
    is_idle = start.sdk_run is not None and held_requests.is_idle(tx, thread)
    live = None if is_idle else runs.live_run(tx, thread)
    has_moved = start.last_run not in (None, thread.last_run_id)
    if (live is not None or has_moved) and (earlier := runs.find_request(tx, request)):  # A twin got the lock first.
        return Intake(earlier)
    if has_moved:
        raise Conflict(
            f"Thread {thread.name!r} has had another run since {start.last_run}, so none was started. Read it again.",
            code="thread_moved",
        )
    if start.fork is not None:
        accepted = _accept_fork(tx, start, start.fork, thread, live)
    elif ((is_idle and request.base_id is None) or _make_room(tx, start, thread, live)) and not start.delay:
        accepted = _queue(tx, start, thread)
    else:
        assert start.sdk_run is not None
        held_requests.hold(tx, thread, replace(request, thread=thread.name), start.sdk_run, start.delay)
        accepted = Intake(None, sdk_runs.find(tx, start.sdk_run.id), request.policy)
    if accepted.run is not None and request.continues:
        reliance.require_none_undone(tx, accepted.run, thread)
    return accepted


def _queue(tx: Tx, start: Start, thread: Thread) -> Intake:
    new = start.sdk_run
    run = runs.accept(tx, thread, start.request, new.id if new else None)
    return Intake(run, sdk_runs.begin_first(tx, thread, run.id, new) if new else None, start.request.policy)


def _make_room(tx: Tx, start: Start, thread: Thread, live: RunRecord | None) -> bool:
    """Cancel what the request replaces, and return whether the thread is then free. Raise if it may not wait."""
    request, if_busy = start.request, start.if_busy
    if live is not None and live.undoing is not None:  # No request replaces an undo, but one can wait behind it.
        if if_busy in ("refuse", "supersede", "reject") or request.input is None:
            runs.require_not_undoing(live, thread)
        if if_busy != "enqueue":
            held_requests.drop_all(tx, thread.id, if_busy)
        return False
    if if_busy in ("refuse", "supersede"):
        if live is not None and if_busy == "refuse":
            raise Conflict(
                f"Thread {thread.name!r} is busy: run {live.id} is {live.status}. Let it finish, cancel it, or "
                "pass supersede=True to drop it.",
                code="thread_busy",
            )
        if live is not None:
            stops.cancel_if_live(tx, live, request.by, "superseded")
        return True
    if request.base_id is not None:  # It may have been pruned since it was read.
        checkpoints.required(tx, thread, "", request.base_id)
    is_paused = live is not None and live.status == RunStatus.WAITING and sdk_runs.open_of(tx, live) is None
    if live is not None and is_paused and is_asleep(tx, live.id):  # A library's run has no SDK run to keep open.
        is_paused = False
    if if_busy in ("interrupt", "rollback"):
        threads.clear(tx, thread, request.by, if_busy, roll_back=if_busy == "rollback")
        return True
    if is_paused and request.base_id is not None:
        threads.clear(tx, thread, request.by, "forked")
        return True
    if live is not None and is_paused and start.dismisses:
        stops.cancel_if_live(tx, live, request.by, "dismissed")
    elif live is not None and is_paused and start.drops_questions and _only_asks(tx, live):
        if not start.delay:  # A delayed one waits for the answer, like a request that was queued before the pause.
            stops.cancel_if_live(tx, live, request.by, "superseded")
    elif is_paused:
        raise Conflict(
            f"Thread {thread.name!r} is paused, and new input would drop what it waits for. Answer that with "
            "command.resume, or send multitask_strategy=interrupt to drop it.",
            code="thread_paused",
        )
    is_taken = bool(live and not is_paused) or any(it.due_at <= tx.now for it in held_requests.held(tx, thread.id))
    # With no input it would pass whatever breakpoint the run ahead of it came to, or repeat its last step.
    if is_taken and (if_busy == "reject" or request.input is None):
        raise Conflict(
            f"Thread {thread.name!r} is busy. Let its run stop, or send input with another multitask_strategy.",
            code="thread_busy",
        )
    return not is_taken


def _only_asks(tx: Tx, run: RunRecord) -> bool:
    """Return whether a paused run has no approval, pending or unused, and no effect whose outcome is open."""
    return all(
        wait.kind in (WaitKind.QUESTION, WaitKind.STUCK_UNDO) for wait in waits.of_run(tx, run.id)
    ) and not ledger.unsettled(tx, run.id)


def _accept_fork(tx: Tx, start: Start, fork: Fork, thread: Thread, live: RunRecord | None) -> Intake:
    runs.require_not_undoing(live, thread)
    if thread.checkpoint_seq != fork.checkpoint_seq or (live and live.status != RunStatus.WAITING):
        raise Conflict(f"Thread {thread.name!r} is busy. Let its run stop, or cancel it.", code="thread_busy")
    if live is not None:
        stops.cancel_if_live(tx, live, start.request.by, "forked")
    accepted = _queue(tx, start, thread)
    run = filled(accepted.run)
    tx.emit(thread.id, run.id, "run.forked", checkpoint=start.request.base_id, parent=fork.parent_id)
    fork.state.save(tx, thread, run.id)
    return accepted
