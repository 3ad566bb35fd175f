"""The inbox's items for effects that should have been undone, and still stand.

Each is a wait for the original, under the run that last tried. It holds up no run, and outlasts its own.
"""

from counterfoil.core.errors import Problem
from counterfoil.core.notice import Notice, NoticeKind
from counterfoil.core.run import WaitKind
from counterfoil.store import schema
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, waits
from counterfoil.store.streams import outbox


def add(tx: Tx, original_id: str, run_id: str, why: Problem) -> None:
    """Put an effect in the inbox, in the place of any earlier item for it."""
    run, original = runs.get(tx, run_id), tx.get(schema.effects, original_id, lock=True)
    if original.ending is None and original.undone_by is None:
        remove(tx, original.id)
        waits.add(tx, WaitKind.STUCK_UNDO, original, run=run)
        tx.change(schema.runs, run.id, has_undone=True)
        about = {"effect": original.id, "name": original.name, "code": why.code}
        tx.emit(run.thread_id, run.id, "undo.stuck", **about, message=why.message)
        notice = Notice(NoticeKind.STUCK, original.id, run.tenant)
        outbox.announce(tx, "undo.stuck", run.thread_id, run.id, notice, **about)


def remove(tx: Tx, original_id: str) -> bool:
    """Take an effect out of the inbox. Return whether it was there."""
    return bool(tx.count_changed(schema.waits.delete().filter_by(subject_id=original_id, kind=WaitKind.STUCK_UNDO)))
