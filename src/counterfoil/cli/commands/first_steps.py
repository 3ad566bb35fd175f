"""`counterfoil init` and `counterfoil demo`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from counterfoil.cli.commands import scaffold
from counterfoil.cli.exits import Code
from counterfoil.cli.options import Json
from counterfoil.cli.output import documents
from counterfoil.cli.output.terminal import line


def init(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Made if need be. No file is overwritten.")] = Path("desk"),
    as_json: Json = False,
) -> None:
    """Write a small project to start from: a support desk."""
    files = scaffold.write(folder)
    if as_json:
        documents.emit({"folder": str(folder.resolve()), "files": files})
        return
    line(f"Wrote a support desk to {folder.resolve()}. It needs no API key. Try it:")
    line()
    if folder.resolve() != Path.cwd():
        line((f"  cd {shlex.quote(str(folder))}", "bold"))
    line(('  counterfoil run "Refund 120.00 on order A1, the lamp arrived broken"', "bold"))
    line()
    line("Its README.md goes on from there.")


def demo(
    serve: Annotated[bool, Option("--serve", help="Open the console on a support desk with work waiting.")] = False,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="For --serve. By default a free one.")] = 0,
    as_json: Json = False,
) -> Code:
    """Kill an agent as it pays, with and without Counterfoil."""
    if serve:
        from counterfoil.cli.commands.demo import console

        console.serve(port)
    from counterfoil.cli.commands.demo import script

    return script.tell(as_json=as_json)
