"""Loads a project in a child process, so that a part which hangs or ends its process cannot end the examination.

After such a part a new child starts over without it, since some checks need all the others in one process.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

from counterfoil.cli.commands.doctor.report import IF_SLOW, Part, Report
from counterfoil.cli.options import Scope
from counterfoil.cli.output import spinner
from counterfoil.core.errors import describe
from counterfoil.runtime.project.manifest import Project

# The child's own alarm comes first, and can say at which line it is stuck. This is for code that blocks the alarm.
_GRACE_SECONDS = 5
# Importing LangGraph with no bytecode, on a busy machine.
_STARTING_SECONDS = 180
_PRINTED_BYTES, _PRINTED_LINES = 1000, 5
_SERVER = "server", "Counterfoil's server"


def examine(project: Project, scope: Scope, timeout: int) -> Report:
    stopped: dict[tuple[str, str], Part] = {}
    while not isinstance(outcome := _attempt(project, scope, timeout, stopped), Report):
        if (outcome.kind, outcome.name) in (_SERVER, *stopped):
            return Report([*stopped.values(), outcome])
        stopped[outcome.kind, outcome.name] = outcome
    return outcome


def _attempt(project: Project, scope: Scope, timeout: int, stopped: dict[tuple[str, str], Part]) -> Report | Part:
    """Return a child's report, or the part at which it stopped."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryFile() as output, ours:
        child = context.Process(target=_as_child, args=(project, scope, timeout, stopped, (ours, theirs), output))
        child.start()
        theirs.close()
        assert child.pid is not None
        part, printed, seen = Part(*_SERVER), {}, 0
        try:
            with spinner.showing("Loading the project") as progress:
                progress.latest = lambda: part.title
                while True:
                    seconds = _STARTING_SECONDS if part.kind == "server" else timeout + _GRACE_SECONDS
                    said, size = _next(ours, child, seconds, output)
                    printed[part.kind, part.name], seen = _printed(output, seen, size), size
                    if not isinstance(said, Part):
                        break
                    part = said
        finally:
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)  # With whatever the project's code has started.
            child.kill()
            child.join()
    if isinstance(said, Report):
        for it in said.parts:
            it.printed = it.printed or printed.get((it.kind, it.name), "")
        return said
    return replace(part, error=said[0], cure=said[1], printed=printed[part.kind, part.name])


def _next(pipe: Connection, child: BaseProcess, seconds: int, output: IO[bytes]) -> tuple[Any, int]:
    """Return what the child says next, and how much it had printed by then.

    That is the part which it begins, its report, or why it stopped and the cure.
    """
    if not pipe.poll(seconds):
        return (f"It was still loading after {seconds} s.", IF_SLOW), _size(output)
    try:
        said, size = pipe.recv()
    except (EOFError, OSError):
        child.join(_GRACE_SECONDS)
        code = child.exitcode or 0
        how = f"the signal {-code}" if code < 0 else f"exit code {code}"
        said = f"It ended its process, with {how}.", "Import it with `python -X faulthandler` to see where."
        size = _size(output)
    return said, size


def _printed(output: IO[bytes], start: int, end: int) -> str:
    """Return the last lines of what the child printed between two offsets."""
    start = max(start, end - _PRINTED_BYTES)
    text = os.pread(output.fileno(), max(0, end - start), start).decode(errors="replace")
    return "\n".join(text.strip().split("\n")[-_PRINTED_LINES:])


def _size(output: IO[bytes]) -> int:
    return os.fstat(output.fileno()).st_size


def _as_child(
    project: Project,
    scope: Scope,
    timeout: int,
    stopped: dict[tuple[str, str], Part],
    pipes: tuple[Connection, Connection],
    output: IO[bytes],
) -> None:
    os.setsid()
    pipes[0].close()
    pipe = pipes[1]
    threading.Thread(target=_end_with_parent, args=(pipe,), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    sys.stdout = sys.stderr = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore")  # Libraries' warnings would crowd out what the project itself prints.

    def tell(said: object) -> None:
        pipe.send((said, _size(output)))

    try:
        from counterfoil.cli.backends.workspace import Workspace
        from counterfoil.cli.commands.doctor import environment

        findings = [*environment.differences(project)]
        space: Workspace | Exception
        try:  # It loads the project's variables, some of which LangGraph reads on import.
            space = scope.workspace()
        except Exception as error:
            space = error
        from counterfoil.cli.commands.doctor.loading import Examination

        report = Examination(project, space, tell, timeout, stopped).run()
        report.findings += findings
        tell(report)
    except Exception as error:
        tell((describe(error), "Mend any clash of versions, and try again."))
    os._exit(0)  # The project may have started threads, or registered work for the exit.


def _end_with_parent(pipe: Connection) -> None:
    pipe.poll(None)  # The parent never writes, so this returns when its end closes.
    os.killpg(0, signal.SIGKILL)
