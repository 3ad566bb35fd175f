"""Tells the gate which LangChain tools are running, so that a policy's rule can name one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from counterfoil.gate.call import calling_tools
from counterfoil.gate.concurrency import setting


class _Tracker(BaseCallbackHandler):
    """Notes each tool's start and end. It runs in the caller's context, so the tool's body inherits the note."""

    run_inline = raise_error = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self._running: dict[UUID, calling_tools.Running] = {}

    def on_tool_start(self, serialized: dict[str, Any], input_str: str, *, run_id: UUID, **_: Any) -> None:
        self._running[run_id] = calling_tools.enter(serialized.get("name", ""))

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if running := self._running.pop(run_id, None):
            running.is_over = True

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self.on_tool_end(None, run_id=run_id)


# A hook also reaches a tool that inherits no callbacks from the run's config, as under `tool.run(...)`.
_tracker: ContextVar[_Tracker | None] = ContextVar("counterfoil_tool_tracker", default=None)
register_configure_hook(_tracker, inheritable=False)


@contextmanager
def tracked() -> Iterator[None]:
    """Track the tools of one run. A run that a tool starts is not inside that tool, or its recovery would differ."""
    with setting(_tracker, _Tracker()), calling_tools.only(()):
        yield
