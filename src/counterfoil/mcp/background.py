"""The event loop on which every MCP session lives, so that one session serves sync code and any other loop."""

import asyncio
import logging
import os
import threading
import traceback
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from counterfoil.mcp.secrets import Secrets

T = TypeVar("T")

_THREAD = "counterfoil-mcp"
# These log addresses, and whatever a server sends.
_TALKATIVE = ("mcp", "fastmcp", "httpx2", "httpcore", "httpcore2", "client")

private: weakref.WeakSet[Secrets] = weakref.WeakSet()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """Return the process's loop, starting it if need be. Threads may race, since a fork could copy a held lock."""
    if (pid := os.getpid()) not in _loops:
        if _loops.setdefault(pid, new := asyncio.new_event_loop()) is new:
            threading.Thread(target=new.run_forever, name=_THREAD, daemon=True).start()
        else:
            new.close()
    return _loops[pid]


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


def censor_logs() -> None:
    """Hide secrets in the MCP libraries' logs. Call this again after an import: child loggers inherit no filter."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.partition(".")[0] in _TALKATIVE:
            logger.addFilter(_censor)


def _censor(record: logging.LogRecord) -> bool:
    if record.threadName == _THREAD:
        text = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            text += ": " + "".join(traceback.format_exception_only(record.exc_info[1])).strip()
        for secrets in list(private):
            text = secrets.hidden_in(text)
        record.msg, record.args, record.exc_info = text, None, None
    return True
