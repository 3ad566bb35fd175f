"""Carrying a thread on through the SDK: the graph's own questions, breakpoints, no input, and commands."""

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from counterfoil.store.schema import legs
from tests.server.desks import Chat, desks, on_both_databases, outcome, paid
from tests.support.agents import Log, agent, call, pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.server import APPROVE, HELLO, REJECT, refusal

EMPTY = {"log": []}
REFUND = call("refund", order="A1", cents=50)


class Size(BaseModel):
    size: int


def step(name):
    return name, lambda _: {"log": [name]}


def asks(*questions):
    return lambda _: {"log": [interrupt(question) for question in questions]}


def graphs(service):
    refund, mail = make_refund(service, approve=True), make_mail(service)

    @tool
    def note(text: str) -> str:
        """Take a note."""
        return str(service.send("note", text=text))

    def flaky(_):
        receipt = mail("ann")
        if service.first_time("flaky"):
            raise RuntimeError("Not yet")
        return {"log": [receipt["number"]]}

    def slow(_):
        receipt = mail("ann")
        if service.first_time("slow"):
            service.signal("slow")
            service.wait("never")
        return {"log": [receipt["number"]]}

    def lose():
        raise TimeoutError

    @task
    def notify(to):
        return mail(to)["number"]

    @entrypoint()
    def functional(order):
        number = notify("ann").result()
        return {"mail": number, "refund": refund(order, interrupt("How much?"))["number"]}

    both = StateGraph(Log)
    for name in ("left", "right"):
        both.add_node(name, asks(name)).add_edge(START, name)
    mixed = StateGraph(Log).add_node("ask", asks("Well?")).add_node("pay", lambda _: refund("A1", 50) and None)
    mixed.add_edge(START, "ask").add_edge(START, "pay")
    routed = StateGraph(Log).add_node("ask", asks("Well?")).add_edge(START, "ask")
    routed.add_node("echo", lambda given: {"log": [given["text"]]}).add_node(*step("extra"))
    reviewed = [HumanInTheLoopMiddleware({"note": True})]
    return {
        "ask": pipeline(step("a"), ("ask", asks("Well?")), step("b")),
        "twice": pipeline(("ask", asks("First?", "Second?"))),
        "in_turn": pipeline(("first", asks("First?")), ("second", asks("Second?"))),
        "nested": pipeline(("child", pipeline(("ask", asks("Well?"))))),
        "both": both.compile(),
        "typed": pipeline(("ask", lambda _: {"log": [interrupt("Size?", response_schema=Size).size]})),
        "picky": pipeline(("ask", lambda _: {"log": [int(interrupt("Number?"))]})),
        "reviewed": agent(
            [note], call("note", text="a"), [call("note", text="b"), call("note", text="c")], middleware=reviewed
        ),
        "abc": pipeline(*map(step, "abc")),
        "stops": pipeline(*map(step, "abc"), interrupt_before=["b"], interrupt_after=["b"]),
        "flaky": pipeline(step("a"), flaky),
        "slow": pipeline(step("a"), slow),
        "routed": routed.compile(),
        "functional": functional,
        "lossy": agent([make_refund(service, name="lossy", then=lose)], REFUND),
        "chat": agent([], "One", "Two", "Three"),
        "refund": agent([refund], REFUND),
        "two_refunds": agent([refund], REFUND, call("refund", order="B2", cents=9000)),
        "ask_and_pay": mixed.compile(),
    }


shared, desk = desks(graphs)


def values(interrupts):
    return sorted(it["value"] for it in interrupts)


def said(output):
    return [message["content"] for message in output["messages"]]


def says(text):
    return {"messages": [{"type": "human", "content": text}]}


class TestQuestions:
    @pytest.mark.parametrize("answer", ["yes", False, 0, "", [], {}, {"some": "thing"}], ids=repr)
    def test_a_bare_answer_reaches_the_graph_even_if_falsy(self, desk, answer):
        chat = desk.chat("ask")

        assert values(chat.pause(EMPTY)) == ["Well?"]
        assert chat.resume(answer) == {"log": ["a", answer, "b"]}

    def test_null_is_an_answer_by_id(self, desk):
        chat = desk.chat("nested")

        assert chat.resume({chat.pause(EMPTY)[0]["id"]: None}) == {"log": [None]}

    def test_the_same_answer_again_does_not_answer_the_next_question_of_the_node(self, desk):
        chat = desk.chat("twice")
        [first] = chat.pause(EMPTY)
        [second] = chat.resume({first["id"]: 1})["__interrupt__"]

        problem = chat.refused({first["id"]: 1})

        assert (*outcome(problem), second["id"] in problem["detail"]) == (409, "already_answered", True)
        assert (chat.state()["next"], chat.interrupts, chat.pause(None)) == (["ask"], [second], [second])
        assert chat.resume(2, checkpoint=chat.head) == {"log": [1, 2]}

    def test_a_bare_answer_with_a_stale_checkpoint_is_refused(self, desk):
        chat = desk.chat("in_turn")
        chat.pause(EMPTY)
        seen = chat.head
        chat.resume(1, checkpoint=seen)

        assert outcome(chat.refused(1, checkpoint=seen)) == (409, "stale_checkpoint")
        assert values(chat.interrupts) == ["Second?"]

    def test_several_at_once_are_answered_together_or_one_by_one(self, desk):
        together, apart = desk.chat("both"), desk.chat("both")

        assert together.resume({it["id"]: it["value"] for it in together.pause(EMPTY)}) == {"log": ["left", "right"]}

        ids = {it["value"]: it["id"] for it in apart.pause(EMPTY)}
        assert outcome(apart.refused("which?")) == (409, "bare_resume")
        assert apart.resume({ids["right"]: 2})["__interrupt__"] == [{"id": ids["left"], "value": "left"}]
        assert apart.resume(1) == {"log": [1, 2]}

    def test_an_answer_is_checked_against_its_schema(self, desk):
        chat = desk.chat("typed")
        [shown] = chat.pause(EMPTY)

        assert shown["response_schema"]["required"] == ["size"]
        assert outcome(chat.refused({"size": "big"})) == (422, "bad_answer")
        assert chat.resume({"size": 3}) == {"log": [3]}

    def test_an_answer_that_breaks_the_node_is_taken_back(self, desk):
        chat = desk.chat("picky")
        asked = chat.pause(EMPTY)

        assert chat.resume("many", raise_error=False)["__error__"]["error"] == "bad_answer"
        assert (chat.status, chat.interrupts) == ("interrupted", asked)
        assert chat.resume("3") == {"log": [3]}

    def test_the_stock_approval_middleware_takes_bare_decisions_and_edits(self, desk, service):
        chat = desk.chat("reviewed")
        chat.pause()
        edit = {"type": "edit", "edited_action": {"name": "note", "args": {"text": "edited"}}}

        chat.resume(APPROVE)
        assert outcome(chat.refused(APPROVE)) == (422, "bad_answer")
        chat.resume({"decisions": [edit, *REJECT["decisions"]]})

        assert (chat.status, service.received()) == ("idle", [{"text": "a"}, {"text": "edited"}])

    def test_a_question_outlives_an_edit(self, desk):
        chat = desk.chat("ask")
        asked = chat.pause(EMPTY)

        chat.edit({"log": ["edit"]})

        assert (chat.status, chat.interrupts) == ("interrupted", asked)
        assert chat.resume("yes") == {"log": ["a", "edit", "yes", "b"]}

    def test_a_subgraphs_state_can_be_edited_while_it_asks(self, desk):
        chat = desk.chat("nested")
        chat.pause(EMPTY)

        chat.edit({"log": ["edit"]}, checkpoint=chat.state(subgraphs=True)["tasks"][0]["state"]["checkpoint"])

        assert chat.resume("yes") == {"log": ["edit", "yes"]}

    def test_the_functional_api(self, desk, service):
        chat = desk.chat("functional")

        assert values(chat.pause("A1")) == ["How much?"]
        [approval] = chat.resume(50)["__interrupt__"]
        assert chat.interrupts == [approval]
        assert chat.resume({approval["id"]: APPROVE}) == {"mail": 1, "refund": 2}
        assert (service.count("mail"), paid(service)) == (1, [50])


class TestBreakpoints:
    def test_compiled(self, desk):
        chat = desk.chat("stops")

        assert (chat.run(EMPTY), chat.status, chat.state()["next"]) == ({"log": ["a"]}, "interrupted", ["b"])
        assert (chat.run(), chat.status, chat.interrupts) == ({"log": ["a", "b"]}, "interrupted", [])
        assert (chat.resume("anything"), chat.status) == ({"log": ["a", "b", "c"]}, "idle")

    @pytest.mark.parametrize("stop", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
    @pytest.mark.parametrize("is_repeated", [True, False])
    def test_of_one_run(self, desk, stop, is_repeated):
        chat = desk.chat("abc")

        assert (chat.run(EMPTY, **stop), chat.status) == ({"log": ["a"]}, "interrupted")
        assert chat.run(**stop if is_repeated else {}) == {"log": ["a", "b", "c"]}
        assert desk.chat("abc").run(EMPTY) == {"log": ["a", "b", "c"]}

    def test_stepping_through_every_node(self, desk):
        chat = desk.chat("abc")

        logs = [chat.run(given, interrupt_before="*")["log"] for given in (EMPTY, None, None, None)]

        assert (logs, chat.status) == ([[], ["a"], ["a", "b"], ["a", "b", "c"]], "idle")

    def test_a_misspelt_one_is_refused(self, desk):
        assert "no node 'z'" in refusal(desk.chat("abc").run, EMPTY, interrupt_before=["z"])["detail"]

    @pytest.mark.parametrize(("as_node", "log"), [(None, ["a", "edit", "b", "c"]), ("b", ["a", "edit", "c"])])
    def test_an_edit_at_one(self, desk, as_node, log):
        chat = desk.chat("abc")
        chat.run(EMPTY, interrupt_before=["b"])

        edited = chat.edit({"log": ["edit"]}, as_node=as_node)

        assert chat.run(checkpoint=edited["checkpoint"]) == {"log": log}

    def test_a_replay_from_one_passes_it(self, desk):
        chat = desk.chat("stops")
        for given in (EMPTY, None, None):
            chat.run(given)

        assert chat.run(checkpoint=chat.before("b")) == {"log": ["a", "b"]}
        assert chat.run() == {"log": ["a", "b", "c"]}

    def test_a_copy_goes_on_from_one(self, desk):
        chat = desk.chat("stops")
        chat.run(EMPTY)

        assert chat.copy().run() == {"log": ["a", "b"]}


class TestNoInput:
    def test_retries_a_failed_run_and_repeats_nothing(self, desk, service):
        chat = desk.chat("flaky")

        assert chat.run(EMPTY, raise_error=False) == {"__error__": {"error": "RuntimeError", "message": "Not yet"}}
        assert ("Not yet" in chat.state()["tasks"][0]["error"], chat.status) == (True, "error")
        assert (chat.run(), chat.runs(), service.count()) == ({"log": ["a", 1]}, ["error", "success"], 1)

    def test_carries_on_after_a_cancel_and_repeats_nothing(self, desk, service):
        chat = desk.chat("slow")
        run_id = chat.start(EMPTY)
        service.wait("slow")
        assert outcome(refusal(chat.run)) == (409, "thread_busy")
        desk.sdk.runs.cancel(chat.id, run_id)
        service.signal("never")

        assert (chat.run(), service.count()) == ({"log": ["a", 1]}, 1)

    def test_changes_nothing_on_a_finished_thread(self, desk):
        chat = desk.chat("abc")
        output, head = chat.run(EMPTY), chat.head

        assert (chat.run(), chat.head) == (output, head)

    def test_goes_on_from_an_edit_of_a_finished_or_new_thread(self, desk):
        finished = desk.chat("abc")
        finished.run(EMPTY)
        new = Chat(desk.sdk, "abc", desk.sdk.threads.create(graph_id="abc")["thread_id"])

        for chat in (finished, new):
            chat.edit({"log": ["edit"]}, as_node="b")

        assert (finished.run(), new.run()) == ({"log": ["a", "b", "c", "edit", "c"]}, {"log": ["edit", "c"]})

    def test_is_refused_on_an_empty_thread(self, desk):
        chat = desk.chat("abc")

        assert (refusal(chat.run)["status"], chat.runs()) == (422, [])


class TestCommands:
    def test_an_update_and_a_goto_come_with_an_answer(self, desk):
        chat = desk.chat("routed")
        chat.pause(EMPTY)

        output = chat.run(command={"resume": "yes", "update": {"log": ["update"]}, "goto": "extra"})

        assert output == {"log": ["update", "yes", "extra"]}

    def test_an_answer_is_not_lost_to_a_goto_of_the_end(self, desk):
        chat = desk.chat("ask")
        chat.pause(EMPTY)

        assert chat.run(command={"resume": "yes", "goto": "__end__"}) == {"log": ["a", "yes", "b"]}

    def test_each_update_of_a_paused_thread_applies_once(self, desk):
        chat = desk.chat("twice")
        chat.pause(EMPTY)

        chat.run(command={"update": {"log": ["x"]}})
        chat.run(command={"resume": 1, "update": [["log", ["y"]]]})

        assert chat.resume(2) == {"log": ["x", "y", 1, 2]}

    def test_sends_on_a_finished_thread(self, desk):
        chat = desk.chat("routed")
        chat.pause(EMPTY)
        chat.resume("yes")
        sends = [{"node": "echo", "input": {"text": text}} for text in "xy"]

        assert chat.run(command={"goto": sends}) == {"log": ["yes", "x", "y"]}
        assert chat.run(command={"update": {"log": ["z"]}}) == {"log": ["yes", "x", "y", "z"]}
        assert chat.run(command={"goto": "extra"}) == {"log": ["yes", "x", "y", "z", "extra"]}

    def test_one_replaces_the_input(self, desk):
        chat = desk.chat("routed")
        chat.pause(EMPTY)

        assert chat.run({"log": ["unused"]}, command={"resume": "yes"}) == {"log": ["yes"]}
        assert chat.run({"log": ["unused"]}, command={"goto": "extra"}) == {"log": ["yes", "extra"]}

    def test_a_bad_one_is_refused_and_changes_nothing(self, desk):
        chat = desk.chat("routed")
        chat.pause(EMPTY)
        before = chat.state()
        updates = [{"nothing": 1}, {"log": 5}, {"branch:to:extra": None}, {"__pregel_tasks": []}]

        for command in [*({"update": it} for it in updates), {"goto": "nowhere"}, {"goto": "__start__"}]:
            assert refusal(chat.run, command={"resume": "yes", **command})["status"] == 422
        assert refusal(chat.run, command={"goto": {"node": "__end__", "input": {}}})["status"] == 422
        assert (chat.state(), chat.runs()) == (before, ["success"])


def test_an_unknown_outcome_is_an_interrupt_that_only_an_operator_ends(desk, service):
    chat = desk.chat("lossy")

    [shown] = chat.pause()

    assert (shown["value"]["unknown_outcome"], chat.interrupts) == ("lossy", [shown])
    for resume in (APPROVE, {shown["id"]: APPROVE}):
        assert f"/v1/effects/{shown['id']}/resolve" in chat.refused(resume)["detail"]
    assert (chat.pause(None), service.count()) == ([shown], 1)
    resolution = {"outcome": "applied", "result": {"number": 1}, "wait": True}
    desk.user("olga", "operator").http.post(f"/v1/effects/{shown['id']}/resolve", json=resolution)
    assert (said(chat.state()["values"])[-1], chat.status, service.count()) == ("Done", "idle", 1)


class TestNewInput:
    @pytest.mark.parametrize("strategy", ["enqueue", "reject"])
    def test_replaces_a_run_that_waits_only_for_an_answer(self, desk, strategy):
        chat = desk.chat("ask")
        [old] = chat.pause(EMPTY)

        [new] = chat.pause({"log": ["again"]}, multitask_strategy=strategy)

        assert outcome(chat.refused({old["id"]: "late"})) == (409, "question_void")
        assert chat.resume({new["id"]: "yes"}) == {"log": ["a", "again", "a", "yes", "b"]}

    def test_replaces_a_run_at_a_breakpoint(self, desk):
        chat = desk.chat("abc")
        chat.run(EMPTY, interrupt_before=["b"])

        assert chat.run(EMPTY) == {"log": ["a", "a", "b", "c"]}

    def test_that_is_delayed_leaves_the_question_standing(self, desk):
        chat = desk.chat("ask")
        asked = chat.pause(EMPTY)

        later = chat.start(EMPTY, after_seconds=600)

        assert (chat.interrupts, desk.sdk.runs.get(chat.id, later)["status"]) == (asked, "pending")

    @pytest.mark.parametrize(("graph", "input"), [("ask_and_pay", EMPTY), ("lossy", HELLO)])
    def test_drops_no_approval_and_no_unknown_outcome(self, desk, graph, input):
        chat = desk.chat(graph)
        shown = chat.pause(input)

        assert outcome(refusal(chat.run, input)) == (409, "thread_paused")
        assert {it["id"] for it in chat.interrupts} == {it["id"] for it in shown}


class TestDelayedResumes:
    @on_both_databases
    def test_a_decision_is_recorded_when_its_time_comes(self, desk, service):
        chat = desk.chat("refund")
        shown = chat.pause()

        far = chat.start(command={"resume": REJECT}, after_seconds=600)
        assert (chat.interrupts, chat.runs()) == (shown, ["success", "pending"])
        desk.sdk.runs.cancel(chat.id, far)

        assert said(chat.resume(APPROVE, after_seconds=0.1))[-1] == "Done"
        assert (chat.runs(), paid(service)) == (["success", "interrupted", "success"], [50])

    @on_both_databases
    def test_one_whose_key_has_been_revoked_decides_nothing(self, desk, service):
        chat, key = desk.chat("refund"), desk.server.key("alice", tenant=desk.tenant)
        shown = chat.pause()
        late = chat.by(desk.server.sdk(key)).start(command={"resume": APPROVE}, after_seconds=600)

        desk.server.revoke(key)
        desk.server.write(lambda tx: tx.change(legs, late, due_at=tx.now))

        assert "revoked" in str(chat.join(late))
        assert (chat.interrupts, paid(service)) == (shown, [])

    def test_an_answer_a_command_and_a_breakpoint(self, desk):
        routed, stops = desk.chat("routed"), desk.chat("stops")
        routed.pause(EMPTY)
        stops.run(EMPTY)

        command = {"resume": "yes", "update": {"log": ["update"]}}
        assert routed.run(command=command, after_seconds=0.1) == {"log": ["update", "yes"]}
        assert stops.run(after_seconds=0.1) == {"log": ["a", "b"]}

    @pytest.mark.parametrize(
        ("graph", "input", "value", "code"),
        [("two_refunds", HELLO, APPROVE, "already_decided"), ("twice", EMPTY, 1, "already_answered")],
    )
    def test_one_that_was_overtaken_counts_for_no_later_pause(self, desk, graph, input, value, code):
        chat = desk.chat(graph)
        chat.pause(input)
        late = chat.start(command={"resume": value}, after_seconds=600)
        following = chat.resume(value)["__interrupt__"]

        desk.server.write(lambda tx: tx.change(legs, late, due_at=tx.now))

        [part] = desk.sdk.runs.join_stream(chat.id, late)
        assert (part.event, part.data["error"], chat.interrupts) == ("error", code, following)


class TestBranches:
    def test_new_input_at_the_head_goes_on_and_at_an_earlier_checkpoint_branches(self, desk):
        chat = desk.chat("chat")
        chat.run(says("a"))
        after_one = chat.head
        assert said(chat.run(says("b"), checkpoint=after_one)) == ["a", "One", "b", "Two"]
        assert "fork" not in [state["metadata"]["source"] for state in chat.history()]
        answered = chat.state()

        again = chat.run(checkpoint=answered["parent_checkpoint"])
        assert said(again) == ["a", "One", "b", "Two"]
        assert again["messages"][-1]["id"] != answered["values"]["messages"][-1]["id"]

        assert said(chat.run(says("edited"), checkpoint=after_one)) == ["a", "One", "edited", "Two"]
        assert said(chat.run(says("c"), checkpoint=chat.head)) == ["a", "One", "edited", "Two", "c", "Three"]
        parents = [state["parent_checkpoint_id"] for state in chat.history()]
        assert parents.count(after_one["checkpoint_id"]) == 2


class TestDismissing:
    @pytest.mark.parametrize(("graph", "account"), [("refund", "was not run"), ("lossy", "outcome is unknown")])
    def test_by_an_edit_leaves_no_call_unanswered(self, desk, graph, account):
        chat = desk.chat(graph)
        chat.pause()
        chat.edit(None, as_node="__end__")

        messages = chat.run(HELLO)["messages"]

        assert [it["type"] for it in messages] == ["human", "ai", "tool", "human", "ai"]
        assert account in messages[2]["content"]

    @pytest.mark.parametrize(("graph", "account"), [("reviewed", "Skipped"), ("lossy", "outcome is unknown")])
    def test_a_clients_own_answer_to_a_call_stands_unless_it_reached_an_effect(self, desk, graph, account):
        chat = desk.chat(graph)
        [asked] = chat.run(HELLO)["messages"][-1]["tool_calls"]
        stub = {"type": "tool", "tool_call_id": asked["id"], "content": "Skipped"}

        messages = chat.run({"messages": [stub, *HELLO["messages"]]}, multitask_strategy="interrupt")["messages"]

        assert [it["type"] for it in messages] == ["human", "ai", "tool", "human", "ai"]
        assert account in messages[2]["content"]

    def test_marking_a_pause_as_resolved_ends_it_and_answers_the_call(self, desk, service):
        chat = desk.chat("refund")
        [old] = chat.pause()

        output = chat.run({}, command={"goto": "__end__"}, checkpoint=chat.head)

        assert ("__interrupt__" in output, "was not run" in said(output)[-1]) == (False, True)
        assert (chat.status, chat.state()["next"], chat.refused({old["id"]: APPROVE})["status"]) == ("idle", [], 409)
        assert (said(chat.run(HELLO, checkpoint=chat.head))[-1], service.count()) == ("Done", 0)

    def test_marking_a_question_as_resolved(self, desk):
        chat = desk.chat("ask")
        chat.pause(EMPTY)

        *_, last = desk.sdk.runs.stream(chat.id, "ask", command={"goto": "__end__", "update": {"log": ["bye"]}})

        assert (last.event, last.data) == ("values", {"log": ["a", "bye"]})
        assert (chat.run(command={"goto": "__end__"}), chat.state()["next"]) == ({"log": ["a", "bye"]}, [])
