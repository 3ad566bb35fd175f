"""A pause inside `asyncio.TaskGroup` works as it does under `gather`, and a race between waits is refused."""

import asyncio
import contextlib
import gc

import anyio
import pytest
from langchain_core.tools import tool
from langgraph.errors import GraphInterrupt
from langgraph.func import task
from langgraph.types import interrupt

from counterfoil import asleep, await_for, effect
from counterfoil.gate.leg import active_leg
from tests.support.agents import HELLO, agent, call
from tests.support.service import eventually
from tests.support.waiting import BANK, DAY, HOUR, async_process, lengths


@pytest.fixture(autouse=True)
def no_pause_is_logged_as_an_unseen_error(caplog):
    yield
    gc.collect()
    logged = (*caplog.get_records("call"), *caplog.records)
    assert [it.getMessage() for it in logged if it.name == "asyncio"] == []


async def together(*coroutines):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(it) for it in coroutines]
    return [it.result() for it in tasks]


def make_pay(service, **options):
    @effect(key="{order}", **options)
    async def pay(order: str) -> str:
        service.send("pay", order=order)
        return order

    return pay


def slowly(order):
    """An `approve` rule that keeps its call out of the ledger until a sibling has had time to pause."""
    return asyncio.sleep(0.3, True)


def test_waits_all_begin_at_once(make_app, clock):
    @task
    async def nap():
        await asyncio.sleep(0.3)
        await asleep("2h")

    async def in_task():
        return await nap()

    app = make_app(async_process(lambda: together(asleep("1h"), in_task(), together(await_for("n", timeout="1d")))))
    run = app.start({})
    assert lengths(run) == [HOUR, 2 * HOUR, DAY]
    app.signal(run.thread, "n", "x", by=BANK)
    clock.advance("2h")
    assert [it.output for it in app.recover()] == [[None, None, ["x"]]]


@pytest.mark.parametrize("in_block", [None, "pay", "wait"])
def test_a_pause_does_not_cancel_the_call_beside_it(make_app, service, in_block):
    pay = make_pay(service, approve=slowly)

    async def work():
        calls = {"pay": lambda: pay("A1"), "wait": lambda: await_for("n")}
        async with asyncio.TaskGroup() as group:
            for name in calls.keys() - {in_block}:
                group.create_task(calls[name]())
            if in_block:
                await calls[in_block]()

    app = make_app(async_process(work))
    run = app.start({})
    assert sorted(wait.kind for wait in run.waits) == ["approval", "signal"]
    assert (app.approve(run.approvals[0].id).status, service.count()) == ("waiting", 1)
    app.signal(run.thread, "n", by=BANK)
    assert (app.run(run.id).status, service.count()) == ("succeeded", 1)


def test_a_call_is_not_held_behind_a_pause_that_no_code_has_seen(make_app, service):
    pay = make_pay(service)

    async def pay_late():
        leg = active_leg()
        eventually(lambda: leg.paused_calls and not leg.calls_in_flight)  # It blocks the loop, as a busy machine can.
        await pay("A2")

    async def work():
        await pay("A1")
        await together(await_for("n"), pay_late())

    assert (make_app(async_process(work)).start({}).status, service.count()) == ("waiting", 2)


def test_a_tool_asks_for_all_its_approvals(make_app, service):
    pay = make_pay(service, approve=True)

    @tool
    async def pay_both() -> str:
        """Pay two orders."""
        return " ".join(await together(pay("A1"), pay("A2")))

    app = make_app(agent([pay_both], [call("pay_both")]))
    first, second = app.start(HELLO).approvals
    app.approve(first.id)
    assert (app.approve(second.id).status, service.count()) == ("succeeded", 2)


def test_a_question_is_asked_though_the_block_waits_for_its_answer(make_app):
    async def work():
        answers = asyncio.Queue()

        async def ask():
            answers.put_nowait(interrupt("Go on?"))

        async with asyncio.TaskGroup() as group:
            group.create_task(ask())
            return await answers.get()

    app = make_app(async_process(work))
    assert app.answer(app.start({}).questions[0].id, "yes").output == "yes"


def test_code_that_catches_the_pause_pays_nothing(make_app, service):
    async def work():
        with contextlib.suppress(Exception):
            await together(asleep("1h"))
        await make_pay(service)("A1")

    assert (make_app(async_process(work)).start({}).status, service.count()) == ("waiting", 0)


async def raises(error):
    raise error


def test_an_error_still_cancels_the_rest_and_comes_as_a_group(make_app):
    async def work():
        try:
            await together(asyncio.Event().wait(), raises(ValueError()))
        except ExceptionGroup as group:
            return [type(it).__name__ for it in group.exceptions]

    assert make_app(async_process(work)).start({}).output == ["ValueError"]


async def test_outside_a_run_a_group_is_as_it_was():
    with pytest.raises(ExceptionGroup):
        await together(asyncio.Event().wait(), raises(GraphInterrupt()))


def test_another_librarys_group_fails_with_the_cure(make_app):
    async def work():
        async with anyio.create_task_group() as group:
            group.start_soon(asleep, "1h")

    error = make_app(async_process(work)).start({}).error
    assert (error.code, "asyncio.TaskGroup" in error.message) == ("pause_swallowed", True)


@pytest.mark.parametrize("reads_result", [True, False])
@pytest.mark.parametrize("has_signal", [True, False])
def test_a_race_between_waits_fails_and_says_what_to_write(make_app, reads_result, has_signal):
    async def work():
        rivals = [asyncio.create_task(it) for it in (await_for("n"), asleep("3d"))]
        done, pending = await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        for loser in pending:
            loser.cancel()
        return done.pop().result() if reads_result else rivals[0] in done

    app = make_app(async_process(work))
    run = app.start({}, wait=False)
    if has_signal:
        app.signal(run.thread, "n", by=BANK, wait=False)
    [run] = app.recover()
    assert run.status == "failed"
    assert "timeout=" in run.error.message
