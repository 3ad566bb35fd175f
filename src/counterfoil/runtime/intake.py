"""Accepting new runs. Everything that can be refused is refused before anything is written."""

from dataclasses import replace
from typing import Any

from langgraph.types import Command

from counterfoil.core import faults, limits
from counterfoil.core.errors import Conflict, InvalidInput, NotFound, describe
from counterfoil.core.principal import Principal
from counterfoil.core.run import Run, RunStatus
from counterfoil.core.values import checked_id, digest
from counterfoil.graph import travel
from counterfoil.graph.codec import CODEC
from counterfoil.graph.driver import Feed
from counterfoil.graph.hosted import Hosted
from counterfoil.graph.settings import Settings
from counterfoil.runtime.worker import Claim, Worker
from counterfoil.store import checkpoints, records, runs, stops
from counterfoil.store.database import off_loop
from counterfoil.store.runs import Request
from counterfoil.store.transaction import Row, Tx


def request_for(
    hosted: Hosted, input: Any, by: Principal, thread: str | None, request_id: str | None, settings: Settings
) -> Request:
    _check_input(hosted, input)
    configurable = settings.config.get("configurable", {})
    if (given := configurable.get("thread_id")) is not None:
        if thread is not None and str(thread) != str(given):
            raise InvalidInput("thread and config's thread_id name different threads. Pass only thread.")
        thread = str(given)
    thread = None if thread is None else checked_id(thread, "A thread's name")
    packed = replace(settings, context=hosted.context_to_store(settings.context)).pack()
    try:
        hosted.context_from(Settings.unpack(packed).context)
    except Exception as error:
        raise InvalidInput(f"The context does not fit the graph's context_schema: {describe(error)}") from error
    stored, request_digest = CODEC.pack(input, "The input", limits.INPUT_BYTES), None
    if request_id is not None:
        request_id = checked_id(request_id, "A request_id")
        content = CODEC.digest([input, settings.context, configurable], "The request", 2 * limits.INPUT_BYTES)
        request_digest = digest(by.id, thread, hosted.name, content)
    graph = hosted.name, hosted.version, hosted.shape
    return Request(by, thread, *graph, stored, packed, request_id, request_digest, isinstance(input, Command))


def _check_input(hosted: Hosted, input: Any) -> None:
    if input is None or (isinstance(input, Command) and input.resume is not None):
        raise InvalidInput(
            "start begins a new run and needs input. A run that waits goes on through approve, reject, answer "
            "or resolve; one that failed, through retry."
        )
    graph = hosted.graph
    if isinstance(input, Command) or isinstance(graph.output_channels, str):
        return
    keys = ", ".join(graph.stream_channels_list)
    if isinstance(input, str | bytes | int | float | list | tuple):
        raise InvalidInput(f"The input must be a dict of the graph's state ({keys}). Got a {type(input).__name__}.")
    if isinstance(input, dict) and input and input.keys().isdisjoint(graph.channels):
        raise InvalidInput(f"The input has none of the graph's state keys ({keys}), so it would be ignored.")


async def start(
    worker: Worker, hosted: Hosted, request: Request, *, supersede: bool, wait: bool, feed: Feed | None = None
) -> Run:
    def accept(tx: Tx) -> tuple[str, Claim | None, Row | None]:
        if earlier := runs.find_request(tx, request):
            return earlier.id, None, None
        thread = runs.open_thread(tx, request.by, request.thread)
        live = runs.live_run(tx, thread)
        if live is not None and (earlier := runs.find_request(tx, request)):  # A twin got the lock first.
            return earlier.id, None, None
        if live is not None and supersede:
            stops.cancel_if_live(tx, live, request.by, "superseded")
        else:
            runs.require_idle(thread, live)
        run = runs.accept(tx, thread, request)
        may_migrate = hosted.migrations and thread.checkpoint_seq
        return run.id, worker.claim(tx, run, hosted) if wait and not may_migrate else None, live

    run_id, claim, superseded = await off_loop(worker.db.write, accept)
    faults.reach("run.accepted")
    if superseded is not None:
        worker.drop(superseded.id)
    return await worker.see_through(run_id, feed, claim) if wait else await off_loop(worker.read_run, run_id)


async def fork(
    worker: Worker, name: str, checkpoint_id: str, update: Any, as_node: str | None, by: Principal, wait: bool
) -> Run:
    def read(tx: Tx) -> tuple[Row, Row, Row]:
        thread = records.thread(tx, name, by)
        base = checkpoints.find(tx, thread.id, "", checkpoint_id)
        if base is None:
            raise NotFound(f"Thread {name!r} has no checkpoint {checkpoint_id!r}. Take an id from its history.")
        return thread, base, runs.get(tx, base.run_id)

    seen, base, parent = await off_loop(worker.db.read, read)
    hosted = worker.graphs.required_for(parent)
    branch = await travel.branch(hosted, worker.db, seen, base, update, as_node)

    def accept(tx: Tx) -> Row:
        thread = tx.lock(seen.id)
        live = runs.live_run(tx, thread)
        if thread.checkpoint_seq != seen.checkpoint_seq or (live and live.status != RunStatus.WAITING):
            raise Conflict(f"Thread {name!r} is busy. Let its run stop, or cancel it.", code="thread_busy")
        if live is not None:
            stops.cancel_if_live(tx, live, by, "forked")
        request = Request(by, name, hosted.name, hosted.version, hosted.shape, None, parent.settings, parent.request_id)
        redo = {"redo_from": min(base.seq, parent.redo_from or base.seq), "redo_until": thread.checkpoint_seq + 1}
        run = runs.accept(tx, thread, request, lineage=parent.lineage, **redo)
        tx.emit(thread.id, run.id, "run.forked", checkpoint=base.id, parent=parent.id)
        branch.save(tx, thread, run.id)
        return run

    run = await off_loop(worker.db.write, accept)
    faults.reach("run.accepted")
    return await worker.outcome(run.id, wait=wait)
