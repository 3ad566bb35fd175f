"""`client.crons`. A cron runs as its creator, so nobody else can change what it does: they can only stop it."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator

from counterfoil.core.errors import Forbidden, NotFound
from counterfoil.core.principal import OPERATOR
from counterfoil.core.values import moment
from counterfoil.server.auth import authorization, filters
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.authorization import Grant
from counterfoil.server.background import cron_schedule, cron_scheduler
from counterfoil.server.http.routing import CallerDep, Json, Name, ServiceDep, router
from counterfoil.server.runs import assistants, run_request
from counterfoil.server.sdk.requests import Body, Metadata, Paging, RunOptions
from counterfoil.server.service import Service
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.resources import crons
from counterfoil.store.resources.crons import CronDetails
from counterfoil.store.runs import runs
from counterfoil.store.schema import ThreadRecord, filled

routes = router("crons")

_OF_RUN = {*RunOptions.model_fields, "on_run_completed"}


def _aware(when: datetime) -> datetime:
    if not 1971 <= when.year < 9999:
        raise ValueError("the year is out of range")
    return when if when.tzinfo else when.replace(tzinfo=UTC)


class CronChange(RunOptions):
    clearable: ClassVar = ("end_time",)

    schedule: Name | None = None
    timezone: Name | None = None
    end_time: Annotated[datetime, AfterValidator(_aware)] | None = None
    enabled: bool = True
    on_run_completed: Literal["delete", "keep"] = "delete"

    @property
    def payload(self) -> dict[str, Any]:
        return self.model_dump(include=_OF_RUN, exclude_unset=True)


class CronCreate(CronChange):
    assistant_id: Name
    schedule: Name


class CronFilter(Body):
    assistant_id: Name | None = None
    thread_id: Name | None = None
    enabled: bool | None = None
    metadata: Metadata


class CronSearch(CronFilter, Paging):
    sort_by: Literal[
        "cron_id", "assistant_id", "thread_id", "created_at", "updated_at", "next_run_date", "end_time"
    ] = "created_at"


def _document(cron: CronDetails) -> dict[str, Any]:
    return {
        "cron_id": cron.id,
        "assistant_id": cron.assistant_id,
        "thread_id": cron.thread,
        "schedule": cron.schedule,
        "timezone": cron.timezone,
        "payload": {"assistant_id": cron.assistant_id, **cron_scheduler.payload_of(cron)},
        "metadata": cron.metadata,
        "user_id": cron.creator,
        "enabled": cron.enabled,
        "on_run_completed": None if cron.thread else cron.payload.get("on_run_completed", "delete"),
        "end_time": cron.end_at and moment(cron.end_at),
        "next_run_date": cron.next_at and moment(cron.next_at),
        "created_at": moment(cron.created_at),
        "updated_at": moment(cron.updated_at),
        "now": datetime.now(UTC),
    }


def _admitted(tx: Tx, granted: Grant, id: str) -> CronDetails:
    cron = crons.find(tx, granted.by.tenant, id)
    if cron is None or (granted.is_ruled and not granted.fits(cron.metadata)):
        raise NotFound(f"There is no cron {id!r}.")
    if not granted.admits(cron.creator, cron.metadata):
        raise Forbidden(f"Cron {id} is another user's. Ask its creator, or someone with the role {OPERATOR!r}.")
    return cron


async def _rehearse(
    service: Service, caller: Caller, thread: str | None, assistant_id: str, payload: dict[str, Any]
) -> tuple[str, ThreadRecord | None]:
    """Refuse now what would be refused each time that it fired. Returns the assistant's id, and the thread."""
    permit = await run_request.authorize(service, caller, cron_scheduler.run_for(assistant_id, payload).on(thread))
    intent, _ = await service.peek(lambda tx: run_request.look_up(tx, service, permit))
    await off_loop(intent.request, permit.asked.input)
    row = await service.read(lambda tx: permit.grant.thread(tx, thread)) if thread else None
    return intent.new_sdk_run.options["assistant_id"], row


def _after_handler(value: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The payload and the metadata. Handlers stamp either the cron's metadata or its payload's."""
    payload = CronChange.model_validate(value["payload"]).payload
    return payload, {**authorization.stamped(payload), **authorization.stamped(value)}


async def _create(service: Service, caller: Caller, thread: str | None, body: CronCreate) -> Json:
    caller.refuse_session("A cron")
    id, by, end = caller.new_id(), caller.by, body.end_time.timestamp() if body.end_time else None
    ids = {"cron_id": authorization.as_uuid(id), "thread_id": authorization.as_uuid(thread), "user_id": by.id}
    value = {**ids, **body.model_dump(include={"schedule", "end_time"}), "payload": body.payload, "metadata": {}}
    await authorization.grant(service, caller, "crons", "create", value)
    await off_loop(cron_schedule.require_a_time, body.schedule)
    payload, metadata = _after_handler(value)
    assistant_id, row = await _rehearse(service, caller, thread, body.assistant_id, payload)

    def create(tx: Tx) -> CronDetails:
        if caller.is_replaying and (earlier := crons.find(tx, by.tenant, id)):
            return earlier
        first = cron_schedule.next_time(body.schedule, body.timezone, tx.now, end)
        crons.create(
            tx,
            id=id,
            tenant=by.tenant,
            thread_id=row and runs.lock_thread(tx, row.id).id,
            assistant_id=assistant_id,
            creator=by.id,
            caller=caller.stored(),
            key_id=caller.key_id,
            payload=payload,
            metadata=metadata,
            end_at=end,
            next_at=first if body.enabled else None,
            **body.model_dump(include={"schedule", "timezone", "enabled"}),
        )
        return filled(crons.find(tx, by.tenant, id))

    return Json(_document(await service.write(create)))


@routes.post("/runs/crons")
async def create_cron(service: ServiceDep, caller: CallerDep, body: CronCreate) -> Json:
    return await _create(service, caller, None, body)


@routes.post("/threads/{thread_id}/runs/crons")
async def create_thread_cron(service: ServiceDep, caller: CallerDep, thread_id: Name, body: CronCreate) -> Json:
    return await _create(service, caller, thread_id, body)


async def _matching(service: Service, caller: Caller, body: CronFilter) -> list[dict[str, Any]]:
    assistant_id = body.assistant_id and assistants.id_of(service, body.assistant_id)
    value = {"limit": 0, "offset": 0, **body.model_dump(include={"limit", "offset", "metadata"})}
    value |= {"assistant_id": authorization.as_uuid(assistant_id), "thread_id": authorization.as_uuid(body.thread_id)}
    granted = await authorization.grant(service, caller, "crons", "search", value)
    wanted = authorization.stamped(value)
    return [
        _document(cron)
        for cron in await service.read(lambda tx: crons.of_tenant(tx, caller.by.tenant))
        if granted.admits(cron.creator, cron.metadata)
        and assistant_id in (None, cron.assistant_id)
        and body.thread_id in (None, cron.thread)
        and body.enabled in (None, cron.enabled)
        and filters.contains(cron.metadata, wanted)
    ]


@routes.post("/runs/crons/search")
async def search_crons(service: ServiceDep, caller: CallerDep, body: CronSearch) -> Json:
    found = await _matching(service, caller, body)
    return Json(body.page(found, body.sort_by), headers=body.headers(len(found)))


@routes.post("/runs/crons/count")
async def count_crons(service: ServiceDep, caller: CallerDep, body: CronFilter) -> int:
    return len(await _matching(service, caller, body))


@routes.get("/runs/crons/{cron_id}")
async def get_cron(service: ServiceDep, caller: CallerDep, cron_id: Name) -> Json:
    granted = await authorization.grant(service, caller, "crons", "read", {"cron_id": authorization.as_uuid(cron_id)})
    return Json(_document(await service.read(lambda tx: _admitted(tx, granted, cron_id))))


@routes.patch("/runs/crons/{cron_id}")
async def update_cron(service: ServiceDep, caller: CallerDep, cron_id: Name, body: CronChange) -> Json:
    value = {
        "cron_id": authorization.as_uuid(cron_id),
        "payload": body.payload,
        "schedule": body.schedule,
        "metadata": {},
    }
    granted = await authorization.grant(service, caller, "crons", "update", value)
    cron = await service.read(lambda tx: _admitted(tx, granted, cron_id))
    changes = body.model_dump(include={"schedule", "timezone", "enabled"}, exclude_unset=True)
    if body.model_fields_set != {"enabled"} or body.enabled:
        if cron.creator != caller.by.id:
            raise Forbidden(f"Cron {cron_id} runs as {cron.creator}, so others can only disable or delete it.")
        caller.refuse_session("A cron")
        payload, metadata = _after_handler(value)
        changes["payload"] = {**cron.payload, **payload}
        changes["metadata"] = authorization.checked_metadata(cron.metadata | metadata)
        changes |= {"caller": caller.stored(), "key_id": caller.key_id}
        await _rehearse(service, caller, cron.thread, cron.assistant_id, changes["payload"])
    if body.schedule is not None:
        await off_loop(cron_schedule.require_a_time, body.schedule)
    if "end_time" in body.model_fields_set:
        changes["end_at"] = body.end_time and body.end_time.timestamp()

    def update(tx: Tx) -> CronDetails:
        before = vars(_admitted(tx, granted, cron_id))
        now = {**before, **changes}
        is_retimed = any(now[name] != before[name] for name in ("schedule", "timezone", "end_at", "enabled"))
        if is_retimed or before["next_at"] is None:
            following = cron_schedule.next_time(now["schedule"], now["timezone"], tx.now, now["end_at"])
            crons.change(tx, cron_id, next_at=following if now["enabled"] else None)
        crons.change(tx, cron_id, **changes)
        return _admitted(tx, Grant(caller.by, is_ruled=True), cron_id)

    return Json(_document(await service.write(update)))


@routes.delete("/runs/crons/{cron_id}", status_code=204)
async def delete_cron(service: ServiceDep, caller: CallerDep, cron_id: Name) -> None:
    granted = await authorization.grant(service, caller, "crons", "delete", {"cron_id": authorization.as_uuid(cron_id)})
    await service.write(lambda tx: crons.delete(tx, _admitted(tx, granted, cron_id).id))
