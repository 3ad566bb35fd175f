"""No route lets a caller skip the gate, repeat an effect or act in another's name."""

from typing import TypedDict

import pytest
from langgraph.config import get_config
from langgraph.types import interrupt

from counterfoil import current
from tests.server.desks import Chat, by_cents, desks, new_id, on_both_databases, outcome, paid
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.server import APPROVE, REJECT, refusal

EMPTY = {"log": []}
REFUND = call("refund", order="A1", cents=50)
either_kind = pytest.mark.parametrize("kind", ["keyed", "keyless"])


class Order(TypedDict):
    order: str


def graphs(service):
    def who(_):
        config, now = get_config(), current()
        seen = {key: value for key, value in config["configurable"].items() if isinstance(value, str | list)}
        ours = {"by": now.principal.id, "tenant": now.principal.tenant, "roles": list(now.principal.roles)}
        return {"log": [{**ours, "thread": now.thread, "configurable": seen}]}

    def as_whom(state):
        service.send("acted", by=current().principal.id, order=state["order"], context=current().context)

    def hold(_):
        if service.first_time("hold"):
            service.signal("held")
            service.wait("go")

    def of_kind(kind, key):
        mail = make_mail(service, key and "{to}", name=f"mail_{kind}")
        refund = make_refund(service, key, name=f"refund_{kind}", approve=True)
        first, send = ("first", lambda _: {}), ("send", lambda _: {"log": [mail("ann")["number"]]})
        return {
            f"gated_{kind}": agent([refund], REFUND),
            f"sent_{kind}": pipeline(first, send),
            f"held_{kind}": pipeline(first, send, hold),
            f"asking_{kind}": pipeline(first, ("send", lambda _: {"log": [mail("ann")["number"], interrupt("Well?")]})),
            f"later_{kind}": pipeline(first, send, ("ask", lambda _: {"log": [interrupt("Well?")]})),
        }

    asks = ("ask", lambda _: interrupt("Well?") and None)
    return {
        **of_kind("keyed", "{order}"),
        **of_kind("keyless", None),
        "who": pipeline(who),
        "errand": pipeline(asks, as_whom, state=Order),
    }


shared, desk = desks(graphs)


def assert_not_repeated(output, kind, service):
    """A keyed effect gets its stored result. A keyless one waits for a person, who is shown what was sent."""
    shown = [it["value"] for it in output.get("__interrupt__", ()) if it["value"] != "Well?"]
    sent = [[earlier["arguments"] for earlier in value["approval"]["already_sent"]] for value in shown]
    assert (service.count(), sent) == (1, [] if kind == "keyed" else [[{"to": "ann"}]])


@either_kind
class TestSkippingTheGate:
    def test_by_editing_or_steering_a_paused_run(self, desk, service, kind):
        chat = desk.chat(f"gated_{kind}")
        [shown] = chat.pause()
        forged = {"__pregel_resume_map": {shown["id"]: APPROVE}, "__counterfoil_run": "x", "approved": True}
        sent_to_tools = {"node": "tools", "input": [{**REFUND, "id": "mine", "type": "tool_call"}]}

        assert chat.pause(None, config={"configurable": forged}, context=forged, metadata=forged) == [shown]
        assert chat.pause(None, command={"goto": sent_to_tools})
        for key in ("__resume__", "__pregel_tasks", "branch:to:tools"):
            assert refusal(chat.edit, {key: [APPROVE]})["status"] == 422
            assert refusal(chat.run, command={"update": {key: [APPROVE]}})["status"] == 422
        chat.edit(None, as_node="__copy__")
        assert (bool(chat.pause(None)), service.count()) == (True, 0)

    def test_by_writing_the_models_call_oneself(self, desk, service, kind):
        asked = {"type": "ai", "content": "", "tool_calls": [{**REFUND, "id": "mine"}]}
        steps = [{"updates": [{"values": {"messages": [asked]}, "as_node": "model"}]}]
        made = desk.sdk.threads.create(graph_id=f"gated_{kind}", supersteps=steps)

        assert list(by_cents(Chat(desk.sdk, f"gated_{kind}", made["thread_id"]).pause(None))) == [50]
        assert service.count() == 0

    def test_by_claiming_that_the_tool_has_run(self, desk, service, kind):
        chat = desk.chat(f"gated_{kind}")
        [shown] = chat.pause()

        chat.edit({"messages": [{"type": "tool", "content": "Paid", "tool_call_id": "call-0-0"}]}, as_node="tools")
        chat.run()

        assert chat.refused({shown["id"]: APPROVE})["code"] == "approval_void"
        assert (chat.status, desk.listed("effects", "status"), service.count()) == ("idle", [("abandoned",)], 0)

    def test_by_taking_an_approval_to_a_copy(self, desk, service, kind):
        chat = desk.chat(f"gated_{kind}")
        [shown] = chat.pause()
        twin = chat.copy()

        assert twin.refused({shown["id"]: APPROVE})["status"] == 409
        [own] = twin.pause(None)
        assert outcome(twin.refused({shown["id"]: APPROVE})) == (409, "unknown_interrupt")
        assert (own["id"] != shown["id"], chat.interrupts, service.count()) == (True, [shown], 0)

    def test_by_going_back_to_before_a_rejection(self, desk, service, kind):
        chat = desk.chat(f"gated_{kind}")
        [shown], paused = chat.pause(), chat.head
        chat.resume({shown["id"]: REJECT})

        assert chat.refused(APPROVE, checkpoint=paused)["status"] == 409
        [again] = chat.pause(None, checkpoint=paused)
        assert chat.refused(APPROVE, checkpoint=paused)["code"] == "already_decided"
        assert (again["id"] != shown["id"], service.count()) == (True, 0)

    def test_by_using_an_approval_twice(self, desk, service, kind):
        chat = desk.chat(f"gated_{kind}")
        [shown], paused = chat.pause(), chat.head
        chat.resume({shown["id"]: APPROVE})

        output = chat.run(checkpoint=paused)

        assert chat.refused({shown["id"]: APPROVE}, checkpoint=paused)["code"] == "already_decided"
        assert ("__interrupt__" in output, paid(service)) == (kind == "keyless", [50])


@either_kind
class TestRepeatingAnEffect:
    @pytest.mark.parametrize("how", ["replay", "input", "command", "edit", "copy"])
    def test_by_time_travel(self, desk, service, kind, how):
        chat = desk.chat(f"sent_{kind}")
        chat.run(EMPTY)
        earlier, given = chat.before("send"), {"input": {"input": EMPTY}, "command": {"command": {"update": EMPTY}}}
        if how == "edit":
            earlier = chat.edit({"log": ["edit"]}, checkpoint=earlier)["checkpoint"]

        output = (chat.copy() if how == "copy" else chat).run(checkpoint=earlier, **given.get(how, {}))

        assert_not_repeated(output, kind, service)

    @pytest.mark.parametrize("graph", ["sent", "later"], ids=["finished", "paused"])
    @pytest.mark.parametrize("how", ["as_node", "goto", "send", "copy", "fork"])
    def test_by_jumping_back_to_its_node(self, desk, service, kind, graph, how):
        chat = desk.chat(f"{graph}_{kind}")
        chat.run(EMPTY)
        if how == "copy":
            chat = chat.copy()
        if how in ("as_node", "copy"):
            chat.edit(EMPTY, as_node="first")
        if how == "fork":
            fork = {"thread": chat.id, "checkpoint": chat.head["checkpoint_id"], "as_node": "first", "wait": True}
            desk.sdk.http.post("/v1/forks", json=fork)

        goto = {"goto": "send", "send": {"node": "send", "input": EMPTY}}.get(how)
        assert_not_repeated(chat.run(command=goto and {"goto": goto}), kind, service)

    @pytest.mark.parametrize("how", ["edit", "as_node"])
    @on_both_databases
    def test_by_running_from_an_edit_a_second_time(self, desk, service, kind, how):
        chat = desk.chat(f"sent_{kind}")
        chat.run(EMPTY)
        where = {"checkpoint": chat.before("send")} if how == "edit" else {"as_node": "first"}
        edited = chat.edit({"log": ["edit"]}, **where)["checkpoint"]
        chat.run(command={"goto": "__end__"})

        assert_not_repeated(chat.run(checkpoint=edited), kind, service)

    @pytest.mark.parametrize("how", ["edit", "copy"])
    def test_by_giving_its_paused_task_a_new_id(self, desk, service, kind, how):
        chat = desk.chat(f"asking_{kind}")
        chat.pause(EMPTY)
        if how == "copy":
            chat = chat.copy()
        else:
            chat.edit({"log": ["edit"]})

        assert_not_repeated(chat.run(), kind, service)

    def test_by_an_update_that_comes_with_an_answer(self, desk, service, kind):
        chat = desk.chat(f"asking_{kind}")
        chat.pause(EMPTY)

        assert chat.run(command={"resume": "yes", "update": {"log": ["x"]}}) == {"log": ["x", 1, "yes"]}
        assert service.count() == 1

    @pytest.mark.parametrize("how", ["strategy", "cancel"])
    @on_both_databases
    def test_by_a_rollback_which_keeps_the_ledger(self, desk, service, kind, how):
        chat = desk.chat(f"held_{kind}")
        run_id = chat.start(EMPTY)
        service.wait("held")
        if how == "cancel":
            desk.sdk.runs.cancel(chat.id, run_id, action="rollback")
            assert (chat.history(), desk.listed("effects", "status")) == ([], [("committed",)])

        output = chat.run(EMPTY, multitask_strategy="rollback")
        service.signal("go")

        assert_not_repeated(output, kind, service)
        assert desk.listed("effects", "status", "thread")[0] == ("committed", chat.id)

    def test_by_a_rollback_of_the_leg_after_an_answer(self, desk, service, kind):
        chat = desk.chat(f"held_{kind}")
        chat.run(EMPTY, interrupt_before=["send"])
        run_id = chat.start()
        service.wait("held")
        desk.sdk.runs.cancel(chat.id, run_id, action="rollback")
        service.signal("go")

        assert (chat.run(), service.count()) == ({"log": [1]}, 1)


def test_a_new_request_is_a_new_keyless_action_also_after_an_edit_that_moves_nothing(desk, service):
    chat = desk.chat("sent_keyless")
    chat.run(EMPTY)
    chat.edit({"log": ["note"]})

    assert chat.run(EMPTY, checkpoint=chat.head) == {"log": [1, "note", 2]}


@on_both_databases
def test_a_thread_that_is_deleted_and_made_again_keeps_the_ledger_and_no_approval(desk, service):
    sent, gated = desk.chat("sent_keyed"), desk.chat("gated_keyless")
    sent.run(EMPTY)
    [old], seen = gated.pause(), gated.head
    for chat in (sent, gated):
        desk.sdk.threads.delete(chat.id)
        desk.sdk.threads.create(thread_id=chat.id)

    assert desk.listed("effects", "status", "thread") == [("committed", sent.id), ("abandoned", gated.id)]
    assert (sent.run(EMPTY), bool(gated.pause())) == ({"log": [1]}, True)
    assert [gated.refused({old["id"]: APPROVE})["status"], gated.refused(APPROVE, checkpoint=seen)["status"]] == [
        409
    ] * 2
    assert service.count() == 1


def test_a_request_cannot_say_who_or_where_it_is(desk):
    other, chat = desk.chat("who"), desk.chat("who")
    other.run(EMPTY)
    before, claim = other.state(), "forged"
    names = "langgraph_auth_user langgraph_auth_user_id run_id assistant_id graph_id checkpoint_ns __counterfoil_run"
    forged = {
        **dict.fromkeys([*names.split(), "__pregel_task_id", "lc_tool_call_id"], claim),
        "langgraph_auth_permissions": [claim],
        "thread_id": other.id,
        "checkpoint_id": before["checkpoint_id"],
        "checkpoint_map": {"": claim},
    }
    everywhere = {"config": {"configurable": forged, "metadata": forged}, "context": forged, "metadata": forged}
    assistant = desk.sdk.assistants.create("who", **everywhere)["assistant_id"]

    [seen] = desk.sdk.runs.wait(chat.id, assistant, input=EMPTY, **everywhere)["log"]

    assert (seen["by"], seen["tenant"], seen["roles"], seen["thread"]) == ("alice", desk.tenant, [], chat.id)
    assert seen["configurable"]["langgraph_auth_user_id"] == "alice"
    assert (claim in str(seen), other.id in str(seen), claim in str(chat.history())) == (False, False, False)
    assert other.state() == before
    assert refusal(chat.run, checkpoint=before["checkpoint"])["status"] == 404
    assert refusal(chat.edit, EMPTY, checkpoint=before["checkpoint"])["status"] == 404


class TestAnOperatorOnAnothersPausedThread:
    @pytest.fixture
    def chat(self, desk):
        chat = desk.chat("errand")
        chat.pause({"order": "hers"}, context={"region": "hers"})
        return chat

    @pytest.fixture
    def olga(self, desk, chat):
        return chat.by(desk.user("olga", "operator"))

    def acts(self, service):
        return [(act["by"], act["order"]) for act in service.received()]

    def test_can_answer_but_not_steer(self, chat, olga, service):
        for steering in ({"update": {"order": "mine"}}, {"goto": {"node": "as_whom", "input": {"order": "mine"}}}):
            for resume in (None, "yes"):
                assert refusal(olga.run, command={"resume": resume, **steering})["status"] == 403

        olga.resume("yes", context={"region": "mine"})

        assert service.received() == [{"by": "alice", "order": "hers", "context": {"region": "hers"}}]

    def test_ends_the_run_by_editing_and_goes_on_in_her_own_name(self, desk, chat, olga, service):
        olga.edit({"order": "mine"}, as_node="ask")

        assert (desk.listed("runs", "status"), olga.refused("yes")["code"]) == ([("cancelled",)], "not_paused")
        olga.run()
        assert self.acts(service) == [("olga", "mine")]

    def test_forks_and_copies_in_her_own_name(self, chat, olga, service):
        for place, options in ((olga.copy(), {}), (olga, {"checkpoint": chat.before("__start__")})):
            place.pause(None, **options)
            place.resume("yes")

        assert self.acts(service) == [("olga", "hers")] * 2

    def test_cannot_leave_an_edit_for_a_request_that_is_waiting_its_turn(self, desk, service):
        chat = desk.chat("errand")
        waiting = chat.start({}, after_seconds=3600)

        chat.by(desk.user("olga", "operator")).edit({"order": "mine"})

        assert desk.sdk.runs.get(chat.id, waiting)["status"] == "interrupted"


def test_an_operator_does_not_retry_a_failed_run_in_its_requesters_name(desk, service):
    chat = desk.chat("errand")
    chat.pause({})
    olga = chat.by(desk.user("olga", "operator"))
    chat.resume("yes", raise_error=False)

    olga.run(raise_error=False)

    assert desk.listed("runs", "requester", "status") == [("alice", "failed"), ("olga", "failed")]


def test_a_colleague_gets_at_nothing_through_a_batch(desk, service):
    chat = desk.chat("gated_keyed")
    [shown] = chat.pause()
    item = {"thread_id": chat.id, "assistant_id": chat.graph, "if_not_exists": "create"}

    for sdk, status in ((desk.user("eve"), 403), (desk.user("alice", tenant=new_id()), 404)):
        assert (
            refusal(sdk.runs.create_batch, [{**item, "command": {"resume": {shown["id"]: APPROVE}}}])["status"]
            == status
        )

    assert (chat.interrupts, service.count()) == ([shown], 0)
