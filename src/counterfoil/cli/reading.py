"""The commands that only read. Of these, only `history` and `graph` import the project's code."""

from typing import Annotated

from typer import Option

from counterfoil.cli.options import Config, Db, Graph, Json, Limit, OfThread, RunId, Tenant, Thread, Url
from counterfoil.cli.place import choose

Status = Annotated[str, Option("--status", metavar="STATUS", help="Only those with this status, or `all`.")]

_LIMIT = 50  # About a screenful.


def runs(
    status: Status = "all",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    url: Url = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """List runs."""
    from counterfoil.cli import display, listing

    query = listing.Query("run", status, thread, limit)
    listing.print_rows(choose(url, db, config, tenant), query, display.runs, as_json=as_json)


def show(
    id: RunId, url: Url = None, db: Db = None, config: Config = None, tenant: Tenant = None, as_json: Json = False
) -> None:
    """Show a run's timeline, and what it is waiting for."""
    from counterfoil.cli import display, documents, terminal

    place = choose(url, db, config, tenant)
    run, events = place.timeline(place.find("run", id))
    if as_json:
        documents.emit({**documents.document(run), "events": documents.document(events)})
        return
    display.heading(run)
    display.usage(run)
    terminal.line()
    display.timeline(events)
    display.details(run, place.suggest)


def approvals(
    status: Status = "pending",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    url: Url = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """List what waits for approval, with its exact arguments."""
    from counterfoil.cli import display, listing

    place, query = choose(url, db, config, tenant), listing.Query("approval", status, thread, limit)
    listing.print_rows(place, query, lambda rows: display.approvals(rows, place.suggest), as_json=as_json)


def effects(
    status: Status = "all",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    url: Url = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """List the ledger: what was sent, and how it went."""
    from counterfoil.cli import display, listing

    query = listing.Query("effect", status, thread, limit)
    listing.print_rows(choose(url, db, config, tenant), query, display.effects, as_json=as_json)


def history(
    thread: Thread,
    before: Annotated[
        str | None, Option("--before", metavar="CHECKPOINT", help="Only those older than this one.")
    ] = None,
    limit: Limit = _LIMIT,
    url: Url = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = None,
    as_json: Json = False,
) -> None:
    """List a thread's checkpoints."""
    from counterfoil.cli import display, documents, listing, progress

    place = choose(url, db, config, tenant)
    name = place.thread(thread)
    cursor = None if before is None else place.checkpoint(name, before)
    with progress.showing("Reading the thread"):
        checkpoints = place.history(name, cursor, limit)
    if as_json:
        documents.emit(documents.document(checkpoints))
        return
    display.history(checkpoints)
    listing.note_if_cut(len(checkpoints), limit)


def graph(name: Graph = None, url: Url = None, config: Config = None, as_json: Json = False) -> None:
    """Print a graph as Mermaid text, which is drawn on this machine."""
    from counterfoil.cli import documents, terminal

    name, mermaid = choose(url, None, config, None).mermaid(name)
    if as_json:
        documents.emit({"graph": name, "mermaid": mermaid})
        return
    for text in mermaid.expandtabs(4).splitlines():
        terminal.line(text)
