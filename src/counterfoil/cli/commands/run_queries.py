"""The commands that only read. Of these, only `history` and `graph` import the project's code."""

from typing import Annotated

from typer import Option

from counterfoil.cli.commands import listing
from counterfoil.cli.options import Anywhere, Graph, Json, Limit, OfThread, RunId, Scope, Thread
from counterfoil.cli.output import display, documents, spinner, terminal

Status = Annotated[str, Option("--status", metavar="STATUS", help="Only those with this status, or `all`.")]

_LIMIT = 50  # About a screenful.


def runs(
    status: Status = "all", thread: OfThread = None, limit: Limit = _LIMIT, *, scope: Anywhere, as_json: Json = False
) -> None:
    """List runs."""
    listing.print_rows(scope, "run", status, thread, limit, as_json=as_json)


def show(id: RunId, scope: Anywhere, as_json: Json = False) -> None:
    """Show a run's timeline, and what it is waiting for."""
    backend = scope.backend()
    run, events = backend.timeline(backend.find("run", id))
    if as_json:
        documents.emit({**documents.document(run), "events": documents.document(events)})
        return
    display.heading(run)
    display.usage(run)
    terminal.line()
    display.timeline(events)
    display.details(run, backend.suggest)


def approvals(
    status: Status = "pending",
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    *,
    scope: Anywhere,
    as_json: Json = False,
) -> None:
    """List what waits for approval, with its exact arguments."""
    listing.print_rows(scope, "approval", status, thread, limit, as_json=as_json)


def effects(
    status: Status = "all", thread: OfThread = None, limit: Limit = _LIMIT, *, scope: Anywhere, as_json: Json = False
) -> None:
    """List the ledger: what was sent, and how it went."""
    listing.print_rows(scope, "effect", status, thread, limit, as_json=as_json)


def history(
    thread: Thread,
    before: Annotated[
        str | None, Option("--before", metavar="CHECKPOINT", help="Only those older than this one.")
    ] = None,
    limit: Limit = _LIMIT,
    *,
    scope: Anywhere,
    as_json: Json = False,
) -> None:
    """List a thread's checkpoints."""
    backend = scope.backend()
    name = backend.thread(thread)
    cursor = None if before is None else backend.checkpoint(name, before)
    with spinner.showing("Reading the thread"):
        checkpoints = backend.history(name, cursor, limit)
    if as_json:
        documents.emit(documents.document(checkpoints))
        return
    display.history(checkpoints)
    listing.note_if_cut(len(checkpoints), limit)


def graph(name: Graph = None, *, scope: Annotated[Scope, "url", "config"], as_json: Json = False) -> None:
    """Print a graph as Mermaid text, which is drawn on this machine."""
    name, mermaid = scope.backend().mermaid(name)
    if as_json:
        documents.emit({"graph": name, "mermaid": mermaid})
        return
    for text in mermaid.expandtabs(4).splitlines():
        terminal.line(text)
