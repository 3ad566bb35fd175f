"""What an approver is shown of a run whose thread they may not read.

A role opens the approvals that need it and their effects, and not the conversation. Every way of deciding applies this
rule, and so does reading one run or effect. The server's SDK routes apply it through `is_theirs` and `HIDDEN_ERROR`.
"""

from dataclasses import replace

from counterfoil.core.approval import Approval
from counterfoil.core.effect import FATAL, Effect
from counterfoil.core.errors import Problem, RunProblem
from counterfoil.core.principal import Principal, may_act_for
from counterfoil.core.run import Run
from counterfoil.core.vouching import may_vouch_on
from counterfoil.gate.declare.results import Codec
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import ApprovalDetails, EffectDetails, InThread, RunDetails
from counterfoil.store.schema import ApprovalRecord, EffectRecord, filled

# An exception's text often quotes the state.
HIDDEN_ERROR = "The run failed. Its thread's starter or an operator can read why."
_HIDDEN_TROUBLE = "Its thread's starter or an operator can read what went wrong."


def is_theirs(by: Principal, approval: Approval | ApprovalRecord) -> bool:
    """Return whether the approval is open to this user in anyone's thread: they have its role, or may vouch for it."""
    is_doubtful = approval.doubtful if isinstance(approval, Approval) else approval.doubt is not None
    return (approval.role is not None and approval.role in by.roles) or may_vouch_on(by, approval.role, is_doubtful)


def opens(tx: Tx, row: InThread, by: Principal) -> bool:
    """Return whether the user's roles let them see this run, effect or approval in anyone's thread.

    An effect is open with all its approvals, so that an editor sees what came of a change that needs another role.
    """
    match row:
        case RunDetails():
            return queries.needs_role_of(tx, by, row.id)
        case EffectDetails():
            return queries.needs_role_of(tx, by, row.run_id, row.id)
        case ApprovalDetails() if row.effect_id is not None and not is_theirs(by, row):
            return queries.needs_role_of(tx, by, row.run_id, row.effect_id)
    return isinstance(row, ApprovalDetails) and is_theirs(by, row)


def find_run(tx: Tx, id: str, by: Principal) -> RunDetails:
    """Return a run that the user may read, whole or in an approver's view."""
    row = queries.find(tx, RunDetails, id, by)
    return row if may_act_for(by, row.starter) or opens(tx, row, by) else queries.find_own(tx, RunDetails, id, by)


def may_know_why(effect: EffectRecord) -> bool:
    """Return whether the effect's error is a refusal, which is written for others, and not an exception's text."""
    return effect.ending is not None and effect.ending not in FATAL


def of_effect(tx: Tx, effect: Effect, codec: Codec) -> Effect:
    """Return the effect without what it may have of the conversation, in its result or its error."""
    return of_listed_effect(effect, ledger.get(tx, effect.id) if effect.error else None, codec)


def of_listed_effect(effect: Effect, row: EffectRecord | None, codec: Codec) -> Effect:
    """Do what `of_effect` does, with the effect's row at hand. That is needed only if it has an error."""
    error = effect.error
    if error is not None and not may_know_why(filled(row)):
        error = Problem(error.code, _HIDDEN_TROUBLE)
    return replace(effect, result=codec.for_repeat(effect.result, None, is_own_thread=False), error=error)


def of_run(tx: Tx, run: Run, by: Principal, codec: Codec) -> Run:
    """Return the run with only its status, and the approvals and effects that the user's roles open."""
    theirs = {row.effect_id for row in queries.approvals_of(tx, run.id) if is_theirs(by, row)}
    approvals = [approval for approval in run.approvals if is_theirs(by, approval)]
    shown = theirs | {approval.id for approval in approvals}
    return replace(
        run,
        output=None,
        error=run.error and RunProblem(run.error.code, HIDDEN_ERROR),
        approvals=approvals,
        questions=[],
        waits=[wait for wait in run.waits if wait.id in shown],
        effects=[of_effect(tx, effect, codec) for effect in run.effects if effect.id in theirs],
        models={},
        request_id=None,
        request=None,
        limited=True,
    )


def unless_reader(tx: Tx, run: Run, by: Principal, codec: Codec) -> Run:
    """Return the whole run to its thread's starter or an operator, and the approver's view to anyone else."""
    return run if may_act_for(by, queries.get(tx, RunDetails, run.id).starter) else of_run(tx, run, by, codec)
