"""Turns a request to a model into a digest that every process agrees on, and a LangChain reply into bytes."""

import hashlib
import json
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID, uuid4

import ormsgpack
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from pydantic import BaseModel, TypeAdapter

from counterfoil.graph.checkpoint.codec import CODEC

# These say how a reply travels or is traced, and not what it is.
_INCIDENTAL = {"stream", "stream_usage", "streaming", "extra_headers", "timeout", "ls_structured_output_format"}
_ALSO_SAID = ("role", "tool_calls", "tool_call_id", "status")
_PACKING = ormsgpack.OPT_SORT_KEYS | ormsgpack.OPT_PASSTHROUGH_DATACLASS
_WHAT = "A model's reply"


def request_digest(model: BaseChatModel, prompts: Sequence[Sequence[BaseMessage]], options: Mapping[str, Any]) -> str:
    """Digest the model, its options and what the messages say. Their ids and metadata may be new each time."""
    settings = {name: it for name, it in {**model.asdict(), **options}.items() if name not in _INCIDENTAL}
    said = [[_said(message) for message in prompt] for prompt in prompts]
    return digest_of([settings, said])


def digest_of(request: Any) -> str:
    """Digest any request. One that refers to itself is equal to no other, and so is never replayed."""
    with suppress(ormsgpack.MsgpackEncodeError):  # A lone surrogate, a very large integer, or a key that is not text.
        return hashlib.sha256(ormsgpack.packb(request, default=_plain, option=_PACKING)).hexdigest()
    with suppress(ValueError, RecursionError):
        return hashlib.sha256(json.dumps(request, default=_plain, skipkeys=True).encode()).hexdigest()
    return uuid4().hex


def _said(message: BaseMessage) -> list[Any]:
    return [message.type, message.name, message.content, message.additional_kwargs, *map(vars(message).get, _ALSO_SAID)]


def _plain(value: Any) -> Any:
    """Stand in for a value that is not plain data. An unknown object's text may hold its address, so its class does."""
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Mapping):
        return {str(name): it for name, it in value.items()}
    if isinstance(value, Set):
        return sorted(map(str, value))
    if isinstance(value, type):
        return [value.__qualname__, *getattr(value, "__pydantic_fields__", ())]
    if is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in fields(value)}
    if isinstance(value, bytes | Decimal | date | time | timedelta | UUID | Enum | PurePath):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def pack(result: LLMResult) -> bytes:
    """Serialise a reply. Raises `InvalidInput` if it holds something that cannot be stored."""
    choices = [[_pack_choice(choice) for choice in some] for some in result.generations]
    return ormsgpack.packb([choices, CODEC.dump(result.llm_output, _WHAT)])


def _pack_choice(choice: Any) -> list[Any]:
    """Serialise one choice. OpenAI's `parsed` becomes data, since a stored message cannot name the user's class."""
    message, parsed = choice.message, choice.message.additional_kwargs.get("parsed")
    if is_instance := isinstance(parsed, BaseModel) or is_dataclass(parsed):
        data = TypeAdapter(type(parsed)).dump_python(parsed, mode="json", by_alias=True)
        message = message.model_copy(update={"additional_kwargs": {**message.additional_kwargs, "parsed": data}})
    return [CODEC.dump(message, _WHAT), CODEC.dump(choice.generation_info, _WHAT), is_instance]


def unpack(data: bytes, response_format: Any) -> LLMResult:
    choices, output = ormsgpack.unpackb(data)
    generations: Any = [[_unpack_choice(response_format, *choice) for choice in some] for some in choices]
    return LLMResult(generations=generations, llm_output=CODEC.unpack(output))


def _unpack_choice(response_format: Any, packed: bytes, info: bytes, is_instance: bool) -> ChatGeneration:
    message = CODEC.unpack(packed)
    if is_instance and isinstance(response_format, type):
        # From the model's own text if possible, since a validator that changes a value must not see its own result.
        for text in message.text, json.dumps(message.additional_kwargs["parsed"]):
            with suppress(ValueError):
                message.additional_kwargs["parsed"] = TypeAdapter(response_format).validate_json(text)
                break
    return ChatGeneration(message=message, generation_info=CODEC.unpack(info))
