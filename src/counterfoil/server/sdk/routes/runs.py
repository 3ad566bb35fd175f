"""`client.runs`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote

from fastapi import Body as InBody
from fastapi import Header, Query, Response

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, InvalidInput, NotFound
from counterfoil.core.sdk_run import UNFINISHED
from counterfoil.engine.intake import Intake
from counterfoil.graph.streaming.sdk_recorder import MODES
from counterfoil.server.auth import authorization
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.recheck import Recheck
from counterfoil.server.http.routing import CallerDep, Json, Limit, Name, Offset, ServiceDep, router
from counterfoil.server.runs.run_request import Commit
from counterfoil.server.sdk import approver_replies, new_runs, responses, retries, sse
from counterfoil.server.sdk.requests import Body, Ids, NewId, RunCreate, Selection, selected
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import sdk_runs, thread_search, threads
from counterfoil.store.runs.sdk_runs import SdkRun
from counterfoil.store.schema import ThreadRecord, filled
from counterfoil.store.waiting.asleep import is_asleep

routes = router("runs")

T = TypeVar("T")

Action = Literal["interrupt", "rollback"]
IdempotencyKey = Annotated[
    Name | None,
    Header(alias="Idempotency-Key", description="The same key from the same user, on one thread, is one run."),
]
Phase = Literal["pending", "running", "error", "success", "timeout", "interrupted"]


class BatchItem(RunCreate):
    thread_id: NewId | None = None


class Cancellation(Body):
    thread_id: Name | None = None
    run_ids: Ids | None = None
    status: Literal["pending", "running", "all"] | None = None


async def _create(service: Service, caller: Caller, thread: str | None, body: RunCreate, key: str | None) -> SdkRun:
    commit = await new_runs.prepare_for_client(service, caller, thread, body, key)
    return filled((await service.dispatcher.submit(commit)).sdk_run)


async def _begin(service: Service, commit: Commit, subscribe: Callable[[str], T]) -> tuple[SdkRun, T]:
    """Accept a run for a client that stays. `subscribe` is given the SDK run's id before that can have any output."""
    subscriptions = []

    def commit_and_subscribe(tx: Tx) -> Intake:
        accepted = commit(tx)
        subscriptions.append(subscribe(filled(accepted.sdk_run).id))
        return accepted

    return filled((await service.dispatcher.submit(commit_and_subscribe, eager=True)).sdk_run), subscriptions[-1]


def _where(sdk_run: SdkRun, rejoin: str | None = None) -> dict[str, str]:
    path = f"/threads/{quote(sdk_run.thread, safe='')}/runs/{sdk_run.id}"
    return {"Content-Location": path, **({"Location": f"{path}/{rejoin}"} if rejoin else {})}


async def _stop(service: Service, caller: Caller, sdk_run: SdkRun, action: Action, why: str = "cancelled") -> None:
    await service.write(lambda tx: threads.stop_sdk_run(tx, sdk_run.id, caller.by, why, roll_back=action == "rollback"))


async def _to_stop(service: Service, caller: Caller, thread: str, sdk_run_id: str, action: Action) -> SdkRun:
    row = await authorization.thread(service, caller, "update", thread, action=action, metadata={})
    return await service.read(lambda tx: _in_thread(tx, row, sdk_run_id))


def _cancel_on_leaving(service: Service, caller: Caller, sdk_run: SdkRun, is_wanted: bool) -> sse.OnLeaving:
    async def cancel() -> None:
        with suppress(Conflict, *authorization.DENIALS):
            latest = await _to_stop(service, caller, sdk_run.thread, sdk_run.id, "interrupt")
            # Nobody keeps a page open for the days that a run may sleep.
            is_awake = not await service.read(lambda tx: is_asleep(tx, latest.run_id))
            if latest.status in UNFINISHED and is_awake and not service.worker.is_closing:
                await _stop(service, caller, latest, "interrupt", "its client disconnected")

    return cancel if is_wanted else None


def _in_thread(tx: Tx, thread: ThreadRecord, sdk_run_id: str) -> SdkRun:
    sdk_run = sdk_runs.find(tx, sdk_run_id)
    if sdk_run is None or sdk_run.thread_id != thread.id or sdk_run.is_hidden:
        raise NotFound(f"Thread {thread.name!r} has no run {sdk_run_id!r}.")
    return sdk_run


async def _readable(service: Service, caller: Caller, name: str, sdk_run_id: str) -> SdkRun:
    """Find an SDK run. An approver can follow the one that their decision began, in anyone's thread."""
    value = {"thread_id": authorization.as_uuid(name), "run_id": authorization.as_uuid(sdk_run_id)}
    granted = await authorization.grant(service, caller, "threads", "read", value)

    def read(tx: Tx) -> SdkRun:
        thread, sdk_run = thread_search.find(tx, caller.by.tenant, name), sdk_runs.find(tx, sdk_run_id)
        is_opener = thread and sdk_run and sdk_run.thread_id == thread.id and sdk_run.opener == caller.by.id
        return _in_thread(tx, thread if thread and is_opener else granted.thread(tx, name), sdk_run_id)

    return await service.peek(read)


async def _is_approver(service: Service, caller: Caller, sdk_run: SdkRun, body: RunCreate) -> bool:
    """Return whether this request is due only an approver's view. Nothing but a resume gets in by a role."""
    is_resume = body.command is not None and body.command.resume is not None
    return is_resume and await approver_replies.are_due(service, caller, sdk_run.run_id)


async def _joined(service: Service, caller: Caller, name: str, sdk_run_id: str) -> tuple[SdkRun, bool, Recheck]:
    """Return an SDK run to follow, whether the caller is due only an approver's view, and a check that this holds."""

    async def find(who: Caller) -> tuple[SdkRun, bool]:
        sdk_run = await _readable(service, who, name, sdk_run_id)
        return sdk_run, sdk_run.opener == who.by.id and await approver_replies.are_due(service, who, sdk_run.run_id)

    sdk_run, is_approver = await find(caller)

    async def authorize(present: Caller) -> None:
        if (await find(present))[1] and not is_approver:
            raise authorization.no_thread(name)

    return sdk_run, is_approver, Recheck(caller, authorize)


async def _described(service: Service, caller: Caller, sdk_run: SdkRun, body: RunCreate) -> dict[str, Any]:
    """Describe an SDK run. An approver's decision can join someone else's, whose metadata is then left out."""
    hides_metadata = await _is_approver(service, caller, sdk_run, body) and sdk_run.opener != caller.by.id
    return responses.of_sdk_run(sdk_run) | ({"metadata": {}} if hides_metadata else {})


@routes.post("/threads/{thread_id}/runs")
async def create_run(
    service: ServiceDep, caller: CallerDep, thread_id: NewId, body: RunCreate, key: IdempotencyKey = None
) -> Json:
    sdk_run = await _create(service, caller, thread_id, body, key)
    return Json(await _described(service, caller, sdk_run, body), headers=_where(sdk_run))


@routes.post("/runs")
async def create_stateless_run(
    service: ServiceDep, caller: CallerDep, body: RunCreate, key: IdempotencyKey = None
) -> Json:
    sdk_run = await _create(service, caller, None, body, key)
    return Json(responses.of_sdk_run(sdk_run), headers=_where(sdk_run))


@routes.post("/runs/batch")
async def create_runs(
    service: ServiceDep,
    caller: CallerDep,
    items: Annotated[list[BatchItem], InBody(min_length=1, max_length=limits.PAGE)],
    key: IdempotencyKey = None,
) -> Json:
    """All are accepted, or none."""
    commits = [
        await new_runs.prepare_for_client(
            service,
            replace(caller, planned=caller.planned[number:]),
            item.thread_id,
            item,
            key and retries.key_in_batch(key, number),
        )
        for number, item in enumerate(items)
    ]
    made = await service.dispatcher.submit(lambda tx: [filled(commit(tx).sdk_run) for commit in commits])
    accepted = zip(made, items, strict=True)
    return Json([await _described(service, caller, sdk_run, item) for sdk_run, item in accepted])


async def _stream(service: Service, caller: Caller, thread: str | None, body: RunCreate, key: str | None) -> Response:
    commit = await new_runs.prepare_for_client(service, caller, thread, body, key)
    sdk_run, tail = await _begin(service, commit, service.notifier.tail_of)
    on_leaving = _cancel_on_leaving(service, caller, sdk_run, body.on_disconnect == "cancel")
    if await _is_approver(service, caller, sdk_run, body):
        parts = sse.for_approver(service, caller, Recheck(caller), sdk_run, ())
    else:
        parts = sse.of_sdk_run(service, caller, Recheck(caller), sdk_run, None, (), tail)
    return sse.EventStream(parts, _where(sdk_run, "stream"), on_leaving)


@routes.post("/threads/{thread_id}/runs/stream", response_class=sse.EventStream)
async def stream_run(
    service: ServiceDep, caller: CallerDep, thread_id: NewId, body: RunCreate, key: IdempotencyKey = None
) -> Response:
    return await _stream(service, caller, thread_id, body, key)


@routes.post("/runs/stream", response_class=sse.EventStream)
async def stream_stateless_run(
    service: ServiceDep, caller: CallerDep, body: RunCreate, key: IdempotencyKey = None
) -> Response:
    return await _stream(service, caller, None, body, key)


async def _wait(service: Service, caller: Caller, thread: str | None, body: RunCreate, key: str | None) -> Response:
    if "stream_mode" not in body.model_fields_set:  # Nobody is going to read one.
        body.stream_mode = []
    commit = await new_runs.prepare_for_client(service, caller, thread, body, key)
    sdk_run, awaited = await _begin(service, commit, service.host.awaiting)
    on_leaving = _cancel_on_leaving(service, caller, sdk_run, body.on_disconnect == "cancel")
    is_approver = await _is_approver(service, caller, sdk_run, body)
    result = sse.result(service, caller, Recheck(caller), sdk_run, awaited, is_approver=is_approver)
    return sse.late_json(result, _where(sdk_run, "join"), on_leaving)


@routes.post("/threads/{thread_id}/runs/wait")
async def wait_for_run(
    service: ServiceDep, caller: CallerDep, thread_id: NewId, body: RunCreate, key: IdempotencyKey = None
) -> Response:
    return await _wait(service, caller, thread_id, body, key)


@routes.post("/runs/wait")
async def wait_for_stateless_run(
    service: ServiceDep, caller: CallerDep, body: RunCreate, key: IdempotencyKey = None
) -> Response:
    return await _wait(service, caller, None, body, key)


@routes.get("/threads/{thread_id}/runs")
async def list_runs(
    service: ServiceDep,
    caller: CallerDep,
    thread_id: Name,
    limit: Limit = 10,
    offset: Offset = 0,
    status: Phase | None = None,
    select: Annotated[Selection | None, Query()] = None,
) -> Json:
    thread = await authorization.thread(service, caller, "read", thread_id)
    found = await service.read(lambda tx: sdk_runs.of_thread(tx, thread.id, status, offset, limit))
    return Json([selected(responses.of_sdk_run(sdk_run), select) for sdk_run in found])


@routes.get("/threads/{thread_id}/runs/{run_id}")
async def get_run(service: ServiceDep, caller: CallerDep, thread_id: Name, run_id: Name) -> Json:
    return Json(responses.of_sdk_run(await _readable(service, caller, thread_id, run_id)))


@routes.get("/threads/{thread_id}/runs/{run_id}/join")
async def join_run(
    service: ServiceDep, caller: CallerDep, thread_id: Name, run_id: Name, cancel_on_disconnect: bool = False
) -> Response:
    sdk_run, is_approver, recheck = await _joined(service, caller, thread_id, run_id)
    on_leaving = _cancel_on_leaving(service, caller, sdk_run, cancel_on_disconnect)
    result = sse.result(service, caller, recheck, sdk_run, service.host.awaiting(sdk_run.id), is_approver=is_approver)
    return sse.late_json(result, _where(sdk_run, "join"), on_leaving)


@routes.get("/threads/{thread_id}/runs/{run_id}/stream", response_class=sse.EventStream)
async def join_run_stream(
    service: ServiceDep,
    caller: CallerDep,
    thread_id: Name,
    run_id: Name,
    cancel_on_disconnect: bool = False,
    stream_mode: Annotated[list[str], Query()] = [],  # noqa: B006
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """From its beginning, or from `Last-Event-ID`. Only the modes that the run was created with are on record."""
    modes = sse.modes_in(stream_mode, MODES)
    sdk_run, is_approver, recheck = await _joined(service, caller, thread_id, run_id)
    query = "&".join(
        [*(f"stream_mode={mode}" for mode in sorted(modes)), *["cancel_on_disconnect=1"] * cancel_on_disconnect]
    )
    headers = _where(sdk_run, f"stream?{query}" if query else "stream")
    on_leaving = _cancel_on_leaving(service, caller, sdk_run, cancel_on_disconnect)
    if is_approver:
        parts = sse.for_approver(service, caller, recheck, sdk_run, modes)
    else:
        parts = sse.of_sdk_run(service, caller, recheck, sdk_run, last_event_id, modes)
    return sse.EventStream(parts, headers, on_leaving)


@routes.post("/threads/{thread_id}/runs/{run_id}/cancel", status_code=204)
async def cancel_run(
    service: ServiceDep, caller: CallerDep, thread_id: Name, run_id: Name, action: Action = "interrupt"
) -> None:
    """It has stopped by the time this returns. `rollback` also removes its checkpoints, but never its effects."""
    try:
        await _stop(service, caller, await _to_stop(service, caller, thread_id, run_id, action), action)
    except Conflict as error:
        if error.code != "ended":
            raise
        raise NotFound(error.message, code=error.code) from None  # What clients of LangGraph's server catch.


@routes.post("/runs/cancel", status_code=204)
async def cancel_runs(service: ServiceDep, caller: CallerDep, body: Cancellation, action: Action = "interrupt") -> None:
    """By `status`, it passes over the runs that are not the caller's to cancel."""
    if body.thread_id is not None and body.run_ids and body.status is None:
        found = [await _to_stop(service, caller, body.thread_id, id, action) for id in body.run_ids]
    elif body.status is not None and not body.run_ids:
        phases, found = ("pending", "running") if body.status == "all" else (body.status,), []
        for sdk_run in await service.read(lambda tx: sdk_runs.unfinished(tx, caller.by.tenant, phases)):
            with suppress(*authorization.DENIALS):
                if body.thread_id in (None, sdk_run.thread):
                    found.append(await _to_stop(service, caller, sdk_run.thread, sdk_run.id, action))
    else:
        raise InvalidInput("Send either a status, or a thread_id with run_ids.")
    for sdk_run in sorted(found, key=lambda it: it.run_id is not None):  # Or stopping one would start the next.
        with suppress(Conflict):
            await _stop(service, caller, sdk_run, action)


@routes.delete("/threads/{thread_id}/runs/{run_id}", status_code=204)
async def delete_run(service: ServiceDep, caller: CallerDep, thread_id: Name, run_id: Name) -> None:
    """It is gone from these routes. Its checkpoints and effects stay."""
    thread = await authorization.thread(service, caller, "delete", thread_id, run_id=authorization.as_uuid(run_id))

    def delete(tx: Tx) -> None:
        tx.lock(thread.id)
        sdk_run = _in_thread(tx, thread, run_id)
        if sdk_run.phase == "running":
            raise Conflict(f"Run {sdk_run.id} is still running. Cancel it first.", code="running")
        if sdk_run.status in UNFINISHED:
            threads.stop_sdk_run(tx, sdk_run.id, caller.by, "deleted", roll_back=False)
        sdk_runs.hide(tx, sdk_run.id)

    await service.write(delete)
