"""`counterfoil keys`. These always work on a database: no route of a server makes or revokes a key."""

import sys
import time
from contextlib import suppress
from datetime import MAXYEAR, UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from counterfoil.cli.backends.base import KEY, URL
from counterfoil.cli.options import Json, OnDatabase, Scope
from counterfoil.cli.output import documents, terminal
from counterfoil.cli.output.terminal import visible
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from counterfoil.cli.backends.workspace import Workspace
    from counterfoil.store.db.transaction import Tx
    from counterfoil.store.schema import KeyRecord


def create(
    user: Annotated[str, Argument(metavar="USER", help="Who acts with it. The record shows this name.")],
    roles: Annotated[
        list[str] | None,
        Option("--role", metavar="NAME", help="Such as operator, or one that an approval needs. May be repeated."),
    ] = None,
    vouch_for: Annotated[
        list[str] | None,
        Option(metavar="ROLE", help="Let it decide in the name of people with this role. May be repeated."),
    ] = None,
    vouch_for_requesters: Annotated[
        bool, Option("--vouch-for-requesters", help="Let it decide approvals that name no role, for their requesters.")
    ] = False,
    tenant: Annotated[str, Option(metavar="NAME", help="The tenant that it acts in.")] = "default",
    expires: Annotated[
        str | None, Option(metavar="WHEN", help="Such as 90d, or 2030-06-30, which is as that day begins in UTC.")
    ] = None,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Make a key, and print it this once."""
    from counterfoil.core import vouching
    from counterfoil.core.principal import Principal
    from counterfoil.store.resources import api_keys

    if listed := next((it for it in (*(roles or ()), *(vouch_for or ())) if "," in it), None):
        raise InvalidInput(f"{listed!r:.80} would be one role, with a comma in its name. Repeat the option for each.")
    granted = vouching.roles_to_vouch_for(vouch_for or (), requesters=vouch_for_requesters)
    holder, key, space = Principal(user, tenant, [*(roles or ()), *granted]), api_keys.NewKey(), _workspace(scope)
    space.require_named_or_project()
    _expiry(expires, time.time())  # Before a database is made for it.

    def add(tx: "Tx") -> tuple[bool, "KeyRecord"]:
        return not api_keys.are_in_use(tx), api_keys.create(tx, key, holder, _expiry(expires, tx.now))

    with space.database(create=True) as database:
        is_first, row = database.write(add)
    if as_json:
        documents.emit({**_document(row, "active"), "key": key.text})
    else:
        print(key.text)
        _say(f"Made key {_described(row)} in {space.address}.")
        if row.expires_at is not None:
            _say(f"It expires at {_when(row.expires_at)}.")
        _say(f"It cannot be shown again. Send it as X-Api-Key, or export it as ${KEY} for --url.")
    if not _warn_if_unused(space) and is_first:
        _say("This is the first key. From now on every server on this database needs one, even if it is running.")


def list_keys(
    tenant: Annotated[str | None, Option(metavar="NAME", help="Only this tenant's.")] = None,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """List keys, without their secrets."""
    from counterfoil.core.values import checked_name

    space, name = _workspace(scope), None if tenant is None else checked_name(tenant, "A tenant")
    rows = [] if space.is_new_project else space.read(lambda tx: _with_statuses(tx, name))

    def cells(row: "KeyRecord", status: str) -> list[terminal.Part]:
        times = _when(row.created_at), "never" if row.expires_at is None else _when(row.expires_at)
        return [row.id, terminal.status(status), *times, row.tenant, row.user, ", ".join(row.roles)]

    if as_json:
        documents.emit([_document(*it) for it in rows])
    elif rows:
        terminal.table(("ID", "STATUS", "TIME", "EXPIRES", "TENANT", "USER", "ROLES"), (cells(*it) for it in rows))
    else:
        terminal.line(f"No keys{'' if name is None else f' of the tenant {name}'} in {space.address}.")
    if rows:
        _warn_if_unused(space)


def revoke(
    id: Annotated[str, Argument(metavar="ID", help="The key's id from `keys list`, or the start of it.")],
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """End a key for good, and stop the crons that were made with it."""
    from counterfoil.store.resources import api_keys

    space = _workspace(scope)
    with space.database() as database:
        seen = database.read(lambda tx: api_keys.starting_with(tx, id))
        row = database.write(lambda tx: api_keys.revoke(tx, seen.id))
        is_last = all(status in api_keys.ENDED for _, status in database.read(lambda tx: _with_statuses(tx, None)))
    if as_json:
        documents.emit(_document(row, "revoked"))
    elif seen.revoked_at is None:
        terminal.line(f"Revoked key {_described(row)} in {space.address}.")
        terminal.line("Servers refuse it from now on, and crons that were made with it have stopped.")
    else:
        terminal.line(f"Key {_described(row)} was already revoked.")
    if not _warn_if_unused(space) and is_last:
        _say("No key is left, and servers on this database still need one. `counterfoil keys create` makes another.")


def reinstate(
    id: Annotated[str | None, Argument(metavar="ID", help="The key's id from `keys list`, or the start of it.")] = None,
    every: Annotated[
        bool, Option("--all", help="In place of ID: every key that is suspended and not revoked.")
    ] = False,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Let a key that a restore suspended work again, with its crons."""
    if every == (id is not None):
        raise InvalidInput("Name a key's id, or pass --all.")
    from counterfoil.store.resources import api_keys

    space = _workspace(scope)
    with space.database() as database:
        rows = database.write(
            lambda tx: api_keys.reinstate(tx, None if id is None else api_keys.starting_with(tx, id).id)
        )
    if as_json:
        documents.emit([_document(row, "active") for row in rows])
        return
    for row in rows:
        terminal.line(f"Reinstated key {_described(row)} in {space.address}.")
    if not rows:
        terminal.line(f"{'No key is' if every else 'That key is not'} suspended in {space.address}.")


def _workspace(scope: Scope) -> "Workspace":
    space = scope.workspace()
    if scope.implies_server:
        _say(f"Warning: ${URL} does not apply to keys. These are the keys of {space.address}.")
    return space


def _expiry(given: str | None, now: float) -> float | None:
    from counterfoil.core.values import seconds

    if given is None:
        return None
    with suppress(InvalidInput):
        return now + seconds(given, "--expires")
    with suppress(ValueError, OverflowError):
        named = datetime.fromisoformat(given)
        if (at := named.replace(tzinfo=named.tzinfo or UTC).timestamp()) > now and named.year < MAXYEAR:
            return at
    raise InvalidInput(
        f"--expires must be a duration with its unit, such as 90d, or a time to come, such as 2030-06-30 or "
        f"2030-06-30T17:00+01:00. Got {given!r:.80}."
    )


def _with_statuses(tx: "Tx", tenant: str | None) -> list[tuple["KeyRecord", str]]:
    from counterfoil.store.resources import api_keys

    return [(row, api_keys.status(tx, row)) for row in api_keys.listing(tx, tenant)]


def _when(epoch: float) -> str:
    return terminal.when(datetime.fromtimestamp(epoch, UTC))


def _document(row: "KeyRecord", status: str) -> dict[str, Any]:
    from counterfoil.core.values import moment

    times = {name: at and moment(at) for name, at in vars(row).items() if name.endswith("_at")}
    holder = {"user": row.user, "tenant": row.tenant, "roles": row.roles}
    return {"id": row.id, **holder, "status": status, **documents.plain(times)}


def _described(row: "KeyRecord") -> str:
    roles = f"roles {', '.join(row.roles)}" if row.roles else "no roles"
    return f"{row.id} ({row.user}, tenant {row.tenant}, {roles})"


def _warn_if_unused(space: "Workspace") -> bool:
    if space.project is None or not (space.project.manifest.model_extra or {}).get("auth"):
        return False
    _say(f"Warning: {space.project.file.name} has its own `auth`, so this project's server does not use API keys.")
    return True


def _say(text: str) -> None:
    """Print to standard error, since a script captures standard output."""
    print(visible(text), file=sys.stderr)
