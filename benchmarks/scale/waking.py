"""Approving a run's `Send` branches one by one, on SQLite, beside LangGraph's own resumes."""

from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from benchmarks.command import Bench
from benchmarks.report import Result, require
from benchmarks.sampling import timed
from benchmarks.scale.sizes import sizes
from counterfoil import AsyncApp, effect
from tests.support.fans import sends

_BRANCHES, _MOST_BODIES = 100, 3
# A resume of plain LangGraph runs every branch, so only its first few are taken.
_RESUMES = 3


class _Costs(NamedTuple):
    bodies: int
    """The most times that one branch began."""
    cpu: list[float]
    kilobytes: float


def _graph(count: int, wait: Callable[[str], Any], begun: Counter[str]) -> Any:
    def work(item: str) -> Any:
        begun[item] += 1
        return wait(item)

    return sends(work, list(map(str, range(count))))[0]


async def _approve_all(bench: Bench, count: int) -> _Costs:
    begun, paid, cpu = Counter[str](), list[str](), list[float]()

    @effect(key="{item}", approve=True)
    def pay(item: str) -> None:
        paid.append(item)

    file = bench.folder / f"waking-{count}.db"
    async with AsyncApp(_graph(count, pay, begun), f"sqlite:///{file}") as app:
        run = await app.start({"log": []})
        for approval in list(run.approvals):
            run, timing = await timed(app.approve(approval.id))
            cpu.append(timing.cpu)
    require((run.status, sorted(paid)), ("succeeded", sorted(map(str, range(count)))))
    return _Costs(max(begun.values()), cpu, file.stat().st_size / 1000 / count)


async def _resume_some(count: int) -> float:
    graph = _graph(count, interrupt, Counter()).copy({"checkpointer": InMemorySaver()})
    thread = {"configurable": {"thread_id": "wide"}}
    asked = (await graph.ainvoke({"log": []}, thread))["__interrupt__"][:_RESUMES]
    return median([(await timed(graph.ainvoke(Command(resume={it.id: 1}), thread)))[1].cpu for it in asked])


async def measure(bench: Bench) -> list[Result]:
    few, many = sizes(bench, _BRANCHES)
    small, large = await _approve_all(bench, few), await _approve_all(bench, many)
    of, peer = f"{many:,} branches", f"at {few:,}"
    return [
        Result(f"Runs of one of {of}", "bodies", large.bodies, peer, small.bodies, _MOST_BODIES, is_absolute=True),
        Result(f"Stored for each of {of}", "KB", large.kilobytes, peer, small.kilobytes, 1),
        Result(f"An approval among {of}", "ms of CPU", median(large.cpu), peer, median(small.cpu)),
        Result("The first of those", "ms of CPU", median(large.cpu[:_RESUMES]), "LangGraph", await _resume_some(many)),
    ]
