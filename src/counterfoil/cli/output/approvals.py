"""Approvals as text for people."""

from collections.abc import Mapping, Sequence
from typing import Any

from counterfoil.cli.backends.base import Suggest
from counterfoil.cli.output.terminal import exact, line, quote, status, when
from counterfoil.cli.output.wording import (
    argument_name,
    hint,
    named_roles,
    short,
    under_policy,
)
from counterfoil.core.approval import Approval, ApprovalStatus
from counterfoil.core.approval_outcome import ApprovalOutcome, OutcomeStatus

_OUTCOMES = {
    OutcomeStatus.APPROVED: "It has not been sent yet.",
    OutcomeStatus.SENDING: "It is being sent.",
    OutcomeStatus.ACCEPTED: "The service has it, and will say how it went.",
    OutcomeStatus.DONE: "It was done.",
    OutcomeStatus.REFUSED: "The service refused it.",
    OutcomeStatus.FAILED: "It did not happen.",
    OutcomeStatus.UNKNOWN: "It is not known whether it happened.",
    OutcomeStatus.UNDONE: "It was done, and has been undone since.",
    OutcomeStatus.BLOCKED: "It was blocked.",
    OutcomeStatus.EXPIRED: "It expired before anything was done.",
    OutcomeStatus.REPLACED: "It was replaced.",
    **dict.fromkeys(
        (OutcomeStatus.CANCELLED, OutcomeStatus.RUN_FAILED, OutcomeStatus.WITHDRAWN), "Nothing was done under it."
    ),
}


def listing(rows: Sequence[Approval], suggest: Suggest) -> None:
    for number, row in enumerate(rows):
        if number:
            line()
        show(row, suggest)


def show(it: Approval, suggest: Suggest) -> None:
    doubt = [("  (doubtful: it may already have been sent)", "yellow")] if it.doubtful else []
    line(
        (f"Approval {short(it.id)} ", "bold"),
        status(it.outcome.status if it.outcome and it.status != ApprovalStatus.PENDING else it.status),
        "  ",
        (it.effect, "bold"),
        *doubt,
    )
    if it.summary:
        quote(it.summary)
    for name, value in it.arguments.items():
        is_changed = it.asked is not None and it.asked.get(name) != value
        change = [(f"  (changed from {exact(it.asked.get(name))})", "yellow")] if it.asked and is_changed else []
        line(f"    {argument_name(name)} = ", (exact(value), "cyan"), *change)
    line(f"  {it.why}")
    for earlier in it.already_sent:
        if earlier["id"] == it.effect_id:
            line(f"  The ledger cannot tell whether it was sent ({short(earlier['id'])}). Check the service's records.")
        else:
            _already_sent(earlier, it.arguments)
    if it.replaces:
        line(f"  It replaces approval {short(it.replaces)}, which is void.")
    deciders = [*([named_roles(it.roles)] if it.roles else []), *(["an operator"] if it.doubtful else [])]
    roles = f" Needs {', or '.join(deciders)}." if deciders else ""
    line(f"  Asked by {it.requester} in run {short(it.run_id)}{under_policy(it.policy_hash)}.{roles}")
    names = {each.by: f"{each.by} through {each.via}" if each.via else each.by for each in it.decisions}
    if it.approvers > 1:
        signers = ", ".join(names.get(name, name) for name in it.approved_by)
        line(f"  It has {tally(it)}" + (f", from {signers}." if signers else "."))
    if it.decided_by and it.decided_at:
        decider = names.get(it.decided_by, it.decided_by)
        line(f"  Decided by {decider} at {when(it.decided_at)}" + (f": {exact(it.reason)}" if it.reason else "."))
    if it.same_as and it.same_as == it.effect_id:
        line(f"  It had been done already, so it was not sent. Effect {short(it.same_as)} stands for it.")
    elif it.same_as:
        line(f"  It is the same as effect {short(it.same_as)}, so it was not sent.")
    if it.outcome:
        _outcome(it.outcome, is_budget=it.effect_id is None)
    if it.rest_of_node:
        line(f"  The answer covers the rest of the node {it.node}.")
    if it.status == ApprovalStatus.PENDING:
        if barred := dict.fromkeys([*([] if it.self_approval else [it.requester]), *it.approved_by]):
            line(f"  It needs someone other than {' or '.join(barred)}.")
        line(f"  Expires at {when(it.expires_at)}.")
        yes, no = ("To send it", "To refuse") if it.effect_id else ("To raise the limit", "To fail the run")
        yes = "If it is new, to send it" if it.doubtful else yes
        is_last = len(it.approved_by) + 1 >= it.approvers
        hint(yes if is_last else "To approve", suggest("approve", short(it.id)))
        if it.editable:
            changing = suggest("approve", short(it.id), "--set", "NAME=VALUE")
            hint(f"To change {' or '.join(map(argument_name, it.editable))}", changing)
        if it.doubtful and it.already_sent:
            which = ("--as", "EFFECT") if len(it.already_sent) > 1 else ()
            hint("If it is the same", suggest("same", short(it.id), *which))
        hint(no, suggest("reject", short(it.id), "--reason", "TEXT"))
        if it.doubtful:
            line(f"  With --rest-of-node, the answer covers the rest of the node {it.node}.")


def _outcome(it: ApprovalOutcome, *, is_budget: bool) -> None:
    if it.status not in _OUTCOMES:  # The lines about its decision have said it.
        return
    words = "The limit was raised." if is_budget and it.status == OutcomeStatus.DONE else _OUTCOMES[it.status]
    successor = it.replaced_by and f"See approval {short(it.replaced_by)}."
    settler = it.settled_by and f"{it.settled_by} found so."
    result = None if it.result is None else f"Result: {exact(it.result)}"
    line("  ", " ".join(filter(None, (words, settler, it.reason, successor, result))))


def _already_sent(earlier: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    from counterfoil.core import likeness

    heading, sent = f"  It may repeat effect {short(earlier['id'])} ({earlier['status']})", earlier["arguments"]
    if sent is None:
        line(f"{heading}. That is another thread's, or its record has been erased or removed.")
        line("    `approvals` shows whoever may decide any arguments that are still kept.")
        return
    line(f"{heading}: {exact(sent)}")
    names = likeness.names_of(likeness.differences(dict(arguments), sent))
    line("    ", (f"They differ in: {', '.join(names)}" if names else "The arguments are the same.", "yellow"))


def tally(it: Approval) -> str:
    return f"{len(it.approved_by)} of {it.approvers} approvals"
