"""`counterfoil erase`. These always work on a database: no route of a server erases."""

import sys
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.options import InTenant, Json, Limit, OnDatabase, Scope, Thread
from counterfoil.cli.output import documents, terminal
from counterfoil.cli.output.terminal import visible
from counterfoil.core.erasure import Kind
from counterfoil.core.errors import Conflict, InvalidInput

Yes = Annotated[bool, Option("--yes", help="Do not ask first.")]


def thread(name: Thread, scope: InTenant, yes: Yes = False, as_json: Json = False) -> None:
    """Erase a thread, its copies and the memories that it wrote."""
    _erase("thread", name, scope, yes, as_json)


def user(
    id: Annotated[str, Argument(metavar="USER", help="The user's id.")],
    scope: InTenant,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Erase a user's threads, memories, crons and assistants, and revoke their API keys."""
    _erase("user", id, scope, yes, as_json)


def tenant(
    name: Annotated[str, Argument(metavar="TENANT", help="The tenant's name.")],
    scope: OnDatabase,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Erase all of a tenant's threads and users."""
    _erase("tenant", name, replace(scope, tenant=name), yes, as_json)


def list_erasures(scope: InTenant, limit: Limit = 100, as_json: Json = False) -> None:
    """List who erased what, and when."""
    from counterfoil.store.admin import erasure

    space = scope.database()
    found = space.read(lambda tx: erasure.listing(tx, space.by.tenant, limit))
    if as_json:
        documents.emit(documents.plain(found))
    elif found:
        cells = (
            [terminal.when(it.started_at), "finished" if it.finished_at else "unfinished", it.by, it.kind, it.subject]
            for it in found
        )
        terminal.table(("TIME", "STATUS", "BY", "KIND", "SUBJECT"), cells)
    else:
        terminal.line(f"Nothing of the tenant {space.by.tenant} has been erased from {space.address}.")


def _erase(kind: Kind, name: str, scope: Scope, yes: bool, as_json: bool) -> None:
    space = scope.database()
    from counterfoil.core.values import checked_name
    from counterfoil.runtime.admin import erase

    name, cancelled = checked_name(name, f"The {kind} to erase"), list[str]()
    with space.database() as database:
        if not yes:
            _confirm(f"Erase the {kind} {name} from {space.address}, for good?")
        database.on_commit.append(lambda tx: cancelled.extend(tx.cancelled_runs))
        with if_interrupted("Run the same command again to finish."):
            done = erase.erase(database, kind, name, space.by)
    if as_json:
        documents.emit({**documents.plain(done), "cancelled": cancelled})
        return
    terminal.line(f"Erased {done.threads} thread{'s' * (done.threads != 1)}. The record names {done.subject}.")
    for run_id in cancelled:
        terminal.line(f"Cancelled run {run_id}.")


def _confirm(question: str) -> None:
    if not sys.stdin.isatty():
        raise InvalidInput("An erasure cannot be undone, and there is no terminal to ask at. Pass --yes.")
    print(visible(question), end=" [y/N] ", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Conflict("Nothing was erased.", code="not_confirmed")
