"""An app inside someone else's program."""

import asyncio
import contextvars
import gc
import inspect
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from counterfoil import App, AsyncApp, effect
from counterfoil.runtime import sync_app
from tests.support.agents import HELLO, agent, call, pipeline, statuses
from tests.support.effects import make_mail
from tests.support.processes import Process
from tests.support.service import eventually

DUE = call("mail", to="ann")


def note(_):
    return {"log": ["note"]}


def test_importing_the_package_loads_no_framework():
    code = "import sys, counterfoil; print([m for m in ('langgraph', 'sqlalchemy', 'pydantic') if m in sys.modules])"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_app_and_async_app_have_the_same_calls():
    def calls(kind):
        public = [name for name in dir(kind) if not name.startswith("_")]
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in [*public, "__init__"]}

    assert calls(App) == calls(AsyncApp)


async def test_async_app(db, service):
    async with AsyncApp(agent([make_mail(service, approve=True)], DUE), db) as app:
        waiting = await asyncio.gather(*(app.start(HELLO) for _ in range(20)))
        runs = await asyncio.gather(*(app.approve(run.approvals[0].id) for run in waiting))

        assert ({run.status for run in runs}, service.count()) == ({"succeeded"}, 20)
        assert (await app.events(runs[0].thread))[-1].kind == "run.succeeded"


async def test_cancelling_the_caller_leaves_the_run_going(db):
    inside, go_on = asyncio.Event(), asyncio.Event()

    async def slow(_):
        inside.set()
        await go_on.wait()

    async with AsyncApp(pipeline(slow), db) as app:
        caller = asyncio.create_task(app.start({"log": []}, request_id="r"))
        await inside.wait()
        caller.cancel()
        await asyncio.wait([caller])
        go_on.set()

        run = await app.start({"log": []}, request_id="r")
        assert [event.kind for event in await app.events(run.thread)][1:] == ["run.started", "step", "run.succeeded"]


def test_an_event_loop_that_ends_hands_its_run_back(db):
    first = [True]

    async def slow(_):
        if first and first.pop():
            inside.set()
            await asyncio.sleep(60)

    async def leave():
        caller = asyncio.create_task(app.start({"log": []}))
        await inside.wait()
        return caller

    app, inside = AsyncApp(pipeline(slow), db, lease="1h"), asyncio.Event()
    asyncio.run(leave())

    assert [run.status for run in asyncio.run(app.recover())] == ["succeeded"]
    asyncio.run(app.close())


def test_closing_without_waiting_records_the_send_in_flight_and_queues_the_run(db, service):
    def hold():
        service.signal("inside")
        service.wait("go on")

    app = App(agent([make_mail(service, then=hold)], DUE, call("mail", to="bea")), db, lease="1h")
    with ThreadPoolExecutor(2) as pool:
        starting = pool.submit(app.start, HELLO)
        service.wait("inside")
        worker = app._app._worker
        closing = pool.submit(app.close, wait=False)
        eventually(lambda: worker.is_closing)
        service.signal("go on")
        closing.result()

    assert (starting.result().status, statuses(starting.result())) == ("queued", ["committed"])
    with app:
        assert ([run.status for run in app.recover()], service.count()) == (["succeeded"], 2)


async def test_app_blocks_correctly_inside_a_running_loop_and_passes_context_on(db):
    request = contextvars.ContextVar("request")
    request.set("r-1")

    with App(pipeline(("read", lambda _: {"log": [request.get()]})), db) as app:
        assert app.start({"log": []}).output == {"log": ["r-1"]}


def test_a_node_can_run_another_app(db, service):
    mail = make_mail(service)
    inner = App({"inner": pipeline(("write", lambda _: {"log": [mail("ann")]}))}, db)

    async def blocking(_):
        inner.start({"log": []})

    graphs = {"sync": pipeline(("call", lambda state: inner.start(state).output)), "async": pipeline(blocking)}
    with inner, App(graphs, db) as outer:
        assert outer.start({"log": []}, graph="sync").output == {"log": [{"number": 1}]}
        assert "Use AsyncApp" in outer.start({"log": []}, graph="async").error.message


def test_a_node_that_calls_exit_fails_only_its_run(make_app):
    app = make_app(pipeline(("leave", lambda state: sys.exit(3) if state["log"] else None)))

    assert str(app.start({"log": ["exit"]}).error) == "SystemExit: 3"
    assert app.start({"log": []}).status == "succeeded"


def test_an_app_reopens_after_a_fork_and_the_parent_goes_on(db):
    def work():
        app = App(pipeline(note), db)
        app.start({"log": []}, thread="t")
        reader, writer = os.pipe()
        if not (child := os.fork()):
            app.start({"log": []}, thread="t")
            os.read(reader, 1)
            os._exit(len(app.start({"log": []}, thread="t").output["log"]))
        eventually(lambda: len(app.runs(status="succeeded")) == 2)
        app.start({"log": []}, thread="t")
        app.close()  # On SQLite, the last connection to close would remove the log that the child is using.
        os.write(writer, b".")
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), len(app.runs())

    assert Process(work).result() == (4, 4)


def test_an_app_that_is_never_closed_leaves_no_threads_behind(sqlite_db):
    before = set(threading.enumerate())
    App(pipeline(note), sqlite_db).start({"log": []})

    def keepers():
        gc.collect()
        return [
            t for t in set(threading.enumerate()) - before if t.name in ("counterfoil-journal", "counterfoil-heartbeat")
        ]

    eventually(lambda: not keepers())


def test_a_program_that_never_closes_its_app_exits_cleanly(sqlite_db):
    code = f"""
from counterfoil import App
from tests.support.agents import HELLO, agent
print(App(agent([]), {sqlite_db!r}).start(HELLO).status)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)

    assert (done.returncode, done.stdout, done.stderr) == (0, "succeeded\n", "")


def test_many_async_effects_side_by_side(make_app):
    @effect(key=None)
    async def double(number: int) -> int:
        await asyncio.sleep(0)
        return number * 2

    async def fan_out(_):
        return {"log": await asyncio.gather(*map(double, range(300)))}

    assert make_app(pipeline(fan_out)).start({"log": []}).output["log"] == list(range(0, 600, 2))


def test_threads_that_make_their_first_calls_at_once_share_one_loop(monkeypatch):
    together, new = threading.Barrier(2), asyncio.new_event_loop
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: (together.wait(30), new())[1])

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(sync_app._loop_of, [-1, -1])

    assert first is second
