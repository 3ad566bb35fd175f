"""Reading a thread's state, with the graph that it belongs to."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from langgraph_sdk.runtime import AccessContext

from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import Principal
from counterfoil.core.run import Checkpoint
from counterfoil.graph.loading.factory import Occasion
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Settings
from counterfoil.graph.state import state_history
from counterfoil.runtime.graph_host import GraphHost
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs
from counterfoil.store.schema import RunRecord, ThreadRecord
from counterfoil.store.state import checkpoints


def author_of(tx: Tx, thread: ThreadRecord) -> RunRecord | None:
    """Return the run that wrote the thread's latest checkpoint or, if there is no checkpoint, its last run."""
    head = checkpoints.find(tx, thread.id, "")
    run_id = head.run_id if head else thread.last_run_id
    return runs.get(tx, run_id) if run_id else None


@asynccontextmanager
async def graph_of(
    host: GraphHost,
    thread: ThreadRecord,
    author: RunRecord | None,
    access: AccessContext,
    user: dict[str, Any] | None = None,
) -> AsyncIterator[LoadedGraph]:
    """Open the thread's graph. A factory is given `user`, a server's caller, only if there is no `author` run."""
    if author is not None:
        async with host.graph_of(author, thread.name, access) as loaded:
            yield loaded
        return
    name = thread.graph or (thread.metadata or {}).get("graph_id")
    if not isinstance(name, str):
        raise InvalidInput(
            f"Thread {thread.name!r} has no graph yet. Run it once, or give it `graph_id` in its metadata.",
            code="no_graph",
        )
    settings = Settings(None, {}, "async", {"assistant_id": name, "graph_id": name, "user": user})
    config = settings.config_for(thread.name, None)
    store = host.memory(Principal(thread.starter, thread.tenant))
    async with host.graphs.opened(name, Occasion(access, config, store, settings.user)) as loaded:
        yield loaded


async def history(
    host: GraphHost,
    thread: ThreadRecord,
    before: str | None,
    limit: int,
    user: dict[str, Any] | None = None,
    run_id: str | None = None,
) -> list[Checkpoint]:
    author = await off_loop(host.db.read, lambda tx: author_of(tx, thread))
    if author is None and not thread.checkpoint_seq:
        return []
    async with graph_of(host, thread, author, "threads.read", user) as loaded:
        return await off_loop(state_history.history, loaded, host.db, thread, before, limit, run_id)
