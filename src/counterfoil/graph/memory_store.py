"""LangGraph's `BaseStore` on the database, confined to one tenant."""

import asyncio
import copy
import logging
import math
import operator
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeVar, cast

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from counterfoil.core import limits
from counterfoil.core.errors import Forbidden, InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.values import as_json, moment, seconds
from counterfoil.gate.concurrency import await_thread, running_loop
from counterfoil.gate.leg import Leg
from counterfoil.graph.memory_index import MemoryIndex, checked_paths
from counterfoil.graph.streaming import sdk_json
from counterfoil.store.db.database import Database, off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import MemoryRecord
from counterfoil.store.state import memories
from counterfoil.store.state.memories import NOT_EMBEDDED, Embedded

if TYPE_CHECKING:
    from counterfoil.graph.memory_search import SemanticSearch

log = logging.getLogger("counterfoil")

T = TypeVar("T")

_OPERATORS = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


class Memory(BaseStore):
    """Stores one tenant's memories. With an index it embeds them, and a search's `query` ranks them by meaning."""

    supports_ttl = True

    def __init__(
        self,
        db: Database,
        by: Principal,
        ttl: TTLConfig | None,
        leg: Leg | None = None,
        index: MemoryIndex | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Open the store as a user. Given a leg, each write checks its lease. An async `embed` runs on `loop`."""
        self._index, self._loop = index, loop or running_loop()
        self.index_config = index and index.config
        self._db, self._by, self._leg, self.ttl_config = db, by, leg, ttl
        self._admits: Callable[[Any], bool] | None = None

    def confined_to(self, admits: Callable[[Any], bool]) -> "Memory":
        """Return a store whose searches find only the values that `admits` passes.

        Any other item is out of reach by its address too, unless this user wrote it.
        """
        confined = copy.copy(self)
        confined._admits = lambda value: admits(value if isinstance(value, dict) else {})
        return confined

    def _reaches(self, row: MemoryRecord) -> bool:
        return self._admits is None or row.written_by == self._by.id or self._admits(row.value)

    def _write(self, work: Callable[[Tx], T]) -> T:
        return self._leg.transact(work) if self._leg else self._db.write(work)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Do the operations in one transaction. All that needs the embedding service is done before it begins."""
        checked = dict(enumerate(map(_checked, ops)))
        to_embed = {at: op for at, op in checked.items() if self._embeds(op)}
        results: dict[int, Result] = {}
        to_refresh: list[MemoryRecord] = []
        for at, op in to_embed.items():
            if isinstance(op, SearchOp):
                results[at] = self._nearest(op, to_refresh)
        puts = {at: op for at, op in to_embed.items() if isinstance(op, PutOp)}
        embedded = dict(zip(puts, self._semantic().embed(puts.values()), strict=True)) if puts else {}
        rest = {at: op for at, op in checked.items() if at not in results}

        def perform(tx: Tx) -> tuple[dict[int, Result], list[MemoryRecord]]:
            read: list[MemoryRecord] = []
            return {at: self._perform(tx, op, read, embedded.get(at, NOT_EMBEDDED)) for at, op in rest.items()}, read

        if rest:
            writes = any(isinstance(op, PutOp) for op in rest.values())
            done, read = self._write(perform) if writes else self._db.read(perform)
            results |= done
            to_refresh += read
        if expiring := [row for row in to_refresh if row.ttl is not None]:
            self._write(lambda tx: memories.refresh(tx, expiring))
        return [results[at] for at in checked]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(ops)
        # A slow embedding service must not take the few threads that all work on the database shares.
        return await (await_thread(self.batch, ops) if any(map(self._embeds, ops)) else off_loop(self.batch, ops))

    def _embeds(self, op: Op) -> bool:
        if self._index is None:
            return False
        return bool(op.query) if isinstance(op, SearchOp) else isinstance(op, PutOp) and op.value is not None

    def _semantic(self) -> "SemanticSearch":
        from counterfoil.graph.memory_search import SemanticSearch

        assert self._index is not None
        return SemanticSearch(self._db, self._index, self._loop, self._write)

    def _nearest(self, op: SearchOp, to_refresh: list[MemoryRecord]) -> list[SearchItem]:
        hits = self._semantic().search(self._by.tenant, op, self._test_of(op))
        to_refresh.extend(hit.memory for hit in hits if op.refresh_ttl)
        return [SearchItem(**_fields(row), score=score if math.isfinite(score) else None) for score, row in hits]

    def _test_of(self, op: SearchOp) -> Callable[[Any], bool] | None:
        """Return the test that a value has to pass to be found, or None if all do."""
        tests = [test for test in (self._admits, op.filter and partial(_matches, wanted=op.filter)) if test]
        return (lambda value: all(test(value) for test in tests)) if tests else None

    def _perform(self, tx: Tx, op: Op, to_refresh: list[MemoryRecord], embedded: Embedded) -> Result:
        tenant = self._by.tenant
        if isinstance(op, GetOp):
            row = memories.get(tx, tenant, op.namespace, op.key)
            row = row if row is not None and self._reaches(row) else None
            to_refresh.extend([row] if row and op.refresh_ttl else [])
            return None if row is None else Item(**_fields(row))
        if isinstance(op, SearchOp):
            if op.query:
                _warn_of_no_index(self._db.name)
            rows = memories.search(tx, tenant, op.namespace_prefix, self._test_of(op), op.offset, op.limit)
            to_refresh.extend(rows if op.refresh_ttl else [])
            return [SearchItem(**_fields(row)) for row in rows]
        if isinstance(op, ListNamespacesOp):
            conditions = op.match_conditions or ()
            prefix = next((c.path for c in conditions if c.match_type == "prefix"), ())
            start = tuple(takewhile(lambda label: label != "*", prefix))
            found = memories.namespaces(tx, tenant, start, self._reaches if self._admits else None)
            fitting = {ns[: op.max_depth] for ns in found if all(_fits(ns, c) for c in conditions)}
            return sorted(fitting)[op.offset : op.offset + op.limit]
        if self._admits and (row := memories.get(tx, tenant, op.namespace, op.key)) and not self._reaches(row):
            raise Forbidden("Another user's item has this namespace and key. Choose another key.")
        if op.value is None:
            memories.delete(tx, tenant, op.namespace, op.key)
        else:
            ttl = None if op.ttl is None else seconds(op.ttl * 60, "A memory's ttl")  # Given in minutes.
            thread_id = self._leg.run.thread_id if self._leg else None
            paths = cast(list[str] | None, op.index)  # As `_checked` left it.
            memories.put(tx, tenant, op.namespace, op.key, op.value, ttl, self._by.id, thread_id, paths, embedded)
        return None


@cache
def _warn_of_no_index(database: str) -> None:
    """Warn once for each database. It is no error, since such projects run on LangGraph's server."""
    log.warning(
        "A search of the store has a `query`, but the store has no index, so it returns the latest memories and not "
        "the most relevant, with no scores. Set `store.index` in langgraph.json, or pass `index` to App."
    )


def _checked(op: Op) -> Op:
    validate_op_namespace(op)
    if isinstance(op, GetOp | PutOp):
        _check_address(op.namespace, op.key)
    elif not all(isinstance(count, int) and 0 <= count < 2**62 for count in (op.offset, op.limit)):
        raise InvalidInput(f"offset and limit must be whole numbers from 0. Got {op.offset!r} and {op.limit!r}.")
    if isinstance(op, PutOp) and op.value is not None:
        if not isinstance(op.ttl, int | float | None):
            raise InvalidInput(f"A memory's ttl must be a number of minutes. Got {op.ttl!r:.80}.")
        index: object = op.index
        paths = (None if index else []) if isinstance(index, bool) else checked_paths(index, "A memory's `index`")
        # LangGraph's types ask for a dict, but its stores take any value, and projects keep plain text there.
        if (value := _json(op.value, "A memory")) is None:
            raise InvalidInput(f"A memory cannot be {op.value!r:.80}, which is null in JSON. Put it in a dict.")
        return op._replace(value=value, index=paths)
    if isinstance(op, SearchOp) and not isinstance(as_json(op.query, "A query", limits.VALUE_BYTES), str | None):
        raise InvalidInput(f"A query must be text. Got a {type(op.query).__name__}.")
    if isinstance(op, SearchOp) and op.filter is not None:
        wanted = _json_object(op.filter, "A filter")
        _check_operators(wanted)
        return op._replace(filter=wanted)
    return op


def _check_address(namespace: object, key: object) -> None:
    if not isinstance(namespace, tuple | list) or not isinstance(key, str):
        raise InvalidInput('A memory needs a tuple for its namespace, such as ("users", "ann"), and text for its key.')
    address = as_json([namespace, key], "A memory's namespace and key", limits.KB)
    if "\0" in key or len(ascii(address)) > 2 * limits.KB:  # PostgreSQL could not index it.
        raise InvalidInput("A memory's namespace and key must be shorter, and the key must not hold a NUL.")


def _json(value: object, what: str) -> Any:
    return as_json(sdk_json.as_data(value), what, limits.VALUE_BYTES)


def _json_object(value: object, what: str) -> dict[str, Any]:
    data = _json(value, what)
    if not isinstance(data, dict):
        raise InvalidInput(f"{what} must be a dict. Got a {type(value).__name__}.")
    return data


def _check_operators(wanted: dict[str, Any]) -> None:
    """Refuse an unknown operator before the search, so that it shows even when there is nothing to find."""
    is_comparison = any(name.startswith("$") for name in wanted)
    for name, part in wanted.items():
        if is_comparison and name not in _OPERATORS:
            raise InvalidInput(f"A filter cannot use {name!r} here. Use {', '.join(_OPERATORS)}.")
        if not is_comparison and isinstance(part, dict):
            _check_operators(part)


def _fields(row: MemoryRecord) -> dict[str, Any]:
    times = {"created_at": moment(row.created_at), "updated_at": moment(row.updated_at)}
    return {"namespace": memories.decode(row.namespace), "key": row.key, "value": row.value, **times}


def _fits(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    path = condition.path
    part = namespace[: len(path)] if condition.match_type == "prefix" else namespace[len(namespace) - len(path) :]
    return len(namespace) >= len(path) and all(want in ("*", have) for have, want in zip(part, path, strict=True))


def _matches(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return bool(value == wanted)
    if any(name.startswith("$") for name in wanted):
        return all(_compares(value, name, bound) for name, bound in wanted.items())
    return isinstance(value, dict) and all(_matches(value.get(name), part) for name, part in wanted.items())


def _compares(value: Any, name: str, bound: Any) -> bool:
    try:
        return bool(_OPERATORS[name](value, bound))
    except TypeError:  # The field is missing, or of another kind.
        return False
