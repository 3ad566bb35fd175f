"""Working out whether a call that matches nothing may yet be an action that was already sent.

It may be one of these, which are then shown to a person:

- An effect whose key differs from the call's only in case, outer white space or Unicode form.
- For a keyless call, any send of its scope that is unaccounted for, or of work that is being done again.
- For a keyed call, a send of its scope that is unaccounted for, where the key seems to hold a draft, a reading of the
  clock or a random id.

What a person has said of the node's earlier doubtful calls can settle it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import bindparam, or_, select

from counterfoil.core import likeness, limits
from counterfoil.core.approval import Answer, ApprovalStatus, Doubt
from counterfoil.core.effect import HOLDS_KEY, EffectStatus
from counterfoil.store.effects import ledger
from counterfoil.store.effects.calls import RecordedCall, facts_of
from counterfoil.store.effects.history import History
from counterfoil.store.schema import ApprovalRecord, EffectRecord, approvals, effects, filled, status_in

LOOKALIKE = "An action was already sent under a key that differs from this one only in how it is written."
_REPLAYED = "This node is running again, and it already sent this effect with arguments that have not come back."
_REDONE = "This work is being done again, and it already sent this effect."

_SENT = (
    select(effects)
    .where(effects.c.name == bindparam("name"), status_in(effects, HOLDS_KEY))
    .order_by(effects.c.created_at)
)
_SENT_IN_RUN = _SENT.where(effects.c.run_id == bindparam("run_id"))
_KEYLESS_SENT = _SENT.where(effects.c.key.is_(None))
_SENT_IN_RETRIES = _KEYLESS_SENT.where(
    effects.c.run_id == bindparam("run_id"), or_(effects.c.unsettled_under.is_not(None), bindparam("retrying"))
)
_SENT_IN_RANGE = _KEYLESS_SENT.where(
    effects.c.thread_id.in_(bindparam("family", expanding=True)),
    effects.c.checkpoint_seq >= bindparam("first"),
    effects.c.checkpoint_seq < bindparam("until"),
)
_ANSWERED = (
    select(effects, approvals.c.rest_of_node, approvals.c.decided_at, approvals.c.reason)
    .join(approvals)
    .where(approvals.c.run_id == bindparam("run_id"), approvals.c.rest_of_node.is_not(None))
    .where(effects.c.name == bindparam("name"))
    .order_by(approvals.c.decided_at)
)


@dataclass(frozen=True)
class Answered(EffectRecord):
    """A doubtful call whose answer covers the rest of its node."""

    rest_of_node: Answer
    decided_at: float
    reason: str | None


@dataclass(frozen=True)
class Finding:
    """The result of weighing a call against earlier sends. With nothing set, the call is new."""

    sent: Sequence[EffectRecord] = ()
    """The effects that the call may repeat."""
    why: str | None = None
    same_as: EffectRecord | None = None
    """The effect that a person said the call repeats."""
    rejection: str | None = None
    """Set where a person has rejected the node's doubtful calls."""
    vouched_by: list[EffectRecord] = field(default_factory=list)
    """Proposals of this call in other words, which a person has said are new."""


def weigh(call: RecordedCall, history: History, unaccounted: Sequence[EffectRecord]) -> Finding:
    if _knows_its_original(call):
        return Finding()
    replayed, redone = [row for row in unaccounted if row.status in HOLDS_KEY], _passed_over(call) + _redone(call)
    if call.action.key is not None:
        replayed, redone = ([row for row in rows if _has_varying_key(call, row)] for rows in (replayed, redone))
    kinds = ((history.held_lookalikes, LOOKALIKE), (replayed, _REPLAYED), (redone, _REDONE))
    sent = {row.id: row for rows, _ in kinds for row in rows}
    if not sent:
        return Finding()
    answers = answers_for_node(call)
    if same := next(_judged_same(call, history, sent, unaccounted, answers), None):
        return Finding(same_as=same)

    vouched_by = [row for row in unaccounted if approval_as_new(call, row)]
    lookalikes = {row.id for row in history.lookalikes}
    for judged in vouched_by:
        seen = _seen_beside(call, judged, unaccounted, vouched_by)
        sent = {
            id: row
            for id, row in sent.items()
            if id not in seen - lookalikes and not _was_told_apart(call, judged, row, id in lookalikes)
        }
    for judged in (row for row in answers if row.rest_of_node == Answer.NEW):
        sent = {id: row for id, row in sent.items() if id not in lookalikes and _stays_in_doubt(call, judged, row)}
    if not sent:
        return Finding(vouched_by=vouched_by)
    if refusal := next((row for row in answers if row.rest_of_node == Answer.REJECT), None):
        return Finding(rejection=refusal.problem.message)
    return Finding(list(sent.values()), next(why for rows, why in kinds if any(row.id in sent for row in rows)))


def _knows_its_original(call: RecordedCall) -> bool:
    """Return whether the call is an undo that names its original, or follows it in one attempt. It repeats no other."""
    reversal, site = call.action.reversal, call.site
    if reversal is None or reversal.original_id is None:
        return False
    if reversal.is_listed or (path := ledger.get(call.tx, reversal.original_id).path) == site.path:
        return True
    return site.passed_over is not None and site.passed_over.is_present(path)


def answers_for_node(call: RecordedCall) -> Sequence[Answered]:
    """Return the doubtful calls of this effect whose answers cover the rest of the node."""
    site = call.site
    caller = site.passed_over.caller if site.passed_over else None  # For a loop over tasks, the node with the loop.
    answers = call.tx.records(Answered, _ANSWERED, run_id=call.run.id, name=call.action.name)
    return [row for row in answers if row.path == site.path or (row.node == site.node and _under(row.path, caller))]


def _judged_same(
    call: RecordedCall,
    history: History,
    sent: dict[str, EffectRecord],
    unaccounted: Sequence[EffectRecord],
    answers: Sequence[Answered],
) -> Iterator[EffectRecord]:
    """Yield the effects that the call is the same as, by what a person said of it or of a call like it."""
    ours = facts_of(call.action)
    for judged in history.same:
        if judged.same_as in sent and judged.arguments_digest == call.action.arguments_digest:
            yield sent[judged.same_as]
    for judged in unaccounted:  # What differed then differs again.
        if judged.same_as in sent and not call.is_another_turn(judged):
            example = likeness.differences(facts_of(sent[judged.same_as]), facts_of(judged))
            if likeness.differ_as(example, likeness.differences(facts_of(judged), ours)):
                yield sent[judged.same_as]
    for judged in (row for row in answers if row.same_as is not None):
        example = likeness.differences(facts_of(ledger.get(call.tx, filled(judged.same_as))), facts_of(judged))
        for row in sent.values():
            if likeness.differ_as(example, likeness.differences(facts_of(row), ours)) and not call.is_another_turn(row):
                yield row


def approval_as_new(call: RecordedCall, effect: EffectRecord) -> ApprovalRecord | None:
    """Return the approval by which a person said that this call is new, when it was proposed with other text."""
    approval = ledger.approval_of(call.tx, effect.id) if effect.status == EffectStatus.PROPOSED else None
    if approval is None or (approval.doubt, approval.status) != (Doubt.ONLY, ApprovalStatus.APPROVED):
        return None
    return approval if call.tx.now < approval.expires_at and call.restates(effect) else None


def _seen_beside(
    call: RecordedCall, judged: EffectRecord, unaccounted: Sequence[EffectRecord], vouched_by: Sequence[EffectRecord]
) -> set[str]:
    """Return the sends that were shown to the person who called `judged` new, if this call can only be that one.

    A call like it that is still unanswered may be the return of one of those sends, and this may be that call.
    """
    unanswered = (row for row in unaccounted if row.status == EffectStatus.PROPOSED and row not in vouched_by)
    approval = ledger.approval_of(call.tx, judged.id)
    if approval is None or any(map(call.restates, unanswered)):
        return set()
    return {sent["id"] for sent in approval.already_sent}


def _was_told_apart(call: RecordedCall, judged: EffectRecord, sent: EffectRecord, is_lookalike: bool) -> bool:
    """Return whether the answer that `judged` is new also tells this call, its rewording, from `sent`."""
    if is_lookalike:
        return bool(judged.key == call.action.key and filled(sent.sent_at) <= judged.created_at)
    return not call.restates(sent)


def _stays_in_doubt(call: RecordedCall, judged: Answered, sent: EffectRecord) -> bool:
    """Return whether the call is too like `sent` to pass as new with the rest of its node.

    It passes if the judged call was just as like it, since the person saw those two side by side.
    """
    return call.restates(sent) and not (sent.created_at < judged.decided_at and call.restates(judged))


def _has_varying_key(call: RecordedCall, sent: EffectRecord) -> bool:
    return bool(call.site.node) and (call.restates(sent) or call.differs_by_chance(sent))


def _passed_over(call: RecordedCall) -> list[EffectRecord]:
    """Return what was sent by the tasks and subgraphs in whose place this call's own has come."""
    site = call.site
    if site.passed_over is None:
        return []
    rows = call.tx.records(EffectRecord, _SENT_IN_RUN, name=call.action.name, run_id=call.run.id)
    return [row for row in rows if row.id not in site.fresh and site.passed_over.includes(row.path)]


def _redone(call: RecordedCall) -> list[EffectRecord]:
    """Return the keyless effects that were sent by work which now runs again under new task ids."""
    tx, run, site, name = call.tx, call.run, call.site, call.action.name
    if call.action.key is not None:
        return []
    rows: list[EffectRecord] = []
    if run.redo_from is not None:
        rows += tx.records(
            EffectRecord,
            _SENT_IN_RANGE,
            name=name,
            family=call.thread.family,
            first=run.redo_from,
            until=run.redo_until,
        )
    if "|" in site.path:
        rows += [
            row
            for row in tx.records(
                EffectRecord, _SENT_IN_RETRIES, name=name, run_id=run.id, retrying=bool(site.retried_under)
            )
            if row.id not in site.fresh
            and row.path != site.path
            and (_under(row.path, site.retried_under) or _under(site.path, row.unsettled_under))
        ]
    return [row for row in rows if row.id not in site.claims.effects]


def _under(path: str, ancestor: str | None) -> bool:
    return ancestor is not None and path.startswith(f"{ancestor}|")


def has_shown(call: RecordedCall, approval: ApprovalRecord, sent: Sequence[EffectRecord]) -> bool:
    """Return whether the approval shows each of these effects that the call looks like."""
    return {row.id for row in sent if call.restates(row)} <= {it["id"] for it in approval.already_sent}


def shown(call: RecordedCall, sent: Sequence[EffectRecord]) -> list[dict[str, Any]]:
    """Return what an approval keeps of these effects, most alike first.

    The requester can read it, and it would outlast the erasure of another thread, so it omits other threads' arguments.
    """

    def words(facts: dict[str, Any]) -> set[str]:
        return {word for value in likeness.values_in(facts) for word in value.casefold().split()}

    def distance(row: EffectRecord) -> tuple[bool, int, int]:
        theirs = facts_of(row)
        return not call.restates(row), len(likeness.differences(theirs, ours)), len(words(theirs) ^ our_words)

    ours = facts_of(call.action)
    our_words = words(ours)
    family = call.thread.family
    return [
        {"id": row.id, "status": row.status, "arguments": row.arguments if row.thread_id in family else None}
        for row in sorted(sent, key=distance)[: limits.ALREADY_SENT]
    ]
