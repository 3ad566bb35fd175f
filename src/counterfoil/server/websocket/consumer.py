"""One connection. Each message is authenticated and counted like a request, and does what its route under `/v1` does.

Messages are handled one at a time, so replies come in order, and a flood waits in its sender's socket.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.websockets import WebSocketDisconnect

from counterfoil.core import limits
from counterfoil.core.approval import Answer
from counterfoil.core.errors import Conflict, CounterfoilError, Forbidden, InvalidInput
from counterfoil.core.run import Run
from counterfoil.graph.streaming import plain_json
from counterfoil.server.auth.authentication import Admitter, Caller
from counterfoil.server.http import problems
from counterfoil.server.http.request_body import parsed
from counterfoil.server.http.routing import traced
from counterfoil.server.v1 import actions, callbacks, lists, permissions, undo
from counterfoil.server.websocket import as_request, messages, subscriptions
from counterfoil.server.websocket.chanx_imports import (
    AsyncJsonWebsocketConsumer,
    BaseMessage,
    channel,
    current_ref,
    ws_handler,
)
from counterfoil.server.websocket.messages import Accepted, Done, Refusal, Welcome
from counterfoil.store.runs.queries import EffectDetails, RunDetails

log = logging.getLogger("counterfoil")

# For a connection to show who it is.
_HELLO_SECONDS = 10.0
_SUBSCRIPTIONS = 100
_INBOX = ""  # No thread has this name.
_UNAUTHENTICATED, _TRY_AGAIN = 4401, 1013


@channel(name="live", description="Follow threads, start runs and decide what they wait for.")
class LiveConsumer(AsyncJsonWebsocketConsumer):
    channel_layer_alias = ""  # The database carries events between processes.
    camelize, send_completion, log_websocket_message = False, False, False

    def __init__(self, admitter: Admitter) -> None:
        super().__init__()
        self._admitter, self._service = admitter, admitter.service
        self._token: str | None = None
        self._caller: Caller | None = None
        self._feeds: dict[str, asyncio.Task[None]] = {}

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        deadline = asyncio.create_task(self._close_unless_known())
        try:
            with suppress(WebSocketDisconnect):
                await super().__call__(scope, receive, send)
        finally:
            for task in (deadline, *self._feeds.values()):
                task.cancel()

    async def _close_unless_known(self) -> None:
        await asyncio.sleep(_HELLO_SECONDS)
        if self._caller is None:
            await self._close(_UNAUTHENTICATED)

    async def _close(self, code: int) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # It has been closed already.
            await self.close(code)

    async def websocket_disconnect(self, message: Any) -> None:
        raise WebSocketDisconnect  # chanx's own would print a line for each.

    async def send_message(self, message: BaseMessage, *, validate: bool = False) -> None:
        if isinstance(message, messages.Reply):
            message.ref = current_ref.get()
        with suppress(RuntimeError):  # It has been closed.
            await self.send(text_data=plain_json.dumps(dict(message)).decode())

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **_: Any) -> None:
        current_ref.set(None)
        try:
            if text_data is None:
                raise InvalidInput("Send JSON as a text frame.", code="not_json")
            content = await parsed(text_data.encode())
        except CounterfoilError as error:
            with suppress(ValueError, RecursionError):  # JSON that cannot be stored still has a sender who waits.
                current_ref.set(_ref_in(await asyncio.to_thread(json.loads, text_data or "")))
            await self._refuse(error)
        else:
            current_ref.set(_ref_in(content))
            await self.handle_json(content)

    async def receive_message(self, message: BaseMessage) -> None:
        token = message.payload.token if isinstance(message, messages.Hello) else self._token
        with_body = self._admitter.asks_for("body", "request", "scope")
        request_with = partial(as_request.request_for, message, self.scope, with_body=with_body)
        caller = await self._admitter.admit(request_with(token))
        if caller.authenticate_again is not None:  # A later `hello` renews the token for what is being followed.
            caller = replace(caller, authenticate_again=lambda: self._admitter.authenticate(request_with(self._token)))
        if self._caller is not None and (caller.by.id, caller.by.tenant) != (self._by.by.id, self._by.by.tenant):
            raise Forbidden("A connection belongs to one user. Open another for this one.", code="other_user")
        self._caller, self._token = caller, token
        await super().receive_message(message)

    @property
    def _by(self) -> Caller:
        assert self._caller is not None
        return self._caller

    async def _refuse(self, error: Exception) -> None:
        if isinstance(error, WebSocketDisconnect):
            raise error
        problem = problems.details_of(error)
        if problem.status == 500:
            log.error("A message could not be handled", exc_info=error)
        await self.send_message(Refusal(payload=problem))
        if problem.status == 401:
            await self._close(_UNAUTHENTICATED)

    async def handle_validation_error(self, error: ValidationError) -> None:
        found = [{**it, "loc": it["loc"] or ("message",)} for it in error.errors()]
        await self._refuse(RequestValidationError(found))

    async def handle_json_processing_error(self, error: Exception) -> None:
        await self._refuse(error)

    async def handle_message_handler_error(self, error: Exception, action: str, message: BaseMessage) -> None:
        await self._refuse(error)

    async def _begin(self, name: str, feed: AsyncIterator[BaseMessage]) -> None:
        """Reply to a subscription, and then start passing on its feed, so that the reply comes first."""
        self._end(name)
        if len(self._feeds) >= _SUBSCRIPTIONS:
            raise InvalidInput(f"A connection can follow {_SUBSCRIPTIONS} threads. Unsubscribe from one.")
        await self.send_message(Done())
        self._feeds[name] = asyncio.create_task(self._pass_on(feed))

    def _end(self, name: str) -> None:
        if task := self._feeds.pop(name, None):
            task.cancel()

    async def _pass_on(self, feed: AsyncIterator[BaseMessage]) -> None:
        """Send a feed's messages. If it fails, close the connection, so that the client resumes from its cursor."""
        current_ref.set(None)
        with suppress(WebSocketDisconnect):
            try:
                async with aclosing(cast(Any, feed)):
                    async for message in feed:
                        await self.send_message(message)
            except Exception as error:
                await self._refuse(error)
            await self._close(_TRY_AGAIN)

    @ws_handler(action="hello", summary="Authenticate, or renew a token")
    async def hello(self, message: messages.Hello) -> Welcome | Refusal:
        return Welcome(payload=await lists.get_me(self._by))

    @ws_handler(action="subscribe", summary="Follow a thread from a cursor", output_type=Done | Refusal)
    async def subscribe(self, message: messages.Subscribe) -> None:
        thread = await permissions.thread(self._service, self._by, "read", message.payload.thread)
        if message.payload.cursor > thread.event_seq:  # Or its events up to there would be passed over in silence.
            why = f"Thread {thread.name!r} has had only {thread.event_seq} events. It may have been made anew."
            raise Conflict(f"{why} Subscribe from 0.", code="unknown_cursor")
        await self._begin(thread.name, subscriptions.of_thread(self._service, self._by, thread, message.payload))

    @ws_handler(action="unsubscribe", summary="Stop following a thread")
    async def unsubscribe(self, message: messages.Unsubscribe) -> Done | Refusal:
        self._end(message.payload.thread)
        return Done()

    @ws_handler(action="watch_inbox", summary="Hear when what waits for a person changes", output_type=Done | Refusal)
    async def watch_inbox(self, message: messages.WatchInbox) -> None:
        await self._begin(_INBOX, subscriptions.of_inbox(self._service, self._by))

    @ws_handler(action="start", summary="Begin a run")
    async def start(self, message: messages.StartRun) -> Accepted | Refusal:
        body = message.payload
        if self._service.server_manifest.http.disable_runs:
            raise Forbidden("langgraph.json has disabled starting runs.", code="no_route")
        with traced({"traceparent": body.traceparent or ""}):
            run_id = await actions.start(self._service, self._by, body, body.request_id, is_followed=True)
        return _accepted(await self._service.worker.outcome(run_id, wait=False))

    @ws_handler(action="approve", summary="Let one effect go ahead")
    async def approve(self, message: messages.Approve) -> Accepted | Refusal:
        it = message.payload
        return _accepted(await actions.decide(self._service, self._by, it.id, it, Answer.NEW))

    @ws_handler(action="reject", summary="Refuse an effect")
    async def reject(self, message: messages.Reject) -> Accepted | Refusal:
        it = message.payload
        return _accepted(await actions.decide(self._service, self._by, it.id, it, Answer.REJECT))

    @ws_handler(action="same", summary="Say that a doubtful call was already sent")
    async def same(self, message: messages.Same) -> Accepted | Refusal:
        it = message.payload
        return _accepted(await actions.decide(self._service, self._by, it.id, it, Answer.SAME))

    @ws_handler(action="answer", summary="Answer the graph's own question")
    async def answer(self, message: messages.AnswerQuestion) -> Accepted | Refusal:
        return _accepted(await actions.give_answer(self._service, self._by, message.payload.id, message.payload.value))

    @ws_handler(action="resolve", summary="End an effect whose outcome is unknown")
    async def resolve(self, message: messages.Resolve) -> Accepted | Refusal:
        return _accepted(await actions.resolve_effect(self._service, self._by, message.payload.id, message.payload))

    @ws_handler(action="cancel", summary="End a run")
    async def cancel(self, message: messages.Cancel) -> Accepted | Refusal:
        return _accepted(await actions.cancel(self._service, self._by, message.payload.id, message.payload))

    @ws_handler(action="signal", summary="Give a value to a thread's wait_for")
    async def signal(self, message: messages.Signal) -> Done | Refusal:
        it = message.payload
        await callbacks.signal(self._service, self._by, it.thread, it.name, it.value, it.request_id)
        return Done()

    @ws_handler(action="complete", summary="Say how an accepted effect ended")
    async def complete(self, message: messages.Complete) -> Done | Refusal:
        await callbacks.complete(self._service, self._by, message.payload)
        return Done()

    @ws_handler(action="undo_run", summary="Undo a run's effects")
    async def undo_run(self, message: messages.UndoRun) -> Accepted | Refusal:
        return _accepted(await undo.undo(self._service, self._by, RunDetails, message.payload.id, message.payload))

    @ws_handler(action="undo_effect", summary="Undo one effect")
    async def undo_effect(self, message: messages.UndoEffect) -> Accepted | Refusal:
        return _accepted(await undo.undo(self._service, self._by, EffectDetails, message.payload.id, message.payload))

    @ws_handler(action="dismiss", summary="Take a stuck undo out of the inbox")
    async def dismiss(self, message: messages.Dismiss) -> Done | Refusal:
        await undo.dismiss(self._service, self._by, message.payload.id, message.payload)
        return Done()


def _ref_in(content: Any) -> str | None:
    ref = content.get("ref") if isinstance(content, dict) else None
    return ref[: limits.NAME_LENGTH].encode(errors="replace").decode() if isinstance(ref, str) else None


def _accepted(run: Run) -> Accepted:
    return Accepted(
        payload=messages.RunState(run_id=run.id, thread=run.thread, status=run.status, trace_id=run.trace_id)
    )
