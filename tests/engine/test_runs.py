"""Ways in which a run is lost, stuck or driven twice."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.tools import tool

from counterfoil import App, Declined, NeverApplied, effect
from tests.support.agents import HELLO, OPERATOR, agent, call, pipeline, recovered, statuses, tool_messages
from tests.support.effects import finder, make_mail, make_refund
from tests.support.processes import Process, at, die, freeze, killed
from tests.support.service import eventually

REFUND, DUE = call("refund", order="A1", cents=50), call("mail", to="ann")


@pytest.mark.parametrize("wait", [True, False])
def test_killed_right_after_accepting_a_run(db, make_app, service, wait):
    def graph():
        return agent([make_refund(service)], REFUND)

    killed(lambda: App(graph(), db, lease=1).start(HELLO, wait=wait), "run.accepted")
    run = recovered(make_app(graph()))

    assert (run.status, run.output["messages"][0].content, service.count()) == ("succeeded", "Hello", 1)


def test_the_same_request_carries_on_the_run_of_a_dead_owner(db, make_app, service):
    def graph():
        return agent([make_refund(service)], REFUND)

    killed(lambda: App(graph(), db, lease=1).start(HELLO, request_id="r"), "effect.recorded")
    app = make_app(graph())
    run = app.start(HELLO, request_id="r")

    assert (run.status, app.runs(), service.count()) == ("succeeded", [run], 1)
    assert [message.type for message in run.output["messages"]] == ["human", "ai", "tool", "ai"]


def test_on_sqlite_a_restart_does_not_wait_for_the_lease(sqlite_db, service):
    def graph():
        return agent([make_refund(service, lookup=finder(service))], REFUND)

    killed(lambda: App(graph(), sqlite_db, lease="1h").start(HELLO), "effect.sent")

    with App(graph(), sqlite_db) as app:
        assert [run.status for run in app.recover()] == ["succeeded"]


@pytest.mark.parametrize("blocks_the_loop", [False, True])
def test_a_tool_that_outlasts_three_leases_keeps_its_run(db, make_app, service, blocks_the_loop):
    def graph():
        @effect(key=None, lookup=NeverApplied)
        async def block(to: str) -> dict:
            """Hold the event loop itself."""
            service.send("mail")
            service.wait("go on")
            return {}

        mail = make_mail(service, then=lambda: service.wait("go on"), lookup=lambda: NeverApplied())
        return agent([block], call("block", to="ann")) if blocks_the_loop else agent([mail], DUE)

    with Process(lambda: App(graph(), db, lease=1).start(HELLO).status) as worker:
        rival = make_app(graph())
        eventually(service.count)
        until = time.monotonic() + 3.2
        while time.monotonic() < until:
            assert rival.recover() == []
            time.sleep(0.1)
        service.signal("go on")
        assert worker.result() == "succeeded"

    [run] = rival.runs()
    assert ("run.recovered" in [event.kind for event in rival.events(run.thread)], service.count()) == (False, 1)


class TestAFrozenWorkerThawsAfterTakeover:
    def graph(self, service, in_worker):
        def think(_):
            if in_worker:
                service.signal("frozen")
                freeze()
            return {"log": ["stale" if in_worker else "fresh"]}

        def plain(_):
            service.send("plain")

        mail = make_mail(service)
        return pipeline(("first", lambda _: {"log": ["first"]}), think, plain, ("send", lambda _: mail("a") and None))

    def test_it_writes_nothing_and_starts_nothing(self, db, make_app, service):
        with Process(lambda: App(self.graph(service, True), db, lease=1).start({"log": []}, durability="sync")) as old:
            service.wait("frozen")
            app = make_app(self.graph(service, False))
            run = recovered(app)
            record = app.history(run.thread), app.events(run.thread)

            old.thaw()
            assert old.result() == run

        assert (app.history(run.thread), app.events(run.thread)) == record
        assert (run.output["log"], service.count("plain"), service.count("mail")) == (["first", "fresh"], 1, 1)

    def test_frozen_just_before_a_start_it_sends_nothing(self, db, make_app, service):
        def graph():
            return agent([make_mail(service)], DUE)

        def work():
            return App(graph(), db, lease=1).start(HELLO, durability="sync").status

        with Process(work, at("effect.starting", lambda: (service.signal("frozen"), freeze()))) as old:
            service.wait("frozen")
            assert recovered(make_app(graph())).status == "succeeded"
            old.thaw()
            assert (old.result(), service.count()) == ("succeeded", 1)

    def test_its_late_receipt_is_accepted(self, db, make_app, service):
        def graph():
            return agent([make_refund(service)], REFUND)

        def work():
            return App(graph(), db, lease=1).start(HELLO).status

        with Process(work, at("effect.sent", lambda: (service.signal("frozen"), freeze()))) as old:
            service.wait("frozen")
            assert statuses(recovered(make_app(graph()))) == ["unknown"]
            old.thaw()
            assert (old.result(), service.count()) == ("succeeded", 1)


def test_a_thawed_workers_failure_says_nothing_of_the_attempt_that_replaced_it(db, make_app, service):
    def graph(then):
        return agent([make_refund(service, then=then, lookup=NeverApplied)], REFUND)

    def decline_late():
        service.signal("frozen")
        freeze()
        raise Declined("That attempt was withdrawn.")

    def let_it_thaw():
        old.thaw()
        service.wait("recorded")

    recorded = at("effect.recorded", lambda: service.signal("recorded"))
    with Process(lambda: App(graph(decline_late), db, lease=1).start(HELLO), recorded) as old:
        service.wait("frozen")

        assert statuses(recovered(make_app(graph(let_it_thaw)))) == ["committed"]


def test_a_run_that_kills_its_worker_every_time_fails_and_frees_its_thread(db, make_app, service):
    def graph():
        return pipeline(("work", lambda state: die() if state["log"][-1] == "poison" else {"log": ["done"]}))

    killed(lambda: App(graph(), db, lease=0.5).start({"log": ["poison"]}, thread="t", durability="sync"))
    for _ in range(10):
        survived, run = Process(lambda: recovered(App(graph(), db, lease=0.5))).outcome()
        if survived:
            break

    assert (run.status, run.error.code) == ("failed", "crash_loop")
    assert make_app(graph()).start({"log": ["fine"]}, thread="t").output["log"][-1] == "done"


def test_a_run_that_gets_further_after_each_crash_is_not_given_up(db, service):
    def graph():
        mail = make_mail(service)
        return pipeline(("write", lambda _: {"log": [mail(str(n))["number"] for n in range(7)]}))

    killed(lambda: App(graph(), db, lease=0.5).start({"log": []}), "effect.recorded")
    for _ in range(6):
        killed(lambda: recovered(App(graph(), db, lease=0.5)), "effect.recorded")

    with App(graph(), db) as app:
        assert recovered(app).output["log"] == [1, 2, 3, 4, 5, 6, 7]


class TestCancelInMidToolAndThenANewMessage:
    def cancel_and_go_on(self, app, service, between=lambda run: None):
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(app.start, HELLO, thread="t")
            service.wait("inside")
            [run] = app.runs()
            assert app.cancel(run.id).status == "cancelled"
            between(run)
            second = app.start(HELLO, thread="t")
            service.signal("go on")
            assert first.result().status == "cancelled"
        messages = second.output["messages"]
        assert [call["id"] for call in messages[1].tool_calls] == [m.tool_call_id for m in tool_messages(second)]
        assert [message.type for message in messages[-3:]] == ["tool", "human", "ai"]
        return second

    def hold(self, service):
        service.signal("inside")
        service.wait("go on")

    def test_an_effect_in_flight_is_unknown(self, make_app, service):
        app = make_app(agent([make_refund(service, then=lambda: self.hold(service))], REFUND))

        [answer] = tool_messages(self.cancel_and_go_on(app, service))

        assert ("outcome is unknown" in answer.content, answer.status) == (True, "success")
        assert ([effect.status for effect in app.effects()], service.count()) == (["committed"], 1)

    def test_an_effect_that_finished_is_done(self, make_app, service):
        def let_it_finish(run):
            service.signal("go on")
            eventually(lambda: app.effects(status="committed"))

        app = make_app(agent([make_refund(service, then=lambda: self.hold(service))], REFUND))

        [answer] = tool_messages(self.cancel_and_go_on(app, service, let_it_finish))

        assert 'was done. Result: {"number": 1}' in answer.content

    def test_an_effect_that_had_not_started_is_not_run(self, make_app, service, hooks):
        hooks.append(at("effect.starting", lambda: self.hold(service)))
        app = make_app(agent([make_refund(service)], REFUND))
        start = app.start
        app.start = lambda *args, **options: start(*args, durability="sync", **options)

        [answer] = tool_messages(self.cancel_and_go_on(app, service))

        assert ("not run" in answer.content, answer.status, service.count()) == (True, "error", 0)

    def test_a_finished_sibling_keeps_its_answer(self, make_app, service):
        @tool
        def slow() -> str:
            """Never finish in time."""
            eventually(lambda: "tools" in [event.data.get("node") for event in app.events("t") if event.kind == "step"])
            eventually(lambda: tool_messages(app.runs()[0]))
            self.hold(service)

        app = make_app(agent([make_refund(service), slow], [REFUND, call("slow")]))

        done, cut_short = tool_messages(self.cancel_and_go_on(app, service))

        assert (done.content, cut_short.status) == ('{"number": 1}', "error")


def test_a_cancel_from_another_process_stops_the_next_effect(db, make_app, service):
    def graph():
        mail = make_mail(service)

        def write(_):
            service.signal("inside")
            service.wait("go on")
            mail("ann")

        return pipeline(write)

    # With so long a lease the heartbeat is rare, and only the fence stands in the way.
    with Process(lambda: App(graph(), db, lease="1h").start({"log": []}).status) as worker:
        service.wait("inside")
        app = make_app(graph())
        app.cancel(app.runs()[0].id)
        service.signal("go on")

        assert (worker.result(), service.count()) == ("cancelled", 0)


def test_recover_is_safe_to_call_from_several_processes_at_once(db, make_app, service):
    def graph():
        return agent([make_mail(service)], DUE)

    app = make_app(graph())
    queued = {app.start(HELLO, wait=False).id for _ in range(12)}

    def work():
        service.wait("go")
        return [run.id for run in App(graph(), db).recover()]

    workers = [Process(work) for _ in range(3)]
    service.signal("go")
    moved = [id for worker in workers for id in worker.result()]

    assert (sorted(moved), service.count()) == (sorted(queued), 12)


def test_a_receipt_that_comes_after_a_person_gave_it_up_is_put_on_record(make_app, service):
    app = make_app(agent([make_refund(service, timeout=0.05, then=lambda: service.wait("go on"))], REFUND))
    run = app.start(HELLO)
    app.resolve(run.effects[0].id, Declined("It is not in the books."), by=OPERATOR)

    service.signal("go on")

    [event] = eventually(lambda: [e for e in app.events(run.thread) if e.kind == "effect.contradicted"])
    assert event.data["result"] == {"number": 1}
