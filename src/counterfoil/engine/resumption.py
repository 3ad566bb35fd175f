"""Carrying a waiting run on for an SDK request, at once or after a delay.

A delayed one is a held SDK run that names its run. It holds decisions and answers by id, so when its time comes it
can only count for what was pending when it was sent. Until then the thread stays paused, and others can decide.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import ormsgpack

from counterfoil.core.approval import Answer, ApprovalStatus
from counterfoil.core.errors import Conflict, Expired, Forbidden
from counterfoil.core.principal import Principal, restored, stored_roles
from counterfoil.core.run import MOVING, RunStatus
from counterfoil.core.sdk_run import NewSdkRun, SdkRunStatus
from counterfoil.engine.decisions import Decision
from counterfoil.engine.edits import Change
from counterfoil.store.db.database import Database
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import questions
from counterfoil.store.resources import api_keys
from counterfoil.store.runs import held_requests, queries, runs, sdk_runs, waits
from counterfoil.store.runs.queries import ApprovalDetails
from counterfoil.store.schema import ApprovalRecord, RunRecord, filled


@dataclass(frozen=True)
class Resume:
    by: Principal
    decisions: list[Decision] = field(default_factory=list)
    answers: dict[str, bytes] = field(default_factory=dict)
    """Packed answers, by the ids of their questions and breakpoints."""
    amendments: dict[str, bytes] = field(default_factory=dict)
    """The run's new `settings`, and a command as its `input`."""
    jumps: bool = False
    seen_at: float | None = None
    """Set where it holds only for the pause that was read: the run's `updated_at` then."""
    key_id: str | None = None
    """The API key that sent a delayed one, which has to be good still when its time comes."""


def require_unexpired(approval: ApprovalRecord) -> None:
    if approval.status == ApprovalStatus.EXPIRED:
        raise Expired(f"Approval {approval.id} has expired, and nothing was sent.")


def require_unmoved(run: RunRecord, seen_at: float | None) -> None:
    if seen_at is not None and not (run.status == RunStatus.WAITING and run.updated_at == seen_at):
        raise Conflict("The thread changed meanwhile.", code="thread_moved")


def record(tx: Tx, run: RunRecord, resume: Resume, new_sdk_run: NewSdkRun) -> str:
    """Record all of a resume and wake its run, whose thread is locked. Return the id of the SDK run that goes on."""
    if resume.amendments:
        runs.amend(tx, run.id, **resume.amendments)
    if resume.jumps:
        runs.note_redo(tx, run, runs.EVER)
    sdk_run_id = sdk_runs.begin_next(tx, run, new_sdk_run)
    for decision in resume.decisions:
        require_unexpired(decision.record(tx, queries.get(tx, ApprovalDetails, decision.approval_id)))
    for id, answer in resume.answers.items():
        questions.answer_if_pending(tx, questions.get(tx, id), answer, resume.by)
    if not (resume.decisions or resume.answers):  # As on LangGraph, this is how a client has paused nodes run again.
        waits.mark_woken(tx, run.id)
    runs.wake_if_waiting(tx, run.thread_id, run.id)
    return sdk_run_id


def hold(tx: Tx, run: RunRecord, resume: Resume, new_sdk_run: NewSdkRun, seconds: float) -> str:
    """Keep a resume for `record_due`, and return the id of its SDK run."""
    by, decisions = resume.by, [(it.approval_id, it.answer, it.reason) for it in resume.decisions]
    changes = json.dumps({it.approval_id: it.change.values for it in resume.decisions if it.change})
    rest = resume.answers, resume.amendments, resume.jumps, resume.seen_at, resume.key_id
    packed = ormsgpack.packb([[by.id, by.tenant, stored_roles(by)], decisions, changes, *rest])
    held_requests.hold_resume(tx, run, packed, new_sdk_run, seconds)
    return new_sdk_run.id


def _unpacked(packed: bytes) -> Resume:
    who, answers, changed, *rest = ormsgpack.unpackb(packed)
    by, changes = restored(*who), {id: Change(values) for id, values in json.loads(changed).items()}
    decisions = [Decision(id, by, Answer(answer), reason, change=changes.get(id)) for id, answer, reason in answers]
    return Resume(by, decisions, *rest)


def record_due(db: Database, sdk_run_ids: Sequence[str]) -> None:
    """Record the held resumes whose time has come. One that no longer applies ends its SDK run with the reason."""
    for sdk_run_id in sdk_run_ids:
        try:
            db.write(partial(_record_held, sdk_run_id=sdk_run_id))
        except (Conflict, Expired, Forbidden) as stale:
            db.write(partial(_fail_held, sdk_run_id=sdk_run_id, code=stale.code, message=stale.message))


def _record_held(tx: Tx, sdk_run_id: str) -> None:
    if (held := held_requests.locked(tx, sdk_run_id)) is None:
        return
    run, resume = runs.get(tx, filled(held.run_id)), _unpacked(filled(held.request))
    if run.status in MOVING or sdk_runs.open_of(tx, run):  # A thread has one open SDK run, so this waits its turn.
        return
    if run.status != RunStatus.WAITING:
        raise Conflict("The run that this would have resumed has ended.", code="not_paused")
    require_unmoved(run, resume.seen_at)
    if (status := api_keys.status_of(tx, resume.key_id)) != "active":
        raise Forbidden(f"The API key that sent this resume is now {status}, so it decides nothing.")
    if run.updated_at > held.created_at:  # It may have proposed an effect since, whose key may use its config.
        resume.amendments.pop("settings", None)
    record(tx, run, resume, NewSdkRun(held.opener, held.options, held.id))


def _fail_held(tx: Tx, sdk_run_id: str, code: str, message: str) -> None:
    if held_requests.locked(tx, sdk_run_id) is not None:
        error = {"error": code, "message": message}
        sdk_runs.close(tx, filled(sdk_runs.find(tx, sdk_run_id)), SdkRunStatus.ERROR, {"error": error})
