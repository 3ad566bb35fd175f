"""`store.index` in langgraph.json, through the SDK's routes and the command."""

import asyncio
import json

import pytest
from langgraph.config import get_store

from tests.cli.command import Project
from tests.server.auth.test_handlers import EMPTY, by_name
from tests.support.agents import pipeline
from tests.support.embedding import DIMS, FACTS, Model, embed, openai_service, recall, tokenise_by_bytes
from tests.support.server import refusal

OPENAI = {"store": {"index": {"embed": "openai:text-embedding-3-small", "dims": DIMS, "fields": ["text"]}}}


def recalling():
    return pipeline(("recall", lambda _: {"log": recall(get_store())}))


def keys(found):
    return [item["key"] for item in found["items"]]


def test_a_provider_embeds_for_routes_and_graphs_and_its_failure_is_reported(serve):
    with openai_service(model := Model()) as env:
        sdk = serve(lambda: tokenise_by_bytes() or recalling(), manifest=OPENAI, env=env).sdk()
        for key, text in FACTS.items():
            sdk.store.put_item(["ann"], key, {"text": text, "is_health": key in ("allergy", "job")})
        sdk.store.put_item(["ann"], "titled", {"text": "unsent", "title": "peanuts"}, index=["title"])
        sdk.store.put_item(["ann"], "private", {"text": "unsent"}, index=False)
        assert model.texts == [*FACTS.values(), "peanuts"]

        [first, second, *_, last] = sdk.store.search_items(["ann"], query="peanuts")["items"]
        assert [(it["key"], it["score"]) for it in (first, last)] == [("titled", pytest.approx(1)), ("private", None)]
        assert second["key"] == "allergy"
        assert keys(sdk.store.search_items(["ann"], query="peanuts", filter={"is_health": True}, offset=1)) == ["job"]
        assert sdk.runs.wait(None, "agent", input=EMPTY) == {"log": ["titled"]}
        assert refusal(sdk.store.put_item, ["ann"], "k", {}, index=7)["status"] == 422

        model.answer = lambda _: 1 / 0
        problem = refusal(sdk.store.put_item, ["ann"], "allergy", {"text": "none"})
        assert (problem["status"], problem["code"]) == (502, "embedding_failed")
        assert "division by zero" in problem["detail"]
        assert sdk.store.get_item(["ann"], "allergy")["value"]["text"] == FACTS["allergy"]
        with pytest.raises(Exception, match="embedding model failed"):
            sdk.runs.wait(None, "agent", input=EMPTY)


def test_a_handlers_namespace_and_filter_confine_a_search(serve):
    def build():
        auth = by_name()

        @auth.on.store
        async def confine(ctx, value):
            value["namespace"] = (ctx.permissions[0], *value["namespace"])
            return {"owner": ctx.user.identity}

        return {"agent": recalling(), "auth": auth}

    server = serve(build, manifest={"store": {"index": {"embed": "tests.support.embedding:embed"}}})
    for key, (user, team) in enumerate([("ann", "red"), ("bob", "red"), ("bob", "blue")]):
        store = server.sdk(authorization=f"{user} {team}").store
        store.put_item(["notes"], str(key), {"owner": user, "text": "tea" if key == 1 else "peanuts"})

    found = server.sdk(authorization="bob red").store.search_items([], query="peanuts", limit=1)

    assert keys(found) == ["1"]


def down(texts):
    raise ConnectionError("No route to https://embeddings.internal/?key=hunter2")


def test_only_the_log_tells_a_user_how_the_model_failed(serve_on, sqlite_db):
    def build():
        auth = by_name()

        @auth.on.store
        async def allow(ctx, value):
            return True

        return {"agent": recalling(), "auth": auth}

    index = {"embed": "tests.server.sdk.test_store_search:down"}
    server = serve_on(sqlite_db, build, manifest={"store": {"index": index}})

    problem = refusal(server.sdk(authorization="ann red").store.put_item, ["notes"], "k", {"text": "tea"})

    assert (problem["code"], "hunter2" in str(problem), "hunter2" in server.log) == ("embedding_failed", False, True)


def test_a_provider_that_cannot_be_loaded_stops_the_server(serve_on, sqlite_db):
    with pytest.raises(ChildProcessError, match=r"`store.index` in langgraph.json: 'opneai:small' cannot be loaded"):
        serve_on(sqlite_db, recalling, manifest={"store": {"index": {"embed": "opneai:small"}}})


LOOPS = set()


async def bound_to_a_loop(texts):
    LOOPS.add(asyncio.get_running_loop())
    assert len(LOOPS) == 1
    return embed(texts)


def test_routes_and_graphs_call_an_async_function_on_one_loop(serve_on, sqlite_db):
    index = {"embed": "tests.server.sdk.test_store_search:bound_to_a_loop"}
    sdk = serve_on(sqlite_db, recalling, manifest={"store": {"index": index}}).sdk()

    sdk.store.put_item(["ann"], "k", {})

    assert sdk.runs.wait(None, "agent", input=EMPTY) == {"log": ["k"]}


AGENT = """
from langgraph.config import get_store
from tests.support import agents, embedding

async def embed(texts):
    return embedding.embed(texts)

def node(_):
    embedding.remember(get_store())
    return {"log": [item.score for item in get_store().search((), query="peanuts", limit=1)]}

graph = agents.pipeline(node)
"""


def test_the_command_uses_the_projects_own_function(tmp_path):
    index = {"embed": "./agent.py:embed", "dims": DIMS, "fields": ["text"]}
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "langgraph.json").write_text(
        json.dumps({"graphs": {"a": "./agent.py:graph"}, "store": {"index": index}})
    )

    run = Project(tmp_path)("run", "--input", json.dumps(EMPTY), "--json").json()

    expected = sum(a * b for a, b in zip(*embed([FACTS["allergy"], "peanuts"]), strict=True))
    assert run["output"] == {"log": [pytest.approx(expected, abs=1e-5)]}
