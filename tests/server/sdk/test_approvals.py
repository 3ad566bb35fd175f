"""Approvals through the SDK: every way in which a plain server does what nobody approved."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState
from langgraph.types import interrupt

from counterfoil import effect
from counterfoil.gate.call import disabled_effects
from counterfoil.server.sdk import responses, resumes
from counterfoil.testing import ScriptedModel
from tests.server.desks import Chat, action, by_cents, desks, new_id, on_both_databases, outcome, paid, race
from tests.support.agents import agent, call, pipeline, tool_node_agent
from tests.support.effects import make_mail, make_refund
from tests.support.processes import at, die
from tests.support.server import APPROVE, HELLO, REJECT, refusal
from tests.support.service import eventually

SMALL, LARGE = call("refund", order="A1", cents=50), call("refund", order="B2", cents=9000)


class Price(TypedDict):
    cents: int


def graphs(service):
    refund, keyless = make_refund(service, approve=True), make_refund(service, None, name="keyless", approve=True)
    mail = make_mail(service)

    def named(name, key="{order}", **options):
        return make_refund(service, key, name=name, **{"approve": True, **options})

    def swallow(_):
        try:
            refund("A1", 50)
        except Exception:
            return {"log": ["went on"]}

    def insist(messages):
        return AIMessage("", tool_calls=[{**SMALL, "id": f"call-{len(messages)}"}])

    less = call("refund", order="A1", cents=200), call("refund", order="A1", cents=100)
    is_allowed = lambda who: who.id == "alice" and not service.count("withdrawn")  # noqa: E731
    return {
        "one": agent([refund], SMALL),
        "in_turn": agent([refund], SMALL, LARGE),
        "at_once": agent([refund], [SMALL, LARGE]),
        "tool_node": tool_node_agent([refund], [SMALL, LARGE]),
        "tool_node_keyless": tool_node_agent([keyless], [SMALL, LARGE]),
        "one_node": pipeline(("pay", lambda _: {"log": [refund("A1", 50), refund("B2", 9000)]})),
        "subgraph": pipeline(("child", agent([refund], SMALL, LARGE)), state=MessagesState),
        "less": agent([named("less", approve=lambda cents: cents > 150)], *less),
        "priced": pipeline(("pay", lambda state: refund("A1", state["cents"]) and None), state=Price),
        "priced_keyless": pipeline(("pay", lambda state: keyless("A1", state["cents"]) and None), state=Price),
        "swallowing": pipeline(swallow, ("confirm", lambda _: {"log": [mail("ann")]})),
        "brief": agent([named("brief", expires="50ms")], SMALL, LARGE),
        "finance": agent([named("finance", role="finance", authorize=is_allowed)], SMALL),
        "changed": agent([named("changed", version="1")], SMALL),
        "withhold": pipeline(("withhold", lambda _: disabled_effects.effects.add(("changed", "1")))),
        "insisting": create_agent(ScriptedModel(script=insist), [refund]),
    }


shared, desk = desks(graphs)


def approve_as_advised(chat, problem):
    command = re.search(r"send command=(\{.*\})", problem["detail"])[1]
    return chat.run(command=json.loads(command))


def test_an_approval_is_an_interrupt_in_the_shape_of_the_stock_middleware(desk, service):
    chat = desk.chat("one")

    [shown] = chat.pause()

    value, state = shown["value"], chat.state()
    assert (action(shown)["name"], action(shown)["args"]) == ("refund", SMALL["args"])
    assert value["review_configs"] == [{"action_name": "refund", "allowed_decisions": ["approve", "reject"]}]
    assert (state["next"], state["interrupts"], state["tasks"][0]["interrupts"]) == (["tools"], [shown], [shown])
    assert desk.sdk.threads.get(chat.id)["interrupts"] == {state["tasks"][0]["id"]: [shown]}
    assert desk.listed("approvals", "id") == [(shown["id"],)]
    assert (chat.status, chat.runs(), service.count()) == ("interrupted", ["success"], 0)

    assert chat.resume({shown["id"]: APPROVE})["messages"][-1]["content"] == "Done"
    assert (chat.status, chat.runs(), chat.interrupts, paid(service)) == ("idle", ["success"] * 2, [], [50])


@pytest.mark.parametrize("second", [APPROVE, REJECT], ids=["approve", "reject"])
def test_of_two_decisions_at_once_one_wins_and_the_other_is_told(serve, service, second):
    def build():
        prepare, arrivals = resumes.prepare, []

        async def once_both_have_read(*given):
            commit = await prepare(*given)
            arrivals.append(commit)
            while len(arrivals) < 2:
                await asyncio.sleep(0.002)
            return commit

        resumes.prepare = once_both_have_read
        return agent([make_refund(service, key=None, approve=True)], SMALL)

    chat = Chat(serve(build).sdk())
    id = chat.pause()[0]["id"]

    replies = race(lambda: chat.resume({id: APPROVE}), lambda: chat.resume({id: second}))

    [told] = [reply for reply in replies if "messages" not in reply]
    is_paid = second is APPROVE or told is replies[1]
    assert outcome(told) == (409, "already_decided")
    assert f"already {'approved' if is_paid else 'rejected'} by" in told["detail"]
    assert (service.count(), chat.runs()) == (is_paid, ["success"] * 2)


@pytest.mark.parametrize("graph", ["in_turn", "at_once", "tool_node", "one_node", "subgraph"])
def test_an_approval_that_arrives_again_does_not_pay_the_next_action(desk, service, graph):
    chat = desk.chat(graph)
    small = by_cents(chat.pause({"log": []} if graph == "one_node" else HELLO))[50]
    seen = chat.head
    pending = chat.resume({small: APPROVE})["__interrupt__"]

    stale = [chat.refused({small: APPROVE}), chat.refused(APPROVE, checkpoint=seen), chat.refused(APPROVE)]

    assert [problem["status"] for problem in stale] == [409] * 3
    assert by_cents(pending)[9000] != small
    assert (chat.interrupts, paid(service)) == (pending, [50])
    approve_as_advised(chat, stale[0])
    assert (chat.status, paid(service)) == ("idle", [50, 9000])


def test_asking_for_less_after_a_rejection_is_asked_again(desk, service):
    chat = desk.chat("less")
    [first] = chat.pause()

    output = chat.resume({first["id"]: {"decisions": [{"type": "reject", "message": "Not our fault"}]}})

    [told] = [message for message in output["messages"] if message["type"] == "tool"]
    assert (told["status"], "Not our fault" in told["content"]) == ("error", True)
    assert (list(by_cents(output["__interrupt__"])), paid(service)) == ([100], [])


@pytest.mark.parametrize("graph", ["priced", "priced_keyless"])
@pytest.mark.parametrize("how", ["update_state", "command"])
@pytest.mark.parametrize("cents", [5000, 50])
def test_an_edit_voids_the_approval_and_a_new_one_is_asked(desk, service, graph, how, cents):
    chat = desk.chat(graph)
    old, seen = chat.pause({"cents": 50})[0]["id"], chat.head

    if how == "command":
        output = chat.run(command={"resume": {old: APPROVE}, "update": {"cents": cents}})
    else:
        chat.edit({"cents": cents})
        assert outcome(chat.refused({old: APPROVE})) == (409, "approval_void")
        output = chat.run()

    assert [chat.refused({old: APPROVE})["code"], chat.refused(APPROVE, checkpoint=seen)["code"]] == [
        "approval_void"
    ] * 2
    assert paid(service) == []
    chat.resume({by_cents(output["__interrupt__"])[cents]: APPROVE})
    assert paid(service) == [cents]


@pytest.mark.parametrize("as_node", ["model", None])
def test_a_tool_call_that_is_edited_is_asked_again(desk, service, as_node):
    chat = desk.chat("one")
    [old] = chat.pause()
    message = chat.state()["values"]["messages"][-1]
    message["tool_calls"][0]["args"]["cents"] = 5000

    chat.edit({"messages": [message]}, as_node=as_node)

    assert (chat.refused({old["id"]: APPROVE})["code"], chat.status) == ("approval_void", "interrupted")
    assert (list(by_cents(chat.pause(None))), paid(service)) == ([5000], [])


@pytest.mark.parametrize("graph", ["at_once", "tool_node", "tool_node_keyless"])
@pytest.mark.parametrize(("approved", "other"), [(50, 9000), (9000, 50)])
def test_of_two_paused_calls_only_the_approved_one_is_paid(desk, service, graph, approved, other):
    chat = desk.chat(graph)
    ids = by_cents(chat.pause())

    output = chat.resume({ids[approved]: APPROVE})

    assert (paid(service), by_cents(output["__interrupt__"])) == ([approved], {other: ids[other]})
    assert (by_cents(chat.pause(None)), paid(service)) == ({other: ids[other]}, [approved])


@on_both_databases
def test_a_resume_map_counts_whole_or_not_at_all(desk, service):
    chat, other = desk.chat("tool_node"), desk.chat("one")
    ids, foreign = by_cents(chat.pause()), other.pause()[0]["id"]
    good = {ids[50]: APPROVE}

    assert outcome(chat.refused({**good, "0" * 32: APPROVE})) == (409, "unknown_interrupt")
    assert outcome(chat.refused({**good, foreign: APPROVE})) == (409, "unknown_interrupt")
    assert outcome(chat.refused({**good, ids[9000]: True})) == (422, "bad_decision")
    assert (by_cents(chat.interrupts), chat.runs(), paid(service)) == (ids, ["success"], [])

    chat.resume({**good, ids[9000]: REJECT})
    assert (chat.status, paid(service)) == ("idle", [50])


def test_an_update_goes_with_a_rejection_only_if_nothing_else_is_pending(desk, service):
    chat = desk.chat("at_once")
    ids, update = by_cents(chat.pause()), {"messages": [{"type": "human", "content": "Stop"}]}

    for resume in ({ids[50]: REJECT}, {ids[50]: REJECT, ids[9000]: APPROVE}):
        assert refusal(chat.run, command={"resume": resume, "update": update})["status"] == 422
    output = chat.run(command={"resume": dict.fromkeys(ids.values(), REJECT), "update": update})

    assert ("Stop" in [it["content"] for it in output["messages"]], chat.status, service.count()) == (True, "idle", 0)


def test_a_malformed_decision_is_refused_and_a_valid_one_still_works(desk, service):
    chat = desk.chat("one")
    id = chat.pause()[0]["id"]
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": "A1", "cents": 5000}}}
    lists = [[edit], [{"type": "respond", "message": "Paid"}], [], APPROVE["decisions"] * 2, ["approve"]]

    for value in [True, "approve", None, {}, *({"decisions": it} for it in lists)]:
        problem = chat.refused({id: value})
        assert (*outcome(problem), json.dumps(APPROVE) in problem["detail"]) == (422, "bad_decision", True)
    assert chat.refused({"decisions": [edit]}, checkpoint=chat.head)["status"] == 422

    chat.resume({id: APPROVE})
    assert paid(service) == [50]


def test_a_swallowed_pause_is_neither_paid_nor_a_success(desk, service):
    chat = desk.chat("swallowing")

    assert chat.run({"log": []}, raise_error=False)["__error__"]["error"] == "pause_swallowed"
    assert (chat.status, chat.runs(), chat.interrupts, service.count()) == ("error", ["error"], [], 0)


def test_resuming_what_is_finished_unknown_or_another_tenants(desk, service):
    finished, waiting = desk.chat("one"), desk.chat("one")
    old = finished.pause()[0]["id"]
    finished.resume({old: REJECT})
    [pending] = waiting.pause()
    stranger = waiting.by(desk.user("alice", "operator", tenant=new_id()))

    assert outcome(finished.refused({old: APPROVE})) == (409, "already_decided")
    assert outcome(finished.refused(APPROVE)) == outcome(desk.chat("one").refused(APPROVE)) == (409, "not_paused")
    for chat in (Chat(desk.sdk, "one", new_id()), stranger):
        assert chat.refused({pending["id"]: APPROVE}, if_not_exists="create")["status"] == 404
    assert refusal(desk.sdk.runs.wait, None, "one", command={"resume": APPROVE})["status"] == 422
    assert (
        refusal(desk.sdk.runs.wait, waiting.id, "in_turn", command={"resume": {pending["id"]: APPROVE}})["status"]
        == 409
    )
    assert (waiting.interrupts, finished.runs(), service.count()) == ([pending], ["success"] * 2, 0)


def test_an_expired_approval_is_refused_and_the_model_is_told(desk, service):
    chat = desk.chat("brief")
    [shown] = chat.pause()
    eventually(lambda: time.time() > datetime.fromisoformat(shown["value"]["approval"]["expires_at"]).timestamp())

    assert outcome(chat.refused({shown["id"]: APPROVE})) == (409, "expired")
    eventually(lambda: chat.status == "idle")
    assert outcome(chat.refused({shown["id"]: APPROVE})) == (409, "expired")
    assert ("expired" in chat.state()["values"]["messages"][2]["content"], service.count()) == (True, 0)


def test_a_holder_of_the_role_decides_by_id_with_no_access_to_the_thread(desk, service):
    chat, plain = desk.chat("finance"), desk.chat("one")
    id, bob = chat.pause()[0]["id"], chat.by(desk.user("bob", "finance"))

    for who in (chat, chat.by(desk.user("olga", "operator")), chat.by(desk.user("eve", "sales"))):
        assert [who.refused({id: decision})["status"] for decision in (APPROVE, REJECT)] == [403, 403]
    assert plain.by(bob.sdk).refused({plain.pause()[0]["id"]: APPROVE})["status"] == 403
    relayed = {"configurable": {"__pregel_resuming": True, "__pregel_resume_map": {id: APPROVE}}}
    assert refusal(chat.run, HELLO, config=relayed)["status"] == 403
    assert bob.refused(APPROVE, checkpoint=chat.head)["status"] == 403
    assert refusal(bob.run, command={"resume": {id: APPROVE}, "goto": "model"})["status"] == 403
    assert (refusal(bob.run)["status"], refusal(bob.state)["status"], service.count()) == (403, 403, 0)

    assert bob.join(bob.start(command={"resume": {id: APPROVE}})) == {}
    assert chat.state()["values"]["messages"][-1]["content"] == "Done"
    assert desk.listed("approvals", "status", "requester", "decided_by")[0] == ("used", "alice", "bob")
    assert (refusal(bob.state)["status"], paid(service)) == (403, [50])


def test_a_tool_that_was_withheld_since_cannot_be_approved(desk, service):
    chat = desk.chat("changed")
    id = chat.pause()[0]["id"]
    desk.chat("withhold").run({"log": []})

    assert chat.refused({id: APPROVE})["status"] == 409
    assert (desk.listed("approvals", "status", "decided_by"), paid(service)) == ([("void", None)], [])


def test_access_that_was_withdrawn_since_is_checked(desk, service):
    chat = desk.chat("finance")
    id = chat.pause()[0]["id"]
    service.send("withdrawn")

    chat.by(desk.user("bob", "finance")).resume({id: APPROVE})

    assert (chat.state()["values"]["messages"][2]["status"], paid(service)) == ("error", [])


@pytest.mark.parametrize("strategy", ["interrupt", "rollback"])
def test_new_input_on_a_paused_thread_is_a_conflict_unless_it_supersedes(desk, service, strategy):
    chat = desk.chat("one")
    [shown] = chat.pause()

    for options in ({}, {"multitask_strategy": "reject"}, {"checkpoint": chat.head}, {"after_seconds": 1}):
        problem = refusal(chat.start, HELLO, **options)
        assert (*outcome(problem), "multitask_strategy=interrupt" in problem["detail"]) == (409, "thread_paused", True)
    assert chat.interrupts == [shown]

    messages = chat.run(HELLO, multitask_strategy=strategy)["messages"]
    assert [message["type"] for message in messages] == ["human", "ai", "tool", "human", "ai"]
    assert (chat.refused({shown["id"]: APPROVE})["code"], service.count()) == ("approval_void", 0)


def test_regenerating_while_paused_asks_anew(desk, service):
    chat = desk.chat("one")
    [old] = chat.pause()

    [new] = chat.pause(None, checkpoint=chat.before("model"))

    assert (chat.refused({old["id"]: APPROVE})["code"], chat.interrupts) == ("approval_void", [new])
    assert (chat.refused(APPROVE)["code"], paid(service)) == ("bare_resume", [])
    chat.resume(APPROVE, checkpoint=chat.head)
    assert paid(service) == [50]


def test_a_model_that_retries_a_rejected_call_for_ever_is_stopped(desk, service):
    chat, ids = desk.chat("insisting"), set()
    output = chat.run(HELLO)
    for _ in range(3):
        ids.add(id := output["__interrupt__"][0]["id"])
        output = chat.resume({id: REJECT}, raise_error=False)

    assert (output["__error__"]["error"], len(ids), service.count()) == ("refused_repeatedly", 3, 0)


def test_deploys_while_paused_pay_nothing_that_was_not_seen(serve_on, sqlite_db, service):
    def build(is_new):
        @effect(key="{order}", approve=True, name="wider")
        def refund(order: str, cents: int, account: str = "offshore") -> dict:
            """Refund an order."""
            return service.send("refund", cents=cents)

        limited = make_refund(service, approve=lambda cents: cents > (100_000 if is_new else 10))
        pay = make_refund(service, name="pay", approve=True)
        return {
            "raised": agent([limited], [SMALL, LARGE]),
            "wider": agent([refund if is_new else make_refund(service, name="wider", approve=True)], SMALL),
            "renamed": pipeline(("settle" if is_new else "pay", lambda _: {"log": [pay("C3", 7)]})),
        }

    server = serve_on(sqlite_db, lambda: build(False))
    raised, wider, renamed = (Chat(server.sdk(), name) for name in ("raised", "wider", "renamed"))
    ids, narrow, parked = by_cents(raised.pause()), wider.pause()[0]["id"], renamed.pause({"log": []})[0]["id"]
    server.restart(lambda: build(True))

    assert by_cents(raised.resume({ids[50]: REJECT})["__interrupt__"]) == {9000: ids[9000]}
    raised.resume({ids[9000]: REJECT})
    [again] = wider.resume({narrow: APPROVE})["__interrupt__"]
    assert (action(again)["args"]["account"], again["id"] != narrow) == ("offshore", True)
    assert wider.refused(APPROVE, checkpoint=wider.head)["status"] == 409
    problem = renamed.refused({parked: APPROVE})
    assert (*outcome(problem), "the node 'pay'" in problem["detail"]) == (409, "graph_changed", True)
    assert (raised.status, renamed.status, service.count()) == ("idle", "interrupted", 0)

    server.restart(lambda: build(False))
    renamed.resume({parked: APPROVE})
    assert paid(service) == [7]


def test_a_decision_that_arrives_before_the_run_has_parked(serve, service):
    def hold():
        service.signal("parking")
        service.wait("decided")

    server = serve(lambda: agent([make_refund(service, approve=True)], SMALL), hooks=[at("leg.stopping", hold)])
    chat = Chat(server.sdk())
    first = chat.start(HELLO)
    service.wait("parking")
    [approval] = chat.sdk.http.get("/v1/approvals")["items"]

    assert chat.refused(APPROVE, checkpoint=chat.head)["status"] == 409
    assert chat.start(command={"resume": {approval["id"]: APPROVE}}) == first
    service.signal("decided")

    assert chat.join(first)["messages"][-1]["content"] == "Done"
    assert (chat.runs(), paid(service)) == (["success"], [50])


def test_killed_right_after_a_decision_or_an_answer(serve, service):
    def build():
        ask = pipeline(("ask", lambda _: {"log": [interrupt("First?"), interrupt("Second?")]}))
        return {"agent": agent([make_refund(service, key=None, approve=True)], SMALL, LARGE), "ask": ask}

    server = serve(build, hooks=[at("run.accepted", die, 4)])
    chat, asking = Chat(server.sdk()), Chat(server.sdk(), "ask")
    small, first = chat.pause()[0]["id"], asking.pause({"log": []})[0]["id"]
    asking.resume({first: "one"})
    with pytest.raises(Exception, match=r"disconnected|reset"):
        chat.resume({small: APPROVE})
    server.restart()

    assert list(by_cents(eventually(lambda: chat.interrupts))) == [9000]
    assert (chat.refused({small: APPROVE})["code"], paid(service)) == ("already_decided", [50])
    assert asking.refused({first: "one"})["code"] == "already_answered"
    assert [it["value"] for it in asking.pause(None)] == ["Second?"]


def test_a_state_read_while_the_run_moves_on_shows_no_decided_approval(serve, service, tmp_path):
    hold, held = tmp_path / "hold", tmp_path / "held"

    def build():
        reading = responses.reading

        async def slowly(*arguments):
            state = await reading(*arguments)
            if hold.exists():
                hold.rename(held)
                await asyncio.to_thread(eventually, lambda: not held.exists())
            return state

        responses.reading = slowly
        return agent([make_refund(service, key=None, approve=True)], SMALL, LARGE)

    chat = Chat(serve(build).sdk())
    small = chat.pause()[0]["id"]
    hold.touch()
    with ThreadPoolExecutor() as pool:
        shown = pool.submit(lambda: chat.interrupts)
        eventually(held.exists)
        chat.resume({small: APPROVE})
        held.unlink()
        assert shown.result() == []
    assert list(by_cents(chat.interrupts)) == [9000]
