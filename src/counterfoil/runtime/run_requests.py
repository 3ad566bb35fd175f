"""Turning a graph's input and settings, or a checkpoint to fork from, into a request that the engine accepts."""

from dataclasses import replace
from functools import partial
from typing import Any

from langgraph.types import Command

from counterfoil.core import limits
from counterfoil.core.errors import Conflict, InvalidInput, describe
from counterfoil.core.principal import Principal
from counterfoil.core.run import Pinned, Run
from counterfoil.core.sdk_run import NewSdkRun
from counterfoil.core.values import checked_id, digest
from counterfoil.engine import intake
from counterfoil.gate.usage import span_recorder
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.execution import graph_commands
from counterfoil.graph.langgraph_internals import COPY
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.graph.loading.run_config import Origin, Settings
from counterfoil.graph.state import graph_migration, state_edit
from counterfoil.graph.state.state_edit import Update
from counterfoil.runtime import request_text
from counterfoil.runtime.graph_host import GraphWorker
from counterfoil.runtime.project.registry import GraphSource
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import policies, queries, runs
from counterfoil.store.runs.runs import Request
from counterfoil.store.schema import CheckpointRecord, RunRecord, ThreadRecord
from counterfoil.store.state import checkpoints


def request_for(
    source: GraphSource,
    input: Any,
    by: Principal,
    thread: str | None,
    request_id: str | None,
    settings: Settings,
    policy: Pinned,
    packed: bytes | None = None,
) -> Request:
    """Check and pack a new run's input and settings. `packed` is the input, if that has been packed already."""
    if input is None or (isinstance(input, Command) and input.resume is not None):
        raise InvalidInput(
            "start begins a new run and needs input. A run that waits goes on through approve, reject, answer "
            "or resolve; one that failed, through retry."
        )
    if isinstance(source, LoadedGraph):
        _check_input(source, input)
    thread = thread_named(thread, settings)
    request = Request(
        by,
        thread,
        *(source.name, source.version, source.shape),
        settings=packed_settings(source, settings),
        input=packed or packed_input(input),
        policy=policy,
        traceparent=span_recorder.inherited(),
        continues=isinstance(input, Command),
        jumps=graph_commands.jumps(input),
        text=request_text.of(input),
    )
    content = [input, settings.context, settings.config.get("configurable", {})]
    return replace(request, **identity(request_id, by, thread, source.name, content))


def packed_input(input: Any) -> bytes:
    return CODEC.pack(input, "The input", limits.INPUT_BYTES)


def identity(request_id: str | None, by: Principal, thread: str | None, graph: str, content: Any) -> dict[str, Any]:
    """Return the fields by which a request is recognised. `content` has to be the same when it comes again."""
    if request_id is None:
        return {}
    request_id = checked_id(request_id, "A request_id")
    same = digest(by.id, thread, graph, CODEC.digest(content, "The request", 2 * limits.INPUT_BYTES))
    return {"request_id": request_id, "digest": same}


def thread_named(thread: str | None, settings: Settings) -> str | None:
    if (given := settings.config.get("configurable", {}).get("thread_id")) is not None:
        if thread is not None and str(thread) != str(given):
            raise InvalidInput("thread and config's thread_id name different threads. Pass only thread.")
        thread = str(given)
    return None if thread is None else checked_id(thread, "A thread's name")


def packed_settings(source: GraphSource, settings: Settings) -> bytes:
    if not isinstance(source, LoadedGraph):
        return settings.pack()
    packed = replace(settings, context=source.context_to_store(settings.context)).pack()
    try:
        source.context_of(Settings.unpack(packed))
    except Exception as error:
        raise InvalidInput(f"The context does not fit the graph's context_schema: {describe(error)}") from error
    return packed


def _check_input(loaded: LoadedGraph, input: Any) -> None:
    graph = loaded.graph
    if isinstance(input, Command) or isinstance(graph.output_channels, str):
        return
    keys = ", ".join(graph.stream_channels_list)
    if isinstance(input, str | bytes | int | float | list | tuple):
        raise InvalidInput(f"The input must be a dict of the graph's state ({keys}). Got a {type(input).__name__}.")
    if isinstance(input, dict) and input and input.keys().isdisjoint(graph.channels):
        raise InvalidInput(f"The input has none of the graph's state keys ({keys}), so it would be ignored.")


async def fork(
    worker: GraphWorker,
    name: str,
    checkpoint_id: str,
    update: Update,
    by: Principal,
    *,
    wait: bool,
    last_run: str | None = None,
    origin: Origin | None = None,
    sdk_run: NewSdkRun | None = None,
) -> Run:
    """Run a thread on from a checkpoint, with the settings of the run that it branches from, except for the user.

    It is a new run, so it has the current policy. A process that has none must not be a way out of the old one.
    """

    def read(tx: Tx) -> tuple[ThreadRecord, CheckpointRecord, RunRecord, Pinned]:
        thread = queries.thread(tx, name, by)
        if last_run not in (None, thread.last_run_id):
            raise Conflict(
                f"Thread {name!r} has had another run since {last_run}, so it was not forked. Look at that one first.",
                code="thread_moved",
            )
        base = checkpoints.required(tx, thread, "", checkpoint_id)
        if base.run_id is None:
            raise InvalidInput(f"No run had begun by checkpoint {base.id!r}, so there is none to fork. Start one.")
        parent = runs.get(tx, base.run_id)
        return thread, base, parent, policies.of_run(tx, parent)

    seen, base, parent, policy = await off_loop(worker.db.read, read)
    async with worker.host.graph_of(parent, name, "threads.update") as loaded:
        if base.version in loaded.migrations and update != (None, None):
            raise state_edit.outdated(base)
        await off_loop(graph_migration.require_forkable, loaded, worker.db, seen, base)
        updates = [(None, COPY) if update == (None, None) else update]
        branch = await state_edit.edit(loaded, worker.db, seen, base, updates, reroute=False)
    settings = Settings.unpack(parent.settings)
    if settings.origin and (origin or by.id != parent.requester):
        user, key_id = (origin["user"], origin.get("key_id")) if origin else (None, None)
        settings = replace(settings, origin={**settings.origin, "user": user, "key_id": key_id})
    graph = loaded.name, loaded.version, loaded.shape
    policy = policy if worker.policy.current() is None else worker.policy.for_new_run()
    request = Request(
        by,
        name,
        *graph,
        None,
        settings.pack(),
        policy,
        traceparent=span_recorder.inherited(),
        continues=True,
        base_id=base.id,
        jumps=branch.jumps,
    )
    start = intake.Start(request, sdk_run=sdk_run, fork=intake.Fork(parent.id, seen.checkpoint_seq, branch.batch))
    return await worker.start(start, wait=wait, open_thread=partial(runs.lock_thread, thread_id=seen.id))
