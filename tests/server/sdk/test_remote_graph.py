"""LangGraph's `RemoteGraph`, by itself and as a node of a local graph. Each test runs blocking and async."""

import asyncio
import inspect

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph.types import Command, interrupt
from langgraph_sdk import get_client

from tests.server.desks import Chat, desks, new_id, paid
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.server import APPROVE, HELLO

EMPTY = {"log": []}


def step(name):
    return name, lambda _: {"log": [name]}


def graphs(service):
    calls = call("mail", to="ann"), call("refund", order="A1", cents=50), call("refund", order="B2", cents=9000)
    return {
        "ab": pipeline(*map(step, "ab")),
        "ask": pipeline(step("a"), ("ask", lambda _: {"log": [interrupt("Well?")]})),
        "failing": pipeline(("fail", lambda _: 1 / 0)),
        "refunds": agent([make_mail(service), make_refund(service, approve=True)], *calls),
    }


shared, desk = desks(graphs)


class Awaited:
    """Calls a graph's async methods under the names of its blocking ones."""

    def __init__(self, graph, runner):
        self._graph, self._runner = graph, runner

    def __getattr__(self, name):
        async def call(*arguments, **options):
            made = getattr(self._graph, f"a{name}")(*arguments, **options)
            return [item async for item in made] if inspect.isasyncgen(made) else await made

        return lambda *arguments, **options: self._runner.run(call(*arguments, **options))


@pytest.fixture(params=["blocking", "async"])
def remote(request, desk):
    """Makes a remote graph, and `around` it a local one."""
    client = get_client(url=desk.server.url, api_key=desk.key)
    with asyncio.Runner() as runner:

        def make(name, around=lambda graph: graph):
            graph = around(RemoteGraph(name, client=client, sync_client=desk.sdk))
            return graph if request.param == "blocking" else Awaited(graph, runner)

        yield make
        runner.run(client.aclose())


@pytest.fixture
def config():
    return {"configurable": {"thread_id": new_id()}}


def test_invoking_streaming_and_drawing(remote):
    graph = remote("ab")

    assert graph.invoke(EMPTY) == {"log": ["a", "b"]}
    assert list(graph.stream(EMPTY)) == [{"a": {"log": ["a"]}}, {"b": {"log": ["b"]}}]
    assert list(graph.get_graph().nodes) == ["__start__", "a", "b", "__end__"]
    with pytest.raises(RemoteException, match="ZeroDivisionError"):
        remote("failing").invoke(EMPTY)


def test_state_history_and_updates(remote, config):
    graph = remote("ab")
    graph.invoke(EMPTY, config, interrupt_before=["b"])
    assert graph.get_state(config).next == ("b",)

    edited = graph.update_state(config, {"log": ["edit"]})

    assert graph.invoke(None, config) == {"log": ["a", "edit", "b"]}
    assert graph.get_state(edited).values == {"log": ["a", "edit"]}
    assert [state.next for state in graph.get_state_history(config, before=edited)] == [("b",), ("a",), ("__start__",)]
    [found] = graph.get_state_history(config, filter={"source": "update"})
    assert found.config["configurable"]["checkpoint_id"] == edited["configurable"]["checkpoint_id"]


def test_a_question_and_an_approval(remote, config, service):
    asking, paying, other = remote("ask"), remote("refunds"), {"configurable": {"thread_id": new_id()}}

    [asked] = asking.invoke(EMPTY, config)["__interrupt__"]
    assert [(it.id, it.value) for it in asking.get_state(config).interrupts] == [(asked["id"], "Well?")]
    assert asking.invoke(Command(resume="yes"), config) == {"log": ["a", "yes"]}

    [approval] = paying.invoke(HELLO, other)["__interrupt__"]
    paying.invoke(Command(resume={approval["id"]: APPROVE}), other)
    assert paid(service) == [50]


def as_a_node(graph):
    return pipeline(("remote", graph), state=MessagesState, checkpointer=InMemorySaver())


def test_as_a_node(remote):
    local = remote("ab", lambda graph: pipeline(("remote", graph), step("after")))

    assert local.invoke(EMPTY) == {"log": ["a", "b", "after"]}
    assert len(list(local.stream(EMPTY, stream_mode="updates", subgraphs=True))) == 4


def test_as_a_node_that_pauses_it_is_resumed_by_id(remote, config, service):
    local = remote("refunds", as_a_node)
    [small] = local.invoke(HELLO, config)["__interrupt__"]

    assert (local.invoke(Command(resume=APPROVE), config)["__interrupt__"], paid(service)) == ([small], [])
    [large] = local.invoke(Command(resume={small.id: APPROVE}), config)["__interrupt__"]
    assert (local.invoke(Command(resume={small.id: APPROVE}), config)["__interrupt__"], paid(service)) == (
        [large],
        [50],
    )

    assert local.invoke(Command(resume={large.id: APPROVE}), config)["messages"][-1].content == "Done"
    assert (service.count("mail"), paid(service)) == (1, [50, 9000])


def test_as_a_later_node_of_a_resumed_graph_it_gets_its_input(remote, config):
    local = remote("ask", lambda graph: pipeline(("one", graph), ("two", graph), checkpointer=InMemorySaver()))
    [first] = local.invoke(EMPTY, config)["__interrupt__"]

    [second] = local.invoke(Command(resume={first.id: "yes"}), config)["__interrupt__"]

    assert second.id != first.id


def test_as_a_node_whose_pause_was_ended_elsewhere_it_does_not_begin_again(desk, remote, config):
    local = remote("ask", lambda graph: pipeline(("remote", graph), checkpointer=InMemorySaver()))
    [asked] = local.invoke(EMPTY, config)["__interrupt__"]
    Chat(desk.sdk, "ask", config["configurable"]["thread_id"]).resume("elsewhere")

    assert local.invoke(Command(resume={asked.id: "late"}), config) == {"log": ["a", "elsewhere"]}
