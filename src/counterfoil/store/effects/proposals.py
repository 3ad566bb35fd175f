"""Putting a new effect in the ledger."""

from counterfoil.core.effect_state import State
from counterfoil.store.effects.calls import RecordedCall
from counterfoil.store.effects.history import History
from counterfoil.store.runs.runs import new_id
from counterfoil.store.schema import EffectRecord, effects


def propose(call: RecordedCall, history: History, voided: int = 0) -> EffectRecord:
    run, action, site, now = call.run, call.action, call.site, call.tx.now
    effect = call.tx.insert(
        effects,
        id=new_id(),
        thread_id=run.thread_id,
        run_id=run.id,
        tenant=run.tenant,
        state=State.PROPOSED,
        name=action.name,
        key=action.key,
        identity=history.identity,
        folded=history.folded,
        arguments=action.arguments,
        arguments_digest=action.arguments_digest,
        facts=action.facts,
        summary=action.summary,
        amount=action.amount,
        origin=action.origin,
        version=action.version,
        policy_hash=run.policy_hash,
        scope=site.scope,
        path=site.path,
        node=site.node,
        unsettled_under=site.unsettled_under,
        checkpoint_seq=call.thread.checkpoint_seq,
        voided=voided or None,
        undoes=action.undoes,
        had_undo=action.undo is not None or None,
        is_listed=(action.reversal is not None and action.reversal.is_listed) or None,
        attempts=0,
        lookups=0,
        created_at=now,
        updated_at=now,
    )
    call.emit("effect.proposed", effect)
    return effect
