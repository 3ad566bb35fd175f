"""Replies that last as long as an SDK run. Each reader is a cursor into the database, and holds at most a page."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, cast

from sse_starlette import EventSourceResponse

from counterfoil.core import beat
from counterfoil.core.errors import CounterfoilError, InvalidInput, Unavailable
from counterfoil.core.sdk_run import UNFINISHED, SdkRunStatus
from counterfoil.core.stream import ASLEEP, ENDED, WITHDRAWN, Part
from counterfoil.core.tokens import Audience
from counterfoil.engine.notifier import News, Tail
from counterfoil.graph.loading.loaded_graph import address
from counterfoil.graph.streaming import sdk_json
from counterfoil.runtime.graph_host import Awaited
from counterfoil.runtime.state.sdk_interrupts import page_of_stream
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.auth.recheck import Recheck
from counterfoil.server.http.problems import Refused
from counterfoil.server.sdk import approver_replies, responses
from counterfoil.server.sdk.frames import Cursor, Frames, event
from counterfoil.server.service import Service
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import sdk_runs, thread_search
from counterfoil.store.runs.sdk_runs import SdkRun
from counterfoil.store.schema import ThreadRecord, filled
from counterfoil.store.state import checkpoints
from counterfoil.store.streams import stream_parts, topics

# As on LangGraph's server, so a client's read timeout that is long enough there is long enough here.
_PING_SECONDS = 5
# A reader who takes nothing for this long is cut off, and can rejoin.
_STALL_SECONDS = 60
_ALWAYS_SENT = ("metadata", "error", ASLEEP, WITHDRAWN)

OnLeaving = Callable[[], Awaitable[None]] | None


class EventStream(EventSourceResponse):
    media_type = "text/event-stream"

    def __init__(
        self,
        content: AsyncIterator[bytes],
        headers: Mapping[str, str] | None = None,
        on_leaving: OnLeaving = None,
        status_code: int = 200,
        *,
        media_type: str = media_type,
        ping: bytes = b": ping\r\n\r\n",
    ) -> None:
        def next_ping() -> Any:
            self.ping_interval = beat.about(_PING_SECONDS)
            return ping

        super().__init__(
            _until_refused(content),
            status_code,
            headers,
            media_type,
            ping=_PING_SECONDS,
            ping_message_factory=next_ping,
            send_timeout=_STALL_SECONDS,
            client_close_handler_callable=on_leaving and (lambda _: on_leaving()),
        )


def late_json(content: AsyncIterator[bytes], headers: Mapping[str, str], on_leaving: OnLeaving) -> EventStream:
    """Return a JSON reply whose headers go at once, so that a client can rejoin. Blank lines keep it alive."""
    return EventStream(content, headers, on_leaving, media_type="application/json", ping=b"\n")


def modes_in(given: Sequence[str], known: Collection[str]) -> set[str]:
    """Parse stream modes. Clients send a parameter for each mode, an empty parameter, or one with a JSON list."""
    modes = {mode.strip(' "') for text in given for mode in text.strip("[]").split(",")} - {""}
    if unknown := sorted(modes - set(known)):
        raise InvalidInput(f"stream_mode: The mode {unknown[0]!r:.80} is not supported. Use {', '.join(known)}.")
    return modes


def _gap(reason: str) -> bytes:
    return event("gap", json.dumps({"reason": reason}).encode())


def _mode_of(name: str) -> str:
    return "messages-tuple" if name == "messages" else name.partition("/")[0]


async def _is_locked_out(service: Service, caller: Caller) -> bool:
    return caller.key_id is not None and await service.peek(caller.is_locked_out)


def _error_of(refusal: Refused) -> dict[str, str]:
    return {"error": refusal.code, "message": refusal.message}


async def _until_refused(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Pass a stream on. If its reader is shut out, end with an error, since a plain end would look finished."""
    try:
        async with aclosing(cast(Any, parts)):
            async for part in parts:
                yield part
    except Refused as refusal:
        yield event("error", sdk_json.dumps(_error_of(refusal)))


async def of_sdk_run(
    service: Service,
    caller: Caller,
    recheck: Recheck,
    seen: SdkRun,
    last_event_id: str | None,
    modes: Collection[str],
    tail: Tail | None = None,
) -> AsyncIterator[bytes]:
    """Stream an SDK run from its start, or from `last_event_id`. A `tail` from before its start saves a read."""
    after = Cursor.of(last_event_id or "0")
    thread = partial(thread_search.get, thread_id=seen.thread_id)
    if after is None or (after.seq and after.seq > (await service.peek(thread)).part_seq):
        after = Cursor(0)
        yield _gap("unknown_id")

    def read(tx: Tx) -> tuple[SdkRun | None, Sequence[Part]]:
        caller.require_key(tx)
        sdk_run = sdk_runs.find(tx, seen.id)
        if sdk_run is None or sdk_run.part_seq is None or sdk_run.last_part <= at:
            return sdk_run, ()
        return sdk_run, page_of_stream(tx, seen.thread_id, max(at, sdk_run.part_seq))

    frames = Frames(after, lambda name: not modes or _mode_of(name) in (*modes, *_ALWAYS_SENT))
    at, last, tail = seen.part_seq or 0, 0, tail or service.notifier.tail_of(seen.id)
    # One that is still held can close without ever having a part.
    watched = topics.parts_of(seen.id), *recheck.topics, *([topics.end_of(seen.id)] if seen.part_seq is None else [])
    with service.notifier.watching(*watched, tokens_for=Audience(seen.thread_id, are_followers=False)) as listener:
        page: Sequence[Part] | None = tail.take(at) or None
        while True:
            if page is None or (page and await _is_locked_out(service, caller)):
                sdk_run, page = await service.peek(read)
                if sdk_run is None:
                    return
                if sdk_run.status not in UNFINISHED and (not page or sdk_run.parts_until is None):
                    break
                last = sdk_run.last_part
            ours = [part for part in page if part.leg_id == seen.id and part.kind != ENDED]
            for chunk in frames.of(ours, listener.tokens):
                yield chunk
            if len(ours) < len(page):
                return
            at = page[-1].seq if page else at
            if page and at < last:
                listener.wake()
            news = await recheck.wait(listener)
            page = None if News.ELSEWHERE in news or (news and not at) else tail.take(at)
    if sdk_run.part_seq is not None and sdk_run.parts_until is None:
        yield _gap("expired")
    if sdk_run.status == SdkRunStatus.ERROR and sdk_run.parts_until is None:  # They expired, or it never began.
        yield event("error", sdk_json.dumps(filled(sdk_run.outcome)["error"]))


async def of_thread(
    service: Service,
    caller: Caller,
    recheck: Recheck,
    seen: ThreadRecord,
    last_event_id: str | None,
    modes: Collection[str],
) -> AsyncIterator[bytes]:
    after = Cursor.of(last_event_id) if last_event_id else Cursor(seen.part_seq)
    if after is None or after.seq > seen.part_seq:
        after = Cursor(seen.part_seq)
        yield _gap("unknown_id")
    head = await service.read(partial(checkpoints.head_id, thread_id=seen.id))
    at = await service.read(partial(stream_parts.start_of_sdk_run, thread_id=seen.id, seq=after.seq))
    frames = Frames(after, lambda name: "run_modes" in modes or (name == "metadata" and "lifecycle" in modes))

    def read(tx: Tx) -> tuple[ThreadRecord, str | None, Sequence[Part]]:
        caller.require_key(tx)
        return thread_search.get(tx, seen.id), checkpoints.head_id(tx, seen.id), page_of_stream(tx, seen.id, at)

    audience = Audience(seen.id, are_followers=False) if "run_modes" in modes else None
    with service.notifier.watching(topics.thread(seen.id), *recheck.topics, tokens_for=audience) as listener:
        while True:
            thread, latest, page = await service.read(read)
            if thread.deleted_at is not None:
                return
            if (page[0].seq - 1 if page else thread.part_seq) > max(at, after.seq):
                yield _gap("expired")
            for chunk in frames.of(page, listener.tokens):
                yield chunk
            if "state_update" in modes and latest not in (head, None):
                state = await responses.state_at(service, thread, address(seen.name), caller)
                yield event("state_update", sdk_json.dumps_saved({"state": responses.of_state(state, [])}))
            head, at = latest, page[-1].seq if page else thread.part_seq
            if at < thread.part_seq:
                listener.wake()
            while not await recheck.wait(listener):
                for chunk in frames.of((), listener.tokens):
                    yield chunk


async def _closed(
    service: Service, caller: Caller, recheck: Recheck, seen: SdkRun, awaited: Awaited | None = None
) -> SdkRun | None:
    """Wait for an SDK run to close. Return None if its thread is deleted first; raise if the caller is shut out.

    If `awaited` gets its output, the SDK run is not read again, and is returned as it was last seen.
    """

    def read(tx: Tx) -> SdkRun | None:
        caller.require_key(tx)
        return sdk_runs.find(tx, seen.id)

    end = topics.end_of(seen.id)._replace(is_urgent=seen.run_id not in service.slots.driving)
    with service.notifier.watching(end, *recheck.topics) as listener:
        sdk_run: SdkRun | None = seen
        while sdk_run and sdk_run.status in UNFINISHED:
            if await recheck.wait(listener):
                if awaited and awaited.has_output and not await _is_locked_out(service, caller):
                    break
                sdk_run = await service.peek(read)
    return sdk_run


async def for_approver(
    service: Service, caller: Caller, recheck: Recheck, seen: SdkRun, modes: Collection[str]
) -> AsyncIterator[bytes]:
    """Stream an SDK run to a user who may not read its thread: only that it began, and how it stopped."""
    yield event("metadata", sdk_json.dumps({"run_id": seen.id, "attempt": 1}))
    if (sdk_run := await _closed(service, caller, recheck, seen)) is not None:
        for name, data in await service.peek(
            partial(approver_replies.last_parts, sdk_run=sdk_run, by=caller.by, modes=modes)
        ):
            yield event(name, sdk_json.dumps(data))


async def result(
    service: Service, caller: Caller, recheck: Recheck, seen: SdkRun, awaited: Awaited, *, is_approver: bool
) -> AsyncIterator[bytes]:
    try:
        sdk_run = await _closed(service, caller, recheck, seen, None if is_approver else awaited)
    except Refused as refusal:
        yield sdk_json.dumps({"__error__": _error_of(refusal)})
        return
    reply: Any = {"__error__": {"error": "thread_deleted", "message": "The run's thread was deleted."}}
    try:
        if sdk_run is not None and is_approver:
            reply = await service.peek(partial(approver_replies.result, sdk_run=sdk_run, by=caller.by))
        elif sdk_run is not None and awaited.has_output:
            reply = awaited.output
        elif sdk_run is not None:
            reply = await responses.result_of(service, sdk_run)
    except Unavailable:  # Cutting the connection makes the client rejoin.
        raise
    except CounterfoilError as error:
        reply = {"__error__": {"error": error.code, "message": error.message}}
    yield sdk_json.dumps(reply)  # It holds the interpreter throughout, so a thread would not help.
