"""What a model call costs, in US dollars. The prices are those that `genai-prices` came with: nothing is fetched."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, Self

from counterfoil.core.budget import exactly
from counterfoil.policy.sections import Price

_TOTALS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


@dataclass(frozen=True)
class Tokens:
    """What a provider says that one call used."""

    input_tokens: int = 0
    """This includes the tokens that were read from a cache or written to it."""
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    details: Mapping[str, Any] = field(default_factory=dict)
    """The other units of `genai-prices`, such as `cache_write_1h_tokens`, `input_audio_tokens` and `web_searches`."""
    terms: Mapping[str, str] = field(default_factory=dict)
    """What selects a rate, such as `service_tier` and `speed`."""
    model: str | None = None
    """The model that answered, which an alias or a router leaves open until then."""

    @classmethod
    def of(cls, units: Mapping[str, Any], terms: Mapping[str, Any], model: Any) -> Self:
        """Sort units that are named as in `genai-prices`. What a client has left as None is dropped."""
        details = {name: count for name, count in units.items() if name not in _TOTALS and count is not None}
        input, output, read, written = (units.get(name) or 0 for name in _TOTALS)
        terms = {name: it for name, it in terms.items() if isinstance(it, str)}
        return cls(input, output, read, written, details, terms, model if isinstance(model, str) and model else None)

    @property
    def is_empty(self) -> bool:
        return not any(attrgetter(*_TOTALS)(self))


def cost_of(
    model: str, provider: str | None, tokens: Tokens, stated: Mapping[str, Price], url: str | None = None
) -> Decimal | None:
    """Price a call of `model`, which a client of `provider` sent to `url`. None for a model that has no price."""
    patterns = sorted((it for it in stated if fnmatchcase(model, it)), key=len)
    if price := stated.get(model) or (patterns and stated[patterns[-1]]):
        with exactly():
            return (price.input * tokens.input_tokens + price.output * tokens.output_tokens) / 1_000_000
    from genai_prices import Usage, calc_price  # Slow to import.

    for name in dict.fromkeys(it.removeprefix("models/") for it in (tokens.model, model) if it):  # Google's spelling.
        for seller in _sellers(name, provider, url):
            with suppress(LookupError):
                for units in _readings(tokens):
                    with suppress(ValueError), exactly():
                        return calc_price(Usage(**units), name, **seller, price_context=tokens.terms).total_price
    return None


def _sellers(model: str, provider: str | None, url: str | None) -> Iterator[dict[str, Any]]:
    """Yield the providers to try. OpenAI's client also calls others, and only the URL or the model says which."""
    if url:
        yield {"provider_api_url": url}
    for id in dict.fromkeys([provider, "openrouter" if "/" in model else None]):
        yield {"provider_id": id}


def _readings(tokens: Tokens) -> Iterator[dict[str, Any]]:
    """Yield the report, and then coarser forms of it, since `genai-prices` refuses counts that do not add up."""
    units = {name: getattr(tokens, name) for name in _TOTALS} | dict(tokens.details)
    cached = tokens.cache_read_tokens + tokens.cache_write_tokens
    if cached > tokens.input_tokens:  # This client's input leaves them out.
        units["input_tokens"] += cached
    yield units
    # OpenAI does not say how much of the audio came from its cache. Without the discount, no limit is passed.
    yield {name: count for name, count in units.items() if not name.startswith("cache_")}
    yield {name: max(units[name], 0) for name in ("input_tokens", "output_tokens")}
