"""How a graph's contracts have done in its latest runs, and the success rate that this predicts.

A gate sees only the errors that it catches, so nothing here can say how many it misses.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from statistics import mean
from typing import Any

from counterfoil.core.run import RunStatus
from counterfoil.core.statistics import Rate
from counterfoil.runtime.telemetry.passages import Passage, passages
from counterfoil.store.db.transaction import Tx
from counterfoil.store.streams import events

RUNS = 1000


@dataclass(frozen=True)
class GateRecord:
    contract: str
    first_pass: Rate
    repair: Rate | None
    """Of the values that failed at first, those that passed in the end."""
    per_run: float
    """How many values the contract checks in a run that succeeds."""
    gain: float
    """What the predicted success would gain if every value passed here."""


@dataclass(frozen=True)
class Reliability:
    graph: str
    observed: Rate | None
    """The share that succeeded, of the runs that succeeded or failed."""
    predicted: float | None
    """The success rate if contracts were the only way to fail, and failed independently."""
    gates: list[GateRecord]
    """The contracts, led by the one whose improvement would help most."""


def of_graph(tx: Tx, tenant: str, graph: str) -> Reliability:
    statuses, verdicts = dict[str, str](), defaultdict[str, list[Any]](list)
    for row in events.verdicts_of_latest(tx, tenant, graph, RUNS):
        statuses[row.id] = row.status
        verdicts[row.id] += [(row.kind, row.data)] if row.kind else []
    return summed(graph, [(status == RunStatus.SUCCEEDED, passages(verdicts[id])) for id, status in statuses.items()])


def summed(graph: str, runs: Sequence[tuple[bool, list[Passage]]]) -> Reliability:
    tries = defaultdict[str, list[Passage]](list)
    for passage in (passage for _, found in runs for passage in found):
        tries[passage.contract].append(passage)
    # A run that fails stops early, and would make later gates look rarer than they are.
    whole = [found for succeeded, found in runs if succeeded] or [found for _, found in runs]
    counts = [Counter(it.contract for it in found) for found in whole]
    per_run = {name: mean(count[name] for count in counts) for name in tries}
    through = {name: mean(it.passed for it in found) ** per_run[name] for name, found in tries.items()}
    predicted, gates = prod(through.values()), []
    for name, found in tries.items():
        failed = [it for it in found if not it.passed_first]
        first_pass = Rate.from_counts(len(found) - len(failed), len(found))
        assert first_pass is not None
        without = prod(rate for other, rate in through.items() if other != name)
        repair = Rate.from_counts(sum(it.passed for it in failed), len(failed))
        gates.append(GateRecord(name, first_pass, repair, per_run[name], without - predicted))
    gates.sort(key=lambda it: (-it.gain, it.first_pass.value, it.contract))
    observed = Rate.from_counts(sum(succeeded for succeeded, _ in runs), len(runs))
    return Reliability(graph, observed, predicted if gates else None, gates)
