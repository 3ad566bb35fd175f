"""Importing threads from a stock saver. Each comes over whole, in one transaction, or not at all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from counterfoil.core.errors import CounterfoilError, NotFound, Unavailable, describe
from counterfoil.core.principal import Principal
from counterfoil.core.run import Pinned, RunStatus
from counterfoil.core.values import checked_id
from counterfoil.graph.checkpoint.import_saver import Reader
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.runtime.run_requests import packed_settings
from counterfoil.store.admin import import_threads
from counterfoil.store.admin.langgraph_source import Stock
from counterfoil.store.db.database import Database
from counterfoil.store.runs.journal import Draft
from counterfoil.store.runs.runs import Request

_OUTCOMES = {RunStatus.SUCCEEDED: "finished", RunStatus.WAITING: "paused", RunStatus.FAILED: "midway"}
# Among a checkpoint's metadata, LangGraph's own. The rest is what the caller had in `configurable` and `metadata`.
_THEIRS = (
    "source",
    "step",
    "writes",
    "thread_id",
    "run_id",
    "checkpoint_id",
    "checkpoint_ns",
    "assistant_id",
    "graph_id",
)
_THEIR_PREFIXES = ("__", "langgraph_", "ls_", "lc_")


@dataclass(frozen=True)
class Arrival:
    thread: str
    outcome: str
    """`finished`, `paused` or `midway` for a thread that was imported now; otherwise `present` or `refused`."""
    reason: str | None = None


class Importer:
    def __init__(
        self, source: Stock, loaded: LoadedGraph, owner: Principal, context: Any, policy: Pinned, by: str
    ) -> None:
        self._source, self._loaded_graph, self._context, self._by = source, loaded, context, by
        self._request = Request(
            owner, None, loaded.name, loaded.version, loaded.shape, None, self._settings({}), policy
        )
        self._reader = Reader(source, loaded)

    def bring(self, db: Database, threads: Sequence[str]) -> Iterator[Arrival]:
        for thread in threads:
            try:
                yield Arrival(thread, self._bring(db, thread))
            except (Unavailable, self._source.errors):
                raise
            except Exception as error:  # Reading a thread runs its graph's reducers, and revives its values.
                said = error.message if isinstance(error, CounterfoilError) else f"It cannot be read. {describe(error)}"
                yield Arrival(thread, "refused", said)

    def _bring(self, db: Database, thread: str) -> str:
        places = self._source.checkpoints(checked_id(thread, "A thread's name"))
        if (head := dict(places).get("")) is None:
            raise NotFound("The source has no checkpoint of it.")
        # A step with several tasks or questions can go on, and act, without a new checkpoint.
        progress = f"{places[-1][1]}:{self._source.written(thread, head)}"
        request = import_threads.identified(replace(self._request, thread=thread), progress)
        if db.read(partial(import_threads.has_arrived, request=request)):
            return "present"
        draft = Draft(db, 0)
        state, metadata = self._reader.read(thread, places, draft)
        request = replace(request, settings=self._settings(metadata))
        is_new = db.write(lambda tx: import_threads.record(tx, request, draft.pending, state, self._by))
        return _OUTCOMES[state.status] if is_new else "present"

    def _settings(self, metadata: dict[str, Any]) -> bytes:
        """Rebuild a run's settings. A stock saver keeps the plain values of `configurable`, and none of the context."""
        configurable = {
            name: value
            for name, value in metadata.items()
            if isinstance(value, str | int | float) and name not in _THEIRS and not name.startswith(_THEIR_PREFIXES)
        }
        return packed_settings(self._loaded_graph, Settings(self._context, {"configurable": configurable}, "async"))
