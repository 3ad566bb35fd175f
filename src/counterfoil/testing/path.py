"""A run's trajectory: the nodes, tools and effects that it went through, apart from how anything was worded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from counterfoil.core.effect import EffectStatus
from counterfoil.core.run import Run
from counterfoil.engine.host import UNREAD
from counterfoil.runtime.async_app import AsyncApp
from counterfoil.runtime.graph_host import GraphWorker
from counterfoil.runtime.sync_app import App, worker_of
from counterfoil.runtime.telemetry import traces
from counterfoil.store.runs.queries import RunRows


def is_in_order(wanted: Iterable[str], found: Iterable[str]) -> bool:
    rest = iter(found)
    return all(name in rest for name in wanted)


@dataclass(frozen=True)
class Trajectory:
    """The path that a run took. Its assertions can be chained, and one that fails prints the real path."""

    run: Run
    steps: Sequence[Sequence[str]]
    """The nodes that finished, in groups that ran side by side. One in a subgraph is `outer/inner`."""
    tools: Sequence[str]
    """The calls that came to a result or a refusal, in the order in which they began."""
    sends: Sequence[str]
    """An effect's name for each attempt of this run, other than those that were declined or known not to have left."""

    @property
    def nodes(self) -> list[str]:
        return [node for step in self.steps for node in step]

    @property
    def standing(self) -> list[str]:
        """The effects that were committed and not undone, leaving out the undos themselves."""
        return [it.name for it in self.run.effects if it.status == EffectStatus.COMMITTED and it.undoes is None]

    def __str__(self) -> str:
        effects = (f"{it.name} ({it.status})" for it in self.run.effects)
        lines = {
            "Path": " -> ".join(" + ".join(step) for step in self.steps),
            "Tools": ", ".join(self.tools),
            "Effects": ", ".join(effects),
            "Status": f"{self.run.status}: {self.run.error}" if self.run.error else self.run.status,
        }
        if doubtful := [it.effect for it in self.run.approvals if it.doubtful]:
            lines["Status"] += f" for a person to say whether {', '.join(doubtful)} was already sent"
        elif self.run.waits:
            lines["Status"] += " for " + ", ".join(f"{it.kind} {it.name or ''}".strip() for it in self.run.waits)
        return "\n".join(f"{name + ':':9}{text or 'none'}" for name, text in lines.items())

    def _require(self, holds: bool, wanted: str) -> Self:
        __tracebackhide__ = True
        if not holds:
            raise AssertionError(f"Expected {wanted}.\n{self}")
        return self

    def visited(self, *nodes: str) -> Self:
        """Assert that these nodes ran in this order, with any others between them."""
        return self._require(is_in_order(nodes, self.nodes), f"a path through {' -> '.join(nodes)}")

    def routed(self, source: str, target: str) -> Self:
        """Assert that the run went from `source` straight to `target`."""
        graph = source.rpartition("/")[0]
        steps = [step for step in self.steps if step[0].rpartition("/")[0] == graph]
        is_taken = any(source in one and target in other for one, other in pairwise(steps))
        return self._require(is_taken, f"{source} to lead straight to {target}")

    def called(self, *tools: str) -> Self:
        """Assert that exactly these tools were called, in this order."""
        return self._require(list(tools) == list(self.tools), f"the tools {', '.join(tools) or 'none'}")

    def never(self, *names: str) -> Self:
        """Assert that no node ran, no tool was called and no effect was sent under any of these names."""
        return self._require({*self.nodes, *self.tools, *self.sends}.isdisjoint(names), f"no {' or '.join(names)}")

    def looped(self, node: str, times: int | range) -> Self:
        count, allowed = self.nodes.count(node), range(times, times + 1) if isinstance(times, int) else times
        words = str(times) if isinstance(times, int) else f"{times.start} to {times.stop - 1}"
        return self._require(count in allowed, f"{node} to run {words} time(s), not {count}")

    def ended(self, status: str) -> Self:
        return self._require(self.run.status == status, f"the status {status}")

    def left(self, *effects: str) -> Self:
        """Assert that exactly these effects stand, in any order. With no names, that all that was done was undone."""
        wanted = f"{', '.join(effects) or 'nothing'} to stand"
        return self._require(sorted(effects) == sorted(self.standing), wanted)

    def sent_once(self, effect: str) -> Self:
        """Assert that the effect was sent once and committed. Handing out a stored result again is no send."""
        count = self.sends.count(effect)
        is_known = any((it.name, it.status) == (effect, EffectStatus.COMMITTED) for it in self.run.effects)
        return self._require(
            count == 1 and is_known, f"{effect} to be sent once and committed; it was sent {count} time(s)"
        )


def trajectory(app: App | AsyncApp, run: Run) -> Trajectory:
    """Return the run's trajectory as it stands now, across all its pauses and crashes."""
    return of_run(worker_of(app), run.id)


def of_run(worker: GraphWorker, run_id: str, output: Any = UNREAD) -> Trajectory:
    material, rows = worker.db.read(lambda tx: (traces.Material.read(tx, run_id), RunRows.read(tx, run_id)))
    steps, sends, before = list[list[str]](), list[tuple[str, str]](), None
    for event in material.events:
        if event.kind == "step":
            place = event.data["node"].rpartition("/")[0], event.data.get("step")
            steps += [] if place == before else [[]]
            steps[-1].append(event.data["node"])
            before = place
        elif event.kind == "effect.started":
            sends.append((event.data["effect"], event.data["name"]))
        elif (
            event.kind in ("effect.not_applied", "effect.failed")
            and (event.data["effect"], event.data["name"]) in sends
        ):
            sends.remove((event.data["effect"], event.data["name"]))
    spans = sorted((span for span, _ in material.spans() if span.kind == "tool"), key=lambda span: span.start)
    over = [
        it for it in spans if it.error != traces.UNFINISHED and it.end and "counterfoil.paused" not in it.attributes
    ]
    tools = [it.attributes.get("gen_ai.tool.name", it.name) for it in over]
    return Trajectory(worker.host.view(rows, output), steps, tools, [name for _, name in sends])
