"""Replay tau-bench's airline conversations (by Sierra, MIT licence) while killing the agent.

Exits with 0 if under Counterfoil the airline received exactly the recorded writes, once each and in order, and
every conversation ended with its recorded messages; with 1 if not; and with 2 on bad arguments. What the same
kills do on LangGraph's own saver is reported beside it, and is not judged.
"""

import argparse
import os
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from langchain.agents import create_agent

from conformance.airline import checker, kills, recordings, supervisor
from conformance.airline.desk import Desk
from conformance.airline.on_counterfoil import CounterfoilDesk, Options
from conformance.airline.on_stock import StockDesk
from conformance.airline.replay import Replay
from counterfoil import App, CounterfoilError
from counterfoil.testing import ScriptedModel

# What the data must hold, so that a truncated copy cannot pass for the whole.
_CONVERSATIONS, _WRITES = 152, 181
_KILLS = 120
_SHORT_CONVERSATIONS, _SHORT_KILLS = 8, 16
_PROBLEMS_SHOWN = 10


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m conformance.airline", description=__doc__)
    parser.add_argument("data", type=Path, help="conversations.jsonl, or the folder that holds it")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--db", metavar="URL", help="Counterfoil's database (default: a temporary SQLite file)")
    where.add_argument("--postgres", action="store_true", help="start a private PostgreSQL server and use that")
    parser.add_argument("--seed", type=int, default=0, help="picks the kills, and the conversations of --short")
    parser.add_argument("--short", action="store_true", help=f"only {_SHORT_CONVERSATIONS} conversations")
    parser.add_argument("--kills", type=int, help=f"how many (default: {_KILLS}, or {_SHORT_KILLS} with --short)")
    parser.add_argument("--no-stock", action="store_true", help="leave out the replay on the stock saver")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs and SQLite files")
    parser.add_argument(
        "--without",
        choices=["effects", "fence"],
        help="to see the check fail: leave the tools plain, or let 'never applied' stop no late request",
    )
    return parser


def _conversations(parser: argparse.ArgumentParser, path: Path) -> list[recordings.Conversation]:
    try:
        conversations = recordings.load(path)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"cannot read conversations from {path}: {type(error).__name__}: {error}")
    found = len(conversations), sum(len(conversation.writes) for conversation in conversations)
    if found != (_CONVERSATIONS, _WRITES):
        parser.error(f"expected {_CONVERSATIONS} conversations and {_WRITES} writes, found {found[0]} and {found[1]}")
    return conversations


def _private_postgres(parser: argparse.ArgumentParser, stack: ExitStack) -> str:
    from tests.support import postgres  # Needs psycopg, which a run on SQLite does not.

    if postgres.find_binaries() is None:
        parser.error("--postgres needs PostgreSQL's initdb and pg_ctl. Install them, or name a server with --db")
    return str(stack.enter_context(postgres.Postgres()).url())


def _require_usable(parser: argparse.ArgumentParser, db: str) -> None:
    """Found here, a bad address is one line of error and not a worker's traceback."""
    try:
        with App(create_agent(ScriptedModel(script=lambda _: "")), db) as app:
            app.runs(limit=1)
    except CounterfoilError as error:
        parser.error(str(error))


def _print(reports: dict[str, checker.Report]) -> None:
    print(f"\n{'':<52}" + "".join(f"{name:>20}" for name in reports))
    for label in next(iter(reports.values())).figures:
        print(f"{label:<52}" + "".join(f"{report.figures[label]:>20}" for report in reports.values()))
    for name, report in reports.items():
        print(f"\n{name}: {len(report.problems) or 'no'} problems")
        for problem in report.problems[:_PROBLEMS_SHOWN]:
            print(f"  {problem}")
        if len(report.problems) > _PROBLEMS_SHOWN:
            print(f"  and {len(report.problems) - _PROBLEMS_SHOWN} more")


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    conversations = _conversations(parser, args.data)
    if args.short:
        conversations = recordings.sample(conversations, _SHORT_CONVERSATIONS, args.seed)
    count = (_SHORT_KILLS if args.short else _KILLS) if args.kills is None else args.kills
    if count < 0:
        parser.error("--kills cannot be negative")
    try:
        plan = kills.plan(conversations, count, args.seed)
    except ValueError as error:
        parser.error(f"cannot plan {count} kills: {error}")
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists. --keep needs a new folder")
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # It outranks the other names of this switch.
    if args.db:
        _require_usable(parser, args.db)

    with ExitStack() as stack:
        folder = args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="counterfoil-airline-")))
        folder.mkdir(parents=True, exist_ok=True)
        db = _private_postgres(parser, stack) if args.postgres else args.db or f"sqlite:///{folder / 'counterfoil.db'}"
        options = Options(db, tenant=f"airline-{uuid.uuid4().hex}", effects=args.without != "effects")

        def check(name: str, open_desk: Callable[[Replay], Desk], log: str) -> checker.Report:
            print(f"Replaying {len(conversations)} conversations on {name}, seed {args.seed}", flush=True)
            outcome = supervisor.replay(open_desk, conversations, plan, folder / log, fences=args.without != "fence")
            return checker.check(conversations, plan, outcome)

        reports: dict[str, checker.Report] = {}
        try:
            reports["Counterfoil"] = check(
                f"Counterfoil ({db.partition(':')[0]})", partial(CounterfoilDesk, options), "counterfoil.jsonl"
            )
        except supervisor.Stalled as error:
            print(f"FAILED. {error}")
            return 1
        if not args.no_stock:
            try:
                reports["Stock SqliteSaver"] = check(
                    "the stock saver", partial(StockDesk, folder / "stock.db"), "stock.jsonl"
                )
            except supervisor.Stalled as error:
                print(f"The stock saver did not get to the end. {error}")

    _print(reports)
    print("\nFAILED" if reports["Counterfoil"].problems else "\nPASSED")
    return 1 if reports["Counterfoil"].problems else 0


if __name__ == "__main__":
    sys.exit(main())
