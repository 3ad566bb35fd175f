"""`counterfoil reliability`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from counterfoil.cli import files
from counterfoil.cli.options import InTenant, Json, Scope
from counterfoil.cli.output import documents, terminal
from counterfoil.core.errors import InvalidInput

_MOST_STEPS = 10_000


def _rates(text: str, what: str) -> list[float]:
    try:
        parts = [it.strip() for it in text.split(",")]
        rates = [float(it[:-1]) / 100 if it.endswith("%") else float(it) for it in parts]
    except ValueError:
        rates = [-1]
    if not all(0 <= it <= 1 for it in rates):
        raise InvalidInput(f"{what} must be rates from 0 to 1, such as 0.98 or 98%, with commas between. Got {text!r}.")
    return rates


def _rate(text: str, what: str) -> float:
    if len(rates := _rates(text, what)) > 1:
        raise InvalidInput(f"{what} takes one rate, such as 0.99. Got {text!r}.")
    return rates[0]


def reliability(
    accuracy: Annotated[
        str | None, Option(metavar="RATES", help="Of every step, or of each. Without it, real runs are read.")
    ] = None,
    catch: Annotated[str | None, Option(metavar="RATES", help="The share of errors that a gate catches.")] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, max=_MOST_STEPS, help="By default 10.")] = None,
    repair: Annotated[str, Option(metavar="RATE", help="The chance that a repair is right.")] = "1",
    repairs: Annotated[int, Option(metavar="N", min=0, max=100, help="The most for one step.")] = 1,
    repair_cost: Annotated[
        float | None, Option(metavar="X", min=0, max=1e9, help="Show costs, where a step costs 1.")
    ] = None,
    target: Annotated[str | None, Option(metavar="RATE", help="Find the catch rate for this.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.svg", help="Also draw both curves.")] = None,
    graph: Annotated[str | None, Option(metavar="NAME", help="Only this graph's real runs.")] = None,
    report: Annotated[Path | None, Option("--eval", metavar="REPORT", help="Take catch rates from an eval.")] = None,
    *,
    scope: InTenant,
    as_json: Json = False,
) -> None:
    """Work out what gates do for a chain of steps, or show what they have done in real runs."""
    if accuracy is None:
        if any(it is not None for it in (catch, steps, repair_cost, target, plot)):
            raise InvalidInput("That needs --accuracy, as in: --accuracy 0.98 --catch 0.9 --steps 10.")
        _of_runs(scope, graph, report, as_json=as_json)
        return
    from counterfoil.evals import law, plots

    accuracies, catches = _rates(accuracy, "--accuracy"), _rates(catch or "0", "--catch")
    counts = {it for it in (len(accuracies), len(catches)) if it > 1} | ({steps} if steps else set())
    if len(counts) > 1:
        raise InvalidInput(
            "--accuracy, --catch and --steps give different numbers of steps. Give one rate, or one for each."
        )
    count = counts.pop() if counts else 10
    accuracies, catches = (it * (count // len(it)) for it in (accuracies, catches))
    mending = law.Repairs(_rate(repair, "--repair"), repairs, 1 if repair_cost is None else repair_cost)
    wanted = None if target is None else _rate(target, "--target")
    needed = None if wanted is None else law.catch_for(wanted, accuracies, mending)
    if wanted is not None and catch is None:
        catches = [1.0 if needed is None else needed] * count
    lines = list(law.lines(accuracies, catches, mending))
    if plot is not None:
        if plot.suffix.lower() != ".svg":
            raise InvalidInput(f"--plot writes SVG. Name it {plot.stem}.svg.")
        series = {"with gates": [it.with_gates for it in lines], "without": [it.without_gates for it in lines]}
        files.write(plot, plots.lines("Success after each step", "Steps", series))
    if as_json:
        documents.emit({"steps": documents.plain(lines), "catch_for_target": needed})
        return
    columns = 3 if repair_cost is None else 4
    rows = (
        [str(it.step), f"{it.without_gates:.6f}", f"{it.with_gates:.6f}", f"{it.cost:.4f}"][:columns] for it in lines
    )
    terminal.table(("STEPS", "WITHOUT GATES", "WITH GATES", "COST")[:columns], rows)
    if wanted is not None and needed is None:
        best = law.success(accuracies, 1, mending)
        terminal.line(f"No catch rate gives {wanted:g}. Catching every error gives {best:.6f}: improve the repairs.")
    elif wanted is not None:
        terminal.line(f"A catch rate of {needed:.6f} gives {wanted:g} after {count} steps.")
    terminal.line("This assumes that steps fail independently.")


def _of_runs(scope: Scope, graph: str | None, report: Path | None, *, as_json: bool) -> None:
    space = scope.database()
    from counterfoil.evals.report import Report
    from counterfoil.runtime.telemetry import reliability
    from counterfoil.store.runs import queries

    tenant = space.by.tenant
    evaluated = Report.read(report) if report else None
    summary = evaluated.summary() if evaluated else None
    catch_rates = summary.catch_rates if summary else {}

    def read(tx: Any) -> list[reliability.Reliability]:
        found = (reliability.of_graph(tx, tenant, it) for it in ([graph] if graph else queries.graphs_of(tx, tenant)))
        return [it for it in found if it.observed]

    graphs = space.read(read)
    if as_json:
        documents.emit({"graphs": documents.plain(graphs), "catch_rates": documents.plain(catch_rates)})
        return
    if not graphs:
        terminal.line("No run has succeeded or failed yet. For the arithmetic alone, pass --accuracy.")
    for it in graphs:
        terminal.line((it.graph, "bold"), f": {it.observed} of its latest runs succeeded.")
        if not it.gates:
            terminal.line("None of them passed a gate.")
            continue
        rows = (
            [
                gate.contract,
                str(gate.first_pass),
                str(gate.repair or ""),
                str(catch_rates.get(gate.contract, "needs an eval")),
            ]
            for gate in it.gates
        )
        terminal.table(("GATE", "FIRST PASS", "REPAIRED", "CATCH RATE"), rows)
        terminal.line(f"Its gates predict {it.predicted:.1%}, if they fail independently and nothing else does.")
        if (best := it.gates[0]).gain > 0:
            terminal.line(f"Improving {best.contract} would help most: by up to {100 * best.gain:.1f} points.")
