"""Reading a thread's history, and forking from it."""

import threading

import pytest
from langgraph.func import entrypoint
from langgraph.types import interrupt

from counterfoil import Conflict, Forbidden, InvalidInput, NotFound, Principal
from tests.support.agents import STRANGER, pipeline
from tests.support.effects import make_mail


def note(name):
    return name, lambda _: {"log": [name]}


def before(app, node):
    return next(point for point in reversed(app.history("t")) if point.next == (node,))


@pytest.fixture
def app(make_app):
    app = make_app(pipeline(note("a"), note("b"), note("c")))
    app.start({"log": [0]}, thread="t")
    return app


class TestHistory:
    def test_is_newest_first(self, app):
        history = app.history("t")

        assert [(point.step, point.next, point.values["log"]) for point in history] == [
            (3, (), [0, "a", "b", "c"]),
            (2, ("c",), [0, "a", "b"]),
            (1, ("b",), [0, "a"]),
            (0, ("a",), [0]),
            (-1, ("__start__",), []),
        ]
        assert [point.parent_id for point in history] == [*(point.id for point in history[1:]), None]

    def test_comes_in_pages(self, app):
        first = app.history("t", limit=2)

        assert first + app.history("t", before=first[-1].id) == app.history("t")

    def test_leaves_out_the_steps_of_subgraphs(self, make_app):
        app = make_app(pipeline(("child", pipeline(note("a"), note("b")))))
        app.start({"log": []}, thread="t")

        assert [point.next for point in app.history("t")] == [(), ("child",), ("__start__",)]

    def test_bad_input(self, app):
        for error, thread, options in [
            (NotFound, "other", {}),
            (NotFound, "t", {"by": STRANGER}),
            (NotFound, "t", {"before": "no-such-checkpoint"}),
            (Forbidden, "t", {"by": Principal("mallory")}),
            (InvalidInput, "t", {"limit": 0}),
            (InvalidInput, "t", {"before": 7}),
        ]:
            with pytest.raises(error):
                app.history(thread, **options)


class TestFork:
    @pytest.mark.parametrize(
        ("options", "log"),
        [
            ({}, [0, "a", "b", "c"]),
            ({"update": {"log": ["edit"]}}, [0, "a", "edit", "b", "c"]),
            ({"update": {"log": ["edit"]}, "as_node": "b"}, [0, "a", "edit", "c"]),
            ({"as_node": "b"}, [0, "a", "c"]),
        ],
    )
    def test_is_a_new_run_that_leaves_the_past_alone(self, app, options, log):
        [first], past = app.runs(), app.history("t")

        run = app.fork("t", before(app, "b"), **options)

        assert (run.status, run.output, run.id != first.id) == ("succeeded", {"log": log}, True)
        assert (app.history("t")[-len(past) :], app.run(first.id)) == (past, first)
        assert app.start({"log": [1]}, thread="t").output == {"log": [*log, 1, "a", "b", "c"]}

    def test_from_every_checkpoint_comes_to_the_same_end(self, app):
        outputs = [app.fork("t", point).output for point in app.history("t")]

        assert outputs == [{"log": [0, "a", "b", "c"]}] * 5

    @pytest.mark.parametrize("nested", [False, True])
    def test_cancels_a_waiting_run_and_asks_again(self, make_app, nested):
        graph = pipeline(("ask", lambda _: {"log": [interrupt("first"), interrupt("second")]}))
        app = make_app(pipeline(("ask", graph)) if nested else graph)
        waiting = app.answer(app.start({"log": []}, thread="t").questions[0].id, "old")

        run = app.fork("t", before(app, "ask"))

        assert (app.run(waiting.id).status, run.questions[0].value) == ("cancelled", "first")
        assert app.answer(app.answer(run.questions[0].id, 1).questions[0].id, 2).output == {"log": [1, 2]}

    def test_from_a_breakpoint_passes_it_as_in_langgraph_and_stops_at_the_next(self, make_app):
        app = make_app(pipeline(note("a"), note("b"), note("c"), interrupt_before=["b", "c"]))
        app.start({"log": []}, thread="t")

        run = app.fork("t", before(app, "b"), update={"log": ["edit"]})

        assert (run.output, run.questions[0].value) == ({"log": ["a", "edit", "b"]}, {"before": ["c"]})

    @pytest.mark.parametrize("key", ["{to}", None])
    @pytest.mark.parametrize("api", ["graph", "subgraph", "entrypoint"])
    def test_repeats_no_effect_unasked(self, make_app, service, key, api):
        mail = make_mail(service, key=key)

        def send(_):
            return {"log": [mail("ann")["number"]]}

        graphs = {"graph": pipeline(send), "subgraph": pipeline(("send", pipeline(send)))}
        app = make_app(graphs.get(api) or entrypoint()(send))
        app.start({"log": []}, thread="t")

        run = app.fork("t", before(app, "send"))

        assert (run.status, len(run.approvals), service.count()) == (("succeeded", 0, 1) if key else ("waiting", 1, 1))

    def test_bad_input_changes_nothing(self, app):
        point, events = before(app, "b"), app.events("t")
        app.start({"log": []}, thread="other")

        for error, checkpoint, options in [
            (NotFound, "no-such-checkpoint", {}),
            (NotFound, app.history("other")[0], {}),
            (NotFound, point, {"by": STRANGER}),
            (Forbidden, point, {"by": Principal("mallory")}),
            (InvalidInput, None, {}),
            (InvalidInput, point, {"as_node": "nobody"}),
            (InvalidInput, point, {"as_node": ["b"]}),
            (InvalidInput, point, {"update": {"unknown": 1}}),
            (InvalidInput, point, {"update": {"branch:to:c": None}}),
            (InvalidInput, point, {"update": {"log": 7}}),
            (InvalidInput, point, {"update": {"log": [threading.Lock()]}}),
            (InvalidInput, point, {"update": "text"}),
        ]:
            with pytest.raises(error):
                app.fork("t", checkpoint, **options)

        assert (app.events("t"), len(app.history("t"))) == (events, 5)

    def test_is_refused_while_the_thread_is_busy(self, app):
        app.start({"log": []}, thread="t", wait=False)

        with pytest.raises(Conflict, match="busy"):
            app.fork("t", before(app, "b"))

    def test_is_refused_where_the_next_node_is_gone(self, app, make_app):
        changed = make_app(pipeline(note("a"), note("c")))

        with pytest.raises(Conflict, match="the node 'b'"):
            changed.fork("t", before(app, "b"))
