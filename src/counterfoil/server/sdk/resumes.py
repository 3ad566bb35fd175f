"""A request that carries a waiting run on. Its `resume` never reaches the graph: it becomes decisions and answers.

1. An interrupt's id is that of one approval or question, and a value under it counts for that one only.
2. A bare value names no action. `bare_resumes` and `effect_reviews` say when it can stand for only one.
3. An `update` voids the approvals that are unused, whatever comes with it. Nobody has seen what it makes of them.
4. The run acts as its requester, so only they can steer it with `update` or `goto`.
5. All of a request is recorded, or none of it.
6. Nothing here decides a doubtful call. A client that approves whatever it is asked would send it twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from langgraph.types import Command

from counterfoil.core import limits
from counterfoil.core.approval import Answer, ApprovalStatus
from counterfoil.core.errors import Conflict, Expired, Forbidden, InvalidInput, NotFound
from counterfoil.core.principal import Principal
from counterfoil.core.run import LIVE, RunStatus
from counterfoil.engine import decisions, edits, resumption
from counterfoil.engine.approver_view import is_theirs
from counterfoil.engine.decisions import Decision
from counterfoil.engine.intake import Intake
from counterfoil.engine.resumption import Resume
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.execution import graph_commands
from counterfoil.graph.loading.loaded_graph import LoadedGraph, address
from counterfoil.graph.loading.run_config import Settings
from counterfoil.runtime import run_requests
from counterfoil.runtime.state import revisions, sdk_interrupts
from counterfoil.runtime.state.revisions import Revision
from counterfoil.server.runs.run_request import Commit, Intent, merged, require_room
from counterfoil.server.sdk import approver_replies, bare_resumes, commands, effect_reviews, responses, resume_values
from counterfoil.server.sdk.requests import RunCreate
from counterfoil.server.service import Service
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.effects import ledger, questions
from counterfoil.store.runs import queries, runs, sdk_runs
from counterfoil.store.runs.queries import ApprovalDetails, InThread, QuestionDetails
from counterfoil.store.schema import QuestionRecord, RunRecord, ThreadRecord
from counterfoil.store.waiting.asleep import is_asleep

_IDS_SHOWN = 5


@dataclass
class _Reply:
    run: RunRecord
    decisions: list[Decision] = field(default_factory=list)
    answers: dict[str, bytes] = field(default_factory=dict)
    edits: dict[str, tuple[ApprovalDetails, dict[str, Any]]] = field(default_factory=dict)
    """By id, each approval that is edited, with its new values."""
    has_access: bool = True
    standing: int = 0
    """How many of the run's approvals are pending, or given and unused."""


async def prepare(service: Service, intent: Intent, body: RunCreate, thread: ThreadRecord) -> Commit:
    read = partial(_read, service=service, intent=intent, body=body, thread=thread)
    reply = await off_loop(decisions.read_to_decide, service.worker.db, read)
    run, command, by = reply.run, body.command, intent.caller.by
    if body.after_seconds:
        await service.read(lambda tx: require_room(tx, service, by.tenant))
    if body.webhook is not None and await approver_replies.are_due(service, intent.caller, run.id):
        raise Forbidden("webhook: It would be sent the state of a thread that you may not read. Resume without it.")
    if service.graphs.source_of(run) is not intent.source:
        raise Conflict(f"Thread {thread.name!r} is paused in the graph {run.graph!r}. Resume it with that one.")
    loaded = await service.graph_to_read(thread)  # A factory's graph has to be made before it can be compared.
    await off_loop(service.worker.require_can_go_on, run.id)
    if reply.answers and command is not None and resume_values.by_id(command.resume) is None:
        await service.read(lambda tx: _check_bare_answer(tx, loaded, reply, thread, body.at, command.resume))
    if reply.edits:
        await service.loops.run(partial(_check_edits, service, reply))
    if command is None or not commands.steers(command):
        return partial(_record, intent, reply, None, None)
    if by.id != run.requester:
        raise Forbidden("Only the user who began this run can resume it with an update or a goto.")
    steer = await responses.reading(
        service, thread, lambda graph: commands.checked(graph, graph.get_state(address(thread.name)).values, command)
    )
    if not (steer.update and reply.standing):
        return partial(_record, intent, reply, steer, None)
    rejections = sum(decision.answer == Answer.REJECT for decision in reply.decisions)
    if rejections:  # A no needs no second asking.
        if rejections == len(reply.decisions) == reply.standing:
            return partial(_record, intent, reply, steer, None)
        raise InvalidInput("command.update: It would void the other approvals. Send the rejection without it first.")
    if body.after_seconds:
        raise InvalidInput("after_seconds: An update voids the pending approvals, so it cannot wait. Send it at once.")
    revision = await service.loops.run(lambda: revisions.revise(service.host, thread, by, [(steer.update, None)]))
    return partial(_record, intent, reply, Command(goto=steer.goto) if steer.goto else None, revision)


def _read(tx: Tx, service: Service, intent: Intent, body: RunCreate, thread: ThreadRecord) -> _Reply:
    command, by = body.command, intent.caller.by
    resume = command and command.resume
    by_id = resume_values.by_id(resume)
    try:
        intent.permit.grant.require(thread)
        has_access = True
    except (Forbidden, NotFound):  # A holder of an approval's role decides it, whoever's thread it is in.
        named = (queries.in_thread(tx, ApprovalDetails, thread.id, id) for id in by_id or ())
        if commands.steers(command) or not by_id or not all(it and is_theirs(by, it) for it in named):
            raise
        has_access = False
    run = runs.get(tx, thread.last_run_id) if thread.last_run_id else None
    if run is None or not (by_id or run.status in LIVE):  # By id, the caller is told what became of it.
        raise Conflict(
            f"Thread {thread.name!r} is not waiting for anything, so there is nothing to resume. Send new input.",
            code="not_paused",
        )
    standing = (ledger.approval_of(tx, it.id) for it in ledger.unsettled(tx, run.id) if not it.attempts)
    reply = _Reply(run, has_access=has_access, standing=sum(map(bool, standing)))
    try:
        if by_id is None and resume is not None:
            by_id = bare_resumes.meant(tx, thread, run, body.at, resume)
        for id, value in (by_id or {}).items():
            _add(tx, service, by, reply, id, value)
    except (Conflict, Expired) as stale:
        raise _with_advice(tx, reply, stale) from None
    if not by_id and run.status != RunStatus.WAITING:
        raise Conflict(f"Thread {thread.name!r} is busy. Let its run stop.", code="thread_busy")
    return reply


async def _check_edits(service: Service, reply: _Reply) -> None:
    for at, decision in enumerate(reply.decisions):
        if decision.approval_id in reply.edits:
            approval, values = reply.edits[decision.approval_id]
            change = await edits.change_of(service.worker, approval, decision.by, values)
            reply.decisions[at] = replace(decision, change=change)


def _check_bare_answer(
    tx: Tx, graph: LoadedGraph, reply: _Reply, thread: ThreadRecord, at: str | None, value: Any
) -> None:
    try:
        for id in reply.answers:
            effect_reviews.require_sole(tx, graph, reply.run, thread, at, id, value)
    except Conflict as stale:
        raise _with_advice(tx, reply, stale) from None


def _asking(tx: Tx, run: RunRecord) -> list[QuestionDetails]:
    return [question for question in queries.pending_questions(tx, run.id) if question.task_id is not None]


def _breakpoints(tx: Tx, run: RunRecord) -> list[QuestionDetails]:
    return [question for question in queries.pending_questions(tx, run.id) if question.task_id is None]


def _add(tx: Tx, service: Service, by: Principal, reply: _Reply, id: str, value: Any) -> None:
    thread_id = reply.run.thread_id
    if approval := queries.in_thread(tx, ApprovalDetails, thread_id, id):
        if approval.run_id != reply.run.id and runs.get(tx, approval.run_id).undoing is not None:
            where = f"Decide it in the console or at POST /v1/approvals/{id}/approve or /reject."
            raise Conflict(f"Approval {id} is for an undo, which is no part of the graph. {where}", code="undo_run")
        if approval.doubt is not None and approval.status == ApprovalStatus.PENDING:
            raise Conflict(sdk_interrupts.how_to_answer_doubtful(approval), code="doubtful_call")
        Decision(id, by, Answer.NEW).check(approval)
        resumption.require_unexpired(approval)
        given = resume_values.decision_on(approval, value)
        reply.decisions.append(Decision(id, by, given.answer, given.reason))
        if given.edited is not None:
            reply.edits[id] = approval, given.changes(approval)
        return
    question: QuestionRecord | None = queries.in_thread(tx, QuestionDetails, thread_id, id)
    if question is None and len(raised := questions.raised_as(tx, thread_id, id)) == 1:  # As `tasks` parts show it.
        question = raised[0]
    if question is None:
        raise Conflict(f"No approval or question of this thread has the id {id}.", code="unknown_interrupt")
    questions.require_pending(question)
    reply.answers[question.id] = service.host.packed_answer(question, value)


def _with_advice(tx: Tx, reply: _Reply, stale: Conflict | Expired) -> Conflict:
    if stale.code in ("doubtful_call", "undo_run"):  # Its message is the advice.
        return Conflict(stale.message, code=stale.code)
    run = reply.run
    pending = queries.pending_approvals(tx, run.id)

    def example(rows: Sequence[InThread], value: str) -> str:
        others = ", ".join(row.id for row in rows[1:_IDS_SHOWN])
        return f'send command={{"resume": {{"{rows[0].id}": {value}}}}}' + (f" (also pending: {others})" * bool(others))

    if not reply.has_access:
        advice = "GET /v1/approvals?status=pending lists those that are yours to decide."
    elif plain := [row for row in pending if row.doubt is None]:
        how = example(plain, resume_values.APPROVE)
        advice = f"Read the thread's interrupts. To approve the {plain[0].name} there, {how}."
    elif asked := _asking(tx, run):
        advice = f"Read the thread's interrupts. To answer, {example(asked, '...')}."
    elif _breakpoints(tx, run):
        advice = "To go on, start a run with no input."
    elif pending:
        advice = sdk_interrupts.how_to_answer_doubtful(pending[0])
    elif doubts := sdk_interrupts.in_doubt(tx, run.id):
        advice = f"The run waits for an outcome, which an operator gives at POST /v1/effects/{doubts[0].id}/resolve."
    elif is_asleep(tx, run.id):
        advice = f"No resume ends a timer, a signal or an accepted effect. GET /v1/runs/{run.id} lists its waits."
    else:
        advice = "Nothing is pending now."
    return Conflict(f"{stale.message} {advice}", code=stale.code)


def _record(intent: Intent, reply: _Reply, steer: Command[Any] | None, revision: Revision | None, tx: Tx) -> Intake:
    by, thread = intent.caller.by, runs.lock_thread(tx, reply.run.thread_id)
    run = runs.get(tx, reply.run.id)
    is_named = bool(reply.decisions or reply.answers) and steer is None and revision is None
    seen_at = None if is_named else reply.run.updated_at  # What names no id is meant for no later pause.
    try:
        resumption.require_unmoved(run, seen_at)
    except Conflict as moved:
        raise _with_advice(tx, reply, moved) from None
    if revision is not None:
        revision.store(tx)
        if runs.live_run(tx, thread) is None:
            raise Conflict("That update would leave the run nothing to do. Make it with update_state instead.")
    amendments = fresh_settings(tx, intent, run)
    if steer is not None:
        amendments["input"] = CODEC.pack(steer, "The command", limits.INPUT_BYTES)
    passed = _breakpoints(tx, run) if reply.has_access and not is_named else []
    answers = {question.id: CODEC.dump(None, "The answer") for question in passed} | reply.answers
    resume = Resume(by, [] if revision else reply.decisions, answers, amendments, graph_commands.jumps(steer), seen_at)
    if delay := intent.permit.asked.after_seconds:
        intent.caller.refuse_session("A resume with after_seconds")
        held = resumption.hold(tx, run, replace(resume, key_id=intent.caller.key_id), intent.new_sdk_run, delay)
        return Intake(None, sdk_runs.find(tx, held))
    try:
        return Intake(run, sdk_runs.find(tx, resumption.record(tx, run, resume, intent.new_sdk_run)))
    except (Conflict, Expired) as stale:
        raise _with_advice(tx, reply, stale) from None


def fresh_settings(tx: Tx, intent: Intent, run: RunRecord) -> dict[str, bytes]:
    """Return the run's `settings` if a resume changes them. A run with effects keeps its config, for their keys."""
    if intent.caller.by.id != run.requester:
        return {}
    old, new = Settings.unpack(run.settings), intent.settings
    settings = replace(old, breakpoints=new.breakpoints)
    if old.origin and new.origin:
        settings = replace(settings, origin={**old.origin, "user": new.origin["user"]})
        if not queries.effects_of(tx, run.id):
            context = {**(old.context or {}), **(new.context or {})}
            settings = replace(settings, context=context or None, config=merged(old.config, new.config))
    return {} if settings == old else {"settings": run_requests.packed_settings(intent.source, settings)}
