"""The checkpointer, alone on real leases and under an app."""

import operator
import pickle
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Annotated, TypedDict

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import BASE_CAPABILITIES
from langgraph.graph import MessagesState
from langgraph.types import Command, Send, interrupt
from sqlalchemy import func, select

from counterfoil import App, InvalidInput
from counterfoil.core.errors import LeaseLost
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.checkpoint.saver import Saver
from counterfoil.graph.loading.loaded_graph import address
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.runs import runs, stops
from counterfoil.store.runs.heartbeat import Heartbeat
from counterfoil.store.runs.journal import Draft, Journal
from counterfoil.store.state import checkpoints
from tests.support.agents import ALICE, pipeline
from tests.support.effects import make_mail
from tests.support.service import eventually
from tests.support.versions import needs


@pytest.fixture
def database(db):
    database = Database(engines.parse(db), 30)
    yield database
    database.close()


@pytest.fixture
def journal_of(database):
    """Gives each thread name an accepted run, claimed, and that lease's journal."""
    keeper = Heartbeat(database, 30)

    def claim(tx, name):
        thread = runs.open_thread(tx, ALICE, name)
        run = runs.accept(tx, thread, runs.Request(ALICE, name, "default", None, "", None, b""))
        return thread, runs.claim(tx, run, keeper.owner).id

    with ExitStack() as leases:
        yield cache(lambda name: leases.enter_context(keeper.journal(*database.write(lambda tx: claim(tx, name)))))
    keeper.close()


def reader(database, thread):
    found = database.read(lambda tx: runs.find_thread(tx, "default", thread))
    return Saver(lambda _: Draft(database, found.id))


def put(saver, parent, items):
    version = uuid.uuid4().int % 2**31
    checkpoint = {**empty_checkpoint(), "channel_values": {"items": items}, "channel_versions": {"items": version}}
    return saver.put(parent, checkpoint, {}, {"items": version})


def items_at(saver, config):
    return saver.get_tuple(config).checkpoint["channel_values"]["items"]


def stored_bytes(database, *columns):
    return sum(database.read(lambda tx, c=c: tx.first(select(func.sum(func.length(c)))))[0] or 0 for c in columns)


def text(number, size=1000):
    return f"{number:0{size}}"


async def test_it_passes_the_conformance_suite(journal_of):
    @checkpointer_test(name="counterfoil")
    async def saver():
        yield Saver(journal_of)

    report = await validate(saver)

    for capability in BASE_CAPABILITIES:
        result = report.results[capability.value]
        assert (result.detected, result.failures, result.tests_skipped) == (True, [], 0), capability
        assert result.tests_passed > 0


def test_a_saver_whose_lease_is_gone_stores_nothing(database, journal_of):
    saver = Saver(journal_of, wait_for_commit=True)
    first = put(saver, address("t"), ["kept"])
    database.write(lambda tx: stops.cancel_if_live(tx, runs.get(tx, journal_of("t").run_id), ALICE))

    with pytest.raises(LeaseLost):
        put(saver, first, ["lost"])

    assert items_at(reader(database, "t"), address("t")) == ["kept"]


class TestLists:
    @pytest.mark.parametrize(
        ("change", "items_written"),
        [
            pytest.param(lambda items: items.append({"text": text(99)}), 1, id="append"),
            pytest.param(lambda items: items[-2].update(text=text(99)), 1, id="edit in place"),
            pytest.param(lambda items: items.pop(-3), 0, id="remove"),
            pytest.param(lambda items: items.pop(), 0, id="shorten"),
            pytest.param(lambda items: None, 0, id="leave"),
        ],
    )
    def test_only_new_items_are_written(self, database, journal_of, change, items_written):
        saver, items = Saver(journal_of, wait_for_commit=True), [{"text": text(n)} for n in range(20)]
        first = put(saver, address("t"), items)
        before = stored_bytes(database, schema.blobs.c.data)

        change(items)
        second = put(saver, first, items)

        assert (stored_bytes(database, schema.blobs.c.data) - before) // 1000 == items_written
        assert items_at(Saver(journal_of), second) == items
        assert items_at(Saver(journal_of), first) == [{"text": text(n)} for n in range(20)]

    def test_branches_do_not_disturb_each_other(self, journal_of):
        saver, trunk = Saver(journal_of), [text(0), text(1)]
        base = put(saver, address("t"), trunk)

        left, right = (put(saver, base, [*trunk, text(n)]) for n in (2, 3))

        found = [items_at(Saver(journal_of), config) for config in (base, left, right)]
        assert found == [trunk, [*trunk, text(2)], [*trunk, text(3)]]

    def test_a_full_copy_now_and_then_bounds_what_a_read_fetches(self, database, journal_of):
        config, blobs = address("t"), schema.blobs.c
        for number in range(100):
            saver = Saver(journal_of)  # As each new leg does, so the count has to survive a read.
            saver.get_tuple(config)
            config = put(saver, config, [text(0), text(number)])

        assert items_at(saver, config) == [text(0), text(99)]
        chains = database.read(lambda tx: tx.all(select(func.sum(func.length(blobs.data))).group_by(blobs.chain)))
        assert 1 < len(chains) < 10
        assert max(size for (size,) in chains) < 25_000

    item = st.one_of(st.integers(0, 5).map(lambda n: text(n, 100)), st.sampled_from([None, 1, True, 1.0, [], b"x"]))
    step = st.tuples(st.integers(0, 20), st.integers(0, 8), st.lists(item, max_size=4), st.booleans())

    @seed(1)
    @settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(step, min_size=1, max_size=12))
    def test_any_tree_of_changes_reads_back(self, journal_of, steps):
        saver, written = Saver(journal_of), [(address("t", uuid.uuid4().hex), [])]
        for back, keep, added, is_new_leg in steps:
            parent, items = written[-1 - back % len(written)]
            if is_new_leg:
                saver = Saver(journal_of)
                saver.get_tuple(parent)
            written.append((put(saver, parent, items[:keep] + added), items[:keep] + added))

        for config, items in written[1:]:
            assert repr(items_at(Saver(journal_of), config)) == repr(items)


def test_a_thread_grows_with_its_text_and_not_with_its_square(database, make_app):
    app = make_app(pipeline(("reply", lambda _: {"messages": [AIMessage(text(0))]}), state=MessagesState))
    sizes = []
    for _ in range(2):
        for _ in range(15):
            run = app.start({"messages": [("user", text(1))]}, thread="t")
        sizes.append(stored_bytes(database, schema.blobs.c.data, schema.writes.c.value, schema.checkpoints.c.body))

    assert len(run.output["messages"]) == 60
    assert sizes[1] < 2.1 * sizes[0]
    assert sizes[1] < 6 * 60 * 1000


def extend(log, batches):
    return [*(log or []), *(line for batch in batches for line in batch)]


@pytest.mark.parametrize("snapshot_frequency", [3, 100])
def test_a_delta_channel_holds_across_pauses_and_forks(database, make_app, snapshot_frequency):
    class State(TypedDict):
        log: Annotated[list, DeltaChannel(extend, snapshot_frequency=snapshot_frequency)]

    nodes = ("a", lambda _: {"log": ["a"]}), ("ask", lambda _: {"log": [interrupt("?")]})
    app = make_app(pipeline(*nodes, state=State))
    for turn in "12":
        run = app.answer(app.start({"log": [turn]}, thread="t").questions[0].id, "yes")
    assert run.output == {"log": ["1", "a", "yes", "2", "a", "yes"]}

    first_pause = [point for point in app.history("t") if point.next == ("ask",)][-1]
    forked = app.answer(app.fork("t", first_pause).questions[0].id, "no")
    edited = app.answer(app.fork("t", first_pause, update={"log": ["edit"]}).questions[0].id, "maybe")

    assert app.run(forked.id).output == {"log": ["1", "a", "no"]}
    assert app.run(edited.id).output == {"log": ["1", "a", "edit", "maybe"]}
    assert app.run(run.id).output == run.output
    saver = reader(database, "t")
    for found in saver.list(address("t")):
        asked = {"config": found.config, "channels": ["log", "absent"]}
        assert saver.get_delta_channel_history(**asked) == BaseCheckpointSaver.get_delta_channel_history(saver, **asked)


def test_a_clock_that_jumps_back_does_not_reorder_a_thread(make_app, monkeypatch):
    app = make_app(pipeline(("note", lambda _: {"log": ["noted"]})))
    app.start({"log": [1]}, thread="t")
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() - 3600 * 10**9)
    monkeypatch.setattr("langgraph.checkpoint.base.id._last_v6_timestamp", None)  # As on another machine.

    app.start({"log": [2]}, thread="t")
    run = app.start({"log": [3]}, thread="t")

    history = app.history("t")
    assert history[0].id < history[-1].id, "the ids did not follow the clock, so this shows nothing"
    assert [point.step for point in history] == list(range(7, -2, -1))
    assert run.output == {"log": [1, "noted", 2, "noted", 3, "noted"]}


def test_a_hold_that_is_never_released_does_not_leave_steps_to_the_heartbeat(journal_of, monkeypatch):
    monkeypatch.setattr(Journal, "renew", lambda _: None)
    journal = journal_of("blocked")

    journal.hold()  # As when the next node blocks the event loop.
    put(Saver(lambda _: journal), address("blocked"), ["saved"])

    eventually(lambda: not journal.pending)


@pytest.mark.parametrize(
    "artifact", [None, {"rows": [1, 2.5, b"3"]}, {1: 2}, {1}, Decimal("1.10"), date(2026, 1, 2), uuid.UUID(int=1)]
)
def test_a_message_comes_back_as_it_went_in(artifact):
    messages = [AIMessage("Looking.", mood="calm"), ToolMessage("Found.", tool_call_id="1", artifact=artifact)]

    assert repr(CODEC.unpack(CODEC.dump(messages, "The state"))) == repr(messages)


@pytest.mark.parametrize("argument", [None, b"1", {"when": date(2026, 1, 2)}, [AIMessage("Go.")], [Send("other", 1)]])
def test_a_send_comes_back_as_it_went_in(argument):
    sends = [Send("branch", argument), Send("branch", argument, timeout=5)]

    assert repr(CODEC.unpack(CODEC.dump(sends, "The state"))) == repr(sends)


def test_a_private_attribute_of_a_message_is_not_stored():
    message = AIMessage("Done.")
    message._token = "secret"

    assert b"secret" not in CODEC.dump([message], "The state")


def test_a_pickle_in_the_database_is_never_loaded():
    with pytest.raises(NotImplementedError, match="pickle"):
        CODEC.unpack(b"pickle:" + pickle.dumps("harmless"))


STRICT = """
import sys
from dataclasses import dataclass
from typing import TypedDict
from langgraph.graph import StateGraph
from langgraph.types import Send, interrupt
from pydantic import BaseModel
from counterfoil import App

class Order(BaseModel):
    id: str

@dataclass
class Undeclared:
    id: str

class State(TypedDict):
    order: Order
    anything: object
    answer: Order

def graph(**options):
    builder = StateGraph(State).add_node("put", lambda state: {"anything": Undeclared(state["order"].id)})
    builder.add_node("ask", lambda state: {"answer": interrupt("?")})
    return App(builder.set_entry_point("put").add_edge("put", "ask"), sys.argv[1], **options)

with graph(version=1) as app:
    run = app.start({"order": Order(id="A1")})
    assert run.status == "waiting", run.error
with graph(version=2, migrations={1: lambda state: state}) as app:
    output = app.run(app.answer(run.questions[0].id, Order(id="A2")).id).output
print(*(type(output[key]).__name__ for key in State.__annotations__))
"""


def test_strict_msgpack_revives_the_types_of_the_state_and_no_others(sqlite_db, monkeypatch):
    monkeypatch.setenv("LANGGRAPH_STRICT_MSGPACK", "true")  # Read when LangGraph is imported.

    done = subprocess.run([sys.executable, "-c", STRICT, sqlite_db], capture_output=True, text=True, check=False)

    assert done.stdout.split() == ["Order", "dict", "Order"], done.stderr


@pytest.mark.parametrize(("durability", "committed"), [("sync", [2, 3]), ("async", [0, 0])])
def test_with_sync_durability_each_step_waits_for_its_commit(database, make_app, monkeypatch, durability, committed):
    monkeypatch.setattr("counterfoil.store.runs.heartbeat._LINGER", 60)
    monkeypatch.setattr("counterfoil.store.runs.heartbeat._LONGEST_LINGER", 60)
    monkeypatch.setattr("counterfoil.store.runs.heartbeat._LONGEST_BEAT", 60)

    def count(_):
        return {"log": [len(database.read(lambda tx: checkpoints.page(tx, 1, "", None, 100)))]}

    run = make_app(pipeline(("a", count), ("b", count)), lease=240).start({"log": []}, durability=durability)

    assert run.output == {"log": committed}


class TestAValueThatCannotBeStored:
    @pytest.mark.parametrize("value", [threading.Lock(), 2**70], ids=["lock", "huge number"])
    def test_fails_the_run_with_one_clear_error_before_any_effect(self, make_app, service, value):
        mail = make_mail(service)
        app = make_app(pipeline(("connect", lambda _: {"log": [value]}), ("send", lambda _: {"log": [mail("ann")]})))

        run = app.start({"log": ["begun"]})

        assert (run.status, run.error.code, service.count()) == ("failed", "unstorable", 0)
        assert "'log' cannot be stored" in run.error.message
        assert run.output == {"log": ["begun"]}

    def test_made_by_a_reducer(self, make_app, service):
        class State(TypedDict):
            client: Annotated[object, lambda old, new: threading.Lock()]
            log: Annotated[list, operator.add]

        mail = make_mail(service)
        nodes = ("connect", lambda _: {"client": 1}), ("send", lambda _: {"log": [mail("ann")]})

        run = make_app(pipeline(*nodes, state=State)).start({"client": 0})

        assert (run.status, run.error.code, service.count()) == ("failed", "unstorable", 0)
        assert "'client' cannot be stored" in run.error.message

    def test_as_a_question(self, make_app):
        run = make_app(pipeline(("ask", lambda _: interrupt(threading.Lock())))).start({"log": []})

        assert (run.status, run.error.code, run.questions) == ("failed", "unstorable", [])
        assert run.error.message.startswith("The question cannot be stored")


def test_an_error_that_cannot_be_stored_is_still_the_one_reported(make_app):
    def fail(_):
        raise RuntimeError(threading.Lock())

    assert make_app(pipeline(fail)).start({"log": []}).error.message.startswith("RuntimeError")


@pytest.mark.parametrize("name", ["billing\0", "billing\ud800"], ids=["NUL", "surrogate"])
def test_a_jump_to_a_name_that_cannot_be_stored_fails_its_run_at_once(make_app, caplog, name):
    caplog.set_level("ERROR", "langgraph")  # Its warning has the name as it is, which xdist cannot pass on.

    run = make_app(pipeline(("route", lambda _: Command(goto=name)))).start({"log": []})

    assert run.status == "failed"
    assert f"The name {name!r} has a NUL or a lone surrogate" in run.error.message


def transcribed():
    from langgraph.channels.transcript import TranscriptChannel

    class Transcribed(TypedDict):
        messages: Annotated[list, TranscriptChannel(list)]

    return pipeline(("reply", lambda _: {}), state=Transcribed)


@needs("langgraph>=1.3.2")
class TestTranscriptChannel:
    @pytest.mark.parametrize("nested", [False, True])
    def test_is_refused_when_the_app_is_made(self, sqlite_db, nested):
        graph = transcribed()

        with pytest.raises(InvalidInput, match=r"'messages'.*TranscriptChannel.*add_messages"):
            App(pipeline(("child", graph), state=MessagesState) if nested else graph, sqlite_db)

    def test_in_a_graph_built_at_run_time_fails_the_run(self, make_app):
        def build_and_run(_):
            transcribed().invoke({"messages": [("user", "Hello")]})

        run = make_app(pipeline(build_and_run)).start({"log": []})

        assert (run.status, run.error.code) == ("failed", "unsupported_channel")


def test_secrets_in_configurable_stay_out_of_checkpoint_metadata(make_app):
    seen = []

    def look(state, config):
        saver = config["configurable"]["__pregel_checkpointer"]
        seen.extend(found.metadata for found in saver.list({"configurable": {"thread_id": "t"}}))

    app = make_app(pipeline(("first", lambda state: None), look))
    given = {"Authorization": "s", "x-api-key": "s", "cookie": "s", "author": "ann"}
    app.start({"log": []}, thread="t", config={"configurable": given}, durability="sync")
    assert seen
    assert all(metadata.keys() & given.keys() == {"author"} for metadata in seen)
