"""The commands that only read. Of these, only `history` and `graph` import the project's code."""

import sys
from typing import Annotated

from typer import Option

from counterfoil.cli.backends.base import Kind
from counterfoil.cli.options import Anywhere, Graph, Json, Limit, RunId, Scope, Thread
from counterfoil.cli.output import approvals as approvals_text
from counterfoil.cli.output import display, documents, spinner, terminal
from counterfoil.cli.output import effects as effects_text
from counterfoil.cli.output import waits as waits_text
from counterfoil.core.approval import ApprovalStatus
from counterfoil.core.effect import EffectStatus
from counterfoil.core.errors import InvalidInput
from counterfoil.core.run import RunStatus, WaitKind

Status = Annotated[str, Option("--status", metavar="STATUS", help="Only those with this status, or `all`.")]
OfThread = Annotated[str | None, Option("--thread", metavar="NAME", help="Only those of this thread.")]

_LIMIT = 50  # About a screenful.
_STATUSES: dict[Kind, list[str]] = {
    "run": list(RunStatus),
    "approval": list(ApprovalStatus),
    "effect": list(EffectStatus),
}


def runs(
    status: Status = "all", thread: OfThread = None, limit: Limit = _LIMIT, *, scope: Anywhere, as_json: Json = False
) -> None:
    """List runs."""
    _list(scope, "run", status, thread, limit, as_json=as_json)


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
    _list(scope, "approval", status, thread, limit, as_json=as_json)


def effects(
    status: Status = "all", thread: OfThread = None, limit: Limit = _LIMIT, *, scope: Anywhere, as_json: Json = False
) -> None:
    """List the ledger: what was sent, and how it went."""
    _list(scope, "effect", status, thread, limit, as_json=as_json)


def waits(
    kind: Annotated[WaitKind | None, Option("--kind", metavar="KIND", help=f"One of {', '.join(WaitKind)}.")] = None,
    thread: OfThread = None,
    limit: Limit = _LIMIT,
    *,
    scope: Anywhere,
    as_json: Json = False,
) -> None:
    """List what runs wait for, and the undos that are stuck."""
    rows = scope.backend().waits(kind, thread, limit)
    if as_json:
        documents.emit(documents.document(rows))
    elif not rows:
        terminal.line(f"No waits of the kind {kind}." if kind else "No waits.")
    else:
        waits_text.listing(rows)
        _note_if_cut(len(rows), limit)


def history(
    thread: Thread,
    before: Annotated[str | None, Option(metavar="CHECKPOINT", help="Only those older than this one.")] = None,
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
    _note_if_cut(len(checkpoints), limit)


def graph(name: Graph = None, *, scope: Annotated[Scope, "url", "config"], as_json: Json = False) -> None:
    """Print a graph as Mermaid text, which is drawn on this machine."""
    name, mermaid = scope.backend().mermaid(name)
    if as_json:
        documents.emit({"graph": name, "mermaid": mermaid})
        return
    for text in mermaid.expandtabs(4).splitlines():
        terminal.line(text)


def _list(scope: Scope, kind: Kind, status: str, thread: str | None, limit: int, *, as_json: bool) -> None:
    known, wanted = [*_STATUSES[kind], "all"], None if status == "all" else status
    if status not in known:
        raise InvalidInput(f"--status must be one of {', '.join(known)}. Got {status!r:.80}.")
    backend = scope.backend()
    rows = backend.listing(kind, wanted, thread, limit)
    if as_json:
        documents.emit(documents.document(rows))
    elif not rows:
        terminal.line(f"No {wanted} {kind}s." if wanted else f"No {kind}s.")
    else:
        if kind == "approval":
            approvals_text.listing(rows, backend.suggest)
        else:
            (display.runs if kind == "run" else effects_text.listing)(rows)
        _note_if_cut(len(rows), limit)


def _note_if_cut(count: int, limit: int) -> None:
    if count == limit:
        print(f"These are the newest {limit}. Raise --limit to see any others.", file=sys.stderr)
