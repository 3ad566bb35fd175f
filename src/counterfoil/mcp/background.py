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


def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Threads may come here at once. There is no lock, since a fork could copy it while it is held."""
    if pid not in _loops:
        if _loops.setdefault(pid, new := asyncio.new_event_loop()) is new:
            threading.Thread(target=new.run_forever, name=_THREAD, daemon=True).start()
        else:
            new.close()
    return _loops[pid]


def loop() -> asyncio.AbstractEventLoop:
    return _loop_of(os.getpid())


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, loop())


def censor_logs() -> None:
    """A filter does not pass to a logger's children, so call this again after an import."""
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
