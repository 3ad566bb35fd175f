"""One recorded run, and then a rerun for each point: a process that is killed there, and one that carries on.

Each process is a fork of this one, which has imported libraries but none of the user's code. Reruns take turns, since
they share the outside world. Before a loss is laid to a kill, a run that nobody kills has to go as the recording did.
"""

import multiprocessing
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryFile

from counterfoil.core.errors import InvalidInput
from counterfoil.crashtest import child, findings
from counterfoil.crashtest.child import Subject
from counterfoil.crashtest.findings import Finding, Log, Result
from counterfoil.crashtest.replies import Recorded
from counterfoil.store.db.probe import create

_OUTPUT_SHOWN = 500
_POLL = 0.02  # A process that a tool has forked keeps the pipe open, so its end is not always heard.


class Trial:
    def __init__(
        self, subject: Subject, folder: Path, *, read_only: Collection[str], reset: str | None, timeout: float
    ) -> None:
        self._subject, self._folder, self._reset, self._timeout = subject, folder, reset, timeout
        self._template, self._reruns = create(folder / "template.db"), 0
        self.live_calls = 0
        """How many model calls of the reruns were not in the recording."""
        self._replies: list[Recorded] = []
        self._recording = recording = self._run_child(self._begin(), None)
        if refusals := recording.all("refusal"):
            code, message = refusals[0]
            raise InvalidInput(f"{message} Give it with --answer." if code == "unanswered" else message, code=code)
        if recording.ending is None or recording.ending.status != "succeeded":
            raise InvalidInput(
                f"The graph has to succeed once with no kill, but {recording.outcome}", code="no_baseline"
            )
        self._replies, self.live_calls = recording.all("reply"), 0
        self._harmless = {*read_only, *recording.all("encloses")}
        self.points: list[str] = recording.all("point")
        self.tools = {it.name for it in recording.all("call")}
        self.timed_out = set(recording.ending.timed_out)
        for name in recording.ending.modules:  # Once here, and not in every process.
            with suppress(Exception):
                import_module(name)

    def _begin(self) -> Path:
        self.reset()
        self._reruns += 1
        return Path(shutil.copy(self._template, self._folder / f"{self._reruns}.db"))

    def reset(self) -> None:
        if (command := self._reset) is None:
            return
        with TemporaryFile() as output:  # Not a pipe, which a service that it starts would hold open.
            shell = subprocess.Popen(
                command, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
            try:
                code = shell.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise InvalidInput(f"--reset took more than {self._timeout:g} s.", code="reset_failed") from None
            finally:
                if shell.poll() is None:
                    os.killpg(shell.pid, signal.SIGKILL)
                    shell.wait()
            if code:
                output.seek(0)
                said = output.read().decode(errors="replace")[-_OUTPUT_SHOWN:]
                raise InvalidInput(f"--reset exited with {code}. {said}", code="reset_failed")

    def _run_child(self, db: Path, fatal: str | None, skipped: float = 0.0) -> Log:
        context, log = multiprocessing.get_context("fork"), Log()
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=child.main, args=(self._subject, db, theirs, fatal, self._replies, skipped))
        process.start()
        theirs.close()
        deadline = time.monotonic() + self._timeout
        try:
            with suppress(EOFError, OSError):
                while time.monotonic() < deadline and (process.is_alive() or ours.poll()):
                    if ours.poll(_POLL):
                        log.told.append(ours.recv())
            process.join(max(deadline - time.monotonic(), 0))
            code = process.exitcode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.kill()
            process.join()
            ours.close()
        self.live_calls += len(log.all("reply"))
        log.was_killed = code == -signal.SIGKILL and fatal in log.all("point")
        log.trouble = (
            f"it was still going after {self._timeout:g} s" if code is None else f"its process ended with {code}"
        )
        for _, message in log.all("refusal"):
            log.trouble = message
        return log

    def kill_at(self, point: str) -> Result:
        began = time.monotonic()
        return Result(point, self._findings_at(point), time.monotonic() - began)

    def _findings_at(self, point: str) -> list[Finding]:
        recording, harmless, can_reset = self._recording, self._harmless, self._reset is not None
        killed = self._run_child(db := self._begin(), point)
        if not killed.was_killed:
            return [findings.unclear(f"The rerun never came to this point: {killed.outcome}", can_reset=can_reset)]
        recovered = self._run_child(db, None, max(killed.all("skipped"), default=0.0))
        found = [
            *findings.repeats(recording, killed, recovered, harmless),
            *findings.doubts(recovered, can_reset=can_reset),
        ]
        if (short := findings.shortfall(recording, harmless, killed, recovered)) is None:
            return found
        if also := findings.shortfall(recording, harmless, self._run_child(self._begin(), None)):
            return [*found, findings.unclear(f"Even with no kill, {also}", can_reset=can_reset)]
        return [*found, findings.loss(short)]
