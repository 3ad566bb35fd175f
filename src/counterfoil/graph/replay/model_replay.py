"""Records and replays the replies of LangChain's chat models, by wrapping five public methods of their base class.

LangChain's cache hook cannot do this. A model's own cache takes the place of the global one, `stream` asks neither,
and the user's `set_llm_cache` would take ours away. The wrappers stand in front of all of those, and outside a run's
tasks they only pass the call on. They also add the note of what was undone, so a replay's prompt has it too.

A replayed stream comes in one piece, and callbacks hear of a replayed call. Not recorded are a text-completion `LLM`, a
model's own `stream_events(version="v3")`, and a call in a thread that lacks the node's context. Nor is a call that
failed, so under `with_fallbacks` a replay tries the first model again.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from functools import update_wrapper
from types import SimpleNamespace
from typing import Any, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage, SystemMessage, convert_to_messages
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables.config import get_config_list

from counterfoil.gate.undo import notice
from counterfoil.gate.usage.model_replies import Call, Scope, current_scope
from counterfoil.graph.replay import recordings

REPLAYED = "counterfoil-recorded-reply"
"""The `_type` with which callbacks hear of a replayed call."""
_RANK = "counterfoil_rank_in_batch"
_TRACING = ("callbacks", "tags", "metadata", "run_name", "run_id")
_WRAPPED = ("generate", "agenerate", "stream", "astream", "batch")
_ORIGINAL = SimpleNamespace(**{name: getattr(BaseChatModel, name) for name in _WRAPPED})


class RecordedReply(BaseChatModel):
    """Stands in for a model, so that callbacks and streams see a replayed call begin and end."""

    prompts_left: list[Any]

    @classmethod
    def of(cls, model: BaseChatModel, result: LLMResult, *, streams: bool = False) -> "RecordedReply":
        theirs = {name: getattr(model, name) for name in ("callbacks", "tags", "metadata")}
        left = list(result.generations)
        return cls(**theirs, prompts_left=left, cache=False, disable_streaming=not streams, output_version=None)

    @property
    def _llm_type(self) -> str:
        return REPLAYED

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        return ChatResult(generations=self.prompts_left.pop(0))

    async def _agenerate(self, *_: Any, **__: Any) -> ChatResult:
        return self._generate()

    def _stream(self, *_: Any, **__: Any) -> Iterator[ChatGenerationChunk]:
        message = self.prompts_left[0][0].message
        yield ChatGenerationChunk(message=message.model_copy(update={"chunk_position": "last"}))


class _Exchange:
    """Records or replays one call of a model in a task."""

    def __init__(self, model: BaseChatModel, options: Mapping[str, Any], call: Call) -> None:
        self._model, self._call = model, call
        self.asking = call.scope.replies.asking
        self.recorded = None
        if call.recorded is not None:
            format = options.get("response_format") or getattr(model, "model_kwargs", {}).get("response_format")
            self.recorded = recordings.unpack(call.recorded, format)

    def keep(self, result: LLMResult) -> None:
        self._call.scope.replies.keep(self._call, lambda: recordings.pack(result))

    def keep_stream(self, chunks: Sequence[Any]) -> None:
        """Record a stream's chunks as one reply. A model that cannot stream gives one whole message."""
        whole = add_ai_message_chunks(*chunks) if len(chunks) > 1 else chunks[0]
        self.keep(LLMResult(generations=[[ChatGeneration(message=whole)]]))

    def streamer(self) -> RecordedReply:
        assert self.recorded is not None
        is_chunk = isinstance(getattr(self.recorded.generations[0][0], "message", None), AIMessageChunk)
        return RecordedReply.of(self._model, self.recorded, streams=is_chunk)


@contextmanager
def _exchange(
    scope: Scope, model: BaseChatModel, prompts: Sequence[Sequence[BaseMessage]], options: Mapping[str, Any]
) -> Iterator[_Exchange]:
    with scope.replies.call(scope, recordings.request_digest(model, prompts, options)) as call:
        yield _Exchange(model, options, call)


def _scope_for(model: BaseChatModel) -> Scope | None:
    return None if isinstance(model, RecordedReply) else current_scope()


def _split(stop: Any, callbacks: Any, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a call's options from its tracing arguments, and take `_batch`'s mark out of `given`."""
    rank = 0
    if _RANK in (given.get("metadata") or ()):
        given["metadata"] = dict(given["metadata"])
        rank = given["metadata"].pop(_RANK)
    options = {name: it for name, it in given.items() if name not in _TRACING}
    tracing = {name: it for name, it in given.items() if name in _TRACING}
    return {**options, "stop": stop, _RANK: rank}, {**tracing, "callbacks": callbacks}


def _messages_in(input: Any) -> list[BaseMessage]:
    if isinstance(input, PromptValue):
        return input.to_messages()
    return convert_to_messages([input] if isinstance(input, str) else input)


def _told(prompt: Sequence[BaseMessage], note: str) -> list[BaseMessage]:
    """Put a note ahead of the user's last message, where it parts no tool call from its result."""
    asked = [at for at, message in enumerate(prompt) if isinstance(message, HumanMessage)]
    opening = next((at for at, message in enumerate(prompt) if not isinstance(message, SystemMessage)), len(prompt))
    at = max(asked, default=opening)
    return [*prompt[:at], HumanMessage(note), *prompt[at:]]


def _generate(self: BaseChatModel, messages: Any, stop: Any = None, callbacks: Any = None, **given: Any) -> Any:
    if (scope := _scope_for(self)) is None:
        return _ORIGINAL.generate(self, messages, stop, callbacks, **given)
    if note := notice.text():
        messages = [_told(prompt, note) for prompt in messages]
    options, tracing = _split(stop, callbacks, given)
    with _exchange(scope, self, messages, options) as exchange:
        if exchange.recorded is not None:
            told = _ORIGINAL.generate(RecordedReply.of(self, exchange.recorded), messages, **tracing)
            return exchange.recorded.model_copy(update={"run": told.run})
        with exchange.asking():
            exchange.keep(result := _ORIGINAL.generate(self, messages, stop, callbacks, **given))
        return result


async def _agenerate(self: BaseChatModel, messages: Any, stop: Any = None, callbacks: Any = None, **given: Any) -> Any:
    if (scope := _scope_for(self)) is None:
        return await _ORIGINAL.agenerate(self, messages, stop, callbacks, **given)
    if note := await notice.atext():
        messages = [_told(prompt, note) for prompt in messages]
    options, tracing = _split(stop, callbacks, given)
    with _exchange(scope, self, messages, options) as exchange:
        if exchange.recorded is not None:
            told = await _ORIGINAL.agenerate(RecordedReply.of(self, exchange.recorded), messages, **tracing)
            return exchange.recorded.model_copy(update={"run": told.run})
        with exchange.asking():
            exchange.keep(result := await _ORIGINAL.agenerate(self, messages, stop, callbacks, **given))
        return result


def _stream(self: BaseChatModel, input: Any, config: Any = None, **options: Any) -> Iterator[Any]:
    if (scope := _scope_for(self)) is None:
        yield from _ORIGINAL.stream(self, input, config, **options)
        return
    if note := notice.text():
        input = _told(_messages_in(input), note)
    with _exchange(scope, self, [_messages_in(input)], options) as exchange:
        if exchange.recorded is not None:
            yield from _ORIGINAL.stream(exchange.streamer(), input, config)
            return
        chunks: list[Any] = []
        with closing(_ORIGINAL.stream(self, input, config, **options)) as source:
            while True:
                with exchange.asking():  # Not around the `yield`, where the reader's own code runs.
                    if (chunk := next(source, None)) is None:
                        return exchange.keep_stream(chunks)
                chunks.append(chunk)
                yield chunk


async def _astream(self: BaseChatModel, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
    if (scope := _scope_for(self)) is None:
        async with aclosing(_ORIGINAL.astream(self, input, config, **options)) as source:
            async for chunk in source:
                yield chunk
        return
    if note := await notice.atext():
        input = _told(_messages_in(input), note)
    with _exchange(scope, self, [_messages_in(input)], options) as exchange:
        if exchange.recorded is not None:
            async with aclosing(_ORIGINAL.astream(exchange.streamer(), input, config)) as source:
                async for chunk in source:
                    yield chunk
            return
        chunks: list[Any] = []
        async with aclosing(_ORIGINAL.astream(self, input, config, **options)) as source:
            while True:
                with exchange.asking():
                    if (chunk := await anext(source, None)) is None:
                        exchange.keep_stream(chunks)
                        return
                chunks.append(chunk)
                yield chunk


def _batch(self: BaseChatModel, inputs: Any, config: Any = None, **options: Any) -> Any:
    """Number equal inputs before they are sent, because a batch's threads begin in any order."""
    if not inputs or _scope_for(self) is None:
        return _ORIGINAL.batch(self, inputs, config, **options)
    configs, seen = [], Counter[str]()
    for text, each in zip(map(repr, inputs), get_config_list(config, len(inputs)), strict=True):
        configs.append({**each, "metadata": {**each.get("metadata", {}), _RANK: seen[text]}})
        seen[text] += 1
    return _ORIGINAL.batch(self, inputs, configs, **options)


for _wrapper in _generate, _agenerate, _stream, _astream, _batch:
    _name = _wrapper.__name__.removeprefix("_")
    setattr(BaseChatModel, _name, update_wrapper(cast(Any, _wrapper), getattr(_ORIGINAL, _name)))
