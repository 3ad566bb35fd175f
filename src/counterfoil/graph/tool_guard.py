"""Errors and time limits for ordinary tools.

A model that is shown an error tries again. That is harmless only if the call changed nothing, and any tool may call
an effect, also through a subagent. So the clock stops while an effect is in flight, a call that has timed out can
start none, and the ledger is read before the model is told anything.
"""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, is_invalid_resume
from langgraph.runtime import get_runtime

from counterfoil.contracts.verdict import ContractError
from counterfoil.core.effect import OPEN, Declined, EffectStatus
from counterfoil.core.errors import CounterfoilError, InvalidInput, LegClosed, Problem
from counterfoil.core.values import Duration, checked_name, seconds
from counterfoil.gate.concurrency import in_thread
from counterfoil.gate.leg import active_leg, watched_by
from counterfoil.store.db.database import off_loop
from counterfoil.store.effects import ledger_queries

log = logging.getLogger("counterfoil")

_UNKNOWN, _TIMEOUT = "internal_error", "timeout"


class ToolGuardMiddleware(AgentMiddleware[Any, Any]):
    """Gives each tool call a time limit, and shows its errors to the model as codes.

    A `ContractError` is shown by its code too, and any other `CounterfoilError` fails the run. The clock starts afresh
    after each effect. An async tool is cancelled at its limit; a sync one runs on, but can start no effect.

    Args:
        errors: The code for each known exception type. Any other is logged, and shown as `internal_error`.
        timeout: How long a call may take, after which it is shown as `timeout`.
        timeouts: Other limits, by the tool's name.
    """

    def __init__(
        self,
        errors: Mapping[type[Exception], str] | None = None,
        *,
        timeout: Duration = "60s",
        timeouts: Mapping[str, Duration] | None = None,
    ) -> None:
        if not isinstance(errors, Mapping | None) or not all(
            isinstance(kind, type) and issubclass(kind, Exception) for kind in errors or ()
        ):
            raise InvalidInput('`errors` maps exception types to codes, as in {KeyError: "not_found"}.')
        self._codes = {kind: checked_name(code, "An error's code") for kind, code in (errors or {}).items()}
        self._timeout = seconds(timeout, "`timeout`")
        self._timeouts = {name: seconds(limit, f"The timeout of {name!r}") for name, limit in (timeouts or {}).items()}

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        call = self._call(request)
        with watched_by(call.sending):
            running = in_thread(lambda: handler(request))
        while not wait([running], call.time_left()).done:
            if call.expire():
                return call.timed_out()
        if (error := running.exception()) and (code := self._code_of(error)) and (shown := call.failed(error, code)):
            return shown
        return running.result()

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        call = self._call(request)
        with watched_by(call.sending):
            running = asyncio.ensure_future(handler(request))
        running.add_done_callback(lambda task: task.cancelled() or task.exception())  # Nobody awaits a late one.
        try:
            while not running.done():
                await asyncio.wait([running], timeout=call.time_left())
                if not running.done() and call.expire():
                    running.cancel()
                    return await off_loop(call.timed_out)
        except asyncio.CancelledError:
            if running.cancel():  # An effect in flight has to learn of it before the node does.
                await asyncio.wait([running], timeout=call.time_left())
            raise
        error = running.exception()
        if error and (code := self._code_of(error)) and (shown := await off_loop(call.failed, error, code)):
            return shown
        return running.result()

    def _call(self, request: ToolCallRequest) -> "_Call":
        return _Call(request, self._timeouts.get(request.tool_call["name"], self._timeout))

    def _code_of(self, error: BaseException) -> str | None:
        """Return the code to show for an error, or None if it is not the tool's own and has to propagate."""
        if not isinstance(error, Exception) or isinstance(error, GraphBubbleUp | Declined) or is_invalid_resume(error):
            return None
        if isinstance(error, ExceptionGroup) and not all(map(self._code_of, error.exceptions)):
            return None
        if isinstance(error, CounterfoilError) and not isinstance(error, ContractError):
            return self._codes.get(type(error))
        known = next((self._codes[kind] for kind in type(error).__mro__ if kind in self._codes), None)
        return known or (error.code if isinstance(error, ContractError) else _UNKNOWN)


class _Call:
    def __init__(self, request: ToolCallRequest, limit: float) -> None:
        self._name, self._id, self._limit = request.tool_call["name"], request.tool_call["id"], limit
        self._deadline = time.monotonic() + limit
        self._in_flight, self._has_expired, self._lock = 0, False, threading.Lock()
        self._leg = active_leg()
        if self._leg is not None:
            task = get_runtime().execution_info
            self._tasks = {task.task_id} if task else set()

    @contextmanager
    def sending(self) -> Iterator[None]:
        with self._lock:
            if self._has_expired:
                raise LegClosed
            self._in_flight += 1
        try:
            yield
        finally:
            with self._lock:
                self._in_flight -= 1
                self._deadline = time.monotonic() + self._limit

    def time_left(self) -> float:
        return self._limit if self._in_flight else max(self._deadline - time.monotonic(), 0)

    def expire(self) -> bool:
        with self._lock:
            self._has_expired = not self._in_flight and time.monotonic() >= self._deadline
            return self._has_expired

    def timed_out(self) -> ToolMessage:
        message = f"The tool {self._name!r} did not finish within {self._limit:g} s"
        if self._leg is not None and self._effects() & {*OPEN, EffectStatus.COMMITTED}:
            reason = f"{message}. It had sent an effect, so the model was not asked to try again."
            self._leg.close(Problem("tool_timeout", reason))
            raise LegClosed
        log.warning("%s (call %r)", message, self._id)
        return self._shown(_TIMEOUT)

    def failed(self, error: BaseException, code: str) -> ToolMessage | None:
        """Return the message that shows the model an error, or None if the model must not be told."""
        with self._lock:
            if self._in_flight:
                return None
            self._has_expired = True  # Whatever it left running.
        if self._effects() & {*OPEN, *([EffectStatus.COMMITTED] if code == _UNKNOWN else [])}:
            return None
        if code == _UNKNOWN:
            log.error("The tool %r failed (call %r)", self._name, self._id, exc_info=error)
        return self._shown(code)

    def _effects(self) -> set[str]:
        """Return the status of each effect that this call has asked for, in this leg or an earlier one."""
        if (leg := self._leg) is None:
            return set()
        return {
            row.status
            for row in leg.transact(lambda tx: ledger_queries.calls_of(tx, leg.journal.thread_id, self._tasks))
        }

    def _shown(self, code: str) -> ToolMessage:
        content = json.dumps({"error": code, "tool_call_id": self._id})
        return ToolMessage(content, tool_call_id=self._id or "", name=self._name, status="error")
