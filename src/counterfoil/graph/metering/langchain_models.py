"""Holds LangChain's models to the run's budget."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from http import HTTPStatus
from itertools import chain
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import ChatGenerationChunk, LLMResult
from langchain_core.outputs.chat_generation import merge_chat_generation_chunks
from langchain_core.tracers.context import register_configure_hook

from counterfoil.core import budget
from counterfoil.core.errors import CounterfoilError
from counterfoil.gate.concurrency import setting
from counterfoil.gate.leg import BUDGET_PAUSE, Leg
from counterfoil.gate.usage.model_call import ModelCall, may_block
from counterfoil.graph.langchain_internals import MODEL_TYPE
from counterfoil.graph.metering import client_taps
from counterfoil.graph.metering.token_counts import Report, part, report_in, size_of_prompt, tokens_in, tokens_of
from counterfoil.graph.replay.model_replay import REPLAYED

_MESSAGES_TRACED, _TEXT_TRACED = 10, 3000
_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}


class PromptTooLarge(CounterfoilError, ContextOverflowError, RuntimeError):
    """Refuses a prompt. Summarising middleware takes it for a provider's own refusal, and retries leave it alone."""

    code = budget.code("context_tokens")


class Metering(BaseCallbackHandler):
    raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self, leg: Leg) -> None:
        self._leg = leg
        # Counting a long prompt is slow too. Otherwise a thread would cost more than the counting.
        self.run_inline = not may_block(leg) and leg.meter.budget.context_tokens is None
        self._calls: dict[UUID, ModelCall] = {}
        self._chunks: dict[UUID, list[ChatGenerationChunk]] = {}
        self._reports: dict[UUID, list[Report]] = {}

    def installed(self) -> AbstractContextManager[None]:
        """Meter every model in the block, even one whose own callbacks replace those that it would inherit."""
        return setting(attached, self)

    def on_chat_model_start(
        self, serialized: dict[str, Any], messages: list[list[BaseMessage]], *, run_id: UUID, **details: Any
    ) -> None:
        client_taps.tap_langchains_clients()
        self._begin(run_id, serialized, messages[0], details)

    def on_llm_start(self, serialized: dict[str, Any], prompts: list[str], *, run_id: UUID, **details: Any) -> None:
        self._begin(run_id, serialized, [HumanMessage(prompts[0])], details)

    def _begin(self, run_id: UUID, serialized: Any, messages: Sequence[BaseMessage], details: dict[str, Any]) -> None:
        given, traced = details.get("invocation_params") or {}, details.get("metadata") or {}
        if given.get(MODEL_TYPE) == REPLAYED:
            return
        name = given.get("model") or given.get("model_name") or traced.get("ls_model_name") or given.get(MODEL_TYPE)
        call = ModelCall(
            self._leg,
            str(name),
            traced.get("ls_provider"),
            lambda: count_tokens_approximately(messages, tools=given.get("tools")),
            part(serialized, "kwargs", "openai_api_base") or part(serialized, "kwargs", "anthropic_api_url"),
        )
        if excess := call.excess():
            raise PromptTooLarge(excess)
        call.begin("\n\n".join(message.text for message in messages if isinstance(message, SystemMessage)))
        self._calls[run_id] = call
        _add_messages(call, "gen_ai.input.messages", messages[-_MESSAGES_TRACED:])

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **_: Any) -> None:
        """Keep each chunk, because when `invoke` streams, the report of an error leaves out what had arrived."""
        if isinstance(chunk, ChatGenerationChunk):
            self._chunks.setdefault(run_id, []).append(chunk)
            if reports := client_taps.take_reports(chunk.message):
                self._reports.setdefault(run_id, []).extend(reports)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        self._chunks.pop(run_id, None)
        if (call := self._calls.pop(run_id, None)) is not None:
            self._count(call, response, self._reports.pop(run_id, []))
            call.leave()

    def _count(self, call: ModelCall, response: LLMResult, reports: list[Report]) -> None:
        replies = [getattr(it, "message", None) or AIMessage(it.text) for some in response.generations for it in some]
        if not replies:
            return
        _add_messages(call, "gen_ai.output.messages", replies)
        reports = [*reports, *client_taps.take_reports(replies[0])]
        used = getattr(replies[0], "usage_metadata", None) or {}  # Each choice repeats the total.
        if used.get("total_cost") != 0:  # Which is how LangChain marks a reply from its cache.
            tokens = tokens_of(replies[0], response.llm_output, reports)
            call.end(tokens, lambda: count_tokens_approximately(replies))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, response: LLMResult | None = None, **_: Any) -> None:
        """Count what a failed call was billed for: a stream as far as it got, or a reply that could not be parsed."""
        arrived, reports = merge_chat_generation_chunks(self._chunks.pop(run_id, [])), self._reports.pop(run_id, [])
        if (call := self._calls.pop(run_id, None)) is None:
            return
        if arrived:
            self._count(call, LLMResult(generations=[[arrived]]), reports)
        elif response is not None and any(choice.text for some in response.generations for choice in some):
            self._count(call, response, reports)
        elif body := _body_of_success(response):
            call.end(tokens_in([report_in(body)], call.provider), lambda: size_of_prompt(body))
        call.leave(error)


def _add_messages(call: ModelCall, name: str, messages: Sequence[BaseMessage]) -> None:
    """Add messages to the call's span, in the form that the GenAI conventions give them."""

    def parts(message: BaseMessage) -> Iterator[dict[str, Any]]:
        text = message.text[:_TEXT_TRACED]
        if isinstance(message, ToolMessage):
            yield {"type": "tool_call_response", "id": message.tool_call_id, "response": text}
        elif text:
            yield {"type": "text", "content": text}
        for it in getattr(message, "tool_calls", ()):
            yield {"type": "tool_call", "id": it["id"], "name": it["name"], "arguments": it["args"]}

    if call.span.tracer.has_content:
        call.span.add_content(name, [{"role": _ROLES.get(it.type, it.type), "parts": [*parts(it)]} for it in messages])


def _body_of_success(response: LLMResult | None) -> Any:
    for choice in chain.from_iterable(response.generations if response else ()):
        http = choice.message.response_metadata if hasattr(choice, "message") else {}
        if http.get("status_code") == HTTPStatus.OK:
            return http.get("body")
    return None


def _is_news(record: logging.LogRecord) -> bool:
    """Return False for the log record of a veto. LangChain logs whatever a handler raises as that handler's error."""
    text = record.getMessage()
    return not (text.startswith("Error in ") and (BUDGET_PAUSE in text or f"{PromptTooLarge.__name__}(" in text))


logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_news)
attached: ContextVar[Metering | None] = ContextVar("counterfoil_metering", default=None)
register_configure_hook(attached, inheritable=False)
