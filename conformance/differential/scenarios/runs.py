"""Runs: starting, resuming, stopping, and what a graph is told of them."""

import asyncio
import json
import re
import uuid

from conformance.differential.scenarios.streams import HELLO
from conformance.differential.script import Script, scenario

EMPTY = {"log": []}
BRIEF = ["run_id", "status"]


@scenario()
async def background(s: Script) -> None:
    runs, thread = s.runs, await s.thread()
    options = {"metadata": {"mine": 1}, "config": {"tags": ["t"], "configurable": {"model": "m"}}, "after_seconds": 1}
    run = (await s.see("create", runs.create(thread, "plain", input=EMPTY, **options)))["run_id"]
    await s.see("join", runs.join(thread, run))
    await s.at_rest(thread)
    await s.see("get", runs.get(thread, run))
    await s.see("thread", s.threads.get(thread))
    await runs.wait(thread, "failing", input=EMPTY, raise_error=False)
    await s.at_rest(thread)
    await s.see("list", runs.list(thread, select=BRIEF))
    await s.see("page", runs.list(thread, limit=1, offset=1, select=BRIEF))
    await s.see("by_status", runs.list(thread, status="error", select=BRIEF))
    await s.see("cancel_ended", runs.cancel(thread, run))
    await s.see("delete", runs.delete(thread, run))
    for name in ("get", "join", "cancel", "delete"):
        await s.see(f"{name}_missing", getattr(runs, name)(thread, run))


@scenario()
async def stateless(s: Script) -> None:
    runs, made = s.runs, []
    await s.see("wait", runs.wait(None, "plain", input=EMPTY, on_run_created=made.append))
    await s.see("stream", runs.stream(None, "plain", input=EMPTY))
    await s.see("interrupted", runs.wait(None, "asking", input=EMPTY))
    await s.see("kept", runs.wait(None, "plain", input=EMPTY, on_completion="keep", on_run_created=made.append))
    await s.see("its_thread", s.threads.get(made[0]["thread_id"]))
    await s.see("kept_state", s.state(made[1]["thread_id"]))
    await s.see("create", runs.create(None, "plain", input=EMPTY, after_seconds=1))
    await s.see("batch", runs.create_batch([{"assistant_id": "plain", "input": EMPTY, "after_seconds": 1}] * 2))
    await s.see("new_thread", runs.wait(s.tag, "plain", input=EMPTY, if_not_exists="create", metadata={"mine": 1}))
    await s.at_rest(s.tag)
    await s.see("made_thread", s.threads.get(s.tag))


BAD_REQUESTS = {
    "no_graph": {"assistant_id": "nothing"},
    "no_assistant": {"assistant_id": str(uuid.UUID(int=1))},
    "strategy": {"multitask_strategy": "panic"},
    "mode": {"stream_mode": "everything"},
    "config": {"config": "text"},
    "breakpoint": {"interrupt_before": ["nobody"]},
    "no_input": {"input": None},
    "text_input": {"input": "text"},
    "unknown_key": {"input": {"nothing": 1}},
    "extra_key": {"input": {"log": [], "nothing": 1}},
    "refused_value": {"input": {"log": 1}},
    "invalid_input": {"assistant_id": "typed", "input": {"question": 1}},
    "os_error": {"assistant_id": "failing", "input": {"value": "os"}},
    "recursion": {"assistant_id": "looping", "config": {"recursion_limit": 3}},
    "unknown_field": {"next_year": True},
    "config_and_context": {"config": {"configurable": {"a": 1}}, "context": {"b": 2}},
    "webhook": {"webhook": "not a URL"},
}


@scenario(*[(name,) for name in BAD_REQUESTS])
async def bad_run(s: Script, name: str) -> None:
    body = {"assistant_id": "plain", "input": EMPTY, **BAD_REQUESTS[name]}
    await s.see("wait", s.sdk.http.post(f"/threads/{await s.thread()}/runs/wait", json=body))


RESUMES = {
    "text": {"command": {"resume": "this"}},
    "object": {"command": {"resume": {"a": [1]}}},
    "false": {"command": {"resume": False}},
    "empty_text": {"command": {"resume": ""}},
    "with_update": {"command": {"resume": "this", "update": {"log": ["updated"]}}},
    "with_input": {"command": {"resume": "this"}, "input": {"log": ["beside"]}},
    "later": {"command": {"resume": "this"}, "after_seconds": 1},
    "strict": {"command": {"resume": "this"}, "strict_resume": True},
    "new_input": {"input": {"log": ["new"]}},
    "nothing": {},
    "update": {"command": {"update": {"log": ["updated"]}}},
    "goto": {"command": {"goto": "last"}},
    "send": {"command": {"goto": {"node": "last", "input": EMPTY}}},
    "end": {"command": {"goto": "__end__"}},
    "wrong_id": {"command": {"resume": {"0" * 32: "this"}}},
}


@scenario(*[(name,) for name in RESUMES])
async def resume(s: Script, name: str) -> None:
    thread = await s.thread("asking")
    await s.see("wait", s.runs.wait(thread, "asking", raise_error=False, **RESUMES[name]))
    await s.at_rest(thread)
    await s.see("state", s.state(thread))
    await s.see("runs", s.runs.list(thread, select=BRIEF))


@scenario()
async def resume_each(s: Script) -> None:
    thread = await s.thread("asking_both")
    a, b = (await s.see("asked", s.state(thread, "interrupts")))["interrupts"]
    await s.see("first", s.runs.wait(thread, "asking_both", command={"resume": {a["id"]: "A"}}))
    await s.see("between", s.state(thread, "values", "next", "tasks", "interrupts"))
    await s.see("second", s.runs.wait(thread, "asking_both", command={"resume": {b["id"]: "B"}}))
    await s.see("stale", s.runs.wait(thread, "asking_both", command={"resume": "again"}))
    other = await s.thread("asking_both")
    await s.see("ambiguous", s.runs.wait(other, "asking_both", command={"resume": "A"}, raise_error=False))


DECISIONS = {
    "approve": {},
    "reject": {"message": "No"},
    "edit": {"edited_action": {"name": "weather", "args": {"city": "Bergen"}}},
}


@scenario(*[(name,) for name in DECISIONS])
async def review(s: Script, decision: str) -> None:
    thread, decisions = await s.thread(), [{"type": decision, **DECISIONS[decision]}]
    await s.see("asked", s.runs.wait(thread, "reviewed", input=HELLO))
    await s.see("decided", s.runs.wait(thread, "reviewed", command={"resume": {"decisions": decisions}}))


@scenario(("interrupt_before",), ("interrupt_after",))
async def breakpoints(s: Script, when: str) -> None:
    thread = await s.thread()
    await s.see("stopped", s.runs.wait(thread, "plain", input=EMPTY, **{when: ["first"]}))
    await s.at_rest(thread)
    await s.see("thread", s.threads.search(ids=[thread], select=["status", "interrupts"]))
    await s.see("state", s.state(thread, "next", "tasks", "interrupts"))
    await s.see("runs", s.runs.list(thread, select=BRIEF))
    await s.see("go_on", s.runs.wait(thread, "plain"))


@scenario(("sync",), ("async",), ("exit",))
async def durability(s: Script, mode: str) -> None:
    await s.see("history", s.history(await s.thread("plain", durability=mode), "next"))


@scenario(("reject",), ("enqueue",), ("interrupt",), ("rollback",))
async def multitask(s: Script, strategy: str) -> None:
    thread = await s.thread()
    _, release = await s.hold(thread)

    async def start() -> str:
        return (await s.runs.create(thread, "held", input={"value": None}, multitask_strategy=strategy))["run_id"]

    second = await s.see("second", start())
    if strategy in ("reject", "enqueue"):
        await s.see("meanwhile", s.runs.list(thread, select=BRIEF))
        release()
    if second:
        await s.see("join", s.runs.join(thread, second))
    await s.at_rest(thread)
    await s.see("runs", s.runs.list(thread, select=BRIEF))


@scenario(("interrupt",), ("rollback",), ("many",))
async def cancel(s: Script, action: str) -> None:
    thread = await s.thread()
    run, _ = await s.hold(thread)
    if action == "many":
        await s.see("cancel", s.runs.cancel_many(thread_id=thread, run_ids=[run]))
    else:
        await s.see("cancel", s.runs.cancel(thread, run, action=action, wait=action == "interrupt"))
    if action == "rollback":  # The peer's thread stays busy for good.
        await s.until(lambda runs: not runs, s.runs.list, thread)
    else:
        await s.at_rest(thread)
        await s.see("thread", s.threads.search(ids=[thread], select=["status", "values"]))
        await s.see("join", s.runs.join(thread, run))
    await s.see("runs", s.runs.list(thread, select=BRIEF))
    await s.see("state", s.state(thread))


@scenario(alone=True)
async def cancel_by_status(s: Script) -> None:
    thread = await s.thread()
    await s.runs.create(thread, "plain", input=EMPTY, after_seconds=600)
    await s.see("cancel", s.runs.cancel_many(status="pending"))
    await s.see("runs", s.runs.list(thread, select=BRIEF))
    await s.see("neither", s.runs.cancel_many())


@scenario()
async def while_running(s: Script) -> None:
    thread = await s.thread()
    run, release = await s.hold(thread)
    await s.see("thread", s.threads.search(ids=[thread], select=["status"]))
    await s.see("state", s.state(thread))
    await s.see("edit", s.threads.update_state(thread, {"log": ["edited"]}))
    await s.see("copy", s.threads.copy(thread))
    await s.see("delete_run", s.runs.delete(thread, run))
    release()


@scenario()
async def repeated_request(s: Script) -> None:
    thread = await s.thread()
    for step in ("first", "again"):
        await s.see(step, s.runs.wait(thread, "plain", input=EMPTY, headers={"Idempotency-Key": s.tag}))


@scenario(("plain",), ("asking",), ("failing",))
async def webhook(s: Script, graph: str) -> None:
    received = asyncio.get_running_loop().create_future()

    async def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        [length] = re.findall(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
        received.set_result(json.loads(await reader.readexactly(int(length))))
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(receive, "127.0.0.1", 0) as receiver:
        url = f"http://127.0.0.1:{receiver.sockets[0].getsockname()[1]}/done"
        await s.runs.create(await s.thread(), graph, input=EMPTY, webhook=url)
        await s.see("sent", received)


SETTINGS = {
    "none": {},
    "context": {"context": {"colour": "red"}},
    "unknown_context": {"context": {"colour": "red", "other": 1}},
    "configurable": {"config": {"configurable": {"colour": "red", "model": "m"}, "tags": ["t"], "recursion_limit": 9}},
    "metadata": {"metadata": {"mine": 1}, "config": {"metadata": {"theirs": 2}}},
    "headers": {"headers": {"x-region": "north", "x-other": "unlisted"}},
}


@scenario(*[(name,) for name in SETTINGS])
async def settings(s: Script, name: str) -> None:
    thread = (await s.threads.create(metadata={"of_thread": 1}))["thread_id"]
    await s.see("seen", s.runs.wait(thread, "looking", input=EMPTY, **SETTINGS[name]))
    await s.see("next_run", s.runs.wait(thread, "looking", input=EMPTY))


@scenario()
async def factory(s: Script) -> None:
    thread = await s.thread()
    await s.see("wait", s.runs.wait(thread, "factory", input=EMPTY, config={"configurable": {"node": "chosen"}}))
    await s.see("history", s.history(thread, "values"))
