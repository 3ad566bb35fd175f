"""Moving a run while showing how it goes, and then reporting where it stopped."""

from collections.abc import Callable

from counterfoil.cli import display, documents, exits, progress
from counterfoil.cli.workspace import Workspace
from counterfoil.core.run import Run
from counterfoil.runtime import prefixes
from counterfoil.runtime.blocking import App
from counterfoil.store import events
from counterfoil.store.transaction import Tx


def drive(
    place: Workspace, move: Callable[[App], Run], thread: str | None, *, as_json: bool, create: bool = False
) -> exits.Code:
    def last_event(tx: Tx) -> str | None:
        row = prefixes.thread(tx, thread, place.by) if thread else None
        found = events.after(tx, row.id, row.event_seq - 1) if row else []
        return f"{found[-1].kind} {display.detail(found[-1])}".strip() if found else None

    with progress.showing("Loading the project") as shown, place.app(graphs=True, create=create) as app:
        shown.doing, shown.latest = "Running", lambda: place.read(last_event)
        try:
            run = move(app)
        except KeyboardInterrupt:
            shown.doing = "Stopping once what is being sent is on record"
            raise
    report(place, run, as_json=as_json)
    return exits.of_run(run.status)


def report(place: Workspace, run: Run, *, as_json: bool) -> None:
    if as_json:
        documents.emit(documents.with_output(run))
    else:
        display.outcome(run, place.command)
