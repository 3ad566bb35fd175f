"""An app's graphs by name, and which of them a stored run belongs to."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from langgraph.store.base import TTLConfig
from langgraph.store.memory import InMemoryStore

from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.values import checked_name
from counterfoil.gate.declare.catalog import Catalog
from counterfoil.graph.loading.factory import Factory, Occasion
from counterfoil.graph.loading.loaded_graph import LoadedGraph, Migration
from counterfoil.graph.memory_index import MemoryIndex
from counterfoil.runtime import local_client
from counterfoil.runtime.project import UNNAMED
from counterfoil.store.runs.runs import QueuedRun
from counterfoil.store.schema import RunRecord

# Now, and not when an app is made: a program may make its client in a line just after its imports.
local_client.install()

Migrations = Mapping[Any, Migration | Callable[[dict[str, Any]], dict[str, Any]]]


@dataclass(frozen=True)
class Recipe:
    """Marks a project's function as a factory of graphs."""

    function: Callable[..., Any]


GraphSource = LoadedGraph | Factory


class Graphs:
    def __init__(
        self,
        graphs: object,
        version: str | int | None,
        migrations: Migrations,
        memory_ttl: TTLConfig | None = None,
        memory_index: MemoryIndex | None = None,
    ) -> None:
        current = _version(version)
        steps = {_version(old): _migration(step) for old, step in migrations.items()}
        if current in steps:
            raise InvalidInput(f"migrations are for older versions, but {current!r} is this app's version.")
        named = graphs if isinstance(graphs, Mapping) else {UNNAMED: graphs}
        self.sources: dict[str, GraphSource] = {
            name: Factory(name, it.function, current, steps)
            if isinstance(it, Recipe)
            else LoadedGraph(name, it, current, steps)
            for name, it in named.items()
        }
        fixed = [source for source in self.sources.values() if isinstance(source, LoadedGraph)]
        self.catalog = Catalog(effect for loaded in fixed for effect in loaded.effects())
        self.memory_ttl, self.memory_index = memory_ttl, memory_index
        self._first_own_index = next((loaded.memory_index for loaded in fixed if loaded.memory_index), None)

    def memory_index_for(self, loaded: LoadedGraph | None) -> MemoryIndex | None:
        """Return the app's index. Failing that, use one that this graph, or another, was compiled with."""
        return self.memory_index or (loaded and loaded.memory_index) or self._first_own_index

    def named(self, name: str | None) -> GraphSource:
        if name is None and len(self.sources) == 1:
            return next(iter(self.sources.values()))
        names = ", ".join(self.sources) or "none"
        if name is None:
            raise InvalidInput(f"Say which graph to run. This app has: {names}.")
        if checked_name(name, "A graph's name") not in self.sources:
            raise NotFound(f"There is no graph {name!r}. This app has: {names}.")
        return self.sources[name]

    def source_of(self, run: RunRecord | QueuedRun) -> GraphSource | None:
        """A program may leave its one graph unnamed while `langgraph.json` names it, so shape also counts."""
        if run.graph in self.sources:
            return self.sources[run.graph]
        alike = [it for it in self.sources.values() if it.shape == run.shape and UNNAMED in (it.name, run.graph)]
        return alike[0] if len(alike) == 1 else None

    def of(self, run: RunRecord | QueuedRun) -> LoadedGraph | None:
        """A graph that can read the run's state, if one is at hand without calling a factory."""
        source = self.source_of(run)
        return source.made.get(run.shape) if isinstance(source, Factory) else source

    @asynccontextmanager
    async def opened(self, name: str, occasion: Occasion) -> AsyncIterator[LoadedGraph]:
        source = self.named(name)
        async with nullcontext(source) if isinstance(source, LoadedGraph) else source.open(occasion) as loaded:
            yield loaded

    async def mermaid(self, name: str) -> str:
        async with self.opened(name, Occasion("assistants.read", {}, InMemoryStore())) as loaded:
            return loaded.graph.get_graph(xray=True).draw_mermaid()

    def required_for(self, run: RunRecord | QueuedRun) -> GraphSource:
        source = self.source_of(run)
        if source is None:
            raise NotFound(f"This needs the graph {run.graph!r}, which this app does not have.", code="no_graph")
        return source


def _version(version: str | int | None) -> str | None:
    return None if version is None else checked_name(str(version), "A version")


def _migration(step: object) -> Migration:
    if isinstance(step, Migration):
        return step
    if not callable(step):
        raise InvalidInput(f"A migration must be a Migration or a function of the state. Got {step!r:.80}.")
    return Migration(step)
