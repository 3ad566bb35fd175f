"""What an approver is shown of a run whose thread they may not read.

A role opens the approvals that need it and their effects, and not the conversation. Every way of deciding applies this
rule: `of_run` to a `Run`, and the server's SDK routes through `is_theirs` and `HIDDEN_ERROR`.
"""

from dataclasses import replace

from counterfoil.core.errors import Problem
from counterfoil.core.principal import Principal, may_act_for
from counterfoil.core.run import Run
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import RunDetails

# An exception's text often quotes the state.
HIDDEN_ERROR = "The run failed. Its thread's starter or an operator can read why."


def is_theirs(by: Principal, role: str | None) -> bool:
    """Return whether an approval that needs `role` is open to this user in anyone's thread."""
    return role is not None and role in by.roles


def of_run(tx: Tx, run: Run, by: Principal) -> Run:
    """Return the run with only its status, and the approvals and effects that the user's roles open."""
    theirs = {row.effect_id for row in queries.approvals_of(tx, run.id) if is_theirs(by, row.role)}
    approvals = [approval for approval in run.approvals if is_theirs(by, approval.role)]
    shown = theirs | {approval.id for approval in approvals}
    return replace(
        run,
        output=None,
        error=run.error and Problem(run.error.code, HIDDEN_ERROR),
        approvals=approvals,
        questions=[],
        waits=[wait for wait in run.waits if wait.id in shown],
        effects=[effect for effect in run.effects if effect.id in theirs],
        models={},
        request_id=None,
    )


def unless_reader(tx: Tx, run: Run, by: Principal) -> Run:
    """Return the whole run to its thread's starter or an operator, and the approver's view to anyone else."""
    return run if may_act_for(by, queries.get(tx, RunDetails, run.id).starter) else of_run(tx, run, by)
