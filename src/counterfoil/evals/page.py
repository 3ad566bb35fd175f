"""A report as one HTML file, which loads nothing and runs nothing."""

from collections.abc import Iterable, Sequence
from html import escape

from counterfoil.evals import plots
from counterfoil.evals.report import Report, Summary

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1b211e; background: #fff }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin-top: 2rem } svg { max-width: 45rem } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35rem .6rem; border-bottom: 1px solid #e0ded5 }
td { overflow-wrap: anywhere; unicode-bidi: isolate }
</style>"""


def figures(summary: Summary) -> dict[str, str]:
    return {
        "Passed": str(summary.passed),
        **{f"pass^{k}": str(rate) for k, rate in summary.all_of_k.items() if k > 1},
        **{f"Check: {name}": str(rate) for name, rate in summary.checks.items()},
        **{f"Catch rate: {name}": str(rate) for name, rate in summary.catch_rates.items()},
        "Needed a person": str(summary.needed_a_person),
        "Policy violations": str(summary.violations),
        "Cost": f"${summary.cost:.4f}",
        "Seconds": f"{summary.median_seconds:.2f} at the median, {summary.slowest_seconds:.2f} at most",
    }


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"


def of_report(report: Report, summary: Summary) -> str:
    failed = [it for it in report.trials if it.failures]
    rows = (
        [it.case, " ".join(f"{name}: {why}" for name, why in it.failures.items()), " → ".join(it.path), it.answer[:300]]
        for it in failed
    )
    sections = {
        "Figures, with 95% intervals": _table(("Measure", "Result"), figures(summary).items()),
        "Checks": plots.bars("The pass rate of each check", {"all": summary.passed, **summary.checks}),
        "Time": plots.lines(
            "Seconds for each try",
            "Tries, quickest first",
            {"time": sorted(it.seconds for it in report.trials)},
            unit="s",
        ),
        f"Failed tries: {len(failed)}": _table(("Case", "Why", "Path", "Answer"), rows) if failed else "",
    }
    if len(summary.all_of_k) > 1:
        series = {"pass^k": [it.value for it in summary.all_of_k.values()]}
        sections = {**sections, "Passing k times in a row": plots.lines("pass^k", "k", series)}
    title, effects = escape(f"Eval of {report.graph}"), "were really sent" if report.real_effects else "were stand-ins"
    body = "".join(f"<h2>{heading}</h2>{content}" for heading, content in sections.items())
    about = f"{len(report.trials)} of {report.planned} tries. Effects {effects}."
    return f"{_HEAD}<title>{title}</title><h1>{title}</h1><p>{about}</p>{body}\n"
