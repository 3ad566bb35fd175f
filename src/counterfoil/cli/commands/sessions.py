"""`counterfoil sessions`. These always work on a database, as `keys` does."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from counterfoil.cli.options import Json, OnDatabase
from counterfoil.cli.output import documents, terminal
from counterfoil.cli.output.wording import counted

if TYPE_CHECKING:
    from counterfoil.store.db.transaction import Tx
    from counterfoil.store.schema import SessionRecord

Tenant = Annotated[str | None, Option(metavar="NAME", help="Only this tenant's.")]


def list_sessions(tenant: Tenant = None, *, scope: OnDatabase, as_json: Json = False) -> None:
    """List who is signed in, with a row for each browser."""
    from counterfoil.core.values import moment
    from counterfoil.store.resources import console_sessions

    space = scope.database()
    rows = [] if space.is_new_project else space.read(lambda tx: console_sessions.listing(tx, tenant))

    def document(row: "SessionRecord") -> dict[str, Any]:
        times = {"created_at": moment(row.created_at), "expires_at": moment(row.ends_at)}
        return {"user": row.user, "tenant": row.tenant, "roles": row.roles, **documents.plain(times)}

    def cells(row: "SessionRecord") -> list[terminal.Part]:
        times = (terminal.when(moment(it)) for it in (row.created_at, row.ends_at))
        return [*times, row.tenant, row.user, ", ".join(row.roles)]

    if as_json:
        documents.emit([document(row) for row in rows])
    elif rows:
        terminal.table(("TIME", "EXPIRES", "TENANT", "USER", "ROLES"), map(cells, rows))
    else:
        terminal.line(f"Nobody is signed in, in {space.address}.")


def end(
    user: Annotated[str, Argument(metavar="USER", help="As `sessions list` shows them, in any case.")],
    tenant: Tenant = None,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Sign a person out on every device. Disable their account at the provider first, or they can sign in again."""
    from counterfoil.store.resources import console_sessions

    def end_theirs(tx: "Tx") -> int:
        theirs = (it for it in console_sessions.listing(tx, tenant) if it.user.casefold() == user.casefold())
        return sum(console_sessions.end_all_of(tx, subject) for subject in {it.subject for it in theirs})

    space = scope.database()
    with space.database() as database:
        count = database.write(end_theirs)
    if as_json:
        documents.emit({"ended": count})
    elif count:
        terminal.line(f"Ended {counted(count, 'session')} of {user} in {space.address}.")
    else:
        terminal.line(f"{user} has no session in {space.address}. `counterfoil sessions list` shows who has.")
