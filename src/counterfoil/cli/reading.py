"""The commands that only read. Of these, only `history` and `graph` import the project's code."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option

from counterfoil.cli.options import Config, Db, Graph, Json, Limit, OfThread, RunId, Tenant, Thread

Status = Annotated[str, Option("--status", metavar="STATUS", help="Only those with this status, or `all`.")]

_LIMIT = 50  # About a screenful.


def runs(
    status: Status = "all",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> None:
    """List runs."""
    from counterfoil.cli import display, listing
    from counterfoil.cli.workspace import Workspace

    query = listing.Query("runs", status, thread, limit)
    listing.print_rows(Workspace(db, config, tenant), query, lambda app: app.runs, display.runs, as_json=as_json)


def show(id: RunId, db: Db = None, config: Config = None, tenant: Tenant = "default", as_json: Json = False) -> None:
    """Show a run's timeline, and what it is waiting for."""
    from counterfoil.cli import display, documents, terminal
    from counterfoil.cli.workspace import Workspace

    place = Workspace(db, config, tenant)
    it = place.find("run", id)
    with place.app(graphs=False) as app:
        run = app.run(it.id, by=place.by)
        events = [event for event in app.events(run.thread, by=place.by) if event.run_id == run.id]
    if as_json:
        documents.emit({**documents.document(run), "events": documents.document(events)})
        return
    display.heading(run)
    terminal.line()
    display.timeline(events)
    display.details(run, place.command)


def approvals(
    status: Status = "pending",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> None:
    """List what waits for approval, with its exact arguments."""
    from counterfoil.cli import display, listing
    from counterfoil.cli.workspace import Workspace

    place, query = Workspace(db, config, tenant), listing.Query("approvals", status, thread, limit)
    listing.print_rows(
        place, query, lambda app: app.approvals, lambda rows: display.approvals(rows, place.command), as_json=as_json
    )


def effects(
    status: Status = "all",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> None:
    """List the ledger: what was sent, and how it went."""
    from counterfoil.cli import display, listing
    from counterfoil.cli.workspace import Workspace

    query = listing.Query("effects", status, thread, limit)
    listing.print_rows(Workspace(db, config, tenant), query, lambda app: app.effects, display.effects, as_json=as_json)


def history(
    thread: Thread,
    before: Annotated[
        str | None, Option("--before", metavar="CHECKPOINT", help="Only those older than this one.")
    ] = None,
    limit: Limit = _LIMIT,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> None:
    """List a thread's checkpoints."""
    from counterfoil.cli import display, documents, listing, progress
    from counterfoil.cli.workspace import Workspace
    from counterfoil.runtime import prefixes

    place = Workspace(db, config, tenant)
    place.required_project()
    it = place.thread(thread)
    cursor = None if before is None else place.read(lambda tx: prefixes.checkpoint(tx, it, before, place.by))
    with progress.showing("Reading the thread"), place.app(graphs=True) as app:
        checkpoints = app.history(it.name, by=place.by, before=cursor, limit=limit)
    if as_json:
        documents.emit(documents.document(checkpoints))
        return
    display.history(checkpoints)
    listing.note_if_cut(len(checkpoints), limit)


def graph(name: Graph = None, config: Config = None, as_json: Json = False) -> None:
    """Print a graph as Mermaid text. Nothing is sent anywhere."""
    import asyncio

    from counterfoil.cli import documents, terminal
    from counterfoil.cli.workspace import Workspace
    from counterfoil.runtime.graphs import Graphs

    project = Workspace(None, config).required_project()
    name = project.graph_name(name)
    with redirect_stdout(sys.stderr):
        mermaid = asyncio.run(Graphs({name: project.graph(name)}, None, {}).mermaid(name))
    if as_json:
        documents.emit({"graph": name, "mermaid": mermaid})
        return
    for text in mermaid.expandtabs(4).splitlines():
        terminal.line(text)
