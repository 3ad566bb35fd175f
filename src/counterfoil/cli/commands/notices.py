"""`counterfoil notices`. Both commands read a server's settings, and need neither a server nor a database."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from counterfoil.cli.exits import Code
from counterfoil.cli.options import Json, Scope
from counterfoil.cli.output import documents, terminal
from counterfoil.core.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from counterfoil.server.notices.channels import Channel

OfProject = Annotated[Scope, "config"]


def _settings(scope: Scope) -> "tuple[list[Channel], str]":
    project = scope.workspace().project  # This reads the project's environment.
    from counterfoil.server.notices import channels
    from counterfoil.server.options import Options

    options = Options.from_environment()
    if not (found := channels.load(options, project.root if project else Path.cwd())):
        raise InvalidInput(f"There is no channel. Set {channels.URLS} or {channels.FILE}.", code="bad_notices")
    return found, f"{options.public_url}/console/"


def check(scope: OfProject, as_json: Json = False) -> None:
    """Check the settings for notices, and show what each channel would be told of. Nothing is sent."""
    channels, _ = _settings(scope)
    if as_json:
        documents.emit(
            [
                {"name": it.name, "service": it.service, **asdict(it.route), "arguments": it.has_arguments}
                for it in channels
            ]
        )
        return

    def cells(it: "Channel") -> list[terminal.Part]:
        lists = map(", ".join, (it.route.tenants, it.route.roles, it.route.kinds))
        return [
            it.name,
            it.service,
            *lists,
            str(timedelta(seconds=it.route.remind)),
            "yes" if it.has_arguments else "no",
        ]

    terminal.table(("CHANNEL", "SERVICE", "TENANTS", "ROLES", "KINDS", "REMIND", "ARGUMENTS"), map(cells, channels))


def send_test(
    name: Annotated[str | None, Argument(metavar="CHANNEL", help="Only this channel.")] = None, *, scope: OfProject
) -> Code:
    """Send a test notice to each channel. Exits with 6 if any did not take it."""
    channels, console = _settings(scope)
    from counterfoil.policy.sections import suggestion
    from counterfoil.server.notices import sender, wording

    if not (chosen := [it for it in channels if name in (None, it.name)]):
        raise NotFound(f"There is no channel {name!r}. {suggestion(name or '', [it.name for it in channels])}")
    code = Code.DONE
    for channel in chosen:
        problem = sender.deliver(channel, console, lambda _: [wording.trial(console)]).problem
        terminal.line(f"{channel.name}: ", (problem, "red") if problem else ("Sent.", "green"))
        code = Code.UNAVAILABLE if problem else code
    return code
