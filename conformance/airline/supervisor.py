"""Starts the airline and one worker after another, and kills each worker as the plan says."""

import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from conformance.airline import service, worker
from conformance.airline.client import Airline
from conformance.airline.desk import Desk, Record
from conformance.airline.kills import Cue, Kill
from conformance.airline.recordings import Conversation
from conformance.airline.replay import Replay

# Importing LangChain takes seconds. A fork server does it once, and has never opened a database.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [f"conformance.airline.{module}" for module in ("worker", "on_counterfoil", "on_stock")] + ["psycopg"]
)

# Far longer than any turn takes, or reading every conversation back.
_SILENCE = 120


class Stalled(Exception):
    """A process hung, or ended without being killed."""


@dataclass(frozen=True)
class Outcome:
    log: Path
    records: dict[str, Record]
    kills: list[Kill]
    """Those that ended a live worker by SIGKILL."""
    seconds: float


class _Child:
    def __init__(self, target: Callable[..., None], *arguments: Any) -> None:
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=target, args=(*arguments, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()

    def receive(self) -> Any:
        if not self._pipe.poll(_SILENCE):
            raise Stalled(f"A process said nothing for {_SILENCE} s.")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Stalled("A process ended by itself. Its error is above.") from None

    def go_on(self) -> None:
        self._pipe.send(None)

    def join(self) -> None:
        self._process.join(_SILENCE)
        if self._process.exitcode != 0:
            raise Stalled("The last worker did not close cleanly.")

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        if self._process.exitcode != -signal.SIGKILL:
            raise Stalled("A worker ended by itself before it could be killed. Its error is above.")


def replay(
    open_desk: Callable[[Replay], Desk], conversations: list[Conversation], plan: list[Kill], log: Path, *, fences: bool
) -> Outcome:
    with _Child(service.serve, conversations, log, fences) as airline:
        job = worker.Job(open_desk, conversations, Airline(airline.receive()))
        began = time.monotonic()
        kills = _run_workers(job, plan)
        seconds = time.monotonic() - began
        job.airline.ask("flush")
        with _Child(worker.read, job) as reader:
            return Outcome(log, reader.receive(), kills, seconds)


def _run_workers(job: worker.Job, plan: list[Kill]) -> list[Kill]:
    turns = sum(len(conversation.turns) for conversation in job.conversations)
    ahead, acknowledged = {kill.cue: kill for kill in plan}, 0
    done: list[Kill] = []
    while True:
        with _Child(worker.work, job, acknowledged, set(ahead)) as child:
            # What a worker says after its cue is never read, so a turn that it did finish is delivered again.
            while not isinstance(heard := child.receive(), Cue):
                acknowledged = heard
                _show_progress(f"turn {acknowledged} of {turns}, {len(done)} kills")
                if acknowledged == turns:
                    _show_progress("")
                    child.go_on()
                    child.join()
                    return done
            kill = ahead.pop(heard)
            _strike(child, kill, job.airline)
            done.append(kill)


def _strike(child: _Child, kill: Kill, airline: Airline) -> None:
    if kill.fate is None:
        child.go_on()
        time.sleep(kill.delay)
        child.kill()
        return
    airline.ask("trap", fate=kill.fate)
    child.go_on()
    if not airline.ask("caught"):
        raise Stalled(f"The write at message {kill.cue.position} of {kill.cue.conversation} was never sent.")
    child.kill()
    if not airline.ask("release"):
        raise Stalled("The airline did not let go of the write that it held.")


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
