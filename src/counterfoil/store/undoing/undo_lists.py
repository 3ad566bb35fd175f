"""What a run has standing, and the list that each call of `undo()` keeps of it."""

from collections.abc import Collection, Sequence, Set
from itertools import accumulate

from sqlalchemy import ColumnElement, and_, bindparam, false, not_, or_, select

from counterfoil.core.action import Reach, Site
from counterfoil.core.effect import HOLDS_KEY
from counterfoil.core.errors import CounterfoilError
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import (
    EffectRecord,
    RunRecord,
    UndoListRecord,
    calls,
    effects,
    filled,
    runs,
    status_in,
    undo_lists,
)
from counterfoil.store.state import checkpoints

_STANDING = (
    select(effects)
    .where(status_in(effects, HOLDS_KEY), effects.c.undoes.is_(None))
    .order_by(effects.c.sent_at.desc(), effects.c.created_at.desc(), effects.c.id)
)
_OF_THREAD = select(undo_lists).where(undo_lists.c.thread_id == bindparam("thread_id"))
_AT_SITE = _OF_THREAD.where(undo_lists.c.scope == bindparam("scope"), undo_lists.c.call == bindparam("call"))
_CALLED_IN_SCOPE = (
    select(effects)
    .join_from(calls, effects)
    .where(calls.c.thread_id == bindparam("thread_id"), calls.c.scope == bindparam("scope"), ~calls.c.conflict)
)
_CALLED_IN_THREAD = (
    select(effects)
    .join_from(calls, effects)
    .where(calls.c.thread_id == bindparam("thread_id"), ~calls.c.conflict, status_in(effects, HOLDS_KEY))
)
_WHOLE_RUN = Reach()


def standing(tx: Tx, run: RunRecord, reach: Reach = _WHOLE_RUN) -> list[EffectRecord]:
    """Return what a run sent or inherited, and has happened or may have, newest first.

    A fork inherits what was sent before its checkpoint, and what it was given again of the rest.
    """
    inherited, own = run.forked_from or {}, effects.c.run_id == run.id
    for call in reach.tool_calls:
        is_inside = effects.c.path.startswith(call.path, autoescape=True)
        is_beside = false() if call.scope is None else (effects.c.path == call.path) & (effects.c.scope != call.scope)
        step = checkpoints.seq_of(tx, run.thread_id, call.checkpoint_id) or 0
        own &= or_(effects.c.checkpoint_seq < step, is_inside & not_(is_beside))
    where = or_(own, *(and_(effects.c.run_id == id, effects.c.checkpoint_seq < seq) for id, seq in inherited.items()))
    given = select(calls.c.effect_id).where(calls.c.run_id == run.id, ~calls.c.conflict)
    if reach.branch is not None:
        where &= effects.c.path.startswith(reach.branch, autoescape=True)
        given = given.where(calls.c.path.startswith(reach.branch, autoescape=True))
        if reach.redoes is not None:
            again = tx.all(select(*effects.c["id", "path"]).where(own, effects.c.id.in_(given)))
            where |= effects.c.id.in_([row.id for row in again if reach.redoes(row.path)])
    if inherited:
        where |= and_(effects.c.run_id.in_(inherited), effects.c.id.in_(given))
    return tx.records(EffectRecord, _STANDING.where(where))


def at_site(tx: Tx, run: RunRecord, site: Site, call: str, names: Collection[str], reach: Reach) -> UndoListRecord:
    """Return the effects that a call of `undo()` reverses. Its first arrival decides which they are."""
    if stored := tx.record(UndoListRecord, _AT_SITE, thread_id=run.thread_id, scope=site.scope, call=call):
        return stored
    rows = [row for row in standing(tx, run, reach) if not names or row.name in names]
    twinned = [it.path for it in reach.tool_calls if it.has_twin]
    if any(row.had_undo and not row.path.startswith(path) for path in twinned for row in rows):
        raise CounterfoilError(
            "undo() undid nothing: the model called this tool more than once in one message, so what was sent before "
            "may belong to the other call. Call each undo itself, with the key of this call's own effects.",
            code="cannot_undo",
        )
    return keep(tx, run, UndoListRecord(run.thread_id, site.scope, call, site.path, [row.id for row in rows]))


def keep(tx: Tx, run: RunRecord, listed: UndoListRecord) -> UndoListRecord:
    tx.append_if_absent(undo_lists, vars(listed) | {"run_id": run.id})
    tx.change(runs, run.id, has_undone=True)
    return listed


def of_thread(tx: Tx, thread_id: int) -> list[UndoListRecord]:
    return tx.records(UndoListRecord, _OF_THREAD, thread_id=thread_id)


def taken_from(tx: Tx, run: RunRecord, site: Site, given: Set[str]) -> EffectRecord | None:
    """Return an effect that the site's branch relies on, and that an `undo()` outside that branch has listed.

    `given` has those that the calling coroutine or thread relies on, since it shares its path with its siblings.
    """
    lists = of_thread(tx, run.thread_id)
    listed = {id for it in lists for id in it.effect_ids}
    relied_on: list[ColumnElement[bool]] = [effects.c.id.in_(ids)] if (ids := given & listed) else []
    for branch in {_apart_from(site.path, it.path) for it in lists}:
        if branch is not None and not any(it.path.startswith(branch) for it in lists):  # One that has undone knows.
            relied_on.append((effects.c.run_id == run.id) & effects.c.path.startswith(branch, autoescape=True))
    rows = tx.records(EffectRecord, select(effects).where(effects.c.had_undo, or_(*relied_on))) if relied_on else ()
    return next((row for row in rows if row.id in listed), None)


def _apart_from(path: str, other: str) -> str | None:
    """Return the path of the outermost task around `path` that is not around `other`. Only a task's part has an id."""
    paths = accumulate(path.split("|"), "{}|{}".format)
    return next((it for it in paths if ":" in it.rpartition("|")[2] and not other.startswith(it)), None)


def can_run_anew(tx: Tx, run: RunRecord, path: str, first_undo_at: float, undone: Collection[str]) -> bool:
    """Return whether the task at `path` may run its tasks and subgraphs anew, though they have called undos.

    Those would now take what was sent after them. And what it or an earlier step sent is not sent anew with them.
    Nor is what it has undone itself, whose old result would then answer the first call under that key.
    """
    later = (row for row in standing(tx, run, Reach(path)) if filled(row.sent_at) >= first_undo_at)
    are_sent_anew = all(tx.get(effects, id).path.startswith(f"{path}|") for id in undone)
    return are_sent_anew and not any(row.had_undo for row in later) and not _has_undone_below(tx, run, path)


def _has_undone_below(tx: Tx, run: RunRecord, path: str) -> bool:
    """Return whether the task at `path` has itself undone anything that its tasks and subgraphs sent."""
    original = effects.alias()
    undos = select(effects.c.id).join(original, original.c.id == effects.c.undoes)
    undos = undos.where(effects.c.run_id == run.id, effects.c.path == path, status_in(effects, HOLDS_KEY))
    return tx.first(undos.where(original.c.path.startswith(f"{path}|", autoescape=True)).limit(1)) is not None


def start_over(tx: Tx, lists: Sequence[UndoListRecord]) -> tuple[list[EffectRecord], bool]:
    """Forget these lists, and the calls that sent and undid what is on them, so that those calls are new again.

    Return what they have undone or are undoing, and whether it was forgotten. It is not if an original was sent by
    other work, or undone by a task below, since neither will run again.
    The new call waits for an undo that is still open.
    """
    undone, deletions, can_forget = [], [], True
    for it in lists:
        where = {"thread_id": it.thread_id, "scope": it.scope}
        called = {row.id: row for row in tx.records(EffectRecord, _CALLED_IN_SCOPE, **where)}
        undos = [row for row in called.values() if row.undoes in it.effect_ids and row.status in HOLDS_KEY]
        is_below = calls.c.path.startswith(f"{it.path}|", autoescape=True) & effects.c.undoes.in_(it.effect_ids)
        below = tx.records(EffectRecord, _CALLED_IN_THREAD.where(is_below), thread_id=it.thread_id)
        undone += [tx.get(effects, filled(row.undoes)) for row in (*undos, *below)]
        can_forget &= not below and all(row.undoes in called for row in undos)
        pairs = [id for row in undos for id in (row.id, row.undoes)]
        deletions.append(calls.delete().filter_by(**where).where(calls.c.effect_id.in_(pairs)))
        deletions.append(undo_lists.delete().filter_by(**where, call=it.call))
    for deletion in deletions if can_forget else ():
        tx.execute(deletion)
    return undone, can_forget
