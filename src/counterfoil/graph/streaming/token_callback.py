"""Passing a model's tokens to those who follow its thread."""

from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import TAG_NOSTREAM

from counterfoil.gate.leg import Leg
from counterfoil.graph.loading.loaded_graph import node_path

T = TypeVar("T")


class Tap(BaseCallbackHandler):
    """Emits a model's tokens. Its `tap_output` methods make a model stream, so attach it only for a follower."""

    run_inline = ignore_chat_model = True

    def __init__(self, leg: Leg, ns: str) -> None:
        self._leg, self._node = leg, node_path(ns)

    def on_llm_new_token(
        self, token: Any, *, chunk: Any = None, run_id: UUID, tags: list[str] | None = None, **_: Any
    ) -> None:
        text = token if isinstance(token, str) else getattr(chunk, "text", "")
        if text and TAG_NOSTREAM not in (tags or ()):
            self._leg.emit("token", {"node": self._node, "message": str(run_id), "text": text})

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output


attached: ContextVar[Tap | None] = ContextVar("counterfoil_tap", default=None)
register_configure_hook(attached, inheritable=False)
