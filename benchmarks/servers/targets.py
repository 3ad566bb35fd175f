"""The server's figures beside its peers', with a target for each database.

Aegra runs only on PostgreSQL, so ours on SQLite is compared with that. Where our database is 1 ms away, so is Aegra's.
"""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from benchmarks.command import Bench
from benchmarks.report import AWAY, POSTGRES, SQLITE, Result, show
from benchmarks.sampling import interleaved
from benchmarks.servers import measures
from benchmarks.servers.contenders import (
    AEGRA,
    AEGRA_AWAY,
    CLIENTS,
    OURS,
    OURS_AWAY,
    OURS_ON_POSTGRES,
    PEERS,
    Contenders,
)

_OURS_ON = {SQLITE: OURS, POSTGRES: OURS_ON_POSTGRES, AWAY: OURS_AWAY}


def against(
    measure: str,
    unit: str,
    samples: measures.Samples,
    targets: Mapping[str, float | None],
    peers: tuple[str, ...] = PEERS,
    *,
    more_is_better: bool = False,
) -> list[Result]:
    """Compare ours with the best of `peers`, on each database that `targets` names."""
    medians = show(f"{measure}, {unit}", samples)
    best = (max if more_is_better else min)(peers, key=medians.__getitem__)
    return [
        Result(measure, unit, medians[_OURS_ON[on]], best, medians[best], target, more_is_better, database=on)
        for on, target in targets.items()
    ]


async def measure(bench: Bench) -> list[Result]:
    contenders, runs, rounds = Contenders(bench), 10 if bench.short else 30, 1 if bench.short else 5
    async with AsyncExitStack() as stack:
        clients = await measures.started(stack, contenders, contenders.launches)
        waits = await interleaved(clients, measures.wait, runs)
        updates = await interleaved(clients, measures.first_update, runs)
        rates = await interleaved(clients, measures.runs_a_second, rounds)
    async with AsyncExitStack() as stack:
        clients = await measures.started(stack, contenders, contenders.distant)
        distant_waits = await interleaved(clients, measures.wait, runs)
    # Last, when each has already filled the disk's cache and written its bytecode.
    seconds, megabytes = await measures.starts(contenders, rounds)
    return [
        *against("Server, `runs.wait`", "ms", waits, {SQLITE: 0.5, POSTGRES: 0.6}, (AEGRA,)),
        *against("Server, `runs.wait`", "ms", distant_waits, {AWAY: 0.5}, (AEGRA_AWAY,)),
        *against("Server, time to the first update", "ms", updates, {SQLITE: 0.6, POSTGRES: 0.75}, (AEGRA,)),
        *against(f"Server, {CLIENTS} clients", "runs/s", rates, {SQLITE: 1.35, POSTGRES: 1.25}, more_is_better=True),
        *against("Start to first answer", "s", seconds, {SQLITE: 0.8, POSTGRES: 0.9}),
        *against("Idle memory", "MB", megabytes, {SQLITE: 1, POSTGRES: None}, (AEGRA,)),
    ]
