"""Deciding what one call of an effect gets: a send, a wait, or an outcome that is already on record.

1. A call that was made before in the same scope, with the same key and arguments, gets the same row.
2. Otherwise an effect that holds the key answers for it, whichever run sent it.
3. Otherwise it is a new proposal, which starts at once or waits for its approval. If it may be an action that was
   already sent, that approval is a doubtful one: see `doubtful_calls`. For a call that may have been sent without
   the ledger's knowledge, see `gaps`.

An undo first waits for its original to have an outcome, and a new original for its undo: see `undos`.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from counterfoil.core import likeness, limits
from counterfoil.core.action import Action, Site
from counterfoil.core.approval import Answer, ApprovalStatus, Doubt
from counterfoil.core.effect import HAPPENED, HOLDS_KEY, OPEN, EffectStatus, Ending
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import (
    after_restore,
    approvals,
    budgets,
    doubtful_calls,
    edits,
    forgotten_undos,
    gaps,
    ledger,
    read_ahead,
    receipts,
    refusals,
    undos,
)
from counterfoil.store.effects.calls import Recorded, RecordedCall, facts_of
from counterfoil.store.effects.doubtful_calls import Finding
from counterfoil.store.effects.history import History, idempotency_key_of
from counterfoil.store.effects.proposals import propose
from counterfoil.store.runs.runs import Owner
from counterfoil.store.schema import ApprovalRecord, EffectRecord, RunRecord, calls, effects, filled
from counterfoil.store.undoing import reliance

_CHANGED = "Its arguments changed after an approval was asked for."


class NextAction(Enum):
    SEND = auto()
    AWAIT_APPROVAL = auto()
    AWAIT_OUTCOME = auto()
    SETTLE = auto()  # The call may be this open effect. Find out what became of it, and ask again.
    AWAIT_OTHER = auto()  # This open effect is the call's original, or an undo of its key. Ask again once it ends.
    RECHECK = auto()  # The undo was checked against another original than it has now. Nothing was recorded.
    SEEK_UNDO = auto()  # A restore may have forgotten an undo of the effect. Presume one, and ask again.
    HOLD = auto()  # Nothing was recorded. Ask again once the call's siblings have had time to account for `awaited`.
    REVISE = auto()  # An approver has changed the proposal. Evaluate the call for its arguments, and ask again.
    DELIVER = auto()  # The effect has ended, one way or another.
    DENY = auto()
    GIVE_UP = auto()  # This action was refused too often; `effect` is the last refusal.
    KEEPS_CHANGING = auto()  # No approval will ever fit; `effect` is the last proposal.


@dataclass(frozen=True)
class Admission:
    next_action: NextAction
    effect: EffectRecord
    approval: ApprovalRecord | None = None
    repeat: bool = False
    reworded: bool = False
    """Whether the effect is what the call asks for, though its arguments differ."""
    awaited: Set[str] = frozenset()


def admit(
    tx: Tx,
    run: RunRecord,
    action: Action,
    site: Site,
    owner: Owner,
    recorded: Recorded | None = None,
    *,
    may_hold: bool = False,
) -> Admission:
    """Decide what a call gets. Run this in a transaction fenced to the run's thread; roll back on `Overspent`."""
    call = RecordedCall(tx, run, action, site, recorded or Recorded())
    undos.take_turn(call)
    if action.reversal is None:
        read_ahead.after_turn(call)
        return _Admitter(call, owner, may_hold).decide()
    pairing = undos.Pairing.of(call)
    if (original := pairing.original) is not None:
        if original.id != action.undoes:
            return Admission(NextAction.RECHECK, original)
        if original.status in OPEN and (action.allowed or action.reversal.is_listed):
            return _await_other(call, original)
    elif action.undoes is not None:
        return Admission(NextAction.RECHECK, ledger.get(tx, action.undoes))
    pairing.adopt(call)
    call.action = reliance.with_operator(tx, run, action)
    admission = _Admitter(call, owner, may_hold, pairing.mismatch(call)).decide()
    if original is not None and original.undone_by is None and admission.effect.status == EffectStatus.COMMITTED:
        receipts.stop_reliance(tx, original.id)  # Its undo has just been adopted.
    return admission


def _await_other(call: RecordedCall, other: EffectRecord) -> Admission:
    if call.binding is None or call.binding.conflict:  # So that clients are shown what the call waits for.
        call.bind(other, conflict=True)
    is_ours = other.run_id == call.run.id
    return Admission(NextAction.AWAIT_OTHER, other if is_ours else ledger.share(call.tx, other, call.run))


class _Admitter:
    def __init__(self, call: RecordedCall, owner: Owner, may_hold: bool, mismatch: str | None = None) -> None:
        self.call, self.owner, self.may_hold, self.mismatch = call, owner, may_hold, mismatch
        self.tx, self.run, self.action, self.site = call.tx, call.run, call.action, call.site
        self.history = History.of(call)

    def decide(self) -> Admission:
        effect, holder = self._bound_effect(), self.history.holder(self.action)
        is_unsent = effect is None or effect.status == EffectStatus.PROPOSED
        if effect is None and (undone := undos.undone_here(self.call, self.history)):
            return self._share(undone, reworded=self._is_reworded(undone))
        if is_unsent and self.action.allowed and (undo := undos.in_flight_against(self.call, holder)):
            return _await_other(self.call, undo)
        if holder is not None and is_unsent:
            if effect is not None:
                ledger.abandon(self.tx, effect, Ending.DROPPED, "Another run sent this action first.")
            return self._share(holder, reworded=self._is_reworded(holder))
        if effect is None:
            return self._propose()
        if effect.status == EffectStatus.PROPOSED:
            return self._start_if_approved(effect)
        return self._outcome_of(effect)

    def _bound_effect(self) -> EffectRecord | None:
        """Return the effect that this call was given before, unless that no longer answers it."""
        call, effect = self.call, self.history.bound
        if effect is None or call.binding is None:
            return None
        if effect.same_as is not None and self._is_this_action(effect):
            original = ledger.get(self.tx, effect.same_as)
            return call.bind(original, repeat=True, reworded=True) if original.status in HOLDS_KEY else None
        # Another's failure is no answer to this call, which was only waiting to see.
        if effect.ending in (Ending.DROPPED, Ending.DUPLICATE) or (effect.ending and not self._is_this_action(effect)):
            return None
        if call.binding.run_id != self.run.id:  # So that this run is the one woken.
            call.bind(effect, repeat=call.is_repeat, conflict=call.is_conflict, reworded=call.is_reworded)
        elif not call.is_conflict:
            call.account_for(effect)
        return effect

    def _is_this_action(self, effect: EffectRecord) -> bool:
        return (effect.run_id, effect.arguments_digest) == (self.run.id, self.action.arguments_digest)

    def _is_reworded(self, effect: EffectRecord) -> bool:
        """Return whether this is the keyed call that was given the effect, back at its own site with other text."""
        site = self.site
        is_redone = site.passed_over is not None and effect.node == site.node and site.passed_over.includes(effect.path)
        if not (site.node and (is_redone or self.call.is_unaccounted(effect))) or effect.erased_at is not None:
            return False
        return effect.amount == self.action.amount and likeness.is_rewording(facts_of(effect), facts_of(self.action))

    def _share(self, effect: EffectRecord, *, reworded: bool) -> Admission:
        """Answer the call with an effect that has been sent."""
        if not self.action.allowed:
            return self._deny(effect)
        conflict = not effect.has_arguments(self.action.arguments_digest) and not reworded
        return self._outcome_of(self.call.bind(effect, repeat=True, conflict=conflict, reworded=reworded))

    def _outcome_of(self, effect: EffectRecord) -> Admission:
        if effect.status in OPEN:
            is_ours = effect.run_id == self.run.id
            return self._await_outcome(effect if is_ours else ledger.share(self.tx, effect, self.run))
        if effect.status in HAPPENED and not self.action.allowed:
            return self._deny(effect)
        if forgotten_undos.is_possible(self.call, effect):
            return Admission(NextAction.SEEK_UNDO, effect)
        return Admission(NextAction.DELIVER, effect, repeat=self.call.is_repeat, reworded=self.call.is_reworded)

    def _await_outcome(self, effect: EffectRecord) -> Admission:
        return Admission(
            NextAction.AWAIT_OUTCOME, after_restore.with_window(self.tx, effect, self.action.resend_window)
        )

    def _deny(self, effect: EffectRecord) -> Admission:
        self.call.emit("effect.withheld", effect)
        return Admission(NextAction.DENY, effect)

    def _propose(self) -> Admission:
        call, same = self.call, self.history.same
        rival = next((row for row in same if row.status == EffectStatus.PROPOSED and row.run_id == self.run.id), None)
        if rival is not None and self._is_this_action(rival):
            return self._start_if_approved(call.bind(rival, repeat=not call.is_unaccounted(rival)))
        if self.action.edit is not None:  # The edit went with its proposal.
            return Admission(NextAction.REVISE, ledger.get(self.tx, self.action.edit.effect_id))
        displaced = [row for row in same if row.run_id == self.run.id and row.ending == Ending.SUPERSEDED]
        ours = [row for row in displaced if row.scope == self.site.scope]
        if rival is not None and rival.scope != self.site.scope and ours:
            # Another call superseded this one. If it proposed again, they would replace each other on every replay.
            return Admission(NextAction.DELIVER, ours[-1])
        if len(displaced) >= limits.DISPLACEMENTS:
            return Admission(NextAction.GIVE_UP, displaced[-1])

        unaccounted = call.unaccounted()
        finding = doubtful_calls.weigh(call, self.history, unaccounted)
        if finding.same_as is not None:
            return self._share(ledger.get(self.tx, finding.same_as.id), reworded=True)
        stranded = [row for row in unaccounted if row.status == EffectStatus.PROPOSED and row not in finding.vouched_by]
        if rival in finding.vouched_by:
            rival = None
        # These would be taken for this call's own, so a sibling that is on its way to one gets time to arrive.
        restated = None if rival else next((row for row in stranded if self._replaces(row)), None)
        refusal = None if rival else refusals.restated(call, unaccounted, finding.sent)
        asked = None if rival else next((row for row in stranded if finding.sent and self._is_doubted(row)), None)
        guessed = (*finding.sent, restated, refusal, asked)
        if self.may_hold and (awaited := [row for row in guessed if row is not None and call.is_unaccounted(row)]):
            return Admission(NextAction.HOLD, awaited[0], awaited={row.id for row in awaited})
        if refusal is not None:
            call.account_for(refusal)
            return Admission(NextAction.DELIVER, refusal)
        if twin := next((row for row in finding.sent if self._is_open_twin(row)), None):
            if not twin.known_not_applied or twin.sender is not None:
                return Admission(NextAction.SETTLE, twin)
            ledger.fail(self.tx, twin, Ending.DROPPED, "It was never applied, and its call came back in other words.")
            return self._propose()
        if asked is not None and (approval := ledger.approval_of(self.tx, asked.id)):
            if doubtful_calls.has_shown(call, approval, finding.sent) and self.tx.now < approval.expires_at:
                call.account_for(asked)
                return Admission(NextAction.AWAIT_APPROVAL, asked, approval)
            ledger.abandon(self.tx, asked, Ending.DROPPED, "Its call came back, and may repeat another send now.")
        return self._propose_anew(finding, rival or restated, stranded)

    def _is_open_twin(self, sent: EffectRecord) -> bool:
        """Return whether the call looks like a send of this run whose outcome is not yet known."""
        is_ours = sent.status in OPEN and sent.run_id == self.run.id and sent not in self.history.held_lookalikes
        return is_ours and self.call.restates(sent)

    def _is_doubted(self, proposal: EffectRecord) -> bool:
        """Return whether a person is already being asked if this call, in other words, is a repeat."""
        if self.action.approval_reason or not self.call.restates(proposal):
            return False
        approval = ledger.approval_of(self.tx, proposal.id)
        return approval is not None and (approval.doubt, approval.status) == (Doubt.ONLY, ApprovalStatus.PENDING)

    def _replaces(self, proposal: EffectRecord) -> bool:
        """Return whether this call stands in the place of one whose approval was asked for by an earlier attempt."""
        if not (self.site.node and self.call.restates(proposal)):
            return False
        approval = ledger.approval_of(self.tx, proposal.id)
        return approval is not None and approval.doubt != Doubt.ONLY

    def _propose_anew(
        self, finding: Finding, rival: EffectRecord | None, stranded: Sequence[EffectRecord]
    ) -> Admission:
        tx, call, action = self.tx, self.call, self.action
        refused = refusals.earlier(call, self.history)
        if last := refusals.too_many(call, refused):
            return Admission(NextAction.GIVE_UP, last)
        is_replayed = rival is not None and rival.scope == self.site.scope and call.is_unaccounted(rival)
        voided = (rival.voided or 0) + 1 if rival is not None and is_replayed else 0
        if rival is not None and voided >= limits.REPLAY_VOIDS:
            return Admission(NextAction.KEEPS_CHANGING, rival)
        if len(stranded) >= limits.STRANDED_APPROVALS and not call.is_another_turn(stranded[-1]):
            granted = [row for row in stranded if self._is_granted(row)]
            if len(granted) >= limits.STRANDED_APPROVALS and (action.approval_reason or finding.sent):
                return Admission(NextAction.KEEPS_CHANGING, granted[-1])

        effect = call.bind(propose(call, self.history, voided))
        if denied := self._abandon_if_denied(effect):
            return denied
        is_vouched_for = self._was_found_new(rival)
        if not is_vouched_for:
            finding = self._with_own_doubt(effect, finding)
        if finding.rejection is not None:
            return Admission(NextAction.DELIVER, ledger.abandon(tx, effect, Ending.REJECTED, finding.rejection))
        if not finding.sent:  # Nobody is asked for what cannot be paid. But a doubtful call may cost nothing.
            charge = self._charge()
        # A doubt that has gone must not stay in the inbox, where it would lack this send among its originals.
        cleared_up = [] if finding.sent else [row for row in stranded if row != rival and self._is_doubted(row)]
        for outdated in (*finding.vouched_by, *cleared_up):
            ledger.abandon(tx, outdated, Ending.DROPPED, f"Its call came back in other words, as effect {effect.id}.")
        why, replaced = action.approval_reason, None
        if rival is not None:
            was_doubt = (approval := ledger.approval_of(tx, rival.id)) is not None and approval.doubt == Doubt.ONLY
            why, replaced = (
                why if was_doubt and (finding.sent or is_vouched_for) else _CHANGED,
                approval.id if approval else None,
            )
            self._withdraw(rival, is_replayed=is_replayed)
        if why is None and any(row.asked is not None for row in self.history.same):
            why = edits.AFTER_EDIT
        if any(row.ending == Ending.REJECTED for row in refused):
            why = "An earlier request for this was rejected."
        if why is None and not finding.sent:
            return self._start(effect, None, charge)
        if (suspicion := self._suspicion_of(effect)) and suspicion.gap and not suspicion.waits_for_approval:
            return self._record_as_possibly_sent(effect, suspicion.gap, self._charge(), lacks_approval=True)
        return Admission(NextAction.AWAIT_APPROVAL, effect, self._ask(effect, why, finding, replaced))

    @cached_property
    def _suspicion(self) -> gaps.Suspicion | None:
        return gaps.suspicion_of(self.call)

    def _suspicion_of(self, proposal: EffectRecord) -> gaps.Suspicion | None:
        """Return why a proposal may have been sent without the ledger's knowledge. None for one proposed again."""
        return None if proposal.known_not_applied else self._suspicion

    def _with_own_doubt(self, proposal: EffectRecord, finding: Finding) -> Finding:
        """Add the proposal to what it may repeat, if only a person can tell that it has not been sent already."""
        suspicion = self._suspicion_of(proposal)
        if suspicion is None or suspicion.gap is not None or finding.rejection is not None:
            return finding
        for answer in doubtful_calls.answers_for_node(self.call):
            if answer.rest_of_node == Answer.NEW:
                return finding
            if answer.rest_of_node == Answer.REJECT:
                return Finding(rejection=answer.problem.message)
        why = " ".join(filter(None, (finding.why, suspicion.why)))
        return Finding([*finding.sent, proposal], why, vouched_by=finding.vouched_by)

    def _was_found_new(self, rival: EffectRecord | None) -> bool:
        """Return whether a person has said that this call, which had other text then, has not been sent already."""
        approval = doubtful_calls.approval_as_new(self.call, rival) if rival else None
        return approval is not None and gaps.is_about_itself(approval)

    def _is_granted(self, proposal: EffectRecord) -> bool:
        approval = ledger.approval_of(self.tx, proposal.id)
        return approval is not None and approval.status == ApprovalStatus.APPROVED

    def _charge(self) -> budgets.Charge:
        return budgets.Charge(self.tx, self.run, self.action.caps, self.action.size)

    def _ask(
        self, effect: EffectRecord, why: str | None, finding: Finding, replaces: str | None = None
    ) -> ApprovalRecord:
        return approvals.ask(
            self.tx,
            self.run,
            effect,
            self.action,
            " ".join(filter(None, (finding.why, why))),
            replaces=replaces,
            doubt=None if not finding.sent else Doubt.ALSO if why else Doubt.ONLY,
            already_sent=doubtful_calls.shown(self.call, finding.sent),
        )

    def _abandon_if_denied(self, effect: EffectRecord) -> Admission | None:
        denial = self.action.denial if self.action.allowed else ledger.DENIAL
        if (why := denial or self.mismatch) is None:
            return None
        ending = Ending.DENIED if denial else Ending.MISMATCH
        return Admission(NextAction.DELIVER, ledger.abandon(self.tx, effect, ending, why))

    def _withdraw(self, rival: EffectRecord, *, is_replayed: bool) -> None:
        """End the proposal that this call replaces."""
        if is_replayed:
            changed = likeness.names_of(likeness.differences(rival.arguments, self.action.arguments))
            ledger.abandon(self.tx, rival, Ending.DROPPED, f"Its call came back with another {', '.join(changed)}.")
        else:  # A different call must be told, or the two would displace each other on every replay.
            message = "A later call with the same key and other arguments replaced this one, which was not done."
            ledger.abandon(self.tx, rival, Ending.SUPERSEDED, message)

    def _start_if_approved(self, effect: EffectRecord) -> Admission:
        """Repeat the start's checks for a proposal that has an approval."""
        if edits.needs_checking(effect, self.action):
            return Admission(NextAction.REVISE, effect)
        if self.action.edit is not None:
            effect = edits.settle(self.tx, self.run, effect, self.action)
            if effect.asked is None:
                return Admission(NextAction.REVISE, effect)
        tx, call, action = self.tx, self.call, self.action
        read_ahead.for_start(tx, self.run)
        approval = ledger.approval_of(tx, effect.id)
        why: str | None
        if denied := self._abandon_if_denied(effect):
            return denied
        if approval is None:  # Whatever else ends an approval also ends its proposal, or asks anew.
            finding = doubtful_calls.weigh(call, self.history, call.unaccounted())
            why = "The thread's state was edited after an approval was asked for."
            if effect.known_not_applied:
                why = action.approval_reason or "It needed an approval before the database was restored."
            approval = self._ask(effect, why, finding)
        if approval.expires_at <= tx.now:
            approvals.expire(tx, approval)
            return Admission(NextAction.DELIVER, ledger.get(tx, effect.id))
        if self._is_answered_with_its_node(approval):
            ledger.abandon(tx, effect, Ending.DROPPED, "An answer for the rest of its node covers it.")
            self.history = History.of(call)
            return self._propose()
        if not approvals.fits(approval, self.run, action, effect.node):
            why = "The code's version or the approver's role changed after an approval was asked for."
            ledger.void(tx, approval, why)
            doubt = Doubt.ALSO if approval.doubt and action.approval_reason else approval.doubt
            approval = approvals.ask(
                tx, self.run, effect, action, why, replaces=approval.id, doubt=doubt, already_sent=approval.already_sent
            )
        lookalikes = self.history.held_lookalikes
        if any(filled(row.sent_at) > approval.created_at for row in lookalikes):  # Its approver did not see that one.
            ledger.void(tx, approval, doubtful_calls.LOOKALIKE)
            why = None if approval.doubt == Doubt.ONLY else action.approval_reason or approval.why
            approval = self._ask(effect, why, Finding(lookalikes, doubtful_calls.LOOKALIKE), approval.id)
        if not gaps.is_about_itself(approval) and (own := self._with_own_doubt(effect, Finding())).sent:
            ledger.void(tx, approval, str(own.why))  # As when a dedupe window has closed since it was asked for.
            why = None if approval.doubt == Doubt.ONLY else action.approval_reason or approval.why
            earlier = [ledger.get(tx, sent["id"]) for sent in approval.already_sent]
            approval = self._ask(effect, why, Finding([*earlier, effect], own.why), approval.id)
        if approval.status == ApprovalStatus.APPROVED:
            return self._start(effect, approval, self._charge())
        return Admission(NextAction.AWAIT_APPROVAL, effect, approval)

    def _is_answered_with_its_node(self, approval: ApprovalRecord) -> bool:
        if approval.doubt is None or approval.status != ApprovalStatus.PENDING:
            return False
        return any(row.decided_at > approval.created_at for row in doubtful_calls.answers_for_node(self.call))

    def _record_as_possibly_sent(
        self, effect: EffectRecord, gap: gaps.Gap, charge: budgets.Charge, *, lacks_approval: bool
    ) -> Admission:
        self.tx.change(effects, effect.id, literal_key=self.action.literal_key, **self._lock_on_key())
        key = idempotency_key_of(self.tx, effect, self.call.slot, self.history.same)
        return self._await_outcome(
            after_restore.presume(self.tx, gap, effect, key, charge, lacks_approval=lacks_approval)
        )

    def _lock_on_key(self) -> dict[str, object]:
        """Return the columns with which an effect keeps any other from starting under a key that looks the same."""
        return {"folded": self.history.folded, "shares_folded": bool(self.history.held_lookalikes) or None}

    def _start(self, effect: EffectRecord, approval: ApprovalRecord | None, charge: budgets.Charge) -> Admission:
        if (suspicion := self._suspicion_of(effect)) and suspicion.gap:
            return self._record_as_possibly_sent(effect, suspicion.gap, charge, lacks_approval=False)
        if self.call.is_repeat:  # Of two calls that share a proposal, the one that sends it is the original.
            self.tx.execute(calls.update().where(calls.c.effect_id == effect.id).values(repeat=True))
            self.call.bind(effect)
        window = self.action.resend_window
        started = ledger.start(
            self.tx,
            effect,
            self.owner,
            approval,
            idempotency_key=idempotency_key_of(self.tx, effect, self.call.slot, self.history.same),
            resend_until=None if window is None else self.tx.now + window,
            version=self.action.version,
            amount=self.action.amount,
            charge=charge.make(),
            **self._lock_on_key(),
        )
        return Admission(NextAction.SEND, started)
