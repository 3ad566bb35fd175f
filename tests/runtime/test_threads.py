"""Sync code that waits for other sync code, while many runs overlap."""

import asyncio
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.func import entrypoint, task

from counterfoil import AsyncApp, effect
from counterfoil.engine import event_loop
from counterfoil.graph.execution import thread_pools
from counterfoil.runtime import sync_app

RUNS = 8


def overlapping():
    """Every run holds a thread at each of two depths before any asks for the next."""
    outer, inner = threading.Barrier(RUNS, timeout=20), threading.Barrier(RUNS, timeout=20)

    @task
    def double(number):
        return 2 * number

    @task
    def step(number):
        inner.wait()
        return double(number).result()

    @entrypoint()
    def flow(number):
        outer.wait()
        return step(number).result()

    return flow


DOUBLES = [2 * number for number in range(RUNS)]


async def test_async_app_needs_none_of_its_callers_threads_and_leaves_them_alone(db):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2, "callers"))

    async with AsyncApp(overlapping(), db) as app:
        runs = await asyncio.gather(*map(app.start, range(RUNS)))

    assert [run.output for run in runs] == DOUBLES
    assert (await asyncio.to_thread(threading.current_thread)).name.startswith("callers")


def test_more_runs_overlap_in_app_than_its_loop_has_threads(make_app, monkeypatch):
    event_loop.start(loop := event_loop.new(2))
    monkeypatch.setattr(sync_app, "_loop_of", lambda _: loop)
    app = make_app(overlapping())

    with ThreadPoolExecutor(RUNS) as callers:
        assert [run.output for run in callers.map(app.start, range(RUNS))] == DOUBLES


def test_more_runs_overlap_on_a_server_than_its_loop_has_threads(serve):
    def build():
        new = event_loop.new
        event_loop.new = lambda _: new(2)
        return overlapping()

    server = serve(build)

    def run(number):
        return server.sdk().runs.wait(None, "agent", input=number)

    with ThreadPoolExecutor(RUNS) as callers:
        assert list(callers.map(run, range(RUNS))) == DOUBLES


@pytest.mark.timeout(60)
def test_a_fan_out_wider_than_a_pool_is_limited_and_finishes(make_app, monkeypatch):
    for name, value in {"_THREADS": 2, "_KEPT_THREADS": 1, "_spare": deque()}.items():
        monkeypatch.setattr(thread_pools, name, value)
    pair, used = threading.Barrier(2, timeout=20), set()

    async def allowed(principal):
        return await asyncio.to_thread(bool, principal)

    @effect(key="{number}", authorize=allowed)
    def send(number: int) -> int:
        return number

    @task
    def double(number):
        return 2 * number

    @task
    def step(number):
        used.add(threading.current_thread())
        pair.wait()
        return double(send(number)).result()

    @entrypoint()
    def flow(count):
        return [future.result() for future in [step(number) for number in range(count)]]

    assert (make_app(flow).start(RUNS).output, len(used)) == (DOUBLES, 2)
    for thread in used:
        thread.join(20)
        assert not thread.is_alive()


def test_a_run_uses_the_threads_that_an_earlier_one_left(make_app, monkeypatch):
    monkeypatch.setattr(thread_pools, "_spare", deque())
    used = []

    @entrypoint()
    def flow(number):
        used.append(threading.current_thread())

    app = make_app(flow)
    app.start(1)
    [pool] = thread_pools._spare
    app.start(2)

    assert list(thread_pools._spare) == [pool]
    assert set(used) <= pool._threads


async def test_sync_entrypoints_that_fill_their_callers_threads_do_not_deadlock(db):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(RUNS))
    all_begun = threading.Barrier(RUNS, timeout=20)

    @task
    def double(number):
        return 2 * number

    @entrypoint()
    def flow(number):
        all_begun.wait()
        return double(number).result(10)

    async with AsyncApp(flow, db) as app:
        runs = await asyncio.gather(*map(app.start, range(RUNS)))

    assert [run.output for run in runs] == [2 * number for number in range(RUNS)]
