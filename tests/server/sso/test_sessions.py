"""A session's life: where it counts, what it may leave behind, and everything that ends it."""

import json
import sys

import pytest
from langgraph_sdk import Auth, get_client
from sqlalchemy import select
from websockets.exceptions import InvalidStatus

from counterfoil.store import schema
from counterfoil.store.resources import console_sessions
from tests.server.sso.browsers import query_of
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.server import APPROVE, HELLO, Server
from tests.support.service import Service, eventually

ANN, BOB = "ann@example.com", "bob@example.com"
LOGOUT = {"http://schemas.openid.net/event/backchannel-logout": {}}
CRON = {"assistant_id": "agent", "schedule": "0 0 1 1 *"}
NAMED = "http://127.0.0.1:1"


def graphs(port):
    async def schedule(_):
        await get_client().crons.create(**CRON)

    async def put_off(_):
        await get_client().runs.create(None, "agent", input=HELLO, after_seconds=3600)

    def imported(_):
        return {"log": [name for name in sys.modules if name == "authlib"]}

    refunds = agent([make_refund(Service(port), key=None, approve=True)], call("refund", order="A1", cents=5))
    return {"agent": refunds, **{it.__name__: pipeline(it) for it in (schedule, put_off, imported)}}


@pytest.fixture(scope="module")
def server(tmp_path_factory, running_provider, service_port):
    folder, manifest = tmp_path_factory.mktemp("sso"), {"http": {"cors": {"allow_origins": [NAMED]}}}
    with Server(
        folder / "project", f"sqlite:///{folder}/test.db", lambda: graphs(service_port), manifest=manifest
    ) as it:
        assert it.http().post("/runs/wait", json={"assistant_id": "imported", "input": {}}).json() == {"log": []}
        yield running_provider.connect(it)


def ask(browser):
    """Returns a run that waits for its requester's approval."""
    return browser.post("/v1/runs", json={"graph": "agent", "input": HELLO, "wait": True}).json()


def status_of(browser, approval):
    return browser.get(f"/v1/approvals/{approval}").json()["status"]


def test_signing_out_ends_it_on_every_device_and_server_with_its_streams(serve, provider, browse, join, service):
    first = serve(lambda: graphs(service.port))
    first.restart(env=(env := provider.settings_for(first.url)))
    second = serve(lambda: graphs(service.port), env=env)
    laptop, phone, bob = browse(first, "ann"), browse(first), browse(first, "bob")
    assert phone.finish(phone.at_provider(phone.begin(), "ann").replace(first.url, second.url)) is None
    old, elsewhere = first.http(cookie=laptop.cookie), second.http(cookie=phone.cookie)
    socket = join(second, additional_headers={"cookie": phone.cookie})
    assert socket.ask("hello", token=None)["id"] == ANN
    socket.ask("watch_inbox")

    with elsewhere.stream("GET", "/v1/events/stream", params={"thread": ask(laptop)["thread"]}) as stream:
        at_provider = laptop.post("/console/sso/sign-out").json()["url"]

        assert [it.get("/v1/me").json()["code"] for it in (old, elsewhere)] == ["signed_out"] * 2
        assert b"signed_out" in stream.read()
    assert socket.close_code() == 4401
    assert (laptop.me, bob.me) == ("unauthenticated", BOB)
    assert at_provider.startswith(f"{provider.url}/")
    assert query_of(at_provider).keys() >= {"id_token_hint", "post_logout_redirect_uri"}
    assert laptop.sign_in("ann") is None
    assert old.post("/console/sso/sign-out").status_code == 200  # A late repeat must not end the new one.
    assert laptop.me == ANN


@pytest.mark.parametrize(
    "headers",
    [{"origin": NAMED}, {"origin": "null"}, {"sec-fetch-site": "same-site"}, {"sec-fetch-site": "cross-site"}],
    ids=["named in CORS", "no origin", "same site", "another site"],
)
def test_another_page_cannot_use_it(server, provider, browse, join, headers):
    ann = browse(server, "ann")
    approval = ask(ann)["approvals"][0]["id"]

    replies = [
        ann.get("/v1/me", headers=headers),
        ann.post(f"/v1/approvals/{approval}/approve", json={}, headers=headers),
        ann.post("/threads", headers=headers),
        ann.post("/console/sso/sign-out", headers=headers),
    ]
    try:
        socket = join(server, additional_headers={"cookie": ann.cookie, **headers})
        by_socket = socket.ask("approve", id=approval)
    except InvalidStatus as refusal:
        by_socket = json.loads(refusal.response.body)

    assert {it["code"] for it in (by_socket, *(it.json() for it in replies))} == {"foreign_origin"}
    assert status_of(ann, approval) == "pending"


def test_a_key_counts_beside_it_and_ahead_of_it(server, provider, browse):
    ann = browse(server, "ann")

    assert ann.get("/v1/me", headers={"x-api-key": server.key("carl"), "origin": NAMED}).json()["id"] == "carl"
    assert ann.get("/v1/me", headers={"x-api-key": "mistyped"}).status_code == 401


def test_a_page_that_shows_someone_else_changes_nothing(server, provider, browse):
    bob, shows_ann = browse(server, "bob"), {"counterfoil-expected-user": "default/ann%40example.com"}
    approval = ask(bob)["approvals"][0]["id"]

    for path in (f"/v1/approvals/{approval}/approve", "/console/sso/sign-out"):
        assert bob.post(path, json={}, headers=shows_ann).json()["code"] == "other_user"
    assert status_of(bob, approval) == "pending"
    assert browse(server, "ann").get("/v1/me", headers=shows_ann).status_code == 200


def test_it_leaves_nothing_that_keeps_its_rights(server, provider, browse):
    ann, with_key = browse(server, "ann"), server.http(server.key(ANN))
    cron = with_key.post("/runs/crons", json=CRON).json()["cron_id"]
    run = ask(ann)
    late = {"assistant_id": "agent", "after_seconds": 60}

    replies = [
        ann.post("/runs/crons", json=CRON),
        ann.patch(f"/runs/crons/{cron}", json={"enabled": True}),
        ann.post("/runs", json={**late, "input": HELLO}),
        ann.post(f"/threads/{run['thread']}/runs", json={**late, "command": {"resume": APPROVE}}),
    ]
    by_graphs = [ann.post("/v1/runs", json={"graph": it, "input": {}, "wait": True}) for it in ("schedule", "put_off")]

    assert [it.json()["code"] for it in replies] == ["outlives_session"] * 4
    assert [it.json()["status"] for it in by_graphs] == ["failed", "succeeded"]
    assert [it["cron_id"] for it in ann.post("/runs/crons/search", json={}).json()] == [cron]
    assert ann.patch(f"/runs/crons/{cron}", json={"enabled": False}).json()["enabled"] is False


def test_the_provider_can_end_it(server, provider, browse):
    ann, bob = browse(server, "ann"), browse(server, "bob")
    valid = {"aud": query_of(ann.begin())["client_id"], "sub": "ann", "events": LOGOUT}

    def post(**changes):
        form = {"logout_token": provider.token(**valid | changes)}
        return server.http().post("/console/sso/back-channel-logout", data=form).status_code

    wrong = [{"aud": "another"}, {"events": None}, {"events": {}}, {"nonce": "n"}, {"sub": None}, {"exp": 1}]
    assert [post(**it) for it in wrong] == [400] * len(wrong)
    assert server.http().post("/console/sso/back-channel-logout", content=b"\xff").status_code == 400
    assert (post(sid="another of hers"), ann.me) == (200, ANN)
    assert (post(), ann.me, bob.me) == (200, "signed_out", BOB)

    asked = query_of(url := ann.begin())
    person = {"email": ANN, "email_verified": True, "groups": "Staff"}
    provider.set(idToken=provider.token(**valid, **person, nonce=asked["nonce"], sid="this one"))
    assert ann.finish(ann.at_provider(url, "ann")) is None
    assert (post(sub=None, sid="this one"), ann.me) == (200, "signed_out")


def test_it_expires_is_swept_and_does_not_outlast_its_settings(serve_on, sqlite_db, provider, browse, service):
    server = provider.connect(serve_on(sqlite_db, lambda: graphs(service.port)))
    bob, table = browse(server, "bob"), schema.console_sessions
    long_ago = table.c.created_at - console_sessions.SIGN_IN_SECONDS
    server.restart(env={"COUNTERFOIL_OIDC_SESSION": "1ms"})
    ann = browse(server, "ann")

    eventually(lambda: ann.me == "session_expired")
    assert bob.me == BOB

    server.write(lambda tx: tx.execute(table.update().values(created_at=long_ago)))
    server.restart(env={"COUNTERFOIL_OIDC_ROLES": '{"Finance team": []}'})

    eventually(lambda: [it.user for it in server.write(lambda tx: tx.all(select(table)))] == [BOB])
    assert bob.me == "signed_out"


def test_with_a_projects_own_auth(serve_on, sqlite_db, provider, browse):
    def build():
        auth = Auth()

        @auth.authenticate
        async def authenticate(headers):
            assert headers.get(b"authorization") == b"Bearer theirs" or b"theirs=1" in headers.get(b"cookie", b"")
            return "carl"

        @auth.on.threads.create
        async def stamp(ctx, value):
            value["metadata"] |= {"by": ctx.user.identity, "may": list(ctx.permissions)}

        return {"agent": agent([]), "auth": auth}

    server = provider.connect(serve_on(sqlite_db, build))
    ann = browse(server, "ann")
    cookie = ann.cookie

    assert ann.post("/threads", json={}).json()["metadata"] == {"by": ANN, "may": ["finance"]}
    assert ann.get("/v1/me", headers={"authorization": "Bearer theirs"}).json()["id"] == "carl"
    assert ann.get("/v1/me", headers={"origin": NAMED}).status_code == 403
    ann.post("/console/sso/sign-out")
    assert server.http(cookie=cookie).get("/v1/me").json()["code"] == "signed_out"
    assert server.http(cookie=f"{cookie}; theirs=1").get("/v1/me").json()["id"] == "carl"


def test_on_https_under_a_prefix(serve_on, sqlite_db, provider, browse):
    public, manifest = "https://agents.example.com/desk", {"http": {"mount_prefix": "/desk"}}
    server = serve_on(sqlite_db, lambda: agent([]), env=provider.settings_for(public), manifest=manifest)
    began = server.http().get("/desk/console/sso/sign-in")
    callback = browse(server).at_provider(began.headers["location"], "ann")
    sign_in, _, attributes = began.headers["set-cookie"].partition("; ")

    ended = server.http(cookie=sign_in).get(callback.removeprefix("https://agents.example.com"))

    session, _, session_attributes = ended.headers.get_list("set-cookie")[0].partition("; ")
    assert ended.headers["location"] == f"{public}/console/#"
    assert [it.startswith("__Host-") for it in (sign_in, session)] == [True, True]
    assert attributes == "HttpOnly; Max-Age=900; Path=/; SameSite=lax; Secure"
    assert session_attributes == "HttpOnly; Path=/; SameSite=strict; Secure"
    for origin, status in (("https://agents.example.com", 200), ("http://agents.example.com", 403)):
        assert server.http(cookie=session, origin=origin).get("/desk/v1/me").status_code == status
