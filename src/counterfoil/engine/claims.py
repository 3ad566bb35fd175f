"""Claiming a run: taking its lease, and reading what its leg needs, in one transaction."""

from dataclasses import dataclass
from typing import Any

from counterfoil.core import limits
from counterfoil.core.errors import Problem
from counterfoil.core.run import Pinned, RunStatus
from counterfoil.engine.host import Driver, Host, Program
from counterfoil.engine.intake import Intake
from counterfoil.gate.usage.budget_meter import grants_of
from counterfoil.policy.document import Policy
from counterfoil.policy.source import restored
from counterfoil.store.db.transaction import Thread, Tx
from counterfoil.store.effects.budgets import Account
from counterfoil.store.runs import policies, runs, sdk_runs, stops
from counterfoil.store.runs.batch import Batch
from counterfoil.store.runs.runs import Owner
from counterfoil.store.schema import RunRecord, ThreadRecord
from counterfoil.store.state import checkpoints
from counterfoil.store.undoing import reliance

_CRASH_LOOP = Problem(
    "crash_loop",
    f"The run's process died {limits.RECOVERIES + 1} times in a row at the same step, so the run itself is the "
    "likely cause. Look for a step that runs out of memory or crashes Python, then retry the run.",
)


@dataclass(frozen=True)
class Claim:
    run: RunRecord
    thread: Thread
    policy: Policy
    granted: Account | None


Claimed = tuple[Claim, Driver]


def claim(tx: Tx, run: RunRecord, owner: Owner, policy: Pinned | None = None, **changes: Any) -> Claim:
    """Take the lease on a run whose thread is locked and free. `policy` saves reading the run's."""
    run = runs.claim(tx, run, owner, **changes)
    rules = restored(policy or policies.of_run(tx, run))
    return Claim(run, tx.lock(run.thread_id), rules, grants_of(tx, run, rules._ours.budget))


def claim_accepted(tx: Tx, accepted: Intake, owner: Owner, host: Host) -> Claimed | None:
    """Claim a new run in the transaction that accepted it, unless its program has yet to be made or to migrate."""
    run = accepted.run
    if run is None or accepted.policy is None or run.input is None:
        return None
    if (program := host.at_hand(run, new_on=tx.lock(run.thread_id))) is None:
        return None
    new = claim(tx, run, owner, accepted.policy)
    return new, program.begin(tx, new.run, new.thread, accepted.sdk_run)


def claim_if_free(
    tx: Tx, run: RunRecord, seen: ThreadRecord, owner: Owner, program: Program, migrated: Batch
) -> Claimed | None:
    """Claim a run that was found earlier, unless it has moved since. Fail a run that keeps killing its process."""
    run, thread = runs.locked(tx, run)
    if thread.checkpoint_seq != seen.checkpoint_seq or not runs.is_claimable(run, thread, owner, tx.now):
        return None
    if runs.recoveries_after_claim(run, thread) > limits.RECOVERIES:
        stops.end(tx, run, RunStatus.FAILED, error=_CRASH_LOOP)
        return None
    if problem := reliance.problem_of(tx, run, thread):  # Its request was held while the effect was undone.
        stops.end(tx, run, RunStatus.FAILED, error=problem)
        return None
    changed: dict[str, Any] = {}
    version = program.version or run.version  # An app that states none, such as a command, changes none.
    if migrated or (run.version, run.shape) != (version, program.shape):
        changed = {"version": version, "shape": program.shape}
        if run.input is None and (head := checkpoints.find(tx, thread.id, "")):
            # New code may give the open step's tasks new ids, and so reach their effects anew.
            changed |= runs.redo(thread, head.seq, run.redo_from)
            thread.checkpoint_seq += 1
    if migrated:
        migrated.save(tx, thread, run.id)
        tx.emit(thread.id, run.id, "run.migrated", version=program.version)
    new = claim(tx, run, owner, **changed)
    return new, program.begin(tx, new.run, thread, sdk_runs.open_of(tx, new.run))


def fail_if_free(tx: Tx, run_id: str, owner: Owner, problem: Problem) -> None:
    """Fail a run that cannot be claimed here, unless someone else has it."""
    run, thread = runs.locked(tx, runs.get(tx, run_id))
    if runs.is_claimable(run, thread, owner, tx.now):
        stops.end(tx, run, RunStatus.FAILED, error=problem)
