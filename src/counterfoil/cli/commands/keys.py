"""`counterfoil keys`. These always work on a database: no route of a server makes or revokes a key."""

import sys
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
    tenant: Annotated[str, Option(metavar="NAME", help="The tenant that it acts in.")] = "default",
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Make a key, and print it this once."""
    from counterfoil.core.principal import Principal
    from counterfoil.store.resources import api_keys

    holder, key, space = Principal(user, tenant, roles or ()), api_keys.NewKey(), _workspace(scope)
    space.require_named_or_project()

    def add(tx: "Tx") -> tuple[bool, "KeyRecord"]:
        return not api_keys.are_in_use(tx), api_keys.create(tx, key, holder)

    with space.database(create=True) as database:
        is_first, row = database.write(add)
    if as_json:
        documents.emit({**_document(row), "key": key.text})
    else:
        print(key.text)
        _say(f"Made key {_described(row)} in {space.address}.")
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
    from counterfoil.core.values import checked_name, moment
    from counterfoil.store.resources import api_keys

    space, name = _workspace(scope), None if tenant is None else checked_name(tenant, "A tenant")
    rows = [] if space.is_new_project else space.read(lambda tx: api_keys.listing(tx, name))

    def cells(row: "KeyRecord") -> list[terminal.Part]:
        status = terminal.status(
            "revoked" if row.revoked_at else "suspended" if api_keys.is_suspended(row) else "active"
        )
        return [row.id, status, terminal.when(moment(row.created_at)), row.tenant, row.user, ", ".join(row.roles)]

    if as_json:
        documents.emit([_document(row) for row in rows])
    elif rows:
        terminal.table(("ID", "STATUS", "TIME", "TENANT", "USER", "ROLES"), map(cells, rows))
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
        is_last = all(it.revoked_at is not None for it in database.read(lambda tx: api_keys.listing(tx, None)))
    if as_json:
        documents.emit(_document(row))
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
        documents.emit([_document(row) for row in rows])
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


def _document(row: "KeyRecord") -> dict[str, Any]:
    from counterfoil.core.values import moment

    times = {"created_at": moment(row.created_at), "revoked_at": row.revoked_at and moment(row.revoked_at)}
    times["suspended_at"] = row.suspended_at and moment(row.suspended_at)
    return {"id": row.id, "user": row.user, "tenant": row.tenant, "roles": row.roles, **documents.plain(times)}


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
