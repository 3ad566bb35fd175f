"""What a run has standing, and the list that each call of `undo()` keeps of it."""

from collections.abc import Collection

from sqlalchemy import and_, bindparam, or_, select

from counterfoil.core.action import Site
from counterfoil.core.effect import HOLDS_KEY
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import (
    EffectRecord,
    RunRecord,
    UndoListRecord,
    calls,
    effects,
    runs,
    status_in,
    undo_lists,
)

_STANDING = (
    select(effects)
    .where(status_in(effects, HOLDS_KEY), effects.c.undoes.is_(None))
    .order_by(effects.c.sent_at.desc(), effects.c.created_at.desc(), effects.c.id)
)
_OF_THREAD = select(undo_lists).where(undo_lists.c.thread_id == bindparam("thread_id"))
_AT_SITE = _OF_THREAD.where(undo_lists.c.scope == bindparam("scope"), undo_lists.c.call == bindparam("call"))


def standing(tx: Tx, run: RunRecord, branch: str | None = None) -> list[EffectRecord]:
    """Return what a run sent or inherited, and has happened or may have, newest first.

    A fork inherits what was sent before its checkpoint, and what it was given again of the rest. With `branch`, the
    path of a task, only the work under that counts.
    """
    inherited = run.forked_from or {}
    sent = [effects.c.run_id == run.id]
    sent += [and_(effects.c.run_id == id, effects.c.checkpoint_seq < seq) for id, seq in inherited.items()]
    where = or_(*sent)
    given = select(calls.c.effect_id).where(calls.c.run_id == run.id, ~calls.c.conflict)
    if branch is not None:
        where &= effects.c.path.startswith(branch, autoescape=True)
        given = given.where(calls.c.path.startswith(branch, autoescape=True))
    if inherited:
        where |= and_(effects.c.run_id.in_(inherited), effects.c.id.in_(given))
    return tx.records(EffectRecord, _STANDING.where(where))


def at_site(tx: Tx, run: RunRecord, site: Site, call: str, names: Collection[str], branch: str | None) -> list[str]:
    """Return the ids of the effects that a call of `undo()` reverses. Its first arrival decides which they are."""
    key = {"thread_id": run.thread_id, "scope": site.scope, "call": call}
    if (stored := tx.record(UndoListRecord, _AT_SITE, **key)) is not None:
        return stored.effect_ids
    ids = [row.id for row in standing(tx, run, branch) if not names or row.name in names]
    tx.append(undo_lists, [{**key, "path": site.path, "effect_ids": ids}])
    tx.change(runs, run.id, has_undone=True)
    return ids
