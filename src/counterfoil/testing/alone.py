"""Calling one effect or one node, with no run around it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

from counterfoil.core.effect import Applied, Declined
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import LOCAL, Principal
from counterfoil.gate.concurrency import in_thread
from counterfoil.gate.current import Current, using
from counterfoil.gate.leg import activated
from counterfoil.policy.document import EMPTY, Policy
from counterfoil.store.runs.runs import new_id
from counterfoil.testing.unit_leg import Script, UnitLeg


@contextmanager
def ungated(
    *,
    by: Principal = LOCAL,
    thread: str = "test",
    request_id: str | None = None,
    context: Any = None,
    policy: Policy = EMPTY,
    idempotency_key: str | None = None,
    signals: Script[Any] = (),
    completions: Script[Applied[Any] | Declined] = (),
) -> Iterator[None]:
    """Unit-test an effect: inside this block, calling it validates the arguments and runs its body.

    Nothing is approved, recorded or deduplicated. `current()` gives what is passed here. `sleep` returns at once,
    `wait_for` takes the next of `signals`, and a body that raises `Accepted` ends as the next of `completions` says.

    With no signal left, a wait times out, or fails the test if it has no timeout. `undo()` and `current().undoing` go
    by the effects that were called in the block, so to test an undo, call its original first.
    """
    current = Current(by, new_id(), request_id, thread, context, policy)
    leg = UnitLeg(current, idempotency_key, signals, completions)
    with activated(leg), using(current, leg.idempotency_key):
        yield


def call_node(graph: Any, name: str, state: Any, *, context: Any = None, **current: Any) -> Any:
    """Run one node of a `StateGraph` on this state, and return what it returns: an update or a `Command`.

    It gets a runtime and an empty store. Its effects are `ungated`, which takes the other keywords. A node that calls
    `interrupt()` gives `{"__interrupt__": [...]}`.
    """
    builder = getattr(graph, "builder", graph)
    if not isinstance(builder, StateGraph) or name not in builder.nodes:
        nodes = ", ".join(builder.nodes) if isinstance(builder, StateGraph) else "none, since it is no StateGraph"
        raise InvalidInput(f"The graph has no node {name!r}. It has: {nodes}.")
    node, returned = builder.nodes[name], []

    async def run(given: Any, config: RunnableConfig) -> None:
        returned.append(await node.runnable.ainvoke(given, config))  # type: ignore[union-attr]

    alone = StateGraph(builder.state_schema, builder.context_schema)
    alone.add_node(name, run, input_schema=node.input_schema).add_edge(START, name)  # type: ignore[call-overload]
    with ungated(context=context, **current):
        work = alone.compile(store=InMemoryStore()).ainvoke(state, context=context)
        ended = in_thread(lambda: asyncio.run(work)).result()  # The test may have an event loop of its own.
    return returned[0] if returned else {"__interrupt__": ended["__interrupt__"]}
