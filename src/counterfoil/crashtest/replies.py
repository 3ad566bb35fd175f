"""The model's replies, recorded once and given again, through LangChain's own cache.

A rerun's prompts need not match the recording: a receipt has another number, a system prompt has the time. So a
call is known by its node, its step and its prompt; failing that by what the model and the user have said so far; and
failing that by the kinds of its messages.
"""

import copy
import json
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import ensure_config
from pydantic import BaseModel

from counterfoil.core.values import digest

Recorded = tuple[list[str], bytes]
"""A reply's keys and its pickle. It stays packed in the parent, which cannot import the user's classes."""


def _keys_of(prompt: str) -> list[str]:
    """Return the keys by which a model call is matched to a recorded one, the most exact first."""
    try:
        messages = [(it["kwargs"], it["kwargs"].get("type")) for it in json.loads(prompt)]
    except (ValueError, TypeError, KeyError):  # A model that takes plain text.
        messages = [({"content": prompt}, "text")]
    whole = [(kind, it.get("content"), it.get("tool_calls")) for it, kind in messages]
    views = whole, [it for it in whole if it[0] not in ("system", "tool")], [kind for _, kind in messages]
    metadata = ensure_config().get("metadata", {})
    node, step = metadata.get("langgraph_node"), metadata.get("langgraph_step")
    return [digest(json.dumps([node, when, view], sort_keys=True)) for when in (step, None) for view in views]


def _packed(reply: Sequence[Generation]) -> bytes:
    try:
        return pickle.dumps(reply)
    except (pickle.PicklingError, AttributeError):  # Structured output, of a class that a function defines.
        reply = copy.deepcopy(reply)
        for extras in (it.message.additional_kwargs for it in reply if isinstance(it, ChatGeneration)):
            extras.update(
                {name: it.model_dump(by_alias=True) for name, it in extras.items() if isinstance(it, BaseModel)}
            )
        return pickle.dumps(reply)


class Replies(BaseCache):
    def __init__(self, recorded: Sequence[Recorded], on_live: Callable[[Recorded], None]) -> None:
        self._recorded, self._on_live = recorded, on_live
        self._given, self._lock = set[int](), threading.Lock()

    def lookup(self, prompt: str, llm_string: str) -> Sequence[Generation] | None:
        for closeness, key in enumerate(_keys_of(prompt)):
            if found := [at for at, (keys, _) in enumerate(self._recorded) if keys[closeness] == key]:
                with self._lock:
                    self._given.add(at := next((it for it in found if it not in self._given), found[-1]))
                return list(pickle.loads(self._recorded[at][1]))
        return None

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        self._on_live((_keys_of(prompt), _packed(return_val)))

    def clear(self, **_: Any) -> None:
        self._given.clear()
