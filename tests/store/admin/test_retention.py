"""Retention: what goes, what must stay, and a kill or a new run between any two batches."""

import itertools
import operator
import random
from contextlib import closing
from typing import Annotated, TypedDict

import pytest
from langgraph.channels import DeltaChannel
from langgraph.types import interrupt
from sqlalchemy import create_engine, func, select, text

from counterfoil import Applied, Conflict, InvalidInput, NotFound, Principal
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.state import state_edit
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.admin.retention import idle_thread
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.resources import crons
from counterfoil.store.runs import held_requests, runs, threads
from counterfoil.store.runs.journal import Draft
from tests.cli.command import Project
from tests.support.agents import OPERATOR, pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.processes import Process, die

DAY = 86400
LOCAL = Principal("local")


@pytest.fixture
def store(db):
    with closing(Database(engines.parse(db), 10)) as database:
        yield database


def prune(store, dry_run=False, **rules):
    return retention.apply_to_all(store, Retention(**rules), dry_run=dry_run)


def rows(store):
    tables = schema.checkpoints, schema.blobs, schema.writes
    return store.read(lambda tx: [tx.all(select(func.count()).select_from(table))[0][0] for table in tables])


def age(store, seconds):
    earlier = {name: schema.threads.c[name] - seconds for name in ("updated_at", "pruned_at")}
    store.write(lambda tx: tx.execute(schema.threads.update().values(earlier)))


def extended(state, writes):
    return [*state, *itertools.chain(*writes)]


class Mixed(TypedDict):
    log: Annotated[list, operator.add]
    window: list
    page: str
    often: Annotated[list, DeltaChannel(extended, snapshot_frequency=3)]
    seldom: Annotated[list, DeltaChannel(extended, snapshot_frequency=7)]
    never: Annotated[list, DeltaChannel(extended)]


class Visits(TypedDict):
    page: str
    visits: Annotated[list, DeltaChannel(extended, snapshot_frequency=4)]


class Page(TypedDict):
    page: str


def mixed():
    """Every way of storing a value, a subgraph that remembers, and one that does not."""

    def write(state):
        turn = len(state["log"])
        line = f"{turn}" * 150
        window = [*state.get("window", []), line][-3:] if turn % 3 == 0 else [*state.get("window", []), line]
        return {"log": [line], "window": window, "often": [turn], **({"seldom": [turn]} if turn % 2 else {})}

    def visit(state):
        return {"visits": [len(state["visits"])], "page": f"{state['visits']}".ljust(200)}

    remembers = pipeline(visit, state=Visits, checkpointer=True)
    forgets = pipeline(("echo", lambda state: {"page": state["page"] + "."}), state=Page)
    return pipeline(write, ("remembers", remembers), ("forgets", forgets), state=Mixed)


def talk(app, thread, turns, **options):
    return [app.start({"log": []}, thread=thread, **options) for _ in range(turns)][-1]


def past(app, thread):
    return [(it.id, it.values, it.next) for it in app.history(thread)]


@pytest.mark.parametrize("keep", [1, 6])
def test_a_pruned_thread_and_its_copy_go_on_as_if_they_were_whole(make_app, store, keep, pytestconfig):
    app, dice = make_app(mixed()), random.Random(keep)
    first = talk(app, "pruned", 3)
    store.write(lambda tx: threads.copy(tx, runs.find_thread(tx, "default", "pruned").id, LOCAL, "whole", {}))
    pruned = store.read(lambda tx: runs.find_thread(tx, "default", "pruned"))

    for _ in range(5 if pytestconfig.getoption("--full") else 2):
        before, events = past(app, "pruned"), app.events("pruned")
        thread = store.read(lambda tx: idle_thread(tx, pruned.id))
        retention._prune(store, thread, keep, retention.Removed())
        assert (past(app, "pruned"), app.events("pruned")) == (before[:keep], events)

        at = dice.randrange(keep)
        forks = [app.fork(name, app.history(name, limit=keep)[at]).output for name in ("pruned", "whole")]
        turns = [talk(app, name, 1).output for name in ("pruned", "whole")]
        assert (forks[0], turns[0]) == (forks[1], turns[1])
    assert len(turns[0]["often"]) >= 5

    assert app.run(first.id).output is None
    with pytest.raises(NotFound):
        app.fork("pruned", before[keep][0])
    store.write(lambda tx: threads.copy(tx, pruned.id, LOCAL, "copy", {}))
    store.write(lambda tx: threads.delete(tx, pruned.id, LOCAL))
    prune(store, keep_checkpoints=keep)
    assert talk(app, "copy", 1).output == talk(app, "whole", 1).output


def test_the_space_is_used_again(db, make_app, store):
    dice = random.Random(1)
    page = pipeline(("write", lambda _: {"page": dice.randbytes(40_000).hex()}), state=Page)
    app, sizes = make_app(pipeline(("inner", page), state=Page)), []

    def size():
        with create_engine(engines.parse(db), isolation_level="AUTOCOMMIT").connect() as connection:
            if store.path:
                return connection.scalar(text("PRAGMA page_count")) * connection.scalar(text("PRAGMA page_size"))
            connection.execute(text("VACUUM cf_checkpoints, cf_blobs, cf_writes"))  # As autovacuum would.
            return sum(
                connection.scalar(text(f"SELECT pg_total_relation_size('{it}')")) for it in ("cf_blobs", "cf_writes")
            )

    for _ in range(4):
        for _ in range(5):
            app.start({"page": ""}, thread="t")
        prune(store, keep_checkpoints=1)
        sizes.append((size(), rows(store)))

    assert sizes[-1][1] == sizes[0][1] == [2, 1, 0]  # The head, and the stub of its parent.
    assert sizes[-1][0] - sizes[1][0] < 5 * 80_000  # Kept, each round would add several times this.


def test_a_kill_after_any_batch_leaves_every_checkpoint_true(db, make_app, store):
    app = make_app(mixed())
    talk(app, "t", 4)
    before = past(app, "t")

    def work():
        retention._BATCH = 9
        return prune(Database(engines.parse(db), 10), keep_checkpoints=3)

    lengths = set()
    while not Process(work, lambda point: point == "prune.committed" and die()).outcome()[0]:
        left = past(app, "t")
        assert left[:3] == before[:3]
        assert all(checkpoint in before for checkpoint in left)
        lengths.add(len(left))

    assert len(lengths) > 3
    assert past(app, "t") == before[:3]
    left = rows(store)
    store.write(lambda tx: tx.execute(schema.threads.update().values(pruned_at=0)))
    assert (prune(store, keep_checkpoints=3), rows(store)) == (retention.Removed(), left)


@pytest.mark.parametrize("rule", [{"keep_checkpoints": 1}, {"keep_threads": DAY}], ids=["count", "age"])
def test_a_run_that_begins_between_two_batches_stops_the_work(make_app, store, hooks, monkeypatch, rule):
    app = make_app(pipeline(("ask", lambda state: {"log": [interrupt("?") if state["log"][-1] == "ask" else "."]})))
    for _ in range(4):
        app.start({"log": ["x" * 200]}, thread="t")
    age(store, 2 * DAY)
    monkeypatch.setattr(retention, "_BATCH", 2)
    seen = []

    def begin(point):
        if point == "prune.committed" and not seen:
            seen.extend([app.start({"log": ["ask"]}, thread="t"), rows(store)])

    hooks.append(begin)
    assert prune(store, **rule) == retention.Removed()

    assert rows(store) == seen[1]
    assert app.answer(seen[0].questions[0].id, "yes").output["log"] == [*["x" * 200, "."] * 4, "ask", "yes"]


def test_a_fork_or_a_reader_is_not_left_with_what_has_just_been_pruned(make_app, store, monkeypatch):
    app, edit = make_app(mixed()), state_edit.edit
    talk(app, "t", 3)
    thread = store.read(lambda tx: runs.find_thread(tx, "default", "t"))
    saver = Saver(lambda _: Draft(store, thread.id))
    *_, old, _ = saver.list({"configurable": {"thread_id": "t", "checkpoint_ns": ""}}, limit=9)

    async def edit_and_then_prune(*arguments, **options):
        done = await edit(*arguments, **options)
        prune(store, keep_checkpoints=6)
        return done

    monkeypatch.setattr(state_edit, "edit", edit_and_then_prune)
    with pytest.raises(Conflict):
        app.fork("t", old.checkpoint["id"])
    with pytest.raises(Conflict, match="pruned while"):
        saver.get_delta_channel_history(config=old.config, channels=["often"])

    listed = Saver._rows

    def list_and_then_prune(*arguments):
        found = list(listed(*arguments))
        prune(store, keep_checkpoints=1)
        return iter(found)

    expected = past(app, "t")[:1]
    monkeypatch.setattr(Saver, "_rows", list_and_then_prune)
    assert past(app, "t") == expected


def desk(service):
    def lose_the_reply():
        raise TimeoutError

    refund, doubtful = make_refund(service), make_refund(service, name="doubtful", then=lose_the_reply)
    steps = {"pay": lambda: refund("A1", 50), "lose": lambda: doubtful("B2", 50), "ask": lambda: interrupt("?")}
    return pipeline(("act", lambda state: {"log": [steps.get(state["log"][-1], str)()]}))


def test_the_sweep_spares_what_is_unfinished_and_a_key_outlives_its_thread(
    make_app, store, service, monkeypatch, caplog
):
    plain = make_app(desk(service))
    names = ("pay", "lose", "ask", "queued", "held", "cron", "fresh")
    for name in names:
        plain.start({"log": ["hello"]}, thread=name)
    paid, lost, asked = (plain.start({"log": [name]}, thread=name, request_id=name) for name in names[:3])
    plain.cancel(lost.id)
    held = store.read(lambda tx: runs.find_thread(tx, "default", "held"))
    scheduled = store.read(lambda tx: runs.find_thread(tx, "default", "cron"))
    request = runs.Request(LOCAL, "held", "graph", None, "", b"", b"")
    opening = held_requests.NewSdkRun("local", {"webhook": None})
    store.write(lambda tx: held_requests.hold(tx, tx.lock(held.id), request, opening, 99 * DAY))
    cron = {"id": "c", "tenant": "default", "assistant_id": "a", "creator": "local", "schedule": "0 0 1 1 *"}
    cron |= {"caller": {}, "payload": {}, "metadata": {}, "enabled": True, "next_at": 4e9}
    store.write(lambda tx: crons.create(tx, **cron, thread_id=scheduled.id))
    age(store, 2 * DAY)
    plain.recover()
    plain.start({"log": ["hello"]}, thread="fresh")
    plain.start({"log": ["hello"]}, thread="queued", wait=False)
    before = {name: len(plain.history(name)) for name in names}  # Nothing is on by default.

    monkeypatch.setenv("COUNTERFOIL_KEEP_THREADS", "1d")
    monkeypatch.setenv("COUNTERFOIL_KEEP_CHECKPOINTS", "2")
    monkeypatch.setattr(retention, "_SWEEP_SECONDS", 60)
    sweeper = make_app({})
    assert prune(store, dry_run=True, keep_threads=DAY).deleted_threads == 1
    sweeper.recover()
    assert "Could not prune" not in caplog.text

    assert {name: len(plain.history(name)) for name in names[1:]} | {"pay": 6} == before | {"cron": 2, "fresh": 2}
    with pytest.raises(NotFound):
        plain.history("pay")
    assert plain.start({"log": ["pay"]}, thread="pay", request_id="pay").id == paid.id
    assert plain.start({"log": ["pay"]}, thread="pay").output["log"] == ["pay", {"number": 1}]
    assert service.count() == 2

    plain.resolve(lost.effects[0].id, Applied({}), by=OPERATOR)
    assert plain.answer(asked.questions[0].id, "yes").status == "succeeded"
    age(store, 100)
    sweeper.recover()
    assert len(plain.history("ask")) == 2
    with pytest.raises(NotFound):
        plain.history("lose")

    monkeypatch.setenv("COUNTERFOIL_KEEP_CHECKPOINTS", "1")
    make_app({}).recover()
    assert len(plain.history("fresh")) == 1
    monkeypatch.setenv("COUNTERFOIL_KEEP_CHECKPOINTS", "0")
    with pytest.raises(InvalidInput, match="COUNTERFOIL_KEEP_CHECKPOINTS"):
        make_app({}).recover()


def test_a_keyless_effect_is_not_sent_again_unasked_and_a_failed_run_is_retried(make_app, store, service):
    mail, calls = make_mail(service), []

    def first(_):
        calls.append("first")

    def flaky(_):
        calls.append("flaky")
        assert calls.count("flaky") != 2

    inner = pipeline(first, flaky)
    app = make_app(pipeline(("inner", inner), ("send", lambda _: {"log": [mail("ann")]})))
    app.start({"log": []}, thread="t")
    failed = app.start({"log": []}, thread="t")
    prune(store, keep_checkpoints=1)

    assert (failed.status, len(app.history("t"))) == ("failed", 2)
    assert app.retry(failed.id).status == "succeeded"
    assert calls == ["first", "flaky", "first", "flaky", "flaky"]

    prune(store, keep_checkpoints=2)
    [approval] = app.fork("t", app.history("t")[1]).approvals
    assert (len(approval.already_sent), service.count()) == (1, 2)


def test_threads_that_need_nothing_cost_a_sweep_nothing(sqlite_db):
    """Counted in the steps of SQLite's own machine."""
    rules = Retention(keep_threads=10 * DAY, keep_checkpoints=5, keep_runs=10 * DAY)
    request = runs.Request(LOCAL, None, "graph", None, "", b"", b"")

    def add(tx, count):
        for number in range(count):
            thread = runs.new_thread(tx, LOCAL, runs.new_id(), ttl=[None, DAY, 2 * DAY][number % 3])
            if number % 3 == 0:  # Long past its time, but live.
                runs.accept(tx, thread, request)
                thread.updated_at -= 20 * DAY

    def cost(store):
        for _ in range(8):
            retention.sweep(store, rules)
        steps = itertools.count()
        connection = store.read(lambda tx: tx.connection.connection.dbapi_connection)
        connection.set_progress_handler(lambda: next(steps) and None, 1)
        retention.sweep(store, rules)
        connection.set_progress_handler(None, 1)
        return next(steps)

    with closing(Database(engines.parse(sqlite_db), 10)) as store:
        store.write(lambda tx: add(tx, 6))
        few = cost(store)
        store.write(lambda tx: add(tx, 600))
        assert 0 < cost(store) == few


def test_the_command(db, make_app, store, tmp_path):
    app, command = make_app(mixed()), Project(tmp_path)
    talk(app, "old", 1, by=Principal("ann", tenant="other"))
    age(store, 3 * DAY)
    talk(app, "long", 2)
    command.env["COUNTERFOIL_DB"], before = db, rows(store)
    counts = {"deleted_threads": 1, "pruned_threads": 1, "pruned_checkpoints": 20}  # Of 22, with its subgraphs.

    command("prune").refuses(2, "Say what to keep")
    command("prune", "--keep-threads", "soon").refuses(2, "--keep-threads cannot be used")
    command("prune", "--keep-threads", "90").refuses(2, "needs a unit")
    command("prune", COUNTERFOIL_KEEP_THREADS="90").refuses(2, "needs a unit")
    dry = command("prune", "--keep-threads", "2d", "--keep-checkpoints", "1", "--dry-run", "--json").json()
    no_runs = dict.fromkeys(("removed_runs", "removed_effects", "removed_events", "needed_runs"), 0)
    assert (dry, rows(store)) == ({**counts, **no_runs, "dry_run": True}, before)

    done = command("prune", "--keep-threads", "2d", COUNTERFOIL_KEEP_CHECKPOINTS="1").exits(0)
    assert [line.rpartition(" ")[2] for line in done.out.splitlines()[1:]] == list(map(str, counts.values()))
    assert len(app.history("long")) == 1
