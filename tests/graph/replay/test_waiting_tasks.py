"""Waking a run for one branch runs no code of the branches that still wait."""

import itertools
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from unittest.mock import Mock

import pytest
from langchain_core.tools import tool
from langgraph.errors import GraphInterrupt
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.pregel import _algo
from langgraph.types import Send, interrupt

from counterfoil import App, Applied, NeverApplied, Policy, TimedOut, effect, sleep, wait_for
from counterfoil.core import faults
from tests.support.agents import HELLO, OPERATOR, Log, call, pipeline, recovered, tool_node_agent
from tests.support.bank import BANK, PAID, make_charge
from tests.support.effects import make_refund
from tests.support.fans import EMPTY, FANS, sends, sends_in_a_subgraph, tasks
from tests.support.processes import killed
from tests.support.service import eventually

ITEMS = ["a", "b", "c"]


class Work:
    """Counts the times that each branch begins, and what is sent."""

    def __init__(self, wait=None, **options):
        self.begun, self.sent, self.losing = Counter(), [], set()

        @effect(key="{item}", **options)
        def pay(item: str) -> str:
            self.sent.append(item)
            if item in self.losing:
                raise TimeoutError
            return item

        self.pay, self._wait = pay, wait or pay

    def __call__(self, item):
        self.begun[item] += 1
        return self._wait(item)


def begin(make_app, fan, work, items=ITEMS, **options):
    graph, input = fan(work, items)
    app = make_app(graph, **options)
    return app, app.start(input)


def approval_of(run, item):
    return next(it.id for it in run.approvals if it.arguments["item"] == item)


def effect_of(run, item):
    return next(it.id for it in run.effects if it.arguments["item"] == item)


@pytest.mark.parametrize("fan", FANS)
def test_an_approval_runs_its_own_branch_and_the_others_keep_theirs(make_app, fan):
    work = Work(approve=True)
    app, run = begin(make_app, fan, work)
    asked = {item: approval_of(run, item) for item in ITEMS}

    for item in ("b", "c", "a"):
        run = app.approve(asked.pop(item))
        assert {it.id for it in run.approvals} == set(asked.values())
        assert work.begun == {it: 1 if it in asked else 2 for it in ITEMS}

    assert (run.status, work.sent) == ("succeeded", ["b", "c", "a"])


@pytest.mark.parametrize("fan", [sends, sends_in_a_subgraph, tasks])
def test_an_answer_runs_its_own_branch_and_the_other_questions_stay(make_app, fan):
    work = Work(interrupt)
    app, run = begin(make_app, fan, work)
    asked = {it.value: it.id for it in run.questions}

    for item in ("b", "a", "c"):
        run = app.answer(asked.pop(item), item.upper())
        assert {it.id for it in run.questions} == set(asked.values())

    assert (run.status, work.begun) == ("succeeded", dict.fromkeys(ITEMS, 2))
    assert (run.output if fan is tasks else run.output["log"]) == ["A", "B", "C"]


def test_resolving_an_unknown_effect_runs_its_own_branch(make_app):
    work = Work()
    work.losing.update(ITEMS)
    app, run = begin(make_app, sends, work)
    work.losing.clear()

    app.resolve(effect_of(run, "a"), Applied("a"), by=OPERATOR)
    app.resolve(
        effect_of(run, "b"), NeverApplied(), by=OPERATOR
    )  # Its wait goes on until the branch has sent it again.

    assert (work.begun, work.sent[3:]) == ({"a": 2, "b": 2, "c": 1}, ["b"])
    assert app.resolve(effect_of(run, "c"), Applied("c"), by=OPERATOR).output["log"] == ITEMS


def test_the_sweep_has_a_branch_send_again_inside_its_window(make_app, clock):
    work = Work(dedupe_window="1d", approve=lambda item: item != "a")
    work.losing.add("a")
    app, run = begin(make_app, sends, work)
    work.losing.clear()

    clock.advance("10m")
    [run] = app.recover()

    assert (work.begun, len(run.approvals)) == ({"a": 2, "b": 1, "c": 1}, 2)
    assert [it.status for it in run.effects if it.arguments["item"] == "a"] == ["committed"]


def test_the_end_of_another_runs_effect_runs_the_branch_that_shares_it(make_app):
    work = Work()
    work.losing.update(ITEMS)
    app, first = begin(make_app, sends, work)
    second = app.start(EMPTY)

    app.resolve(effect_of(first, "b"), Applied("b"), by=OPERATOR)

    assert work.begun == {"a": 2, "b": 4, "c": 2}
    for item in "ac":
        app.resolve(effect_of(first, item), Applied(item), by=OPERATOR)
    assert (app.run(second.id).output["log"], len(work.sent)) == (ITEMS, 3)


@pytest.mark.parametrize("fan", [sends, sends_in_a_subgraph, tasks])
def test_a_timer_a_signal_and_a_callback_each_run_their_own_branch(make_app, fan, clock, service):
    charge = make_charge(service)
    waits = {"day": lambda: sleep("1d"), "week": lambda: sleep("7d"), "passport": lambda: wait_for("passport")}
    work = Work(lambda item: waits.get(item, lambda: charge(item).cents)())
    app, run = begin(make_app, fan, work, [*waits, "charge"])
    left = {it.id for it in run.waits}

    for item, end in {
        "charge": lambda: app.complete("t1", PAID, by=BANK),
        "day": lambda: (clock.advance("1d"), app.recover()),
        "passport": lambda: app.signal(run.thread, "passport", by=BANK),
        "week": lambda: (clock.advance("6d"), app.recover()),
    }.items():
        work.begun.clear()
        end()
        before, left = left, {it.id for it in app.run(run.id).waits}
        assert (work.begun, len(before - left), left - before) == ({item: 1}, 1, set())
    assert app.run(run.id).status == "succeeded"


def test_a_signal_runs_one_of_the_branches_that_wait_for_its_name(make_app):
    work = Work(lambda _: wait_for("vote"))
    app, run = begin(make_app, sends, work)

    app.signal(run.thread, "vote", 1, by=BANK)
    assert work.begun.total() == 4

    for vote in (2, 3):
        app.signal(run.thread, "vote", vote, by=BANK, wait=False)
    assert (sorted(app.recover()[0].output["log"]), work.begun.total()) == ([1, 2, 3], 6)


def test_a_signal_that_its_branch_came_too_late_for_goes_to_the_next(make_app, clock):
    def wait(item):
        if item == "patient":
            eventually(lambda: work.begun[item] > 1 or other.runs()[0].waits)  # So that the other waits longest.
            return wait_for("vote")
        with suppress(TimedOut):
            return wait_for("vote", timeout="1h")

    other, work = make_app({}), Work(wait)
    app, run = begin(make_app, sends, work, ["hasty", "patient"])
    clock.advance("2h")

    app.signal(run.thread, "vote", "yes", by=BANK)

    assert app.run(run.id).output["log"] == [None, "yes"]


def test_a_decision_that_comes_while_its_branch_is_being_skipped_is_acted_on(make_app, monkeypatch):
    work = Work(approve=True)
    app, run = begin(make_app, sends, work, "ab")
    late, other = [approval_of(run, "b")], make_app({})
    decide = lambda point: point == "leg.stopping" and late and other.approve(late.pop(), wait=False)  # noqa: E731
    monkeypatch.setattr(faults, "hooks", [decide])

    assert (app.approve(approval_of(run, "a")).status, work.sent) == ("succeeded", ["a", "b"])


@pytest.mark.parametrize("point", ["leg.claimed", "effect.recorded", "leg.stopping"])
def test_a_kill_while_one_branch_runs_leaves_the_others_waiting(db, make_app, service, point):
    def build():
        refund = make_refund(service, approve=True)
        return sends_in_a_subgraph(lambda item: service.send("begin", item=item) and refund(item, 5), "ab")[0]

    app = make_app({"fan": build()})
    woken, other = app.start(EMPTY).approvals

    killed(lambda: App({"fan": build()}, db, lease=1).approve(woken.id), point)

    assert (recovered(app).approvals, service.count("refund")) == ([other], 1)
    assert service.received("begin").count({"item": other.arguments["order"]}) == 1
    assert (app.approve(other.id).status, service.count("refund")) == ("succeeded", 2)


def test_a_branch_that_a_budget_stopped_runs_once_more_is_granted(make_app, hooks):
    reached = []
    hooks.append(reached.append)
    # The others wait until "a" has asked, or the budget could stop that one too.
    work = Work(approve=lambda item: item == "a" or not eventually(lambda: "effect.proposed" in reached))
    app, run = begin(make_app, sends, work, policy=Policy({"budget": {"effects": 1, "when_spent": "ask"}}))
    [more] = (it for it in run.approvals if it.effect != "pay")

    run = app.approve(more.id, by=OPERATOR)

    assert (sorted(work.sent), work.begun["a"], [it.effect for it in run.approvals]) == (["b", "c"], 1, ["pay"])


def test_a_task_with_several_waits_runs_for_each_of_them(make_app):
    work = Work(approve=True)

    @tool
    def branch(item: str) -> str:
        """Do one item."""
        return work(item)

    app = make_app(tool_node_agent([branch], [call("branch", item=item) for item in ITEMS]))
    run = app.start(HELLO)

    for count, item in enumerate("cba", 1):
        run = app.approve(approval_of(run, item))
        assert len(work.sent) == count


def test_a_proposal_that_a_skipped_branch_shares_outlasts_the_branch_that_made_it(make_app):
    work, turns = Work(approve=True), itertools.count()

    def first(_):
        asking = task(name="ask")(lambda: interrupt("Go on?"))()
        if not next(turns):
            work.pay("a")
        return {"log": [asking.result()]}

    def sharer(_):
        eventually(lambda: other.approvals(status="pending"))
        return {"log": [work("a")]}

    other = make_app({})
    graph = StateGraph(Log).add_node(first).add_node(sharer).add_edge(START, "first").add_edge(START, "sharer")
    app = make_app(graph)
    run = app.start(EMPTY)

    after = app.answer(run.questions[0].id, "yes")

    assert (after.approvals, work.begun) == (run.approvals, {"a": 1})


class TestWhatStillRunsEveryBranch:
    def test_a_new_version_of_the_code(self, make_app):
        work = Work(interrupt)
        _, run = begin(make_app, sends, work, version="1")

        make_app(sends(work, ITEMS)[0], version="2").answer(run.questions[0].id, "yes")

        assert work.begun == dict.fromkeys(ITEMS, 2)

    def test_a_task_that_is_given_other_arguments(self, make_app):
        work, prices = Work(approve=True), {"a": "a", "b": "b"}
        branch = task(name="branch")(lambda item: work(item))

        @entrypoint()
        def main(_):
            first = branch(prices["a"])
            second = branch(prices["b"])
            return [first.result(), second.result()]

        app = make_app(main)
        run = app.start(1)
        prices["b"] = "z"

        run = app.approve(approval_of(run, "a"))

        assert [it.arguments for it in run.approvals] == [{"item": "z"}]

    def test_a_breakpoint_beside_an_approval(self, make_app):
        work = Work(approve=True)
        stopping = pipeline(("late", lambda _: {"log": [work.begun.update(["late"])]}), interrupt_before=["late"])
        inner = StateGraph(Log).add_node("stopping", stopping).add_node("paying", lambda _: {"log": [work("a")]})
        inner = inner.add_edge(START, "stopping").add_edge(START, "paying").compile()
        app = make_app(pipeline(("outer", inner)))

        run = app.answer(app.start(EMPTY).questions[0].id)

        assert (work.begun["late"], len(run.approvals)) == (1, 1)


def test_code_that_swallows_the_pause_of_a_skipped_branch_fails_the_run(make_app):
    work = Work(approve=True)
    inner, _ = sends(work, "ab")

    def careless(state):
        try:
            return inner.invoke(state)
        except GraphInterrupt:
            if not work.sent:
                raise
            return {"log": ["all paid"]}

    app = make_app(pipeline(careless))

    run = app.approve(approval_of(app.start(EMPTY), "a"))

    assert (run.status, run.error.code, work.sent) == ("failed", "pause_swallowed", ["a"])


def test_a_waiting_runs_output_has_its_finished_steps_in_order_and_prepares_one_branch(make_app, monkeypatch):
    work, items = Work(approve=True), list("abcdefghijkl")
    graph = StateGraph(Log).add_node("plain", lambda _: {"log": ["plain"]}).add_edge(START, "plain")
    graph.add_node("branch", lambda item: {"log": [work(item)]})
    graph.add_conditional_edges(START, lambda _: [Send("branch", it) for it in items])
    app = make_app(graph)
    run = app.start(EMPTY)
    for item in "lckb":
        run = app.approve(approval_of(run, item))
    monkeypatch.setattr(_algo, "prepare_push_task_send", prepare := Mock(wraps=_algo.prepare_push_task_send))

    assert run.output == app.run(run.id).output == {"log": ["plain", *"bckl"]}
    assert prepare.call_count == 1


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("fan", [sends, sends_in_a_subgraph, tasks])
def test_the_rows_that_a_wake_writes_do_not_grow_with_the_branches_that_wait(db, make_app, fan):
    def written_by_a_wake(count):
        app, run = begin(make_app, fan, Work(approve=True), [f"{count}-{it}" for it in range(count)])
        tally.execute("DELETE FROM tally")
        app.approve(run.approvals[0].id)
        return tally.execute("SELECT count(*) FROM tally").fetchone()[0]

    with closing(sqlite3.connect(db.removeprefix("sqlite:///"), isolation_level=None)) as tally:
        tally.execute("CREATE TABLE tally (it)")
        for table, change in itertools.product(
            ("writes", "events", "approvals", "waits", "effects"), ("INSERT", "UPDATE")
        ):
            tally.execute(
                f"CREATE TRIGGER {table}_{change} AFTER {change} ON cf_{table} BEGIN INSERT INTO tally VALUES (1); END"
            )

        # A row that is written twice counts once if both writes share a commit.
        assert 0 < written_by_a_wake(13) <= written_by_a_wake(3) + 4
