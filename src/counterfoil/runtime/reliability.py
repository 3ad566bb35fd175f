"""How a graph's gates have done in its latest runs, and what that predicts.

A *passage* is one value's way through a gate: its first attempt, and any repairs. A gate sees only the errors that it
catches, so nothing here can say how many it misses.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from statistics import mean
from typing import Any

from counterfoil.core.run import RunStatus
from counterfoil.core.statistics import Rate
from counterfoil.store import events
from counterfoil.store.transaction import Tx

RUNS = 1000


@dataclass(frozen=True)
class GateRecord:
    contract: str
    first_pass: Rate
    repair: Rate | None
    """Of the values that failed at first, those that passed in the end."""
    per_run: float
    """Passages in a run that succeeds."""
    gain: float
    """What the predicted success would gain if every value passed here."""


@dataclass(frozen=True)
class Reliability:
    graph: str
    observed: Rate | None
    """Of the runs that succeeded or failed."""
    predicted: float | None
    """If gates were the only way to fail, and failed independently."""
    gates: list[GateRecord]
    """The one whose improvement would help most comes first."""


def passages(verdicts: Iterable[tuple[str, dict[str, Any]]]) -> list[tuple[str, list[bool]]]:
    """From one run's gate events. A bare `gate` call numbers no attempts, so one after a failure is its repair."""
    found, unpassed = [], dict[tuple[str, Any], list[bool]]()
    for kind, data in verdicts:
        key = data["contract"], data.get("site")
        if key not in unpassed or data.get("attempt") == 1:
            unpassed[key] = []
            found.append((data["contract"], unpassed[key]))
        unpassed[key].append(kind == "gate.passed")
        if kind == "gate.passed":
            del unpassed[key]
    return found


def of_graph(tx: Tx, tenant: str, graph: str, limit: int = RUNS) -> Reliability:
    statuses, verdicts = dict[str, str](), defaultdict[str, list[Any]](list)
    for row in events.verdicts_of_latest(tx, tenant, graph, limit):
        statuses[row.id] = row.status
        verdicts[row.id] += [(row.kind, row.data)] if row.kind else []
    return summed(graph, [(status == RunStatus.SUCCEEDED, passages(verdicts[id])) for id, status in statuses.items()])


def summed(graph: str, runs: Sequence[tuple[bool, list[tuple[str, list[bool]]]]]) -> Reliability:
    tries = defaultdict[str, list[list[bool]]](list)
    for name, attempts in (passage for _, found in runs for passage in found):
        tries[name].append(attempts)
    # A run that fails stops early, and would make later gates look rarer than they are.
    whole = [found for succeeded, found in runs if succeeded] or [found for _, found in runs]
    counts = [Counter(name for name, _ in found) for found in whole]
    per_run = {name: mean(count[name] for count in counts) for name in tries}
    through = {name: mean(it[-1] for it in found) ** per_run[name] for name, found in tries.items()}
    predicted, gates = prod(through.values()), []
    for name, found in tries.items():
        first_pass, failed = Rate.from_counts(sum(it[0] for it in found), len(found)), [it for it in found if not it[0]]
        assert first_pass is not None
        without = prod(rate for other, rate in through.items() if other != name)
        repair = Rate.from_counts(sum(it[-1] for it in failed), len(failed))
        gates.append(GateRecord(name, first_pass, repair, per_run[name], without - predicted))
    gates.sort(key=lambda it: (-it.gain, it.first_pass.value, it.contract))
    observed = Rate.from_counts(sum(succeeded for succeeded, _ in runs), len(runs))
    return Reliability(graph, observed, predicted if gates else None, gates)
