"""A resume that names no interrupt. A stale page sends the same one as a fresh page, and must decide nothing."""

from contextlib import suppress

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from counterfoil import Declined
from counterfoil.store import schema
from counterfoil.store.admin.erase_thread import pseudonym
from tests.server.desks import Chat, by_cents, desks, new_id, on_both_databases, outcome, paid
from tests.support.agents import Log, agent, call, pipeline, tool_node_agent
from tests.support.effects import make_refund
from tests.support.server import APPROVE, REJECT

SMALL, LARGE = call("refund", order="A1", cents=50), call("refund", order="B2", cents=9000)
EMPTY = {"log": []}
ACCEPT = [{"type": "accept", "args": None}]
BARE = (409, "bare_resume")


def echo(asked, name="refund"):
    return [{"type": "accept", "args": {"action": name, "args": asked["args"]}}]


def graphs(service):
    refund, keyless = make_refund(service, approve=True), make_refund(service, None, name="keyless", approve=True)

    @tool
    def note(text: str) -> str:
        """Take a note."""
        return str(service.send("note", text=text))

    plain = make_refund(service, None, name="plain")

    @tool
    def give_back(order: str, cents: int) -> dict:
        """Refund an order."""
        return plain(order, cents)

    def review(tool, name):
        calls = [call(name, **it["args"]) for it in (SMALL, LARGE)]
        return agent([tool], *calls, middleware=[HumanInTheLoopMiddleware({name: True})])

    def review_for_inbox(_):
        for asked in (SMALL, LARGE, LARGE):
            if interrupt([{"action_request": {"action": "plain", "args": asked["args"]}}])[0]["type"] == "accept":
                plain(**asked["args"])

    def lose():
        raise TimeoutError

    def pay(_):
        refund("A1", 50)

    def ask(_):
        return {"log": [interrupt("Anything else?")]}

    def after_the_other(_):
        service.wait("asked")
        refund("A1", 50)

    def at_once(_):
        try:
            refund("B2", 9000)
        finally:
            service.signal("asked")

    def pay_and_hold(_):
        with suppress(Declined):
            keyless("A1", 50)
        if service.first_time("hold"):
            service.signal("holding")
            service.wait("released")

    crossed = StateGraph(Log).add_node("a", after_the_other).add_node("b", at_once)
    mixed = StateGraph(Log).add_node(ask).add_node(pay)
    reviewed = {"middleware": [HumanInTheLoopMiddleware({"note": True})]}
    lossy = make_refund(service, name="lossy", then=lose)
    return {
        "one": agent([refund], SMALL),
        "large": agent([refund], LARGE),
        "in_turn": agent([refund], SMALL, LARGE),
        "again": agent([refund], SMALL, "Done", LARGE),
        "twice": agent([keyless], SMALL, SMALL),
        "tool_node": tool_node_agent([refund], [SMALL, LARGE]),
        "subgraph": pipeline(("child", agent([refund], SMALL, LARGE)), state=MessagesState),
        "crossed": crossed.add_edge(START, "a").add_edge(START, "b").compile(),
        "mixed": mixed.add_edge(START, "ask").add_edge(START, "pay").compile(),
        "pay_and_ask": pipeline(("both", lambda state: pay(state) or ask(state))),
        "ask_and_pay": pipeline(("both", lambda state: ask(state) and pay(state))),
        "pay_and_hold": pipeline(pay_and_hold),
        "note_first": agent([refund, note], call("note", text="a"), SMALL, **reviewed),
        "note_second": agent([refund, note], SMALL, call("note", text="a"), **reviewed),
        "reviewed_twice": agent([refund], SMALL, middleware=[HumanInTheLoopMiddleware({"refund": True})]),
        "reviewed_effect": review(plain, "refund"),
        "reviewed_caller": review(give_back, "give_back"),
        "reviewed_for_inbox": pipeline(review_for_inbox),
        "notes": agent([note], call("note", text="a"), call("note", text="b"), **reviewed),
        "lost_first": pipeline(("lose", lambda _: {"log": [lossy("B2", 9000)]}), pay),
    }


shared, desk = desks(graphs)


@pytest.mark.parametrize("value", [APPROVE, ACCEPT, echo(SMALL)], ids=["decisions", "inbox", "echo"])
def test_a_threads_only_pause_needs_no_name(desk, service, value):
    chat = desk.chat("in_turn")
    chat.pause()

    following = chat.resume(value)["__interrupt__"]

    assert (chat.refused(value)["status"], chat.interrupts, paid(service)) == (409, following, [50])


@on_both_databases
def test_a_later_pause_needs_its_checkpoint(desk, service):
    chat = desk.chat("in_turn")
    chat.pause()
    first = chat.head
    [second] = chat.resume(APPROVE, checkpoint=first)["__interrupt__"]

    problem = chat.refused(APPROVE)
    assert (outcome(problem), f'{{"resume": {{"{second["id"]}"' in problem["detail"]) == (BARE, True)
    assert outcome(chat.refused(APPROVE, checkpoint=first)) == (409, "already_decided")
    assert outcome(chat.refused(APPROVE, checkpoint=chat.before("model"))) == BARE
    assert outcome(chat.refused(APPROVE, checkpoint_id=new_id())) == BARE
    chat.resume(REJECT, checkpoint_id=chat.head["checkpoint_id"])
    assert (chat.status, paid(service)) == ("idle", [50])


def test_a_subgraphs_second_pause_shares_its_checkpoint_but_not_its_action(desk, service):
    chat = desk.chat("subgraph")
    chat.pause()
    chat.resume(APPROVE, checkpoint=chat.head)

    assert (outcome(chat.refused(APPROVE, checkpoint=chat.head)), paid(service)) == (BARE, [50])
    chat.resume(echo(LARGE))
    assert paid(service) == [50, 9000]


def test_an_echo_decides_neither_another_action_nor_the_same_one_again(desk, service):
    chat, asked = desk.chat("twice"), echo(SMALL, "keyless")
    [first] = chat.pause()

    assert outcome(chat.refused(echo(LARGE, "keyless"))) == outcome(chat.refused(echo(SMALL))) == BARE
    assert outcome(chat.refused({first["id"]: echo(LARGE, "keyless")})) == (422, "bad_decision")
    chat.resume(asked)
    assert (outcome(chat.refused(asked)), paid(service)) == (BARE, [50])


def test_an_echo_of_a_question_about_the_same_action_is_not_its_approval(desk, service):
    chat = desk.chat("reviewed_twice")
    chat.pause()
    chat.resume(APPROVE)

    assert (outcome(chat.refused(echo(SMALL))), paid(service)) == (BARE, [])


class TestSeveralApprovals:
    def test_need_a_decision_each(self, desk, service):
        chat = desk.chat("tool_node")
        ids = by_cents(chat.pause())

        for value in (APPROVE, ACCEPT, {"decisions": APPROVE["decisions"] * 3}):
            problem = chat.refused(value, checkpoint=chat.head)
            assert (outcome(problem), all(id in problem["detail"] for id in ids.values())) == (BARE, True)
        assert outcome(chat.refused("yes")) == (422, "bad_decision")
        assert paid(service) == []

    def test_take_them_in_the_one_order_that_every_reply_has(self, desk, service):
        chat = desk.chat("crossed")  # LangGraph lists the task first whose approval is asked for last.
        streamed, state = chat.pause(EMPTY), chat.state()

        assert list(by_cents(streamed)) == [9000, 50]
        assert state["interrupts"] == streamed == [it for task in state["tasks"] for it in task["interrupts"]]
        assert [it for some in desk.sdk.threads.get(chat.id)["interrupts"].values() for it in some] == streamed
        chat.resume({"decisions": [*REJECT["decisions"], *APPROVE["decisions"]]}, raise_error=False)
        assert desk.listed("approvals", "status")[0] == ("rejected",)
        assert 9000 not in paid(service)

    def test_of_which_one_was_decided_since_take_no_list(self, desk, service):
        chat = desk.chat("tool_node")
        chat.resume({by_cents(chat.pause())[50]: REJECT})

        for count in (1, 2):
            assert outcome(chat.refused({"decisions": APPROVE["decisions"] * count}, checkpoint=chat.head)) == BARE
        assert paid(service) == []
        chat.resume(echo(LARGE))
        assert paid(service) == [9000]


class TestTheGraphsOwnReviewOfAnEffect:
    @on_both_databases
    @pytest.mark.parametrize("graph", ["reviewed_effect", "reviewed_caller"])
    def test_is_not_decided_by_a_page_that_showed_the_last_one(self, desk, service, graph):
        chat = desk.chat(graph)
        chat.pause()
        [second] = chat.resume(APPROVE)["__interrupt__"]

        problem = chat.refused(APPROVE)

        assert (outcome(problem), second["id"] in problem["detail"], paid(service)) == (BARE, True, [50])
        chat.resume(APPROVE, checkpoint=chat.head)
        assert paid(service) == [50, 9000]

    def test_nor_by_one_whose_review_new_input_has_replaced(self, desk, service):
        chat = desk.chat("reviewed_effect")
        chat.pause()
        [second] = chat.pause()

        assert (outcome(chat.refused(APPROVE)), paid(service)) == (BARE, [])
        chat.resume({second["id"]: APPROVE})
        assert len(paid(service)) == 1

    def test_takes_an_echo_that_fits_no_other(self, desk, service):
        chat = desk.chat("reviewed_for_inbox")
        chat.pause(EMPTY)
        assert outcome(chat.refused(echo(LARGE, "plain"))) == BARE
        chat.resume(ACCEPT)

        assert outcome(chat.refused(ACCEPT)) == outcome(chat.refused(echo(SMALL, "plain"))) == BARE
        chat.resume(echo(LARGE, "plain"))
        assert (outcome(chat.refused(echo(LARGE, "plain"))), paid(service)) == (BARE, [50, 9000])

    def test_but_that_of_a_plain_tool_is_answered_as_in_langgraph(self, desk, service):
        chat = desk.chat("notes")
        chat.pause()

        chat.resume(APPROVE)
        chat.resume(APPROVE)

        assert service.count("note") == 2


class TestOtherPauses:
    def test_an_approval_that_arrives_again_does_not_answer_a_question(self, desk):
        chat = desk.chat("pay_and_ask")
        chat.pause(EMPTY)
        asked = chat.resume(APPROVE)["__interrupt__"]

        for value in (APPROVE, ACCEPT, echo(SMALL)):
            assert chat.refused(value)["status"] == chat.refused(value, checkpoint=chat.head)["status"] == 409
        assert chat.interrupts == asked
        assert chat.resume("No") == {"log": ["No"]}

    def test_nor_does_it_approve_for_the_stock_middleware(self, desk, service):
        chat = desk.chat("note_second")
        chat.pause()
        chat.resume(APPROVE)

        assert (outcome(chat.refused(APPROVE)), service.count("note")) == (BARE, 0)
        chat.resume(APPROVE, checkpoint=chat.head)
        assert service.count("note") == 1

    def test_an_answer_that_arrives_again_does_not_approve(self, desk, service):
        reviewed, one_node = desk.chat("note_first"), desk.chat("ask_and_pay")
        reviewed.pause()
        one_node.pause(EMPTY)

        for chat in (reviewed, one_node):
            seen = chat.head
            chat.resume(APPROVE)
            assert outcome(chat.refused(APPROVE)) == outcome(chat.refused(APPROVE, checkpoint=seen)) == BARE
        assert paid(service) == []

    def test_a_question_beside_an_approval(self, desk, service):
        chat = desk.chat("mixed")
        chat.pause(EMPTY)

        assert outcome(chat.refused(APPROVE, checkpoint=chat.head)) == outcome(chat.refused("yes")) == BARE
        assert paid(service) == []

    def test_an_unknown_outcome_was_a_pause_too(self, desk, service):
        chat = desk.chat("lost_first")
        [unknown] = chat.pause(EMPTY)
        resolution = {"outcome": "applied", "result": {"number": 1}, "wait": True}
        desk.user("olga", "operator").http.post(f"/v1/effects/{unknown['id']}/resolve", json=resolution)

        assert list(by_cents(chat.interrupts)) == [50]
        assert (outcome(chat.refused(APPROVE)), paid(service)) == (BARE, [9000])


class TestHistory:
    def test_a_rollback_forgets_no_pause(self, desk, service):
        chat = desk.chat("pay_and_hold")
        chat.pause(EMPTY)
        seen, run_id = chat.head, chat.start(command={"resume": REJECT})
        service.wait("holding")
        desk.sdk.runs.cancel(chat.id, run_id, action="rollback")
        service.signal("released")

        chat.pause(EMPTY)

        assert outcome(chat.refused(APPROVE)) == BARE
        assert outcome(chat.refused(APPROVE, checkpoint=seen)) == (409, "already_decided")
        assert paid(service) == []

    def test_nor_does_pruning(self, desk, service):
        chat = desk.chat("again")
        chat.pause()
        seen = chat.head
        chat.resume(REJECT)
        desk.sdk.threads.prune([chat.id], strategy="keep_latest")
        assert len(chat.history()) == 1

        chat.pause()

        assert outcome(chat.refused(APPROVE)) == BARE
        assert outcome(chat.refused(APPROVE, checkpoint=seen)) == (409, "already_decided")
        assert paid(service) == []

    def test_a_copy_shows_and_decides_only_its_own(self, desk, service):
        chat = desk.chat("one")
        shown, copy = chat.pause(), chat.copy()

        assert [state["interrupts"] for state in copy.history() if state["interrupts"]] == []
        assert outcome(copy.refused(APPROVE, checkpoint=chat.head)) == (409, "not_paused")
        assert copy.refused({shown[0]["id"]: APPROVE})["status"] == 409
        assert (chat.interrupts, paid(service)) == (shown, [])

    @on_both_databases
    @pytest.mark.parametrize("is_erased", [False, True])
    def test_a_thread_made_again_under_its_name_has_an_unknown_past(self, desk, service, is_erased):
        old = desk.chat("note_first")  # Its question goes with it, where an approval would stay on record.
        old.pause()
        seen = old.head
        desk.sdk.threads.delete(old.id)
        if is_erased:
            named = schema.threads.update().where(schema.threads.c.name == old.id)
            desk.server.write(lambda tx: tx.execute(named.values(name=pseudonym(tx, desk.tenant, "thread", old.id))))
        new = Chat(desk.sdk, "large", old.id)
        new.pause(if_not_exists="create")

        assert outcome(new.refused(APPROVE)) == outcome(new.refused(APPROVE, checkpoint=seen)) == BARE
        assert paid(service) == []
        new.resume(APPROVE, checkpoint=new.head)
        assert paid(service) == [9000]

    @pytest.mark.parametrize("loss", ["restored", "imported"])
    def test_so_has_one_that_was_restored_or_imported(self, desk, service, loss):
        chat = desk.chat("one")
        [shown] = chat.pause()
        [(run_id,)] = desk.listed("runs", "id")

        def note(tx):
            if loss == "restored":
                tx.insert(schema.gaps, since=tx.now - 1, until=tx.now, reconciled_at=tx.now)
            else:
                tx.change(schema.runs, run_id, begun_elsewhere={"paused": [], "midway": [], "checkpoint_seq": 0})

        desk.server.write(note)

        assert outcome(chat.refused(APPROVE)) == outcome(chat.refused(APPROVE, checkpoint=chat.head)) == BARE
        chat.resume({shown["id"]: REJECT})
        assert (chat.status, paid(service)) == ("idle", [])


@pytest.mark.parametrize(
    "value",
    [
        {"__agui_resume_map__": {"0" * 32: True}},
        {"__agui_resume_map__": {"0" * 32: {"status": "skipped"}}},
        [{"type": "edit", "args": {"action": "refund", "args": {"order": "A1", "cents": 5000}}}],
        [{"type": "accept", "args": "yes"}],
        [{"type": "response", "args": {"not": "text"}}],
        {"decisions": [{"type": ["approve"]}]},
    ],
)
def test_a_malformed_one_is_refused(desk, service, value):
    chat = desk.chat("one")
    shown = chat.pause()

    assert (chat.refused(value)["status"], chat.interrupts, paid(service)) == (422, shown, [])
