"""The commands that start a run or move one on. Each exits with the code for where the run stopped."""

import uuid
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from counterfoil.cli import given
from counterfoil.cli.exits import Code
from counterfoil.cli.options import ApprovalId, Config, Db, Graph, Json, Reason, RunId, Tenant, Thread
from counterfoil.core.effect import Applied, Declined, NeverApplied
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from collections.abc import Callable

    from counterfoil.core.principal import Principal
    from counterfoil.core.run import Run
    from counterfoil.runtime.blocking import App
    from counterfoil.store.records import Kind


def _json_option(name: str, help: str) -> Any:
    return Option(name, metavar="JSON", help=f"{help} Also @FILE, or - for standard input.")


def _move(
    kind: "Kind",
    prefix: str,
    call: "Callable[[App, str, Principal], Run]",
    db: str | None,
    config: Path | None,
    tenant: str,
    as_json: bool,
) -> Code:
    from counterfoil.cli import driving
    from counterfoil.cli.workspace import Workspace

    place = Workspace(db, config, tenant)
    it = place.find(kind, prefix)
    return driving.drive(place, lambda app: call(app, it.id, place.by), it.thread, as_json=as_json)


def run(
    message: Annotated[str | None, Argument(metavar="MESSAGE", help="What the user says to the agent.")] = None,
    input: Annotated[str | None, _json_option("--input", "The graph's input, in place of a message.")] = None,
    graph: Graph = None,
    thread: Annotated[
        str | None, Option("--thread", metavar="NAME", help="The thread to start or continue. By default a new one.")
    ] = None,
    request_id: Annotated[
        str | None, Option("--request-id", metavar="ID", help="Given again, it returns the same run.")
    ] = None,
    context: Annotated[str | None, _json_option("--context", "The graph's runtime context.")] = None,
    configurable: Annotated[str | None, _json_option("--configurable", "The config's `configurable`.")] = None,
    supersede: Annotated[bool, Option("--supersede", help="Cancel the thread's unfinished run first.")] = False,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> Code:
    """Start a run and take it to its first stop."""
    if (message is None) == (input is None):
        raise InvalidInput('Give either a message, as in `counterfoil run "Hello"`, or --input JSON.')
    if message is not None and not message.strip():
        raise InvalidInput("The message is empty.")
    state = given.parse(input, "--input") if message is None else {"messages": [{"role": "user", "content": message}]}
    values = given.parse(configurable, "--configurable")
    options = {
        "context": given.parse(context, "--context"),
        "config": None if values is None else {"configurable": values},
    }

    from counterfoil.cli import driving
    from counterfoil.cli.workspace import Workspace

    place = Workspace(db, config, tenant)
    name = place.required_project().graph_name(graph)
    if thread is None and request_id is None and values is None:
        # Named here so that progress can follow it. A repeated request must not differ by a name, though, and
        # `configurable` may bring its own.
        thread = str(uuid.uuid4())

    def start(app: "App") -> "Run":
        return app.start(
            state, by=place.by, thread=thread, request_id=request_id, graph=name, supersede=supersede, **options
        )

    return driving.drive(place, start, thread, as_json=as_json, create=True)


def approve(
    id: ApprovalId,
    reason: Reason = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> Code:
    """Let an effect go ahead, with exactly the arguments shown."""
    return _move("approval", id, lambda app, id, by: app.approve(id, by=by, reason=reason), db, config, tenant, as_json)


def reject(
    id: ApprovalId,
    reason: Reason = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> Code:
    """Refuse an effect. The model is told the reason."""
    return _move("approval", id, lambda app, id, by: app.reject(id, by=by, reason=reason), db, config, tenant, as_json)


def answer(
    id: Annotated[str, Argument(metavar="QUESTION", help="The question's id, or the start of it.")],
    value: Annotated[
        str | None, Argument(metavar="JSON", help="The answer. Also @FILE, or - for standard input.")
    ] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="The answer as plain text.")] = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> Code:
    """Answer the graph's own interrupt(). Any answer passes a breakpoint."""
    # Nothing is guessed: `False` or `no`, taken as text, would count as true in the graph.
    if (value is None) == (text is None):
        raise InvalidInput("Give the answer either as JSON, such as true, or with --text.")
    reply = text if value is None else given.parse(value, "The answer", "For plain text, use --text.")

    return _move("question", id, lambda app, id, by: app.answer(id, reply, by=by), db, config, tenant, as_json)


class Finding(StrEnum):
    APPLIED = "applied"
    NEVER_APPLIED = "never-applied"
    DECLINED = "declined"


def resolve(
    id: Annotated[str, Argument(metavar="EFFECT", help="The effect's id, or the start of it.")],
    finding: Annotated[
        Finding,
        Argument(
            metavar="OUTCOME",
            help="applied: it happened. never-applied: it did not, so send it. declined: it did not, and must not.",
        ),
    ],
    result: Annotated[
        str | None, _json_option("--result", "With applied: what the effect would have returned.")
    ] = None,
    reason: Reason = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> Code:
    """Say what became of an effect whose outcome is unknown."""
    if (finding == Finding.APPLIED) != (result is not None):
        raise InvalidInput("`applied` needs --result (null, if the effect returns nothing). No other outcome takes it.")
    outcomes: dict[Finding, Applied[Any] | NeverApplied | Declined] = {
        Finding.APPLIED: Applied(given.parse(result, "--result", """Text needs its quotes: --result '"sent"'.""")),
        Finding.NEVER_APPLIED: NeverApplied(),
        Finding.DECLINED: Declined(reason or "A person found that this was not done, and it will not be."),
    }

    return _move(
        "effect",
        id,
        lambda app, id, by: app.resolve(id, outcomes[finding], by=by, reason=reason),
        db,
        config,
        tenant,
        as_json,
    )


def cancel(id: RunId, db: Db = None, config: Config = None, tenant: Tenant = "default", as_json: Json = False) -> None:
    """End a run and free its thread. Nothing is undone."""
    from counterfoil.cli import driving
    from counterfoil.cli.workspace import Workspace

    place = Workspace(db, config, tenant)
    it = place.find("run", id)
    with place.app(graphs=False) as app:  # It has to work when the project's code is what is broken.
        cancelled = app.cancel(it.id, by=place.by)
    driving.report(place, cancelled, as_json=as_json)


def retry(id: RunId, db: Db = None, config: Config = None, tenant: Tenant = "default", as_json: Json = False) -> Code:
    """Carry a failed run on from its last checkpoint."""
    return _move("run", id, lambda app, id, by: app.retry(id, by=by), db, config, tenant, as_json)


def recover(db: Db = None, config: Config = None, as_json: Json = False) -> None:
    """Carry on queued and orphaned runs, in every tenant."""
    from counterfoil.cli import display, documents, progress, terminal
    from counterfoil.cli.workspace import Workspace

    place, moved = Workspace(db, config), []
    if not place.is_new_project:
        with progress.showing("Recovering"), place.app(graphs=True) as app:
            moved = app.recover()
    if as_json:
        documents.emit([documents.with_output(run) for run in moved])
        return
    for run in moved:
        display.outcome(run, partial(place.command, tenant=run.tenant))
        terminal.line()
    terminal.line(f"Carried on {len(moved)} run{'' if len(moved) == 1 else 's'}.")
    if place.project is None:
        terminal.line("There is no langgraph.json here, so no graph could be run. Name one with --config.")


def fork(
    thread: Thread,
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="An id from `history`, or the start of it.")],
    update: Annotated[str | None, _json_option("--update", "A change to the state.")] = None,
    as_node: Annotated[
        str | None, Option("--as-node", metavar="NODE", help="Apply the update as if this node had written it.")
    ] = None,
    db: Db = None,
    config: Config = None,
    tenant: Tenant = "default",
    as_json: Json = False,
) -> Code:
    """Run a thread on from an earlier checkpoint. No effect is undone."""
    change = given.parse(update, "--update")

    from counterfoil.cli import driving
    from counterfoil.cli.workspace import Workspace
    from counterfoil.runtime import prefixes

    place = Workspace(db, config, tenant)
    place.required_project()
    it = place.thread(thread)
    base = place.read(lambda tx: prefixes.checkpoint(tx, it, checkpoint, place.by))
    return driving.drive(
        place,
        lambda app: app.fork(it.name, base, update=change, as_node=as_node, by=place.by),
        it.name,
        as_json=as_json,
    )
