"""Assistants, crons, the store, and the routes that the SDK has no method for."""

from datetime import UTC, datetime
from typing import Any

from conformance.differential.script import Script, scenario

EMPTY = {"log": []}


@scenario()
async def assistants(s: Script) -> None:
    assistants, mine, id = s.sdk.assistants, {"tag": s.tag}, s.tag
    details = {"name": "First", "description": "One", "metadata": mine, "context": {"colour": "red"}}
    await s.see("create", assistants.create("looking", assistant_id=id, **details))
    await s.see("again", assistants.create("looking", assistant_id=id))
    await s.see("again_quietly", assistants.create("looking", assistant_id=id, if_exists="do_nothing"))
    await s.see("configured", assistants.create("plain", {"configurable": {"a": 1}, "tags": ["t"]}, metadata=mine))
    await s.see("no_graph", assistants.create("nothing"))
    await s.see("run", s.runs.wait(None, id, input=EMPTY))
    await s.see("run_overriding", s.runs.wait(None, id, input=EMPTY, context={"size": 2}))
    await s.see("update", assistants.update(id, context={"size": 1}, metadata={"more": 1}, name="Second"))
    await s.see("update_config", assistants.update(id, config={"configurable": {"colour": "blue"}}))
    await s.see("versions", assistants.get_versions(id))
    await s.see("versions_page", assistants.get_versions(id, metadata={"more": 1}, limit=1, offset=1))
    await s.see("set_latest", assistants.set_latest(id, 1))
    await s.see("no_version", assistants.set_latest(id, 9))
    await s.see("get", assistants.get(id))
    await s.see("search", assistants.search(metadata=mine, select=["name"]))
    await s.see("page", assistants.search(metadata=mine, limit=1, sort_by="name", sort_order="asc", select=["name"]))
    await s.see("by_name", assistants.search(metadata=mine, name="irs", select=["name"], response_format="object"))
    await s.see("of_no_graph", assistants.search(graph_id="nothing"))
    await s.see("count", assistants.count(metadata=mine, graph_id="plain"))
    thread = await s.thread(id)
    await s.see("delete", assistants.delete(id, delete_threads=True))
    await s.see("its_thread", s.threads.get(thread))
    for name in ("get", "delete", "update", "get_versions", "get_graph", "get_schemas"):
        await s.see(f"{name}_missing", getattr(assistants, name)(id))


@scenario(alone=True)
async def own_assistant(s: Script) -> None:
    [own] = await s.see("search", s.sdk.assistants.search(graph_id="sending"))
    await s.see("by_name", s.sdk.assistants.get("sending"))
    await s.see("update", s.sdk.assistants.update(own["assistant_id"], name="Renamed"))
    await s.see("delete", s.sdk.assistants.delete(own["assistant_id"]))


@scenario(*[(it,) for it in ("nested", "agent", "typed", "looking", "functional", "factory")])
async def describe(s: Script, graph: str) -> None:
    assistants = s.sdk.assistants
    id = (await assistants.create(graph))["assistant_id"]
    await s.see("graph", assistants.get_graph(id))
    await s.see("xray", assistants.get_graph(id, xray=True))
    await s.see("schemas", assistants.get_schemas(id))
    await s.see("subgraphs", assistants.get_subgraphs(id, recurse=True))
    await s.see("subgraph", assistants.get_subgraphs(id, namespace="inner"))


@scenario()
async def crons(s: Script) -> None:
    crons, thread, mine = s.sdk.crons, await s.thread(), {"tag": s.tag}
    end = datetime(2999, 1, 1, tzinfo=UTC)
    options: dict[str, Any] = {"schedule": "0 9 29 2 *", "input": EMPTY, "metadata": mine}
    id = (await s.see("create", crons.create("plain", **options, end_time=end, timezone="Asia/Tokyo")))["cron_id"]
    await s.see("for_thread", crons.create_for_thread(thread, "plain", **options, enabled=False))
    await s.see("get", s.sdk.http.get(f"/runs/crons/{id}"))
    await s.see("update", crons.update(id, schedule="0 8 29 2 *", input={"log": ["new"]}, metadata={"more": 1}))
    await s.see("search", crons.search(metadata=mine))
    await s.see("by_thread", crons.search(thread_id=thread, select=["cron_id", "enabled"]))
    await s.see("page", crons.search(metadata=mine, limit=1, select=["cron_id"]))
    await s.see("count", crons.count(metadata=mine))
    await s.see("bad_schedule", crons.create("plain", schedule="often"))
    await s.see("bad_zone", crons.create("plain", **options, timezone="Nowhere/Land"))
    await s.see("no_graph", crons.create("nothing", **options))
    await s.see("no_thread", crons.create_for_thread(s.tag, "plain", **options))
    await s.see("delete", crons.delete(id))
    await s.see("delete_missing", crons.delete(id))
    await s.see("update_missing", crons.update(id, enabled=False))


@scenario()
async def schedules(s: Script) -> None:
    """Compare the time of day and the weekday of the next run, which do not depend on when this runs."""

    async def next_run(schedule: str) -> str:
        cron = await s.sdk.crons.create("plain", schedule=schedule, input=EMPTY)
        await s.sdk.crons.delete(cron["cron_id"])
        when = datetime.fromisoformat(cron["next_run_date"]).astimezone(UTC)
        return f"{when:%H.%M.%S}" + (f" at the weekend: {when.weekday() > 4}" if "SAT" in schedule else "")

    for schedule in (
        "0 9 * * * 0",
        "0 9 * * * 30",
        "@daily",
        "0 9 ? * *",
        "0 9 * * SAT-SUN",
        "0 9 L * *",
        "61 9 * * *",
    ):
        await s.see(schedule.replace("*", "x"), next_run(schedule))


@scenario()
async def cron_fires(s: Script) -> None:
    thread = await s.thread()
    cron = await s.sdk.crons.create_for_thread(thread, "looking", schedule="* * * * * */2", input=EMPTY)
    *_, first = await s.until(bool, s.runs.list, thread)
    await s.sdk.crons.delete(cron["cron_id"])
    await s.runs.join(thread, first["run_id"])

    async def configurable() -> Any:
        state = await s.until(lambda it: "value" in it["values"], s.state, thread)
        return state["values"]["value"]["configurable"]

    await s.see("configurable", configurable())


@scenario()
async def store(s: Script) -> None:
    store, top = s.sdk.store, s.tag
    await s.see("put", store.put_item([top, "a"], "one", {"n": 1, "kind": "x", "deep": {"k": True}}))
    await store.put_item([top, "a", "b"], "two", {"n": 2, "kind": "x"})
    await store.put_item([top, "c"], "three/é", {"n": 3, "kind": "y"}, index=False)

    async def keys(**options: Any) -> list[str]:
        """No order is promised without a query."""
        return sorted(it["key"] for it in (await store.search_items([top], **options))["items"])

    await s.see("get", store.get_item([top, "c"], "three/é"))
    await s.see("get_missing", store.get_item([top, "a"], "nothing"))
    await s.see("search", store.search_items([top, "a", "b"]))
    await s.see("all", keys())
    await s.see("equal", keys(filter={"kind": "x"}))
    await s.see("nested", keys(filter={"deep": {"k": True}}))
    await s.see("compared", keys(filter={"n": {"$gte": 2, "$ne": 3}}))
    await s.see("past_the_end", keys(offset=3))
    await s.see("namespaces", store.list_namespaces(prefix=[top]))
    await s.see("depth", store.list_namespaces(prefix=[top], max_depth=2, limit=1, offset=1))
    await s.see("suffix", store.list_namespaces(prefix=[top, "*"], suffix=["b"]))
    await s.see("ttl", store.put_item([top], "brief", {}, ttl=5))
    await s.see("dotted", s.sdk.http.put("/store/items", json={"namespace": ["a.b"], "key": "k", "value": {}}))
    await s.see("no_namespace", store.put_item([], "k", {}))
    await s.see("not_an_object", store.put_item([top], "k", "text"))
    await s.see("delete", store.delete_item([top, "a"], "one"))
    await s.see("delete_missing", store.delete_item([top, "a"], "one"))
    await s.see("get_deleted", store.get_item([top, "a"], "one"))


@scenario()
async def semantic_search(s: Script) -> None:
    store, top = s.sdk.store, [s.tag]
    await store.put_item(top, "from_client", {"text": "allergic to peanuts", "kind": "health"})
    await store.put_item(top, "other_field", {"text": "peanuts", "note": "rain rain", "kind": "sky"}, index=["note"])
    await s.see("in_a_graph", s.runs.wait(None, "remembering", input={"value": s.tag}))

    async def scores(**options: Any) -> list[Any]:
        found = (await store.search_items(top, query="peanuts", **options))["items"]
        return [[it["key"], it["score"] and round(it["score"], 4)] for it in found]

    await s.see("ranked", scores())
    await s.see("filtered", scores(filter={"kind": "sky"}))
    await s.see("page", scores(limit=1, offset=1))
    await store.put_item(top, "unindexed", {"text": "peanuts"}, index=False)
    await s.see("with_unindexed", scores())


@scenario()
async def other_routes(s: Script) -> None:
    http, thread = s.sdk.http, await s.thread()

    async def kind_of(method: str, path: str, **options: Any) -> str:
        async with http.client.stream(method, path, **options) as response:
            return response.raise_for_status().headers.get("content-type", "").partition(";")[0]

    await s.see("ok", http.get("/ok"))
    await s.see("root", kind_of("GET", "/"))
    await s.see("info", http.get("/info"))
    await s.see("metrics", kind_of("GET", "/metrics"))
    await s.see("docs", kind_of("GET", "/docs"))
    await s.see("no_route", http.get("/nothing"))
    await s.see("wrong_method", http.put("/threads", json={}))
    await s.see("not_json", kind_of("POST", "/threads", content=b"{", headers={"content-type": "application/json"}))
    await s.see("not_an_object", http.post("/threads/search", json=[1]))
    call = {"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": {"id": s.tag}}
    await s.see("a2a", kind_of("POST", f"/a2a/{s.tag}", json=call, headers={"accept": "application/json"}))
    start = {"id": 1, "method": "run.start", "params": {"assistant_id": "plain", "input": EMPTY}}

    async def command() -> str:
        return (await http.post(f"/threads/{thread}/commands", json=start))["type"]

    await s.see("commands", command())
    await s.see("events", kind_of("POST", f"/threads/{thread}/stream/events", json={"channels": ["values"]}))


@scenario()
async def mcp(s: Script) -> None:
    http, headers = s.sdk.http, {"accept": "application/json, text/event-stream"}

    async def call(method: str, **params: Any) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return (await http.post("/mcp/", json=request, headers=headers))["result"]

    async def version() -> str:
        client = {"name": "script", "version": "1"}
        return (await call("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client))[
            "protocolVersion"
        ]

    async def arguments() -> Any:
        return [it["inputSchema"]["required"] for it in (await call("tools/list"))["tools"] if it["name"] == "typed"]

    async def is_answered() -> bool:
        return "WHY" in (await call("tools/call", name="typed", arguments={"question": "why"}))["content"][0]["text"]

    await s.see("initialize", version())
    await s.see("list", arguments())
    await s.see("call", is_answered())
    await s.see("get", http.get("/mcp/"))
    await s.see("delete", http.delete("/mcp/"))
