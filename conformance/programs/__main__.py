"""Generate small LangGraph programs, and run each through pauses, SIGKILLs and new processes under other hash seeds.

Exits with 0 if nothing was sent twice or unapproved, undone wrongly or left standing, nothing unsent was reported done,
and no run was stuck or failed without cause; with 1 if not; and with 2 on bad arguments.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from conformance.programs import checker, report, strategies
from conformance.programs.findings import Kind
from conformance.programs.model import Case
from conformance.programs.runner import Runner

_PROGRAMS, _SHORT_PROGRAMS = 2000, 72
_GUARDS = ("fresh-keys", "undo-lists", "owed-undos", "signal-ids")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m conformance.programs", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--programs", type=int, default=_PROGRAMS, help="how many (default: %(default)s)")
    which.add_argument(
        "--short", dest="programs", action="store_const", const=_SHORT_PROGRAMS, help="only the first %(const)s"
    )
    which.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="run and show just these programs")
    parser.add_argument("--seed", type=int, default=0, help="picks the programs (default: %(default)s)")
    parser.add_argument("--kind", choices=["loops", "trips"], help="only programs of this kind")
    parser.add_argument("--without", choices=_GUARDS, help="take a guard out, to see the check fail")
    parser.add_argument("--postgres", action="store_true", help="start a private PostgreSQL server and use that")
    parser.add_argument("--shrink", action="store_true", help="simplify a failing program before it is shown")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each program, its log and its SQLite file")
    parser.add_argument("--at-once", type=int, default=6, help="programs that run side by side (default: %(default)s)")
    parser.add_argument(
        "--hold",
        type=float,
        default=0.5,
        metavar="SECONDS",
        help="how long a doubtful call waits for its siblings, in place of the usual 3 (default: %(default)s)",
    )
    return parser


def _private_postgres(parser: argparse.ArgumentParser, stack: ExitStack) -> Any:
    from tests.support import postgres  # Needs psycopg, which a run on SQLite does not.

    if postgres.find_binaries() is None:
        parser.error("--postgres needs PostgreSQL's initdb and pg_ctl. Install them, or leave it out to use SQLite")
    return stack.enter_context(postgres.Postgres())


def _shrunk(runner: Runner, seed: int, batch: int, case: Case, kind: Kind) -> str | None:
    """Describe the simplest case with a finding of this kind, if any is simpler than the given one."""
    descriptions = {}

    def fails(candidate: Case) -> bool:
        findings = checker.check(candidate.program, log := runner.run(candidate))
        descriptions[candidate] = report.describe(candidate, log, findings)
        return any(finding.kind == kind for finding in findings)

    return descriptions.get(strategies.shrink(seed, batch, case, fails))


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    numbers = sorted(set(args.only or range(1, args.programs + 1)))
    if not numbers or min(numbers[0], args.at_once) < 1 or args.hold < 0:
        parser.error("--programs, --only and --at-once must be at least 1, and --hold cannot be negative")
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # It outranks the other names of this switch.
    options = "".join(
        f" --{name} {value}"
        for name in ("seed", "kind", "without", "hold")
        if (value := getattr(args, name)) is not None
    )
    command = f"{parser.prog}{options}{' --postgres' * args.postgres} --only"
    database = "PostgreSQL" if args.postgres else "SQLite"
    print(f"Running {len(numbers)} programs on {database}, seed {args.seed}", flush=True)

    began, tally, shown = time.monotonic(), report.Tally(), set()
    with ExitStack() as stack:
        runner = Runner(stack, _private_postgres(parser, stack) if args.postgres else None, args.hold, args.without)
        pool = ThreadPoolExecutor(args.at_once)
        stack.callback(pool.shutdown, cancel_futures=True)
        runs = [
            (number, batch, case, pool.submit(runner.run, case, args.keep and args.keep / str(number)))
            for number, (batch, case) in enumerate(islice(strategies.generate(args.seed, args.kind), numbers[-1]), 1)
            if number in numbers
        ]
        for number, batch, case, future in runs:
            findings = checker.check(case.program, log := future.result())
            tally.add(case, log, findings)
            for kind, detail in findings:
                print(f"Program {number}: {kind}: {detail.splitlines()[0]:.200}", flush=True)
            # The first program with each kind of finding is shown in full.
            new_kinds = [finding.kind for finding in findings if finding.kind not in shown]
            if new_kinds or args.only:
                shown.update(new_kinds)
                simpler = args.shrink and new_kinds and _shrunk(runner, args.seed, batch, case, new_kinds[0])
                print(f"\n# {command} {number}{' --shrink' * bool(simpler)}")
                print(simpler or report.describe(case, log, findings), end="\n\n", flush=True)

    print("", *tally.lines(), sep="\n")
    print(f"\n{'FAILED' if tally.failing else 'PASSED'} in {time.monotonic() - began:.0f} s")
    if tally.failing:
        print(f"To see one program and its log: {command} NUMBER")
    return 1 if tally.failing else 0


if __name__ == "__main__":
    sys.exit(main())
