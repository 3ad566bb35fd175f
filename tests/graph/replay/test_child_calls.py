"""A node that runs again calls its tasks and subgraphs in another order, or calls fewer of them."""

import itertools
import random
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt

from counterfoil import current, effect
from counterfoil.graph.replay.call_inputs import digests
from tests.support.agents import OPERATOR
from tests.support.service import eventually

RETRY = RetryPolicy(initial_interval=0.001, jitter=False)


class Job(TypedDict):
    item: object
    result: object


def as_task(work):
    run = task(name="work")(lambda item: work(item))
    return lambda item: run(item).result()


def as_subgraph(work, name="work"):
    graph = StateGraph(Job).add_node(name, lambda job: {"result": work(job["item"])}).add_edge(START, name).compile()
    return lambda item: graph.invoke({"item": item})["result"]


children = pytest.mark.parametrize("child", [as_task, as_subgraph])


def mailer(service, **options):
    @effect(**{"key": None} | options)
    def mail(to: str, text: str = "Hello") -> str:
        service.send("mail", current().idempotency_key, to=to, text=text)
        return f"{to} was mailed"

    return mail


def mailed(service):
    return [request["arguments"]["to"] for request in service.requests()]


def loop_over(each, first, later, **options):
    """The node goes through `first` and stops at a question. From then on it goes through `later`."""
    turns = itertools.chain([first], itertools.repeat(later))
    return entrypoint(**options)(lambda _: ([each(item) for item in next(turns)], interrupt("Go on?"))[0])


def go_on(app, run):
    return app.answer(run.questions[0].id, "yes")


@children
def test_plain_langgraph_hands_a_call_the_result_of_whichever_came_in_its_place(child):
    graph = loop_over(child(str.upper), ["ann"], ["bob"], checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "1"}}
    graph.invoke(1, config)

    assert graph.invoke(Command(resume="yes"), config) == ["ANN"]


@children
def test_each_call_gets_its_own_result_in_any_order(make_app, service, child):
    app = make_app(loop_over(child(mailer(service)), ["ann", "bob", "ann"], ["bob", "ann", "ann", "cyd"]))

    run = go_on(app, app.start(1))

    assert run.output == [f"{to} was mailed" for to in ("bob", "ann", "ann", "cyd")]
    assert mailed(service) == ["ann", "bob", "ann", "cyd"]


@children
@pytest.mark.parametrize(
    "items",
    [
        ("ann", "bob"),
        (1001, 1002),
        (str(uuid.uuid4()), str(uuid.uuid4())),
        ("Please handle the ticket from Ann", "Please handle the ticket from Bob"),
        tuple(datetime.now(UTC).replace(minute=it, second=0, microsecond=0) for it in (0, 15)),
    ],
    ids=["name", "number", "uuid", "prose", "slot"],
)
def test_the_next_item_of_a_shrinking_query_is_not_taken_for_the_last(make_app, child, items):
    app = make_app(loop_over(child(str), items[:1], items[1:]))

    assert go_on(app, app.start(1)).output == [str(items[1])]


@children
def test_one_customer_is_not_sent_the_draft_for_another(make_app, service, child):
    mail, draft = mailer(service, key="{to}"), child(lambda number: f"Your debt is {number}")
    app = make_app(loop_over(lambda number: mail(str(number), draft(number)), [1], [2]))

    go_on(app, app.start(1))

    assert [request["arguments"]["text"] for request in service.requests()] == ["Your debt is 1", "Your debt is 2"]


@children
def test_a_keyless_send_is_doubtful_while_an_earlier_call_has_not_come_back(make_app, service, child):
    app = make_app(loop_over(child(mailer(service)), ["ann"], ["bob", "cyd", "dee"]))

    [approval] = go_on(app, app.start(1)).approvals
    assert (approval.doubtful, [it["arguments"]["to"] for it in approval.already_sent]) == (True, ["ann"])
    run = app.approve(approval.id, rest_of_node=True, by=OPERATOR)

    assert (run.status, mailed(service)) == ("succeeded", ["ann", "bob", "cyd", "dee"])


@children
def test_a_call_that_sent_and_differs_by_the_clock_gets_its_result(make_app, service, child):
    mail = mailer(service)
    send = child(lambda text: mail("ann", text))
    app = make_app(loop_over(lambda _: send(f"It is now {time.time()}"), [1], [1]))

    assert (go_on(app, app.start(1)).output, mailed(service)) == (["ann was mailed"], ["ann"])


@children
@pytest.mark.parametrize("key", [None, "{to}"])
def test_a_call_that_sent_and_differs_by_its_draft_sends_nothing_more(make_app, service, child, key):
    mail = mailer(service, key=key)
    app = make_app(loop_over(child(lambda text: mail("ann", text)), ["We are on it"], ["We will see to it"]))

    run = go_on(app, app.start(1))
    if key is None:
        run = app.same(run.approvals[0].id, by=OPERATOR)

    assert (run.output, mailed(service)) == (["ann was mailed"], ["ann"])


VARYING = {
    "uuid": lambda: str(uuid.uuid4()),
    "counter": map("INV-{}".format, itertools.count()).__next__,
    "clock": lambda: f"{datetime.now(UTC):%H:%M:%S.%f}",
    "prose": lambda: f"Look into {random.random()} for me",
    "message": lambda: [HumanMessage("Hi", id=str(uuid.uuid4()))],
}


@children
@pytest.mark.parametrize("varying", VARYING.values(), ids=VARYING)
def test_outside_a_loop_a_call_is_the_same_whatever_its_input(make_app, service, child, varying):
    mail, runs = mailer(service), []
    post, ask = child(lambda _: runs.append(mail("ann"))), child(lambda item: interrupt(f"{item}?"))

    @entrypoint()
    def graph(_):
        post(varying())
        return ask(varying())

    app = make_app(graph)

    assert (go_on(app, app.start(1)).output, len(runs)) == ("yes", 1)


@pytest.mark.parametrize("kind", ["sync node", "async node", "async task", "stream"])
def test_that_holds_however_the_call_is_made(make_app, kind):
    varying = VARYING["counter"]
    inner = StateGraph(Job).add_node("ask", lambda _: {"result": interrupt("Which?")}).add_edge(START, "ask").compile()

    @task
    async def ask(item):
        return interrupt(item)

    async def async_node(_):
        return await inner.ainvoke({"item": varying()})

    async def async_task(_):
        return {"result": await ask(varying())}

    async def stream(_):
        async for state in inner.astream({"item": varying()}, stream_mode="values"):
            last = state
        return last

    node = {"async node": async_node, "async task": async_task, "stream": stream}.get(kind)
    graph = StateGraph(Job).add_node("n", node or (lambda _: inner.invoke({"item": varying()}))).add_edge(START, "n")
    app = make_app(graph.compile())

    assert go_on(app, app.start({"item": 0})).output["result"] == "yes"


@children
def test_in_a_loop_a_call_that_waits_is_resumed_though_it_has_a_new_random_id(make_app, child):
    ask = child(lambda _: interrupt("Which?"))
    app = make_app(entrypoint()(lambda _: [ask({"to": to, "id": str(uuid.uuid4())}) for to in ["ann"]]))

    assert go_on(app, app.start(1)).output == ["yes"]


@children
def test_a_call_that_was_taken_for_another_is_put_right_when_that_one_comes(make_app, child):
    cats, dogs = (f"please find out all that you can about {pets}" for pets in ("cats", "dogs"))
    ask = child(lambda item: interrupt("Go on?") and item)
    turns = itertools.chain([[cats]], itertools.repeat([dogs, cats]))
    running = []

    def research(_):
        running.append(turn := next(turns))
        try:
            return [ask(item) for item in turn]
        finally:
            running.remove(turn)

    app = make_app(entrypoint()(research))
    run = app.start(1)
    while run.questions:
        run = go_on(app, run)

    assert run.output == [dogs, cats]
    eventually(lambda: not running, 5)  # A thread that is left waiting would keep its program from exiting.


def test_a_loop_whose_calls_never_come_back_fails_with_advice(make_app):
    ask, asked = as_subgraph(lambda _: interrupt("Which?")), 0
    app = make_app(entrypoint()(lambda _: [ask(VARYING["counter"]()) for _ in range(1)]))

    run = app.start(1)
    while run.questions and asked < 20:
        run, asked = go_on(app, run), asked + 1

    assert (run.error.code, asked) == ("arguments_keep_changing", 10)


def test_an_answer_in_a_loop_goes_to_its_own_item(make_app, service):
    mail = mailer(service, key="{to}")

    @entrypoint()
    def graph(people):
        for to in [to for to in people if to not in mailed(service)]:
            if interrupt(f"Mail {to}?") == "yes":
                mail(to)
        return interrupt("Was that all?")

    app, asked = make_app(graph), []
    run = app.start(["ann", "bob", "cyd"])
    for answer in "yes", "no", "yes", "all":
        asked.append(run.questions[0].value)
        run = app.answer(run.questions[0].id, answer)

    assert asked == ["Mail ann?", "Mail bob?", "Mail cyd?", "Was that all?"]
    assert (run.output, mailed(service)) == ("all", ["ann", "cyd"])


def test_a_draft_that_is_revised_in_a_loop_gets_its_answers_in_order(make_app):
    words = itertools.cycle(["glad", "happy", "pleased", "delighted", "thrilled"])

    @entrypoint()
    def graph(_):
        answers = []
        while "yes" not in answers:
            answers.append(interrupt({"draft": f"We are {next(words)} to say that your order has shipped."}))
        return answers

    app = make_app(graph)
    run = app.answer(app.start(1).questions[0].id, "shorter")

    assert go_on(app, run).output == ["shorter", "yes"]


@pytest.mark.parametrize("first", ["either", "the task"])
def test_a_task_that_nobody_waits_for_goes_on_after_its_approval(make_app, service, first):
    notify = task(name="notify")(lambda to: mail(to))
    mail = mailer(service, key="{to}", approve=True)

    @entrypoint()
    def notify_all(people):
        futures = [notify(to) for to in people]
        eventually(lambda: first == "either" or all(it.done() for it in futures))
        return len(futures)

    app = make_app(notify_all)
    run = app.start(["ann", "bob"])
    while run.approvals:
        run = app.approve(run.approvals[0].id, by=OPERATOR)

    assert (run.output, sorted(mailed(service))) == (2, ["ann", "bob"])


def test_a_task_that_closes_over_its_item_is_known_by_it(make_app):
    def shout(name):
        return task(name="shout")(lambda: name.upper())().result()

    app = make_app(loop_over(shout, ["ann"], ["bob"]))

    assert go_on(app, app.start(1)).output == ["BOB"]


@children
def test_a_granted_approval_waits_while_its_loop_asks_for_another(make_app, service, child):
    send = child(mailer(service, key="{to}", approve=True))
    turns = itertools.chain([["ann", "bob"]], itertools.repeat(["bob", "ann"]))
    app = make_app(entrypoint()(lambda _: [send(to) for to in next(turns)]))

    run = app.approve(app.start(1).approvals[0].id, by=OPERATOR)
    run = app.approve(run.approvals[0].id, by=OPERATOR)

    assert (run.status, mailed(service)) == ("succeeded", ["bob", "ann"])


@children
def test_a_key_that_is_made_up_for_each_turn_is_doubtful(make_app, service, child):
    mail = mailer(service, key="{text}")
    send = child(lambda reference: mail("ann", reference))
    app = make_app(loop_over(lambda _: send(str(uuid.uuid4())), [1], [1]))

    assert ([it.doubtful for it in go_on(app, app.start(1)).approvals], mailed(service)) == ([True], ["ann"])


def test_after_a_retry_each_subgraph_is_resumed_as_itself(make_app, service):
    mail, faults = mailer(service, key="{to}", approve=True), iter([ConnectionError()])

    def flaky(_):
        if error := next(faults, None):
            raise error

    first, second = as_subgraph(flaky, "first"), as_subgraph(lambda _: mail("ann"), "second")
    app = make_app(entrypoint(retry_policy=RETRY)(lambda _: (first(1), second(1))[1]))

    run = app.approve(app.start(1).approvals[0].id, by=OPERATOR)

    assert (run.output, mailed(service)) == ("ann was mailed", ["ann"])


def test_a_subgraph_does_not_take_the_place_of_another_with_the_same_input(make_app):
    upper, title = as_subgraph(str.upper, "upper"), as_subgraph(str.title, "title")
    app = make_app(loop_over(lambda subgraph: subgraph("ann"), [upper], [title]))

    assert go_on(app, app.start(1)).output == ["Ann"]


@children
def test_a_retry_that_rewords_a_keyed_call_gets_the_stored_result(make_app, service, child):
    mail, faults = mailer(service, key="{to}"), iter([ConnectionError()])
    send = child(lambda to: mail(to, f"Draft {uuid.uuid4()}"))

    @entrypoint(retry_policy=RETRY)
    def graph(to):
        result = send(to)
        if error := next(faults, None):
            raise error
        return result

    assert (make_app(graph).start("ann").output, mailed(service)) == ("ann was mailed", ["ann"])


class Order:
    def __init__(self, id):
        self.id, self.loaded_at = id, random.random()


@dataclass
class Line:
    sku: str


def test_digests_tell_inputs_apart_by_their_values():
    def exact(value):
        return digests(value, {}).exact

    loop = []
    loop.append(loop)
    inputs = [Order(1), Order(2), Line("a"), Line("b"), b"a", b"b", {1: 2}, {1: 3}, loop, "\ud800", float("nan")]

    assert len(set(map(exact, inputs))) == len(inputs)
    assert (exact(Order(1)), exact({8, 0}), exact((1, 2))) == (exact(Order(1)), exact({0, 8}), exact([1, 2]))
