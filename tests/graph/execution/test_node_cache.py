"""The cache of nodes and tasks: confined to a tenant, and never in the place of an effect."""

import itertools
from contextlib import suppress
from typing import TypedDict

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, interrupt

from counterfoil import Declined, Principal, current
from tests.support.effects import make_mail

ANN, AL, GUS = Principal("ann", "acme"), Principal("al", "acme"), Principal("gus", "globex")
ASK = {"to": "x"}


class State(TypedDict, total=False):
    to: str
    answer: str


def one(node, *, cached=True, **options):
    graph = StateGraph(State).add_node("n", node, cache_policy=CachePolicy() if cached else None)
    return graph.add_edge(START, "n").compile(cache=InMemoryCache() if cached else None, **options)


def cached_task(work):
    step = task(cache_policy=CachePolicy(), name="renamed")(lambda state: work(state))

    @entrypoint(cache=InMemoryCache())
    def flow(state):
        return step(state).result()

    return flow


def async_task(work):
    @task(cache_policy=CachePolicy())
    async def step(state):
        return await task(work)(state)

    @entrypoint(cache=InMemoryCache())
    async def flow(state):
        return await step(state)

    return flow


def hidden(work, config=None):
    """A subgraph that is found only when its node runs."""
    graphs = {"inner": one(work)}
    return one(lambda state: graphs["inner"].invoke(state, config), cached=False)


def around_own_thread(work):
    graphs = {"inner": one(work, cached=False)}
    return one(lambda state: graphs["inner"].invoke(state, {"configurable": {"thread_id": "own"}}))


SHAPES = {
    "node": one,
    "task": cached_task,
    "task around a task": async_task,
    "node around a task": lambda work: one(lambda state: task(work)(state).result()),
    "in a subgraph": lambda work: one(one(work), cached=False),
    "around a subgraph": lambda work: one(one(work, cached=False)),
    "around a subgraph with a memory": lambda work: one(one(work, cached=False, checkpointer=True)),
    "in a hidden subgraph": hidden,
    "in a subgraph with its own thread": lambda work: hidden(work, {"configurable": {"thread_id": "own"}}),
    "around a subgraph with its own thread": around_own_thread,
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@every_shape
def test_a_cache_serves_a_tenant_and_no_other(make_app, shape):
    runs = itertools.count(1)
    app = make_app(shape(lambda _: {"answer": next(runs)}))

    assert [app.start(ASK, by=by).output["answer"] for by in (ANN, GUS, AL, GUS)] == [1, 2, 1, 2]


@every_shape
def test_what_asked_who_the_user_is_serves_that_user_alone(make_app, shape):
    runs = itertools.count(1)
    app = make_app(shape(lambda _: {"answer": f"{current().principal.id} {next(runs)}"}))

    assert [app.start(ASK, by=by).output["answer"] for by in (ANN, AL, ANN)] == ["ann 1", "al 2", "ann 1"]


@every_shape
def test_what_called_an_effect_is_never_served_from_the_cache(make_app, service, shape):
    mail = make_mail(service, lambda to: f"{to} {current().principal.id}")

    def work(state):
        return {"answer": mail(state["to"])["number"]}

    app = make_app(shape(work))

    assert [app.start(ASK, by=by).output["answer"] for by in (ANN, AL)] == [1, 2]


def test_nor_is_a_node_whose_effect_was_refused(make_app, service):
    mail = make_mail(service, "{to}", authorize=lambda principal: principal == AL)

    def work(state):
        with suppress(Declined):
            return {"answer": mail(state["to"])["number"]}
        return {"answer": "refused"}

    app = make_app(one(work))

    assert [app.start(ASK, by=by).output["answer"] for by in (ANN, AL)] == ["refused", 1]


def test_nor_is_one_whose_task_sent_it_before_a_pause(make_app, service):
    send = task(make_mail(service))
    graph = one(lambda state: {"answer": [send(state["to"]).result()["number"], interrupt("Well?")]})
    [question] = make_app(graph).start(ASK, by=ANN).questions
    app = make_app(graph)

    assert app.answer(question.id, "yes", by=ANN).output["answer"] == [1, "yes"]
    assert (app.start(ASK, by=AL).status, service.count()) == ("waiting", 2)


def test_a_node_beside_an_effect_is_still_cached_and_can_be_cleared(make_app, service):
    mail = make_mail(service)
    runs = itertools.count(1)
    builder = StateGraph(State).add_node("count", lambda _: {"answer": next(runs)}, cache_policy=CachePolicy())
    builder.add_node("send", lambda state: mail(state["to"]) and None).add_edge(START, "count").add_edge(START, "send")
    graph = builder.compile(cache=InMemoryCache())
    app = make_app(graph)

    assert [app.start(ASK, by=by).output["answer"] for by in (ANN, AL)] == [1, 1]
    graph.clear_cache(["count"])
    assert (app.start(ASK, by=AL).output["answer"], service.count()) == (2, 3)


def test_outside_a_run_a_cache_is_langgraphs_own():
    answers = iter("ab")
    graph = one(lambda _: {"answer": next(answers)})

    assert [graph.invoke(ASK)["answer"] for _ in range(2)] == ["a", "a"]
