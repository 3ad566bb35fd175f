"""What a stream holds, and who reads it. `test_rejoining.py` has streams that are cut or stalled."""

import asyncio
import json
import re
import threading

import pytest
from langchain.agents.middleware import wrap_model_call
from langchain.tools import ToolRuntime, tool
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config, get_stream_writer
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from langgraph_sdk import Auth
from pydantic import BaseModel

from counterfoil.core.stream import Part
from counterfoil.graph.streaming import sdk_json, sdk_recorder
from counterfoil.store import schema
from counterfoil.store.streams import stream_parts
from tests.support.agents import Log, agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.server import APPROVE, HELLO, Server, refusal
from tests.support.service import Service, eventually

EMPTY = {"log": []}
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def note(name):
    def node(_):
        get_stream_writer()({"at": name})
        return {"log": [name]}

    return name, node


def nested():
    return pipeline(note("first"), ("inner", pipeline(note("a"), note("b"))), note("last"))


def chat():
    @tool
    def weather(city: str, runtime: ToolRuntime) -> str:
        """Look up the weather."""
        runtime.stream_writer({"city": city})
        return "Rain"

    return agent([weather], call("weather", city="Oslo"), "It is raining")


def held(port):
    """It stops in its second node until the test that began it signals "go"."""

    def hold(_):
        service = Service(port)
        service.account = get_config()["configurable"]["account"]
        service.signal("held")
        service.wait("go")
        return {"log": ["held"]}

    return pipeline(note("first"), hold, note("last"))


class Working(BaseModel):
    answer: str = ""
    notes: str = ""


class Output(BaseModel):
    answer: str


def with_private_notes():
    graph = StateGraph(Working, output_schema=Output).add_node("work", lambda _: {"answer": "Yes", "notes": "private"})
    return graph.add_edge(START, "work").compile()


def in_a_thread():
    """Its middleware has no async form."""

    @wrap_model_call
    def asking(request, handler):
        interrupt("Go on?")
        return handler(request)

    return agent([], "Yes", middleware=[asking])


def graphs(port):
    def fail(_):
        raise ValueError("no such order")

    def odd(_):
        for value in (b"\xff", float("nan"), {1}, threading.Lock(), "a\r\nb\u2028c", "\ud800"):
            get_stream_writer()(value)

    return {
        "nested": nested(),
        "chat": chat(),
        "held": held(port),
        "failing": pipeline(note("first"), fail),
        "odd": pipeline(odd),
        "private": with_private_notes(),
        "in_a_thread": in_a_thread(),
        "asking": pipeline(note("first"), ("ask", lambda _: {"log": [interrupt("Which?")]})),
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, service_port):
    folder = tmp_path_factory.mktemp("streams")
    with Server(folder / "project", f"sqlite:///{folder}/test.db", lambda: graphs(service_port)) as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    return server.sdk()


@pytest.fixture
def thread(sdk):
    return sdk.threads.create()["thread_id"]


@pytest.fixture
def holding(service):
    yield {"input": EMPTY, "config": {"configurable": {"account": service.account}}}
    service.signal("go")


def without_ids(value):
    return json.loads(UUID.sub("ID", json.dumps(value)))


def streamed(sdk, graph, input, mode, **options):
    first, *rest = sdk.runs.stream(None, graph, input=input, stream_mode=mode, **options)
    assert first.event == "metadata"
    return without_ids([[part.event, part.data] for part in rest])


async def from_langgraph(graph, input, mode, subgraphs=False):
    graph.checkpointer = InMemorySaver()
    stream = graph.astream(
        input, {"configurable": {"thread_id": "t"}}, stream_mode=[mode], subgraphs=subgraphs, version="v2"
    )
    return without_ids([["|".join((it["type"], *it["ns"])), sdk_json.plain(it["data"])] async for it in stream])


def pick(stream, *keys):
    return [[event, *(data.get(key) for key in keys)] for event, data in stream]


@pytest.mark.parametrize("subgraphs", [False, True])
class TestAsLangGraphYields:
    @pytest.fixture
    def both(self, sdk, subgraphs):
        async def run(mode, name="nested", theirs=None):
            graph, input = (nested(), EMPTY) if name == "nested" else (chat(), HELLO)
            expected = await from_langgraph(graph, input, theirs or mode, subgraphs)
            assert expected
            return streamed(sdk, name, input, mode, stream_subgraphs=subgraphs), expected

        return run

    @pytest.mark.parametrize("name", ["nested", "chat"])
    @pytest.mark.parametrize("mode", ["values", "updates", "custom"])
    async def test_state_and_custom_parts(self, both, mode, name):
        ours, theirs = await both(mode, name)
        assert ours == theirs

    async def test_tools(self, both):
        ours, theirs = await both("tools", "chat")
        assert ours == theirs

    async def test_tasks(self, both):
        ours, theirs = (pick(it, "name", "input", "triggers", "result", "error") for it in await both("tasks"))
        assert ours == theirs

    async def test_checkpoints(self, both):
        ours, theirs = await both("checkpoints")

        assert pick(ours, "values", "next") == pick(theirs, "values", "next")
        assert [data["metadata"]["step"] for _, data in ours] == [data["metadata"]["step"] for _, data in theirs]
        assert {data["checkpoint"]["checkpoint_id"] for _, data in ours} == {"ID"}

    async def test_debug(self, both):
        ours, theirs = await both("debug")

        assert pick(ours, "type", "step") == pick(theirs, "type", "step")
        payloads = [[(event, data["payload"]) for event, data in stream] for stream in (ours, theirs)]
        assert pick(payloads[0], "name", "values", "result") == pick(payloads[1], "name", "values", "result")

    async def test_messages_tuple(self, both):
        ours, theirs = (
            [(event, message, metadata["langgraph_node"]) for event, (message, metadata) in stream]
            for stream in await both("messages-tuple", "chat", "messages")
        )
        assert ours == theirs

    @pytest.mark.parametrize("mode", ["values", "updates", "custom"])
    async def test_a_mode_is_the_same_beside_events(self, sdk, subgraphs, mode):
        ours = streamed(sdk, "nested", EMPTY, [mode, "events"], stream_subgraphs=subgraphs)

        assert [it for it in ours if it[0] != "events"] == await from_langgraph(nested(), EMPTY, mode, subgraphs)


async def test_events_are_those_of_astream_events_but_for_the_roots_own_chunks(sdk):
    theirs = [it async for it in chat().astream_events(HELLO, version="v2")]
    ours = [data for _, data in streamed(sdk, "chat", HELLO, "events")]

    wanted = [it for it in theirs if it["parent_ids"] or it["event"] != "on_chain_stream"]
    named = [(it["event"], it["name"] if it["parent_ids"] else "chat") for it in wanted]
    assert [(it["event"], it["name"]) for it in ours] == named
    assert "".join(it["data"]["chunk"]["content"] for it in ours if "model_stream" in it["event"]) == "It is raining"
    assert ours[-1]["data"]["output"] == without_ids(sdk_json.plain(theirs[-1]["data"]["output"]))


def test_messages_grow_and_each_is_introduced_once(sdk):
    stream = streamed(sdk, "chat", HELLO, "messages")

    introduced = [it for event, data in stream if event == "messages/metadata" for it in data.values()]
    assert [it["metadata"]["langgraph_node"] for it in introduced] == ["model", "tools", "model"]
    partial = [data[0] for event, data in stream if event == "messages/partial"]
    assert partial[0]["tool_calls"][0]["args"] == {"city": "Oslo"}
    assert list(dict.fromkeys(it["content"] for it in partial)) == ["", "It ", "It is ", "It is raining"]
    assert {it["type"] for it in partial} == {"ai"}
    assert [data[0]["content"] for event, data in stream if event == "messages/complete"] == ["Rain"]


def test_version_2_of_the_sdk_gets_namespaces_and_interrupts(sdk, thread):
    stream = sdk.runs.stream(None, "nested", input=EMPTY, stream_mode="updates", stream_subgraphs=True, version="v2")
    *_, paused = sdk.runs.stream(thread, "asking", input=EMPTY, version="v2")

    assert without_ids([[it["ns"], *it["data"]] for it in stream if it["type"] == "updates"]) == [
        [[], "first"],
        [["inner:ID"], "a"],
        [["inner:ID"], "b"],
        [[], "inner"],
        [[], "last"],
    ]
    assert (paused["data"], [it["value"] for it in paused["interrupts"]]) == ({"log": ["first"]}, ["Which?"])


@pytest.mark.parametrize("beside", [[], ["events"], ["tasks", "debug", "checkpoints"]])
def test_an_interrupt_is_shown_only_under_an_id_that_answers_it(sdk, thread, beside):
    stream = list(sdk.runs.stream(thread, "asking", input=EMPTY, stream_mode=["values", "updates", *beside]))

    [shown] = sdk.threads.get_state(thread)["interrupts"]
    paused = [it for it in stream if it.event in ("values", "updates") and "__interrupt__" in it.data]
    assert [(it.event, it.data["__interrupt__"]) for it in paused] == [("updates", [shown]), ("values", [shown])]
    resumed = sdk.runs.stream(thread, "asking", command={"resume": {shown["id"]: "This"}}, stream_mode="updates")
    assert [it.data for it in resumed][1:] == [{"ask": {"log": ["This"]}}]


@pytest.mark.parametrize("beside", [[], ["events"]])
def test_an_error_ends_the_stream(sdk, beside):
    stream = [it for it in streamed(sdk, "failing", EMPTY, ["updates", *beside]) if it[0] != "events"]

    error = {"error": "ValueError", "message": "no such order"}
    assert stream == [["updates", {"first": {"log": ["first"]}}], ["error", error]]


def test_values_that_json_lacks_do_not_break_a_stream(sdk):
    values = [data for _, data in streamed(sdk, "odd", EMPTY, "custom")]

    assert values == ["/w==", None, [1], None, "a\r\nb\u2028c", "?"]


def test_states_and_updates_have_only_the_keys_of_the_output_schema(sdk):
    stream = streamed(sdk, "private", {"notes": "given"}, ["values", "updates"])

    assert stream == [["updates", {"work": {"answer": "Yes"}}], ["values", {"answer": "Yes"}]]


def test_a_graph_that_runs_in_a_thread_shows_each_state_once(sdk):
    stream = streamed(sdk, "in_a_thread", HELLO, "values")

    assert [sorted(data) for _, data in stream] == [["messages"], ["__interrupt__", "messages"]]


def test_joining_filters_by_mode(sdk, thread):
    modes = ["values", "updates", "messages", "messages-tuple"]
    run = sdk.runs.create(thread, "chat", input=HELLO, stream_mode=modes)["run_id"]

    def events(mode):
        return {it.event for it in sdk.runs.join_stream(thread, run, stream_mode=mode)} - {"metadata"}

    assert events(["values", "updates"]) == events('["values", "updates"]') == {"values", "updates"}
    assert events("messages-tuple") == {"messages"}
    assert events("messages") == {"messages/metadata", "messages/partial", "messages/complete"}
    assert events(None) == set().union(*map(events, modes))
    assert events("debug") == set()
    assert "stream_mode" in refusal(events, "nonsense")["detail"]
    assert refusal(streamed, sdk, "chat", HELLO, "nonsense")["status"] == 422


def test_a_stream_that_cannot_be_rejoined_says_so(server, sdk, thread):
    whole = list(sdk.runs.stream(thread, "failing", input=EMPTY))
    run = whole[0].data["run_id"]

    def join(id):
        return [(it.event, it.data) for it in sdk.runs.join_stream(thread, run, last_event_id=id)]

    everything = [(it.event, it.data) for it in whole]
    assert join("-1") == join("-") == join("0-0") == everything
    for unknown in ("999", "abc", "9" * 30):
        assert join(unknown) == [("gap", {"reason": "unknown_id"}), *everything]

    server.write(lambda tx: tx.change(schema.legs, run, parts_until=tx.now))
    eventually(lambda: join(whole[1].id) == [("gap", {"reason": "expired"}), everything[-1]])
    assert server.write(lambda tx: tx.all(schema.stream.select().where(schema.stream.c.leg_id == run))) == []
    assert next(sdk.threads.join_stream(thread, last_event_id="1")).data == {"reason": "expired"}


def until_done(stream, runs=1):
    seen = []
    for part in stream:
        seen.append(part)
        if sum(it.event == "metadata" and "status" in it.data for it in seen) == runs:
            return seen
    raise AssertionError("the stream ended")


def test_a_threads_stream_has_each_of_its_runs(sdk, thread):
    runs = [list(sdk.runs.stream(thread, "nested", input=EMPTY, stream_mode="updates")) for _ in range(2)]

    whole = until_done(sdk.threads.join_stream(thread, last_event_id="-"), 2)
    milestones = until_done(sdk.threads.join_stream(thread, last_event_id="0", stream_mode="lifecycle"), 2)

    assert [it for it in whole if "status" not in it.data] == [*runs[0], *runs[1]]
    assert milestones == [it for it in whole if it.event == "metadata"]
    assert until_done(sdk.threads.join_stream(thread, last_event_id=milestones[1].id)) == whole[len(runs[0]) + 1 :]


def test_a_threads_stream_begins_now_shows_state_and_ends_with_the_thread(server, sdk, thread):
    sdk.runs.wait(thread, "nested", input=EMPTY)
    modes = {"stream_mode": ["lifecycle", "state_update"]}
    with server.http().stream("GET", f"/threads/{thread}/stream", params=modes) as reply:
        lines = reply.iter_lines()
        sdk.threads.update_state(thread, {"log": ["edited"]})

        assert next(lines) == "event: state_update"
        assert json.loads(next(lines).removeprefix("data: "))["state"]["values"]["log"][-1] == "edited"
        sdk.threads.delete(thread)
        assert not any(line.startswith("event") for line in lines)


@pytest.mark.parametrize("route", ["stream", "wait", "join", "join_stream"])
def test_a_reader_who_leaves_cancels_the_run_only_if_they_asked_for_that(server, sdk, service, holding, route):
    http, started = server.http(), {}
    for ending in ("continue", "cancel"):
        thread, body = sdk.threads.create()["thread_id"], None
        if route.startswith("join"):
            run = sdk.runs.create(thread, "held", **holding)["run_id"]
            path = f"{run}/{route.removeprefix('join_')}?cancel_on_disconnect={ending == 'cancel'}"
        else:
            path, body = route, {"assistant_id": "held", "on_disconnect": ending, **holding}
        with http.stream("POST" if body else "GET", f"/threads/{thread}/runs/{path}", json=body) as reply:
            started[ending] = thread, reply.headers["content-location"].rpartition("/")[2]

    eventually(lambda: sdk.runs.get(*started["cancel"])["status"] == "interrupted")
    service.signal("go")
    assert sdk.runs.join(*started["continue"]) == {"log": ["first", "held", "last"]}


def test_reading_to_the_end_cancels_nothing_even_if_the_run_is_paused(sdk, thread):
    *_, last = sdk.runs.stream(thread, "asking", input=EMPTY, on_disconnect="cancel")

    answer = {last.data["__interrupt__"][0]["id"]: "This"}
    assert sdk.runs.wait(thread, "asking", command={"resume": answer}) == {"log": ["first", "This"]}


def test_a_page_is_bounded_unless_one_part_is_larger(server, sdk, thread):
    def pages(tx):
        locked = tx.lock(tx.first(schema.threads.select().where(schema.threads.c.name == thread)).id)
        sizes = [400_000, 400_000, 3_000_000, 1]
        stream_parts.add(tx, locked, [Part("leg", "custom", b"0" * size) for size in sizes])
        return locked.id

    id = server.write(pages)
    assert server.write(lambda tx: [[it.seq for it in stream_parts.page(tx, id, n)] for n in (0, 2, 3)]) == [
        [1, 2],
        [3],
        [4],
    ]


def test_a_revoked_key_ends_its_streams(serve_on, sqlite_db, service, holding):
    server = serve_on(sqlite_db, lambda: held(service.port))
    key, other = server.key("alice"), server.sdk(server.key("alice"))
    sdk = server.sdk(key)
    thread = sdk.threads.create()["thread_id"]
    of_run = sdk.runs.stream(thread, "agent", stream_mode="updates", **holding)
    run = next(of_run).data["run_id"]
    of_thread = sdk.threads.join_stream(thread, last_event_id="1")
    assert next(of_run).data == next(of_thread).data == {"first": {"log": ["first"]}}

    with server.http(key).stream("GET", f"/threads/{thread}/runs/{run}/join") as waiting:
        server.revoke(key)
        service.signal("go")

        assert other.runs.join(thread, run) == {"log": ["first", "held", "last"]}
        for stream in (of_run, of_thread):
            assert [(it.event, it.data["error"]) for it in stream] == [("error", "unauthenticated")]
        assert json.loads(waiting.read())["__error__"]["error"] == "unauthenticated"


def test_what_authentication_knows_of_the_user_is_in_no_stream(serve_on, sqlite_db, service):
    def build():
        auth = Auth()

        @auth.authenticate
        def authenticate():
            return {"identity": "alice", "upstream": "private-1"}

        @tool
        def look(runtime: ToolRuntime) -> str:
            """Use the user's credentials."""
            given = runtime.config["configurable"]
            service.send("look", seen=[given["langgraph_auth_user"]["upstream"], given["cookie"]])
            return RunnableLambda(lambda _: "Seen").invoke(given["langgraph_auth_user"])

        inner = agent([look, make_refund(service, approve=True)], call("look"), call("refund", order="A", cents=5))
        return {"auth": auth, "agent": pipeline(("inner", inner), state=inner.builder.state_schema)}

    server = serve_on(sqlite_db, build, manifest={"http": {"configurable_headers": {"includes": ["cookie"]}}})
    sdk = server.sdk(cookie="private-2")
    thread = sdk.threads.create()["thread_id"]
    options = {"stream_mode": sdk_recorder.MODES, "stream_subgraphs": True}

    stream = list(sdk.runs.stream(thread, "agent", input=HELLO, **options))
    resume = {stream[-1].data["__interrupt__"][0]["id"]: APPROVE}
    stream += sdk.runs.stream(thread, "agent", command={"resume": resume}, **options)

    assert service.received() == [{"seen": ["private-1", "private-2"]}, {"order": "A", "cents": 5}]
    assert {re.split("[|/]", it.event)[0] for it in stream} >= set(sdk_recorder.MODES) - {"custom", "messages-tuple"}
    assert {it.event for it in stream if "private-" in json.dumps(it.data)} == set()


@pytest.mark.parametrize("durability", ["async", "sync"])
async def test_langgraph_hands_over_a_tasks_writes_within_the_turns_that_its_update_waits(durability):
    written = set()

    class Noting(InMemorySaver):
        async def aput_writes(self, config, writes, *rest):
            written.update(value[0] for channel, value in writes if channel == "log" and value)
            await super().aput_writes(config, writes, *rest)

    async def quick(_):
        return {"log": ["quick"]}

    graph = StateGraph(Log).add_node(quick).add_node(*note("beside")).add_node("inner", pipeline(note("a"), note("b")))
    graph = graph.add_edge(START, "quick").add_edge(START, "beside").add_edge("quick", "inner").compile(Noting())
    found = {}
    async for _, update in graph.astream(
        EMPTY, {"configurable": {"thread_id": "t"}}, stream_mode="updates", subgraphs=True, durability=durability
    ):
        for _ in range(sdk_recorder._TURNS):
            await asyncio.sleep(0)
        found |= {node: node in written for node in update if node != "inner"}

    assert found == dict.fromkeys(["quick", "beside", "a", "b"], True)
