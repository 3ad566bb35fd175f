"""Gives each case a database of its own, and starts one process after another until its requests have ended."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

from langgraph.func import entrypoint

from conformance.programs import source
from conformance.programs.fork_server import Died, ForkServer
from conformance.programs.log import Entry, Log
from conformance.programs.model import Case, Effect, Loop, Part, Program
from conformance.programs.worker import Job
from counterfoil import App

# Under these three, `values` gives three different forms, and small sets have different orders.
HASH_SEEDS = (1, 2, 3)
# It takes the common paths once, so that their imports and compiled statements are there before the first fork.
_WARM_UP = Case(
    Program(
        (
            Part((Loop(Effect("mail"), ("ann", "bob"), runner="pool"), "question"), "subgraph"),
            Part((Loop(Effect("refund", "template", approve=True), ("cyd",)),), "task"),
            Part((Loop(Effect("invite", recovery="lookup"), ("dee",), text="model"),)),
        )
    ),
    mishaps=(("ann", "reply lost"), ("dee", "request lost")),
)


class Runner:
    def __init__(self, stack: ExitStack, postgres: Any, hold: float, without: str | None = None) -> None:
        """Start the fork servers, which end with the stack. `postgres` is a running server, or None for SQLite."""
        self._postgres, self._hold, self._without = postgres, hold, without
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="counterfoil-programs-")))
        self._template = postgres.create() if postgres else self._folder / "template.db"
        with App(entrypoint()(lambda _: None), postgres.url(self._template) if postgres else self._template) as app:
            app.runs()
        self._servers = []
        for seed in HASH_SEEDS:
            folder, db = stack.enter_context(self._prepared(_WARM_UP))
            job = Job(_WARM_UP, _WARM_UP.tickets[0], folder, db, None, hold)
            self._servers.append(stack.enter_context(ForkServer(seed, self._folder, job)))
        for server in self._servers:
            server.wait_until_ready()

    @contextmanager
    def _prepared(self, case: Case) -> Iterator[tuple[Path, str]]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
            (folder / "program.py").write_text(source.render(case))
            if self._postgres:
                name = self._postgres.create(self._template)
                stack.callback(self._postgres.drop, name)
                yield folder, self._postgres.url(name)
            else:
                yield folder, f"sqlite:///{shutil.copy(self._template, folder / 'counterfoil.db')}"

    def run(self, case: Case, keep: Path | None = None) -> list[Entry]:
        """Run a case to its end, and return its log."""
        with self._prepared(case) as (folder, db):
            log, servers, kills = Log(folder), cycle(self._servers), iter(case.kills)
            kill = next(kills, None)
            for ticket in case.tickets:
                while not log.read("ended", ticket=ticket):
                    killed = len(log.read("killed"))
                    try:
                        kill = next(servers).run(Job(case, ticket, folder, db, kill, self._hold, self._without))
                    except Died:
                        kill = next(kills, None)
                        if len(log.read("killed")) == killed:
                            errors = (folder / "stderr.txt").read_text()
                            log.add("ended", ticket=ticket, status="crashed", message=errors[-4000:])
                if log.read("ended", ticket=ticket)[0]["status"] not in ("succeeded", "failed", "cancelled"):
                    break  # The run is still live, and a later request might only be waiting for it.
            if keep:
                shutil.copytree(folder, keep, dirs_exist_ok=True)
            return log.read()
