"""Confines the cache of a graph's nodes and tasks to the tenant or the user, and keeps out what called an effect.

Each subgraph brings its own cache, also one that is built inside a tool, and LangGraph has no hook that sees them all.
So importing this module wraps the cache of every graph as it begins to run. Outside a run it changes nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from langgraph.cache.base import BaseCache, FullKey, Namespace

from counterfoil.core.values import digest
from counterfoil.gate.concurrency import setting
from counterfoil.gate.current import on_read
from counterfoil.gate.leg import Leg, watched_by
from counterfoil.graph.execution.gate_adapter import MARKER
from counterfoil.graph.langgraph_internals import running_configurable, wrap_caches
from counterfoil.graph.loading.loaded_graph import node_names
from counterfoil.store.db.database import off_loop
from counterfoil.store.runs import queries

Entries = Mapping[FullKey, tuple[Any, int | None]]


class _Callers:
    """Knows which of a thread's nodes and tasks have called an effect, themselves or through something that they ran.

    It goes by their names, since a subgraph compiled with `checkpointer=True` leaves task ids out of its namespace.
    """

    def __init__(self, leg: Leg) -> None:
        self.leg, self.was_resumed = leg, leg.run.input is None
        self.paths: set[str] = set()
        self._readers: set[str] = set()

    @contextmanager
    def note_call(self) -> Iterator[None]:
        self.paths.add(_running_path())
        yield

    def note_reader(self) -> None:
        self._readers.add(_running_path())

    def know_the_user(self, names: set[str]) -> bool:
        """Return whether one of these may have read `current()`, now or before its thread was resumed."""
        return self.was_resumed or _any_under(set(self._readers), names)

    @cached_property
    def _earlier_paths(self) -> list[str]:
        """Read where earlier legs called effects, since a resumed node's finished tasks do not call them again."""
        return self.leg.journal.db.read(lambda tx: queries.paths_of_calls(tx, self.leg.run.thread_id))

    def include_any(self, names: set[str]) -> bool:
        """Return whether one of these may have called an effect. A call with no path could be from anywhere."""
        return _any_under(self.paths.union(self._earlier_paths), names)


def _running_path() -> str:
    configurable = running_configurable()
    return str(configurable.get("checkpoint_ns", "")) if configurable.get(MARKER) else ""


def _any_under(paths: set[str], names: set[str]) -> bool:
    return any(not path or not names.isdisjoint(node_names(path)) for path in paths)


class _TenantCache(BaseCache[Any]):
    """Stands between one run of one graph and the user's cache.

    The tenant goes into the key and not the namespace, so that `clear_cache` still finds every entry of a node.
    """

    def __init__(self, cache: BaseCache[Any], list_tasks: Callable[[], list[Any]], callers: _Callers) -> None:
        super().__init__(serde=cache.serde)
        self._cache, self._list_tasks, self._callers = cache, list_tasks, callers
        self._names: defaultdict[FullKey, set[str]] = defaultdict(set)

    def _confined(self, key: FullKey, is_personal: bool) -> FullKey:
        user = self._callers.leg.current.principal
        return key[0], digest(user.tenant, [user.id, *sorted(user.roles)] if is_personal else None, key[1])

    def _wanted(self, keys: Sequence[FullKey]) -> dict[FullKey, FullKey]:
        """Return the keys by their confined forms, and note whose they are: no task runs before it is looked up."""
        for task in self._list_tasks():
            if task.cache_key is not None:
                self._names[task.cache_key.ns, task.cache_key.key].add(task.name)
        return {self._confined(key, is_personal): key for key in keys for is_personal in (False, True)}

    def _storable(self, entries: Entries) -> Entries:
        return {
            self._confined(key, self._callers.know_the_user(set(self._names[key]))): entry
            for key, entry in entries.items()
            if key in self._names and not self._callers.include_any(set(self._names[key]))
        }

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        wanted = self._wanted(keys)
        return {wanted[key]: writes for key, writes in self._cache.get(tuple(wanted)).items()}

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        wanted = self._wanted(keys)
        return {wanted[key]: writes for key, writes in (await self._cache.aget(tuple(wanted))).items()}

    def set(self, pairs: Entries) -> None:
        if storable := self._storable(pairs):
            self._cache.set(storable)

    async def aset(self, pairs: Entries) -> None:
        if storable := await off_loop(self._storable, pairs):
            await self._cache.aset(storable)

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self._cache.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self._cache.aclear(namespaces)


_callers: ContextVar[_Callers | None] = ContextVar("counterfoil_effect_callers", default=None)


@contextmanager
def confined(leg: Leg) -> Iterator[None]:
    """Confine the cache of every graph that this context goes on to run."""
    callers = _Callers(leg)
    if (outer := _callers.get()) is not None:  # A node has begun a run of its own, whose effects it would not see.
        outer.paths.add("")
    with setting(_callers, callers), setting(on_read, callers.note_reader), watched_by(callers.note_call):
        yield


def _wrap(cache: BaseCache[Any], list_tasks: Callable[[], list[Any]]) -> BaseCache[Any]:
    return cache if (callers := _callers.get()) is None else _TenantCache(cache, list_tasks, callers)


wrap_caches(_wrap)
