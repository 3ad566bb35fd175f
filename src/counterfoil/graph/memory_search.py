"""Embedding memories and queries, and searching by them. No transaction is open while the service is called.

A memory that was stored without the present model and fields is embedded by the first search that could find it. So
start-up waits for nothing, and no search misses a memory.

To do that work beforehand, search each tenant once with an empty prefix. A search's progress is kept. A score
is the cosine of the memory's nearest text. Memories with nothing embedded come last, with no score.
"""

import asyncio
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from langgraph.store.base import PutOp, SearchOp

from counterfoil.core.errors import CounterfoilError, describe
from counterfoil.core.values import digest
from counterfoil.graph.memory_index import MemoryIndex
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import MemoryRecord
from counterfoil.store.state import embedders, memories, nearest, vectors
from counterfoil.store.state.memories import NOT_EMBEDDED, Embedded
from counterfoil.store.state.nearest import Address, Hit, Search

# Texts in one call to the service, and earlier memories in one commit. Some providers take fewer than a hundred.
BATCH = 64
# Changing this text would have every memory embedded again.
SAMPLE = "Remember that the 3 blue parcels go to Lisbon on Friday, and that the user likes green tea."


class SemanticSearch:
    def __init__(
        self,
        db: Database,
        index: MemoryIndex,
        loop: asyncio.AbstractEventLoop | None,
        write: Callable[[Callable[[Tx], Any]], Any],
    ) -> None:
        self._db, self._index, self._loop, self._write = db, index, loop, write

    def embed(self, puts: Iterable[PutOp]) -> list[Embedded]:
        texts = [self._index.texts_of(op.value or {}, [] if op.index is False else op.index) for op in puts]
        # A memory with nothing to embed is stored even while the service is down.
        return self._embedded(texts) if any(texts) else [NOT_EMBEDDED] * len(texts)

    def search(self, tenant: str, op: SearchOp, matches: Callable[[Any], bool] | None) -> list[Hit]:
        if op.limit == 0:
            return []
        embedder, dims = self._embedder()
        query = vectors.joined(self._vectors([op.query or ""], dims, is_query=True))
        search = Search(tenant, op.namespace_prefix, matches, embedder, query, op.offset + op.limit)
        hits, behind, by_pgvector = nearest.find(self._db, search)
        random.Random().shuffle(behind)  # So that searches which overlap share the work, and do not each repeat it.
        for at in range(0, len(behind), BATCH):
            hits = nearest.best([*hits, *self._catch_up(search, behind[at : at + BATCH], by_pgvector)], search.count)
        return hits[op.offset :]

    def _catch_up(self, search: Search, addresses: list[Address], by_pgvector: bool) -> list[Hit]:
        """Give these memories vectors that the search can use, and score them."""
        loaded = self._db.read(partial(nearest.load, search=search, addresses=addresses))
        stale = [memory for memory, _ in loaded if memory.embedder != search.embedder]
        made = list(zip(stale, self._embedded_again(stale), strict=True))
        kept = [(it, Embedded(it.embedder, stored)) for it, stored in loaded if it.embedder == search.embedder]
        if to_save := made + kept if by_pgvector else made:
            self._write(partial(nearest.save, embedded=to_save))
        scores = vectors.scores(search.query, [embedded.vectors for _, embedded in made + kept])
        return [Hit(score, memory) for score, (memory, _) in zip(scores, made + kept, strict=True)]

    def _embedded_again(self, stale: list[MemoryRecord]) -> list[Embedded]:
        try:
            return self._embedded([self._index.texts_of(memory.value, memory.paths) for memory in stale])
        except CounterfoilError as error:
            if len(stale) == 1:
                raise CounterfoilError(
                    f"The search has to embed the earlier memory {stale[0].key!r} in "
                    f"{memories.decode(stale[0].namespace)!r}. If that one is at fault, put it again with index=False "
                    f"or delete it. {error.message}",
                    code="embedding_failed",
                ) from error
        return [embedded for memory in stale for embedded in self._embedded_again([memory])]

    def _embedded(self, texts_of_each: list[list[str]]) -> list[Embedded]:
        embedder, dims = self._embedder()
        texts = list(dict.fromkeys(text for some in texts_of_each for text in some))
        made = [it for at in range(0, len(texts), BATCH) for it in self._vectors(texts[at : at + BATCH], dims)]
        by_text = dict(zip(texts, made, strict=True))
        return [
            Embedded(embedder, vectors.joined([by_text[it] for it in some]) if some else None) for some in texts_of_each
        ]

    def _embedder(self) -> tuple[str, int]:
        """Return the id of the model and fields, and the length of the model's vectors. The first time costs a call."""
        if self._db not in self._index.known:
            name = self._index.model_name()
            [sample] = self._vectors([SAMPLE], self._index.dims)
            model = self._db.write(partial(embedders.identify, name=name, sample=vectors.joined([sample])))
            self._index.known[self._db] = digest(model, sorted({*self._index.fields}))[:16], vectors.dims_of(sample)
        return self._index.known[self._db]

    def _vectors(self, texts: list[str], dims: int | None, *, is_query: bool = False) -> list[bytes]:
        """Call the service, and refuse a reply that is not one vector of `dims` finite numbers for each text."""
        try:
            given = list(self._index.call(list(texts), self._loop, is_query=is_query))
        except Exception as error:
            raise _failed(f"failed: {describe(error)}") from error
        if len(given) != len(texts):
            raise _failed(f"must give one vector for each text, and gave {len(given)} for {len(texts)}")
        try:
            made = [vectors.packed(vector) for vector in given]
        except ValueError as error:
            raise _failed(f"gave {error}") from None
        if wrong := [length for length in map(vectors.dims_of, made) if dims not in (None, length)]:
            raise _failed(f"gave a vector of {wrong[0]} numbers, but the index has {dims}. Set `dims` to the model's")
        return made


def _failed(how: str) -> CounterfoilError:
    message = f"The store's embedding model {how.removesuffix('.')}. No memory was changed."
    return CounterfoilError(message, code="embedding_failed")
