"""Threads, their state and their history."""

import uuid

from conformance.differential.scenarios.streams import HELLO, INPUTS
from conformance.differential.script import Script, scenario


@scenario()
async def threads(s: Script) -> None:
    threads, id = s.threads, str(uuid.uuid4())
    await s.see("create", threads.create(thread_id=id, metadata={"a": 1, "b": {"c": 2}}))
    await s.see("again", threads.create(thread_id=id))
    await s.see("again_quietly", threads.create(thread_id=id, if_exists="do_nothing", metadata={"a": 9}))
    await s.see("with_graph", threads.create(graph_id="plain"))
    await s.see("with_ttl", threads.create(ttl=60))
    await s.see("named", threads.create(thread_id="ticket-1"))
    await s.see("update", threads.update(id, metadata={"b": {"d": 3}, "e": None}))
    await s.see("update_minimal", threads.update(id, metadata={"f": 1}, return_minimal=True))
    await s.see("update_ttl", threads.update(id, metadata={}, ttl=60))
    await s.see("get", threads.get(id))
    await s.see("get_ttl", threads.get(id, include=["ttl"]))
    await s.see("empty_state", threads.get_state(id))
    await s.see("empty_history", threads.get_history(id))
    await s.see("empty_runs", s.runs.list(id))
    await s.see("edit_without_graph", threads.update_state(id, {"log": ["x"]}))
    await s.see("storage", s.sdk.http.get(f"/threads/{id}/storage"))
    await s.see("delete", threads.delete(id))
    await s.see("get_deleted", threads.get(id))


@scenario()
async def missing_thread(s: Script) -> None:
    threads, runs, id = s.threads, s.runs, s.tag
    await s.see("update", threads.update(id, metadata={}))
    await s.see("delete", threads.delete(id))
    await s.see("copy", threads.copy(id))
    await s.see("state", threads.get_state(id))
    await s.see("edit", threads.update_state(id, {}))
    await s.see("history", threads.get_history(id))
    await s.see("runs", runs.list(id))
    await s.see("create_run", runs.create(id, "plain", input={}))
    await s.see("wait", runs.wait(id, "plain", input={}))
    await s.see("stream", runs.stream(id, "plain", input={}))
    await s.see("malformed", threads.get("not-a-uuid"))


@scenario()
async def thread_search(s: Script) -> None:
    threads, mine, ids = s.threads, {"tag": s.tag}, []
    for number, graph in enumerate(("plain", "asking", "failing", None)):
        made = await threads.create(metadata={**mine, "number": number, "nested": {"a": number % 2, "b": 1}})
        ids.append(made["thread_id"])
        if graph:
            await s.runs.wait(ids[-1], graph, input={"log": []}, raise_error=False)
            await s.at_rest(ids[-1])
    brief = {"metadata": mine, "select": ["thread_id", "status"], "sort_by": "created_at", "sort_order": "asc"}
    await s.see("whole", threads.search(metadata=mine, sort_by="created_at", sort_order="desc"))
    await threads.update(ids[0], metadata={"touched": True})
    await s.see("default_order", threads.search(metadata=mine, select=["thread_id"]))
    await s.see("default_direction", threads.search(metadata=mine, select=["thread_id"], sort_by="created_at"))
    await s.see("page", threads.search(**brief, limit=2, offset=1))
    await s.see("by_updated", threads.search(**brief | {"sort_by": "updated_at"}))
    await s.see("by_status", threads.search(**brief, status="interrupted"))
    await s.see("by_ids", threads.search(**brief, ids=ids[:2]))
    await s.see("by_values", threads.search(**brief, ids=ids[:3], values={"log": ["first", "second"]}))
    await s.see("by_nested", threads.search(**brief | {"metadata": {**mine, "nested": {"a": 1}}}))
    await s.see("extract", threads.search(**brief, extract={"last": "values.log[-1]", "n": "metadata.number"}))
    await s.see("select_all", threads.search(**brief | {"select": ["metadata"]}, limit=1))
    await s.see("bad_select", threads.search(select=["nothing"]))
    await s.see("bad_status", threads.search(status="asleep"))
    await s.see("bad_limit", threads.search(limit=0))
    await s.see("count", threads.count(metadata=mine))
    await s.see("count_status", threads.count(metadata=mine, status="error"))
    await s.see("keep_latest", threads.prune(ids[:1], strategy="keep_latest"))
    await s.see("prune", threads.prune([*ids[:2], s.tag]))
    await s.see("left", threads.search(**brief))


@scenario(*[(it,) for it in ("plain", "asking", "asking_inside", "failing", "agent", "functional", "typed", "sending")])
async def state(s: Script, graph: str) -> None:
    thread = await s.thread()
    await s.see("wait", s.runs.wait(thread, graph, input=INPUTS.get(graph, {"log": []}), raise_error=False))
    await s.at_rest(thread)
    await s.see("thread", s.threads.get(thread))
    await s.see("state", s.threads.get_state(thread))
    await s.see("with_subgraphs", s.threads.get_state(thread, subgraphs=True))
    await s.see("history", s.threads.get_history(thread))
    [run] = await s.see("runs", s.runs.list(thread, select=["run_id", "status"]))
    await s.see("join", s.runs.join(thread, run["run_id"]))


@scenario()
async def history(s: Script) -> None:
    threads, thread = s.threads, await s.thread("plain", metadata={"mine": 1}, config={"configurable": {"model": "m"}})
    past = (await s.see("all", threads.get_history(thread)))[1]["checkpoint"]
    await s.see("by_get", s.sdk.http.get(f"/threads/{thread}/history", params={"limit": 1}))
    await s.see("before", threads.get_history(thread, before=past, limit=1))
    await s.see("before_config", threads.get_history(thread, before={"configurable": past}, limit=1))
    await s.see("before_id", threads.get_history(thread, before=past["checkpoint_id"], limit=1))
    await s.see("by_metadata", threads.get_history(thread, metadata={"step": 1}))
    await s.see("select", threads.get_history(thread, select=["values.log", "next"], limit=1))
    await s.see("at_checkpoint", threads.get_state(thread, checkpoint=past))
    await s.see("at_id", threads.get_state(thread, checkpoint_id=past["checkpoint_id"]))
    await s.see("at_nothing", threads.get_state(thread, checkpoint_id=s.tag))
    await s.see("replay", s.runs.wait(thread, "plain", checkpoint=past))
    await s.see("branch", s.runs.wait(thread, "plain", input={"log": ["new"]}, checkpoint_id=past["checkpoint_id"]))
    await s.see("after", s.history(thread, "values", "next", "parent_checkpoint"))
    await s.see("run_at_nothing", s.runs.wait(thread, "plain", checkpoint_id=s.tag, raise_error=False))


@scenario()
async def edit(s: Script) -> None:
    threads, thread = s.threads, await s.thread("plain")
    past = (await threads.get_history(thread))[1]["checkpoint"]
    await s.see("update", threads.update_state(thread, {"log": ["edited"]}))
    await s.see("state", threads.get_state(thread))
    await s.see("as_node", threads.update_state(thread, {"value": 1}, as_node="first"))
    await s.see("thread", threads.get(thread))
    await s.see("go_on", s.runs.wait(thread, "plain"))
    forked = await s.see("in_the_past", threads.update_state(thread, {"log": ["fork"]}, checkpoint=past))
    await s.see("from_fork", s.runs.wait(thread, "plain", checkpoint=forked["checkpoint"]))
    await s.see("no_values", threads.update_state(thread, None))
    await s.see("bad_node", threads.update_state(thread, {"log": []}, as_node="nobody"))
    await s.see("bad_key", threads.update_state(thread, {"nothing": 1}, as_node="second"))
    await s.see("bad_value", threads.update_state(thread, {"log": 1}, as_node="second"))


@scenario()
async def edit_messages(s: Script) -> None:
    thread = await s.thread("agent", HELLO)
    first, *_, last = (await s.threads.get_state(thread))["values"]["messages"]
    await s.see("change", s.threads.update_state(thread, {"messages": [{**first, "content": "Hi"}]}, as_node="tools"))
    removal = {"type": "remove", "id": last["id"], "content": ""}
    await s.see("remove", s.threads.update_state(thread, {"messages": [removal]}, as_node="tools"))
    await s.see("state", s.state(thread))


@scenario()
async def inside_a_subgraph(s: Script) -> None:
    thread = await s.thread("asking_inside")
    inner = (await s.threads.get_state(thread))["tasks"][0]["checkpoint"]
    await s.see("state", s.threads.get_state(thread, checkpoint=inner))
    past = await s.see("history", s.threads.get_history(thread, checkpoint=inner))
    await s.see("update", s.threads.update_state(thread, {"log": ["edited"]}, checkpoint=inner))
    await s.see("resume", s.runs.wait(thread, "asking_inside", command={"resume": "this"}))
    await s.see("run_from", s.runs.wait(thread, "asking_inside", checkpoint=past[1]["checkpoint"], raise_error=False))


@scenario()
async def copy(s: Script) -> None:
    thread = await s.thread("asking")
    await s.at_rest(thread)
    made = (await s.see("copy", s.threads.copy(thread)))["thread_id"]
    await s.see("history", s.history(made))
    await s.see("resume", s.runs.wait(made, "asking", command={"resume": "this"}))
    other = (await s.threads.copy(thread))["thread_id"]
    await s.see("ask_again", s.runs.wait(other, "asking"))
    await s.see("then_resume", s.runs.wait(other, "asking", command={"resume": "this"}))
    await s.see("source", s.state(thread))


@scenario()
async def supersteps(s: Script) -> None:
    steps = [{"updates": [{"values": {"log": [node]}, "as_node": node}]} for node in ("__input__", "first")]
    made = await s.see("create", s.threads.create(graph_id="plain", supersteps=steps[1:]))
    await s.see("go_on", s.runs.wait(made["thread_id"], "plain"))
    await s.see("from_input", s.threads.create(graph_id="plain", supersteps=steps))
    steered = [{"updates": [{"values": None, "command": {"update": {"log": ["x"]}}, "as_node": "first"}]}]
    await s.see("command", s.threads.create(graph_id="plain", supersteps=steered))
