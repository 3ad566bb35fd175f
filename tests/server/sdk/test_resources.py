"""Assistants, threads and the store, through the SDK."""

import operator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from langgraph.config import get_store
from langgraph.func import entrypoint
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from typing_extensions import TypedDict

from tests.support.agents import pipeline
from tests.support.server import refusal
from tests.support.service import eventually

EMPTY = {"log": []}


class Log(TypedDict):  # Before Python 3.12, Pydantic has no schema for one from `typing`.
    log: Annotated[list, operator.add]


@dataclass
class Tone:
    tone: str = "plain"


def speaking():
    def speak(state, runtime: Runtime[Tone]):
        if "ask" in state["log"]:
            interrupt("Well?")
        if "fail" in state["log"]:
            raise ValueError("No.")
        return {"log": [runtime.context.tone]}

    return StateGraph(Log, context_schema=Tone).add_node(speak).add_edge(START, "speak").compile()


def column(found, key):
    return [it[key] for it in found]


def status(call, *arguments, **options):
    return refusal(call, *arguments, **options)["status"]


def test_an_assistant_and_its_versions(serve):
    server = serve(lambda: {"agent": speaking(), "other": speaking()})
    sdk = server.sdk()
    assistants = sdk.assistants

    def said(assistant):
        return sdk.runs.wait(None, assistant, input=EMPTY)["log"]

    first = assistants.create("agent", context={"tone": "warm"}, metadata={"a": 1}, name="Ann", description="Kind")
    id = first["assistant_id"]
    assert assistants.get(id) == first == assistants.create("other", assistant_id=id, if_exists="do_nothing")
    assert status(assistants.create, "agent", assistant_id=id) == 409
    assert "agent, other" in refusal(assistants.create, "missing")["detail"]

    second = assistants.update(id, context={"tone": "curt"}, metadata={"b": 2})
    assert (second["version"], second["name"], second["metadata"], said(id)) == (2, "Ann", {"a": 1, "b": 2}, ["curt"])
    assert (assistants.set_latest(id, 1)["metadata"], said(id)) == ({"a": 1}, ["warm"])
    assert status(assistants.set_latest, id, 9) == 404
    assert assistants.update(id, graph_id="other")["version"] == 3
    assert column(assistants.get_versions(id), "version") == [3, 2, 1]
    assert column(assistants.get_versions(id, limit=1, offset=1), "context") == [{"tone": "curt"}]
    assert column(assistants.get_versions(id, metadata={"b": 2}), "version") == [2]

    with ThreadPoolExecutor(6) as pool:  # A graph's own assistant has no row until the first of these.
        changed = pool.map(lambda n: assistants.update("agent", metadata={f"k{n}": n}), range(6))
        assert sorted(column(changed, "version")) == [2, 3, 4, 5, 6, 7]
    assert len(assistants.get("agent")["metadata"]) == 7
    assert (status(assistants.delete, "agent"), status(assistants.update, "agent", graph_id="other")) == (409, 422)

    its, kept = (sdk.threads.create()["thread_id"] for _ in range(2))
    sdk.runs.wait(its, id, input=EMPTY)
    sdk.runs.wait(kept, "agent", input=EMPTY)
    sdk.crons.create(id, schedule="0 0 1 1 *")
    assistants.delete(id, delete_threads=True)
    assert (column(sdk.threads.search(), "thread_id"), sdk.crons.count()) == ([kept], 0)
    assert status(assistants.get, id) == status(assistants.get_versions, id) == status(assistants.delete, id) == 404
    assert assistants.create("agent", assistant_id=id)["version"] == 1
    assert len(assistants.get_versions(id)) == 1


def test_an_assistants_settings_have_both_names_unless_they_differ(serve_on, sqlite_db):
    assistants = serve_on(sqlite_db, lambda: {"agent": speaking()}).sdk().assistants
    one = assistants.create("agent", {"configurable": {"tone": "warm"}})
    two = assistants.create("agent", {"configurable": {"model": "m"}}, context={"tone": "warm"})

    def after(assistant, context):
        changed = assistants.update(assistant["assistant_id"], context=context)
        return changed["context"], changed["config"]["configurable"]

    assert one["context"] == {"tone": "warm"}
    assert after(one, {"tone": "curt"}) == ({"tone": "curt"}, {"tone": "curt"})
    assert assistants.http.patch(f"/assistants/{one['assistant_id']}", json={"context": {}})["config"] == {
        "configurable": {}
    }
    assert after(two, {"tone": "curt"}) == ({"tone": "curt"}, {"model": "m"})


def test_searching_assistants(serve_on, sqlite_db):
    assistants = serve_on(sqlite_db, lambda: {"agent": speaking(), "other": speaking()}).sdk().assistants
    for name, graph in (("Bea", "agent"), ("Abe", "other"), ("Cy", "agent")):
        assistants.create(graph, name=name, metadata={"ours": True, "tags": [name, "x"]})

    def names(**options):
        return column(assistants.search(**options), "name")

    assert names(limit=3) == ["Cy", "Abe", "Bea"]
    assert names(sort_by="name", sort_order="asc") == ["Abe", "Bea", "Cy", "agent", "other"]
    assert names(name="BE") == ["Abe", "Bea"]
    assert names(graph_id="other", metadata={"ours": True}) == names(metadata={"tags": ["Abe"]}) == ["Abe"]
    assert names(graph_id="agent", metadata={"created_by": "system"}) == ["agent"]
    assert assistants.search(select=["name", "version"], limit=1) == [{"name": "Cy", "version": 1}]
    assert (assistants.count(), assistants.count(graph_id="agent"), assistants.count(name="y")) == (5, 3, 1)
    pages = [assistants.search(limit=2, offset=offset, response_format="object") for offset in (0, 2, 4)]
    assert column(pages, "next") == ["2", "4", None]
    assert len({it["assistant_id"] for page in pages for it in page["assistants"]}) == 5


def test_describing_graphs(serve_on, sqlite_db, service):
    def build():
        @asynccontextmanager
        async def made(config):
            yield pipeline((config["configurable"].get("node", "usual"), lambda state: {}))
            service.send("closed")

        def broken(config):
            raise OSError("no tools")

        @entrypoint()
        def function(text: str) -> str:
            return text

        nested = pipeline(("middle", pipeline(("inner", speaking()))))
        return {"agent": speaking(), "nested": nested, "made": made, "broken": broken, "function": function}

    assistants = serve_on(sqlite_db, build).sdk().assistants

    def nodes(assistant, **options):
        return [it for it in column(assistants.get_graph(assistant, **options)["nodes"], "id") if "__" not in it]

    schemas = assistants.get_schemas("agent")
    assert [list(schemas[f"{it}_schema"]["properties"]) for it in ("input", "output", "state")] == [["log"]] * 3
    assert (schemas["graph_id"], schemas["context_schema"]["properties"]["tone"]["default"]) == ("agent", "plain")
    assert assistants.get_schemas("function")["input_schema"]["type"] == "string"
    assert assistants.get_schemas("nested")["context_schema"] is None
    assert nodes("function") == ["function"]

    assert [nodes("nested", xray=it) for it in (False, 1, True)] == [
        ["middle"],
        ["middle:inner"],
        ["middle:inner:speak"],
    ]
    assert list(assistants.get_subgraphs("nested")) == list(assistants.get_subgraphs("nested", "middle")) == ["middle"]
    assert list(assistants.get_subgraphs("nested", recurse=True)) == ["middle", "middle|inner"]
    assert assistants.get_subgraphs("nested", "absent") == assistants.get_subgraphs("agent") == {}

    special = assistants.create("made", {"configurable": {"node": "special"}})["assistant_id"]
    assert (nodes("made"), nodes(special), service.count("closed")) == (["usual"], ["special"], 2)
    assert "no tools" in refusal(assistants.get_graph, "broken")["detail"]


def test_a_graph_with_a_slash_in_its_name_can_be_described(serve_on, sqlite_db):
    graphs = {"shop/desk": "served:agent", "desk": "served:agent"}
    server = serve_on(sqlite_db, lambda: pipeline(("graph", speaking())), manifest={"graphs": graphs})
    assistants = server.sdk().assistants

    assert assistants.get_schemas("shop/desk")["graph_id"] == "shop/desk"
    for name in graphs:
        assert "graph" in column(assistants.get_graph(name)["nodes"], "id")
        assert [list(assistants.get_subgraphs(name, it)) for it in (None, "graph")] == [["graph"]] * 2


def test_searching_threads(serve):
    sdk = serve(speaking).sdk()
    threads = sdk.threads
    for name, log in (("b", ["ask"]), ("d", ["fail"]), ("a", ["x", "y"]), ("c", None)):
        threads.create(thread_id=name, metadata={"n": ord(name), "is_odd": name in "ac", "deep": {"tags": [name, 1]}})
        if log:
            sdk.runs.wait(name, "agent", input={"log": log}, raise_error=False)
    sdk.runs.wait(None, "agent", input=EMPTY)  # Its thread is in no list.

    def found(**options):
        return "".join(column(threads.search(**options), "thread_id"))

    assert (found(), found(limit=2, offset=1), found(ids=["a", "b", "z"])) == ("cadb", "ad", "ab")
    assert [found(status=it) for it in ("idle", "interrupted", "error", "busy")] == ["ca", "b", "d", ""]
    assert [found(metadata={"is_odd": it}) for it in (True, False, 1)] == ["ca", "db", ""]
    assert found(metadata={"n": 97.0}) == found(metadata={"deep": {"tags": ["a"]}}) == "a"
    assert found(metadata={"graph_id": "agent"}, offset=1, limit=1) == "d"
    assert found(values={"log": ["y"]}) == found(values={"log": ["plain"]}, status="idle") == "a"
    assert found(sort_by="thread_id", sort_order="asc") == "abcd"
    assert found(sort_by="status", sort_order="asc") == "dacb"
    threads.update("d", metadata={"n": 0})
    assert (found(sort_by="updated_at")[0], found(metadata={"n": 0}), found(metadata={"n": 100})) == ("d", "d", "")

    extract = {"last": "values.log[-1]", "tag": "metadata.deep.tags[0]", "none": "values.log[9].x"}
    assert threads.search(ids=["a"], select=["status"], extract=extract) == [
        {"status": "idle", "extracted": {"last": "plain", "tag": "a", "none": None}}
    ]
    [[asked]] = threads.search(status="interrupted", select=["interrupts"])[0]["interrupts"].values()
    assert asked["value"] == "Well?"
    filters = {}, {"status": "idle"}, {"metadata": {"is_odd": False}}, {"values": {"log": ["x"]}}
    assert [threads.count(**it) for it in filters] == [4, 2, 2, 1]


def test_a_threads_life(serve):
    server = serve(speaking)
    sdk = server.sdk()
    threads = sdk.threads

    with ThreadPoolExecutor(6) as pool:
        made = list(
            pool.map(lambda n: threads.create(thread_id="t", metadata={"n": n}, if_exists="do_nothing"), range(6))
        )
    assert made == [threads.get("t")] * 6
    assert (made[0]["status"], made[0]["values"], status(threads.create, thread_id="t")) == ("idle", None, 409)
    assert threads.update("t", metadata={"n": 9, "m": 1}, return_minimal=True) is None
    assert threads.update("t", metadata={"m": 2})["metadata"] == {"n": 9, "m": 2}

    sdk.runs.wait("t", "agent", input={"log": [1]})
    copy = threads.copy("t")
    assert (copy["values"], copy["metadata"]["n"]) == ({"log": [1, "plain"]}, 9)
    assert len(threads.get_history(copy["thread_id"])) == len(threads.get_history("t")) == 3
    assert sdk.runs.wait(copy["thread_id"], "agent", input={"log": [2]})["log"] == [1, "plain", 2, "plain"]
    assert threads.get("t")["values"] == {"log": [1, "plain"]}

    assert threads.prune([copy["thread_id"], "absent"], strategy="keep_latest") == {"pruned_count": 1}
    assert (len(threads.get_history(copy["thread_id"])), len(threads.get_history("t"))) == (1, 3)

    threads.delete("t")
    assert status(threads.get, "t") == status(threads.delete, "t") == status(threads.copy, "t") == 404
    assert threads.get_state(copy["thread_id"])["values"]["log"] == [1, "plain", 2, "plain"]
    assert (threads.create(thread_id="t")["metadata"], threads.get_history("t"), sdk.runs.list("t")) == ({}, [], [])
    assert threads.prune(["t", "t", "absent", copy["thread_id"]]) == {"pruned_count": 2}

    def steps(*updates):
        return [{"updates": [{"values": {"log": [value]}, "as_node": node}]} for value, node in updates]

    seeded = threads.create(graph_id="agent", supersteps=steps((1, "__start__"), (2, "speak")))
    assert seeded["values"] == {"log": [1, 2]}
    assert sdk.runs.wait(seeded["thread_id"], "agent", input=EMPTY)["log"] == [1, 2, "plain"]
    assert refusal(threads.create, supersteps=steps((1, "speak")))["code"] == "no_graph"
    assert status(threads.create, graph_id="agent", supersteps=steps((1, "speak"), (2, "absent"))) == 422
    assert threads.count() == 1


def test_threads_expire_unless_they_wait(serve):
    sdk = serve(speaking, manifest={"checkpointer": {"ttl": {"default_ttl": 60}}}).sdk()
    threads = sdk.threads
    usual = threads.create(thread_id="usual")
    assert usual["ttl"] == threads.copy("usual")["ttl"] == {"strategy": "delete", "ttl_minutes": 60}
    sdk.runs.wait("waiting", "agent", input={"log": ["ask"]}, if_not_exists="create")

    threads.update("waiting", metadata={}, ttl=0.001)
    threads.create(thread_id="brief", ttl=0.01)

    eventually(lambda: not threads.search(ids=["brief"]))
    assert column(threads.search(ids=["usual", "waiting"]), "status") == ["interrupted", "idle"]


def test_the_store(serve):
    def recall(state):
        get_store().put(("from", "graph"), "k", {"n": 0})
        return {"log": [get_store().get(("users", "ann"), "a").value]}

    sdk = serve(lambda: pipeline(recall)).sdk()
    store = sdk.store
    for namespace, key, n in (
        ("users ann", "a", 0),
        ("users ann", "a", 1),
        ("users ann", "b/?", 2),
        ("users anna x", "c", 3),
    ):
        store.put_item(namespace.split(), key, {"n": n, "deep": {"is_odd": n % 2 == 1}}, index=["n"])

    def keys(prefix, **options):
        return column(store.search_items(prefix, **options)["items"], "key")

    item = store.get_item(["users", "ann"], "a")
    assert (item["namespace"], item["value"]["n"]) == (["users", "ann"], 1)
    assert item["created_at"] < item["updated_at"]
    assert store.get_item(["users", "ann"], "b/?")["value"]["n"] == 2
    assert store.get_item(["users"], "a") is None
    assert (keys([]), keys(["users", "ann"]), keys(["users"], limit=1, offset=1)) == (
        ["c", "b/?", "a"],
        ["b/?", "a"],
        ["b/?"],
    )
    assert keys([], filter={"deep": {"is_odd": True}, "n": {"$gt": 1}}) == ["c"]
    assert "$near" in refusal(store.search_items, [], filter={"n": {"$near": 1}})["detail"]
    assert sdk.runs.wait(None, "agent", input=EMPTY)["log"] == [item["value"]]

    def namespaces(**options):
        return [" ".join(it) for it in store.list_namespaces(**options)["namespaces"]]

    assert namespaces() == ["from graph", "users ann", "users anna x"]
    assert (namespaces(max_depth=1), namespaces(limit=1, offset=1)) == (["from", "users"], ["users ann"])
    assert namespaces(suffix=["x"]) == namespaces(prefix=["*", "anna"]) == ["users anna x"]

    for _ in range(2):
        store.delete_item(["users", "ann"], "a")
    store.put_item(["users", "ann"], "brief", {}, ttl=0.001)
    eventually(lambda: keys(["users", "ann"], refresh_ttl=False) == ["b/?"])


def test_a_new_thread_is_answered_as_it_will_be_read(serve):
    threads = serve(speaking).sdk().threads
    metadata = {"z": 1.0, "a": [1, {"é": None}], "graph_id": "agent"}

    made = [threads.create(), threads.create(metadata=metadata, ttl=3), threads.create(thread_id="named")]

    assert repr(made) == repr([threads.get(it["thread_id"]) for it in made])
    assert (made[1]["metadata"], made[1]["ttl"]["ttl_minutes"]) == (metadata, 3)
