"""Threads, states and SDK runs as the SDK's clients read them."""

import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import PregelTask, StateSnapshot

from counterfoil.core.errors import Conflict, CounterfoilError, Unavailable, describe
from counterfoil.core.values import moment
from counterfoil.graph.loading.loaded_graph import Graph, address
from counterfoil.graph.state import state_history
from counterfoil.graph.streaming import sdk_json
from counterfoil.runtime.state import sdk_interrupts
from counterfoil.runtime.state.sdk_interrupts import Shown
from counterfoil.server.auth.authentication import Caller
from counterfoil.server.service import Service
from counterfoil.store.db.database import off_loop
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import sdk_runs, thread_search
from counterfoil.store.runs.sdk_runs import SdkRun
from counterfoil.store.runs.thread_search import ThreadDetails
from counterfoil.store.schema import ThreadRecord
from counterfoil.store.state import checkpoints

log = logging.getLogger("counterfoil")

T = TypeVar("T")


def of_sdk_run(sdk_run: SdkRun) -> dict[str, Any]:
    options = sdk_run.options
    return {
        "run_id": sdk_run.id,
        "thread_id": sdk_run.thread,
        "assistant_id": options["assistant_id"],
        "created_at": moment(sdk_run.created_at),
        "updated_at": moment(sdk_run.updated_at),
        "status": sdk_run.phase,
        "metadata": options["metadata"],
        "kwargs": {"stream_mode": options["stream_mode"], "subgraphs": options["subgraphs"]},
        "multitask_strategy": options["multitask_strategy"],
        "cancel_reason": (sdk_run.outcome or {}).get("cancel_reason"),
        "counterfoil_run_id": sdk_run.run_id,
    }


def checkpoint_in(config: Any) -> dict[str, Any] | None:
    if not config:
        return None
    where = config["configurable"]
    if_known = {name: where[name] for name in ("checkpoint_id", "checkpoint_map") if where.get(name)}
    return {"thread_id": where["thread_id"], "checkpoint_ns": where.get("checkpoint_ns", ""), **if_known}


def of_state(state: StateSnapshot, shown: Sequence[Shown]) -> dict[str, Any]:
    ordered = sdk_interrupts.tasks_in_order(state.tasks, shown)
    shown = sdk_interrupts.placed(shown, ordered)
    tasks = [_of_task(task, shown) for task in ordered]
    here = checkpoint_in(state.config) if state.config["configurable"].get("checkpoint_id") else None
    parent = checkpoint_in(state.parent_config)
    # LangGraph leaves out of `next` a task that has paused for the second time.
    paused = [task["name"] for task in tasks if task["interrupts"] and task["name"] not in state.next]
    return {
        "values": state.values,
        "next": [*state.next, *paused],
        "tasks": tasks,
        "interrupts": [interrupt for task in tasks for interrupt in task["interrupts"]],
        "metadata": state.metadata,
        "created_at": state.created_at,
        "checkpoint": here,
        "parent_checkpoint": parent,
        "checkpoint_id": here and here["checkpoint_id"],
        "parent_checkpoint_id": parent and parent["checkpoint_id"],
    }


def _of_task(task: PregelTask, shown: Sequence[Shown]) -> dict[str, Any]:
    inner = task.state
    return {
        "id": task.id,
        "name": task.name,
        "path": task.path,
        "error": None if task.error is None else task.error if isinstance(task.error, str) else repr(task.error),
        "interrupts": [it.in_state for it in shown if task.id in it.path],
        "checkpoint": None if isinstance(inner, StateSnapshot) else checkpoint_in(inner),
        "state": of_state(inner, shown) if isinstance(inner, StateSnapshot) else None,
        "result": task.result,
    }


def _no_state(thread: ThreadRecord) -> StateSnapshot:
    return StateSnapshot({}, (), address(thread.name), None, None, None, (), ())


async def reading(
    service: Service, thread: ThreadRecord, read: Callable[[Graph], T], caller: Caller | None = None
) -> T:
    loaded = await service.graph_to_read(thread, caller.user_fields if caller else None)
    graph = state_history.reader(loaded, service.db, thread.id)
    try:
        return await off_loop(read, graph)
    except CounterfoilError:
        raise
    except Exception as error:
        message = f"The state of thread {thread.name!r} cannot be read by its graph: {describe(error)}"
        raise Conflict(message, code="unreadable_state") from error


async def state_at(
    service: Service, thread: ThreadRecord, where: RunnableConfig, caller: Caller | None, *, subgraphs: bool = False
) -> StateSnapshot:
    if not thread.checkpoint_seq:
        return _no_state(thread)
    return await reading(service, thread, lambda it: state_history.present(it, where, subgraphs=subgraphs)[0], caller)


async def _state_if_readable(
    service: Service, thread: ThreadRecord, checkpoint_id: str | None, caller: Caller | None = None
) -> StateSnapshot:
    """Return the thread's state, or an empty state if its graph is gone or broken.

    Such a thread must stay in lists, or it could not even be deleted.
    """
    try:
        return await state_at(service, thread, address(thread.name, "", checkpoint_id), caller)
    except Unavailable:
        raise
    except CounterfoilError as error:
        log.warning("%s", error)
    return _no_state(thread)


def _error_of(tx: Tx, thread: ThreadRecord) -> Any:
    failed = sdk_runs.of_thread(tx, thread.id, "error", 0, 1)
    return next(((it.outcome or {}).get("error") for it in failed if it.run_id == thread.last_run_id), None)


async def of_thread(
    service: Service, caller: Caller, thread: ThreadDetails, *, with_state: bool = True
) -> dict[str, Any]:
    state = await _state_if_readable(service, thread, None, caller) if with_state else _no_state(thread)
    is_paused = with_state and thread.status == "interrupted"
    shown = await service.read(lambda tx: sdk_interrupts.pending(tx, thread.last_run_id)) if is_paused else []
    tasks = sdk_interrupts.tasks_in_order(state.tasks, shown)
    shown = sdk_interrupts.placed(shown, tasks)
    by_task = {task.id: [it.interrupt for it in shown if task.id in it.path] for task in tasks}
    return {
        "thread_id": thread.name,
        "created_at": moment(thread.created_at),
        "updated_at": moment(thread.updated_at),
        "state_updated_at": moment(thread.updated_at),
        "metadata": thread.metadata or {},
        "status": thread.status,
        "error": await service.read(lambda tx: _error_of(tx, thread)) if thread.status == "error" else None,
        "config": {},
        "context": {},
        "values": sdk_json.plain(state.values) if state.metadata else None,
        "interrupts": {task_id: some for task_id, some in by_task.items() if some},
        **({"ttl": {"strategy": "delete", "ttl_minutes": thread.ttl / 60}} if thread.ttl else {}),
    }


async def result_of(service: Service, sdk_run: SdkRun) -> Any:
    """Return the reply of `wait` and `join` for an SDK run that has closed."""
    outcome = sdk_run.outcome or {}
    if "error" in outcome:
        return {"__error__": outcome["error"]}
    thread, head = await service.peek(
        lambda tx: (thread_search.get(tx, sdk_run.thread_id), checkpoints.head_id(tx, sdk_run.thread_id))
    )
    output: Any = {}
    if sdk_run.checkpoint_id is not None and head is not None:
        loaded = await service.graph_to_read(thread)
        # Only the present has its open step's writes.
        at = None if head == sdk_run.checkpoint_id else sdk_run.checkpoint_id
        output = loaded.output_of(await reading(service, thread, lambda it: it.get_state(address(thread.name, "", at))))
    if shown := outcome.get("interrupts"):
        return {**(output if isinstance(output, dict) else {}), INTERRUPT: shown}
    return output


async def report_of_sdk_run(service: Service, sdk_run_id: str) -> dict[str, Any] | None:
    """Return the body of an SDK run's own webhook, or None if its thread has been deleted."""
    if (sdk_run := await service.read(lambda tx: sdk_runs.find(tx, sdk_run_id))) is None:
        return None
    thread, outcome = await service.read(lambda tx: thread_search.get(tx, sdk_run.thread_id)), sdk_run.outcome or {}
    state = (
        await _state_if_readable(service, thread, sdk_run.checkpoint_id) if sdk_run.checkpoint_id else _no_state(thread)
    )
    times = {"run_started_at": moment(sdk_run.created_at), "run_ended_at": moment(sdk_run.updated_at)}
    times["webhook_sent_at"] = datetime.now(UTC)
    ending = {"values": state.values, "error": outcome.get("error"), "interrupts": outcome.get("interrupts", [])}
    return {**of_sdk_run(sdk_run), **times, **ending}
