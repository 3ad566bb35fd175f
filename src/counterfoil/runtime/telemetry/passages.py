"""Working out from a run's `gate.*` events which verdicts were about the same value.

A *passage* is one value's way through a gate: its first attempt, and any repairs. The events of parallel branches are
interleaved, so the verdict that follows a failure need not be its repair.

Bare `gate` calls number no attempts, so a loop that drops a failed value and goes on to another looks like a repair.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Verdict = tuple[bool, dict[str, Any]]
"""Whether the value passed, and the event's data."""


@dataclass(frozen=True)
class Passage:
    contract: str
    passed_first: bool
    passed: bool


def passages(events: Iterable[tuple[str, dict[str, Any]]]) -> list[Passage]:
    """Return the passages in one run's gate events, each given as its kind and data."""
    groups = defaultdict[tuple[str, bool], list[Verdict]](list)
    for kind, data in events:
        groups[data["contract"], "attempt" in data].append((kind == "gate.passed", data))
    return [
        Passage(contract, chain[0][0] and chain[0][1].get("attempt", 1) == 1, chain[-1][0])
        for (contract, is_numbered), verdicts in groups.items()
        for chain in (_numbered if is_numbered else _bare)(verdicts)
    ]


def _numbered(verdicts: Sequence[Verdict]) -> Iterator[list[Verdict]]:
    """Join each attempt to a failure that is numbered one less. Which of several it is changes no total."""
    failed, passed_at = defaultdict[int, list[list[Verdict]]](list), set[str]()
    for passed, data in verdicts:
        attempt, site = data["attempt"], data.get("site")
        if site in passed_at:  # Its node ran again, after a pause or a crash.
            continue
        # A run that is retried judges its last attempt again. A fork may begin in the middle of a repair.
        earlier = (failed[attempt - 1] or failed[attempt]) if attempt > 1 else []
        chain = [*(earlier.pop() if earlier else ()), (passed, data)]
        if passed:
            passed_at.update([site] if site else ())
            yield chain
        else:
            failed[attempt].append(chain)
    for chains in failed.values():
        yield from chains


def _bare(verdicts: Sequence[Verdict]) -> list[list[Verdict]]:
    """Join a failure to the next verdict of the same thread or, without one, to a later one that is not beside it."""
    chains: list[list[Verdict]] = []
    failed: list[list[Verdict]] = []
    for chain in _by_thread(verdicts):
        earlier = next((it for it in failed if not _are_parallel(it[-1][1], chain[0][1])), None)
        if earlier is None:
            chains.append(chain)
        else:
            failed.remove(earlier)
            earlier += chain
        if not chain[-1][0]:
            failed.append(earlier or chain)
    return chains


def _by_thread(verdicts: Sequence[Verdict]) -> list[list[Verdict]]:
    chains: list[list[Verdict]] = []
    failed: dict[tuple[str, ...], list[Verdict]] = {}
    for passed, data in verdicts:
        thread = (_execution(data), *(id for _, id in data.get("branch", ())))
        if thread not in failed:
            chains.append(failed.setdefault(thread, []))
        (failed.pop(thread) if passed else failed[thread]).append((passed, data))
    # A task that runs again, after a pause or a crash, judges again the values that had passed.
    last = {_task(data): _execution(data) for _, data in verdicts}
    return [it for it in chains if not it[-1][0] or last[_task(it[-1][1])] == _execution(it[-1][1])]


def _task(data: dict[str, Any]) -> tuple[str, ...]:
    return tuple(id for _, id in data.get("branch", ())[:-1])


def _execution(data: dict[str, Any]) -> str:
    return str(data["branch"][-1][0]) if "branch" in data else ""


def _are_parallel(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Return whether, where their branches part, they are two tasks of one step or two threads of one execution."""
    for (step, id), (other_step, other_id) in zip(one.get("branch", ()), other.get("branch", ()), strict=False):
        if id != other_id:
            return step is not None and step == other_step
    return False
