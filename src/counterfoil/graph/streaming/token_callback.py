"""Passing a model's tokens to those who follow its thread."""

import json
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import TAG_NOSTREAM

from counterfoil.gate.leg import Leg
from counterfoil.graph.loading.loaded_graph import node_path
from counterfoil.graph.streaming.drafts import Drafts

T = TypeVar("T")


class Tap(BaseCallbackHandler):
    """Emits a model's tokens. Its `tap_output` methods make a model stream, so attach it only for a follower."""

    run_inline = ignore_chat_model = True

    def __init__(self, leg: Leg, ns: str, drafts: Drafts) -> None:
        self._leg, self._ns, self._node, self._drafts = leg, ns, node_path(ns), drafts
        self._begun: set[UUID] = set()

    def on_llm_new_token(
        self, token: Any, *, chunk: Any = None, run_id: UUID, tags: list[str] | None = None, **_: Any
    ) -> None:
        text = token if isinstance(token, str) else getattr(chunk, "text", "")
        if not text or TAG_NOSTREAM in (tags or ()) or self._leg.closure is not None:
            return
        if is_first := run_id not in self._begun:
            self._begun.add(run_id)
            self._drafts.note_followed(str(run_id), self._ns)
        data = json.dumps({"node": self._node, "message": str(run_id), "text": text}).encode()
        self._leg.journal.add_token(None, "token", data, is_first=is_first)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, tags: list[str] | None = None, **_: Any) -> None:
        """Say again a reply that was withdrawn, if it comes from the record and so has no tokens."""
        if self._drafts.were_taken_from_followers and run_id not in self._begun and any(response.generations):
            self.on_llm_new_token(response.generations[0][0].text, run_id=run_id, tags=tags)

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output


attached: ContextVar[Tap | None] = ContextVar("counterfoil_tap", default=None)
register_configure_hook(attached, inheritable=False)
