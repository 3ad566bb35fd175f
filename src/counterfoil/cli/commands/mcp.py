"""`counterfoil mcp`. These start the servers and list their tools, and call none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from counterfoil.cli.exits import Code
from counterfoil.cli.options import Json, Scope
from counterfoil.cli.output import documents, terminal
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from counterfoil.mcp.survey import Survey

_USUAL = ("mcp.json", ".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json")

File = Annotated[
    Path | None, Argument(metavar="[FILE]", help="The mcpServers file. By default mcp.json, here or in the project.")
]
Lock = Annotated[Path | None, Option("--lock", metavar="PATH", help="By default FILE's name with .lock.json.")]


def list_tools(file: File = None, lock: Lock = None, as_json: Json = False) -> Code:
    """List each server's tools, and how the file classes them."""
    from counterfoil.mcp.loader import assembled

    with _survey(file, lock) as survey:
        loaded = assembled(survey, {})
    rows = [{**(tool.metadata or {})["mcp"], "shown_as": tool.name, "description": tool.description} for tool in loaded]

    def cells(row: dict[str, Any]) -> list[terminal.Part]:
        kind = "read" if row["read"] else "effect, needs approval" if row["approve"] else "effect"
        return [row["name"], row["shown_as"], kind, row["description"].strip().partition("\n")[0][:80]]

    if as_json:
        documents.emit({"tools": rows, "problems": loaded.problems})
    else:
        terminal.table(("TOOL", "THE MODEL SEES", "KIND", "DESCRIPTION"), map(cells, rows))
        for problem in loaded.problems.values():
            _print(problem)
    return Code.UNAVAILABLE if survey.unreachable else Code.DONE


def pin(file: File = None, lock: Lock = None, as_json: Json = False) -> Code:
    """Write the tools as they are now to the lock file, and show what that changes."""
    from counterfoil.mcp import pins

    with _survey(file, lock, may_lack_lock=True) as survey:
        assert survey.lock is not None
        away = {name: tools for name, tools in (survey.pinned or {}).items() if name in survey.unreachable}
        pins.write(survey.lock, {**away, **survey.found})
    count = sum(map(len, survey.found.values()))
    _report(survey, f"Pinned {count} tools in {survey.lock}. Review it, and commit it.", as_json)
    return Code.UNAVAILABLE if survey.unreachable else Code.DONE


def check(file: File = None, lock: Lock = None, as_json: Json = False) -> Code:
    """Compare the servers' tools with the lock file. Exits with 1 if any differs."""
    with _survey(file, lock) as survey:
        if survey.pinned is None:
            raise InvalidInput(f"There is no {survey.lock}. Make it with `counterfoil mcp pin`.", code="no_lock")
    changed = len(_changes(survey))
    verdict = (
        f"{changed} tools differ from {survey.lock}, and are withheld. If that is fine, run `counterfoil mcp pin`."
    )
    _report(survey, verdict if changed else f"No tool differs from {survey.lock}.", as_json)
    return Code.FAILED if changed else Code.UNAVAILABLE if survey.unreachable else Code.DONE


@contextmanager
def _survey(file: Path | None, lock: Path | None, *, may_lack_lock: bool = False) -> Iterator["Survey"]:
    from counterfoil.mcp import survey

    project = Scope().workspace().project  # Which loads the `.env` that the servers' secrets may be in.
    usual = (folder / name for folder in (Path.cwd(), *([project.root] if project else [])) for name in _USUAL)
    if (file := file or next(filter(os.path.exists, usual), None)) is None:
        raise InvalidInput(f"There is no {' or '.join(_USUAL)} here. Name the file.", code="bad_mcp_config")
    taken = survey.take(file, lock, may_lack_lock=may_lack_lock)
    try:
        yield taken
    finally:
        taken.release()


def _changes(survey: "Survey") -> dict[str, str]:
    from counterfoil.mcp import pins

    diffs = {
        f"{server}/{tool}": pins.diff(pinned.get(tool), found.get(tool))
        for server, found in survey.found.items()
        for pinned in [(survey.pinned or {}).get(server, {})]
        for tool in sorted({*pinned, *found})
    }
    return {name: diff for name, diff in diffs.items() if diff}


def _report(survey: "Survey", conclusion: str, as_json: bool) -> None:
    changes = _changes(survey)
    if as_json:
        documents.emit({"lock": str(survey.lock), "changes": changes, "unreachable": survey.unreachable})
        return
    for name, diff in changes.items() if survey.pinned is not None else ():
        _print(f"{name!r}\n{diff}")
    for text in (*survey.unreachable.values(), conclusion):
        _print(text)


def _print(text: str) -> None:
    for line in text.split("\n"):
        terminal.line((line, {"+": "green", "-": "red"}.get(line[:1], "none")))
