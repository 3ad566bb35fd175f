"""Runs a case in one process, until the request ends, the case calls for a restart, or the process is killed."""

import importlib.util
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.programs.log import Log
from conformance.programs.model import Case, Kill
from conformance.programs.person import PATIENCE, Person
from counterfoil import App, Policy, Principal, Run
from counterfoil.core import faults, limits

_REQUESTER = Principal("alice")
# On PostgreSQL each kill costs this long. On SQLite a death is known at once.
_LEASE = 2
# A run that asks nobody is stuck after this long. That covers a lapsed lease and several rounds of lookups.
_STUCK_SECONDS = 15


@dataclass(frozen=True)
class Job:
    case: Case
    ticket: str
    folder: Path
    """It holds `program.py` and the log."""
    db: str
    kill: Kill | None
    hold: float
    without: str | None = None
    """The guard to take out."""


class _Killer:
    def __init__(self, kill: Kill | None, log: Log) -> None:
        self.kill, self._log = kill, log
        self._lock = threading.Lock()

    def __call__(self, point: str) -> None:
        with self._lock:
            if self.kill and self.kill.point == point:
                self.kill = Kill(point, self.kill.nth - 1)
                if self.kill.nth == 0:
                    self._log.add("killed", point=point)
                    os.kill(os.getpid(), signal.SIGKILL)


def work(job: Job) -> Kill | None:
    """Return what is left of the job's kill, for the next process. How the request ended goes to the log."""
    log = Log(job.folder)
    log.add("process", hash_seed=os.environ.get("PYTHONHASHSEED"))
    limits.HOLD_SECONDS = job.hold
    faults.hooks[:] = [killer := _Killer(job.kill, log)]
    policy = Policy({"undo_on": ["failed", "cancelled"]}) if job.case.program.undo_on else None
    with App(_load(job.folder), job.db, policy=policy, lease=_LEASE) as app:
        if ending := _drive(app, job, _person(app, job, log)):
            log.add("ended", ticket=job.ticket, **ending)
    return killer.kill


def _person(app: App, job: Job, log: Log) -> Person:
    if not job.case.program.trips:
        return Person(app, job.case, log)
    from conformance.programs.trips import agent, guards  # Release 0.1.0 lacks what these import.

    guards.take_out(job.without)
    return agent.TravelAgent(app, job.case, log, job.ticket, job.db)


def _load(folder: Path) -> Any:
    spec = importlib.util.spec_from_file_location("program", folder / "program.py")
    sys.modules["program"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.graph


def _drive(app: App, job: Job, person: Person) -> dict[str, str] | None:
    def carry_on() -> Run:
        return person.follow(app.start({"visited": []}, by=_REQUESTER, thread=job.ticket, request_id=job.ticket))

    is_new = not app.runs(by=_REQUESTER, thread=job.ticket)
    run, has_driven, idle_since = carry_on(), is_new, time.monotonic()
    while run.status not in ("succeeded", "failed", "cancelled"):
        if person.has_had_enough(run):
            return {"status": "asking", "message": f"One action was put to the person over {PATIENCE} times."}
        if inbox := person.inbox(run):
            if has_driven and job.case.restarts_at_pauses:
                return None
            for answer in {"oldest first": inbox[:1], "newest first": inbox[-1:]}.get(job.case.answers, inbox):
                answer()
            has_driven, idle_since = True, time.monotonic()
        elif time.monotonic() - idle_since > _STUCK_SECONDS:
            effects = ", ".join(
                f"{effect.name}({effect.key or effect.arguments['to']}) {effect.status}" for effect in run.effects
            )
            return {"status": "stuck", "message": f"It is {run.status}, with {effects or 'no effects'}."}
        else:
            time.sleep(0.1)
            app.recover()
        run = carry_on()
    error = {"code": run.error.code, "message": run.error.message} if run.error else {}
    return {"status": str(run.status), **error}
