"""Memories that are not dicts, which LangGraph's stores take although their types do not."""

import pytest
from langgraph.config import get_store
from langgraph_sdk import Auth

from tests.support.agents import pipeline

VALUES = {"text": "The owner is brief.", "empty": "", "list": ["owner", 1], "zero": 0, "false": False}


def embed(texts):
    return [[1.0, float("brief" in text)] for text in texts]


def keeps(state):
    store = get_store()
    for key, value in VALUES.items():
        store.put(("notes",), key, value)
    assert store.search(("notes",), filter={"owner": "ann"}) == []
    return {"log": [{key: store.get(("notes",), key).value for key in VALUES}]}


def test_any_json_value_comes_back_as_it_was_put(make_app):
    run = make_app(pipeline(keeps)).start({"log": []})
    assert run.output["log"] == [VALUES], run.error


@pytest.mark.slow
def test_they_are_searched_by_meaning_and_pass_no_filter_of_auth(serve_on, sqlite_db):
    def build():
        auth = Auth()

        @auth.authenticate
        async def authenticate(authorization):
            return authorization

        @auth.on.store
        async def own(ctx, value):
            return True if ctx.user.identity == "ann" else {"owner": ctx.user.identity}

        return {"agent": pipeline(keeps), "auth": auth}

    index = {"dims": 2, "embed": f"{__file__}:embed"}
    server = serve_on(sqlite_db, build, manifest={"store": {"index": index}})
    ann, bob = (server.sdk(authorization=name) for name in ("ann", "bob"))
    ann.runs.wait(None, "agent", input={"log": []})
    assert ann.store.search_items(["notes"], query="brief")["items"][0]["value"] == VALUES["text"]
    assert bob.store.search_items(["notes"])["items"] == []
