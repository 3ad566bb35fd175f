"""`counterfoil prune`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from counterfoil.cli.exits import if_interrupted
from counterfoil.cli.options import Json, OnDatabase
from counterfoil.cli.output import documents, terminal
from counterfoil.core.errors import InvalidInput


def prune(
    keep_threads: Annotated[
        str | None,
        Option(metavar="DURATION", help="Delete threads idle for this long. By default $COUNTERFOIL_KEEP_THREADS."),
    ] = None,
    keep_checkpoints: Annotated[
        int | None,
        Option(metavar="N", help="Keep each thread's newest N checkpoints. By default $COUNTERFOIL_KEEP_CHECKPOINTS."),
    ] = None,
    keep_runs: Annotated[
        str | None,
        Option(
            metavar="DURATION",
            help="Remove runs that ended this long ago, events and audit too. By default $COUNTERFOIL_KEEP_RUNS.",
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count what would go.")] = False,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Delete idle threads, old checkpoints and old runs, in every tenant of a database."""
    space = scope.database()
    from counterfoil.runtime.admin import retention
    from counterfoil.runtime.environment import Retention

    rules = Retention.from_environment(
        keep_threads=keep_threads, keep_checkpoints=keep_checkpoints, keep_runs=keep_runs
    )
    if not (rules.keep_threads or rules.keep_checkpoints or rules.keep_runs):
        raise InvalidInput("Say what to keep, such as --keep-threads 90d, --keep-checkpoints 50 or --keep-runs 400d.")
    with space.database() as database, if_interrupted("Every thread is whole. Run it again to go on."):
        removed = retention.apply_to_all(database, rules, dry_run=dry_run)
    if as_json:
        documents.emit({**asdict(removed), "dry_run": dry_run})
        return
    terminal.line(f"Dry run on {space.address}. Nothing was changed." if dry_run else f"Pruned {space.address}.")
    terminal.line(f"Threads {'to delete' if dry_run else 'deleted'}: {removed.deleted_threads:,}")
    terminal.line(f"Threads {'to prune' if dry_run else 'pruned'}: {removed.pruned_threads:,}")
    terminal.line(f"Checkpoints {'to remove' if dry_run else 'removed'} from those: {removed.pruned_checkpoints:,}")
    if rules.keep_runs:
        terminal.line(f"Runs {'to remove' if dry_run else 'removed'}: {removed.removed_runs:,}")
        terminal.line(f"Their effects, whose keys stay used: {removed.removed_effects:,}")
        terminal.line(f"Events {'to remove' if dry_run else 'removed'}: {removed.removed_events:,}")
    if removed.needed_runs:
        terminal.line(
            f"Old runs that stay: {removed.needed_runs:,}. A run stays while it is its thread's last, has a checkpoint "
            "or is unsettled, and so do those after it. See --keep-threads and --keep-checkpoints."
        )
