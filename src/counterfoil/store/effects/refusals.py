"""Finding the earlier refusals of a call: those that make it need an approval, end its run, or already answer it."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import bindparam, func, select

from counterfoil.core import likeness, limits
from counterfoil.core.effect import EffectStatus, Ending
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects.calls import RecordedCall, facts_of
from counterfoil.store.effects.history import History
from counterfoil.store.schema import EffectRecord, RunRecord, effects, runs, status_in

_KEYLESS = (effects.c.name == bindparam("name"), effects.c.key.is_(None))
_REFUSED = (
    select(effects)
    .join(runs)
    .where(runs.c.lineage == bindparam("lineage"), *_KEYLESS)
    .where(status_in(effects, [EffectStatus.ABANDONED]), effects.c.ending != Ending.DROPPED)
)
_REFUSED_IN_THREAD = Prepared(_REFUSED.where(runs.c.thread_id == bindparam("thread_id")))
_REFUSED_IN_THREADS = _REFUSED.where(runs.c.thread_id.in_(bindparam("ids", expanding=True)))


def earlier(call: RecordedCall, history: History) -> list[EffectRecord]:
    """Return the refusals of the call's key, however it is written. For a keyless call: of its effect, in this run."""
    rows = [*history.same, *history.lookalikes]
    if call.action.key is None:
        read = partial(call.tx.records, EffectRecord, lineage=call.run.lineage, name=call.action.name)
        rows = read(_REFUSED_IN_THREAD, thread_id=call.thread.id)
        rows += read(_REFUSED_IN_THREADS, ids=call.thread.ancestors) if call.thread.ancestors else ()
    refused = (row for row in rows if row.ending in (Ending.REJECTED, Ending.DENIED, Ending.EXPIRED))
    return sorted(refused, key=lambda row: row.created_at)


def expect_keyless(tx: Tx, run: RunRecord, name: str) -> None:
    tx.expect(_REFUSED_IN_THREAD, lineage=run.lineage, thread_id=run.thread_id, name=name)


def too_many(call: RecordedCall, refusals: list[EffectRecord]) -> EffectRecord | None:
    """Return the last refusal, if there have been so many that the run should end."""
    action, run = call.action, call.run
    ours = [row for row in refusals if row.run_id == run.id]
    same = [row for row in ours if action.key is not None or row.arguments_digest == action.arguments_digest]
    if len(same) >= limits.REFUSALS:
        return same[-1]
    if call.site.tool_call_id is not None and len(ours) >= limits.REFUSALS_IN_A_ROW:
        sent = select(func.max(effects.c.sent_at)).where(effects.c.run_id == run.id, *_KEYLESS)
        since = call.tx.all(sent, name=action.name)[0][0] or 0
        # Calls made side by side are one request, however many are refused.
        steps = {row.checkpoint_seq for row in ours if row.created_at > since}
        if len(steps) >= limits.REFUSALS_IN_A_ROW:
            return ours[-1]
    return None


def restated(
    call: RecordedCall, unaccounted: Sequence[EffectRecord], sent: Sequence[EffectRecord]
) -> EffectRecord | None:
    """Return the rejection or lapse of this very call, which is back with other text and would be asked about anew.

    `sent` has the effects that the call may repeat. One that is as much like it leaves the matter to a person.
    """

    def is_ours(row: EffectRecord) -> bool:
        has_same_key = call.action.key is not None and row.key == call.action.key
        return (has_same_key or call.restates(row)) and likeness.is_rewording(facts_of(row), facts_of(call.action))

    refused = (row for row in unaccounted if row.ending in (Ending.REJECTED, Ending.EXPIRED))
    found = next((row for row in refused if row.run_id == call.run.id and call.site.node and is_ours(row)), None)
    return None if found is None or any(call.restates(row) for row in sent) else found
