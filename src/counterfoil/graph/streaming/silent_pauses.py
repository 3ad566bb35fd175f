"""Keeps the pauses of timers, signals and accepted effects out of streams, where each would look like a question."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.errors import GraphInterrupt


def left_out_of(part: dict[str, Any]) -> dict[str, Any] | None:
    """Return a stream part without those pauses, or None if it told of nothing else."""
    match part["type"]:
        case "values":
            return _filtered(part, "interrupts")
        case "updates":
            data = _filtered(part["data"], INTERRUPT)
        case "tasks" | "checkpoints":
            data = _of_step(part["data"])
        case "debug":
            payload = _of_step(part["data"]["payload"])
            data = payload and {**part["data"], "payload": payload}
        case _:
            return part
    return data and {**part, "data": data}


def is_one(error: object) -> bool:
    """Return whether an exception is such a pause, and nothing more."""
    return isinstance(error, GraphInterrupt) and bool(error.args[0]) and not _audible(error.args[0])


def _of_step(data: dict[str, Any]) -> dict[str, Any] | None:
    """Filter a task's result, or the tasks of a checkpoint."""
    if "tasks" not in data:
        return _filtered(data, "interrupts")
    return {**data, "tasks": [_filtered(it, "interrupts") or {**it, "interrupts": ()} for it in data["tasks"]]}


def _filtered(holder: dict[str, Any], key: str) -> dict[str, Any] | None:
    if not holder.get(key):
        return holder
    audible = _audible(holder[key])
    return {**holder, key: type(holder[key])(audible)} if audible else None


def _audible(interrupts: Iterable[Any]) -> list[Any]:
    """Return the interrupts that are not ours. Ours hold their own id, which no graph's question can."""
    pairs = ((it, *((it["id"], it["value"]) if isinstance(it, Mapping) else (it.id, it.value))) for it in interrupts)
    return [
        it for it, id, value in pairs if not (isinstance(value, dict) and id in map(value.get, ("wait", "accepted")))
    ]
