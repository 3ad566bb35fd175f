"""`counterfoil crashtest`."""

import sys
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from counterfoil.cli import files, json_input
from counterfoil.cli.exits import Code
from counterfoil.cli.options import InProject, Json
from counterfoil.cli.output import documents, spinner, terminal
from counterfoil.cli.output.terminal import visible
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from counterfoil.crashtest.findings import Finding, Result
    from counterfoil.testing.people import People
    from counterfoil.testing.world import World

T = TypeVar("T")

_WARNING = "This really calls the graph's tools and effects, dozens of times. Point them at a test system."
_STYLES = {
    "ran twice": "bold red",
    "lost": "bold red",
    "unknown": "yellow",
    "doubtful": "yellow",
    "inconclusive": "yellow",
}


def crashtest(
    target: Annotated[str, Argument(metavar="MODULE:GRAPH", help="Or ./file.py:graph, or its name in langgraph.json.")],
    input: Annotated[str, Option(metavar="FILE", help="The graph's input, as JSON. - is standard input.")],
    read_only: Annotated[
        list[str] | None, Option(metavar="TOOL", help="A tool that changes nothing. Repeat it.")
    ] = None,
    reset: Annotated[
        str | None, Option(metavar="COMMAND", help="A shell command that undoes a run, run before each.")
    ] = None,
    answer: Annotated[
        list[str] | None, Option(metavar="JSON", help="For the graph's own interrupt(). One for each.")
    ] = None,
    signal: Annotated[
        list[str] | None, Option(metavar="NAME=JSON", help="A signal, sent when the run waits for it. Repeat it.")
    ] = None,
    complete: Annotated[
        list[str] | None, Option(metavar="EFFECT=JSON", help="An accepted effect's result, or EFFECT=declined.")
    ] = None,
    edit: Annotated[
        list[str] | None, Option(metavar="EFFECT=JSON", help="An object of the arguments that its approver changes.")
    ] = None,
    context: Annotated[str | None, Option(metavar="JSON", help="The run's context.")] = None,
    point: Annotated[str | None, Option(metavar="NAME", help="Kill only here.")] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", min=1, max=86400, help="For each process.")] = 120,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask before calling the tools.")] = False,
    *,
    scope: InProject,
    as_json: Json = False,
) -> Code:
    """Kill a graph at each boundary, recover it, and report what ran twice or was lost."""
    space = scope.workspace()
    from counterfoil.cli.commands import graph_argument
    from counterfoil.crashtest.child import Subject
    from counterfoil.crashtest.trial import Trial

    data = json_input.parse(input if input == "-" else f"@{input.removeprefix('@')}", "The input")
    people, world = _people(answer or (), edit or ()), _world(signal or (), complete or ())
    load, pinned = partial(graph_argument.load, space, target), space.policy and space.policy.current()
    tested = Subject(load, data, json_input.parse(context, "--context"), people, world, pinned or None, space.by)
    files.require_writable(junit)
    graph_argument.require_numbers(timeout=timeout)
    if not yes and not sys.stdin.isatty():
        raise InvalidInput(f"{_WARNING} Then pass --yes.", code="not_confirmed")
    if not (yes or typer.confirm(f"{_WARNING} Go on?", err=True)):
        return Code.REFUSED
    harmless = {name.strip() for names in read_only or () for name in names.split(",")}
    with TemporaryDirectory(prefix="counterfoil-crashtest-") as folder:
        trial = Trial(tested, Path(folder), read_only=harmless, reset=reset, timeout=timeout)
        if point is not None and point not in trial.points:
            raise InvalidInput(f"The run has no point {point!r}. It has: {', '.join(trial.points)}.")
        results = []
        with spinner.counting("Killing", len(points := [point] if point else trial.points)) as advance:
            for name in points:
                results.append(trial.kill_at(name))
                advance(name)
        trial.reset()
    if junit is not None:
        files.write(junit, _as_junit(target, results))
    if as_json:
        documents.emit({"points": [asdict(it) for it in results], "live_model_calls": trial.live_calls})
    else:
        _show(results)
        for name in sorted(harmless - trial.tools):
            terminal.line(f"--read-only names {name}, which this run did not call.")
        for name in sorted(trial.timed_out):
            terminal.line(visible(f"A wait for {name} timed out. To try the other way, add: --signal {name}=JSON"))
        for name in sorted({*world.completions, *people.edits} - trial.tools):
            terminal.line(f"--complete or --edit names {name}, which this run did not send.")
        if not trial.tools:
            terminal.line("This run called no tool or effect. What a node does by itself cannot be seen.")
        if trial.live_calls:
            terminal.line(f"{trial.live_calls} call(s) of a model were not in the recording, and were really made.")
    if any(it.is_fault for it in results):
        return Code.FAILED
    return Code.UNFINISHED if any(it.kind == "inconclusive" for one in results for it in one.findings) else Code.DONE


def _by_name(options: Sequence[str], flag: str, parse: Callable[[str, str], T]) -> dict[str, list[T]]:
    found: dict[str, list[T]] = {}
    for option in options:
        name, equals, text = option.partition("=")
        if not (name and equals):
            raise InvalidInput(f"{flag} takes a name, = and JSON, as in {flag} 'name={{}}'. Got {option!r:.80}.")
        found.setdefault(name, []).append(parse(text, flag))
    return found


def _people(answers: Sequence[str], edits: Sequence[str]) -> "People":
    from counterfoil.testing.people import People

    def parse_edit(text: str, flag: str) -> dict[str, Any]:
        if not isinstance(edit := json_input.parse(text, flag), dict):
            raise InvalidInput(f"""{flag} takes an object of arguments, as in {flag} 'charge={{"cents": 9000}}'.""")
        return edit

    merged = {name: dict(ChainMap(*reversed(each))) for name, each in _by_name(edits, "--edit", parse_edit).items()}
    return People(lambda _: True, lambda _: True, [json_input.parse(it, "--answer") for it in answers], merged)


def _world(signals: Sequence[str], completions: Sequence[str]) -> "World":
    from counterfoil.core.effect import Applied
    from counterfoil.testing.world import Completion, World, declined

    def parse_completion(text: str, flag: str) -> Completion:
        return declined() if text == "declined" else Applied(json_input.parse(text, flag))

    return World(_by_name(signals, "--signal", json_input.parse), _by_name(completions, "--complete", parse_completion))


def _show(results: Sequence["Result"]) -> None:
    def cells(result: "Result") -> list[terminal.Part]:
        if not result.findings:
            return [result.point, ("ok", "green"), ""]
        first = result.findings[0]
        return [result.point, (first.kind, _STYLES[first.kind]), "; ".join(it.what for it in result.findings)]

    terminal.table(("KILLED AT", "RESULT", "DETAIL"), map(cells, results))
    fixes: dict[str, tuple[Finding, str]] = {}
    for result in results:
        for finding in result.findings:
            fixes.setdefault(finding.fix, (finding, result.point))
    for finding, point in fixes.values():
        terminal.line()
        terminal.line((finding.what, _STYLES[finding.kind]))
        terminal.line(f"  Fix: {finding.fix}")
        terminal.line(f"  To see it alone, add: --point '{point}'")
    faults = sum(it.is_fault for it in results)
    terminal.line()
    words = f"At {faults} something ran twice or was lost." if faults else "Nothing was seen to run twice or be lost."
    if doubtful := sum(any(it.kind == "doubtful" for it in one.findings) for one in results):
        words += f" At {doubtful} the run stopped at a doubtful call, and was not followed further."
    terminal.line((f"Killed at {len(results)} point(s). {words}", "bold"))


def _as_junit(name: str, results: Sequence["Result"]) -> str:
    from xml.etree.ElementTree import Element, SubElement, tostring

    counts = {"tests": len(results), "failures": sum(it.is_fault for it in results)}
    suite = Element("testsuite", {"name": visible(name), **{key: str(count) for key, count in counts.items()}})
    for result in results:
        case = SubElement(
            suite, "testcase", classname="crashtest", name=visible(result.point), time=f"{result.seconds:.2f}"
        )
        if result.findings:
            first = result.findings[0]
            tag = "failure" if result.is_fault else "skipped" if first.kind == "inconclusive" else "system-out"
            note = SubElement(case, tag, {} if tag == "system-out" else {"message": visible(first.what)})
            note.text = "\n".join(visible(f"{it.what}. {it.fix}") for it in result.findings)
    return tostring(suite, encoding="unicode", xml_declaration=False)
