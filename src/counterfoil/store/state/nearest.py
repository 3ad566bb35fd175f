"""Finding the memories that are nearest to a query's vector. The search is exact, in pgvector as in NumPy.

An approximate index would lose results under a narrow namespace or a filter, which is how memories are searched, and
could not be encrypted. sqlite-vec is not used because it needs a Python that can load extensions, and many cannot.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Text, and_, bindparam, not_, or_, select, type_coerce

from counterfoil.store.db import pgvector
from counterfoil.store.db.database import Database
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Row, Tx
from counterfoil.store.schema import EncryptedJson, MemoryRecord
from counterfoil.store.schema import memories as table
from counterfoil.store.state import memories, vectors
from counterfoil.store.state.memories import Embedded, Namespace

# One transaction's share of a search in NumPy. It bounds the memory used, and how long others wait for SQLite.
PAGE = 1000

Address = tuple[str, str]
"""A memory's namespace, as it is stored, and its key."""

_VALUE = EncryptedJson()
_AT = [table.c[name] == bindparam(f"_{name}") for name in ("tenant", "namespace", "key")]
_LOAD = Prepared(select(*memories.COLUMNS, table.c.vectors).where(*_AT))
_SAVE = Prepared(table.update().where(*_AT, table.c.updated_at == bindparam("_updated_at")))


@dataclass(frozen=True)
class Search:
    tenant: str
    prefix: Namespace
    matches: Callable[[Any], bool] | None
    embedder: str
    query: bytes
    count: int

    def admits(self, value: Any) -> bool:
        return self.matches is None or self.matches(value)


class Hit(NamedTuple):
    score: float
    """Minus infinity for a memory that has no vector."""
    memory: MemoryRecord

    @property
    def rank(self) -> tuple[float, float, str, str]:
        return -self.score, self.memory.created_at, self.memory.namespace, self.memory.key


class Found(NamedTuple):
    hits: list[Hit]
    behind: list[Address]
    """The memories that could not be scored, because their vectors are missing or are another embedder's."""
    by_pgvector: bool = False


def best(hits: Iterable[Hit], count: int) -> list[Hit]:
    return sorted(hits, key=lambda hit: hit.rank)[:count]


def find(db: Database, search: Search) -> Found:
    if db.path is None and (found := db.read(partial(_by_pgvector, search=search))):
        return found
    hits: list[Hit] = []
    behind, after = [], None
    while True:
        page, after = db.read(partial(_by_numpy, search=search, after=after, so_far=hits))
        hits = page.hits
        behind += page.behind
        if after is None:
            return Found(hits, behind)


def _by_pgvector(tx: Tx, search: Search) -> Found | None:
    query = memories.floats_of(search.query)
    if len(query) > pgvector.MOST_DIMS or (schema := pgvector.schema_of(tx)) is None:
        return None
    within = memories.within(tx, search.tenant, search.prefix)
    has_floats = or_(table.c.floats.is_not(None), table.c.vectors.is_(None))
    is_ready = and_(table.c.embedder.is_not_distinct_from(search.embedder), has_floats)
    behind = tx.all(select(table.c.namespace, table.c.key).where(*within, not_(is_ready)))
    score = pgvector.best_product(tx, schema, table.c.floats.name, query).label("score")
    ranked = select(score, *memories.COLUMNS).where(*within, is_ready)
    ranked = ranked.order_by(score.desc().nulls_last(), table.c.created_at, table.c.namespace, table.c.key)
    with closing(tx.scan(_hit, ranked if search.matches else ranked.limit(search.count))) as hits:
        kept = list(islice((hit for hit in hits if search.admits(hit.memory.value)), search.count))
    return Found(kept, [(row.namespace, row.key) for row in behind], by_pgvector=True)


def _hit(score: float | None, **fields: Any) -> Hit:
    return Hit(-math.inf if score is None else score, MemoryRecord(**fields))


def _by_numpy(tx: Tx, search: Search, after: Address | None, so_far: list[Hit]) -> tuple[Found, Address | None]:
    """Score one page. Return the best hits up to its end, and the address after which the next page begins."""
    address = table.c.namespace, table.c.key
    query = select(*address, table.c.created_at, table.c.embedder, table.c.vectors)
    # Left as it is stored, since only the values of the few that score well have to be decoded.
    query = query.add_columns(type_coerce(table.c.value, Text)) if search.matches else query
    rows = tx.all(query.where(*memories.within(tx, search.tenant, search.prefix, after)).order_by(*address).limit(PAGE))

    def passes(row: Row) -> bool:
        return not search.matches or search.matches(_VALUE.process_result_value(row[5], tx.connection.dialect))

    ready = [row for row in rows if row[3] == search.embedder]
    scored = zip(vectors.scores(search.query, [row[4] for row in ready]), ready, strict=True)
    worst = so_far[-1].rank if len(so_far) == search.count else (math.inf, math.inf, "", "")
    near = sorted(((-score, row[2], row[0], row[1]), row) for score, row in scored if -score <= worst[0])
    better = list(islice((rank for rank, row in near if rank < worst and passes(row)), search.count))
    loaded = _load(tx, search.tenant, [rank[2:] for rank in better])
    hits = [Hit(-rank[0], memory) for rank, (memory, _) in zip(better, loaded, strict=True)]
    behind = [(row[0], row[1]) for row in rows if row[3] != search.embedder and passes(row)]
    last = (rows[-1][0], rows[-1][1]) if len(rows) == PAGE else None
    return Found(best([*so_far, *hits], search.count), behind), last


def _load(tx: Tx, tenant: str, addresses: list[Address]) -> list[tuple[MemoryRecord, bytes | None]]:
    rows = (tx.first(_LOAD, _tenant=tenant, _namespace=namespace, _key=key) for namespace, key in addresses)
    return [(MemoryRecord(*row[:-1]), row[-1]) for row in rows if row is not None]


def load(tx: Tx, search: Search, addresses: list[Address]) -> list[tuple[MemoryRecord, bytes | None]]:
    """Return the memories at these addresses that the search may still find, each with its vectors."""
    found = _load(tx, search.tenant, addresses)
    return [it for it in found if (it[0].expires_at or math.inf) > tx.now and search.admits(it[0].value)]


def save(tx: Tx, embedded: list[tuple[MemoryRecord, Embedded]]) -> None:
    """Store the vectors of memories that were read earlier, except those that have since been replaced or deleted."""
    for_pgvector = pgvector.schema_of(tx) is not None
    for memory, new in embedded:
        seen = {f"_{name}": getattr(memory, name) for name in ("tenant", "namespace", "key", "updated_at")}
        tx.execute(_SAVE, **seen, **new.columns(for_pgvector))
