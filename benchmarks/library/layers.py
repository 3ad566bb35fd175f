"""Where the job's time goes: each row adds one thing to the row before it."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from unittest.mock import patch

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.base import BaseCheckpointSaver

from benchmarks import job
from benchmarks.command import Bench
from benchmarks.library import runners
from benchmarks.library.latency import WARM_UP, do_the_job
from benchmarks.report import Result, show
from benchmarks.sampling import interleaved
from counterfoil import effect
from counterfoil.store.db.database import Database

_STOCK, _FLOOR = "SqliteSaver", "+ two callback handlers that do nothing"


class _NoSaver(BaseCheckpointSaver[int]):
    """LangGraph still builds each checkpoint for it."""

    async def aget_tuple(self, *_: Any, **__: Any) -> None:
        return None

    async def aput(self, config: Any, *_: Any, **__: Any) -> Any:
        return config

    async def aput_writes(self, *_: Any, **__: Any) -> None:
        return None


class _NoObserver(BaseCallbackHandler):
    run_inline = ignore_llm = ignore_chat_model = True


class _NoMeter(BaseCallbackHandler):
    run_inline = ignore_chain = ignore_agent = True

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        return None


@asynccontextmanager
async def _storing_nothing(*handlers: BaseCallbackHandler) -> AsyncIterator[runners.Run]:
    graph = job.graph.copy({"checkpointer": _NoSaver()})
    yield lambda thread, input: graph.ainvoke(input, {"configurable": {"thread_id": thread}, "callbacks": [*handlers]})


async def measure(bench: Bench) -> list[Result]:
    folder, writes, write = bench.folder, list[float](), Database.write
    variants = {
        "The bare graph": runners.bare(job.graph),
        "+ a saver that stores nothing": _storing_nothing(),
        _FLOOR: _storing_nothing(_NoObserver(), _NoMeter()),
        "Counterfoil, plain tools": runners.counterfoil(job.graph, folder / "layers-plain.db"),
        "Counterfoil, three effects": runners.counterfoil(job.agent(effect(key="{order}")), folder / "layers.db"),
        _STOCK: runners.sync_sqlite(job.graph, folder / "layers-stock.db"),
    }

    def timed_write(db: Database, work: Callable[[Any], Any]) -> Any:
        began = time.perf_counter()
        try:
            return write(db, work)
        finally:
            writes.append(1000 * (time.perf_counter() - began))

    async def sample(run: runners.Run) -> tuple[float, float, float]:
        writes.clear()
        return (await do_the_job(run)).wall, sum(writes), len(writes)

    async with AsyncExitStack() as stack:
        stack.enter_context(patch.object(Database, "write", timed_write))
        runs = {name: await stack.enter_async_context(variant) for name, variant in variants.items()}
        samples = await interleaved(runs, sample, 15 if bench.short else 80, WARM_UP)
    medians = show("Layers, ms", {name: [it[0] for it in samples[name]] for name in variants})
    ours = [name for name in variants if name.startswith("Counterfoil")]
    for column, title in ((1, "Of that in transactions, ms"), (2, "Transactions")):
        show(title, {name: [it[column] for it in samples[name]] for name in ours})
    return [Result("LangGraph's share of a run under Counterfoil", "ms", medians[_FLOOR], _STOCK, medians[_STOCK])]
