"""The graph's own questions. Each answer reaches the question that was shown, and no other."""

from dataclasses import replace
from typing import Literal

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, Send, interrupt
from pydantic import BaseModel, field_validator

from counterfoil import App, Conflict, Forbidden, InvalidInput, NotFound, Principal
from tests.support.agents import HELLO, STRANGER, Log, agent, call, pipeline, recovered, tool_messages
from tests.support.effects import make_mail, make_refund
from tests.support.processes import killed
from tests.support.service import eventually

EMPTY = {"log": []}


def asks(run):
    return [question.value for question in run.questions]


def note(name):
    return name, lambda _: {"log": [name]}


def side_by_side(**nodes):
    graph = StateGraph(Log)
    for name, node in nodes.items():
        graph.add_node(name, node).add_edge(START, name)
    return graph.compile()


def in_a_node(body):
    return pipeline(("ask", lambda _: {"log": body()}))


def in_a_subgraph(body):
    return pipeline(("child", in_a_node(body)))


def in_an_entrypoint(body):
    return entrypoint()(lambda _: {"log": body()})


def in_a_task(body):
    ask = task(name="ask")(lambda: body())
    return entrypoint()(lambda _: {"log": ask().result()})


everywhere = pytest.mark.parametrize("place", [in_a_node, in_a_subgraph, in_an_entrypoint, in_a_task])


@pytest.mark.parametrize("value", ["yes", None, False, {}, ["a"], {"0" * 32: "shaped like a map of answers"}])
def test_any_value_is_an_answer(make_app, value):
    app = make_app(in_a_subgraph(lambda: [interrupt({"ok": "?"})]))
    [question] = app.start(EMPTY).questions

    run = app.answer(question.id, value)

    assert (question.node, question.value) == ("child/ask", {"ok": "?"})
    assert (run.status, run.output, run.questions) == ("succeeded", {"log": [value]}, [])


def test_only_its_own_user_answers_a_question_and_only_while_it_is_asked(make_app):
    app = make_app(in_a_node(lambda: [interrupt("?")]))
    run = app.start(EMPTY)
    [question] = run.questions

    with pytest.raises(NotFound):
        app.answer(question.id, "yes", by=STRANGER)
    with pytest.raises(Forbidden):
        app.answer(question.id, "yes", by=Principal("mallory"))
    app.cancel(run.id)
    with pytest.raises(Conflict, match="no longer"):
        app.answer(question.id, "yes")


def test_parallel_questions_are_answered_in_any_order(make_app):
    graph = StateGraph(Log).add_node("ask", lambda n: {"log": [f"{n}={interrupt(n)}"]})
    app = make_app(graph.add_conditional_edges(START, lambda _: [Send("ask", n) for n in "abc"]))
    ids = {question.value: question.id for question in app.start(EMPTY).questions}

    assert {question.id for question in app.answer(ids["c"], 3).questions} == {ids["a"], ids["b"]}
    assert asks(app.answer(ids["a"], 1)) == ["b"]
    assert app.answer(ids["b"], 2).output == {"log": ["a=1", "b=2", "c=3"]}


class Amount(BaseModel):
    cents: int
    currency: Literal["EUR", "USD"] = "EUR"

    @field_validator("cents")
    @classmethod
    def is_whole(cls, cents):
        assert cents % 100 == 0, "whole amounts only"
        return cents


class TestAMalformedAnswer:
    @pytest.mark.parametrize("schema", [Amount, Amount.model_json_schema()], ids=["model", "json"])
    def test_is_refused_by_its_schema_before_it_is_stored(self, make_app, schema):
        app = make_app(in_a_node(lambda: [dict(interrupt("How much?", response_schema=schema))["cents"]]))
        [question] = app.start(EMPTY, thread="t").questions
        events = app.events("t")

        for bad in ("lots", {"cents": "lots"}, {"cents": 100, "currency": "XXX"}, None):
            with pytest.raises(InvalidInput, match="still pending"):
                app.answer(question.id, bad)

        assert (question.response_schema["required"], app.events("t")) == (["cents"], events)
        assert app.answer(question.id, {"cents": 100}).output == {"log": [100]}

    @everywhere
    def test_that_only_the_graph_can_tell_is_taken_back(self, make_app, place):
        app = make_app(place(lambda: [interrupt("Who?")["name"], interrupt("How much?", response_schema=Amount).cents]))
        run = app.start(EMPTY)

        for bad, why, good in (("Ann", "TypeError", {"name": "Ann"}), ({"cents": 1}, "whole", {"cents": 100})):
            [question] = run.questions
            with pytest.raises(InvalidInput, match=why):
                app.answer(question.id, bad)
            [again] = app.run(run.id).questions
            assert replace(again, refusal=None) == question
            run = app.answer(question.id, good)

        assert (run.status, run.output) == ("succeeded", {"log": ["Ann", 100]})

    def test_is_not_blamed_once_an_effect_was_sent_on_it(self, make_app, service):
        mail, is_fixed = make_mail(service), []
        app = make_app(in_a_node(lambda: [mail(interrupt("To whom?")), is_fixed[0]]))

        run = app.answer(app.start(EMPTY).questions[0].id, "ann")
        assert (run.status, run.questions) == ("failed", [])

        is_fixed.append(True)
        assert (app.retry(run.id).status, service.received()) == ("succeeded", [{"to": "ann"}])

    def test_with_a_schema_that_cannot_be_used_is_left_to_the_graph(self, make_app):
        for schema in ({"type": "whole number"}, {"$ref": "#/$defs/missing"}, {"$ref": "urn:example:elsewhere"}):
            app = make_app(in_a_node(lambda schema=schema: [interrupt("?", response_schema=schema)]))

            assert app.answer(app.start(EMPTY).questions[0].id, 1).output == {"log": [1]}


@everywhere
def test_an_answer_outlasts_a_failure_that_is_not_its_fault(make_app, place):
    outages = [ConnectionError()]

    def body():
        answers = [interrupt("first"), interrupt("second")]
        if outages:
            raise outages.pop()
        return answers

    app = make_app(place(body))
    run = app.answer(app.answer(app.start(EMPTY).questions[0].id, 1).questions[0].id, 2)

    assert run.status == "failed"
    assert app.retry(run.id).output == {"log": [1, 2]}


class TestTwoQuestionsInOneNode:
    @staticmethod
    def both():
        return [interrupt("first"), interrupt("second")]

    @everywhere
    def test_the_same_answer_again_leaves_the_second_pending(self, make_app, place):
        app = make_app(place(self.both))
        [first] = app.start(EMPTY).questions
        run = app.answer(first.id, 1)

        with pytest.raises(Conflict, match="already answered"):
            app.answer(first.id, 1)

        assert (app.recover(), asks(app.run(run.id))) == ([], ["second"])
        assert app.answer(run.questions[0].id, 2).output == {"log": [1, 2]}

    @everywhere
    def test_a_kill_at_any_point_after_the_answer_leaves_the_second_pending(self, db, make_app, place):
        def graph():
            return place(lambda: [interrupt("first"), interrupt("second")])

        def answer(id):
            app = App(graph(), db, lease=1)
            app.answer(id, 1)

        app, ids = make_app(graph()), []
        for point in ("question.answered", "leg.claimed", "checkpoint.committed", "leg.stopping", "leg.stopped"):
            run = app.start(EMPTY, durability="sync")  # So that the writes are committed ahead of the stop.
            killed(lambda id=run.questions[0].id: answer(id), point)
            ids.append(run.id)

        def all_have_stopped():
            app.recover()
            return not app.runs(status="queued") and not app.runs(status="running")

        eventually(all_have_stopped)

        for run in map(app.run, ids):
            assert asks(run) == ["second"]
            assert app.answer(run.questions[0].id, 2).output == {"log": [1, 2]}

    def test_a_retry_does_not_hand_the_first_answer_to_the_second(self, make_app):
        outages = [ConnectionError()]

        def ask(_):
            first = interrupt("first")
            if outages:
                raise outages.pop()
            return {"log": [first, interrupt("second")]}

        app = make_app(pipeline(ask, retry_policy=RetryPolicy(initial_interval=0, jitter=False)))
        run = app.answer(app.start(EMPTY).questions[0].id, 1)

        assert (run.status, asks(run)) == ("waiting", ["second"])
        assert app.answer(run.questions[0].id, 2).output == {"log": [1, 2]}


class TestQuestionsAndApprovalsInOneNode:
    @everywhere
    def test_each_waits_its_turn(self, make_app, service, place):
        mail = make_mail(service, approve=True)
        app = make_app(place(lambda: [mail(interrupt("To whom?"))["number"], interrupt("Anything else?")]))

        run = app.answer(app.start(EMPTY).questions[0].id, "ann")
        assert (asks(run), run.approvals[0].arguments, service.count()) == ([], {"to": "ann"}, 0)
        run = app.approve(run.approvals[0].id)
        assert asks(run) == ["Anything else?"]

        assert (app.answer(run.questions[0].id, "no").output, service.count()) == ({"log": [1, "no"]}, 1)

    @everywhere
    @pytest.mark.parametrize("ahead_of", [0, 1, 2])
    def test_the_gate_parks_ahead_of_an_answered_question(self, make_app, service, place, ahead_of):
        mail, is_deployed = make_mail(service, approve=True), []

        def body():
            answers = []
            for number in range(3):
                if is_deployed and number == ahead_of:
                    mail("ann")
                answers.append(interrupt(number))
            return answers

        app = make_app(place(body))
        run = app.answer(app.answer(app.start(EMPTY).questions[0].id, "a").questions[0].id, "b")
        is_deployed.append(True)
        run = app.answer(run.questions[0].id, "c")
        assert (run.status, asks(run), service.count()) == ("waiting", [], 0)

        run = app.approve(run.approvals[0].id)

        assert (run.status, asks(run), service.count()) == ("succeeded", [], 1)
        assert run.output == {"log": ["a", "b", "c"]}


def stopping(nested, **where):
    graph = pipeline(note("a"), note("b"), **where)
    return pipeline(("child", graph)) if nested else graph


BREAKPOINTS = [({"interrupt_before": ["b"]}, {"before": ["b"]}), ({"interrupt_after": ["a"]}, {"after": ["a"]})]


@pytest.mark.parametrize("nested", [False, True], ids=["root", "subgraph"])
class TestBreakpoints:
    @pytest.mark.parametrize(
        ("where", "expected"),
        [
            *((where, [value]) for where, value in BREAKPOINTS),
            ({"interrupt_before": "*"}, [{"before": ["a"]}, {"before": ["b"]}]),
            ({"interrupt_after": "*"}, [{"after": ["a"]}, {"after": ["b"]}]),
            ({"interrupt_after": ["a"], "interrupt_before": ["b"]}, [{"before": ["b"], "after": ["a"]}]),
        ],
    )
    def test_each_is_a_question_on_every_run(self, make_app, nested, where, expected):
        app = make_app(stopping(nested, **where))
        for _ in range(2):
            run, seen = app.start(EMPTY, thread="t"), []
            while run.questions and len(seen) < 5:
                seen += asks(run)
                run = app.answer(run.questions[0].id)

            assert (seen, run.status, run.output["log"][-2:]) == (expected, "succeeded", ["a", "b"])

    @pytest.mark.parametrize(("where", "value"), BREAKPOINTS)
    def test_a_kill_while_stopping_does_not_skip_one(self, db, make_app, nested, where, value):
        killed(lambda: App(stopping(nested, **where), db, lease=1).start(EMPTY, durability="sync"), "leg.stopping")
        app = make_app(stopping(nested, **where))

        run = recovered(app)

        assert (run.status, asks(run)) == ("waiting", [value])
        assert app.answer(run.questions[0].id).output == {"log": ["a", "b"]}


@pytest.mark.parametrize("is_declared", [True, False], ids=["subgraph", "built at run time"])
def test_an_approval_elsewhere_does_not_release_a_breakpoint(make_app, service, is_declared):
    def child():
        return pipeline(note("a"), note("b"), interrupt_before=["b"])

    mail = make_mail(service, approve=True)
    held = child() if is_declared else lambda state: child().invoke(state)
    app = make_app(side_by_side(held=held, send=lambda _: {"log": [mail("ann")["number"]]}))
    run = app.start(EMPTY)
    [question] = run.questions

    run = app.approve(run.approvals[0].id)
    assert (run.status, run.questions, "b" in run.output["log"]) == ("waiting", [question], False)

    run = app.answer(question.id)
    assert (run.status, run.output, service.count()) == ("succeeded", {"log": ["a", "b", 1]}, 1)


def test_an_answer_given_while_a_breakpoint_holds_the_run_is_kept(make_app):
    held = pipeline(note("a"), interrupt_before=["a"])
    app = make_app(side_by_side(held=held, ask=lambda _: {"log": [interrupt("?")]}))
    ids = {question.node: question.id for question in app.start(EMPTY).questions}

    assert asks(app.answer(ids["ask"], "yes")) == [{"before": ["a"]}]
    assert app.answer(ids["held/a"]).output == {"log": ["yes", "a"]}


def test_a_breakpoint_in_a_loop_stops_it_each_time_round(make_app):
    graph = StateGraph(Log).add_node(*note("a")).add_edge(START, "a")
    graph.add_conditional_edges("a", lambda state: "a" if len(state["log"]) < 3 else "__end__")
    app = make_app(graph.compile(interrupt_before=["a"]))

    run = app.start(EMPTY)
    for rounds in range(3):
        assert (run.output["log"], asks(run)) == (["a"] * rounds, [{"before": ["a"]}])
        run = app.answer(run.questions[0].id)

    assert run.status == "succeeded"


class TestTheStockApprovalMiddleware:
    CALLS = tuple(call("refund", order=order, cents=50) for order in "ABC")
    EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": "C", "cents": 5}}}  # noqa: RUF012
    DECISIONS = ({"type": "approve"}, {"type": "reject", "message": "Not this one."}, EDIT)

    def start(self, make_app, service, mode):
        middleware = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)
        app = make_app(agent([make_refund(service)], list(self.CALLS), middleware=[middleware]))
        return app, app.start(HELLO)

    def check(self, run, service):
        assert run.status == "succeeded"
        assert sorted((sent["order"], sent["cents"]) for sent in service.received()) == [("A", 50), ("C", 5)]
        assert ["Not this one." in m.content for m in tool_messages(run) if m.status == "error"] == [True]

    def test_batched(self, make_app, service):
        app, run = self.start(make_app, service, "batched")
        [question] = run.questions
        wrong = ("approve", {"type": "maybe"}, {"type": "edit"}, {"type": "respond"}, {"type": ["approve"]})

        for bad in ("yes", {"decisions": [{"type": "approve"}]}, *({"decisions": [one] * 3} for one in wrong)):
            with pytest.raises(InvalidInput, match="still pending"):
                app.answer(question.id, bad)

        assert service.count() == 0
        self.check(app.answer(question.id, {"decisions": list(self.DECISIONS)}), service)

    def test_per_call(self, make_app, service):
        app, run = self.start(make_app, service, "per_call")
        questions = sorted(run.questions, key=lambda question: question.value["args"]["order"])

        for bad in ("yes", {"type": "maybe"}, {"type": "edit", "edited_action": {"name": "refund", "args": {}}}):
            with pytest.raises(InvalidInput, match="still pending"):
                app.answer(questions[0].id, bad)
        for question, decision in zip(questions, self.DECISIONS, strict=True):
            run = app.answer(question.id, decision)

        self.check(run, service)
