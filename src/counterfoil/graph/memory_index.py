"""The store's index: which model embeds which fields of a memory.

A model is known by its name and by its vector for one fixed sentence, which each process asks for once. So a function
that is pointed at another model is noticed at the next start. Without an index of the app's or the project's, a graph
that was compiled with `InMemoryStore(index=...)` keeps that one.
"""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.embeddings import Embeddings
from langgraph.store.base import ensure_embeddings, get_text_at_path

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.core.values import as_json
from counterfoil.gate.concurrency import outcome_of
from counterfoil.store.db.database import Database

# The second tunes an approximate search, and ours is exact. Keys such as `$comment` are passed over.
_KEYS = {"embed", "ann_index_config", "dims", "fields", "distance_type"}
# Where the integrations of LangChain keep the name of their model.
_MODEL_NAMES = ("model", "model_name", "model_id", "deployment")


class MemoryIndex:
    """A checked `IndexConfig`. Making one neither loads a provider's package nor calls its service."""

    def __init__(self, config: Any, what: str) -> None:
        if not isinstance(config, Mapping) or not config.get("embed"):
            raise InvalidInput(
                f'{what} needs `embed`, as in {{"embed": "openai:text-embedding-3-small", "dims": 1536}}.'
            )
        self.config, self._what = dict(config), what
        embed, self.dims = config["embed"], config.get("dims")
        self.fields = checked_paths(config.get("fields"), f"{what}: `fields`") or ["$"]
        if unknown := sorted(str(key) for key in config if key not in _KEYS and str(key)[:1].isalpha()):
            raise InvalidInput(f"{what} has {', '.join(unknown)}. Its keys are embed, dims and fields.")
        if not (isinstance(embed, str | Embeddings) or callable(embed)) or isinstance(embed, type):
            raise InvalidInput(
                f"{what}: `embed` must be provider:model, a function of a list of texts, or an instance of "
                f"Embeddings. Got a {type(embed).__name__}."
            )
        if self.dims is not None and (type(self.dims) is not int or self.dims < 1):
            raise InvalidInput(f"{what}: `dims` must be a whole number from 1. Got {self.dims!r:.80}.")
        if config.get("distance_type") not in (None, "cosine"):
            raise InvalidInput(f"{what}: scores are cosines, so `distance_type` cannot be anything else. Remove it.")
        self._model: Any = None
        self.known: WeakKeyDictionary[Database, tuple[str, int]] = WeakKeyDictionary()
        """For each database, the id of this embedder there and the length of its vectors."""

    def load(self) -> Any:
        """Return the user's function or an `Embeddings`. The first call makes a provider's client."""
        if self._model is not None:
            return self._model
        embed = self.config["embed"]
        try:
            model = ensure_embeddings(embed) if isinstance(embed, str) else embed
        except Exception as error:
            raise InvalidInput(f"{self._what}: {embed!r} cannot be loaded. {describe(error)}") from error
        # What `ensure_embeddings` makes of an async function refuses sync calls.
        self._model = getattr(model, "afunc", model) if isinstance(model, Embeddings) else model
        return self._model

    def model_name(self) -> str:
        """Return a name for the model that does not depend on how its module was imported."""
        model = self.load()
        model = model.func if isinstance(model, partial) else model
        names = [getattr(model, "__name__", type(model).__name__), *(getattr(model, it, None) for it in _MODEL_NAMES)]
        return " ".join(name for name in names if isinstance(name, str))

    def texts_of(self, value: Mapping[str, Any], paths: list[str] | None) -> list[str]:
        """Return the different texts to embed for a memory. Its own `paths` take the place of the fields."""
        found = (text for path in (self.fields if paths is None else paths) for text in get_text_at_path(value, path))
        texts = list(dict.fromkeys(found))
        if len(texts) > limits.MEMORY_TEXTS:
            raise InvalidInput(
                f"A memory has {len(texts):,} texts to embed, and the limit is {limits.MEMORY_TEXTS:,}. Split it.",
                code="too_large",
            )
        return texts

    def call(self, texts: list[str], loop: asyncio.AbstractEventLoop | None, *, is_query: bool) -> Any:
        """Return what the model gives for some documents or one query, unchecked. Async code runs on `loop`."""
        model = self.load()
        if not isinstance(model, Embeddings):
            return outcome_of(model(texts), loop)
        try:
            return [model.embed_query(texts[0])] if is_query else model.embed_documents(texts)
        except NotImplementedError:  # LangGraph's server calls only the async methods, so some classes have no others.
            made = outcome_of(model.aembed_query(texts[0]) if is_query else model.aembed_documents(texts), loop)
            return [made] if is_query else made


def own_index(graph: object, name: str) -> MemoryIndex | None:
    """Return the index of the store that a graph was compiled with, and which ours replaces."""
    config = getattr(getattr(graph, "store", None), "index_config", None)
    if not config:
        return None
    return MemoryIndex({key: config[key] for key in _KEYS & config.keys()}, f"The index of the graph {name!r}")


def checked_paths(paths: object, what: str) -> list[str] | None:
    if paths is None:
        return None
    paths = [paths] if isinstance(paths, str) else paths
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise InvalidInput(f'{what} must be a list of paths, such as ["title", "notes[*].text"]. Got {paths!r:.80}.')
    return list(as_json(paths, "A list of paths", limits.METADATA_BYTES))
