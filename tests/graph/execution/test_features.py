"""LangGraph's features work under an app as they do without one, also around an effect or a pause."""

import asyncio
import operator
from typing import Annotated

import pydantic_ai
import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from counterfoil import App, Failed, Principal, effect
from counterfoil.graph.checkpoint.leg_saver import LegSaver
from tests.support.agents import (
    HELLO,
    Log,
    agent,
    call,
    model,
    pipeline,
    recovered,
    statuses,
    tool_messages,
    tool_node_agent,
)
from tests.support.effects import make_mail, make_refund
from tests.support.processes import killed

EMPTY = {"log": []}
DUE = call("mail", to="ann")


def approved(app, run):
    """The run after each approval that it asks for, of which there must be some."""
    assert (run.status, bool(run.approvals)) == ("waiting", True), run.error
    while run.approvals:
        run = app.approve(run.approvals[0].id, by=Principal("olga", roles=["operator"]))
    assert run.status == "succeeded", run.error
    return run


def sender(mail, name="send"):
    return name, lambda _: {"log": [mail("ann")["number"]]}


@pytest.fixture
def mail(service):
    return make_mail(service, approve=True)


def test_reducers_and_message_upserts(make_app, mail):
    class State(MessagesState):
        total: Annotated[int, operator.add]

    def draft(_):
        return {"messages": [AIMessage("Draft", id="reply"), AIMessage("Aside", id="aside")], "total": 10}

    def send(_):
        return {"messages": [AIMessage("Sent", id="reply"), RemoveMessage("aside")], "total": mail("ann")["number"]}

    app = make_app(pipeline(draft, send, state=State))
    run = approved(app, app.start({**HELLO, "total": 100}))

    assert ([message.content for message in run.output["messages"]], run.output["total"]) == (["Hello", "Sent"], 111)
    assert app.run(run.id).output == run.output


class TestCommand:
    def test_from_a_node_and_to_a_parent(self, make_app, mail):
        def leave(_):
            return Command(graph=Command.PARENT, goto="last", update={"log": [mail("ann")["number"]]})

        graph = StateGraph(Log).add_edge(START, "first").add_node("child", pipeline(leave))
        graph.add_node("first", lambda _: Command(goto="child", update={"log": ["first"]}))
        app = make_app(graph.add_node("last", lambda _: {"log": ["last"]}))

        assert approved(app, app.start(EMPTY)).output == {"log": ["first", 1, "last"]}

    def test_as_input(self, make_app, mail):
        app = make_app(pipeline(("first", lambda _: {"log": ["first"]}), sender(mail)))
        approved(app, app.start(EMPTY, thread="t"))

        run = approved(app, app.start(Command(update={"log": ["again"]}, goto="send"), thread="t"))

        assert run.output == {"log": ["first", 1, "again", 2]}


def test_send(make_app, service, mail):
    graph = StateGraph(Log).add_node("send", lambda to: {"log": [mail(to) and to]})
    app = make_app(graph.add_conditional_edges(START, lambda _: [Send("send", to) for to in ("a", "b", "b")]))

    run = app.start(EMPTY)

    assert len(run.approvals) == 3
    assert (approved(app, run).output, service.count()) == ({"log": ["a", "b", "b"]}, 3)


class TestSubgraphs:
    @pytest.mark.parametrize(
        ("checkpointer", "key", "second_turn"), [(None, None, [2]), (True, None, [1, 2]), (False, "{to}", [1])]
    )
    def test_with_each_kind_of_checkpointer(self, make_app, service, checkpointer, key, second_turn):
        child = pipeline(sender(make_mail(service, key=key, approve=True)), checkpointer=checkpointer)
        app = make_app(pipeline(("parent", lambda _: {"log": [child.invoke(EMPTY)["log"]]})))
        approved(app, app.start(EMPTY, thread="t"))

        run = app.start(EMPTY, thread="t")
        run = run if key else approved(app, run)

        assert (run.output, service.count()) == ({"log": [[1], second_turn]}, second_turn[-1])

    @pytest.mark.parametrize("checkpointer", [None, True])
    def test_two_deep_and_called_twice_by_one_node(self, make_app, service, mail, checkpointer):
        child = pipeline(("inner", pipeline(sender(mail))), checkpointer=checkpointer)
        app = make_app(pipeline(("parent", lambda _: {"log": [child.invoke(EMPTY)["log"][-1] for _ in range(2)]})))

        assert (approved(app, app.start(EMPTY)).output, service.count()) == ({"log": [1, 2]}, 2)

    @pytest.mark.parametrize(
        ("checkpointer", "options"),
        [
            (False, {}),
            (None, {"durability": "exit"}),
            (InMemorySaver(), {"config": {"configurable": {"thread_id": "own"}}}),
        ],
        ids=["no checkpointer", "saved on exit", "own thread_id"],
    )
    def test_one_that_is_not_saved_here_refuses_a_keyless_effect(self, make_app, service, checkpointer, options):
        child = pipeline(sender(make_mail(service)), checkpointer=checkpointer)

        run = make_app(pipeline(("parent", lambda _: child.invoke(EMPTY, **options)))).start(EMPTY)

        assert (run.status, run.error.code, service.count()) == ("failed", "key_required", 0)

    def test_one_with_its_own_thread_id_still_waits_for_approval(self, make_app, service):
        child = pipeline(sender(make_mail(service, key="{to}", approve=True)), checkpointer=InMemorySaver())
        app = make_app(pipeline(("parent", lambda _: child.invoke(EMPTY, {"configurable": {"thread_id": "own"}}))))

        run = app.start(EMPTY)

        assert service.count() == 0
        assert (approved(app, run).output, service.count()) == ({"log": [1]}, 1)


def test_a_retry_policy_runs_the_node_again_and_not_its_effect(make_app, service, mail):
    outages = [ConnectionError(), ConnectionError()]

    def send(_):
        receipt = mail("ann")
        if outages:
            raise outages.pop()
        return {"log": [receipt]}

    app = make_app(pipeline(send, retry_policy=RetryPolicy(initial_interval=0, jitter=False)))

    assert (approved(app, app.start(EMPTY)).output, outages, service.count()) == ({"log": [{"number": 1}]}, [], 1)


class TestConfig:
    def test_is_restored_after_a_pause_in_a_new_app(self, make_app, mail):
        def read(_, config):
            values = config["configurable"]
            return {"log": [values["tone"], values["bound"], values["thread_id"], config["metadata"]["ticket"]]}

        graph = pipeline(sender(mail), read).with_config(configurable={"bound": "kept"})
        config = {"configurable": {"tone": "dry"}, "metadata": {"ticket": 7}}
        run = make_app(graph).start(EMPTY, thread="t", config=config)

        assert approved(make_app(graph), run).output == {"log": [1, "dry", "kept", "t", 7]}

    def test_recursion_limit(self, make_app):
        graph = StateGraph(Log).add_node("spin", lambda _: EMPTY).add_edge(START, "spin").add_edge("spin", "spin")

        assert make_app(graph).start(EMPTY, config={"recursion_limit": 3}).error.code == "recursion_limit"


class Item(BaseModel):
    name: str


class Basket(BaseModel):
    items: list[Item]
    receipt: int = 0


def test_pydantic_state(make_app, mail):
    def send(state):
        return {"receipt": mail(state.items[0].name)["number"]}

    app = make_app(pipeline(send, state=Basket))
    run = approved(app, app.start(Basket(items=[Item(name="ann")])))

    assert run.output == app.run(run.id).output == {"items": [Item(name="ann")], "receipt": 1}


def test_an_output_schema_keeps_the_rest_of_the_state_out_of_the_output(make_app, mail):
    class State(Log):
        private: str

    graph = StateGraph(State, output_schema=Log).add_node(*sender(mail)).add_edge(START, "send")
    app = make_app(graph)
    waiting = app.start({"log": [0], "private": "notes"})
    run = approved(app, waiting)

    assert (waiting.output, run.output, app.run(run.id).output) == ({"log": [0]}, {"log": [0, 1]}, {"log": [0, 1]})


class TestANodesErrorHandler:
    def run(self, make_app, node):
        graph = StateGraph(Log).add_node("work", node, error_handler=lambda state: {"log": ["handled"]})
        app = make_app(graph.add_edge(START, "work"))
        return app, app.start(EMPTY)

    def test_handles_an_ordinary_error(self, make_app):
        _, run = self.run(make_app, lambda _: 1 / 0)

        assert (run.status, run.output) == ("succeeded", {"log": ["handled"]})

    def test_does_not_take_a_pause_for_an_error(self, make_app, mail):
        assert approved(*self.run(make_app, sender(mail)[1])).output == {"log": [1]}

    def test_cannot_swallow_failed(self, make_app, service):
        failures = [Failed("The account is closed.")]

        def fail_once():
            if failures:
                raise failures.pop()

        app, run = self.run(make_app, sender(make_mail(service, then=fail_once))[1])

        assert (run.status, run.output, statuses(run)) == ("failed", EMPTY, ["failed"])
        assert app.retry(run.id).output == {"log": [2]}


def workflow(service, place, **options):
    mail = make_mail(service, **options)
    send = task(name="send")(lambda to: mail(to))

    @effect(key=None, **options)
    async def amail(to: str) -> dict:
        return service.send("mail", to=to)

    @task
    async def asend(to):
        return await amail(to)

    async def abody(names):
        return [(await (asend if place == "async task" else amail)(to))["number"] for to in names]

    def body(names):
        return [(send(to).result() if place == "task" else mail(to))["number"] for to in names]

    return entrypoint()(abody if place.startswith("async") else body)


@pytest.mark.parametrize("place", ["body", "task", "async body", "async task"])
class TestTheFunctionalApi:
    def test_pauses_for_each_effect(self, make_app, service, place):
        app = make_app(workflow(service, place, approve=True))
        run = approved(app, app.start(["ann", "ann"]))

        assert (run.output, app.run(run.id).output, service.count()) == ([1, 2], [1, 2], 2)

    def test_a_keyless_effect_survives_a_kill(self, db, make_app, service, place):
        killed(lambda: App(workflow(service, place), db, lease=1).start(["ann", "ann"]), "effect.recorded")

        run = recovered(make_app(workflow(service, place)))

        assert (run.status, run.output, service.count()) == ("succeeded", [1, 2], 2)


def test_an_effect_in_an_entrypoint_waits_for_the_checkpoint_that_its_call_site_rests_on(db, make_app, service):
    async def put_once_the_gate_is_waiting(saver, config, checkpoint, metadata, changed):
        while not saver.trail.checkpoints and not saver.trail.arrival._waiters:
            await asyncio.sleep(0.001)
        return saver.queue(CheckpointTuple(config, checkpoint, metadata), changed)

    def work():
        LegSaver.aput = put_once_the_gate_is_waiting
        App(workflow(service, "body"), db, lease=1).start(["ann"])

    killed(work, "effect.recorded")
    run = recovered(make_app(workflow(service, "body")))

    assert (run.status, run.output, service.count()) == ("succeeded", [1], 1)


def test_an_entrypoint_remembers_and_a_waiting_run_does_not_show_the_last_ones_output(make_app):
    @entrypoint()
    def total(number, *, previous=None):
        return entrypoint.final(value=interrupt(previous), save=(previous or 0) + number)

    app = make_app(total)
    assert app.answer(app.start(5, thread="t").questions[0].id, "first").output == "first"

    run = app.start(2, thread="t")

    assert (run.questions[0].value, run.output) == (5, None)
    assert app.answer(run.questions[0].id, None).output is None


class TestCreateAgent:
    def test_with_middleware_and_a_response_format(self, make_app, service, mail):
        options = {"middleware": [ModelCallLimitMiddleware(run_limit=5)], "response_format": ToolStrategy(Item)}
        app = make_app(agent([mail], DUE, call("Item", name="ann"), **options))

        run = approved(app, app.start(HELLO))

        assert (run.output["structured_response"], service.count()) == (Item(name="ann"), 1)
        assert run.output == app.run(run.id).output

    @pytest.mark.parametrize("hook", [wrap_model_call, wrap_tool_call])
    @pytest.mark.parametrize("form", ["sync", "async", "sync under retries"])
    def test_with_middleware_that_has_only_one_form(self, make_app, service, mail, hook, form):
        passed = []

        def sync(request, handler):
            passed.append(form)
            return handler(request)

        async def asynchronous(request, handler):
            passed.append(form)
            return await handler(request)

        retries = [ModelRetryMiddleware(max_retries=0), ToolRetryMiddleware(max_retries=0)] * ("retries" in form)
        graph = agent([mail], DUE, middleware=[*retries, hook(asynchronous if form == "async" else sync)])

        run = approved(make_app(graph), make_app(graph).start(HELLO))

        assert [message.content for message in run.output["messages"]] == ["Hello", "", '{"number": 1}', "Done"]
        assert (len(passed), service.count()) == (2, 1)

    def test_behind_another_runnable_with_sync_only_middleware(self, make_app, service, mail):
        inner = agent([mail], DUE, middleware=[wrap_tool_call(lambda request, handler: handler(request))])
        app = make_app(pipeline(("desk", inner | dict), state=MessagesState))

        assert (len(approved(app, app.start(HELLO)).output["messages"]), service.count()) == (4, 1)

    def test_one_run_that_awaits_sync_only_middleware_does_not_spoil_the_next(self, make_app):
        inner = agent([], middleware=[wrap_model_call(lambda request, handler: handler(request))])

        async def desk(state):
            return await inner.ainvoke(state) if state["messages"] else {}

        app = make_app(pipeline(desk, state=MessagesState))

        assert "awrap_model_call" in app.start(HELLO).error.message
        assert app.start({"messages": []}).status == "succeeded"

    def test_built_at_run_time_with_sync_only_middleware(self, make_app, service, mail):
        through = wrap_tool_call(lambda request, handler: handler(request))

        def desk(state):
            return agent([mail], DUE, middleware=[through]).invoke(state)

        app = make_app(pipeline(desk, state=MessagesState))

        assert (len(approved(app, app.start(HELLO)).output["messages"]), service.count()) == (4, 1)


def test_a_plain_tool_node(make_app, service, mail):
    def find(order: str) -> str:
        """Find an order."""
        return "shipped"

    app = make_app(tool_node_agent([mail, find], [DUE, call("find", order="A1")]))
    run = approved(app, app.start(HELLO))

    assert ([message.content for message in tool_messages(run)], service.count()) == (['{"number": 1}', "shipped"], 1)


def test_deep_agents(make_app, service, mail):
    helper = {"name": "mailer", "description": "Mails.", "system_prompt": "", "tools": [mail], "model": model(DUE)}
    turns = (
        call("write_file", file_path="/a.txt", content="kept"),
        call("task", description="Go", subagent_type="mailer"),
    )
    app = make_app(create_deep_agent(model(*turns, call("read_file", file_path="/a.txt")), subagents=[helper]))

    run = approved(app, app.start(HELLO))

    assert ("kept" in tool_messages(run)[-1].content, service.count()) == (True, 1)
    assert run.output == app.run(run.id).output


class TestInsideAPydanticAiTool:
    @pytest.fixture(params=["sync node", "async node"])
    def start(self, request, make_app, service):
        def reply(messages, _):
            if len(messages) == 1:
                return ModelResponse([ToolCallPart("refund", {"order": "A1", "cents": 50})])
            return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

        def start(**options):
            inner = pydantic_ai.Agent(FunctionModel(reply), tools=[make_refund(service, **options)])

            async def adesk(_):
                return {"log": [(await inner.run("Hello")).output]}

            def desk(_):
                return asyncio.run(adesk(_))

            app = make_app(pipeline(desk if request.param == "sync node" else adesk))
            return app, app.start(EMPTY)

        return start

    def test_it_waits_for_approval(self, start, service):
        app, run = start(approve=True)

        assert service.count() == 0
        assert (approved(app, run).output, service.count()) == ({"log": ["{'number': 1}"]}, 1)

    def test_a_rejection_reaches_its_model(self, start, service):
        app, run = start(approve=True)

        run = app.reject(run.approvals[0].id, reason="Too much.")

        assert (run.status, "Too much." in run.output["log"][0], service.count()) == ("succeeded", True, 0)

    def test_it_needs_a_key(self, start, service):
        _, run = start(key=None)

        assert (run.status, run.error.code, service.count()) == ("failed", "key_required", 0)


@pytest.mark.parametrize("key", ["{to}", None])
@pytest.mark.parametrize("place", ["first node", "later node", "subgraph", "entrypoint"])
def test_a_sync_effect_called_in_an_async_node(make_app, service, key, place):
    mail = make_mail(service, key=key, approve=True)

    async def send(_):
        return {"log": [mail("ann")["number"]]}

    async def idle(_):
        return EMPTY

    graphs = {
        "first node": lambda: pipeline(send),
        "later node": lambda: pipeline(idle, send),
        "subgraph": lambda: pipeline(idle, ("child", pipeline(send))),
        "entrypoint": lambda: entrypoint()(send),
    }
    app = make_app(graphs[place]())

    assert (approved(app, app.start(EMPTY)).output, service.count()) == ({"log": [1]}, 1)
