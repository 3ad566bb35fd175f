"""What Counterfoil relies on in LangGraph and its SDK without their promising it. No app is involved.

When one of these fails after an upgrade, `graph/langgraph_internals.py` has to be looked at again. Its patches are
pinned by what they do, in `test_child_calls.py`, `test_waiting_tasks.py`, `test_subgraph_stops.py` and
`test_node_cache.py`.
"""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langgraph._internal import _serde
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde import types as serde_types
from langgraph.config import get_config
from langgraph.constants import TAG_HIDDEN
from langgraph.errors import GraphInterrupt
from langgraph.graph import START, StateGraph
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel.remote import RemoteGraph
from langgraph.runtime import get_runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Interrupt, RetryPolicy, Send, StreamWriter, interrupt
from langgraph_sdk import Auth

from counterfoil.graph import langgraph_internals as internals
from counterfoil.graph.execution.gate_adapter import MARKER
from counterfoil.graph.loading.loaded_graph import node_names
from tests.support.agents import HELLO, Log, agent, call, pipeline, tool_node_agent
from tests.support.versions import needs

EMPTY = {"log": []}
THREAD = {"configurable": {"thread_id": "t"}}
IDLE = "idle", lambda _: EMPTY


def saved(*nodes, **options):
    return pipeline(*nodes, checkpointer=InMemorySaver(), **options)


def head(graph):
    return graph.checkpointer.get_tuple(THREAD)


class TestChanges:
    def test_channels_are_named_after_the_nodes_that_they_wake(self):
        graph = StateGraph(Log).add_node("a", IDLE[1]).add_node("b", IDLE[1]).add_node("c", IDLE[1])
        graph = graph.add_edge(START, "a").add_edge(["a", "b"], "c").compile()

        expected = {"log", "__start__", "__pregel_tasks", f"{internals.JOIN}a+b:c"}
        expected |= {internals.BRANCH + node for node in "abc"}
        assert set(graph.channels) == expected

    def test_a_pending_send_is_stored_as_itself(self):
        graph = StateGraph(Log).add_node("a", interrupt).add_conditional_edges(START, lambda _: [Send("a", 1)])
        graph = graph.compile(InMemorySaver())
        graph.invoke(EMPTY, THREAD)

        assert head(graph).checkpoint["channel_values"]["__pregel_tasks"] == [Send("a", 1)]

    def test_a_pending_node_that_is_gone_is_dropped_in_silence(self):
        old = saved(("old", interrupt))
        old.invoke(EMPTY, THREAD)

        assert pipeline(("new", interrupt), checkpointer=old.checkpointer).invoke(None, THREAD) == EMPTY


class TestSaver:
    def test_a_command_given_as_input_is_written_under_the_null_task(self):
        graph = saved(("ask", interrupt))
        graph.invoke(EMPTY, THREAD)
        graph.invoke(Command(update={"log": [1]}), THREAD)

        assert (internals.NULL_TASK, "log", [1]) in head(graph).pending_writes

    def test_other_input_is_in_the_first_checkpoint(self):
        graph = saved(IDLE)
        graph.invoke({"log": [1]}, THREAD)

        first = list(graph.checkpointer.list(THREAD))[-1]
        assert (first.metadata["source"], first.checkpoint["channel_values"]) == ("input", {"__start__": {"log": [1]}})


class TestLegSaver:
    def test_a_task_takes_its_answers_in_order_from_its_resume_write(self):
        graph = saved(("ask", lambda _: {"log": [interrupt(1), interrupt(2)]}))
        graph.invoke(EMPTY, THREAD)
        [(task_id, _, _)] = head(graph).pending_writes

        graph.checkpointer.put_writes(head(graph).config, [("__resume__", ["a", None])], task_id)

        assert graph.invoke(None, THREAD) == {"log": ["a", None]}

    def test_the_answers_that_a_task_has_used_are_written_with_its_next_question(self):
        graph = saved(("ask", lambda _: {"log": [interrupt(1), interrupt(2)]}))
        [first] = graph.invoke(EMPTY, THREAD)["__interrupt__"]
        [second] = graph.invoke(Command(resume={first.id: "a"}), THREAD)["__interrupt__"]

        written = {channel: value for _, channel, value in head(graph).pending_writes}
        assert (written["__resume__"], second.id != first.id) == (["a"], True)


class TestDriverAndTravel:
    def test_waking_with_the_latest_checkpoints_id_forks(self):
        graph = saved(("ask", interrupt))
        graph.invoke(EMPTY, THREAD)
        paused = head(graph).config

        graph.invoke(None, THREAD)
        assert head(graph).config == paused
        graph.invoke(None, paused)
        assert head(graph).metadata["source"] == "fork"

    def test_any_resume_passes_a_breakpoint(self):
        graph = saved(("a", lambda _: {"log": ["ran"]}), interrupt_before=["a"])

        assert [graph.invoke(EMPTY, THREAD), graph.invoke(None, THREAD)] == [EMPTY, {"log": ["ran"]}]

    def test_an_update_as_copy_makes_a_checkpoint_with_the_same_work_under_new_ids(self):
        graph = saved(("ask", interrupt))
        graph.invoke(EMPTY, THREAD)
        [old] = graph.get_state(THREAD).tasks

        graph.update_state(head(graph).config, None, as_node=internals.COPY)

        [new] = graph.get_state(THREAD).tasks
        assert (new.name, new.id != old.id, head(graph).metadata["source"]) == ("ask", True, "fork")

    async def test_sync_durability_breaks_a_child_that_has_no_checkpointer(self, monkeypatch):
        monkeypatch.delattr(PregelLoop, "_put_checkpoint_fut", raising=False)  # Which `install` sets.
        graph = saved(("child", pipeline(IDLE, checkpointer=False)))

        with pytest.raises(AttributeError, match="_put_checkpoint_fut"):
            await graph.ainvoke(EMPTY, THREAD, durability="sync")


class TestHost:
    def seen_by_a_child(self, checkpointer=None, **options):
        seen = []
        child = pipeline(("inner", lambda _: seen.append(get_config()["configurable"])), checkpointer=checkpointer)
        graph = saved(("outer", lambda _: [child.invoke(EMPTY, **options) for _ in range(2)][-1]))
        graph.invoke(EMPTY, {"configurable": {"thread_id": "t", MARKER: "run"}})
        return seen

    def test_a_namespace_names_each_node_and_numbers_a_second_child(self):
        first, second = self.seen_by_a_child()

        assert node_names(first["checkpoint_ns"]) == node_names(second["checkpoint_ns"]) == ["outer", "inner"]
        assert second["checkpoint_ns"].split("|")[1] == "1"
        assert list(first["checkpoint_map"]) == ["", first["checkpoint_ns"].partition("|")[0]]

    def test_a_child_that_keeps_its_state_has_no_task_id_in_its_namespace(self):
        assert self.seen_by_a_child(checkpointer=True)[0]["checkpoint_ns"].startswith("outer|inner:")

    def test_a_childs_durability_shows_in_its_config(self):
        assert self.seen_by_a_child(durability="exit")[0][internals.DURABILITY] == "exit"

    def test_a_child_with_its_own_thread_id_loses_the_marker(self):
        assert self.seen_by_a_child()[0][MARKER] == "run"
        assert MARKER not in self.seen_by_a_child(config={"configurable": {"thread_id": "own"}})[0]

    def test_a_task_keeps_its_namespace_over_retries_and_counts_them(self):
        seen = []

        def flaky(_):
            seen.append(get_runtime().execution_info)
            if len(seen) == 1:
                raise ConnectionError

        saved(flaky, retry_policy=RetryPolicy(initial_interval=0, jitter=False)).invoke(EMPTY, THREAD)

        assert [(info.checkpoint_ns, info.node_attempt) for info in seen] == [
            (f"flaky:{seen[0].task_id}", attempt) for attempt in (1, 2)
        ]

    def test_an_interrupt_raised_directly_keeps_its_id(self):
        def park(_):
            raise GraphInterrupt([Interrupt("value", "a" * 32)])

        assert saved(park).invoke(EMPTY, THREAD)["__interrupt__"][0].id == "a" * 32


class Recorder(BaseCallbackHandler):
    run_inline = True

    def __init__(self):
        self.tasks, self.tools, self.errors = [], [], []
        self.mark = ContextVar("mark", default=None)

    def on_chain_start(self, serialized, inputs, *, tags, metadata, **_):
        if any(tag.startswith(internals.STEP_TAG) for tag in tags):
            self.tasks.append((node_names(metadata["langgraph_checkpoint_ns"]), TAG_HIDDEN in tags))
            self.mark.set("task")

    def on_chain_error(self, error, **_):
        self.errors.append(error)

    def on_tool_start(self, serialized, input_str, *, metadata, tool_call_id, **_):
        self.tools.append((tool_call_id, internals.is_in_tool_node(metadata["langgraph_checkpoint_ns"])))
        self.mark.set(tool_call_id)


class TestObserver:
    def test_each_task_and_nothing_else_has_a_step_tag(self):
        recorder = Recorder()

        saved(("child", pipeline(IDLE))).invoke(EMPTY, {**THREAD, "callbacks": [recorder]})

        assert [names for names, is_hidden in recorder.tasks if not is_hidden] == [["child"], ["child", "idle"]]

    @pytest.mark.parametrize("build", [agent, tool_node_agent])
    @pytest.mark.parametrize("is_async", [False, True])
    async def test_what_an_inline_handler_sets_is_inherited_by_that_tool_alone(self, build, is_async):
        recorder = Recorder()

        def mark() -> str:
            """Read the mark."""
            return recorder.mark.get()

        graph, config = build([mark], [call("mark", id="a"), call("mark", id="b")]), {"callbacks": [recorder]}
        output = await graph.ainvoke(HELLO, config) if is_async else graph.invoke(HELLO, config)

        assert [message.content for message in output["messages"][2:4]] == ["a", "b"]
        assert sorted(recorder.tools) == [("a", True), ("b", True)]

    def test_a_hand_written_node_is_no_tool_node_even_inside_one(self):
        recorder, inner = Recorder(), tool("inner", description="Do nothing.")(lambda: "")

        def outer() -> str:
            """Run a graph."""
            return str(pipeline(("by_hand", lambda _: {"log": [inner.invoke({})]})).invoke(EMPTY))

        agent([outer], call("outer", id="a")).invoke(HELLO, {"callbacks": [recorder]})

        assert recorder.tools == [("a", True), (None, False)]

    async def test_and_by_a_node(self):
        recorder = Recorder()

        output = await pipeline(("a", lambda _: {"log": [recorder.mark.get()]})).ainvoke(
            EMPTY, {"callbacks": [recorder]}
        )

        assert output == {"log": ["task"]}

    def test_a_subgraphs_breakpoint_is_an_interrupt_with_nothing_in_it(self):
        recorder = Recorder()

        saved(("child", pipeline(IDLE, interrupt_before=["idle"]))).invoke(EMPTY, {**THREAD, "callbacks": [recorder]})

        assert {(type(error), bool(error.args[0])) for error in recorder.errors} == {(GraphInterrupt, False)}


@dataclass
class Order:
    id: int


class TestInternals:
    def test_a_state_without_keys_has_one_channel(self):
        assert internals.WHOLE_STATE in StateGraph(Annotated[list, operator.add]).channels

    def test_an_update_as_input_is_written_to_the_input_channels(self):
        graph = saved(IDLE)
        graph.invoke(EMPTY, THREAD)
        graph.input_channels = ["log"]

        graph.update_state(THREAD, {"log": [1]}, as_node=internals.INPUT)

        assert graph.get_state(THREAD)[:2] == ({"log": [1]}, ())

    def test_a_checkpoints_metadata_names_its_delta_channels(self):
        state = TypedDict("state", {"log": Annotated[list, DeltaChannel(lambda old, new: [*old, *new])]})  # noqa: UP013
        graph = StateGraph(state).add_node("a", lambda _: {"log": 1}).add_edge(START, "a").compile(InMemorySaver())
        graph.invoke({"log": 0}, THREAD)

        assert list(head(graph).metadata[internals.DELTAS]) == ["log"]

    @needs("langgraph>=1.3.2")
    def test_the_types_of_a_transcript_have_these_names(self):
        from langgraph.channels import transcript

        assert all(hasattr(transcript, name) or hasattr(serde_types, name) for name in internals.TRANSCRIPT_TYPES)
        assert jsonplus.EXT_TRANSCRIPT_REF == internals.TRANSCRIPT_CODE

    def test_a_tasks_path_is_spelled_as_the_saver_is_given_it(self, monkeypatch):
        graph, paths = saved(("ask", interrupt)), []
        put_writes = graph.checkpointer.put_writes

        def spy(config, writes, task_id, task_path=""):
            paths.append(task_path)
            put_writes(config, writes, task_id, task_path)

        monkeypatch.setattr(graph.checkpointer, "put_writes", spy)
        graph.invoke(EMPTY, THREAD)

        assert internals.task_path_str(graph.get_state(THREAD).tasks[0].path) in paths

    def test_running_code_can_read_its_tasks_config(self):
        def read(_):
            return {"log": [internals.running_namespace(), internals.running_configurable()["checkpoint_ns"]]}

        namespace, configured = saved(read).invoke(EMPTY, THREAD)["log"]

        assert (node_names(namespace), namespace) == (["read"], configured)
        assert (internals.running_namespace(), internals.running_configurable()) == ("", {})

    def test_a_config_can_bring_its_own_checkpointer(self):
        graph = saved(IDLE)
        graph.invoke({"log": [1]}, THREAD)

        assert pipeline(IDLE).get_state(internals.using(graph.checkpointer, THREAD)).values == {"log": [1]}

    @pytest.mark.parametrize("update", [{"id": 1}, [("id", 1)], Order(1)])
    def test_each_form_of_update_is_read_by_channel(self, update):
        assert internals.writes_of(update) == {"id": 1}

    def test_a_strict_graph_lists_the_types_of_its_state(self, monkeypatch):
        monkeypatch.setattr(_serde, "STRICT_MSGPACK_ENABLED", True)
        graph = StateGraph(Order).add_node("a", lambda _: {}).add_edge(START, "a").compile()

        assert (Order.__module__, "Order") in internals.revivable_types(graph)

    def test_a_node_that_is_only_async_has_no_sync_function(self):
        async def wait(_): ...

        assert (internals.can_block(pipeline(IDLE)), internals.can_block(pipeline(wait))) == (True, False)

    def test_a_remote_graph_passes_on_a_resume_in_its_config(self):
        sent = []

        def relay(_, config):
            sent.append(RemoteGraph("other", client=object())._sanitize_config(config)["configurable"])
            interrupt("Go on?")

        graph = saved(relay)
        [asked] = graph.invoke(EMPTY, THREAD)["__interrupt__"]
        graph.invoke(Command(resume={asked.id: "yes"}), THREAD)

        assert (sent[-1][internals.RESUMING], sent[-1][internals.RESUME_MAP]) == (True, {asked.id: "yes"})

    def test_a_stream_writer_is_a_plain_callable(self):
        assert StreamWriter == Callable[[Any], None]

    def test_a_factory_tells_the_two_runtimes_apart(self):
        given = {"user": None, "store": InMemoryStore()}
        running = internals.ExecutionRuntime(access_context="threads.create_run", context=None, **given)
        reading = internals.ReadRuntime(access_context="threads.read", **given)

        assert (running.execution_runtime, reading.execution_runtime) == (running, None)

    def test_auth_keeps_its_functions_by_resource_and_action(self):
        async def identify(): ...
        async def anything(ctx, value): ...
        async def threads(ctx, value): ...
        async def reading(ctx, value): ...

        auth = Auth()
        assert internals.authenticator_of(auth) is None
        auth.authenticate(identify), auth.on(anything), auth.on.threads(threads), auth.on.threads.read(reading)

        asked = [("threads", "read"), ("threads", "delete"), ("crons", "read")]
        assert [internals.handlers_of(auth, *it) for it in asked] == [[reading], [threads], [anything]]
        assert internals.authenticator_of(auth) is identify
