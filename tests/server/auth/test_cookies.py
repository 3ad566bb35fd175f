"""Under an `Auth` that goes by a cookie, another site's page cannot act as the user."""

import pytest
from langgraph_sdk import Auth
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from tests.support.agents import pipeline

OURS, OTHER = "https://app.example", "https://other.example"


def project(*middleware):
    auth = Auth()

    @auth.authenticate
    def authenticate(headers):
        return (headers.get(b"cookie") or headers[b"authorization"]).decode()

    app = Starlette(routes=[Route("/mine", lambda _: JSONResponse({}), methods=["POST"])], middleware=middleware)
    return {"agent": pipeline(("note", lambda _: {})), "auth": auth, "app": app}


@pytest.mark.parametrize("where", ["nowhere", "manifest", "custom app"])
def test_only_the_servers_own_pages_and_those_that_are_named_may_use_cookies(serve_on, sqlite_db, where):
    cors = {"allow_origins": ["*", OURS], "allow_credentials": True}
    server = serve_on(
        sqlite_db,
        lambda: project(*[Middleware(CORSMiddleware, **cors)] * (where == "custom app")),
        manifest={"http": {"cors": cors} if where == "manifest" else {}},
    )
    thread = server.http(cookie="alice").post("/threads", json={}).json()["thread_id"]

    def statuses(**headers):
        http = server.http(**headers)
        replies = http.get(f"/threads/{thread}"), http.post(f"/threads/{thread}/copy"), http.post("/mine")
        return {reply.status_code for reply in replies}

    assert statuses(cookie="alice", origin=OTHER) == statuses(cookie="alice", origin="null") == {403}
    assert server.http(cookie="alice").post("/threads/count", json={}).json() == 1
    assert statuses(cookie="alice", origin=OURS) == {403 if where == "nowhere" else 200}
    assert statuses(cookie="alice", origin=server.url) == {200}
    assert statuses(cookie="alice", origin=OURS, **{"sec-fetch-site": "same-origin"}) == {200}
    assert statuses(authorization="alice", origin=OTHER) == {200}
