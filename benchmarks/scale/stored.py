"""A server's requests, and its sweep, beside many finished runs that each had an approval and two effects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from langgraph_sdk.client import LangGraphClient

from benchmarks import job
from benchmarks.cluster.rig import graph, said
from benchmarks.cluster.waiting import sweep
from benchmarks.command import Bench
from benchmarks.copies import copy_thread
from benchmarks.report import Result, require
from benchmarks.sampling import interleaved, on_clock, timed
from benchmarks.scale.sizes import growth, sizes
from benchmarks.servers import measures
from benchmarks.servers.contenders import serving
from counterfoil import App
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database

_RUNS = 2000
_PAGE = 20


def _filled(db: str, count: int) -> App:
    """With one real run, and copies of its rows."""
    app = App({"agent": graph()}, db)
    require(app.approve(app.start(said("refund")).approvals[0].id).status, "succeeded")
    with closing(Database(engines.parse(db), 10)) as store:
        store.write(partial(copy_thread, thread_id=1, count=count - 1, first=1_000_000))
        if db.startswith("postgres"):  # As autovacuum would have.
            store.write(lambda tx: tx.connection.exec_driver_sql("ANALYZE"))
    return app


async def _items(name: str, client: LangGraphClient, **filters: str) -> list[Any]:
    return (await client.http.get(f"/v1/{name}", params={"limit": _PAGE, **filters}))["items"]


async def _listing(fetch: Callable[[LangGraphClient], Awaitable[Any]], length: int, client: LangGraphClient) -> float:
    items, timing = await timed(fetch(client))
    require(len(items), length)
    return timing.wall


_REQUESTS = {
    "`runs.wait`": measures.wait,
    "`threads.search`": partial(_listing, lambda client: client.threads.search(limit=_PAGE), _PAGE),
    "A page of runs": partial(_listing, partial(_items, "runs"), _PAGE),
    "A page of effects": partial(_listing, partial(_items, "effects"), _PAGE),
    "An empty inbox": partial(_listing, partial(_items, "approvals", status="pending"), 0),
}


async def _on(bench: Bench, kind: str, url_in: Callable[[Path], str]) -> list[Result]:
    rounds, apps, servers, clients = 15 if bench.short else 40, {}, {}, {}
    async with AsyncExitStack() as stack:
        for size in sizes(bench, _RUNS):
            (project := bench.folder / f"stored-{kind}-{size}").mkdir()
            db = url_in(project)
            apps[size] = stack.enter_context(await asyncio.to_thread(_filled, db, size))
            servers[size] = stack.enter_context(serving(project, job.__file__, db))
        for size, server in servers.items():
            await measures.listening(server)
            clients[size] = await stack.enter_async_context(measures.client_of(server))
        samples = {name: await interleaved(clients, request, rounds, 2) for name, request in _REQUESTS.items()}

        async def idle_sweep(app: App) -> Any:
            return (await timed(asyncio.to_thread(sweep, app)))[1]

        samples["An idle sweep"] = on_clock("wall", await interleaved(apps, idle_sweep, rounds, 2))
    return [growth(f"{name} beside {{}} runs, {kind}", "ms", some) for name, some in samples.items()]


async def measure(bench: Bench) -> list[Result]:
    return [
        *await _on(bench, "SQLite", lambda project: f"sqlite:///{project}/counterfoil.db"),
        *await _on(bench, "PostgreSQL", lambda _: bench.new_postgres()),
    ]
