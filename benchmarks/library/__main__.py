"""Measure the library beside LangGraph's own SQLite saver, with fsync on.

Exits with 1 unless a three-tool run is no slower than on AsyncSqliteSaver with durability="sync", and a
400-turn thread of 0.8 MB of text takes under 12 MB.
"""

import argparse
import asyncio
import os
import platform
import sqlite3
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from statistics import median, quantiles

from benchmarks.library import latency, runners, storage

_MB = 1_000_000
_ROUNDS, _SHORT_ROUNDS = 300, 60
_TURNS, _SHORT_TURNS = 400, 100
_SLOWEST_RATIO = 1.0
# For `_TURNS` turns. A shorter thread gets its share, which a store that grows with the square still overruns.
_LARGEST_BYTES = 12 * _MB


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.library", description=__doc__)
    parser.add_argument("--short", action="store_true", help=f"{_SHORT_ROUNDS} rounds and {_SHORT_TURNS} turns")
    parser.add_argument("--only", choices=["latency", "storage"], help="take one of the two measurements")
    parser.add_argument("--async-tools", action="store_true", help="time coroutines in place of plain functions")
    parser.add_argument("--stock-size", action="store_true", help="also size the stock saver (slow, and about 600 MB)")
    parser.add_argument("--folder", type=Path, help="where the files go, if the temporary folder is not on a real disk")
    return parser


async def _latency(folder: Path, rounds: int, async_tools: bool) -> bool:
    print(f"\nA run with three {'async' if async_tools else 'sync'} tools: {rounds} interleaved rounds", flush=True)
    timings = await latency.measure(folder, rounds, async_tools=async_tools)
    stock = timings[latency.STOCK]
    print(f"{'':<38}{'median ms':>10}{'quartiles':>16}{'/ stock':>9}{'CPU ms':>9}{'/ stock':>9}")
    for name, timing in timings.items():
        low, wall, high = quantiles(timing.wall, n=4)
        cpu = median(timing.cpu)
        print(
            f"{name:<38}{wall:>10.1f}{f'{low:.1f} to {high:.1f}':>16}{wall / median(stock.wall):>9.2f}"
            f"{cpu:>9.1f}{cpu / median(stock.cpu):>9.2f}"
        )
    # Effects are shown but not judged: the stock saver has nothing that does their job.
    ratio = median(timings[latency.PLAIN].wall) / median(stock.wall)
    claim = f"plain tools take {ratio:.3f} of the stock saver's time; the target is at most {_SLOWEST_RATIO}"
    return _verdict(ratio <= _SLOWEST_RATIO, claim)


async def _storage(folder: Path, turns: int, stock_size: bool) -> bool:
    print(f"\nA thread of {turns} turns, on disk after closing", flush=True)
    stops = [turns // 2, turns]
    sizes = {"AsyncApp": await storage.measure(runners.counterfoil, Path(tempfile.mkdtemp(dir=folder)), stops)}
    if stock_size:
        sizes[latency.STOCK] = await storage.measure(runners.stock, Path(tempfile.mkdtemp(dir=folder)), stops)
    print(f"{'':<38}{'turns':>10}{'text MB':>10}{'disk MB':>10}{'growth':>9}")
    for name, (half, whole) in sizes.items():
        for size, growth in (half, ""), (whole, f"x {whole.disk_bytes / half.disk_bytes:.2f}"):
            print(f"{name:<38}{size.turns:>10}{size.text_bytes / _MB:>10.2f}{size.disk_bytes / _MB:>10.2f}{growth:>9}")
    taken, limit = sizes["AsyncApp"][-1].disk_bytes, _LARGEST_BYTES * turns / _TURNS
    return _verdict(taken < limit, f"{turns} turns take {taken / _MB:.2f} MB; the target is under {limit / _MB:g} MB")


def _verdict(is_met: bool, claim: str) -> bool:
    print(f"{'MET' if is_met else 'MISSED'}: {claim}")
    return is_met


async def _measure(args: argparse.Namespace, folder: Path) -> bool:
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, "
        f"fsync {latency.fsync_milliseconds(folder):.2f} ms, Python {platform.python_version()}, "
        f"SQLite {sqlite3.sqlite_version}, langgraph {version('langgraph')}, langchain {version('langchain')}"
    )
    met = []
    if args.only != "storage":
        met.append(await _latency(folder, _SHORT_ROUNDS if args.short else _ROUNDS, args.async_tools))
    if args.only != "latency":
        met.append(await _storage(folder, _SHORT_TURNS if args.short else _TURNS, args.stock_size))
    return all(met)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # It outranks the other names of this switch.
    with tempfile.TemporaryDirectory(prefix="counterfoil-benchmark-", dir=args.folder) as folder:
        try:
            return 0 if asyncio.run(_measure(args, Path(folder))) else 1
        except runners.Invalid as error:
            print(f"INVALID: {error}")
            return 1


if __name__ == "__main__":
    sys.exit(main())
