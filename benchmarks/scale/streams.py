"""A server with many streams open where nothing is happening, each on a thread of its own whose run waits for a signal.

Each kind of stream is measured by itself, on both databases, under an API key. CPU time is that of the server and of
its PostgreSQL, and includes what they use with no stream open. Afterwards one of each kind must still deliver.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing, closing
from typing import Any

import psutil
from langgraph_sdk.client import LangGraphClient
from websockets.asyncio.client import connect

from benchmarks.command import Bench
from benchmarks.report import POSTGRES, SQLITE, Result, require
from benchmarks.servers import measures
from benchmarks.servers.contenders import Running, serving
from benchmarks.servers.streaming import cpu_seconds, postmaster_of
from counterfoil import Principal
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.resources import api_keys

_STREAMS = 500
_PERCENT = 5
# Long enough for new streams to go quiet, and then for two rounds of pings.
_SETTLE_SECONDS, _WATCH_SECONDS = 3, 10

_GRAPH = """
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from counterfoil import wait_for


def wait(state):
    interrupt(wait_for("go"))


graph = StateGraph(MessagesState).add_node(wait).add_edge(START, "wait").compile()
"""
# A path or a message of the WebSocket, and what it delivers after the signal.
_KINDS = {
    "a run's stream": ("/threads/{thread}/runs/{run}/stream", "__interrupt__"),
    "`join`": ("/threads/{thread}/runs/{run}/join", "__interrupt__"),
    "a thread's stream": ("/threads/{thread}/stream", "__interrupt__"),
    "`/v1/events/stream`": ("/v1/events/stream?thread={thread}", "question"),
    "`subscribe`": ("subscribe", "question"),
    "`watch_inbox`": ("watch_inbox", "inbox_changed"),
}


async def _open(stack: AsyncExitStack, client: LangGraphClient, way: str, thread: str, run: str) -> AsyncIterator[Any]:
    http = client.http.client
    if way.startswith("/"):
        reply = await stack.enter_async_context(http.stream("GET", way.format(thread=thread, run=run)))
        require(reply.status_code, 200)
        return await stack.enter_async_context(aclosing(reply.aiter_lines()))
    address, headers = (
        str(http.base_url.copy_with(scheme="ws", path="/v1/ws")),
        {"x-api-key": http.headers["x-api-key"]},
    )
    socket = await stack.enter_async_context(connect(address, additional_headers=headers, proxy=None))
    await socket.send(json.dumps({"action": way, "payload": {"thread": thread} if way == "subscribe" else None}))
    require(json.loads(await socket.recv())["action"], "done")
    await socket.recv()  # Each begins with what has happened so far.
    return aiter(socket)


async def _percent_of_a_core(processes: Iterable[psutil.Process]) -> float:
    await asyncio.sleep(_SETTLE_SECONDS)
    used, began = cpu_seconds(*processes), time.perf_counter()
    await asyncio.sleep(_WATCH_SECONDS)
    return 100 * (cpu_seconds(*processes) - used) / (time.perf_counter() - began)


async def _each_kind(server: Running, db: str, processes: list[psutil.Process], count: int) -> dict[str | None, float]:
    """Return the share of a core with each kind of stream open, and under None with none."""
    key = api_keys.NewKey()
    with closing(Database(engines.parse(db), 10)) as database:
        database.write(lambda tx: api_keys.create(tx, key, Principal("reader")))
    # Apart, since a client looks through all its connections at each request.
    async with measures.client_of(server) as client, measures.client_of(server) as holder:
        client.http.client.headers["x-api-key"] = holder.http.client.headers["x-api-key"] = key.text
        runs = []
        for _ in range(count + len(_KINDS)):
            thread = (await client.threads.create())["thread_id"]
            runs.append((thread, (await client.runs.create(thread, "agent", input={"messages": []}))["run_id"]))
        shares: dict[str | None, float] = {None: await _percent_of_a_core(processes)}
        for number, (kind, (way, expected)) in enumerate(_KINDS.items()):
            async with AsyncExitStack() as stack:
                opened = [await _open(stack, holder, way, *it) for it in runs[number : number + count]]
                shares[kind] = await _percent_of_a_core(processes)
                await client.http.post(f"/v1/threads/{runs[number][0]}/signals/go", json={})
                async with asyncio.timeout(30):
                    while expected not in await anext(opened[0]):
                        pass
    return shares


async def measure(bench: Bench) -> list[Result]:
    count, results = _STREAMS // 4 if bench.short else _STREAMS, []
    (graph := bench.folder / "waiting.py").write_text(_GRAPH)
    for on, db in ((SQLITE, f"sqlite:///{bench.new_sqlite()}"), (POSTGRES, bench.new_postgres())):
        (project := bench.folder / f"streams-{on}").mkdir()
        with serving(project, str(graph), db) as server:
            await measures.listening(server)
            processes = [server.process, *([postmaster_of(bench)] if on == POSTGRES else [])]
            shares = await _each_kind(server, db, processes, count)
        bare = "with none open", shares.pop(None)
        results += [
            Result(f"{count} idle streams on {on}: {kind}", "% of a core", share, *bare, _PERCENT, is_absolute=True)
            for kind, share in shares.items()
        ]
    return results
