"""The demo's processes: a shop for each side, and agents that can be killed."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from counterfoil.cli.commands import scaffold
from counterfoil.core.errors import describe

REQUEST = "Refund 120.00 on order A1, the lamp arrived broken"
AT_THE_KILL = None
"""Sent in place of a line, by an agent whose refund the shop has just taken."""

_AGENTS = "counterfoil.cli.commands.demo.agents"
# The first process imports LangGraph, perhaps with no bytecode on a busy machine. Any longer is a hang.
_PATIENCE = 120


@dataclass(frozen=True)
class Stage:
    folder: Path
    shop_url: str

    def shop_counts(self) -> Any:
        with build_opener(ProxyHandler({})).open(f"{self.shop_url}/counts", timeout=_PATIENCE) as response:
            return json.load(response)


@contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """Write a new support desk to `folder`, and run its shop for the length of the block."""
    scaffold.write(folder)
    command = [sys.executable, "-I", str(folder / "desk" / "standin.py"), "serve", str(folder / "shop.db")]
    # The shop ends when its input closes, and so cannot outlive us.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as shop:
        assert shop.stdout is not None
        yield Stage(folder, shop.stdout.readline().strip())


def play(part: str, stage: Stage, say: Callable[[str], None], *, kill: bool) -> int:
    """Run one function of `agents` in a new process, passing on what it says. Returns its exit code."""
    context = _context()
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_act, args=(part, stage, theirs), daemon=True)
    process.start()
    theirs.close()
    say(f"Process {process.pid} starts.")
    try:
        for said in _lines(ours):
            if said is AT_THE_KILL:
                process.kill()
                say(f"The shop takes the payment. Process {process.pid} is killed (SIGKILL) before it can note that.")
            else:
                say(said)
        process.join(_PATIENCE)
    finally:
        process.kill()
        process.join()
    if (process.exitcode != 0) != kill:
        raise RuntimeError(f"the demo's process {process.pid} ended with code {process.exitcode}")
    return int(process.exitcode)


def _context() -> Any:
    """Return a multiprocessing context. A fork server imports LangGraph once for all four processes, and no more."""
    os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")
    # Its socket lies in the temporary folder, and the whole path of a socket has to fit in about 100 bytes.
    if "forkserver" not in multiprocessing.get_all_start_methods() or len(os.fsencode(tempfile.gettempdir())) > 60:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_AGENTS])
    return context


def _lines(pipe: Connection) -> Iterator[str | None]:
    while pipe.poll(_PATIENCE):
        try:
            said = pipe.recv()
        except EOFError:
            return
        if isinstance(said, Exception):
            raise said
        yield said
    raise TimeoutError("the demo's agent stopped answering")


def _act(part: str, stage: Stage, pipe: Connection) -> None:
    try:
        getattr(import_module(_AGENTS), part)(stage, pipe)
    except KeyboardInterrupt:
        pass  # Ctrl-C reaches the command too, which reports it.
    except Exception as error:
        pipe.send(RuntimeError(f"the demo's agent failed with {describe(error)}"))
