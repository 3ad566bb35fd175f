"""The `db` commands that back up, restore, check, migrate and copy a database."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from counterfoil.cli.backends.base import DB
from counterfoil.cli.exits import Code, if_interrupted
from counterfoil.cli.options import Json, OnDatabase
from counterfoil.cli.output import documents, spinner, terminal
from counterfoil.cli.output.wording import counted
from counterfoil.core.errors import InvalidInput

if TYPE_CHECKING:
    from counterfoil.store.schema import CronRecord


def backup(
    file: Annotated[Path, Argument(metavar="FILE", help="Where to write it. It must not exist yet.")],
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Write one moment of the database to a file. Servers can keep running."""
    from counterfoil.core.values import moment
    from counterfoil.store.admin import backups

    space = scope.workspace()
    with working("Backing up", "No backup was made.") as report:
        manifest = backups.take(space.url, file, report)
    rows, taken_at = sum(count for count, _ in manifest.sums.values()), moment(manifest.taken_at)
    if as_json:
        documents.emit({"file": str(file), "taken_at": documents.plain(taken_at), "rows": rows})
    else:
        terminal.line(f"Backed up {space.address} as of {terminal.when(taken_at)} to {file} ({counted(rows, 'row')}).")


def restore(
    file: Annotated[Path | None, Argument(metavar="FILE", help="What `db backup` wrote.")] = None,
    in_place: Annotated[
        bool, Option("--in-place", help="In place of FILE: the database was brought back by a snapshot or a dump.")
    ] = False,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Fill an empty database from a backup. What may have been sent since is not sent again unchecked."""
    if in_place == (file is not None):
        raise InvalidInput("Name a backup's file or, for a database that you brought back yourself, pass --in-place.")
    from counterfoil.core.values import moment
    from counterfoil.store.admin import restore as restoring

    space = scope.workspace()
    space.require_named_or_project()
    with working("Restoring", "Nothing was restored.") as report:
        if file is None:
            done = restoring.restore_in_place(space.url, _next_time, report)
        else:
            done = restoring.restore(file, space.url, _next_time, report)
    if as_json:
        documents.emit({**asdict(done), "as_of": documents.plain(moment(done.as_of))})
        return
    when = terminal.when(moment(done.as_of))
    terminal.line(f"Restored {space.address} as of {when}, with {counted(done.threads, 'thread')}.")
    if "--db" in space.suggest.options:
        terminal.line(f"Point ${DB} at it, or give the same --db to every command and server from now on.")
    terminal.line(
        "It has forgotten whatever was sent after that. Until you run `counterfoil db reconciled`, a key that the "
        "ledger lacks is looked up first, or needs an operator."
    )
    notes = {
        f"{counted(done.unfinished_runs + done.held_requests, 'unfinished run')} may have gone on. Each effect that "
        "they reach is unknown until it is looked up or resolved.": done.unfinished_runs + done.held_requests,
        f"Unknown now: {counted(done.unknown_effects, 'effect')}. Start the server or run `counterfoil recover`, "
        "then see `counterfoil effects --status unknown`.": done.unknown_effects,
        f"Times that have passed were skipped for {counted(done.skipped_crons, 'cron')}.": done.skipped_crons,
        f"Suspended: {counted(done.active_keys, 'API key')}, since any may have been revoked after that. Revoke those "
        "again, then run `counterfoil keys reinstate --all`.": done.active_keys,
    }
    for note in filter(notes.get, notes):
        terminal.line(note)


def reconciled(scope: OnDatabase, as_json: Json = False) -> None:
    """Declare that nothing which a restore forgot will be asked for again. New keys are then sent unchecked."""
    from counterfoil.store.effects import gaps

    space = scope.database()
    with space.database() as database:
        gap = database.write(gaps.reconcile)
    if as_json:
        documents.emit({"gap": gap and documents.plain(gap.document())})
    elif gap is None:
        terminal.line(f"{space.address} has no open gap.")
    else:
        since, until = map(terminal.when, gap.document().values())
        terminal.line(f"Closed the gap from {since} to {until} in {space.address}.")
        terminal.line("New keys are sent unchecked again. Calls that are already in doubt stay so.")


def _next_time(cron: "CronRecord", after: float) -> float | None:
    from counterfoil.server.background.cron_schedule import next_time

    return next_time(cron.schedule, cron.timezone, after, cron.end_at)


def check(scope: OnDatabase, as_json: Json = False) -> Code:
    """Look for damage in a database or a backup, and change nothing. Exits with 1 if there is any."""
    space = scope.workspace()
    from counterfoil.graph.checkpoint import integrity
    from counterfoil.store.admin import check as checking

    with working("Checking", "") as report:
        findings = checking.examine(space.url, {"checkpoints": integrity.missing_values}, report)
    failed, skipped = ([it.check for it in findings if it.status == status] for status in ("failed", "skipped"))
    if as_json:
        documents.emit({"ok": not failed, "checks": [asdict(it) for it in findings]})
    else:
        for finding in findings:
            terminal.line(f"{finding.check:12}", terminal.status(finding.status))
            for detail in finding.details:
                terminal.line(f"  {detail}")
        verdict = (
            f"failed {counted(len(failed), 'check')}" if failed else "passed every check" + " that ran" * bool(skipped)
        )
        terminal.line(f"{space.address} {verdict}.")
    return Code.FAILED if failed else Code.DONE


def migrate(scope: OnDatabase, as_json: Json = False) -> None:
    """Bring the schema up to this release's, creating it if need be. Opening a database does that too."""
    from counterfoil.store import migrations
    from counterfoil.store.db import probe

    space = scope.workspace()
    space.require_named_or_project()
    with working("Migrating", "Nothing was changed."):
        before, after = probe.migrate(space.url), migrations.REVISIONS[-1]
    if as_json:
        documents.emit({"before": before, "schema": after})
    elif before == after:
        terminal.line(f"{space.address} is up to date, with the schema {after}.")
    else:
        terminal.line(f"{'Migrated' if before else 'Created'} {space.address}, with the schema {after}.")


def copy(
    target: Annotated[str, Argument(metavar="URL", help="An empty PostgreSQL database.")],
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Move a SQLite database to PostgreSQL, with its paused runs. The file cannot be used afterwards."""
    from counterfoil.store.admin import copy_database, sessions
    from counterfoil.store.db import engines

    space, url = scope.workspace(), engines.parse(target)
    with working("Copying", "The same command carries on.") as report:
        done = copy_database.move(space.url, url, report)
    if as_json:
        documents.emit(asdict(done))
        return
    content = f"{counted(done.threads, 'thread')} and {counted(done.unfinished_runs, 'unfinished run')}"
    terminal.line(f"Moved {space.address} to {sessions.name_of(url)}, with {content}.")
    terminal.line("Point $COUNTERFOIL_DB there. The file can no longer be opened, so that no run pays in both.")


@contextmanager
def working(doing: str, advice: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner, and yield a function to call with each step. `advice` is shown after Ctrl-C."""
    with if_interrupted(advice), spinner.showing(doing) as shown:

        def report(step: str) -> None:
            shown.latest = lambda: step

        yield report
