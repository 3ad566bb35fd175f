"""Reading a model's reply: how it ended, and where its answer is. By shape, so that no provider has to be installed."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from counterfoil.contracts.verdict import Flaw, Outcome

FLAWS = {
    Outcome.REFUSED: Flaw("", "The model refused to answer.", "refused"),
    Outcome.CUT_OFF: Flaw("", "The reply was cut off by a token limit.", "cut_off"),
}
NO_ANSWER = Flaw("", "The reply holds no answer in the form that was asked for.", "no_answer")

_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "context_exceeded", "model_context_window_exceeded")
_REFUSED = ("refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety", "prohibited_content")
_REASONS = {**dict.fromkeys(_CUT_OFF, Outcome.CUT_OFF), **dict.fromkeys(_REFUSED, Outcome.REFUSED)}
_REASON_KEYS = ("normalized_finish_reason", "finish_reason", "stop_reason", "stopReason", "done_reason", "reason")
_PARTS = (
    *("response_metadata", "additional_kwargs", "provider_details", "incomplete_details"),
    *("choices", "candidates", "message", "output", "content"),
)
_ERRORS = {
    "ModelRefusalError": Outcome.REFUSED,
    "ContentFilterFinishReasonError": Outcome.REFUSED,
    "ContentFilterError": Outcome.REFUSED,
    "LengthFinishReasonError": Outcome.CUT_OFF,
    "IncompleteOutputException": Outcome.CUT_OFF,
}
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def is_message(value: object) -> bool:
    module = sys.modules.get("langchain_core.messages.base")
    return module is not None and isinstance(value, module.BaseMessage)


def ending_of(reply: Any, depth: int = 0) -> Outcome | None:
    """Return REFUSED or CUT_OFF if a LangChain message, a Pydantic AI response or a provider's own ended so."""
    if isinstance(reply, str | None) or depth > 5:
        return None
    if isinstance(reply, list):
        return next(filter(None, (ending_of(part, depth + 1) for part in reply)), None)

    def part(name: str) -> Any:
        return reply.get(name) if isinstance(reply, Mapping) else getattr(reply, name, None)

    if part("refusal") or part("type") == "refusal":
        return Outcome.REFUSED
    reasons = (str(getattr(reason, "name", reason)).lower() for reason in map(part, _REASON_KEYS))
    return next(filter(None, map(_REASONS.get, reasons)), None) or ending_of(list(map(part, _PARTS)), depth)


def ending_in(error: BaseException) -> Outcome | None:
    """Return REFUSED or CUT_OFF for an error that some clients raise in place of returning such a reply."""
    return next(filter(None, (_ERRORS.get(kind.__name__) for kind in type(error).__mro__)), None)


def answer_in(message: Any, title: str) -> str | Flaw:
    """Return a message's answer as JSON text, so that a strict model reads a date as it would from the wire."""
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    calls = [call for call in calls if call["name"] == title] or calls
    if len(calls) > 1:
        return Flaw("", f"Give one answer, not {len(calls)}.", "many_answers")
    if calls:
        arguments = calls[0]["args"]
        try:
            return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        except (RecursionError, TypeError, ValueError):
            return NO_ANSWER
    return unfenced(str(message.text)) or NO_ANSWER


def unfenced(text: str) -> str:
    fenced = _FENCE.fullmatch(text.strip())
    return fenced[1] if fenced else text.strip()
