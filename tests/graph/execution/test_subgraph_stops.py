"""Breakpoints in subgraphs that only show themselves at run time, and subgraphs that save nothing."""

import pytest
from langgraph.graph import START, StateGraph

from counterfoil import App
from tests.support.agents import Log, pipeline, recovered
from tests.support.processes import killed

EMPTY = {"log": []}
BEFORE, AFTER = {"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}


def note(name):
    return name, lambda _: {"log": [name]}


def calling(stops, *, is_async=False, when_called=False, checkpointer=None):
    """A node that builds its child each time."""
    compiled, called = ({}, stops) if when_called else (stops, {})

    def child():
        return pipeline(note("a"), note("b"), note("c"), checkpointer=checkpointer, **compiled)

    async def node(_):
        return await child().ainvoke(EMPTY, **called)

    return node if is_async else lambda _: child().invoke(EMPTY, **called)


@pytest.mark.parametrize(
    ("stops", "how", "value"),
    [
        (BEFORE, {}, {"before": ["b"]}),
        (AFTER, {"is_async": True}, {"after": ["a"]}),
        (BEFORE, {"when_called": True}, {"before": ["b"]}),
        (BEFORE, {"checkpointer": True, "is_async": True}, {"before": ["b"]}),
    ],
)
def test_a_kill_as_it_reaches_a_breakpoint_is_no_answer(db, stops, how, value):
    def app():
        return App(pipeline(("child", calling(stops, **how))), db, lease=1)

    killed(lambda: app().start(EMPTY, durability="sync"), "leg.stopping")

    with app() as restarted:
        run = recovered(restarted)
        assert (run.status, [question.value for question in run.questions]) == ("waiting", [value])
        assert restarted.answer(run.questions[0].id).output == {"log": ["a", "b", "c"]}


def test_an_answer_passes_one_breakpoint_even_through_a_kill(db):
    def app():
        return App(pipeline(("child", calling({"interrupt_before": ["b", "c"]}))), db, lease=1)

    killed(lambda: (it := app()).answer(it.start(EMPTY, durability="sync").questions[0].id), "leg.stopping", nth=2)

    with app() as restarted:
        [question] = recovered(restarted).questions
        assert (question.node, restarted.answer(question.id).status) == ("child/c", "succeeded")


def test_each_of_two_children_asks_for_itself(make_app):
    graph = StateGraph(Log)
    for name in ("left", "right"):
        graph.add_node(name, calling(BEFORE)).add_edge(START, name)
    app = make_app(graph)

    questions = app.start(EMPTY).questions

    assert sorted(question.node for question in questions) == ["left/b", "right/b"]
    assert [app.answer(question.id).status for question in questions] == ["waiting", "succeeded"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_fork_stops_there_once(make_app, is_async):
    app = make_app(pipeline(note("first"), ("child", calling(BEFORE, is_async=is_async))))
    run = app.answer(app.start(EMPTY).questions[0].id)
    start = next(it for it in app.history(run.thread) if it.next == ("first",))

    [question] = app.fork(run.thread, start.id).questions

    assert app.answer(question.id).status == "succeeded"


@pytest.mark.parametrize("is_async", [False, True])
def test_sync_durability_reaches_a_child_that_saves_nothing(make_app, is_async):
    graph = pipeline(("child", calling({}, is_async=is_async, checkpointer=False)), note("last"))

    assert make_app(graph).start(EMPTY, durability="sync").output == {"log": ["a", "b", "c", "last"]}
