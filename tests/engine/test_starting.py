"""Accepting runs, and reading them back."""

import dataclasses
import functools
import hashlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel, Field, SecretStr

from counterfoil import App, Conflict, InvalidInput, NotFound
from counterfoil.core import limits
from counterfoil.testing import ScriptedModel
from tests.support.agents import ALICE, HELLO, Log, agent, call, pipeline
from tests.support.effects import make_mail


def note(_):
    return {"log": ["note"]}


@dataclasses.dataclass
class Shop:
    till: int


class TestRequestId:
    def test_the_same_request_is_the_same_run(self, make_app):
        app = make_app(pipeline(note))
        first = app.start({"log": [{"a": 1, "b": 2}]}, request_id="r")

        assert app.start({"log": [{"b": 2, "a": 1}]}, request_id="r") == first

    def test_messages_built_anew_and_uuids_make_the_same_request(self, make_app):
        app, names = make_app(agent([])), {"request_id": uuid.uuid4(), "thread": uuid.uuid4()}

        first, again = (app.start({"messages": [HumanMessage("Hi")]}, **names) for _ in range(2))

        assert app.runs(thread=names["thread"]) == [first] == [again]

    @pytest.mark.parametrize("other", [{"input": {"log": [1]}}, {"by": ALICE}, {"thread": "t"}, {"context": 1}])
    def test_another_request_under_that_id_is_a_conflict(self, make_app, other):
        app = make_app(pipeline(note))
        app.start({"log": []}, request_id="r")

        with pytest.raises(Conflict, match="already used"):
            app.start(**{"input": {"log": []}, **other}, request_id="r")

    @pytest.mark.parametrize("thread", [None, "new", "old"])
    def test_sent_several_times_at_once_it_runs_once(self, make_app, service, thread):
        mail = make_mail(service)
        apps = [make_app(pipeline(("write", lambda state: {"log": [mail(to) for to in state["log"]]}))) for _ in "abcd"]
        for app in apps:
            app.start({"log": []}, thread="old")
        together = threading.Barrier(4)

        def start(app):
            together.wait(30)
            return app.start({"log": ["ann"]}, request_id="r", thread=thread)

        with ThreadPoolExecutor(4) as pool:
            runs = list(pool.map(start, apps))

        assert (len({run.id for run in runs}), {run.status for run in runs}, service.count()) == (1, {"succeeded"}, 1)


def test_without_waiting_a_run_is_only_queued(make_app):
    app = make_app(pipeline(note))

    queued = app.start({"log": []}, wait=False)

    assert (queued.status, queued.output, app.runs(status="queued")) == ("queued", None, [queued])
    assert [(run.id, run.output) for run in app.recover()] == [(queued.id, {"log": ["note"]})]


def test_a_run_keeps_its_own_output_when_the_thread_moves_on(make_app):
    app = make_app(pipeline(note))
    first = app.start({"log": []}, thread="t")
    second = app.start({"log": []}, config={"configurable": {"thread_id": "t"}})
    app.start({"log": []})

    assert app.runs(thread="t") == [second, first]
    assert (first.output, second.output) == ({"log": ["note"]}, {"log": ["note", "note"]})
    assert len(app.runs(limit=2)) == 2


def test_a_failed_run_is_returned_and_can_be_retried_while_it_is_the_threads_last(make_app):
    errors = [KeyError("boom")] * 2

    def flaky(_):
        if errors:
            raise errors.pop()

    app = make_app(pipeline(note, flaky))
    old, failed = app.start({"log": []}, thread="t"), app.start({"log": []}, thread="t")
    assert (failed.status, str(failed.error), "in flaky" in failed.error.traceback) == (
        "failed",
        "KeyError: 'boom'",
        True,
    )

    with pytest.raises(Conflict, match="moved on"):
        app.retry(old.id)
    run = app.retry(failed.id)
    assert (run.status, run.error, run.output) == ("succeeded", None, {"log": ["note", "note"]})
    for again in (app.retry, app.cancel):
        with pytest.raises(Conflict):
            again(run.id)


def test_a_run_whose_state_the_graph_cannot_read_can_still_be_cancelled(make_app):
    def graph(reducer):
        class State(TypedDict):
            log: Annotated[list, DeltaChannel(reducer)]

        return pipeline(note, ("ask", lambda _: interrupt("Sure?")), state=State)

    run = make_app(graph(lambda old, new: [*old, *new])).start({"log": []})

    cancelled = make_app(graph(lambda old, new: 1 / 0)).cancel(run.id)

    assert (cancelled.status, cancelled.output) == ("cancelled", None)


def test_a_context_is_rebuilt_by_its_schema(make_app, caplog):
    class Desk(BaseModel):
        floors: tuple[int, ...] = Field(alias="Floors")

    for context in (Desk(Floors=(1, 2)), Shop(7)):
        seen = []
        graph = StateGraph(Log, context_schema=type(context)).add_edge(START, "read")
        graph.add_node("read", lambda _, runtime, seen=seen: seen.append(runtime.context))
        make_app(graph).start({"log": []}, context=context)

        assert (seen, caplog.text) == ([context], "")


def test_usage_adds_up_across_pauses(make_app, service):
    def script(messages):
        calls = [call("mail", id="1", to="ann")] if len(messages) == 1 else []
        return AIMessage(
            "", tool_calls=calls, usage_metadata={"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}
        )

    app = make_app(create_agent(ScriptedModel(script=script), [make_mail(service, approve=True)]))

    run = app.approve(app.start(HELLO).approvals[0].id)

    counts = {"model_calls": 2, "tool_calls": 1, "steps": 3, "input_tokens": 10, "output_tokens": 4, "cost": 0}
    assert dataclasses.asdict(run.usage) == {**counts, "active_time": run.usage.active_time}
    assert run.policy_hash == hashlib.sha256(b"{}").hexdigest()


class TestSeveralGraphs:
    def test_a_run_names_its_graph_and_only_an_app_with_that_graph_drives_it(self, make_app):
        app = make_app({"notes": pipeline(note), "chat": agent([])})
        with pytest.raises(InvalidInput, match="notes, chat"):
            app.start(HELLO)
        with pytest.raises(NotFound, match="notes, chat"):
            app.start(HELLO, graph="desk")
        queued = app.start({"log": []}, graph="notes", wait=False)

        assert make_app({"other": pipeline(note)}).recover() == make_app(agent([])).recover() == []
        assert [run.id for run in make_app(pipeline(note)).recover()] == [queued.id]

    def test_a_decision_made_without_the_graph_queues_the_run(self, make_app, service):
        app = make_app(agent([make_mail(service, approve=True)], call("mail", to="ann")), version=3)

        assert make_app({}).approve(app.start(HELLO).approvals[0].id).status == "queued"
        assert [run.status for run in app.recover()] == ["succeeded"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": None}, "needs input"),
        ({"input": "Hello"}, r"dict of the graph's state \(log\)"),
        ({"input": {"lgo": []}}, "none of the graph's state keys"),
        ({"input": {"log": [object()]}}, "cannot be stored"),
        ({"input": {"log": ["x" * limits.INPUT_BYTES]}}, "larger than"),
        ({"input": {"log": functools.reduce(lambda inner, _: [inner], range(9000), [])}}, "nested"),
        ({"context": {"client": threading.Lock()}}, "cannot be stored"),
        ({"context": {"till": SecretStr("hunter2")}}, "holds a secret"),
        ({"context": {"tills": 1}}, "context_schema"),
        ({"config": {"callbacks": []}}, "with_config"),
        ({"config": {"recursion_limit": 0}}, "positive"),
        ({"config": {"configurable": {"checkpoint_id": "x"}}}, "use fork"),
        ({"config": {"configurable": {"__pregel_checkpointer": None}}}, "belongs to the runtime"),
        ({"config": {"configurable": {"thread_id": "a"}}, "thread": "b"}, "different threads"),
        ({"thread": "a\0b"}, "control characters"),
        ({"thread": "x" * 201}, "1 to 200"),
        ({"request_id": ""}, "1 to 200"),
        ({"durability": "never"}, "durability"),
    ],
)
def test_bad_input_is_refused_before_the_database_is_touched(tmp_path, arguments, message):
    graph = StateGraph(Log, context_schema=Shop).add_node(note).add_edge(START, "note")

    with pytest.raises(InvalidInput, match=message):
        App(graph, tmp_path / "test.db").start(**{"input": {"log": []}, **arguments})

    assert list(tmp_path.iterdir()) == []


def test_bad_ids_and_filters(make_app):
    app = make_app(pipeline(note))
    run = app.start({"log": []})

    for id in ("", "nope", "\0", run.id[:8], "0" * 32):
        with pytest.raises(NotFound):
            app.run(id)
    for attempt in (
        lambda: app.run(run),
        lambda: app.runs(status="done"),
        lambda: app.effects(limit=0),
        lambda: app.approvals(limit=10**6),
        lambda: app.events(run.thread, after=-1),
        lambda: app.reject("0" * 32, reason="x" * 5000),
    ):
        with pytest.raises(InvalidInput):
            attempt()


def test_an_in_memory_saver_is_replaced_on_a_copy_and_a_durable_one_is_refused(sqlite_db):
    saver = InMemorySaver()
    graph = pipeline(note, checkpointer=saver)

    with App(graph, sqlite_db) as app:
        assert app.start({"log": []}).status == "succeeded"

    assert (graph.checkpointer, list(saver.list(None))) == (saver, [])
    with SqliteSaver.from_conn_string(":memory:") as durable, pytest.raises(InvalidInput, match="seem to vanish"):
        App(pipeline(note, checkpointer=durable), sqlite_db)
    with pytest.raises(InvalidInput, match="is a function"):
        App(note, sqlite_db)
