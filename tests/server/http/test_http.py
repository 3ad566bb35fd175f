"""The `http` section of langgraph.json."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from socket import create_connection

import pytest
from fastapi import APIRouter, FastAPI, Request
from langgraph.config import get_config
from langgraph_sdk import Auth, get_sync_client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.agents import pipeline
from tests.support.server import refusal
from tests.support.service import eventually

EMPTY = {"log": []}
SITE = "https://ui.example"
PREFLIGHT = {"origin": SITE, "access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
ALLOWED = "access-control-allow-origin"


def quiet():
    return pipeline(("rest", lambda state: {"log": ["rested"]}))


@pytest.fixture
def serve_with(serve_on, sqlite_db):
    return lambda build=quiet, **http: serve_on(sqlite_db, build, manifest={"http": http})


def test_by_default_any_site_may_call_with_a_key_but_not_with_cookies(serve_with):
    server = serve_with()
    key = server.key("alice")
    http = server.http(key, origin=SITE)

    preflight = server.http().options("/threads", headers=PREFLIGHT)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "x-api-key")
    replies = [
        preflight,
        http.post("/runs/stream", json={"assistant_id": "agent", "input": EMPTY}),
        server.http(origin=SITE).get("/v1/me"),
        http.get("/nowhere"),
        http.post("/threads", json={"metadata": 1}),
    ]
    assert [(it.status_code, it.headers[ALLOWED]) for it in replies] == [(n, "*") for n in (200, 200, 401, 404, 422)]
    assert "Content-Location" in replies[1].headers["access-control-expose-headers"]
    assert not any("access-control-allow-credentials" in it.headers for it in replies)


def test_a_header_without_end_is_cut_off(serve_with):
    """`conformance/versions.py` runs this beside httptools, which would go on reading."""
    with create_connection(("127.0.0.1", serve_with().port), timeout=30) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /ok HTTP/1.1\r\ncookie: " + 30_000_000 * b"x")


def test_cors_as_configured(serve_with):
    cors = {"allow_origins": [SITE], "allow_origin_regex": r"https://\w+\.test", "allow_credentials": True}
    server = serve_with(cors={**cors, "allow_methods": ["POST"], "expose_headers": ["X-Mine"], "max_age": 7})
    http = server.http()

    for origin in (SITE, "https://preview.test"):
        headers = http.get("/threads/missing", headers={"origin": origin}).headers
        assert (headers[ALLOWED], headers["access-control-allow-credentials"]) == (origin, "true")
        assert headers["access-control-expose-headers"].startswith("X-Mine, Location")
    assert http.options("/threads", headers=PREFLIGHT).headers["access-control-max-age"] == "7"
    assert http.options("/threads", headers=PREFLIGHT | {"access-control-request-method": "PUT"}).status_code == 400
    reply = server.http(server.key("alice"), origin="https://preview.test.example").get("/v1/me")
    assert (reply.status_code, ALLOWED in reply.headers) == (200, False)


def custom_project(kind, service):
    opened = {}

    @asynccontextmanager
    async def lifespan(app):
        opened["loop"], app.state.mark = asyncio.get_running_loop(), "seen"
        service.send("opened")
        yield {"greeting": "hello"}
        service.send("closed")

    async def mark(request, call_next):
        if "x-blocked" in request.headers:
            return JSONResponse("blocked", 451)
        response = await call_next(request)
        response.headers["x-mark"] = request.app.state.mark
        return response

    async def greet(request: Request):
        return JSONResponse(request.state.greeting)

    async def block(request: Request):
        service.signal("blocking")
        service.wait("unblock")
        return JSONResponse("done")

    async def look(state):
        return {"log": [asyncio.get_running_loop() is opened["loop"]]}

    async def linger(state):
        await asyncio.Event().wait()

    routes = {"/hello": greet, "/threads": greet, "/info": greet, "/ok": greet, "/block": block}
    options = {"lifespan": lifespan, "middleware": [Middleware(BaseHTTPMiddleware, dispatch=mark)]}
    if kind == "starlette":
        app = Starlette(routes=[Route(*it) for it in routes.items()], **options)
    else:
        app, router = FastAPI(**options), APIRouter()
        for path, handler in routes.items():
            router.get(path)(handler)
        app.include_router(router)
    return {"agent": pipeline(look), "slow": pipeline(linger), "app": app}


@pytest.mark.parametrize("kind", ["starlette", "fastapi"])
def test_a_custom_app(serve_with, service, kind):
    server = serve_with(partial(custom_project, kind, service))
    http, sdk = server.http(), server.sdk()
    assert service.count("opened") == 1

    assert [http.get(path).json() for path in ("/hello", "/threads", "/info")] == ["hello"] * 3
    assert http.post("/hello").status_code == 405
    made = http.post("/threads", json={})  # It has that path only for GET.
    thread = made.json()["thread_id"]
    assert made.headers["x-mark"] == http.get("/nowhere").headers["x-mark"] == "seen"
    assert http.get("/v1/me", headers={"x-blocked": "1"}).status_code == 451
    assert http.get("/hello", headers={"host": "rebound.example"}).status_code == 403
    assert sdk.runs.wait(None, "agent", input=EMPTY) == {"log": [True]}

    body = {"assistant_id": "slow", "input": EMPTY, "on_disconnect": "cancel"}
    with http.stream("POST", f"/threads/{thread}/runs/stream", json=body) as reply:
        lines = reply.iter_lines()
        assert reply.headers["x-mark"] == "seen"
        assert "event: values" in lines  # While the run is still going.
        assert sdk.threads.get(thread)["status"] == "busy"
    eventually(lambda: sdk.runs.list(thread)[0]["status"] == "interrupted")

    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(server.http().get, "/block")
        service.wait("blocking")
        assert http.get("/ok").json() == http.get("/ready").json() == {"ok": True}
        assert not blocked.done()
        service.signal("unblock")
        assert blocked.result().json() == "done"

    assert (service.count("closed"), server.stop(), service.count("closed")) == (0, 0, 1)
    assert "Traceback" not in server.log


def test_a_custom_app_whose_lifespan_fails_stops_the_server(serve_with):
    @asynccontextmanager
    async def lifespan(app):
        raise RuntimeError("no pool")
        yield

    with pytest.raises(ChildProcessError, match=r"(?s)no pool.*lifespan failed"):
        serve_with(lambda: {"agent": quiet(), "app": Starlette(lifespan=lifespan)})


def guarded_project():
    auth = Auth()

    @auth.authenticate
    async def authenticate(request, authorization, path_params, body):
        assert authorization
        return {"identity": f"{authorization} {getattr(request, 'method', None)} {path_params} {body}"}

    async def echo(request):
        user = request.scope.get("user")
        return JSONResponse([user and user.identity, (await request.body()).decode()])

    async def socket(websocket):
        await websocket.accept()
        await websocket.send_text("in")
        await websocket.close()

    routes = [Route("/echo/{name}", echo, methods=["POST"]), WebSocketRoute("/socket", socket)]
    cors = Middleware(CORSMiddleware, allow_origins=[SITE], allow_methods=["*"], allow_headers=["*"])
    return {"agent": quiet(), "auth": auth, "app": Starlette(routes=routes, middleware=[cors])}


def test_custom_routes_are_open_if_the_project_says_so(serve_with):
    http = serve_with(guarded_project, enable_custom_route_auth=False).http()
    assert http.post("/echo/x", content="hi").json() == [None, "hi"]
    assert http.get("/v1/me").status_code == 401


@pytest.mark.parametrize("setting", [{}, {"enable_custom_route_auth": True}], ids=["unset", "set"])
def test_custom_routes_need_authentication(serve_with, setting):
    server = serve_with(guarded_project, **setting)
    nobody, alice = server.http(origin=SITE), server.http(authorization="alice")

    refused = nobody.post("/echo/x")
    assert (refused.status_code, refused.headers[ALLOWED]) == (401, SITE)
    assert nobody.options("/echo/x", headers=PREFLIGHT).status_code == nobody.get("/ok").status_code == 200
    assert alice.post("/echo/x", json=[1]).json() == ["alice POST {'name': 'x'} [1]", "[1]"]
    assert alice.post("/echo/x", content="a,b").json() == ["alice POST {'name': 'x'} None", "a,b"]
    assert alice.get("/v1/me").json()["id"] == "alice GET {} None"

    address = f"ws://127.0.0.1:{server.port}/socket"
    with pytest.raises(InvalidStatus, match="401"):
        connect(address, proxy=None).__enter__()
    with connect(address, additional_headers={"authorization": "alice"}, proxy=None) as socket:
        assert socket.recv(30) == "in"


def test_mount_prefix(serve_with):
    server = serve_with(guarded_project, mount_prefix="/api/agents")
    http = server.http(authorization="alice")

    with get_sync_client(url=f"{server.url}/api/agents", api_key=None, headers={"authorization": "alice"}) as sdk:
        assert sdk.runs.wait(None, "agent", input=EMPTY) == {"log": ["rested"]}
        assert list(sdk.runs.stream(None, "agent", input=EMPTY))[-1].data == {"log": ["rested"]}
    assert http.post("/api/agents/echo/x").is_success
    assert http.get("/api/agents/openapi.json").json()["servers"] == [{"url": "/api/agents"}]
    assert http.put("/api/agents/threads").headers["allow"] == "POST"
    assert http.get("/ok").is_success
    assert http.get("/api/agents/ok").is_success
    for reply in (http.get("/v1/me"), http.post("/echo/x"), http.get("/api/agentsv1/me")):
        assert (reply.status_code, reply.json()["detail"]) == (404, "This server's routes are under /api/agents.")


def test_disabled_routes_are_gone(serve_with):
    def served(server):
        return set(server.http().get("/openapi.json").json()["paths"])

    server = serve_with(disable_threads=True, disable_store=True)
    assert not {"/threads", "/threads/{thread_id}/state", "/store/items", "/v1/checkpoints", "/v1/forks"} & served(
        server
    )
    assert refusal(server.sdk().threads.create)["code"] == "no_route"
    assert server.sdk().runs.wait(None, "agent", input=EMPTY) == {"log": ["rested"]}

    server = serve_with(disable_assistants=True, disable_runs=True, disable_meta=True)
    http, run = server.http(), {"assistant_id": "agent", "input": EMPTY}
    for path in ("/assistants/search", "/runs", "/threads/t/runs", "/runs/crons", "/v1/forks", "/v1/runs/a/retry"):
        assert http.post(path, json=run).json()["code"] == "no_route"
    assert http.post("/v1/runs", json={"input": EMPTY}).status_code == 405
    assert [http.get(it).status_code for it in ("/info", "/openapi.json", "/ok", "/v1/approvals")] == [
        404,
        404,
        200,
        200,
    ]
    assert http.post("/threads").is_success


def test_configurable_headers(serve_with):
    def tell(state):
        told = get_config()["configurable"]
        return {"log": [{name: told[name] for name in told if "-" in name or name in ("cookie", "authorization")}]}

    wanted = {"includes": ["X-*", "Authorization", "c*e"], "excludes": ["x-private-*"]}
    server = serve_with(lambda: pipeline(tell), configurable_headers=wanted)
    headers = {"X-Team": "red", "x-private-pin": "1", "other-one": "1", "cookie": "a=b", "authorization": "Basic c"}
    sdk = server.sdk(server.key("alice"), **headers)

    [told] = sdk.runs.wait(None, "agent", input=EMPTY, config={"configurable": {"x-team": "blue"}})["log"]

    assert told.pop("content-type") == "application/json"
    assert told == {"x-team": "red", "authorization": "Basic c"}
