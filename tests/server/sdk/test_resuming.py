"""Carrying a thread on through the SDK: the graph's own questions, breakpoints, no input, and commands."""

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from tests.server.desks import Chat, desks, outcome, paid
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

    def test_a_bad_one_is_refused_and_changes_nothing(self, desk):
        chat = desk.chat("routed")
        chat.pause(EMPTY)
        before = chat.state()
        updates = [{"nothing": 1}, {"log": 5}, {"branch:to:extra": None}, {"__pregel_tasks": []}]

        for command in [*({"update": it} for it in updates), {"goto": "nowhere"}, {"goto": "__start__"}]:
            assert refusal(chat.run, command={"resume": "yes", **command})["status"] == 422
        assert refusal(chat.run, command={"goto": {"node": "__end__", "input": {}}})["status"] == 422
        assert refusal(chat.run, {"log": ["x"]}, command={"resume": "yes"})["status"] == 422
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


class TestChatFrontEnds:
    """As `useStream` and Agent Chat UI send them: the head with each message, and `{}` as a command's input."""

    def test_messages_edits_and_regenerating(self, desk):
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

    def test_approving(self, desk, service):
        chat = desk.chat("refund")
        chat.pause()

        assert said(chat.run({}, command={"resume": APPROVE}, checkpoint=chat.head))[-1] == "Done"
        assert paid(service) == [50]

    def test_regenerating_while_paused_asks_anew(self, desk, service):
        chat = desk.chat("refund")
        [old] = chat.pause()

        [new] = chat.pause(None, checkpoint=chat.before("model"))

        assert (chat.refused({old["id"]: APPROVE})["code"], chat.interrupts) == ("approval_void", [new])
        chat.resume(APPROVE, checkpoint=chat.head)
        assert paid(service) == [50]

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
