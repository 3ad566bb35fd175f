"""Holds one call of a model, from any framework, to the run's budget.

Inside an effect's body a call is counted but not refused: to stop a body halfway would leave its outcome unknown.
"""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import partial

from counterfoil.core.budget import Overspent
from counterfoil.core.errors import Problem
from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.leg import Leg
from counterfoil.gate.usage import provider_names
from counterfoil.gate.usage.span_recorder import Span
from counterfoil.policy.prices import Tokens, cost_of
from counterfoil.store.effects import budgets


def may_block(leg: Leg) -> bool:
    """Return whether admitting a call waits for the database, and so belongs off the event loop."""
    return leg.meter.states_model_calls or leg.meter.limits_cost


class ModelCall:
    span: Span
    """This is set by `begin`."""

    def __init__(
        self, leg: Leg, model: str, provider: str | None, prompt_size: Callable[[], int], url: str | None = None
    ) -> None:
        self._leg, self._meter, self._prompt_size = leg, leg.meter, prompt_size
        self._model, self.provider, self._url = model, provider, url

    def excess(self) -> str | None:
        """Return why the prompt is too large to send, or None."""
        limit = self._meter.budget.context_tokens
        if limit is None or is_inside_effect() or (size := self._prompt_size()) <= limit:
            return None
        return (
            f"The prompt for {self._model} has about {size} tokens, and budget.context_tokens allows {limit}, so it "
            "was not sent. Trim or summarise the messages, or raise that limit."
        )

    def begin(self, system_prompt: str | None) -> None:
        """Count the call against the budget and begin its span, or raise if it may not be made."""
        leg, meter, in_body = self._leg, self._meter, is_inside_effect()
        if meter.limits_cost and self._cost(Tokens()) is None:
            leg.close(_unpriced(self._model))
        if not in_body:
            leg.check()
        prompt_hash = system_prompt and hashlib.sha256(system_prompt.encode(errors="replace")).hexdigest()
        try:
            if (limit := meter.budget.tenant_per_day.cost) is not None and not in_body:
                today = leg.transact(partial(budgets.today, tenant=leg.run.tenant, lock=False))
                today.require_room("tenant_cost", limit)
            meter.reserve_model_call(self._model, prompt_hash, regardless=in_body)
        except Overspent as over:
            raise leg.veto_here(over.spent) from None
        self._begin_span()
        if meter.states_model_calls and not in_body:
            leg.commit()  # Or a kill could give the call back.

    def _begin_span(self) -> None:
        """Begin a span unless the caller's framework has one for this call, since two would count its tokens twice."""
        self.span = self._leg.tracer.parent()
        self._is_frameworks_span = self.span.kind == "model"
        if not self._is_frameworks_span:
            provider = self.provider and provider_names.conventional(self.provider)
            named = {"operation.name": "chat", "request.model": self._model, "provider.name": provider}
            attributes = {f"gen_ai.{name}": value for name, value in named.items()}
            self.span = self._leg.tracer.begin("model", f"chat {self._model}", attributes)

    def leave(self, error: BaseException | None = None) -> None:
        if not self._is_frameworks_span:
            self.span.finish(error)

    def end(self, tokens: Tokens, reply_size: Callable[[], int]) -> None:
        """Record the call's tokens and cost. If they are limited and the provider reports none, estimate them."""
        meter = self._meter
        if tokens.is_empty and (meter.limits_cost or meter.budget.tokens is not None):
            tokens = replace(tokens, input_tokens=self._prompt_size(), output_tokens=reply_size())
        if not tokens.is_empty:
            meter.add_tokens(tokens, (cost := self._cost(tokens)) or Decimal(0))
            self.span.attributes |= {
                "gen_ai.usage.input_tokens": tokens.input_tokens,
                "gen_ai.usage.output_tokens": tokens.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": tokens.cache_read_tokens or None,
                "counterfoil.cost": None if cost is None else float(cost),
            }

    def _cost(self, tokens: Tokens) -> Decimal | None:
        return cost_of(self._model, self.provider, tokens, self._meter.budget.prices, self._url)


def _unpriced(model: str) -> Problem:
    return Problem(
        "unpriced_model",
        f"The policy limits cost, but there is no price for the model {model!r}. State one in dollars for a million "
        f"tokens, as in budget.prices: {{{model!r}: {{input: 1, output: 4}}}}, then fork the run or start another.",
    )
