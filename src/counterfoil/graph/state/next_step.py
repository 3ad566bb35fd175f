"""Chooses the step that follows an update which names no node.

LangGraph guesses the node that ran last, and follows that node's edges again. Its guess overlooks every task that a
`Send` began, and it drops the other branches of the step and the route of a `Command`. So an update here leaves the
checkpoint's tasks as they are, unless one node's conditional edges are seen to give them and have to be asked again.
"""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import TASKS
from langgraph.constants import START
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Send, StateUpdate

from counterfoil.core.errors import CounterfoilError, InvalidInput
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.langgraph_internals import COPY, INPUT, WHOLE_STATE, using, writes_of

StateMachine = CompiledStateGraph[Any, Any, Any, Any]


@dataclass(frozen=True)
class _Step:
    """Holds the tasks of a checkpoint."""

    saved: CheckpointTuple
    nodes: set[str]
    """The nodes that are given the state, and not a `Send`'s input."""
    sends: list[Send]

    @classmethod
    async def at(cls, graph: StateMachine, saver: Saver, where: RunnableConfig) -> "_Step":
        saved = await saver.aget_tuple(where)
        assert saved is not None
        sends = list(saved.checkpoint["channel_values"].get(TASKS, ()))
        names = Counter(task.name for task in (await graph.aget_state(using(saver, where))).tasks)
        return cls(saved, set(names - Counter(send.node for send in sends)), sends)

    def beyond(self, part: "_Step") -> list[str | Send] | None:
        """Return the tasks that `part` lacks, or None if it is not a part of this step."""
        ours, theirs = (Counter(send.node for send in step.sends) for step in (self, part))
        if not part.nodes <= self.nodes or any(ours[node] != count for node, count in theirs.items()):
            return None
        return [*sorted(self.nodes - part.nodes), *(send for send in self.sends if send.node not in theirs)]


async def plan(
    graph: StateMachine, scratch: Callable[[], Saver], where: RunnableConfig, values: Any, *, reroute: bool
) -> tuple[StateMachine, StateUpdate]:
    """Return the update that applies `values` at a checkpoint, and the graph to apply it with.

    Args:
        scratch: Makes a saver whose writes are thrown away.
        reroute: Whether the new state may take a conditional edge elsewhere. An edge that gave `Send`s is asked again
            in any case: each holds its own input, such as a tool call, which the update would otherwise not reach.
    """
    step = await _Step.at(graph, scratch(), where)
    writes = _writes(graph, values)
    if START in step.nodes:
        writes = _with_input(graph, step.saved.checkpoint["channel_values"][START], writes)
        if list(writes) == [START]:
            return graph, StateUpdate(writes[START], START)
    elif reroute or step.sends:
        for node in await _routers(graph, scratch(), step):
            given = await _given_by(node, graph, scratch(), where)
            if given is None or (others := step.beyond(given)) is None:
                continue
            if given.sends or (reroute and (given.nodes or not others)):
                output: Any = [values, Command(goto=others)] if others else values
                return graph, StateUpdate(output, node)
    if not writes:
        return graph, StateUpdate(None, COPY)
    direct = copy.copy(graph)  # Input is written straight to its channels, and begins no new step.
    direct.input_channels = list(writes)
    return direct, StateUpdate(writes, INPUT)


def _writes(graph: StateMachine, values: Any) -> dict[str, Any]:
    if values is not None and WHOLE_STATE in graph.channels:
        return {WHOLE_STATE: values}
    writes = writes_of(values)
    if not writes.keys() <= graph.builder.channels.keys():
        raise InvalidInput(f"An update must map keys of the graph's state to their values. Got {values!r:.80}.")
    return writes


def _with_input(graph: StateMachine, input: Any, writes: dict[str, Any]) -> dict[str, Any]:
    """Put the update in the input that is about to be applied, which would otherwise overwrite it."""
    if WHOLE_STATE in writes:
        return {START: writes[WHOLE_STATE]}
    taken = graph.builder.schemas[graph.builder.input_schema]
    changed = {key: value for key, value in writes.items() if key in taken}
    others = {key: value for key, value in writes.items() if key not in taken}
    return {**others, START: {**writes_of(input), **changed} if changed else input}


async def _routers(graph: StateMachine, saver: Saver, step: _Step) -> list[str | None]:
    """Return the nodes whose conditional edges may have led to the step. None stands for LangGraph's guess."""
    routers, saved = [node for node, edges in graph.builder.branches.items() if edges], step.saved
    if routers and saved.metadata.get("source") == "loop" and saved.parent_config:
        parent = await graph.aget_state(using(saver, saved.parent_config))
        if parent.metadata and parent.metadata["step"] + 1 == saved.metadata["step"]:
            ran = Counter(task.name for task in parent.tasks)
            return [node for node in routers if ran[node] == 1]
    # The checkpoint was made by an edit, or the one before it was not kept.
    return [None, *(routers if step.sends else ())] if routers else []


async def _given_by(node: str | None, graph: StateMachine, saver: Saver, where: RunnableConfig) -> _Step | None:
    """Return the step to which the node's edges lead from the state as it is, or None if they fail on it."""
    try:
        return await _Step.at(graph, saver, await graph.aupdate_state(using(saver, where), None, node))
    except CounterfoilError:
        raise
    except Exception:
        return None
