"""The WebSocket's subscriptions: a thread's events as messages, and notice that the inbox has changed."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from counterfoil.core.run import Event, WaitKind
from counterfoil.engine import follower
from counterfoil.graph import progress
from counterfoil.graph.streaming import plain_json
from counterfoil.runtime import views
from counterfoil.runtime.telemetry.event_spans import ENDS
from counterfoil.runtime.telemetry.traces import encodable
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.recheck import Recheck
from counterfoil.server.service import Service
from counterfoil.server.v1 import permissions
from counterfoil.server.websocket import messages
from counterfoil.server.websocket.chanx_imports import BaseMessage
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import queries
from counterfoil.store.runs.queries import ApprovalDetails, QuestionDetails
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.streams import topics
from counterfoil.store.waiting import inbox

_STATUS_AFTER = {
    **dict.fromkeys(("run.accepted", "run.queued", "run.retried"), "queued"),
    **dict.fromkeys(("run.started", "run.recovered"), "running"),
    "run.waiting": "waiting",
}
_PLAIN: dict[str, type[BaseMessage]] = {
    "token": messages.TokenMessage,
    "reply.withdrawn": messages.WithdrawnMessage,
    "step": messages.StepMessage,
}


async def of_thread(
    service: Service, caller: Caller, thread: ThreadRecord, at: messages.Position
) -> AsyncIterator[BaseMessage]:
    recheck = Recheck(caller, lambda present: permissions.thread(service, present, "read", thread.name))
    async with aclosing(follower.follow(service.worker, thread.id, at.cursor, at.after_token, recheck)) as events:
        async for stored in events:
            event = replace(stored, data=encodable(stored.data))
            where = {"thread": thread.name, "seq": event.seq, "run_id": event.run_id, "at": event.at}
            message = None
            with suppress(ValidationError):  # Written by other code than this, as during a deploy.
                message = await _typed(service, caller, thread, event, where)
            other = {**where, "kind": event.kind, "data": event.data}
            yield message or messages.EventMessage.model_validate({"payload": other})


async def _typed(
    service: Service, caller: Caller, thread: ThreadRecord, event: Event, where: dict[str, Any]
) -> BaseMessage | None:
    def made(kind: type[BaseMessage], /, **fields: Any) -> BaseMessage:
        return kind.model_validate({"payload": {**event.data, **where, **fields}})

    topic, _, change = event.kind.partition(".")
    if topic == "approval":
        row = await service.read(lambda tx: queries.in_thread(tx, ApprovalDetails, thread.id, event.data[topic]))
        approval = await service.read(partial(views.approval_for, row=row, by=caller.by)) if row else None
        return made(messages.ApprovalMessage, change=change, approval=approval) if approval else None
    if topic == "question":
        asked = await service.read(lambda tx: queries.in_thread(tx, QuestionDetails, thread.id, event.data[topic]))
        question = plain_json.plain(views.question_of(asked)) if asked else None
        return made(messages.QuestionMessage, change=change, question=question) if question else None
    if topic == "effect":
        return made(messages.EffectMessage, change=change, effect_id=event.data["effect"])
    if topic in (WaitKind.TIMER, WaitKind.SIGNAL):
        wait = {"wait_id": event.data.get("wait"), "name": event.data.get("signal")}
        return made(messages.WaitMessage, kind=topic, change=change, **wait)
    if event.kind in ENDS:
        return made(messages.RunEndedMessage, status=change, **{it: event.data.get(it) for it in ("code", "message")})
    if event.kind in _STATUS_AFTER:
        return made(messages.RunMessage, status=_STATUS_AFTER[event.kind])
    if topic == "progress" and (kind := progress.declared.get(event.data["type"])):
        return messages.with_progress(kind, where, event.data["node"], event.data["value"])
    return made(_PLAIN[event.kind]) if event.kind in _PLAIN else None


async def of_inbox(service: Service, caller: Caller) -> AsyncIterator[BaseMessage]:
    """Yield a notice at once, and then at each change. None has content, so the lists' rules decide what is seen."""

    def read(tx: Tx) -> list[Any]:
        caller.require_key(tx)
        return inbox.fingerprint(tx, caller.by)

    before, recheck = None, Recheck(caller)
    with service.notifier.watching(topics.inbox_of(caller.by.tenant), *recheck.topics) as listener:
        while True:
            if (now := await service.read(read)) != before:
                before = now
                yield messages.InboxChanged()
            while not await recheck.wait(listener):
                pass
