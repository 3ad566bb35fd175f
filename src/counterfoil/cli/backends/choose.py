"""Choosing where a command acts, from its options and the environment."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from counterfoil.cli.backends.base import DB, KEY, URL, Backend
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from counterfoil.cli.backends.workspace import Workspace


def on_database(db: str | None, config: Path | None, tenant: str | None = None) -> "Workspace":
    """For a command that no server offers, and that must not act on another database than was meant."""
    from counterfoil.cli.backends.workspace import Workspace

    if os.environ.get(URL) and db is None and config is None:
        raise InvalidInput(
            f"${URL} is set, but this command works only on a database. Name one with --db or --config.",
            code="two_places",
        )
    return Workspace(db, config, tenant)


def choose(
    url: str | None,
    db: str | None,
    config: Path | None,
    tenant: str | None,
    policy: str | None = None,
    mode: str | None = None,
) -> Backend:
    """An option wins over a variable, and the shell over the project's `.env`. A tie is refused, never guessed."""
    if url is not None and (db is not None or config is not None):
        other = "--config" if db is None else "--db"
        raise InvalidInput(f"Give --url to act through a server, or {other} to act on a database, but not both.")
    is_named = db is not None or config is not None
    from_shell = os.environ.get(URL)
    if url is None and (is_named or not from_shell):
        from counterfoil.cli.backends.local import Local
        from counterfoil.cli.backends.workspace import Workspace

        local = Local(Workspace(db, config, tenant, policy, mode))
        # Obeying it would let a folder choose who gets the API key. Passing over it would act in the wrong place.
        if not is_named and os.environ.get(URL):
            raise InvalidInput(
                f"The project's environment sets {URL}, which is read only from the shell. Export it or give --url "
                "to act through the server, or give --config to act on the project's database.",
                code="two_places",
            )
        return local
    if url is None and os.environ.get(DB):
        raise InvalidInput(
            f"Both ${URL} and ${DB} are set. Unset one, or say where to act with --url, --db or --config.",
            code="two_places",
        )
    if tenant is not None:
        raise InvalidInput(
            f"--tenant does not go with {f'${URL}' if url is None else '--url'}: a server takes the tenant from "
            f"the key. Set ${KEY} to a key of that tenant."
        )
    if policy is not None or mode is not None:
        raise InvalidInput(
            f"{'--mode' if policy is None else '--policy'} does not go with {f'${URL}' if url is None else '--url'}: "
            "a server has its own policy. Give the option to `counterfoil serve`."
        )
    from counterfoil.cli.backends.remote import Remote

    return Remote(url)
