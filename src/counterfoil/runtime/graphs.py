"""An app's graphs by name, and which of them a stored run belongs to."""

from collections.abc import Callable, Mapping
from typing import Any

from counterfoil.core.errors import InvalidInput, NotFound
from counterfoil.core.values import checked_name
from counterfoil.gate.catalog import Catalog
from counterfoil.graph.hosted import Hosted, Migration
from counterfoil.store.transaction import Row

UNNAMED = "default"

Migrations = Mapping[Any, Migration | Callable[[dict[str, Any]], dict[str, Any]]]


class Graphs:
    def __init__(self, graphs: object, version: str | int | None, migrations: Migrations) -> None:
        current = _version(version)
        steps = {_version(old): _migration(step) for old, step in migrations.items()}
        if current in steps:
            raise InvalidInput(f"migrations are for older versions, but {current!r} is this app's version.")
        named = graphs if isinstance(graphs, Mapping) else {UNNAMED: graphs}
        self._hosted = {name: Hosted(name, graph, current, steps) for name, graph in named.items()}
        self.catalog = Catalog(effect for hosted in self._hosted.values() for effect in hosted.effects())

    def named(self, name: str | None) -> Hosted:
        if name is None and len(self._hosted) == 1:
            return next(iter(self._hosted.values()))
        names = ", ".join(self._hosted) or "none"
        if name is None:
            raise InvalidInput(f"Say which graph to run. This app has: {names}.")
        if checked_name(name, "A graph's name") not in self._hosted:
            raise NotFound(f"There is no graph {name!r}. This app has: {names}.")
        return self._hosted[name]

    def of(self, run: Row) -> Hosted | None:
        """A program may leave its one graph unnamed while `langgraph.json` names it, so shape also counts."""
        if run.graph in self._hosted:
            return self._hosted[run.graph]
        alike = [h for h in self._hosted.values() if h.shape == run.shape and UNNAMED in (h.name, run.graph)]
        return alike[0] if len(alike) == 1 else None

    def required_for(self, run: Row) -> Hosted:
        hosted = self.of(run)
        if hosted is None:
            raise NotFound(f"This needs the graph {run.graph!r}, which this app does not have.", code="no_graph")
        return hosted


def _version(version: str | int | None) -> str | None:
    return None if version is None else checked_name(str(version), "A version")


def _migration(step: object) -> Migration:
    if isinstance(step, Migration):
        return step
    if not callable(step):
        raise InvalidInput(f"A migration must be a Migration or a function of the state. Got {step!r:.80}.")
    return Migration(step)
