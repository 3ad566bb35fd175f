"""What is measured of a server. Every run is checked to have done the whole job."""

import asyncio
import random
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any

import httpx
from langgraph_sdk.client import LangGraphClient

from benchmarks import job
from benchmarks.report import Invalid
from benchmarks.servers.contenders import CLIENTS, Contenders, Running

Samples = dict[str, list[float]]
"""By contender."""

_WARM_UP = 5
_LONGEST_START = 120
_IDLE_SECONDS = 2
_BURST_SECONDS = 4


def client_of(server: Running) -> LangGraphClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
    return LangGraphClient(httpx.AsyncClient(base_url=server.url, timeout=120, limits=limits, trust_env=False))


def _check(messages: Iterable[dict[str, Any]], order: str) -> None:
    if (said := [message["content"] for message in messages]) != job.said_in(order):
        raise Invalid(f"A run said {said}.")


async def _new_thread(client: LangGraphClient) -> tuple[str, str, dict[str, Any]]:
    order = uuid.uuid4().hex
    return (await client.threads.create())["thread_id"], order, {"messages": [{"role": "user", "content": order}]}


async def wait(client: LangGraphClient) -> float:
    thread, order, input = await _new_thread(client)
    began = time.perf_counter()
    state: Any = await client.runs.wait(thread, "agent", input=input)
    took = time.perf_counter() - began
    _check(state.get("messages", ()), order)
    return 1000 * took


async def first_update(client: LangGraphClient) -> float:
    thread, order, input = await _new_thread(client)
    began, took, messages = time.perf_counter(), 0.0, input["messages"]
    async for part in client.runs.stream(thread, "agent", input=input, stream_mode="updates"):
        if part.event == "updates":
            took = took or time.perf_counter() - began
            messages = messages + [message for update in part.data.values() for message in update["messages"]]
    _check(messages, order)
    return 1000 * took


async def runs_a_second(client: LangGraphClient) -> float:
    """Each client makes a thread and waits for a run on it, again and again."""
    began = time.perf_counter()

    async def keep_busy() -> int:
        runs = 0
        while time.perf_counter() - began < _BURST_SECONDS:
            await wait(client)
            runs += 1
        return runs

    return sum(await asyncio.gather(*(keep_busy() for _ in range(CLIENTS)))) / (time.perf_counter() - began)


async def listening(server: Running) -> None:
    async with asyncio.timeout(_LONGEST_START):
        while server.process.poll() is None:
            with suppress(OSError):  # Cheaper than a request, on cores that the server needs.
                (await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port))[1].close()
                return
            await asyncio.sleep(0.02)
    raise Invalid(f"A server did not start:\n{server.log.read_text()[-2000:]}")


async def first_answer(server: Running, client: LangGraphClient) -> None:
    await listening(server)
    await wait(client)


async def starts(contenders: Contenders, rounds: int) -> tuple[Samples, Samples]:
    """Seconds from starting the process on an empty database to the end of a run, and megabytes when then idle."""
    seconds, megabytes = defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for name in random.sample(list(contenders.launches), len(contenders.launches)):
            running = contenders.prepared(name)
            began = time.perf_counter()
            with running() as server:
                async with client_of(server) as client:
                    await first_answer(server, client)
                seconds[name].append(time.perf_counter() - began)
                await asyncio.sleep(_IDLE_SECONDS)
                megabytes[name].append(server.megabytes)
    return seconds, megabytes


async def started(stack: AsyncExitStack, contenders: Contenders, names: Iterable[str]) -> dict[str, LangGraphClient]:
    """Start these servers and warm them up. Return a client of each."""
    clients = {}
    for name in names:
        server = stack.enter_context(contenders.prepared(name)())
        clients[name] = await stack.enter_async_context(client_of(server))
        await first_answer(server, clients[name])
        for _ in range(_WARM_UP):
            await first_update(clients[name])
        await asyncio.gather(*(first_update(clients[name]) for _ in range(CLIENTS)))  # Every process, and its pools.
    return clients
