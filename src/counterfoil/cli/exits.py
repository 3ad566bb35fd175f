"""How a command ends: its exit code, and one line in place of a traceback."""

import functools
import io
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer

from counterfoil.cli.output.terminal import visible
from counterfoil.core.errors import CounterfoilError, InvalidInput, NotFound, Unavailable, describe

TRACEBACKS = "COUNTERFOIL_TRACEBACK"


class Code(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2  # The same as Typer gives for a wrong option.
    UNFINISHED = 3
    NOT_FOUND = 4
    REFUSED = 5
    UNAVAILABLE = 6
    UNEXPECTED = 70  # EX_SOFTWARE
    INTERRUPTED = 130


class ServerFault(CounterfoilError):
    """The server met an error of its own."""


_OF_ERROR = {
    InvalidInput: Code.BAD_INPUT,
    NotFound: Code.NOT_FOUND,
    Unavailable: Code.UNAVAILABLE,
    ServerFault: Code.UNEXPECTED,
}


def of_run(status: str) -> Code:
    return {"succeeded": Code.DONE, "failed": Code.FAILED, "cancelled": Code.FAILED}.get(status, Code.UNFINISHED)


def reporting(command: Callable[..., Code | None]) -> Callable[..., None]:
    @functools.wraps(command)
    def reported(*args: Any, **kwargs: Any) -> None:
        _prepare_process()
        as_json = bool(kwargs.get("as_json"))
        try:
            code = command(*args, **kwargs) or Code.DONE
            sys.stdout.flush()
        except KeyboardInterrupt as interrupt:
            _report("interrupted", f"Interrupted. {interrupt}".strip(), as_json)
            # The app is closed by now. A normal exit would still wait for any node that is blocked in a thread.
            os._exit(Code.INTERRUPTED)
        except BrokenPipeError:
            raise  # The reader has left, as `head` does. Typer ends quietly.
        except CounterfoilError as error:
            _report(error.code, error.message.replace("supersede=True", "--supersede"), as_json)
            code = next((code for kind, code in _OF_ERROR.items() if isinstance(error, kind)), Code.REFUSED)
        except Exception as error:
            _report("unexpected", f"{describe(error)}. Set {TRACEBACKS}=1 to see where.", as_json)
            code = Code.UNEXPECTED
        raise typer.Exit(code)

    return reported


def _report(code: str, message: str, as_json: bool) -> None:
    if os.environ.get(TRACEBACKS):
        traceback.print_exc()
    line = json.dumps({"error": {"code": code, "message": message}}) if as_json else f"Error: {_one_line(message)}"
    print(line, file=sys.stderr, flush=True)


@contextmanager
def if_interrupted(advice: str) -> Iterator[None]:
    """Attach `advice` to a Ctrl-C that is pressed inside the block."""
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(advice) from None


def _one_line(message: str) -> str:
    return visible(" ".join(line.strip() for line in message.split("\n")))


def show_tracebacks() -> None:
    """Log errors with their tracebacks. A server's log is the only place where its errors can be seen."""
    os.environ.setdefault(TRACEBACKS, "1")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error and os.environ.get(TRACEBACKS):
            traceback.print_exception(error)
        cause = f": {describe(error)}" if error else ""
        print(f"Warning: {_one_line(record.getMessage() + cause)}", file=sys.stderr)


def _prepare_process() -> None:
    log = logging.getLogger("counterfoil")
    log.addHandler(_Warnings(logging.WARNING))
    log.propagate = False  # A project's own logging set-up would print each again, with its traceback.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal that lacks a character must not hide an argument.
        sys.stdout.reconfigure(errors="backslashreplace")
