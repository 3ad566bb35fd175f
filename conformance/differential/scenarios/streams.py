"""Every stream mode, rejoining, and odd values."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from itertools import product
from typing import Any

from langgraph_sdk.schema import StreamPart

from conformance.differential.script import Script, scenario

MODES = (
    "values",
    "updates",
    "messages",
    "messages-tuple",
    "custom",
    "tasks",
    "checkpoints",
    "debug",
    "events",
    "tools",
)
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
INPUTS = {"agent": HELLO, "team": HELLO, "functional": {"value": 2}, "typed": {"question": "why"}}
STORABLE = ("bytes", "numbers", "not_numbers", "collections", "times", "durations", "names", "addresses", "keys")
STORABLE += ("models", "text", "surrogate", "nul", "errors")


@scenario(
    *product(("team", "nested", "asking_inside"), MODES, ("flat", "subgraphs")),
    *product(("agent",), ("messages", "messages-tuple", "tools", "updates+messages-tuple+values"), ("flat",)),
    *product(("failing", "sending", "functional", "typed", "asking"), ("values", "updates", "debug"), ("flat",)),
    ("asking", "values+updates", "flat"),
    ("plain", "events+updates+custom", "flat"),
    ("plain", "lifecycle", "flat"),
)
async def stream(s: Script, graph: str, modes: str, depth: str) -> None:
    thread = await s.thread()
    options = {"stream_mode": modes.split("+"), "stream_subgraphs": depth == "subgraphs"}
    await s.see("parts", s.runs.stream(thread, graph, input=INPUTS.get(graph, {"log": []}), **options))
    if graph.startswith("asking"):
        await s.see("resumed", s.runs.stream(thread, graph, command={"resume": "this"}, **options))


@scenario(("values",), ("updates",))
async def stream_to_breakpoint(s: Script, mode: str) -> None:
    thread = await s.thread()
    await s.see("parts", s.runs.stream(thread, "plain", input={}, stream_mode=mode, interrupt_before=["second"]))
    await s.see("resumed", s.runs.stream(thread, "plain", stream_mode=mode))


@scenario()
async def rejoin(s: Script) -> None:
    thread, modes = await s.thread(), ["values", "updates"]
    run, release = await s.hold(thread, stream_mode=modes, stream_resumable=True)
    parts = s.runs.join_stream(thread, run, last_event_id="-1")
    first = [await anext(parts), await anext(parts)]
    release()
    await s.see("rest", parts)
    await s.runs.join(thread, run)
    await s.see("from_start", s.runs.join_stream(thread, run, last_event_id="-1"))
    await s.see("from_id", s.runs.join_stream(thread, run, last_event_id=first[-1].id))
    await s.see("one_mode", s.runs.join_stream(thread, run, last_event_id="-1", stream_mode="updates"))
    await s.see("ended", s.runs.join_stream(thread, run))
    await s.see("no_run", s.runs.join_stream(thread, s.tag))


def _join(s: Script, thread: str, mode: str) -> Awaitable[AsyncIterator[StreamPart]]:
    """The peer reads the mode under another name than the one that the SDK sends."""
    return s.threads.join_stream(thread, stream_mode=mode, params={"stream_modes": mode})


@scenario(("run_modes",), ("lifecycle",))
async def thread_stream(s: Script, mode: str) -> None:
    thread = await s.thread()

    async def one_run() -> AsyncIterator[StreamPart]:
        async for part in await _join(s, thread, mode):
            yield part
            if part.data.get("status") == "run_done":
                return

    reading = asyncio.create_task(s.see("parts", one_run()))
    await s.opened()
    await s.runs.create(thread, "plain", input={"log": []}, stream_mode="updates", after_seconds=1)
    await reading


@scenario()
async def state_updates(s: Script) -> None:
    thread = await s.thread("plain")
    await s.at_rest(thread)

    async def first_state() -> list[Any]:
        part = await anext(await _join(s, thread, "state_update"))
        return [part.event, sorted(part.data["state"]), part.data["state"]["values"]]

    reading = asyncio.create_task(s.see("first", first_state()))
    while not (await asyncio.wait([reading], timeout=0.5))[0]:  # An edit from before the stream began is not sent.
        await s.threads.update_state(thread, {"value": 1}, as_node="second")
    await reading


@scenario(
    *product(STORABLE, ("state", "interrupt", "store")),
    *product((*STORABLE, "long_integer", "steering", "opaque"), ("custom",)),
)
async def odd(s: Script, kind: str, place: str) -> None:
    thread = await s.thread()
    modes = "custom" if place == "custom" else "updates"
    await s.see("parts", s.runs.stream(thread, "odd", input={"value": [kind, place]}, stream_mode=modes))
    if place == "store":
        await s.see("item", s.sdk.store.get_item(["odd"], kind))
    elif place != "custom":
        await s.at_rest(thread)
        await s.see("state", s.state(thread, "values", "interrupts"))
        await s.see("thread", s.threads.search(ids=[thread], select=["values", "interrupts"]))
