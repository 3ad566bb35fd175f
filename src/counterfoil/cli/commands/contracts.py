"""`counterfoil contracts export`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from counterfoil.cli.exits import Code
from counterfoil.cli.options import Config, Json
from counterfoil.cli.output import documents, terminal
from counterfoil.core.errors import InvalidInput


def export(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Made if need be.")] = Path("contracts"),
    config: Config = None,
    check: Annotated[bool, Option("--check", help="Write nothing, and exit with 1 if the files are stale.")] = False,
    as_json: Json = False,
) -> Code:
    """Write openapi.json and asyncapi.json, with the project's own message types."""
    from counterfoil.runtime.project.manifest import Project
    from counterfoil.server import app, manifest
    from counterfoil.server.websocket import asyncapi, route

    http = manifest.Http()
    if project := Project.read(config) if config else Project.find(Path.cwd()):
        http = project.checked(manifest.ServerManifest).http
        with redirect_stdout(sys.stderr):
            project.graphs()  # Which declares its types.
    made = {
        "openapi.json": app.routes_for(http).openapi(),
        "asyncapi.json": asyncapi.asyncapi(
            http.mount_prefix.rstrip("/") + route.PATH, "localhost:8123", is_secure=False
        ),
    }
    try:
        stale = [name for name, content in made.items() if _read(folder / name) != json.loads(json.dumps(content))]
        for name in () if check else stale:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(made[name], indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise InvalidInput(f"Cannot use {folder}: {error.strerror}.") from error
    if as_json:
        documents.emit({"files": [str(folder / name) for name in made], "stale": stale})
    for name in () if as_json else made:
        terminal.line(f"{folder / name} {'is up to date' if name not in stale else 'is stale' if check else 'written'}")
    return Code.FAILED if check and stale else Code.DONE


def _read(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
