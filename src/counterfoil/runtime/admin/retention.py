"""Deleting idle threads, pruning old checkpoints and removing old runs, a little at a time beside live traffic.

Each batch locks its thread. One that takes state gives up unless the thread is at rest and as it was found. One that
takes runs chooses them under that lock, and comes last, since a run stays for as long as its checkpoints do.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

from counterfoil.core import faults
from counterfoil.core.errors import CounterfoilError, Unavailable
from counterfoil.core.principal import Principal
from counterfoil.graph.checkpoint import pruning
from counterfoil.graph.checkpoint.pruning import Stub
from counterfoil.runtime.environment import Retention
from counterfoil.store.admin import old_runs, remove_runs, retention
from counterfoil.store.admin.old_runs import Batch, Foreseen
from counterfoil.store.admin.retention import CheckpointOutline, IdleThread
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import threads

log = logging.getLogger("counterfoil")

T = TypeVar("T")

# Checkpoints or blobs in one transaction: a few milliseconds, for which SQLite's other writers wait.
_BATCH = 100
# A sweep begins on no further thread after this long, since approvals and lookups wait for it.
_SWEEP_SECONDS = 0.5
# A thread in use is pruned this often, and not after each run.
_REST_SECONDS = 60.0
_BY = "retention"


@dataclass
class Removed:
    deleted_threads: int = 0
    pruned_threads: int = 0
    pruned_checkpoints: int = 0
    removed_runs: int = 0
    removed_effects: int = 0
    removed_events: int = 0
    needed_runs: int = 0
    """Those that are old enough, but have to stay."""


def sweep(db: Database, rules: Retention) -> None:
    _sweep_threads(db, rules)
    if rules.keep_runs:
        _sweep_runs(db, rules.keep_runs)


def _sweep_runs(db: Database, seconds: float) -> None:
    deadline, due = time.monotonic() + _SWEEP_SECONDS, db.read(lambda tx: old_runs.due(tx, tx.now - seconds))
    groups = [due[at : at + old_runs.THREADS] for at in range(0, len(due), old_runs.THREADS)]
    while groups:
        ids = groups.pop(0)
        try:
            for _ in _remove_runs(db, ids, seconds):
                if time.monotonic() > deadline:
                    return
        except Unavailable:
            raise
        except Exception:
            if len(ids) > 1:  # Find the one that is to blame, so that it holds up no other.
                groups[:0] = [[id] for id in ids]
                continue
            log.exception("Could not remove the old runs of the thread numbered %s. It is tried later.", *ids)
            db.write(partial(remove_runs.look_again, thread_id=ids[0], seconds=seconds))


def _remove_runs(
    db: Database, ids: list[int], seconds: float, foreseen: Foreseen | None = None
) -> Iterator[list[Batch]]:
    """Remove threads' old runs and events, and yield what each transaction took. With `foreseen`, only find them."""

    def work(tx: Tx) -> list[Batch]:
        if foreseen is None:
            return remove_runs.remove_next(tx, cursors, seconds)
        return old_runs.next_batches(tx, cursors, tx.now - seconds, foreseen)

    cursors = dict.fromkeys(ids, 0)
    while cursors:
        yield (batches := _paced(db, work) if foreseen is None else db.read(work))
        unfinished = (it for it in batches if it.has_more)
        cursors = {it.thread.id: it.events[-1].seq if it.events else cursors[it.thread.id] for it in unfinished}


def _remove_all_runs(db: Database, seconds: float, removed: Removed, foreseen: Foreseen | None) -> None:
    before, below = db.read(lambda tx: tx.now) - seconds, 2**63
    while page := db.read(partial(old_runs.page, before=before, below=below)):
        runs, effects = set[str](), set[str]()  # A dry run meets a run in each batch that has events of it.
        for batch in chain.from_iterable(_remove_runs(db, page, seconds, foreseen)):
            runs |= {run.id for run in batch.runs}
            effects |= {effect.id for effect in batch.effects}
            removed.removed_events += len(batch.events)
        removed.removed_runs += len(runs)
        removed.removed_effects += len(effects)
        below = page[-1]
    left = db.read(partial(old_runs.count, before=before))
    removed.needed_runs = left if foreseen is None else max(left - removed.removed_runs, 0)


def _sweep_threads(db: Database, rules: Retention) -> None:
    def due(tx: Tx) -> tuple[dict[int, IdleThread], float]:
        found = retention.expired(tx)
        found += retention.too_old(tx, rules.keep_threads) if rules.keep_threads else ()
        found += retention.maybe_too_long(tx, rules.keep_checkpoints, _REST_SECONDS) if rules.keep_checkpoints else ()
        return {thread.id: thread for thread in found}, tx.now

    deadline, (found, now) = time.monotonic() + _SWEEP_SECONDS, db.read(due)
    passed: list[tuple[IdleThread, int]] = []
    for thread in found.values():
        if time.monotonic() > deadline:
            break
        is_old = _is_old(thread, rules, now)
        if thread.is_live or not (is_old or _may_be_long(thread, rules)):
            passed.append((thread, thread.checkpoint_seq))
            continue
        try:
            _apply(db, thread, rules, is_old, Removed())
        except CounterfoilError:
            raise
        except Exception:
            if (latest := db.read(partial(retention.idle_thread, thread_id=thread.id))) == thread:
                log.exception("Could not prune the thread numbered %s. It is left until it changes.", thread.id)
                passed.append((latest, 0))

    def note_passed(tx: Tx) -> None:
        for it in sorted(passed, key=lambda it: it[0].id):
            retention.note_seen(tx, *it)

    if passed:
        db.write(note_passed)


def apply_to_all(db: Database, rules: Retention, *, dry_run: bool) -> Removed:
    removed, after, foreseen = Removed(), 0, Foreseen() if dry_run else None

    def read(tx: Tx) -> tuple[Sequence[IdleThread], float]:
        return retention.page(tx, after, rules.keep_threads, rules.keep_checkpoints), tx.now

    while (found := db.read(read))[0]:
        page, now = found
        for thread in page:
            if not thread.is_live:
                _apply(db, thread, rules, _is_old(thread, rules, now), removed, foreseen)
        after = page[-1].id
    if rules.keep_runs:
        _remove_all_runs(db, rules.keep_runs, removed, foreseen)
    return removed


def keep_latest(db: Database, thread_id: int) -> bool:
    """Prune a thread to its latest checkpoint. Return False if the thread is not at rest."""
    thread = db.read(partial(retention.idle_thread, thread_id=thread_id))
    return thread is not None and not thread.is_live and _prune(db, thread, 1, Removed()) is not None


def _is_old(thread: IdleThread, rules: Retention, now: float) -> bool:
    limits = thread.ttl, None if thread.has_cron else rules.keep_threads  # Its cron would be deleted with it.
    return any(limit is not None and thread.updated_at <= now - limit for limit in limits)


def _may_be_long(thread: IdleThread, rules: Retention) -> bool:
    return rules.keep_checkpoints is not None and thread.checkpoint_seq > rules.keep_checkpoints


def _apply(
    db: Database, thread: IdleThread, rules: Retention, is_old: bool, removed: Removed, foreseen: Foreseen | None = None
) -> None:
    """Delete or prune a thread. With `foreseen`, only note there what would go."""
    if is_old:
        removed.deleted_threads += foreseen is not None or _delete(db, thread)
        if foreseen is not None:
            foreseen.deleted.add(thread.id)
    elif rules.keep_checkpoints and _may_be_long(thread, rules):
        _prune(db, thread, rules.keep_checkpoints, removed, foreseen)


def _delete(db: Database, thread: IdleThread) -> bool:
    # A long one is pruned first, so that no transaction is large and it is whole until it is gone.
    batches = _prune(db, thread, 1, Removed()) if thread.checkpoint_seq > _BATCH else 0

    def delete(tx: Tx, batches: int) -> bool:
        if is_untouched := retention.lock_if_untouched(tx, thread, batches):
            threads.delete(tx, thread.id, Principal(_BY, thread.tenant))
        return is_untouched

    return batches is not None and _paced(db, partial(delete, batches=batches))


def _prune(
    db: Database, thread: IdleThread, keep: int, removed: Removed, foreseen: Foreseen | None = None
) -> int | None:
    """Prune a thread to `keep` checkpoints. Return the number of batches, or None if it was put to use meanwhile."""
    try:
        plan = pruning.plan(db, thread, keep)
    except KeyError:  # A row has gone since it was listed: another process is at the same work.
        if db.read(partial(retention.idle_thread, thread_id=thread.id)) == thread:
            raise
        return None

    def run(tx: Tx, number: int, work: Callable[[Tx], None]) -> bool:
        if may := retention.begin_batch(tx, thread, number):
            work(tx)
        return may

    batches = [] if foreseen else list(_batches(thread.id, plan))
    if not all(_paced(db, partial(run, number=number, work=work)) for number, work in enumerate(batches)):
        return None
    if foreseen is None:
        db.write(partial(retention.note_seen, seen=thread, kept=plan.kept))
    else:
        going = {row.id for row, _ in plan.checkpoints}
        foreseen.authors[thread.id] = db.read(partial(old_runs.authors_but_for, thread_id=thread.id, ids=going))
    count = sum(not row.is_stub for row, _ in plan.checkpoints)
    removed.pruned_threads += bool(count)
    removed.pruned_checkpoints += count
    return len(batches)


def _batches(thread_id: int, plan: pruning.Plan) -> Iterator[Callable[[Tx], None]]:
    def remove(tx: Tx, some: Sequence[tuple[CheckpointOutline, Stub | None]]) -> None:
        retention.drop(tx, thread_id, [row for row, stub in some if stub is None])
        for row, stub in some:
            if stub is not None:
                retention.reduce_to_stub(tx, thread_id, row, stub.body, stub.channels)

    for at in range(0, len(plan.checkpoints), _BATCH):
        yield partial(remove, some=plan.checkpoints[at : at + _BATCH])
    for at in range(0, len(plan.blobs), _BATCH):
        yield partial(retention.drop_blobs, thread_id=thread_id, keys=plan.blobs[at : at + _BATCH])


def _paced(db: Database, work: Callable[[Tx], T]) -> T:
    """Write, then pause. SQLite's lock has no queue, so other writers get a turn only while it is left free."""
    began = time.monotonic()
    done = db.write(work)
    faults.reach("prune.committed")
    time.sleep(min(time.monotonic() - began, _SWEEP_SECONDS) if db.path else 0)
    return done
