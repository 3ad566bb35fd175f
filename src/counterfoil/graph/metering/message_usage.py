"""Reads a call's usage from its LangChain message, in the units that `genai-prices` has prices for."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from counterfoil.graph.metering.token_counts import Report, part, report_in, searches_in, tokens_in
from counterfoil.policy.prices import Tokens

# OpenAI's client puts these in front of the names of its counts.
_TIERS = ("priority", "flex")
_INPUTS = {
    "cache_read": "cache_read_tokens",
    "cache_creation": "cache_write_tokens",
    "ephemeral_5m_input_tokens": "cache_write_5m_tokens",
    "ephemeral_1h_input_tokens": "cache_write_1h_tokens",
    "audio": "input_audio_tokens",
    "image": "input_image_tokens",
}
_OUTPUTS = {"reasoning": "output_reasoning_tokens", "audio": "output_audio_tokens", "image": "output_image_tokens"}


def tokens_of(message: BaseMessage, llm_output: Mapping[str, Any] | None, reports: Sequence[Report]) -> Tokens:
    """Return a call's tokens, preferring the provider's report: from a tap, or Anthropic's in the metadata."""
    metadata = {**(llm_output or {}), **message.response_metadata}
    if not reports and metadata.get("model_provider") == "anthropic":
        reports = [report_in(metadata)]
    if reports and not (tokens := tokens_in(reports)).is_empty:
        return tokens
    used = getattr(message, "usage_metadata", None) or {}
    inputs, outputs = (used.get(f"{side}_token_details") or {} for side in ("input", "output"))
    tier = next((it for it in _TIERS if it in inputs), None)
    units = {name: used.get(name) for name in ("input_tokens", "output_tokens")}
    for details, names in (inputs, _INPUTS), (outputs, _OUTPUTS):
        units |= {unit: details.get(f"{tier}_{name}") or details.get(name) or None for name, unit in names.items()}
    # Where it says how long the writes last, it gives their total as 0.
    timed = sum(units[f"cache_write_{time}_tokens"] or 0 for time in ("5m", "1h"))
    units["cache_write_tokens"] = max(units["cache_write_tokens"] or 0, timed)
    units["web_searches"] = _searches_of(message) or None
    return Tokens.of(units, {"service_tier": tier or metadata.get("service_tier")}, metadata.get("model_name"))


def _searches_of(message: BaseMessage) -> int:
    """Count OpenAI's web searches, in whichever of its three forms the message is."""
    blocks = message.content if isinstance(message.content, list) else []
    standard = (it for it in blocks if (part(it, "type"), part(it, "name")) == ("server_tool_call", "web_search"))
    searches = sum(part(it, "args", "type") == "search" for it in standard)
    return searches + searches_in(blocks) + searches_in(message.additional_kwargs.get("tool_outputs"))
