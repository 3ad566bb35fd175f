"""Graphs that call `work(item)` for each of some items side by side, in every way that LangGraph has."""

import asyncio

from langchain.agents.middleware import wrap_tool_call
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from tests.support.agents import HELLO, Log, agent, call, pipeline

EMPTY = {"log": []}


def _sending(node, items, **options):
    graph = StateGraph(Log).add_node("branch", node)
    return graph.add_conditional_edges(START, lambda _: [Send("branch", {"log": [it]}) for it in items]).compile(
        **options
    )


def sends(work, items, **options):
    return _sending(lambda state: {"log": [work(state["log"][0])]}, items, **options), EMPTY


def async_sends(work, items):
    async def branch(state):
        return {"log": [await asyncio.to_thread(work, state["log"][0])]}

    return _sending(branch, items), EMPTY


def sends_to_subgraphs(work, items):
    return _sending(pipeline(("inner", lambda state: {"log": [work(state["log"][0])]})), items), EMPTY


def sends_in_a_subgraph(work, items):
    return pipeline(("outer", sends(work, items)[0])), EMPTY


def sends_in_a_subgraph_with_memory(work, items):
    return pipeline(("outer", sends(work, items, checkpointer=True)[0])), EMPTY


def tasks(work, items):
    branch = task(name="branch")(lambda item: work(item))

    @entrypoint()
    def main(_):
        return [future.result() for future in [branch(item) for item in items]]

    return main, 1


def async_tasks(work, items):
    @task
    async def branch(item):
        return await asyncio.to_thread(work, item)

    @entrypoint()
    async def main(_):
        return await asyncio.gather(*map(branch, items))

    return main, 1


def tool_calls(work, items, **options):
    @tool
    def branch(item: str) -> str:
        """Do one item."""
        return str(work(item))

    return agent([branch], [call("branch", item=item) for item in items], **options), HELLO


def blocking_tool_calls(work, items):
    """Middleware with no async form makes the graph run through `stream`."""
    return tool_calls(work, items, middleware=[wrap_tool_call(lambda request, handler: handler(request))])


FANS = [
    sends,
    async_sends,
    sends_to_subgraphs,
    sends_in_a_subgraph,
    sends_in_a_subgraph_with_memory,
    tasks,
    async_tasks,
    tool_calls,
    blocking_tool_calls,
]
