"""Each wait gets its own outcome, however its task's code runs again."""

import asyncio
import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, Send

from counterfoil import asleep, await_for, sleep, wait_for
from tests.support.agents import HELLO, Log, agent, call, pipeline, tool_messages
from tests.support.effects import make_refund
from tests.support.waiting import DAY, HOUR, async_process, count, lengths, or_late, process

RETRY = RetryPolicy(initial_interval=0, jitter=False)


def reader(name="read"):
    return name, lambda _: {"log": [wait_for("n")]}


def send_all(app, run, *values, name="n"):
    for value in values:
        app.signal(run.thread, name, value)
    return app.run(run.id)


def test_each_turn_of_a_loop_sleeps_though_its_duration_is_random(make_app, later):
    app = make_app(process(lambda: [sleep(HOUR + random.random()) for _ in range(3)]))
    run = app.start({})
    assert [later(app, run, "61m").status for _ in range(3)] == ["waiting", "waiting", "succeeded"]


@pytest.mark.parametrize("long", ["1m", "3d"])
def test_a_sleep_does_not_take_the_timer_of_a_polling_loop_that_is_over(make_app, later, long):
    ready = []

    def nap(duration):
        sleep(duration)

    def poll():
        while not ready:
            nap("1m")
        nap(long)

    app = make_app(process(poll))
    run = app.start({})
    ready.append(True)
    assert lengths(later(app, run, "1m")) == [60 if long == "1m" else 3 * DAY]


@pytest.mark.parametrize(
    "edited",
    [
        'def order():\n    sleep("5d")\n',
        'def order():\n    print()\n    sleep("3d")\n',
        'def renamed():\n    sleep("3d")\n',
    ],
    ids=["duration", "line", "name"],
)
def test_a_timer_outlasts_an_edit_of_its_code(make_app, later, tmp_path, edited):
    def deployed(source):
        (file := tmp_path / f"{len(source)}-{hash(source)}.py").write_text(source)
        exec(compile(source, file, "exec"), names := {"sleep": sleep})
        return make_app(process(names.get("order") or names["renamed"]))

    run = deployed('def order():\n    sleep("3d")\n').start({})
    assert later(deployed(edited), run, "3d").status == "succeeded"


def test_a_wait_that_the_code_no_longer_reaches_is_dropped(make_app):
    names = ["old"]

    async def work():
        await asyncio.gather(await_for(names[0], timeout="1d"), await_for("go"))

    app = make_app(async_process(work))
    run = app.start({})
    names[0] = "new"
    assert [wait.name for wait in send_all(app, run, 1, name="go").waits] == ["new"]


class TestSideBySide:
    def test_gathered_waits_all_begin_at_once(self, make_app, later):
        app = make_app(async_process(lambda: asyncio.gather(asleep("2h"), asleep("1h"), await_for("n", timeout="1d"))))
        run = app.start({})
        assert lengths(run) == [HOUR, 2 * HOUR, DAY]
        assert lengths(later(app, run, "1h")) == [2 * HOUR, DAY]
        assert lengths(send_all(app, run, "x")) == [2 * HOUR]
        assert later(app, run, "1h").output == [None, None, "x"]

    def test_a_branch_does_not_take_the_timer_of_a_slower_sibling(self, make_app, later):
        async def work():
            ahead = asyncio.Event()

            async def remind(who, delays):
                if who == "bob" and is_replay:
                    await ahead.wait()
                    await asyncio.sleep(0.05)
                for number, delay in enumerate(delays):
                    if number:
                        ahead.set()
                    await asleep(delay)

            await asyncio.gather(remind("ann", ["1h", "2h"]), remind("bob", ["2h"]))

        is_replay, app = False, make_app(async_process(work))
        run = app.start({})
        is_replay = True
        later(app, run, "1h")
        assert count(app, run, "timer.started") == 3
        assert [later(app, run, "1h").status for _ in range(2)] == ["waiting", "succeeded"]

    def test_a_branch_whose_arguments_change_keeps_its_timer(self, make_app, later, short_hold):
        app = make_app(async_process(lambda: asyncio.gather(asleep(HOUR + random.random()))))
        assert later(app, app.start({}), "2h").status == "succeeded"

    def test_threads_keep_their_signals_in_any_order(self, make_app):
        order, seen = ["ann", "bob"], []

        def read(who):
            seen.append((who, wait_for("n")))

        def work():
            with ThreadPoolExecutor(1) as pool:
                futures = [pool.submit(copy_context().run, read, who) for who in order]
            [future.result() for future in futures]
            order.reverse()
            wait_for("go")

        app = make_app(process(work))
        run = send_all(app, app.start({}), 1, 2)
        assert send_all(app, run, 0, name="go").status == "succeeded"
        assert (seen[-2:], len(set(seen))) == ([("bob", 2), ("ann", 1)], 2)

    def test_branches_that_wait_for_one_name_each_get_their_own_signal(self, make_app):
        graph = StateGraph(Log).add_node(*reader())
        app = make_app(graph.add_conditional_edges(START, lambda _: [Send("read", {})] * 4))
        run = app.start({})
        assert [len(send_all(app, run, n).waits) for n in range(4)] == [3, 2, 1, 0]
        assert sorted(app.run(run.id).output["log"]) == [0, 1, 2, 3]

    def test_tasks_keep_their_timers_in_any_order(self, make_app, later):
        delays, woke = ["1h", "2h"], []
        nap = task(lambda delay: sleep(delay) or woke.append(delay), name="nap")
        app = make_app(process(lambda: [future.result() for future in [nap(it) for it in delays]]))
        run = app.start({})
        delays.reverse()
        assert (lengths(later(app, run, "1h")), woke) == ([2 * HOUR], ["1h"])
        assert (later(app, run, "1h").status, woke) == ("succeeded", ["1h", "2h"])

    def test_a_task_that_waits_does_not_hold_up_its_caller(self, make_app, service):
        refund, reply = make_refund(service), task(lambda: wait_for("n"), name="reply")

        def work():
            (future := reply()).exception()
            return refund("A1", 5) and future.result()

        assert (make_app(process(work)).start({}).status, service.count()) == ("waiting", 1)


@pytest.mark.parametrize("checkpointer", [None, True, False])
def test_in_a_subgraph_that_a_node_calls_twice(make_app, checkpointer):
    inner = pipeline(reader("a"), reader("b"), checkpointer=checkpointer)
    app = make_app(pipeline(("first", inner), ("again", lambda _: inner.invoke({"log": []}))))
    run = send_all(app, app.start({}), 1, 2, 3, 4)
    assert (run.status, run.output["log"][:2], run.output["log"][-2:]) == ("succeeded", [1, 2], [3, 4])


def test_in_an_async_tool_that_the_model_calls_twice_under_one_id(make_app):
    async def ask() -> str:
        """Wait for a number."""
        return await await_for("n")

    app = make_app(agent([ask], call("ask", "same"), call("ask", "same")))
    assert [it.text for it in tool_messages(send_all(app, app.start(HELLO), "a", "b"))] == ["a", "b"]


@pytest.mark.parametrize("where", ["node", "task", "subgraph"])
def test_a_retry_policy_gets_the_same_signals_and_does_not_sleep_again(make_app, later, where):
    failures = itertools.chain([ConnectionError], itertools.repeat(None))

    def read(item):
        return sleep("1h") or [item, wait_for("n")]

    as_task, inner = task(read), pipeline(("read", lambda state: {"log": [read(state["log"][0])]}))
    calls = {
        "node": read,
        "task": lambda it: as_task(it).result(),
        "subgraph": lambda it: inner.invoke({"log": [it]})["log"][1],
    }

    @entrypoint(retry_policy=RETRY)
    def order(_):
        found = [calls[where](item) for item in "ab"]
        if error := next(failures):
            raise error
        return found

    app = make_app(order)
    run = send_all(app, app.start({}), 1, 2, 3)
    later(app, run, "1h")
    assert later(app, run, "1h").output == [["a", 1], ["b", 2]]


WAITS = {
    "own": lambda: wait_for("n"),
    "task": lambda: task(lambda: wait_for("n"), name="read")().result(),
    "subgraph": lambda: pipeline(reader()).invoke({}),
}


class TestASwallowedPause:
    @pytest.mark.parametrize("pays_in", ["own", "task", "subgraph"])
    @pytest.mark.parametrize("waits_in", WAITS)
    def test_lets_nothing_be_paid(self, make_app, service, waits_in, pays_in):
        refund = make_refund(service)
        pay = {
            "own": lambda: refund("A1", 5),
            "task": lambda: task(lambda: refund("A1", 5), name="pay")().result(),
            "subgraph": lambda: pipeline(("pay", lambda _: {"log": [refund("A1", 5)]})).invoke({}),
        }[pays_in]

        def safely(work):
            try:
                return work()
            except Exception:
                return None

        def work():
            other = task(lambda: wait_for("other"), name="other")()
            safely(WAITS[waits_in])
            pay()
            other.result()

        app = make_app(process(work))
        run = send_all(app, app.start({}), 0, name="other")
        assert (run.status, service.count()) == ("waiting", 0)
        assert (send_all(app, run, 1).status, service.count()) == ("succeeded", 1)

    @pytest.mark.parametrize("waits_in", ["own", "gather", "task"])
    def test_lets_async_code_pay_nothing(self, make_app, service, waits_in):
        async def nap():
            await asleep("1d")

        async def work():
            with contextlib.suppress(Exception):
                await {"own": nap, "gather": lambda: asyncio.gather(nap()), "task": task(nap)}[waits_in]()
            await asyncio.to_thread(make_refund(service), "A1", 5)

        assert (make_app(async_process(work)).start({}).status, service.count()) == ("waiting", 0)

    @pytest.mark.parametrize("wrap", [lambda it: it, task], ids=["own", "task"])
    def test_that_gather_returns_lets_nothing_be_paid_and_holds_up_no_sibling(self, make_app, service, wrap):
        @task
        async def nap(hours):
            await asleep(hours * HOUR)

        async def pay():
            await asyncio.to_thread(make_refund(service), "A1", 5)

        async def work():
            await asyncio.gather(*map(nap, range(1, 9)), return_exceptions=True)
            await wrap(pay)()

        run = make_app(async_process(work)).start({})
        assert (run.status, len(run.waits), service.count()) == ("waiting", 8, 0)

    @pytest.mark.parametrize("waits_in", WAITS)
    def test_fails_a_node_that_returns_and_no_later_node_runs(self, make_app, service, waits_in):
        def swallow(_):
            with contextlib.suppress(Exception):
                WAITS[waits_in]()

        run = make_app(pipeline(swallow, ("pay", lambda _: {"log": [make_refund(service)("A1", 5)]}))).start({})
        assert (run.error.code, "wait_for('n')" in run.error.message, service.count()) == ("pause_swallowed", True, 0)

    def test_does_not_use_up_the_next_waits_signal_or_loop_for_ever(self, make_app):
        def work():
            for name in itertools.chain(["first"], itertools.repeat("n")):
                with contextlib.suppress(Exception):
                    wait_for(name)
                    break

        app = make_app(process(work))
        run = send_all(app, app.start({}, wait=False), 1)
        assert ([it.error.code for it in app.recover()], count(app, run, "signal.used")) == (["pause_swallowed"], 0)


class TestAFork:
    @pytest.fixture
    def looping(self, make_app):
        graph = StateGraph(Log).add_node(*reader()).add_edge(START, "read")
        app = make_app(
            graph.add_conditional_edges("read", lambda state: "read" if len(state["log"]) < 3 else "__end__")
        )
        return app, app.start({"log": []})

    def fork(self, app, run, length):
        """Forks from the latest checkpoint that has this many values."""
        return app.fork(
            run.thread, next(it for it in app.history(run.thread) if len(it.values["log"]) == length and it.next)
        )

    def test_reuses_the_signals_of_its_redone_waits_and_only_those(self, looping):
        app, run = looping
        send_all(app, run, 1, 2, 3)
        assert [self.fork(app, run, length).output["log"] for length in (1, 0, 2, 1)] == [[1, 2, 3]] * 4

    def test_of_a_waiting_run_waits_for_the_rest(self, looping):
        app, run = looping
        fork = self.fork(app, send_all(app, run, 1, 2), 0)
        assert (fork.status, fork.output["log"]) == ("waiting", [1, 2])
        assert send_all(app, fork, 3).output["log"] == [1, 2, 3]

    def test_does_not_get_the_signals_of_a_later_run(self, make_app):
        app = make_app(pipeline(("read", lambda _: {"log": [or_late("n", timeout=0)]})))
        run = app.start({"log": []})
        before = app.history(run.thread)[1]
        send_all(app, app.start({"log": []}, thread=run.thread, wait=False), 1)
        assert app.recover()[0].output["log"] == ["late", 1]
        assert app.fork(run.thread, before).output["log"] == ["late"]
