"""The time of the job in this process, beside the quickest stock saver on the same kind of database."""

import uuid
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial

from benchmarks import job
from benchmarks.command import Bench
from benchmarks.library import runners
from benchmarks.report import AWAY, POSTGRES, SQLITE, Result, require, show
from benchmarks.sampling import Timing, interleaved, on_clock, timed
from counterfoil import effect

_PLAIN, _EFFECTS = "plain tools", "three effects"
_BARE = "The bare graph"
_TARGETS = {_PLAIN: {SQLITE: 1.0, POSTGRES: 0.85, AWAY: 0.75}, _EFFECTS: {SQLITE: 1.5, POSTGRES: 1.4, AWAY: 1.5}}
# The first runs create the schema, start threads and fill the statement caches.
WARM_UP = 10


async def do_the_job(run: runners.Run) -> Timing:
    order = uuid.uuid4().hex  # A new thread, and new keys: a stored result would be cheaper than a send.
    state, timing = await timed(run(order, {"messages": [("user", order)]}))
    require([message.text for message in state["messages"]], job.said_in(order))
    return timing


def _variants(bench: Bench, database: str) -> dict[str, AbstractAsyncContextManager[runners.Run]]:
    """Return the stock savers and Counterfoil, each on a new database of the given kind."""
    if database == SQLITE:
        new = bench.new_sqlite
        stock = {
            "SqliteSaver": runners.sync_sqlite(job.graph, new()),
            "AsyncSqliteSaver": runners.stock_sqlite(job.graph, new()),
        }
    else:
        new = partial(bench.new_postgres, away=database == AWAY)
        stock = {
            "PostgresSaver": runners.sync_postgres(job.graph, new()),
            "AsyncPostgresSaver": runners.stock_postgres(job.graph, new(), pipeline=False),
            "AsyncPostgresSaver, pipelined": runners.stock_postgres(job.graph, new(), pipeline=True),
        }
    gated = job.agent(effect(key="{order}"))
    return {**stock, _PLAIN: runners.counterfoil(job.graph, new()), _EFFECTS: runners.counterfoil(gated, new())}


async def compare(bench: Bench, database: str, rounds: int) -> list[Result]:
    """Time plain tools and three effects against the quickest stock saver."""
    variants = {_BARE: runners.bare(job.graph), **_variants(bench, database)}
    async with AsyncExitStack() as stack:
        runs = {name: await stack.enter_async_context(variant) for name, variant in variants.items()}
        timings = await interleaved(runs, do_the_job, rounds, WARM_UP)
    medians = show(f"Library on {database}, ms", on_clock("wall", timings))
    show(f"Library on {database}, ms of this process's CPU time", on_clock("cpu", timings))
    best = min(medians.keys() - {_BARE, *_TARGETS}, key=medians.__getitem__)
    return [
        Result(f"Library, {tools}", "ms", medians[tools], best, medians[best], targets[database], database=database)
        for tools, targets in _TARGETS.items()
    ]


async def measure(bench: Bench) -> list[Result]:
    rounds = 15 if bench.short else 80
    return [result for database in (SQLITE, POSTGRES, AWAY) for result in await compare(bench, database, rounds)]
