"""What LangGraph leaves unsaid about a stored checkpoint: how its tasks are named, and how its channels add up.

`tests/server/v1/test_steps.py` pins each of these against a real run.
"""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph._internal._constants import RETURN as RETURN
from langgraph.channels import BaseChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME
from langgraph.pregel._algo import _xxhash_str
from langgraph.pregel._checkpoint import channels_from_checkpoint
from langgraph.types import Send

from counterfoil.graph.checkpoint.channel_storage import Reference
from counterfoil.graph.checkpoint.codec import Codec
from counterfoil.graph.langgraph_internals import BRANCH, JOIN, PUSH

CONTROL_WRITES = frozenset((ERROR, INTERRUPT, RESUME, "__error_source_node__"))
"""The channels that say what became of a task. One that has written to any other has finished."""

_HANDLER = ", node_error_handler, 0000000000"
_TASK_PATH = re.compile(rf"~__pregel_pull, (?P<node>.+)|~{PUSH}, (?P<send>\d+), 0000000000")


def node_of(task_path: str, sends: Sequence[Send]) -> str | None:
    """Return the node that a task's path stands for, or None for a `@task`."""
    if (found := _TASK_PATH.fullmatch(task_path.removesuffix(_HANDLER))) is None:
        return None
    node = found["node"] or sends[int(found["send"])].node
    return f"__error_handler__{node}" if task_path.endswith(_HANDLER) else node


def sent_tasks(ns: str, checkpoint_id: str, step: int, sends: Sequence[Send]) -> dict[str, str]:
    """Return the node of each `Send` of a step, by the id that LangGraph gives its task."""
    seed, prefix = uuid.UUID(checkpoint_id).bytes if sends else b"", f"{ns}|" if ns else ""
    return {
        _xxhash_str(seed, prefix + it.node, str(step), it.node, PUSH, str(at)): it.node for at, it in enumerate(sends)
    }


def woken_nodes(references: Mapping[str, Reference], codec: Codec) -> list[str]:
    """Return the nodes that a checkpoint's edges lead to: by one edge, or by several that have all been taken."""
    woken = []
    for name, reference in references.items():
        if name.startswith((BRANCH, JOIN)) and isinstance(reference, bytes):
            value, is_due = codec.unpack(reference), True
            if isinstance(value, list | tuple):  # The node is deferred until all else is done.
                value, is_due = value
            if is_due and (name.startswith(BRANCH) or "+".join(sorted(value)) == _sources_of(name)):
                woken.append(name.rpartition(":")[2])
    return sorted(set(woken))


def _sources_of(join: str) -> str:
    return "+".join(sorted(join.split(":")[1].split("+")))


def added_up(
    channels: Mapping[str, BaseChannel[Any, Any, Any]], saved: CheckpointTuple, saver: BaseCheckpointSaver[int]
) -> dict[str, Any]:
    """Return the values of channels that are stored as their changes."""
    restored, _ = channels_from_checkpoint(channels, saved.checkpoint, saver=saver, config=saved.config)
    return {name: channel.get() for name, channel in restored.items() if channel.is_available()}
