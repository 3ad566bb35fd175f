"""A run that waits for a timer, a signal or an accepted effect, as the SDK's clients see it, and what wakes it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import interrupt
from langgraph_sdk import get_sync_client

from counterfoil import App, Principal, sleep, wait_for
from counterfoil.graph.streaming.sdk_recorder import MODES
from counterfoil.store import schema
from tests.server.desks import Chat, action, desks, new_id, on_both_databases, outcome
from tests.support.agents import Log, agent, call, pipeline
from tests.support.bank import make_charge
from tests.support.effects import make_refund
from tests.support.server import APPROVE, HELLO, refusal
from tests.support.service import eventually

EMPTY = {"log": []}
KINDS = ["timer", "signal", "accepted_effect"]


def around(wait):
    return pipeline(("before", lambda _: {"log": ["before"]}), ("wait", lambda _: {"log": [wait()]}))


def passport():
    return wait_for("passport")


def graphs(service):
    charge, hasty = make_charge(service), make_charge(service, within=0.2, name="hasty")
    refund = make_refund(service, approve=True)
    both = StateGraph(Log).add_node("wait", lambda _: {"log": [passport()]}).add_edge(START, "wait")
    both.add_node("pay", lambda _: {"log": [refund("A1", 5)["number"]]}).add_edge(START, "pay")

    @tool
    def ask_for_passport() -> str:
        """Wait for the passport."""
        return passport()

    def parent(_):
        return get_sync_client().runs.wait(None, "nap", input=EMPTY)

    def ask(state):
        service.send("begin")
        return {"log": [interrupt(state["log"])]}

    return {
        "asking": StateGraph(Log).add_node("a", ask).add_node("b", ask).add_edge(START, "a").add_edge(START, "b"),
        "timer": around(lambda: sleep("3d")),
        "nap": around(lambda: sleep(0.3)),
        "signal": around(passport),
        "accepted_effect": around(lambda: charge("A1").cents),
        "hasty": around(lambda: hasty("A1")),
        "both": both,
        "nested": pipeline(("inner", around(passport))),
        "agent": agent([ask_for_passport], call("ask_for_passport")),
        "parent": pipeline(parent),
    }


shared, desk = desks(graphs)


def asleep(chat, input=EMPTY, **options):
    """Start a run, and return its id once it has fallen asleep."""
    run_id = chat.start(input, **options)
    until_asleep(chat.sdk.runs.join_stream(chat.id, run_id))
    return run_id


def until_asleep(stream):
    parts = []
    while not parts or parts[-1].event != "asleep":
        parts.append(next(stream))
    return parts


def send_passport(chat):
    chat.sdk.http.post(f"/v1/threads/{chat.id}/signals/passport", json={"value": "X1"})


def pay(desk):
    body = {"reference": "t1", "outcome": "applied", "result": {"cents": 5}}
    desk.user("bank", "service").http.post("/v1/completions", json=body)


@on_both_databases
@pytest.mark.parametrize("kind", KINDS)
def test_its_run_is_still_running_and_it_asks_nothing(desk, kind):
    chat = desk.chat(kind)

    *_, told = until_asleep(chat.sdk.runs.stream(chat.id, kind, input=EMPTY))

    [wait], thread, state = told.data["waits"], chat.sdk.threads.get(chat.id), chat.state()
    assert (wait["kind"], wait["node"], wait["until"] is None) == (kind, "wait", kind == "signal")
    assert (chat.runs(), thread["status"], thread["interrupts"]) == (["running"], "busy", {})
    assert (state["values"], state["next"], state["interrupts"]) == ({"log": ["before"]}, ["wait"], [])
    assert chat.sdk.threads.search(status="interrupted") == []


@pytest.mark.parametrize("kind", KINDS)
def test_no_resume_ends_it(desk, kind):
    chat = desk.chat(kind)
    run_id = asleep(chat)
    [(waits,)] = desk.listed("runs", "waits")

    for value in ("X1", APPROVE, {waits[0]["id"]: "X1"}, {waits[0]["id"]: APPROVE}):
        problem = chat.refused(value)
        assert (problem["status"], "No resume ends a timer" in problem["detail"]) == (409, True)
    assert chat.start() == run_id  # With no input, a request joins it.

    eventually(lambda: desk.listed("runs", "status", "waits") == [("waiting", waits)])


@pytest.mark.parametrize(("graph", "input"), [("nested", EMPTY), ("accepted_effect", EMPTY), ("agent", HELLO)])
def test_no_stream_mode_shows_its_pause(desk, graph, input):
    chat = desk.chat(graph)
    stream = chat.sdk.runs.stream(chat.id, graph, input=input, stream_mode=list(MODES), stream_subgraphs=True)
    parts = until_asleep(stream)
    [([wait],)] = desk.listed("runs", "waits")

    pay(desk) if graph == "accepted_effect" else send_passport(chat)

    texts = [(part.event, json.dumps(part.data)) for part in (*parts, *stream)]
    assert [it for it in texts if wait["id"] in it[1] or "__interrupt__" in it[1]] == []
    assert chat.runs() == ["success"]


@pytest.mark.parametrize(("graph", "last"), [("nap", None), ("signal", "X1"), ("accepted_effect", 5)])
def test_whoever_follows_it_gets_the_result_once_it_is_woken(desk, graph, last):
    chat = desk.chat(graph)
    run_id = asleep(chat)
    on_thread = chat.sdk.threads.join_stream(chat.id, last_event_id="-")

    with ThreadPoolExecutor() as pool:
        joined = pool.submit(chat.join, run_id)
        {"nap": lambda: None, "signal": lambda: send_passport(chat), "accepted_effect": lambda: pay(desk)}[graph]()

    result = {"log": ["before", last]}
    assert (joined.result(), chat.runs(), chat.status) == (result, ["success"], "idle")
    assert list(chat.sdk.runs.join_stream(chat.id, run_id))[-1].data == result
    assert any(part.data == result for part in on_thread)


def test_beside_an_approval_it_shows_only_that_and_each_wake_is_a_run_to_follow(desk):
    chat = desk.chat("both")
    [approval] = chat.pause(EMPTY)
    assert (action(approval)["name"], chat.status) == ("refund", "interrupted")

    send_passport(chat)

    woken, _ = chat.sdk.runs.list(chat.id)
    assert chat.join(woken["run_id"]) == {"log": ["X1"], "__interrupt__": [approval]}


def test_an_approval_that_leaves_only_a_signal_keeps_its_run_open(desk):
    chat = desk.chat("both")
    chat.pause(EMPTY)

    run_id = asleep(chat, None, command={"resume": APPROVE})
    assert (chat.runs(), chat.status) == (["success", "running"], "busy")

    send_passport(chat)
    assert chat.join(run_id) == {"log": [1, "X1"]}


def test_an_accepted_effect_that_becomes_unknown_stops_the_run(desk):
    chat = desk.chat("hasty")
    run_id = asleep(chat)
    eventually(lambda: desk.listed("effects", "status") == [("unknown",)])

    due = schema.legs.update().where(schema.legs.c.id == run_id, schema.legs.c.due_at.is_not(None))
    # It would wait a little for a lookup.
    assert desk.server.write(lambda tx: tx.count_changed(due.values(due_at=tx.now)))

    assert chat.join(run_id)["__interrupt__"][0]["value"]["unknown_outcome"] == "hasty"


class TestNewInput:
    @pytest.fixture(params=["sdk", "library"])
    def chat(self, request, desk):
        chat = desk.chat("signal")
        if request.param == "sdk":
            asleep(chat)
            return chat
        with App({"signal": around(passport)}, desk.server.db) as app:
            app.start(EMPTY, by=Principal("alice", desk.tenant), thread=chat.id)
        return chat

    def test_is_refused_under_reject(self, chat):
        problem = refusal(chat.start, EMPTY, multitask_strategy="reject")

        assert (outcome(problem), chat.status) == ((409, "thread_busy"), "busy")

    def test_waits_its_turn_by_default(self, chat):
        later = chat.sdk.runs.create(chat.id, "nap", input={"log": ["later"]})
        assert later["status"] == "pending"

        send_passport(chat)

        assert chat.join(later["run_id"])["log"][:3] == ["before", "X1", "later"]

    def test_ends_the_wait_under_interrupt(self, desk, chat):
        chat.sdk.runs.wait(chat.id, "nap", input=EMPTY, multitask_strategy="interrupt")

        assert desk.listed("runs", "status", "waits") == [("cancelled", []), ("succeeded", [])]


def test_a_cron_is_passed_over_and_queues_nothing(desk):
    chat = desk.chat("timer")
    asleep(chat)

    cron = chat.sdk.crons.create_for_thread(chat.id, "nap", schedule="* * * * * *")["cron_id"]
    try:
        eventually(lambda: f"Cron {cron} was passed over" in desk.server.log or len(chat.runs()) > 1)
    finally:
        chat.sdk.crons.delete(cron)

    assert chat.runs() == ["running"]


def test_rollback_removes_what_the_sleeping_run_wrote(desk):
    chat = desk.chat("timer")
    asleep(chat)

    assert chat.sdk.runs.wait(chat.id, "nap", input=EMPTY, multitask_strategy="rollback") == {"log": ["before", None]}


def test_a_cancel_ends_it_but_a_client_that_leaves_does_not(desk):
    chat = desk.chat("signal")
    stream = chat.sdk.runs.stream(chat.id, "signal", input=EMPTY, on_disconnect="cancel")
    run_id = until_asleep(stream)[0].data["run_id"]
    stream.close()
    chat.sdk.runs.wait(None, "nap", input=EMPTY)  # By its end the server has seen the client go.
    assert chat.runs() == ["running"]

    chat.sdk.runs.cancel(chat.id, run_id)

    assert (chat.runs(), chat.status) == (["interrupted"], "idle")


@pytest.mark.parametrize(
    ("more", "begun"),
    [({}, 1), ({"command": {"update": {"log": ["new"]}}}, 2), ({"context": {"mood": "new"}}, 2)],
    ids=["alone", "with an update", "with another context"],
)
def test_an_answer_runs_the_other_branch_only_if_that_has_something_new_to_read(desk, service, more, begun):
    chat = desk.chat("asking")
    first, _ = chat.pause(EMPTY)

    chat.run(**{**more, "command": {"resume": {first["id"]: "yes"}, **more.get("command", {})}})

    assert service.count("begin") == 2 + begun


def test_a_run_with_no_input_runs_every_branch_as_on_langgraph(desk, service):
    chat = desk.chat("asking")
    asked = chat.pause(EMPTY)

    assert (chat.pause(None), service.count("begin")) == (asked, 4)


def test_an_edit_of_the_state_runs_every_branch(desk):
    chat = desk.chat("asking")
    chat.pause(EMPTY)
    chat.edit({"log": ["new"]})

    left = chat.resume({chat.interrupts[0]["id"]: "yes"})["__interrupt__"]

    assert {tuple(it["value"]) for it in left} == {("new",)}


def test_a_remote_graph_returns_only_the_final_state(desk):
    remote = RemoteGraph("nap", sync_client=desk.sdk)

    assert remote.invoke(EMPTY, {"configurable": {"thread_id": (id := new_id())}}) == {"log": ["before", None]}
    assert Chat(desk.sdk, id=id).runs() == ["success"]


def test_a_parent_gets_the_result_of_a_child_that_sleeps(desk):
    assert desk.chat("parent").run(EMPTY) == {"log": ["before", None]}
