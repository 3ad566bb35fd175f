"""The options that several commands share, and choosing from them where a command acts."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Option

from counterfoil.cli.backends.base import DB, KEY, URL, Backend
from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput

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
OnBehalfOf = Annotated[
    str | None, Option("--on-behalf-of", metavar="USER", help="The person who decided, if you only pass it on.")
]
TheirRoles = Annotated[
    list[str] | None, Option("--role", metavar="NAME", help="A role of that person's. May be repeated.")
]
Limit = Annotated[int, Option("--limit", metavar="N", min=1, max=limits.PAGE, help="At most this many, newest first.")]

RunId = Annotated[str, Argument(metavar="RUN", help="The run's id, or the start of it.")]
ApprovalId = Annotated[str, Argument(metavar="APPROVAL", help="The approval's id, or the start of it.")]
EffectId = Annotated[str, Argument(metavar="EFFECT", help="The effect's id, or the start of it.")]
Thread = Annotated[str, Argument(metavar="THREAD", help="The thread's name.")]


def json_option(name: str, help: str) -> Any:
    return Option(name, metavar="JSON", help=f"{help} Also @FILE, or - for standard input.")


@dataclass(frozen=True)
class Scope:
    """The options that say where a command acts. Those that the command does not offer are None."""

    url: Url = None
    db: Db = None
    config: Config = None
    tenant: Tenant = None
    policy: PolicyPath = None
    mode: Mode = None

    @property
    def implies_server(self) -> bool:
        """Whether $COUNTERFOIL_URL is set, and no option names a database in its place."""
        return bool(os.environ.get(URL)) and self.db is None and self.config is None

    def backend(self) -> Backend:
        """An option wins over a variable, and the shell over the project's `.env`. A tie is refused, never guessed."""
        if self.url is not None or self.implies_server:
            return self._server()
        from counterfoil.cli.backends.local import Local

        space = self.workspace()
        # Obeying it would let a folder choose who gets the API key. Passing over it would act in the wrong place.
        if self.implies_server:
            raise InvalidInput(
                f"The project's environment sets {URL}, which is read only from the shell. Export it or give --url "
                "to act through the server, or give --config to act on the project's database.",
                code="two_places",
            )
        return Local(space)

    def _server(self) -> Backend:
        source = f"${URL}" if self.url is None else "--url"
        if self.db is not None or self.config is not None:
            other = "--config" if self.db is None else "--db"
            raise InvalidInput(f"Give --url to act through a server, or {other} to act on a database, but not both.")
        if self.url is None and os.environ.get(DB):
            raise InvalidInput(
                f"Both ${URL} and ${DB} are set. Unset one, or say where to act with --url, --db or --config.",
                code="two_places",
            )
        if self.tenant is not None:
            raise InvalidInput(
                f"--tenant does not go with {source}: a server takes the tenant from the key. "
                f"Set ${KEY} to a key of that tenant."
            )
        if self.policy is not None or self.mode is not None:
            raise InvalidInput(
                f"{'--mode' if self.policy is None else '--policy'} does not go with {source}: "
                "a server has its own policy. Give the option to `counterfoil serve`."
            )
        from counterfoil.cli.backends.remote import Remote

        return Remote(self.url)

    def database(self) -> "Workspace":
        """Return the workspace, for a command that no server offers and that must not act on the wrong database."""
        if self.implies_server:
            raise InvalidInput(
                f"${URL} is set, but this command works only on a database. Name one with --db or --config.",
                code="two_places",
            )
        return self.workspace()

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
