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
    dry_run: Annotated[bool, Option("--dry-run", help="Only count what would go.")] = False,
    *,
    scope: OnDatabase,
    as_json: Json = False,
) -> None:
    """Delete idle threads and old checkpoints, in every tenant of a database."""
    space = scope.database()
    from counterfoil.runtime.admin import retention
    from counterfoil.runtime.environment import Retention

    rules = Retention.from_environment(keep_threads=keep_threads, keep_checkpoints=keep_checkpoints)
    if rules.keep_threads is None and rules.keep_checkpoints is None:
        raise InvalidInput("Say what to keep, such as --keep-threads 90d or --keep-checkpoints 50.")
    with space.database() as database, if_interrupted("Every thread is whole. Run it again to go on."):
        removed = retention.apply_to_all(database, rules, dry_run=dry_run)
    if as_json:
        documents.emit({**asdict(removed), "dry_run": dry_run})
        return
    terminal.line(f"Dry run on {space.address}. Nothing was changed." if dry_run else f"Pruned {space.address}.")
    terminal.line(f"Threads {'to delete' if dry_run else 'deleted'}: {removed.deleted_threads:,}")
    terminal.line(f"Threads {'to prune' if dry_run else 'pruned'}: {removed.pruned_threads:,}")
    terminal.line(f"Checkpoints {'to remove' if dry_run else 'removed'} from those: {removed.pruned_checkpoints:,}")
