"""`counterfoil eval`."""

import asyncio
import json
import sys
from contextlib import redirect_stdout
from decimal import Decimal
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperGroup

from counterfoil.cli import files
from counterfoil.cli.exits import Code, if_interrupted
from counterfoil.cli.options import InProject, InTenant, Json, RunId
from counterfoil.cli.output import documents, spinner, terminal
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from counterfoil.evals.report import Report

_SHOWN = 20


class Group(TyperGroup):
    """A command group in which `eval FILE` means `eval run FILE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = not args or args[0] in (*self.commands, "--help", "-h")
        return super().parse_args(ctx, args if is_named else ["run", *args])


def run(
    file: Annotated[Path, Argument(metavar="CASES", help="YAML, JSONL or CSV.")],
    graph: Annotated[str | None, Option(metavar="NAME", help="Its name in langgraph.json, or MODULE:GRAPH.")] = None,
    repeats: Annotated[int, Option(metavar="K", min=1, max=100, help="Tries of each case.")] = 1,
    concurrency: Annotated[int, Option(metavar="N", min=1, max=256, help="Tries at once.")] = 4,
    max_cost: Annotated[
        float | None, Option(metavar="DOLLARS", min=1e-6, max=1e9, help="Stop when models have cost this.")
    ] = None,
    min_pass: Annotated[float, Option(metavar="RATE", min=0, max=1, help="Exit with 1 below this pass rate.")] = 0,
    timeout: Annotated[float, Option(metavar="SECONDS", min=0.1, max=86400, help="For each try.")] = 300,
    real_effects: Annotated[bool, Option("--real-effects", help="Really send effects, in place of stand-ins.")] = False,
    evaluator: Annotated[
        list[str] | None, Option(metavar="MODULE:NAME", help="A further pydantic-evals evaluator.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The report, as JSON.")] = Path("eval.json"),
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write one page, with plots.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an eval that was interrupted or capped.")] = False,
    *,
    scope: InProject,
    as_json: Json = False,
) -> Code:
    """Score a graph on cases, each in a scratch database. `run` may be left out."""
    if find_spec("pydantic_evals") is None:
        raise InvalidInput(
            "Evals need the evals extra. Install it with: pip install pydantic-evals", code="missing_extra"
        )

    space = scope.workspace()
    from counterfoil.cli.commands import graph_argument
    from counterfoil.cli.commands.evals.progress_file import Journal
    from counterfoil.evals import case_files, page, runner
    from counterfoil.evals.attempt import Bench
    from counterfoil.evals.report import Report
    from counterfoil.store.db.probe import create

    found = case_files.read(file)
    files.require_writable(out, html)
    graph_argument.require_numbers(max_cost=max_cost, min_pass=min_pass, timeout=timeout)
    if file.resolve() in (out.resolve(), html and html.resolve()):
        raise InvalidInput(f"The report would overwrite {file}. Name another file.")
    pinned = space.policy.current() if space.policy else None
    with redirect_stdout(sys.stderr), TemporaryDirectory(prefix="counterfoil-eval-") as folder:
        graphs = graph_argument.load(space, graph)
        evaluators = [_evaluator(it) for it in evaluator or ()]
        conditions = {
            "graph": graphs.named(None).name,
            "policy_hash": pinned.hash if pinned is not None else None,
            "real_effects": real_effects,
        }
        source = graph if graph and ":" in graph else None  # Two files may each call theirs `graph`.
        journal = Journal(out, {**conditions, "source": source, "evaluators": evaluator or []}, resume=resume)
        # A whole round first, so that an eval which is cut short has seen as many cases as it could.
        planned = {(it.name, runner.digest_of(it), repeat): it for repeat in range(1, repeats + 1) for it in found}
        done = {(it.case, it.digest, it.repeat) for it in journal.trials}
        tries = [(case, key[2]) for key, case in planned.items() if key not in done]
        left = None if max_cost is None else Decimal(str(max_cost)) - Decimal(str(journal.spent))
        cap = runner.CostCap(left, max(min(concurrency, len(tries)), 1), journal.add_cost)
        bench = Bench(graphs, create(Path(folder, "template.db")), real_effects, timeout)
        with (
            spinner.counting("Tried", len(planned), len(planned) - len(tries)) as advance,
            if_interrupted("The same command with --resume goes on from here."),
        ):

            def keep(trial: Any) -> None:
                journal.add(trial)
                advance(trial.case)

            asyncio.run(runner.evaluate(bench, tries, pinned, cap, evaluators, keep))
    kept = {(it.case, it.digest, it.repeat): it for it in journal.trials}
    report = Report.model_validate(
        {**conditions, "planned": len(planned), "trials": [kept[it] for it in planned if it in kept]}
    )
    summary = report.summary()
    document = {**report.model_dump(), "summary": documents.plain(summary)}
    files.write(out, json.dumps(document, indent=1) + "\n")
    if html is not None and summary is not None:
        files.write(html, page.of_report(report, summary))
    documents.emit(document) if as_json else _show(report, out)
    if summary is None or len(report.trials) < report.planned:
        return Code.UNFINISHED
    journal.file.unlink()
    return Code.FAILED if summary.passed.value < min_pass else Code.DONE


def _evaluator(given: str) -> Any:
    from pydantic_evals.evaluators import Evaluator

    from counterfoil.runtime.project import loader

    found = loader.load(given, f"The evaluator {given}", Path.cwd(), ())
    if not isinstance(found, Evaluator):
        raise InvalidInput(f"{given} must be an instance of a pydantic-evals Evaluator, as in: judge = LLMJudge(...).")
    return found


def _show(report: "Report", out: Path) -> None:
    from counterfoil.evals import page

    failed = [(it.case, name, why) for it in report.trials for name, why in it.failures.items()]
    if failed := list(dict.fromkeys(failed)):
        terminal.table(("CASE", "CHECK", "WHY"), ([case, (name, "red"), why] for case, name, why in failed[:_SHOWN]))
        terminal.line(f"And {len(failed) - _SHOWN} more." if len(failed) > _SHOWN else "")
    if summary := report.summary():
        terminal.table(("", "WITH 95% INTERVALS"), page.figures(summary).items())
    terminal.line(f"The report is in {out}.")
    if len(report.trials) < report.planned:
        words = f"The cap stopped it after {len(report.trials)} of {report.planned} tries."
        terminal.line((f"{words} Raise --max-cost, and add --resume.", "yellow"))


def compare(
    before: Annotated[Path, Argument(metavar="BEFORE", help="A report.")],
    after: Annotated[Path, Argument(metavar="AFTER", help="One of the same cases, after the change.")],
    alpha: Annotated[float, Option(metavar="P", min=0, max=1, help="The test's level.")] = 0.05,
    as_json: Json = False,
) -> Code:
    """Say whether a change made things worse, and exit with 1 if so."""
    from counterfoil.evals import report

    found = report.compare(report.Report.read(before), report.Report.read(after), alpha)
    code = Code.FAILED if found.is_worse else Code.DONE
    if as_json:
        documents.emit(documents.plain(found))
        return code
    if found.changes:
        rows = ([it.case, f"{it.before:.0%}", f"{it.after:.0%}", it.why or ""] for it in found.changes)
        terminal.table(("CASE", "BEFORE", "AFTER", "WHY IT FAILS"), rows)
        terminal.line()
    worse = sum(it.after < it.before for it in found.changes)
    terminal.line(f"Before: {found.before}. After: {found.after}.")
    terminal.line(f"{worse} case(s) got worse and {len(found.changes) - worse} better; p = {found.p_value:.3g}.")
    if found.unpaired:
        terminal.line(f"{len(found.unpaired)} case(s) are in only one report, or were edited, and are left out.")
    terminal.line(
        ("It is worse.", "bold red") if found.is_worse else ("There is no evidence that it is worse.", "bold")
    )
    return code


def case(id: RunId, scope: InTenant, as_json: Json = False) -> None:
    """Print a stored run as a case, to add to a YAML file or, with --json, to a JSONL one."""
    import yaml

    from counterfoil.cli.backends.local import Local
    from counterfoil.evals.from_run import case_of
    from counterfoil.runtime.sync_app import worker_of

    backend = Local(scope.database())
    found = backend.find("run", id)
    with backend.space.app(graphs=True) as app:
        app.history(found.thread, by=backend.space.by, limit=1)  # Which calls the graph's factory, if it has one.
        made = case_of(worker_of(app), found.id)
    print(json.dumps(made) if as_json else yaml.safe_dump([made], sort_keys=False, width=120).rstrip())
