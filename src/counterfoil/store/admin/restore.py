"""Making a database from a backup, and putting in doubt whatever may have been done since that was taken.

Both happen in one transaction, so no database ever holds a backup's rows without the doubt.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, ColumnElement, Connection, exists, func, or_, select

from counterfoil.core.effect import OPEN, EffectStatus
from counterfoil.core.run import LIVE, RunStatus
from counterfoil.core.sdk_run import SdkRunStatus
from counterfoil.store import migrations
from counterfoil.store.admin import backups, copy_rows, sessions
from counterfoil.store.admin.copy_rows import Report
from counterfoil.store.db import dump_detection, engines, sqlite_file
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import after_restore, gaps, ledger
from counterfoil.store.migrations import Mark
from counterfoil.store.resources import api_keys, console_sessions
from counterfoil.store.runs import runs as run_store
from counterfoil.store.schema import CronRecord, RunRecord, crons, effects, filled, legs, runs, status_in, threads

NextTime = Callable[[CronRecord, float], float | None]
"""Returns when a cron first fires after a given time."""

# A process that outlived the old database holds a later epoch than the backup knows. It must never come round again.
_EPOCHS = 1 << 32
# Not only live ones: a thread's last run can be retried if it failed, and carried on if it was cancelled.
_IS_UNFINISHED = or_(
    status_in(runs, LIVE),
    (runs.c.status != RunStatus.SUCCEEDED)
    & exists().where(threads.c.id == runs.c.thread_id, threads.c.last_run_id == runs.c.id),
)


@dataclass(frozen=True)
class Restored:
    as_of: float
    threads: int
    unfinished_runs: int
    held_requests: int
    unknown_effects: int
    skipped_crons: int
    active_keys: int
    """The API keys that were active in the backup, and are now suspended."""


def restore(file: Path, url: URL, next_time: NextTime, report: Report) -> Restored:
    with backups.opened(file) as (backup, manifest):
        with sessions.decrypting(backup):  # Better to hear of a missing key now than after the copying.
            pass
        with sessions.connected(url, "rwc") as target:
            sessions.take_alone(target)
            with sessions.writing(target):
                copy_rows.make_room(target)
                manifest.require_match(copy_rows.transfer(backup, target, report), file)
                migrations.set_mark(target, Mark(migrations.REVISIONS[-1]))
                return _put_in_doubt(target, manifest.taken_at, next_time, report)


def restore_in_place(url: URL, next_time: NextTime, report: Report) -> Restored:
    """Treat as restored a database that was brought back some other way, as from a snapshot or a dump."""
    with sessions.connected(url) as target:
        sessions.take_alone(target)
        with sessions.writing(target):
            sessions.required_mark(target)
            migrations.upgrade(Tx(target))
            if engines.path_of(url) is None:
                sessions.require_no_workers(target)
            restored = _put_in_doubt(target, copy_rows.last_change(target), next_time, report)
    if path := engines.path_of(url):
        sqlite_file.accept_as_current(path)
    return restored


def _put_in_doubt(target: Connection, as_of: float, next_time: NextTime, report: Report) -> Restored:
    def count(*where: ColumnElement[bool]) -> int:
        return target.scalar(select(func.count()).where(*where)) or 0

    with sessions.decrypting(target) as first:
        now, encryption = first.now, first.encryption
        copy_rows.release_holds(target)
        dump_detection.accept_as_current(first)
        gaps.open_gap(first, gaps.Gap(as_of, now))
        api_keys.suspend_all(first)
        console_sessions.end_all(first)
        target.execute(threads.update().values(epoch=threads.c.epoch + _EPOCHS))
        is_held = status_in(legs, [SdkRunStatus.HELD])
        for table, where in ((runs, _IS_UNFINISHED), (legs, is_held)):
            # After a second restore, what the first one forgot is still forgotten.
            gap = {"forgot_from": func.coalesce(table.c.forgot_from, as_of), "forgot_until": now}
            target.execute(table.update().where(where).values(gap))
        report("unfinished runs")
        of_open_effects = runs.c.id.in_(select(effects.c.run_id).where(status_in(effects, OPEN)))
        affected = select(runs.c.id, _IS_UNFINISHED).where(or_(status_in(runs, LIVE), of_open_effects))
        for run_id, is_unfinished in target.execute(affected.order_by(runs.c.created_at)).all():
            tx = Tx(target, encryption)
            _doubt_run(tx, run_store.get(tx, run_id), now, is_unfinished)
            tx.finish()
        missed = first.records(CronRecord, select(crons).where(crons.c.next_at <= now))
        for cron in missed:  # It may have fired at each of those times.
            first.change(crons, cron.id, next_at=next_time(cron, now))
        report("committing")
        return Restored(
            as_of,
            threads=count(threads.c.deleted_at.is_(None)),
            unfinished_runs=count(status_in(runs, LIVE)),
            held_requests=count(is_held),
            unknown_effects=count(status_in(effects, [EffectStatus.UNKNOWN])),
            skipped_crons=len(missed),
            active_keys=sum(api_keys.status(first, it) == "suspended" for it in api_keys.listing(first, None)),
        )


def _doubt_run(tx: Tx, run: RunRecord, now: float, is_unfinished: bool) -> None:
    if run.status in LIVE:
        tx.emit(run.thread_id, run.id, "database.restored")
    unsettled = ledger.unsettled(tx, run.id)
    for effect in unsettled:
        if effect.status == EffectStatus.PROPOSED:
            after_restore.presume_proposal(tx, filled(gaps.of_run(run)), effect)
        elif is_unfinished or effect.status == EffectStatus.STARTED:  # Only an unfinished run could send it again.
            ledger.presume_sent(tx, effect, now, gaps.RESTORED)
    if unsettled:  # Only the graph can tell what each effect's code allows, and clients must see what it waits for now.
        run_store.wake_if_waiting(tx, run.thread_id, run.id)
