"""The SDK's request for a run, which comes to a new run, a place in its thread's queue, or the last run going on.

Plain input needs no reading. Anything else is worked out from a reading of the thread, and then recorded in one
transaction that checks what it relied on. `resumes` has the requests that a waiting run takes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from counterfoil.core.errors import Conflict, CounterfoilError, InvalidInput
from counterfoil.core.run import RunStatus
from counterfoil.engine.intake import Intake
from counterfoil.graph.loading.loaded_graph import address
from counterfoil.graph.state import graph_migration, state_edit
from counterfoil.runtime import run_requests
from counterfoil.runtime.state import thread_state
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.http.problems import not_supported
from counterfoil.server.runs import run_request
from counterfoil.server.runs.run_request import Commit, Intent, Permit
from counterfoil.server.sdk import commands, remote_graph, responses, resumes, retries
from counterfoil.server.sdk.requests import Command, RunCreate
from counterfoil.server.service import Service
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import runs, sdk_runs
from counterfoil.store.runs.runs import Request
from counterfoil.store.schema import CheckpointRecord, RunRecord, ThreadRecord
from counterfoil.store.state import checkpoints


@dataclass(frozen=True)
class _ThreadSnapshot:
    last: RunRecord | None = None
    author: RunRecord | None = None
    head: CheckpointRecord | None = None
    base: CheckpointRecord | None = None
    """The checkpoint that the request names, unless that is the head: chat clients name the head every time."""

    @classmethod
    def read(cls, tx: Tx, thread: ThreadRecord, at: str | None) -> "_ThreadSnapshot":
        head = checkpoints.find(tx, thread.id, "")
        base = checkpoints.required(tx, thread, "", at) if at and not (head and head.id == at) else None
        last = runs.get(tx, thread.last_run_id) if thread.last_run_id else None
        return cls(last, thread_state.author_of(tx, thread), head, base)


async def prepare(service: Service, caller: Caller, name: str | None, body: RunCreate) -> Commit:
    """Return the transaction that records a cron's request. It is never a repeat, and drops no pause."""
    return await _prepare(service, await run_request.authorize(service, caller, body.on(name)), body)


async def prepare_for_client(
    service: Service, caller: Caller, name: str | None, body: RunCreate, idempotency_key: str | None
) -> Commit:
    """Return the transaction that records a client's request, or finds the SDK run that it has already made."""
    if body.after_seconds and caller.authenticate_again:  # A graph may still put off a run of its own.
        caller.refuse_session("A request with after_seconds")
    identity = await retries.identify(caller, name, body, idempotency_key)
    permit = await run_request.authorize(service, caller, body.on(name), identity.sdk_run_id if identity else None)
    if identity is None:
        return await _prepare(service, permit, body, drops_questions=True)
    permit = replace(permit, request_digest=identity.digest, has_key=identity.sdk_run_id is not None)
    try:
        commit = await _prepare(service, permit, body, identity.stamp, drops_questions=True)
    except CounterfoilError:  # The request may no longer apply just because it has been carried out.
        if (earlier := await service.read(partial(identity.earlier, permit=permit))) is None:
            raise
        return lambda _: Intake(None, earlier)
    return partial(identity.once, permit, commit)


async def _prepare(
    service: Service,
    permit: Permit,
    body: RunCreate,
    stamp: Callable[[Request], Request] = lambda request: request,
    *,
    drops_questions: bool = False,
) -> Commit:
    """Work out what a request comes to, and return the transaction that records it."""
    caller, command = permit.caller, body.command
    is_resume = command is not None and command.resume is not None
    if is_resume or commands.steers(command):  # A handler may have added one.
        permit = replace(permit, asked=replace(permit.asked, input=None))
    input = permit.asked.input
    if body.checkpoint.checkpoint_ns:
        raise not_supported(
            "checkpoint: Running from a subgraph's checkpoint", "Name a checkpoint of the thread itself."
        )
    drops_questions &= input is not None
    accept = partial(
        run_request.accept, service=service, if_busy=body.multitask_strategy, drops_questions=drops_questions
    )
    if input is not None and command is None and not body.at and not remote_graph.is_resuming(body):
        packed = await off_loop(run_requests.packed_input, input)
        return partial(accept, permit=permit, request_for=lambda intent: stamp(intent.request(input, packed)))

    intent, thread = await service.peek(partial(run_request.look_up, service=service, permit=permit))
    if thread is None and permit.new_thread is None:
        raise authorization.no_thread(permit.thread)
    if is_resume:
        if thread is None:
            raise InvalidInput("command.resume: There is nothing to resume without a thread.")
        return await resumes.prepare(service, intent, body, thread)
    if thread is None and body.at:
        raise InvalidInput("checkpoint: A new thread has no checkpoint to begin from.")
    snapshot, permit = _ThreadSnapshot(), intent.permit
    if thread is not None:
        permit.grant.require(thread)
        if remote_graph.is_resuming(body) and (
            meant := await service.read(partial(remote_graph.meant, body=body, thread=thread))
        ):
            again = await run_request.authorize(service, caller, meant.on(thread.name), permit.sdk_run_id)
            return await _prepare(
                service, replace(again, request_digest=permit.request_digest, has_key=permit.has_key), meant
            )
        snapshot = await service.peek(partial(_ThreadSnapshot.read, thread=thread, at=body.at))
        permit = replace(permit, new_thread=None)  # What is worked out here holds only for this thread.
    if thread and (last := snapshot.last) and input is None and snapshot.base is None and not commands.ends(command):
        if last.status == RunStatus.WAITING:
            return await resumes.prepare(service, intent, body, thread)
        is_own = last.requester == caller.by.id and service.graphs.source_of(last) is intent.source
        is_plain = thread.redo_from is None and not (commands.steers(command) or body.after_seconds)
        if last.status == RunStatus.FAILED and is_own and is_plain:
            await off_loop(service.worker.require_can_go_on, last.id)
            return partial(_retry, intent, last)
    request = stamp(await _request(service, intent, body, thread, snapshot))
    return partial(accept, permit=permit, request_for=lambda _: request, dismisses=commands.ends(command))


async def _request(
    service: Service, intent: Intent, body: RunCreate, thread: ThreadRecord | None, snapshot: _ThreadSnapshot
) -> Request:
    base, command, input = snapshot.base, body.command, intent.permit.asked.input
    if thread is not None and base is not None:
        loaded = await service.graph_to_read(thread, intent.caller.user_fields)
        if base.version in loaded.migrations:
            raise state_edit.outdated(base)
        await off_loop(graph_migration.require_forkable, loaded, service.db, thread, base)
    if command and commands.steers(command) and not (commands.ends(command) and snapshot.head is None):
        input = await _command(service, intent, command, thread, snapshot)
    if input is not None:
        return replace(await off_loop(intent.request, input), base_id=base.id if base else None)
    if snapshot.head is None:
        raise InvalidInput("input: This thread has no state to go on from, so the run needs an input. It may be {}.")
    request = replace(await off_loop(intent.request, {}), continues=True)
    if base is not None:
        return replace(request, input=run_requests.packed_input(None), base_id=base.id)
    # Under the shape that its state was left by, so that a change of the graph is noticed when it is claimed.
    return replace(request, input=None, shape=snapshot.author.shape if snapshot.author else request.shape)


async def _command(
    service: Service, intent: Intent, command: Command, thread: ThreadRecord | None, snapshot: _ThreadSnapshot
) -> Any:
    if thread is None or snapshot.head is None:
        graph = (await service.graph_for(intent.caller.by, intent.source.name, intent.settings)).graph
        return commands.checked(graph, {}, command)
    where = address(thread.name, "", snapshot.base.id if snapshot.base else None)
    return await responses.reading(
        service, thread, lambda it: commands.checked(it, it.get_state(where).values, command), intent.caller
    )


def _retry(intent: Intent, seen: RunRecord, tx: Tx) -> Intake:
    run, thread = runs.locked(tx, seen)
    if thread.last_run_id != run.id or run.status != RunStatus.FAILED:
        raise Conflict(f"Thread {thread.name!r} changed meanwhile. Read its state again.", code="thread_moved")
    if settings := resumes.fresh_settings(tx, intent, run):
        runs.amend(tx, run.id, **settings)
    sdk_run_id = sdk_runs.begin_next(tx, run, intent.new_sdk_run)
    runs.retry_if_failed(tx, run, intent.caller.by)
    return Intake(run, sdk_runs.find(tx, sdk_run_id))
