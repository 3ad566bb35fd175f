"""The model's replies, recorded once and given again, through LangChain's own cache.

A rerun's prompts need not match the recording: a receipt has another number, a system prompt has the time. So a
call is known by what the model and the user have said so far, and failing that by the kinds of its messages.
"""

import copy
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.caches import BaseCache
from langchain_core.outputs import Generation

from counterfoil.core.values import digest

Recorded = tuple[tuple[str, str], Sequence[Generation]]


def _keys_of(prompt: str) -> tuple[str, str]:
    try:
        messages = [it["kwargs"] for it in json.loads(prompt)]
    except (ValueError, TypeError, KeyError):  # A model that takes plain text.
        return digest(prompt), "text"
    said = [(it.get("content"), it.get("tool_calls")) for it in messages if it.get("type") not in ("system", "tool")]
    return digest(json.dumps(said, sort_keys=True)), digest([it.get("type") for it in messages])


class Replies(BaseCache):
    def __init__(self, recorded: Sequence[Recorded], on_live: Callable[[Recorded], None]) -> None:
        self._recorded, self._on_live, self._given = recorded, on_live, Counter[str]()

    def lookup(self, prompt: str, llm_string: str) -> Sequence[Generation] | None:
        for index, key in enumerate(_keys_of(prompt)):
            if found := [reply for keys, reply in self._recorded if keys[index] == key]:
                self._given[key] += 1
                return copy.deepcopy(found[min(self._given[key], len(found)) - 1])
        return None

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        self._on_live((_keys_of(prompt), return_val))

    def clear(self, **_: Any) -> None:
        self._given.clear()
