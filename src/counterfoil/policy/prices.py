"""What a model call costs, in US dollars. The prices are those that `genai-prices` came with: nothing is fetched."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from decimal import Decimal
from fnmatch import fnmatchcase

from counterfoil.policy.sections import Price


@dataclass(frozen=True)
class Tokens:
    input_tokens: int = 0
    """Those read from a cache or written to it included."""
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


def cost_of(model: str, provider: str | None, tokens: Tokens, stated: Mapping[str, Price]) -> Decimal | None:
    """None for a model that has no price."""
    patterns = sorted((it for it in stated if fnmatchcase(model, it)), key=len)
    if price := stated.get(model) or (patterns and stated[patterns[-1]]):
        return (price.input * tokens.input_tokens + price.output * tokens.output_tokens) / 1_000_000
    from genai_prices import Usage, calc_price  # Slow to import.

    if tokens.cache_read_tokens + tokens.cache_write_tokens > tokens.input_tokens:  # Which it would refuse.
        tokens = Tokens(
            tokens.input_tokens + tokens.cache_read_tokens + tokens.cache_write_tokens, tokens.output_tokens
        )
    name = model.removeprefix("models/")  # As Google's API spells it.
    # OpenAI's client also speaks to other providers, and then only the model's name says which.
    for candidate in dict.fromkeys([provider, "openrouter" if "/" in name else None]):
        with suppress(LookupError):
            return calc_price(Usage(**asdict(tokens)), name, provider_id=candidate).total_price
    return None
