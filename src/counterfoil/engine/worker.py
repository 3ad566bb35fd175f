"""One process's share of the work: taking turns at runs, and driving their legs."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from counterfoil.core import faults
from counterfoil.core.effect import Effect
from counterfoil.core.errors import CounterfoilError, InvalidInput, LeaseLost, Problem, describe
from counterfoil.core.run import LIVE, MOVING, Run, RunStatus
from counterfoil.core.trace import trace_id_of
from counterfoil.engine import claims, intake, stopping
from counterfoil.engine.claims import Claim, Claimed
from counterfoil.engine.host import UNREAD, Driver, Finished, Host, StopReason
from counterfoil.engine.notifier import Notifier
from counterfoil.gate.concurrency import in_thread
from counterfoil.gate.current import Current
from counterfoil.gate.leg import Halt, Leg, Services
from counterfoil.gate.usage.budget_meter import Meter
from counterfoil.policy.document import Policy
from counterfoil.policy.sections import Budget
from counterfoil.policy.source import Source, restored
from counterfoil.store.db import notify
from counterfoil.store.db.database import Database, off_loop
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.runs import policies, queries, runs
from counterfoil.store.runs.heartbeat import Heartbeat
from counterfoil.store.runs.queries import RunRows
from counterfoil.store.schema import RunRecord
from counterfoil.store.undoing import undo_runs

log = logging.getLogger("counterfoil")

T = TypeVar("T")
H = TypeVar("H", bound=Host)

_LONGEST_POLL = 0.1  # While another process drives a run that a caller here is waiting for.


@dataclass(frozen=True, kw_only=True)
class Turn:
    """The result of one attempt to claim and drive a run."""

    is_moving: bool
    """Whether the run is queued or running, with a graph that this process has."""
    was_driven: bool = False
    stopped: Callable[[], Run] | None = None
    """Set if this turn brought the run to a stop. Returns the run as it then stood."""
    has_undo_on: bool = False
    """Whether the run's policy may have queued an undo as the run ended."""
    has_output: bool = False
    """Whether `stopped` has the run's output from its leg."""
    has_ended: bool = False
    """Whether this turn ended the run."""


class Worker(Generic[H]):
    tells_others = False
    """Whether it exchanges notifications with the other processes on its database."""

    def __init__(self, db: Database, host: H, policy: Source, lease: float, *, traces_content: bool) -> None:
        self.pid, self.db, self.host, self.policy = os.getpid(), db, host, policy
        self.heartbeat = Heartbeat(db, lease)
        self.owner = self.heartbeat.owner
        self.notifier = Notifier(db, tells_others=self.tells_others)
        self.services = Services(
            self.heartbeat, host.catalog, host.codec, self._current_of, self._effect_of, policy, traces_content
        )
        self.is_closing = False
        self._hands_back = self._drains = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._legs: dict[str, tuple[Leg, Driver]] = {}
        db.on_commit.append(self._drop_cancelled)

    async def start(
        self, start: intake.Start, *, wait: bool, feed: Any = None, open_thread: Callable[[Tx], Thread] | None = None
    ) -> Run:
        """Accept a run and, with `wait`, drive it to its first stop."""

        def record(tx: Tx) -> tuple[str, Claimed | None]:
            accepted = intake.accept(tx, start, open_thread)
            assert accepted.run is not None
            return accepted.run.id, claims.claim_accepted(tx, accepted, self.owner, self.host) if wait else None

        run_id, claimed = await off_loop(self.db.write, record)
        faults.reach("run.accepted")
        return await self.see_through(run_id, feed, claimed) if wait else await self.outcome(run_id, wait=False)

    async def outcome(self, run_id: str, *, wait: bool) -> Run:
        """Return a run at its next stop or, without `wait`, as it stands."""
        return await self.see_through(run_id) if wait else await off_loop(self._hand_over, run_id)

    def _hand_over(self, run_id: str) -> Run:
        run = self.read_run(run_id)
        if run.status == RunStatus.QUEUED and self.db.path is None:
            notify.send(self.db, [notify.WORK])
        return run

    def read_run(self, run_id: str) -> Run:
        return self.host.view(self.db.read(partial(RunRows.read, run_id=run_id)))

    def require_can_go_on(self, run_id: str) -> None:
        """Refuse, before anything is recorded, to wake a run that this code could not carry on."""
        run, thread = self.db.read(partial(runs.with_thread, run_id=run_id))
        program = self.host.at_hand(run)
        if program and thread.last_run_id == run.id and run.status not in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
            program.carry_over(run, thread)

    async def see_through(self, run_id: str, feed: Any = None, claimed: Claimed | None = None) -> Run:
        """Drive a run to its next stop. If another process has it, wait, and take over should that one die."""
        delay = 0.005
        while (turn := await self.carry_on(run_id, feed, claimed)).is_moving and not self.is_closing:
            await asyncio.sleep(delay)
            delay, claimed = min(delay * 2, _LONGEST_POLL), None
        if turn.stopped and turn.has_output:  # Nothing is left to read, so a thread would cost more than it saves.
            return turn.stopped()
        return await off_loop(turn.stopped or partial(self.read_run, run_id))

    async def carry_on(self, run_id: str, feed: Any = None, claimed: Claimed | None = None) -> Turn:
        """Drive a run's legs until it stops or is not free to be claimed."""
        turn = await self.take_turn(run_id, feed, claimed)
        was_driven = turn.was_driven
        while turn.was_driven and turn.is_moving:
            turn = await self.take_turn(run_id, feed)
        may_be_followed = turn.has_undo_on and not turn.is_moving
        if may_be_followed and (undo := await self.db.peek(partial(undo_runs.live_after, run_id=run_id))):
            faults.reach("undo.requested")
            await self.see_through(undo.id)
            return Turn(is_moving=False, was_driven=was_driven)
        return replace(turn, was_driven=was_driven)

    async def take_turn(self, run_id: str, feed: Any = None, claimed: Claimed | None = None) -> Turn:
        """Drive one leg of a run, claiming it first if that has not been done."""
        if claimed is not None:
            return await self._drive(*claimed, feed)
        run, thread, now = await self.db.peek(lambda tx: (*runs.with_thread(tx, run_id), tx.now))
        is_ours = self.host.graph_name(run) is not None
        if not is_ours or self._hands_back or self._drains or not runs.is_claimable(run, thread, self.owner, now):
            return Turn(is_moving=is_ours and run.status in MOVING, has_undo_on=bool(run.undo_on))
        async with AsyncExitStack() as stack:
            try:
                program = await stack.enter_async_context(self.host.open(run, thread.name))
            except InvalidInput as error:
                await self.fail_unclaimed(run_id, error)
                return Turn(is_moving=True)

            def claim() -> Claimed | None:
                migrated = program.carry_over(run, thread)
                return self.db.write(lambda tx: claims.claim_if_free(tx, run, thread, self.owner, program, migrated))

            claimed = await off_loop(claim)
            return await self._drive(*claimed, feed) if claimed else Turn(is_moving=True)

    async def fail_unclaimed(self, run_id: str, error: CounterfoilError) -> None:
        problem = Problem(error.code, error.message)
        await off_loop(self.db.write, lambda tx: claims.fail_if_free(tx, run_id, self.owner, problem))

    @contextmanager
    def leg(self, claim: Claim, context: Callable[[], Any], loop: asyncio.AbstractEventLoop) -> Iterator[Leg]:
        """Keep a claim's lease while the block lasts. The leg begins closed if its context cannot be restored."""
        run, given, problem = claim.run, None, None
        with self.heartbeat.journal(claim.thread, run.id) as journal:
            journal.hand_over = self.notifier.hand_over
            faults.reach("leg.claimed")
            try:
                given = context()
            except Exception as error:
                problem = Problem("bad_context", f"The run's context could not be restored: {describe(error)}")
            current = current_of(run, claim.thread.name, given, claim.policy)
            budget = claim.policy._ours.budget if run.undoing is None else Budget()  # Not even time stops an undo.
            meter = Meter(run, budget, claim.granted, journal)
            yield Leg(run, current, journal, self.services, loop, meter, closure=problem)

    async def _drive(self, claim: Claim, driver: Driver, feed: Any) -> Turn:
        run = claim.run
        with self.leg(claim, driver.context, asyncio.get_running_loop()) as leg:
            _log("Run %s is running", run)
            self._legs[run.id] = ours = leg, driver
            try:
                if self._drains:
                    driver.drain()
                if self._hands_back:
                    leg.close(Halt.HANDED_BACK)
                reason = leg.closure if isinstance(leg.closure, Problem) else await driver.drive(leg, feed)
            finally:
                if self._legs.get(run.id) is ours:
                    del self._legs[run.id]
            try:
                if isinstance(reason, BaseException):
                    raise reason
                status, read = await off_loop(stopping.stop, leg, reason, partial(self._stopped, driver, reason))
            except LeaseLost:
                return Turn(is_moving=True, was_driven=True)
        _log(f"Run %s is now {status}", run)
        if (task := asyncio.current_task()) and task.cancelling():  # The event loop itself is shutting down.
            raise asyncio.CancelledError
        return Turn(
            is_moving=status in MOVING,
            was_driven=True,
            stopped=None if status in MOVING else read,
            has_undo_on=bool(run.undo_on),
            has_output=isinstance(reason, Finished) and reason.output is not UNREAD,
            has_ended=status not in LIVE,
        )

    def _stopped(
        self, driver: Driver, reason: StopReason, tx: Tx, run: RunRecord
    ) -> tuple[RunStatus, Callable[[], Run]]:
        driver.note_stop(tx, run, reason)
        return run.status, self._reader(tx, run.id, reason.output if isinstance(reason, Finished) else UNREAD)

    def _reader(self, tx: Tx, run_id: str, output: Any) -> Callable[[], Run]:
        """Return a function that shows the run as it stands in this transaction."""
        return partial(self.host.view, RunRows.read(tx, run_id), output)

    def _drop_cancelled(self, tx: Tx) -> None:
        """Stop a cancelled run's leg now, if it is here. Elsewhere, its next write or heartbeat does."""
        for run_id in tx.cancelled_runs:
            if found := self._legs.get(run_id):
                found[0].close(LeaseLost())

    def _current_of(self, run_id: str) -> Current:
        run, thread = self.db.read(partial(runs.with_thread, run_id=run_id))
        policy = restored(self.db.read(partial(policies.of_run, run=run)))
        return current_of(run, thread.name, self.host.context_of(run), policy)

    def _effect_of(self, effect_id: str) -> Effect:
        return self.host.effect_view(self.db.read(partial(queries.get, kind=queries.EffectDetails, id=effect_id)))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Begin work that goes on if its caller leaves."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    async def close(self, *, hand_back: bool) -> None:
        """Let the legs in flight reach their next stop, or stop them now and queue their runs again."""
        self.is_closing = True
        if hand_back:
            self.hand_back()
        while self._is_busy():
            await asyncio.sleep(0.005)
        if self.heartbeat.is_sending:  # An attempt past its timeout may never end, but must be vouched for until then.
            in_thread(self._release_when_idle)
        else:
            await off_loop(self.release)

    def drain(self) -> None:
        """Claim no more, and queue each run again once its present step is over."""
        self.is_closing = self._drains = True
        for _, driver in list(self._legs.values()):
            driver.drain()

    def hand_back(self) -> None:
        """Claim no more, and queue each run again at once."""
        self._hands_back = True
        for leg, _ in list(self._legs.values()):
            leg.close(Halt.HANDED_BACK)

    def release(self) -> None:
        self.notifier.close()
        self.heartbeat.close()
        self.host.close()
        self.db.close()

    def abandon(self) -> None:
        """Close the worker of an app that was collected while open. The collector may run on any thread."""
        if self.pid == os.getpid() and not self.is_closing:
            self.is_closing = True
            in_thread(self._release_when_idle)

    def _release_when_idle(self) -> None:
        while self._is_busy() or self.heartbeat.is_sending:
            time.sleep(0.1)
        self.release()

    def _is_busy(self) -> bool:
        return any(task.get_loop().is_running() for task in list(self._tasks))


def current_of(run: RunRecord, thread: str, context: Any, policy: Policy) -> Current:
    return Current(runs.requester(run), run.id, run.request_id, thread, context, policy)


def _log(message: str, run: RunRecord) -> None:
    log.info(message, run.id, extra={"run_id": run.id, "trace_id": trace_id_of(run.id, run.traceparent)})
