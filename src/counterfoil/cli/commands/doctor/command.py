"""Declares `counterfoil doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from counterfoil.cli.exits import Code
from counterfoil.cli.options import InProject, Json
from counterfoil.cli.output import documents
from counterfoil.core.errors import InvalidInput


def doctor(
    scope: InProject,
    timeout: Annotated[
        int, Option(metavar="SECONDS", min=1, max=3600, help="How long each part may take to load. By default 60.")
    ] = 60,
    as_json: Json = False,
) -> Code:
    """Say what loads, what will differ, which versions clash, and which tools are not effects.

    It imports the project, but runs no graph and opens no database. It exits with 1 if there is a problem.
    """
    from counterfoil.cli.commands.doctor import report, source_scan, supervisor, versions
    from counterfoil.runtime.project.manifest import FILE_NAME, Project

    project = Project.read(scope.config) if scope.config else Project.find(Path.cwd())
    if project is None:
        raise InvalidInput(
            f"There is no {FILE_NAME} in {Path.cwd()} or above it. Go to your project, or name it with --config.",
            code="no_project",
        )
    found = supervisor.examine(project, scope, timeout)
    found.findings += [*versions.clashes(project), *source_scan.differences(project)]
    if as_json:
        documents.emit({"file": str(project.file), "ok": not found.problems, **asdict(found)})
    else:
        report.draw(found)
    return Code.FAILED if found.problems else Code.DONE
