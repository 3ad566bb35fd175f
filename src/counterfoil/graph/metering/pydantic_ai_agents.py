"""A capability that holds a Pydantic AI agent to the run's budget, and replays its model's replies."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from genai_prices import Usage
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    UserPromptPart,
)
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from counterfoil.core.budget import Overspent
from counterfoil.gate.current import is_inside_effect
from counterfoil.gate.leg import active_leg
from counterfoil.gate.undo import notice
from counterfoil.gate.usage.model_call import ModelCall, may_block
from counterfoil.gate.usage.model_replies import Call, current_scope
from counterfoil.graph.metering.langchain_models import PromptTooLarge
from counterfoil.graph.metering.token_counts import size_of_prompt
from counterfoil.graph.replay.recordings import digest_of
from counterfoil.policy.prices import Tokens

_SAID = ("part_kind", "content", "tool_name", "args")


@dataclass
class Metering(AbstractCapability[Any]):
    def get_wrapper_model(self, model: Model) -> Model:
        if not isinstance(model, FallbackModel):
            return _Metered(model)
        each = copy.copy(model)  # It is handed over as a whole, but each model that it tries is a call.
        each.models = [self.get_wrapper_model(inner) for inner in model.models]
        return each

    async def before_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        if leg := active_leg():
            try:
                leg.meter.hold("tool_calls", regardless=is_inside_effect())
            except Overspent as over:
                raise leg.veto_here(over.spent) from None
            leg.meter.settle(tool_calls=1)  # The agent has no checkpoints, so a replay is a new call.
        return args


class _Metered(WrapperModel):
    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        messages = _told(messages, await notice.atext())
        with self._numbered(messages, model_settings, model_request_parameters) as numbered:
            if numbered and numbered.recorded:
                return _unpack(numbered.recorded)
            async with self._counted(messages, model_request_parameters) as end:
                with numbered.scope.replies.asking() if numbered else nullcontext():
                    end(response := await super().request(messages, model_settings, model_request_parameters))
                    _keep(numbered, response)
            return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        messages, parameters = _told(messages, await notice.atext()), model_request_parameters
        with self._numbered(messages, model_settings, parameters) as numbered:
            if numbered and numbered.recorded:
                response = _unpack(numbered.recorded)
                yield CompletedStreamedResponse(response, model_request_parameters=parameters, replay_events=True)
                return
            opening = super().request_stream(messages, model_settings, parameters, run_context)
            async with self._counted(messages, parameters) as end, opening as stream:
                try:
                    yield stream
                finally:
                    end(response := stream.get())
                    if response.state in ("complete", "suspended"):
                        _keep(numbered, response)

    def _numbered(
        self, messages: list[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> AbstractContextManager[Call | None]:
        """Find this call in the record. Its messages' times and ids are new each time, so they do not count."""
        if (scope := current_scope()) is None:
            return nullcontext()
        said = [[getattr(part, name, None) for name in _SAID] for it in messages for part in it.parts]
        told = [part.content for part in parameters.instruction_parts or ()]
        offered = [_tools_in(parameters), parameters.output_mode, parameters.output_object]
        return scope.replies.call(scope, digest_of([self.system, self.model_name, settings, told, offered, said]))

    @asynccontextmanager
    async def _counted(
        self, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> AsyncGenerator[Callable[[ModelResponse], None]]:
        """Hold the call in this block to the budget, and yield the function that counts its response."""
        if (leg := active_leg()) is None:
            yield lambda _: None
            return
        instructions = [part.content for part in parameters.instruction_parts or ()]
        call = ModelCall(
            leg,
            self.model_name,
            self.system,
            lambda: size_of_prompt([instructions, _contents(messages)], _tools_in(parameters)),
            self.base_url,
        )
        if excess := call.excess():
            raise PromptTooLarge(excess)
        system = [part.content for it in messages for part in it.parts if isinstance(part, SystemPromptPart)]
        prompt = "\n\n".join([*system, *instructions])
        if may_block(leg):
            await asyncio.to_thread(call.begin, prompt)
        else:
            call.begin(prompt)
        try:
            yield partial(_end, call)
        except Exception as error:
            call.leave(error)
            raise
        finally:
            call.leave()


def _told(messages: list[ModelMessage], note: str | None) -> list[ModelMessage]:
    """Put the note of what was undone ahead of the user's last prompt."""
    for at, message in reversed(list(enumerate(messages))) if note else ():
        asked = [place for place, part in enumerate(message.parts) if isinstance(part, UserPromptPart)]
        if note and asked and isinstance(message, ModelRequest):
            parts = [*message.parts[: asked[-1]], UserPromptPart(note), *message.parts[asked[-1] :]]
            return [*messages[:at], replace(message, parts=parts), *messages[at + 1 :]]
    return messages


def _tools_in(parameters: ModelRequestParameters) -> list[dict[str, Any]]:
    return [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}
        for tool in (*parameters.function_tools, *parameters.output_tools)
    ]


def _keep(call: Call | None, response: ModelResponse) -> None:
    if call is not None:
        call.scope.replies.keep(call, lambda: ModelMessagesTypeAdapter.dump_json([response]))


def _unpack(recorded: bytes) -> ModelResponse:
    return cast(ModelResponse, ModelMessagesTypeAdapter.validate_json(recorded)[0])


def _contents(messages: list[ModelMessage]) -> list[Any]:
    return [getattr(part, "content", None) or getattr(part, "args", "") for it in messages for part in it.parts]


def _end(call: ModelCall, response: ModelResponse) -> None:
    tokens = Tokens.of(vars(Usage.from_raw(response.usage)), response.provider_details or {}, response.model_name)
    call.end(tokens, lambda: size_of_prompt(_contents([response])))
