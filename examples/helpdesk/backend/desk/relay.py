"""Takes each ticket's jobs and approvals to the agent service, and records what comes back.

All that it knows is in the database: a job is started under its own request id, and events are read from the
ticket's cursor. So it can be stopped anywhere, and its answer to any trouble is to begin the ticket again.
"""

import asyncio
import logging

from agent_client.live import messages as wire
from channels.db import database_sync_to_async
from channels.layers import get_channel_layer
from django.db import transaction

from desk import agent, events, live
from desk.models import AT_REST, Job, Reply, Ticket

log = logging.getLogger(__name__)

CHANNEL = "relay"
RETRY_SECONDS = 1
# A fault of ours will not pass soon, and each try logs it.
FAULT_SECONDS = 10
# The agent service would refuse such a job again. Other refusals, such as a full queue, pass.
FINAL = (403, 409, 413, 422)


async def wake(ticket: Ticket) -> None:
    await get_channel_layer().send(CHANNEL, {"type": "wake", "ticket": ticket.pk})


async def run() -> None:
    tasks: dict[int, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:
        async for pk in Ticket.objects.exclude(state__in=AT_REST).values_list("pk", flat=True):
            tasks[pk] = group.create_task(_attend(pk))
        while True:
            pk = (await get_channel_layer().receive(CHANNEL))["ticket"]
            tasks = {key: task for key, task in tasks.items() if not task.done()}
            if pk in tasks:
                tasks[pk].cancel()
            tasks[pk] = group.create_task(_attend(pk))


async def _attend(pk: int) -> None:
    announcer = live.Announcer()
    while True:
        try:
            return await _follow(pk, announcer)
        except agent.Away:
            await asyncio.sleep(RETRY_SECONDS)
        except Exception:
            log.exception("Ticket %s could not be followed", pk)
            await asyncio.sleep(FAULT_SECONDS)


async def _follow(pk: int, announcer: live.Announcer) -> None:
    await announcer.tell(ticket := await _load(pk))
    async for reply in ticket.replies.filter(status="pending", approver__isnull=False).select_related("approver"):
        await _approve(reply)
    ticket = await _advance(await _load(pk), announcer)
    if ticket.state not in AT_REST:
        async with agent.following(ticket.customer.tenant, ticket.thread, ticket.cursor) as connection:
            while ticket.state not in AT_REST:
                ticket = await database_sync_to_async(events.record)(pk, await connection.receive())
                ticket = await _advance(ticket, announcer)


async def _advance(ticket: Ticket, announcer: live.Announcer) -> Ticket:
    """Start the next job, if it is its turn.

    A new run cancels the last, and a cancelled run cannot send its mail again. So a ticket is only "queued" once that
    run has ended, or waits on a draft that nobody has approved.
    """
    await announcer.tell(ticket)
    while ticket.state == "queued":
        await _start(ticket, await ticket.waiting_jobs.select_related("by").afirst())
        await announcer.tell(ticket := await _load(ticket.pk))
    return ticket


@database_sync_to_async
@transaction.atomic
def _load(pk: int) -> Ticket:
    ticket = Ticket.objects.locked().get(pk=pk)
    ticket.save_state()
    return ticket


async def _approve(reply: Reply) -> None:
    try:
        await agent.ask(reply.approver, wire.Approve(payload=wire.Approved(id=reply.approval_id)))
    except agent.Refused as refusal:
        if refusal.status not in FINAL:
            raise
        if refusal.status != 409:  # Which says that it is decided, perhaps by our last try. The events tell how.
            await _take_back(reply, str(refusal))


async def _start(ticket: Ticket, job: Job) -> None:
    run = wire.NewRun(
        input={"request": job.request},
        thread=ticket.thread,
        request_id=job.request_id,
        traceparent=job.traceparent or None,
        supersede=True,
    )
    try:
        job.run_id = (await agent.ask(job.by, wire.StartRun(payload=run))).run_id
    except agent.Refused as refusal:
        if refusal.status not in FINAL:
            raise
        await _give_up(job, str(refusal))
    else:
        await job.asave(update_fields=["run_id"])


@database_sync_to_async
@transaction.atomic
def _give_up(job: Job, why: str) -> None:
    Job.objects.filter(pk=job.pk).update(refused=True)
    events.leave_to_staff(job.ticket, job.request["message"], f"The assistant refused this: {why}")


@database_sync_to_async
@transaction.atomic
def _take_back(reply: Reply, why: str) -> None:
    Reply.objects.filter(pk=reply.pk).update(approver=None)
    events.note(reply.ticket, f"{reply.approver.first_name}'s approval was refused: {why}")
