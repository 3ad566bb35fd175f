"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from counterfoil.cli.backends.base import Backend
from counterfoil.cli.backends.choose import choose, on_database
from counterfoil.core import limits

if TYPE_CHECKING:
    from counterfoil.cli.backends.workspace import Workspace

T = TypeVar("T")

Db = Annotated[
    str | None,
    Option(
        "--db",
        metavar="URL",
        help="SQLite or PostgreSQL. By default $COUNTERFOIL_DB, or counterfoil.db beside langgraph.json.",
    ),
]
Config = Annotated[
    Path | None,
    Option("--config", metavar="PATH", help="The project's langgraph.json. By default the nearest, here or above."),
]
Url = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="Act through this server, with the key in $COUNTERFOIL_API_KEY. By default $COUNTERFOIL_URL.",
    ),
]
Tenant = Annotated[str | None, Option("--tenant", metavar="NAME", help="The tenant to act in, on a database.")]
PolicyPath = Annotated[
    str | None,
    Option("--policy", metavar="PATH", help="The policy file. By default $COUNTERFOIL_POLICY, or langgraph.json's."),
]
Mode = Annotated[
    str | None,
    Option(
        "--mode",
        metavar="NAME",
        help="The policy's mode. By default $COUNTERFOIL_MODE, langgraph.json's, or the file's own.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

Graph = Annotated[str | None, Option("--graph", metavar="NAME", help="Which graph, if the project has several.")]
Reason = Annotated[str | None, Option("--reason", metavar="TEXT", help="Why. It is kept on record.")]
RestOfNode = Annotated[
    bool, Option("--rest-of-node", help="For a doubtful call: give the same answer for the rest of its node.")
]
Limit = Annotated[int, Option("--limit", metavar="N", min=1, max=limits.PAGE, help="At most this many, newest first.")]
OfThread = Annotated[str | None, Option("--thread", metavar="NAME", help="Only those of this thread.")]

RunId = Annotated[str, Argument(metavar="RUN", help="The run's id, or the start of it.")]
ApprovalId = Annotated[str, Argument(metavar="APPROVAL", help="The approval's id, or the start of it.")]
Thread = Annotated[str, Argument(metavar="THREAD", help="The thread's name.")]


@dataclass(frozen=True)
class Scope:
    """The options that say where a command acts. Those that the command does not offer are None."""

    url: Url = None
    db: Db = None
    config: Config = None
    tenant: Tenant = None
    policy: PolicyPath = None
    mode: Mode = None

    def backend(self) -> Backend:
        return choose(self.url, self.db, self.config, self.tenant, self.policy, self.mode)

    def database(self) -> "Workspace":
        """Return the workspace, unless $COUNTERFOIL_URL suggests that a server was meant."""
        return on_database(self.db, self.config, self.tenant)

    def workspace(self) -> "Workspace":
        from counterfoil.cli.backends.workspace import Workspace

        return Workspace(self.db, self.config, self.tenant, self.policy, self.mode)


# The annotation of a command's parameter `scope` names the options that the command offers.
OnDatabase = Annotated[Scope, "db", "config"]
InTenant = Annotated[OnDatabase, "tenant"]
WithPolicy = Annotated[OnDatabase, "policy", "mode"]
InProject = Annotated[Scope, "config", "policy", "mode"]
Anywhere = Annotated[Scope, "url", "db", "config", "tenant"]
AllTenants = Annotated[Scope, "url", "db", "config", "policy", "mode"]
Driving = Annotated[Anywhere, "policy", "mode"]


def with_scope(command: Callable[..., T]) -> Callable[..., T]:
    """Show Typer the options that a command's parameter `scope` stands for, and pass their values as one `Scope`."""
    own, fields = inspect.signature(command).parameters, inspect.signature(Scope).parameters
    if "scope" not in own:
        return command
    names = own["scope"].annotation.__metadata__

    @functools.wraps(command)
    def gathering(**given: Any) -> T:
        scope = Scope(**{name: given.pop(name) for name in names})
        return command(scope=scope, **given)

    shown = (it for name in own for it in (map(fields.__getitem__, names) if name == "scope" else [own[name]]))
    vars(gathering)["__signature__"] = inspect.Signature([it.replace(kind=it.KEYWORD_ONLY) for it in shown])
    return gathering
