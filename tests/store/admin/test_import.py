"""`db import`, from the real stock savers. A thread must end here as it would have ended there."""

import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, TypedDict

import cloudpickle
import psycopg
import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, Send, interrupt
from psycopg.rows import dict_row

from counterfoil import App, Applied, Forbidden, NeverApplied, Principal, effect
from counterfoil.store.effects import questions
from counterfoil.store.encryption import cipher
from tests.cli.command import Project
from tests.keeping.whole import findings, prune
from tests.store.desk import content
from tests.support.agents import ALICE, HELLO, OPERATOR, Log, agent, call, pipeline
from tests.support.processes import die

BEGIN = {"log": ["begin"]}


def on(thread, **configurable):
    return {"configurable": {"thread_id": thread, **configurable}}


def using(saver, graph):
    return graph.copy({"checkpointer": saver})


# Not called "postgres", or the short form of the suite would take one for the other's twin.
@pytest.fixture(params=["SqliteSaver", "PostgresSaver"])
def saver(request, tmp_path):
    """A stock saver, with its `address`."""
    if request.param == "SqliteSaver":
        address = tmp_path / "stock.db"
        with closing(sqlite3.connect(address, check_same_thread=False)) as connection:
            made = SqliteSaver(connection)
            made.address = address
            yield made
        return
    postgres = request.getfixturevalue("postgres")
    address = postgres.url(name := postgres.create())
    with psycopg.connect(address, autocommit=True, row_factory=dict_row) as connection:
        made = PostgresSaver(connection)
        made.address = address
        made.setup()
        yield made
    postgres.drop(name)


@pytest.fixture
def bring(db, saver, tmp_path):
    """Runs the command for alice, in a project whose graphs are the dict that `build` returns."""
    project = Project(tmp_path)

    def bring(build, *arguments, source=saver.address, names=("main",), **env):
        project.write("graphs.py", f"import pickle\nglobals().update(pickle.loads({cloudpickle.dumps(build)!r})())")
        project.configure(graphs={name: f"./graphs.py:{name}" for name in names})
        return project("db", "import", source, "--user", "alice", "--db", db, *arguments, **env)

    return bring


def outcomes(result, code=0):
    return {it["thread"]: it["reason"] or it["outcome"] for it in result.json(code)["threads"]}


def extend(state, writes):
    return [*(state or ()), *(item for write in writes for item in write)]


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(extend)]


def shapes(send):
    """Graphs that each pause in another way. `send` is called for whatever must not happen twice."""

    def sends(name):
        return name, lambda state: {"log": [send(name)]}

    def asks(state):
        return {"log": [interrupt("First?")]}

    def asks_thrice(state):
        return {"log": [interrupt("First?"), interrupt("Second?"), interrupt("Third?")]}

    def branch(number):
        return {"log": [interrupt(f"Branch {number}?") if number in (2, 10) else send(f"branch {number}")]}

    def refund(order: str) -> str:
        """Refund an order."""
        return send(order)

    @task
    def step(name):
        return send(name)

    @entrypoint()
    def functional(input):
        return {"log": [step("early").result(), interrupt("First?"), interrupt("Second?"), step("late").result()]}

    fan = StateGraph(Log).add_node(branch).add_node(*sends("late")).add_edge("branch", "late")
    fan.add_conditional_edges(START, lambda state: [Send("branch", number) for number in range(12)])
    early, late = sends("early"), sends("late")
    return {
        "thrice": pipeline(early, asks_thrice, late),
        "nested": pipeline(early, ("child", pipeline(sends("inner"), asks_thrice)), late),
        "fan": fan.compile(),
        "functional": functional,
        "deltas": pipeline(early, asks, ("again", asks), late, state=Deltas),
        "before": pipeline(early, late, interrupt_before=["late"]),
        "after": pipeline(early, late, interrupt_after=["early"]),
        "middleware": agent(
            [refund], call("refund", order="A1"), middleware=[HumanInTheLoopMiddleware({"refund": True})]
        ),
    }


def answer_to(question):
    return f"Yes to {question}" if isinstance(question, str) else {"decisions": [{"type": "approve"}]}


def plain(output):
    return [(it.type, it.content) for it in output["messages"]] if "messages" in output else output["log"]


def test_every_kind_of_pause_ends_as_it_would_have(db, saver, bring, subtests):
    sent = []
    graphs = shapes(lambda name: sent.append(name) or name)
    for name, graph in graphs.items():
        with subtests.test(name):
            stock, config, twin = using(saver, graph), on(name), on(f"{name}, staying")
            stock.invoke(HELLO if name == "middleware" else BEGIN, config)
            stopped = stock.invoke(HELLO if name == "middleware" else BEGIN, twin)
            if name in ("thrice", "nested", "functional", "deltas"):
                # The stock saver gives a bare answer to a later question too, so the twin's goes by id.
                stock.invoke(Command(resume="The first answer"), config)
                stock.invoke(Command(resume={stopped["__interrupt__"][0].id: "The first answer"}), twin)
            history, waiting = list(stock.get_state_history(config)), stock.get_state(config).interrupts
            result = bring(lambda: shapes(str), "--graph", name, "--thread", name, "--json", names=graphs)
            assert outcomes(result) == {name: "paused"}

            sent.clear()
            while (state := stock.get_state(twin)).tasks:
                answers = {it.id: answer_to(it.value) for it in state.interrupts}
                expected = stock.invoke(Command(resume=answers) if answers else None, twin)
            expected_sends = list(sent)
            sent.clear()
            with App({name: graph}, db) as app:
                [run] = app.runs(status="waiting", by=ALICE)
                assert [it.id for it in app.history(name, by=ALICE)] == [
                    it.config["configurable"]["checkpoint_id"] for it in history
                ]
                if waiting:
                    assert sorted(str(it.value) for it in run.questions) == sorted(str(it.value) for it in waiting)
                while run.questions:
                    run = app.answer(run.questions[0].id, answer_to(run.questions[0].value), by=ALICE)
            assert (run.status, plain(run.output), sent) == ("succeeded", plain(expected), expected_sends)
    assert findings(db) == {}


def paying(service, gate=lambda function: function):
    @gate
    def pay(order: str) -> dict:
        return service.send("pay", order=order)

    def ask(state):
        if state["log"][0] == "broken" and service.first_time("break"):
            raise ValueError
        return {"log": [interrupt("Go?") if state["log"][0].startswith("paused") else "go"]}

    def act(state):
        given = get_config()["configurable"].get("region"), get_runtime().context
        return {"log": [pay(state["log"][0]), list(given)]}

    return pipeline(ask, act)


def test_what_went_before_is_not_in_the_ledger_and_what_follows_is(db, saver, bring, service, monkeypatch):
    def build():
        return {"main": paying(service, effect(key="{order}"))}

    stock = using(saver, paying(service))
    for name in ("finished", "paused"):
        stock.invoke({"log": [name]}, on(name, region="eu"))
    with pytest.raises(ValueError):  # noqa: PT011
        stock.invoke({"log": ["broken"]}, on("broken"))
    source = list(saver.list(None))
    monkeypatch.setenv(cipher.VARIABLE, key := cipher.new_key())
    said = bring(build, "--context", '{"desk": 7}', **{cipher.VARIABLE: key}).exits(0).out
    assert all(words in said for words in ("3 of 3 threads", "Paused: 1", "midway: 1", "is not in the ledger"))
    assert (list(saver.list(None)), findings(db), service.count()) == (source, {}, 1)
    with App(build(), db) as app:
        runs = {run.thread: app.run(run.id, by=ALICE) for run in app.runs(by=ALICE)}
        assert runs["finished"].output == stock.get_state(on("finished")).values
        assert (app.effects(by=ALICE), app.recover(), runs["broken"].error.code) == ([], [], "imported_midway")
        with pytest.raises(Forbidden):
            app.run(runs["paused"].id, by=Principal("bob"))
        resumed = app.answer(runs["paused"].questions[0].id, "yes", by=ALICE)
        assert resumed.output["log"] == ["paused", "yes", {"number": 2}, ["eu", {"desk": 7}]]
        assert app.retry(runs["broken"].id, by=ALICE).status == "succeeded"  # Its open step sends nothing.
        for _ in range(2):  # As it warned, the first of these pays again.
            assert app.start({"log": ["more"]}, thread="finished", by=ALICE).status == "succeeded"
    assert [it["order"] for it in service.received()] == ["finished", "paused", "broken", "finished"]


def test_a_step_that_the_old_program_had_begun_asks_before_it_sends(db, saver, bring, service):
    def build(gate=lambda function: function):
        @gate
        def pay(order: str) -> None:
            service.send("pay", order=order)

        def first(state):
            pay(name := state["log"][0])
            if name == "paused":
                interrupt("Go on?")
            if name == "broken" and service.first_time("break"):
                raise ValueError

        return pipeline(("child", pipeline(first)), ("second", lambda state: pay(f"after {state['log'][0]}")))

    def gated():
        return {"main": build(effect(key="{order}", lookup=lambda: NeverApplied()))}

    for name in ("finished", "paused", "broken"):
        with suppress(ValueError):
            using(saver, build()).invoke({"log": [name]}, on(name))
    bring(gated).exits(0)
    before = service.count()

    with App(gated(), db) as app:
        runs = {run.thread: app.run(run.id, by=ALICE) for run in app.runs(by=ALICE)}
        [first_step] = (it for it in app.history("finished", by=ALICE) if list(it.next) == ["child"])
        again = [
            app.answer(runs["paused"].questions[0].id, "yes", by=ALICE),
            app.retry(runs["broken"].id, by=ALICE),
            app.fork("finished", first_step.id, by=ALICE),
        ]
        assert ([run.approvals[0].doubtful for run in again], service.count()) == ([True] * 3, before)
        for run in again[:2]:
            [lost] = app.same(run.approvals[0].id, by=OPERATOR).effects
            assert (app.recover(), app.run(run.id, by=ALICE).approvals) == ([], [])
            assert app.resolve(lost.id, Applied(None), by=OPERATOR).status == "succeeded"

    assert [it["order"] for it in service.received()[before:]] == ["after paused", "after broken"]
    assert findings(db) == {}


def test_going_back_still_asks_once_the_imported_run_has_been_removed(db, saver, bring, service):
    def build():
        return {"main": paying(service, effect(key="{order}"))}

    using(saver, paying(service)).invoke({"log": ["paid"]}, on("t"))
    bring(build).exits(0)
    with App({"main": pipeline(("ask", lambda _: None), ("act", lambda _: None))}, db) as app:
        app.start({"log": []}, thread="t", by=ALICE)
    assert prune(db, 3600, keep_checkpoints=1, keep_runs=60).removed_runs == 1

    with App(build(), db) as app:
        [approval] = app.start(Command(goto="act"), thread="t", by=ALICE).approvals
    assert (approval.doubtful, service.count(), findings(db)) == (True, 1, {})


def test_killed(db, saver, bring, service):
    def build():
        return {"main": paying(service, effect(key="{order}"))}

    def dying():
        def ask(tx, run, asked, original=questions.ask):  # The thread's checkpoints have been written by now.
            return original(tx, run, asked) if service.first_time("ask") else die()

        questions.ask = ask
        return build()

    names = [f"paused-{number}" for number in range(3)]
    for name in names:
        using(saver, paying(service)).invoke({"log": [name]}, on(name))
    assert bring(dying).code == -signal.SIGKILL
    assert (content(db)["cf_threads"][0], findings(db)) == (1, {})
    assert outcomes(bring(build, "--json")) == dict(zip(names, ("present", "paused", "paused"), strict=True))
    with App(build(), db) as app:
        for run in app.runs(by=ALICE):
            assert app.answer(run.questions[0].id, "yes", by=ALICE).status == "succeeded"
    before = content(db)
    assert set(outcomes(bring(build, "--json")).values()) == {"present"}  # Paused there, but not here again.
    assert (content(db), sorted(it["order"] for it in service.received())) == (before, names)


def test_a_second_import_tells_what_became_of_each_thread(db, saver, bring):
    def build():
        return {"main": pipeline(("ask", lambda state: {"log": [interrupt(number) for number in range(3)]}))}

    stock, names = using(saver, build()["main"]), ("answered", "erased", "same")
    for name in names:
        stock.invoke(BEGIN, on(name))
        stock.invoke(Command(resume="first"), on(name))
    bring(build).exits(0)
    stock.invoke(Command(resume="second"), on("answered"))  # This makes no checkpoint.
    with App({}, db) as app:
        app.erase(thread="erased", by=OPERATOR)
    assert outcomes(bring(build, "--json"), 1) == {
        "answered": "It was imported before, and has gone on in the source since.",
        "erased": "It was imported before, and has been erased here since.",
        "same": "present",
    }
    prune(db, 3600, keep_runs=60)
    assert "retention has removed the record of that" in outcomes(bring(build, "--json"), 1)["erased"]


class Unpackable:
    pass


def test_a_thread_that_cannot_come_does_not_stop_the_others(db, saver, bring, service):
    def build():
        return {"main": paying(service)}

    def elsewhere(state):
        return interrupt("Go?")

    stock = using(saver, paying(service))
    for name in ("good", "taken", "went on"):
        stock.invoke({"log": ["paused"]}, on(name))
    result = bring(build, "--thread", "went on", "--thread", "absent", "--json")
    assert outcomes(result, 1) == {"went on": "paused", "absent": "The source has no checkpoint of it."}
    stock.invoke(Command(resume="yes"), on("went on"))
    using(saver, pipeline(elsewhere)).invoke(BEGIN, on("other node"))
    using(saver, agent([])).invoke(HELLO, on("other graph"))
    saver.serde = JsonPlusSerializer(pickle_fallback=True)
    stock.invoke({"log": ["paused", Unpackable()]}, on("pickled"))
    with App(build(), db) as app:
        app.start({"log": ["paused"]}, thread="taken")
    found = outcomes(bring(build, "--json"), 1)
    expected = {
        "good": "paused",
        "taken": "Another thread of that name",
        "went on": "has gone on in the source",
        "other node": "elsewhere",
        "other graph": "none of its state keys",
        "pickled": "pickled value",
    }
    assert {name: expected[name] if expected[name] in said else said for name, said in found.items()} == expected
    assert (content(db)["cf_threads"][0], findings(db)) == (3, {})


@pytest.mark.parametrize("saver", ["SqliteSaver"], indirect=True)
def test_a_source_that_is_no_saver_s(db, saver, bring, service, tmp_path):
    def build():
        return {"main": paying(service)}

    for name in range(5):
        using(saver, paying(service)).invoke({"log": ["paused", "x" * 5000]}, on(str(name)))
    saver.conn.close()
    whole, before = Path(saver.address).read_bytes(), content(db)
    (tmp_path / "cut").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "notes").write_text("Not a database. " * 100)
    bring(build, source="absent").refuses(4, "no file")
    bring(build, source="notes").refuses(2, "not the database of a SqliteSaver")
    bring(build, source="cut").refuses(2, "malformed")
    bring(build, source=db).refuses(2, "not the database of a")
    assert content(db) == before
    bring(build).exits(0)
    assert Path(saver.address).read_bytes() == whole
