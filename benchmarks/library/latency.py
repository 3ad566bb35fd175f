"""The time of a `create_agent` run that calls three tools, one after another, and then answers.

The model and the tools do no work, so all of the time is the framework's and the store's.
"""

import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage

from benchmarks.library import runners
from counterfoil import effect
from counterfoil.testing import ScriptedModel

BARE = "Bare graph, nothing saved"
STOCK = 'AsyncSqliteSaver, durability="sync"'
PLAIN = "AsyncApp, plain tools"
EFFECTS = "AsyncApp, three effects"

_RUNNERS: dict[str, runners.Runner] = {
    BARE: runners.bare,
    STOCK: runners.stock,
    PLAIN: runners.counterfoil,
    EFFECTS: runners.counterfoil,
}
_TOOLS = ("reserve", "charge", "notify")
# The first runs create the schema, start threads and fill the statement caches.
_WARM_UP = 10


@dataclass
class Timings:
    """Milliseconds, one entry a run. CPU time is that of all the threads of the process."""

    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)


async def measure(folder: Path, rounds: int, *, async_tools: bool) -> dict[str, Timings]:
    """Each round runs every variant once, in a new order, so that drift and noise fall on all of them alike."""
    timings = {name: Timings() for name in _RUNNERS}
    calls: Counter[str] = Counter()
    rng = random.Random(0)
    async with AsyncExitStack() as stack:
        says = {}
        for index, (name, runner) in enumerate(_RUNNERS.items()):
            graph = _agent(calls, gated=name == EFFECTS, async_tools=async_tools)
            says[name] = await stack.enter_async_context(runner(graph, folder / f"latency-{index}.db"))
        for number in range(-_WARM_UP, rounds):
            order = f"order{number}"  # A new thread, and new keys: a stored result would be cheaper than a send.
            for name in rng.sample(list(says), len(says)):
                calls.clear()
                wall, cpu = time.perf_counter(), time.process_time()
                messages = await says[name](order, order)
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
                if calls != Counter(_TOOLS) or messages[-1].text != "Done.":
                    raise runners.Invalid(f"{name} made the calls {dict(calls)} and ended on {messages[-1].text!r}.")
                if number >= 0:
                    timings[name].wall.append(1000 * wall)
                    timings[name].cpu.append(1000 * cpu)
    return timings


def fsync_milliseconds(folder: Path) -> float:
    """The comparison depends on this: the slower the disk, the more the variant with fewer commits gains."""
    samples = []
    with (folder / "fsync").open("wb", buffering=0) as file:
        for _ in range(50):
            file.write(os.urandom(4096))
            began = time.perf_counter()
            os.fsync(file.fileno())
            samples.append(1000 * (time.perf_counter() - began))
    return statistics.median(samples)


def _agent(calls: Counter[str], *, gated: bool, async_tools: bool) -> Any:
    tools = [_tool(name, calls, is_async=async_tools) for name in _TOOLS]
    return create_agent(ScriptedModel(script=_script), [effect(key="{order}")(t) for t in tools] if gated else tools)


def _tool(name: str, calls: Counter[str], *, is_async: bool) -> Callable[..., Any]:
    def blocking(order: str) -> str:
        """Take one step in handling an order."""
        calls[name] += 1
        return f"{name}: {order}"

    async def awaitable(order: str) -> str:
        """Take one step in handling an order."""
        return blocking(order)

    tool: Callable[..., Any] = awaitable if is_async else blocking
    tool.__name__ = name
    return tool


def _script(messages: list[BaseMessage]) -> AIMessage | str:
    step = len(messages) // 2
    if step == len(_TOOLS):
        return "Done."
    return AIMessage("", tool_calls=[{"name": _TOOLS[step], "args": {"order": messages[0].text}, "id": f"call-{step}"}])
