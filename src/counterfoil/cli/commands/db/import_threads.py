"""`counterfoil db import`."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from counterfoil.cli import json_input
from counterfoil.cli.exits import Code, if_interrupted
from counterfoil.cli.options import Graph, Json, WithPolicy
from counterfoil.cli.output import documents, spinner, terminal
from counterfoil.cli.output.wording import counted

if TYPE_CHECKING:
    from counterfoil.graph.loading.loaded_graph import LoadedGraph
    from counterfoil.runtime.admin.import_threads import Arrival
    from counterfoil.runtime.project.manifest import Project

_WARNING = (
    "What these threads did before is not in the ledger. A step that runs again asks an operator before it sends, but "
    "a new request can repeat a key of theirs. Stop the program that used the source, or a paused thread can go on in "
    "both."
)


def import_threads(
    source: Annotated[str, Argument(metavar="SOURCE", help="A SqliteSaver's file, or a PostgresSaver's URL.")],
    graph: Graph = None,
    threads: Annotated[
        list[str] | None, Option("--thread", metavar="NAME", help="Only this thread. May be repeated.")
    ] = None,
    user: Annotated[
        str | None, Option(metavar="NAME", help="Whose threads they become. By default the OS user's.")
    ] = None,
    tenant: Annotated[str, Option(metavar="NAME", help="The tenant that gets them.")] = "default",
    context: Annotated[
        str | None, Option(metavar="JSON", help="The runtime context with which paused ones go on.")
    ] = None,
    *,
    scope: WithPolicy,
    as_json: Json = False,
) -> Code:
    """Bring threads over from LangGraph's SQLite or PostgreSQL saver. Exits with 1 if any cannot come."""
    space = replace(scope, tenant=tenant).workspace()
    from counterfoil.core.principal import Principal
    from counterfoil.policy.source import Source
    from counterfoil.runtime.admin.import_threads import Importer
    from counterfoil.store.admin import langgraph_source
    from counterfoil.store.db import engines

    owner = Principal(space.by.id if user is None else user, tenant)
    terms = json_input.parse(context, "--context"), Source(space.policy).for_new_run(), space.by.id
    arrivals = []
    with (
        if_interrupted("The same command carries on."),
        redirect_stdout(sys.stderr),
        langgraph_source.opened(engines.parse(source if ":/" in source else Path(source))) as found,
    ):
        importer = Importer(found, _loaded_graph(space.required_project(), graph), owner, *terms)
        names = list(dict.fromkeys(threads or found.threads()))
        with space.database(create=True) as database, spinner.counting("Importing", len(names)) as advance:
            for arrival in importer.bring(database, names):
                arrivals.append(arrival)
                advance(arrival.thread)
    if as_json:
        documents.emit({"threads": [asdict(it) for it in arrivals], "warning": _WARNING})
    else:
        _show(arrivals, space.address)
    return Code.FAILED if any(it.outcome == "refused" for it in arrivals) else Code.DONE


def _loaded_graph(project: "Project", name: str | None) -> "LoadedGraph":
    import asyncio

    from langgraph.store.memory import InMemoryStore

    from counterfoil.graph.loading.factory import Occasion

    async def build() -> "LoadedGraph":
        occasion = Occasion("threads.read", {}, InMemoryStore())
        async with project.graphs().opened(project.graph_name(name), occasion) as loaded:
            return loaded

    return asyncio.run(build())


def _show(arrivals: "list[Arrival]", address: str) -> None:
    for it in arrivals:
        if it.outcome == "refused":
            terminal.line(f"Not imported: {it.thread}. {it.reason}")
    counts = Counter(it.outcome for it in arrivals)
    imported = counts["finished"] + counts["paused"] + counts["midway"]
    terminal.line(f"Imported {imported:,} of {counted(len(arrivals), 'thread')} into {address}.")
    notes = {
        "paused": "Paused: {:,}. `counterfoil runs --status waiting` lists them.",
        "midway": "Stopped midway: {:,}. Their runs are failed, and `counterfoil retry` carries one on.",
        "present": "Imported earlier: {:,}.",
    }
    for outcome in filter(counts.get, notes):
        terminal.line(notes[outcome].format(counts[outcome]))
    terminal.line(_WARNING)
