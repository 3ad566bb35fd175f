"""The server's figures beside its peers', with a target for each database.

Aegra runs only on PostgreSQL, so ours on SQLite is compared with that. Where our database is 1 ms away, so is Aegra's.
A lone client, a start and idle memory gain nothing from more processes, so for those rows each contender has one.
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
    SEVERAL,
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
    """Compare ours with the best of `peers`, each in its best setup, on each database that `targets` names."""
    medians = show(f"{measure}, {unit}", samples)

    def best_of(*names: str) -> str:
        setups = [setup for name in names for setup in (name, SEVERAL.get(name)) if setup in medians]
        return (max if more_is_better else min)(setups, key=medians.__getitem__)

    def result(on: str, target: float | None) -> Result:
        ours, peer = best_of(_OURS_ON[on]), best_of(*peers)
        setup = ours.removeprefix(_OURS_ON[on]).removeprefix(", ")
        return Result(
            measure, unit, medians[ours], peer, medians[peer], target, more_is_better, database=on, setup=setup
        )

    return [result(on, target) for on, target in targets.items()]


async def measure(bench: Bench) -> list[Result]:
    contenders, runs, rounds = Contenders(bench), 10 if bench.short else 30, 1 if bench.short else 3
    async with AsyncExitStack() as stack:
        clients = await measures.started(stack, contenders, contenders.launches)
        waits = await interleaved(clients, measures.wait, runs)
        updates = await interleaved(clients, measures.first_update, runs)
        clients |= await measures.started(stack, contenders, contenders.several)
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
