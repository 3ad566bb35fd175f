"""Repair inside a Pydantic AI run, through a capability that puts the contract in place of its output validation."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import ModelRequestContext

from counterfoil.contracts import replies
from counterfoil.contracts.attempts import Attempts, make_durable
from counterfoil.contracts.built import Built, M
from counterfoil.core.errors import InvalidInput
from counterfoil.store.db.database import off_loop


def extract(built: Built[M], agent: Any, prompt: Any, input: Any, options: dict[str, Any]) -> M:
    attempts = Attempts(built, "pydantic_ai", prompt if input is None else input)
    attempts.resume()
    value: M = agent.run_sync(prompt, **_arguments(attempts, options)).output
    return value


async def aextract(built: Built[M], agent: Any, prompt: Any, input: Any, options: dict[str, Any]) -> M:
    attempts = Attempts(built, "pydantic_ai", prompt if input is None else input)
    await off_loop(attempts.resume)
    value: M = (await agent.run(prompt, **_arguments(attempts, options))).output
    return value


def _arguments(attempts: Attempts[Any], options: dict[str, Any]) -> dict[str, Any]:
    retries = options.get("retries") or {}
    if "output_type" in options or not isinstance(retries, dict) or "output" in retries:
        raise InvalidInput("Leave out `output_type` and the output's `retries`: the contract and its policy set them.")
    return {
        **options,
        "output_type": attempts.built.model,
        "retries": {**retries, "output": attempts.built.max_retries + 1},  # One more, so that our own count ends it.
        "capabilities": [*(options.get("capabilities") or ()), _ContractCheck(attempts)],
    }


@dataclass
class _ContractCheck(AbstractCapability[Any]):
    attempts: Attempts[Any]

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.attempts.made:
            await off_loop(make_durable)
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Count the replies that are never validated. Pydantic AI asks again by itself."""
        built = self.attempts.built
        is_text_answer = response.text and request_context.model_request_parameters.allow_text_output
        if ending := replies.ending_of(response):
            self.attempts.count(built.ended(ending))
        elif not response.tool_calls and not is_text_answer:
            self.attempts.count(built.failed(replies.NO_ANSWER))
        return response

    async def wrap_output_validate(self, ctx: RunContext[Any], *, output: Any, **_: Any) -> Any:
        if ctx.partial_output:
            raise ModelRetry("The answer is not complete.")
        verdict = self.attempts.judge(replies.unfenced(output) if isinstance(output, str) else output)
        if not verdict:
            raise ModelRetry(verdict.feedback)
        return verdict.value
