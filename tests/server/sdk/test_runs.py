"""`client.runs`, and a thread's state and history."""

import time
from dataclasses import dataclass

import pytest
from langgraph.config import get_config
from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from tests.server.desks import Chat, desks, new_id, on_both_databases, outcome, race
from tests.support.agents import Log, pipeline
from tests.support.server import refusal
from tests.support.service import eventually

EMPTY = {"log": []}


@dataclass
class Place:
    city: str = "nowhere"
    floor: int = 0


def step(name):
    return name, lambda _: {"log": [name]}


def held(service):
    """A run whose input ends in "hold" waits for the signal "go"."""

    def work(state):
        service.send("began", name=state["log"][-1])
        if state["log"][-1] == "hold":
            service.signal("held")
            service.wait("go")
        return {"log": ["done"]}

    return pipeline(work)


def graphs(service):
    def fail(_):
        raise ValueError("No: never")

    def report(_):
        config = get_config()
        configurable = {key: value for key, value in config["configurable"].items() if isinstance(value, str | int)}
        kept = {key: config.get(key) for key in ("metadata", "recursion_limit")}
        return {"log": [{**kept, "configurable": configurable, "context": vars(get_runtime().context)}]}

    asking = pipeline(step("inner"), ("ask", lambda _: {"log": [interrupt("Well?")]}))
    return {
        "abc": pipeline(*map(step, "abc")),
        "held": held(service),
        "failing": pipeline(fail),
        "endless": StateGraph(Log).add_node(*step("a")).add_edge(START, "a").add_edge("a", "a").compile(),
        "report": StateGraph(Log, context_schema=Place).add_node(report).add_edge(START, "report").compile(),
        "nested": pipeline(("child", asking)),
    }


shared, desk = desks(graphs)


def log(*entries):
    return {"log": list(entries)}


@pytest.fixture
def busy(desk, service):
    chat = desk.chat("held")
    chat.holder = chat.start(log("hold"))
    service.wait("held")
    yield chat
    service.signal("go")


@on_both_databases
def test_create_join_get_list_and_delete(desk):
    chat, runs, told = desk.chat("abc"), desk.sdk.runs, []

    first = runs.create(chat.id, "abc", input=EMPTY, metadata={"ticket": 7}, on_run_created=told.append)
    assert (first["status"], first["metadata"], first["multitask_strategy"]) == ("pending", {"ticket": 7}, "enqueue")
    assert told == [{"run_id": first["run_id"], "thread_id": chat.id}]
    assert chat.join(first["run_id"]) == log(*"abc")
    assert (chat.run(log("x")), chat.join(first["run_id"])) == (log(*"abcxabc"), log(*"abc"))

    second, listed = runs.list(chat.id)
    assert (listed, listed["status"]) == (runs.get(chat.id, first["run_id"]), "success")
    assert runs.list(chat.id, limit=1, offset=1, select=["run_id"]) == [{"run_id": first["run_id"]}]
    assert (runs.list(chat.id, status="error"), len(runs.list(chat.id, status="success"))) == ([], 2)

    runs.delete(chat.id, first["run_id"])
    assert (runs.list(chat.id), chat.state()["values"]) == ([second], log(*"abcxabc"))
    for call in (runs.get, runs.join, runs.cancel, runs.delete):
        assert refusal(call, chat.id, first["run_id"])["status"] == 404
        assert refusal(call, desk.chat("abc").id, second["run_id"])["status"] == 404
    assert outcome(refusal(runs.cancel, chat.id, second["run_id"])) == (404, "ended")


@on_both_databases
def test_what_a_run_needs_must_exist(desk):
    chat = Chat(desk.sdk, "abc", new_id())

    assert refusal(chat.run, EMPTY)["status"] == 404
    assert refusal(desk.sdk.runs.wait, chat.id, "nothing", input=EMPTY, if_not_exists="create")["status"] == 404
    assert refusal(chat.run, {"unknown": 1}, if_not_exists="create")["status"] == 422
    assert refusal(chat.state)["status"] == 404

    race(*[lambda: chat.run(EMPTY, if_not_exists="create")] * 3)
    assert (chat.runs(), chat.state()["values"]) == (["success"] * 3, log(*"abc" * 3))


def test_an_error_is_the_result(desk):
    chat, endless = desk.chat("failing"), desk.chat("endless")

    with pytest.raises(Exception, match="ValueError: No: never"):
        chat.run(EMPTY)

    assert chat.join(chat.start(EMPTY)) == {"__error__": {"error": "ValueError", "message": "No: never"}}
    assert (chat.status, chat.runs()) == ("error", ["error", "error"])
    output = endless.run(EMPTY, config={"recursion_limit": 3}, raise_error=False)
    assert output["__error__"]["error"] == "GraphRecursionError"


def test_a_retry_can_be_asked_for_later(desk):
    chat = desk.chat("failing")
    chat.run(EMPTY, raise_error=False)

    later = desk.sdk.runs.create(chat.id, "failing", after_seconds=3600)

    assert (later["counterfoil_run_id"], chat.runs()) == (None, ["error", "pending"])


def test_a_thread_that_is_edited_after_an_error_is_no_longer_in_error(desk):
    chat = desk.chat("failing")
    chat.run(EMPTY, raise_error=False)

    chat.edit(log("by hand"), as_node="fail")

    assert (chat.status, chat.run()) == ("idle", log("by hand"))


def test_a_stateless_run_leaves_a_thread_only_if_asked(desk):
    runs, threads = desk.sdk.runs, desk.sdk.threads

    assert runs.wait(None, "abc", input=EMPTY) == log(*"abc")
    gone = runs.create(None, "abc", input=EMPTY)
    assert runs.join(gone["thread_id"], gone["run_id"]) == log(*"abc")
    assert (threads.search(), refusal(threads.get, gone["thread_id"])["status"]) == ([], 404)

    runs.wait(None, "abc", input=EMPTY, on_completion="keep")
    assert [thread["values"] for thread in threads.search()] == [log(*"abc")]


def test_a_stateless_run_that_pauses_can_be_found_and_resumed(desk):
    desk.sdk.runs.wait(None, "nested", input=EMPTY)

    [thread] = desk.sdk.threads.search(status="interrupted")

    assert Chat(desk.sdk, "nested", thread["thread_id"]).resume("yes") == log("inner", "yes")


@on_both_databases
def test_a_batch_is_accepted_whole_or_not_at_all(desk):
    chat, runs = desk.chat("abc"), desk.sdk.runs
    item = {"assistant_id": "abc", "input": log("x")}
    ours = {**item, "thread_id": chat.id}

    assert refusal(runs.create_batch, [ours, {**ours, "multitask_strategy": "reject"}])["status"] == 409
    assert chat.runs() == []

    made = runs.create_batch([ours, item, {**ours, "input": log("y")}])
    assert [runs.join(it["thread_id"], it["run_id"]) for it in made] == [log(*"xabc"), log(*"xabc"), log(*"xabcyabc")]


@on_both_databases
class TestABusyThread:
    def test_enqueues_in_order_by_default(self, busy, service):
        waiting = [busy.start(log(name)) for name in "xyz"]
        assert (busy.status, busy.runs()) == ("busy", ["running", "pending", "pending", "pending"])
        busy.sdk.runs.cancel(busy.id, waiting[1])

        service.signal("go")

        assert busy.join(waiting[2]) == log("hold", "done", "x", "done", "z", "done")
        assert busy.runs() == ["success", "success", "interrupted", "success"]

    def test_rejects(self, busy):
        assert outcome(refusal(busy.start, log("x"), multitask_strategy="reject")) == (409, "thread_busy")
        assert outcome(refusal(busy.edit, log("x"))) == outcome(refusal(busy.copy)) == (409, "thread_busy")
        assert (refusal(busy.sdk.runs.delete, busy.id, busy.holder)["status"], busy.runs()) == (409, ["running"])

    def test_interrupts_and_keeps_what_was_saved(self, busy):
        busy.start(log("dropped"))
        eventually(lambda: busy.state()["next"] == ["work"])

        assert busy.run(log("x"), multitask_strategy="interrupt") == log("hold", "x", "done")
        assert (busy.runs(), busy.join(busy.holder)) == (["interrupted", "interrupted", "success"], log("hold"))

    def test_rolls_back(self, desk, service):
        chat = desk.chat("held")
        chat.run(log("kept"))
        chat.start(log("hold"))
        service.wait("held")

        assert chat.run(log("x"), multitask_strategy="rollback") == log("kept", "done", "x", "done")
        service.signal("go")
        assert (chat.runs(), "hold" in str(chat.history())) == (["success", "success"], False)

    def test_cancelling_starts_the_next(self, busy):
        waiting = busy.start(log("x"))

        busy.sdk.runs.cancel(busy.id, busy.holder, wait=True)

        assert (busy.join(waiting)["log"][-2:], busy.runs()) == (["x", "done"], ["interrupted", "success"])

    def test_cancel_many(self, desk, busy, service):
        waiting, runs = [busy.start(log(name)) for name in "xyz"], desk.sdk.runs

        desk.user("eve").runs.cancel_many(status="all")
        runs.cancel_many(thread_id=busy.id, run_ids=waiting[:1])
        assert busy.runs() == ["running", "interrupted", "pending", "pending"]
        assert refusal(runs.cancel_many)["status"] == 422

        runs.cancel_many(status="all")
        assert (busy.runs(), busy.status, service.count()) == (["interrupted"] * 4, "idle", 1)

    def test_of_two_that_would_be_rejected_one_starts(self, desk, service):
        chat = desk.chat("held")

        replies = race(*[lambda: chat.start(log("hold"), multitask_strategy="reject")] * 4)
        service.signal("go")

        assert sorted(reply["code"] for reply in replies if isinstance(reply, dict)) == ["thread_busy"] * 3


def test_what_is_queued_waits_behind_a_pause_which_can_be_cancelled(desk):
    chat = desk.chat("nested")
    item = {"assistant_id": "nested", "thread_id": chat.id, "input": EMPTY}
    first, second = (run["run_id"] for run in desk.sdk.runs.create_batch([item, item]))
    asked = chat.join(first)["__interrupt__"]
    assert (chat.status, chat.runs()) == ("interrupted", ["success", "pending"])

    desk.sdk.runs.cancel(chat.id, first)

    assert chat.join(second)["__interrupt__"] != asked
    assert chat.refused({asked[0]["id"]: "yes"})["code"] == "question_void"


def test_the_queue_keeps_its_order_and_ids_across_a_kill(serve, service):
    server = serve(lambda: held(service))
    chat = Chat(server.sdk())
    ids = [chat.start(log(name)) for name in ("hold", "x", "y")]
    service.wait("held")
    server.restart()
    service.signal("go")

    assert chat.join(ids[-1]) == log("hold", "done", "x", "done", "y", "done")
    assert [(run["run_id"], run["status"]) for run in chat.sdk.runs.list(chat.id)] == [
        (id, "success") for id in ids[::-1]
    ]


def test_a_run_for_later_waits_its_time_and_holds_up_no_other(desk):
    chat = desk.chat("abc")
    chat.start(log("never"), after_seconds=3600)
    began = time.time()

    assert chat.run(log("x"), after_seconds=1) == log(*"xabc")
    assert time.time() >= began + 1
    assert (chat.run(log("y"), multitask_strategy="reject"), chat.runs()[0]) == (log(*"xabcyabc"), "pending")


def test_a_runs_settings_win_over_its_assistants(desk):
    config = {"configurable": {"tone": "dry", "size": 1}, "recursion_limit": 7}
    made = desk.sdk.assistants.create(
        "report", config=config, context={"city": "Oslo", "floor": 1}, metadata={"team": "a", "shop": "a"}
    )
    chat = Chat(
        desk.sdk, made["assistant_id"], desk.sdk.threads.create(metadata={"shop": "b", "ticket": 1})["thread_id"]
    )

    def seen(**options):
        return chat.run(EMPTY, **options)["log"][-1]

    plain = seen()
    assert (plain["context"], plain["recursion_limit"]) == ({"city": "Oslo", "floor": 1}, 7)
    own = seen(config={"configurable": {"size": 2}, "recursion_limit": 9}, context={"floor": 2}, metadata={"ticket": 7})
    assert (own["context"], own["recursion_limit"]) == ({"city": "Oslo", "floor": 2}, 9)
    ids = {
        "assistant_id": made["assistant_id"],
        "graph_id": "report",
        "run_id": chat.sdk.runs.list(chat.id)[0]["run_id"],
    }
    assert (
        own["configurable"].items() >= {"tone": "dry", "size": 2, "city": "Oslo", "thread_id": chat.id, **ids}.items()
    )
    for metadata in (own["metadata"], chat.state()["metadata"]):
        assert metadata.items() >= {"team": "a", "shop": "b", "ticket": 7, **ids}.items()
    assert len(chat.history(metadata={"run_id": ids["run_id"]})) == 3
    assert seen(config={"configurable": {"city": "Rome"}})["context"] == {"city": "Rome", "floor": 1}
    assert desk.chat("report").run(EMPTY)["log"][0]["context"] == {"city": "nowhere", "floor": 0}
    assert refusal(seen, config={"recursion_limit": 0})["status"] == 422


class TestState:
    def test_of_a_thread_that_has_none(self, desk):
        chat = desk.chat("abc")

        assert (chat.state()["values"], chat.state()["next"], chat.history()) == ({}, [], [])
        assert outcome(refusal(chat.edit, EMPTY)) == (422, "no_graph")

    def test_history_is_paged_and_filtered(self, desk):
        chat = desk.chat("abc")
        chat.run(EMPTY)
        history = chat.history()

        assert [state["next"] for state in history] == [[], ["c"], ["b"], ["a"], ["__start__"]]
        assert [state["parent_checkpoint_id"] for state in history] == [
            *(s["checkpoint_id"] for s in history[1:]),
            None,
        ]
        assert history[0] == chat.state()
        for before in (history[1]["checkpoint_id"], history[1]["checkpoint"]):
            assert chat.history(before=before, limit=2) == history[2:4]
        assert chat.history(metadata={"source": "input"}, limit=1) == history[-1:]
        assert chat.state(checkpoint_id=history[2]["checkpoint_id"]) == history[2]
        assert chat.state(checkpoint=history[2]["checkpoint"]) == history[2]
        assert desk.sdk.http.get(f"/threads/{chat.id}/history", params={"limit": 1}) == history[:1]
        assert refusal(chat.history, before=new_id())["status"] == 404
        assert refusal(chat.state, checkpoint_id=new_id())["status"] == 404

    def test_select(self, desk):
        chat = desk.chat("abc")
        chat.run(EMPTY)

        assert chat.state(select=["next", "values.log"]) == {"next": [], "values": log(*"abc")}
        assert chat.history(select=["next"], limit=2) == [{"next": []}, {"next": ["c"]}]
        assert refusal(chat.state, select=["nothing"])["status"] == 422

    def test_of_a_subgraph(self, desk):
        chat = desk.chat("nested")
        asked = chat.pause(EMPTY)

        [flat], [deep] = chat.state()["tasks"], chat.state(subgraphs=True)["tasks"]

        inner = deep["state"]
        assert (flat["state"], inner["values"], inner["next"], inner["interrupts"]) == (
            None,
            log("inner"),
            ["ask"],
            asked,
        )
        assert chat.state(checkpoint=flat["checkpoint"])["values"] == log("inner")
        history = chat.history(checkpoint=flat["checkpoint"])
        assert [(it["next"], it["interrupts"]) for it in history] == [
            (["ask"], asked),
            (["inner"], []),
            (["__start__"], []),
        ]
        assert refusal(chat.state, checkpoint={"checkpoint_ns": "nothing:1"})["status"] == 404
        assert outcome(refusal(chat.run, checkpoint=inner["checkpoint"])) == (422, "not_supported")

        chat.resume("yes")
        assert [state["interrupts"] for state in chat.history()] == [[], asked, []]

    def test_a_bad_update_changes_nothing(self, desk):
        chat = desk.chat("abc")
        chat.run(EMPTY)
        before = chat.history()

        for values, as_node in [
            ({"nothing": 1}, None),
            ({"log": 5}, None),
            (EMPTY, "nobody"),
            ([1], "a"),
            ("text", "a"),
        ]:
            assert refusal(chat.edit, values, as_node=as_node)["status"] == 422

        assert chat.history() == before

    def test_time_travel_branches_and_keeps_the_past(self, desk):
        chat = desk.chat("abc")
        chat.run(EMPTY)
        first, point = chat.state(), chat.before("b")["checkpoint_id"]

        assert chat.run(checkpoint_id=point) == log(*"abc")
        edited = chat.edit(log("edit"), checkpoint_id=point)["checkpoint"]
        assert (chat.head["checkpoint_id"], chat.state()["next"]) == (edited["checkpoint_id"], ["b"])
        assert chat.run(checkpoint_id=edited["checkpoint_id"]) == log("a", "edit", "b", "c")
        assert chat.run(log("x"), checkpoint_id=point) == log(*"axabc")
        assert chat.state(checkpoint=first["checkpoint"]) == first
