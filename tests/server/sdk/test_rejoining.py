"""A stream that is cut, by its reader, a kill or a drain, goes on with no gap and no duplicate."""

import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypedDict

import httpx
import pytest
from langgraph.channels import EphemeralValue, UntrackedValue
from langgraph.config import get_stream_writer
from langgraph.graph import START, StateGraph

from counterfoil.engine import notifier
from tests.support.agents import pipeline
from tests.support.effects import finder, make_refund
from tests.support.processes import at, die
from tests.support.service import eventually

EMPTY = {"log": []}
SOON = {"COUNTERFOIL_LEASE": "1"}
MODES = ["values", "updates", "tasks", "checkpoints"]
OPTIONS = {"input": EMPTY, "stream_mode": MODES, "stream_subgraphs": True}


def note(name):
    return name, lambda _: {"log": [name]}


def desk(service, before=lambda: None):
    refund = make_refund(service, key=None, lookup=finder(service))

    def pay(_):
        before()
        refund("A", 5)
        return {"log": ["paid"]}

    return pipeline(note("first"), pay, ("inner", pipeline(note("a"), note("b"), note("c"))), note("last"))


def gist(stream):
    """Without the ids, which differ from run to run."""
    keys = {"tasks": ("name", "input", "result"), "checkpoints": ("values", "next"), "metadata": ()}

    def of(mode, data):
        return [data.get(key) for key in keys[mode]] if mode in keys else data

    return [(it.event.partition(":")[0], json.dumps(of(it.event.partition("|")[0], it.data))) for it in stream]


def start(sdk, **options):
    thread = sdk.threads.create()["thread_id"]
    return thread, sdk.runs.create(thread, "agent", **{**OPTIONS, **options})["run_id"]


def test_a_reader_rejoins_at_every_cut(serve, service):
    def talk(_):
        for number in range(3):
            get_stream_writer()(number)
        service.wait("go")

    sdk = serve(lambda: pipeline(note("first"), talk, note("last"))).sdk()
    thread, run = start(sdk, stream_mode=["values", "updates", "custom"])
    behind = sdk.runs.create(thread, "agent", input=EMPTY)["run_id"]

    pieces = []
    while part := next(sdk.runs.join_stream(thread, run, last_event_id=pieces[-1].id if pieces else None), None):
        assert part not in pieces
        pieces.append(part)
        if part.data == 2:
            service.signal("go")
    later = list(sdk.runs.join_stream(thread, behind))

    assert [it.event for it in pieces] == [
        *("metadata", "values", "updates", "values", "custom", "custom", "custom", "updates", "updates", "values")
    ]
    assert (later[0].data["run_id"], later[-1].data) == (behind, {"log": ["first", "last"] * 2})
    for cut, part in enumerate(pieces, 1):
        assert list(sdk.runs.join_stream(thread, run, last_event_id=part.id)) == pieces[cut:]


def test_what_a_client_is_given_from_memory_is_what_is_on_record(serve):
    def talk(_):
        for burst in (["small"], ["small", "large" * 10_000, "small"], range(200), ["small"]):
            for said in burst:
                get_stream_writer()(said)
            time.sleep(0.05)

    sdk = serve(lambda: pipeline(note("first"), talk, note("last"))).sdk()
    thread = sdk.threads.create()["thread_id"]

    live = list(sdk.runs.stream(thread, "agent", input=EMPTY, stream_mode=["updates", "custom"]))
    output = sdk.runs.wait(thread, "agent", input=EMPTY)

    waited, streamed = (run["run_id"] for run in sdk.runs.list(thread))
    assert (len(live), live) == (209, list(sdk.runs.join_stream(thread, streamed)))
    assert output == sdk.runs.join(thread, waited) == {"log": ["first", "last"] * 2}


def test_a_client_that_waits_is_given_no_value_that_was_not_kept(serve):
    class State(TypedDict):
        order: str
        token: Annotated[str, UntrackedValue(str)]
        hint: Annotated[str, EphemeralValue(str)]

    steps = [("fetch", lambda _: {"token": "secret", "hint": "passing"}), ("finish", lambda _: None)]
    sdk = serve(lambda: StateGraph(State).add_sequence(steps).add_edge(START, "fetch").compile()).sdk()

    assert sdk.runs.wait(None, "agent", input={"order": "A1"}) == {"order": "A1"}


def across_kills(server, point, times, **options):
    """The stream of a run whose server dies at that point in each of its lives, until it has done so that often."""
    server.restart(hooks=[at(point, die)])
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]
    with suppress(httpx.TransportError):  # It may die before it has answered.
        sdk.runs.create(thread, "agent", **{**OPTIONS, **options})
    for left in reversed(range(times)):
        assert server.process.exit_code(30) == -signal.SIGKILL
        server.start(hooks=[at(point, die)] if left else [])
    return list(sdk.runs.join_stream(thread, sdk.runs.list(thread)[0]["run_id"]))


@pytest.mark.parametrize(
    ("db", "point"),
    [
        *(("sqlite", point) for point in ("leg.claimed", "effect.recorded", "leg.stopping")),
        ("postgres", "effect.sent"),
    ],
    indirect=["db"],
)
def test_a_kill_leaves_the_stream_as_it_would_have_been(serve, service, point):
    server = serve(lambda: desk(service), env=SOON)
    expected = gist(server.sdk().runs.join_stream(*start(server.sdk())))

    stream = across_kills(server, point, 1)

    assert gist(stream) == expected
    assert [int(it.id) for it in stream] == list(range(1, len(stream) + 1))
    assert service.count() == 2


@pytest.mark.parametrize("beside", [[], ["events"]])
def test_so_does_a_kill_after_each_commit(serve_on, sqlite_db, beside):
    server = serve_on(sqlite_db, lambda: pipeline(note("first"), ("inner", pipeline(note("a"), note("b")))))
    options = {"durability": "sync", "stream_mode": [*MODES, *beside]}
    expected = gist(server.sdk().runs.join_stream(*start(server.sdk(), **options)))

    stream = gist(across_kills(server, "checkpoint.committed", 7, **options))

    assert [it for it in stream if it[0] != "events"] == [it for it in expected if it[0] != "events"]


@pytest.mark.parametrize(("db", "ending"), [("sqlite", signal.SIGKILL), ("postgres", signal.SIGTERM)], indirect=["db"])
def test_the_sdk_reconnects_by_itself(serve, service, ending):
    def hold():
        service.send("held")
        service.wait("go")

    server = serve(lambda: desk(service, hold), env={**SOON, "COUNTERFOIL_DRAIN": "0.2"})
    sdk, options = server.sdk(), {"input": EMPTY, "on_disconnect": "cancel"}
    reading = sdk.runs.stream(None, "agent", stream_mode=MODES, stream_subgraphs=True, **options)
    stream = [next(reading)]
    with ThreadPoolExecutor(2) as pool, pytest.warns(UserWarning, match="attempting reconnect"):  # noqa: PT031
        rest, waiting = pool.submit(list, reading), pool.submit(sdk.runs.wait, None, "agent", **options)
        eventually(lambda: service.count("held") == 2)
        if ending == signal.SIGTERM:
            assert server.stop() == 0
        server.restart()
        service.signal("go")
        stream += rest.result()
        output = waiting.result()

    assert service.count("refund") == 2
    assert gist(stream) == gist(sdk.runs.join_stream(*start(sdk)))
    assert output == [it.data for it in stream if it.event == "values"][-1]
    assert "Traceback" not in server.log


def resident_bytes(server):
    status = Path(f"/proc/{server.process._process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="It reads a process's memory from /proc.")
def test_readers_who_stop_reading_hold_up_no_run_and_grow_no_buffer(serve_on, sqlite_db, service):
    count, size, readers = 240, 100_000, 12

    def flood(_):
        service.wait("go")
        for _ in range(count):
            get_stream_writer()("x" * size)

    server = serve_on(sqlite_db, lambda: pipeline(flood))
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]
    run = sdk.runs.create(thread, "agent", input=EMPTY, stream_mode="custom")["run_id"]

    def stalled():
        reader = socket.socket()
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", server.port))
        reader.sendall(f"GET /threads/{thread}/runs/{run}/stream HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        assert reader.recv(12) == b"HTTP/1.1 200"
        return reader

    def read_all():
        return sum(it.event == "custom" for it in sdk.runs.join_stream(thread, run))

    early = stalled()
    service.signal("go")
    assert (sdk.runs.join(thread, run), read_all()) == (EMPTY, count)
    before = resident_bytes(server)
    late = [stalled() for _ in range(readers)]
    assert read_all() == count

    assert resident_bytes(server) - before < readers * count * size / 2
    for reader in (early, *late):
        reader.close()


def test_a_waiting_client_is_woken_by_its_runs_end_and_needs_no_poll(serve):
    def build():
        notifier.POLL_SECONDS = 3600
        return pipeline(("nap", lambda _: time.sleep(0.2) or {"log": ["done"]}))

    sdk = serve(build).sdk()
    assert sdk.runs.wait(sdk.threads.create()["thread_id"], "agent", input={"log": []}) == {"log": ["done"]}
