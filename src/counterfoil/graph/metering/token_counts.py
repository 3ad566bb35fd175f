"""Reads a call's usage in the units that `genai-prices` has prices for, from its provider's form or LangChain's."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.messages.utils import count_tokens_approximately
from pydantic import BaseModel

from counterfoil.policy.prices import Tokens

Report = dict[str, Any]
"""What a response, or one event of a stream, says that bears on its price. It is plain data."""

_VERTEX_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}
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


def part(of: Any, *path: str) -> Any:
    """Follow a path through a client's objects or their JSON. None if it leads nowhere."""
    for name in path:
        of = of.get(name) if isinstance(of, Mapping) else getattr(of, name, None)
    return of


def report_in(response: Any) -> Report:
    """Read a response or an event of OpenAI, Anthropic, Google or Bedrock."""
    if part(response, "type") == "message_start":
        response = part(response, "message")
    response = part(response, "response") or response
    used = part(response, "usage") or part(response, "usage_metadata")
    if isinstance(used, BaseModel):
        used = used.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    used = {name: it for name, it in used.items() if it is not None} if isinstance(used, Mapping) else {}
    model = part(response, "model") or part(response, "model_version")
    searches = part(response, "tool_usage", "web_search", "num_requests") or _searches_in(part(response, "output"))
    report = {
        "usage": used,
        "model": model,
        "service_tier": part(response, "service_tier") or _tier_of_google(response, used),
        "speed": used.get("speed"),
        "web_searches": searches or _searches_of_google(response, str(model)),
    }
    return {name: it for name, it in report.items() if it}


def _searches_in(output: Any) -> int:
    """Count the web searches in the output of OpenAI's Responses API. Opening a page is free."""
    calls = (it for it in output if part(it, "type") == "web_search_call") if isinstance(output, list) else ()
    return sum(part(call, "action", "type") == "search" for call in calls)


def _tier_of_google(response: Any, used: Mapping[str, Any]) -> str | None:
    tier = used.get("serviceTier") or part(response, "sdk_http_response", "headers", "x-gemini-service-tier")
    return tier.lower() if isinstance(tier, str) else _VERTEX_TIERS.get(used.get("trafficType", ""))


def _searches_of_google(response: Any, model: str) -> int:
    """Count Google's billed searches: one for a grounded prompt before Gemini 3, and one for each query since."""
    grounds = [part(it, "grounding_metadata") for it in part(response, "candidates") or ()]
    queries = {query for it in grounds for query in part(it, "web_search_queries") or () if query.strip()}
    if "gemini-1" in model or "gemini-2" in model:
        return int(bool(queries) and any(part(it, "grounding_chunks") for it in grounds))
    return len(queries)


def tokens_in(reports: Iterable[Report], provider: str | None = None) -> Tokens:
    """Put together the reports of one call. A stream's counts are totals so far, so the last of each holds."""
    whole: Report = {}
    for report in reports:
        whole |= {**report, "usage": whole.get("usage", {}) | report.get("usage", {})}
    units = {"web_searches": whole.get("web_searches"), **_units_in(whole.get("usage", {}), provider)}
    return Tokens.of(units, {name: whole.get(name) for name in ("service_tier", "speed")}, whole.get("model"))


def _units_in(used: Mapping[str, Any], provider: str | None) -> dict[str, Any]:
    """Let `genai-prices` read the counts: as this provider writes them if it knows, or else as the API's maker does."""
    from genai_prices import extract_usage  # Slow to import.

    if "prompt_tokens" in used:
        forms = [(provider, "chat"), ("openai", "chat")]
    elif "input_tokens_details" in used:
        forms = [(provider, "responses"), ("openai", "responses")]
    else:
        forms = [("anthropic", "default"), ("aws", "default"), ("google", "default")]
    for id, flavor in forms:
        if id is not None:
            with suppress(LookupError, ValueError):
                found = extract_usage({"usage": used, "usageMetadata": used}, provider_id=id, api_flavor=flavor)
                return dict(vars(found.usage))
    return {}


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
    return searches + _searches_in(blocks) + _searches_in(message.additional_kwargs.get("tool_outputs"))


def size_of_prompt(content: Any, tools: Any = None) -> int:
    """Estimate a prompt's tokens as LangChain does. An inline image does not count as its encoding."""

    def blocks(item: Any) -> Iterator[dict[str, Any]]:
        kind = item.get("type", "") if isinstance(item, Mapping) else getattr(item, "kind", "")
        if any(word in str(kind) for word in ("image", "binary")):
            yield {"type": "image"}
        elif isinstance(item, Mapping | list | tuple):
            yield from chain.from_iterable(map(blocks, item.values() if isinstance(item, Mapping) else item))
        else:
            yield {"type": "text", "text": str(item)}

    return count_tokens_approximately([HumanMessage([*blocks([content, json.dumps(tools or "", default=str)])])])
