"""Signing in at a real provider, and each way in which that is refused."""

import time

import pytest
from joserfc.jwk import OctKey, RSAKey
from sqlalchemy import select

from counterfoil.server.sso.cookies import Cookie, SignIn
from counterfoil.store import schema
from tests.server.sso.browsers import query_of
from tests.support.agents import pipeline
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory, running_provider):
    folder = tmp_path_factory.mktemp("sso")
    with Server(folder / "project", f"sqlite:///{folder}/test.db", lambda: pipeline(lambda _: {})) as server:
        yield running_provider.connect(server, COUNTERFOIL_OIDC_TENANT_CLAIM="org.name")


@pytest.fixture(autouse=True)
def people(provider):
    provider.add("ann", "Finance team", "operator", "service", org={"name": "acme"})


def rows(server):
    return server.write(lambda tx: tx.all(select(schema.console_sessions)))


def test_a_person_gets_their_tenant_and_only_the_mapped_roles(server, browse):
    browser = browse(server)
    assert browser.me == "unauthenticated"  # Though the database has no key.

    url = browser.begin(page="/inbox?run=1")
    reply = browser.get(browser.at_provider(url, "ann"))

    assert query_of(url)["code_challenge_method"] == "S256"
    assert reply.headers["location"] == f"{server.url}/console/#/inbox?run=1"
    assert reply.headers.get_list("set-cookie")[0].partition("; ")[2] == "HttpOnly; Path=/; SameSite=strict"
    me = browser.get("/v1/me").json()
    assert (me["id"], me["tenant"], me["roles"]) == ("ann@example.com", "acme", ["finance"])
    assert browser.cookie[-64:] not in str(rows(server))


@pytest.mark.parametrize("page", ["//elsewhere.example", "https://elsewhere.example", "\r\nX: y", "é" * 5000])
def test_the_way_back_leads_only_to_the_console(server, browse, page):
    browser = browse(server)

    reply = browser.get(browser.at_provider(browser.begin(page=page), "ann"))

    assert reply.headers["location"].startswith(f"{server.url}/console/#")
    assert browser.me == "ann@example.com"


def test_beginning_stores_nothing_and_tabs_do_not_disturb_each_other(server, browse):
    browser, before = browse(server), rows(server)

    first, second = browser.begin(), browser.begin()

    assert rows(server) == before
    assert [browser.finish(browser.at_provider(it, "ann")) for it in (first, second)] == [None, None]


def test_a_wrong_code(server, browse):
    browser = browse(server)

    assert browser.finish(browser.at_provider(browser.begin(), "ann").replace("code=", "code=x")) == "bad_code"


@pytest.mark.parametrize("is_used", [True, False], ids=["used", "fresh"])
def test_the_code_of_another_sign_in(server, browse, is_used):
    first, second = browse(server), browse(server)
    callback = first.at_provider(first.begin(), "ann")
    assert not is_used or first.finish(callback) is None

    own_state = callback.replace(query_of(callback)["state"], query_of(second.begin())["state"])

    assert second.finish(own_state) == "bad_code"


def test_only_the_browser_that_began_can_finish_and_only_with_its_state(server, browse):
    browser, other = browse(server), browse(server)
    callback = browser.at_provider(browser.begin(), "ann")
    other.cookies.set(Cookie.of_sign_in(server.url, query_of(callback)["state"]).name, SignIn.begin("").secret)

    assert browse(server).finish(callback) == "bad_state"
    assert other.finish(callback) == "bad_state"
    assert browser.finish(callback.replace("state=", "state=x")) == "bad_state"
    assert browser.finish(callback) is None


def test_a_state_counts_once_even_with_its_cookie_and_a_new_code(server, browse):
    browser, copy = browse(server), browse(server)
    url = browser.begin()
    copy.cookies.update(browser.cookies)
    assert browser.finish(browser.at_provider(url, "ann")) is None
    browser.post("/console/sso/sign-out")

    assert copy.finish(copy.at_provider(url, "ann")) == "bad_state"


def test_a_sign_in_that_took_too_long(server, browse):
    browser, late = browse(server), SignIn(f"{time.time() - 1}~secret~")
    browser.cookies.set(Cookie.of_sign_in(server.url, late.state).name, late.secret)

    assert browser.finish(f"/console/sso/callback?code=any&state={late.state}") == "bad_state"


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({}, None),
        ({"aud": "another-application"}, "bad_token"),
        ({"azp": "another-application"}, "bad_token"),
        ({"iss": "https://elsewhere.example"}, "bad_token"),
        ({"exp": 1_000_000_000}, "bad_token"),
        ({"nonce": "another"}, "bad_token"),
        ({"nonce": None}, "bad_token"),
        ({"key": RSAKey.generate_key(2048)}, "bad_token"),
        ({"key": OctKey.generate_key(256), "alg": "HS256"}, "bad_token"),
        ({"alg": "none"}, "bad_token"),
        ({"sub": "bob", "groups": None}, "bad_token"),  # Userinfo, which is then asked, tells of Ann.
    ],
    ids=lambda it: "+".join(it) if isinstance(it, dict) else it,
)
@pytest.mark.filterwarnings("ignore::joserfc.errors.SecurityWarning")
def test_the_id_token_is_checked(server, browse, provider, changes, refused):
    browser = browse(server)
    asked = query_of(url := browser.begin())
    person = {"sub": "ann", "email": "a@example.com", "email_verified": True, "groups": ["Staff"], "org.name": "acme"}
    provider.set(idToken=provider.token(**person | {"aud": asked["client_id"], "nonce": asked["nonce"]} | changes))

    assert browser.finish(browser.at_provider(url, "ann")) == refused


@pytest.mark.parametrize(
    ("claims", "refused", "logged"),
    [
        ({"org": {}}, "no_tenant", "The claim 'org.name', which $COUNTERFOIL_OIDC_TENANT_CLAIM names, is missing"),
        ({"email_verified": False}, "unverified_email", "does not say that 'eve@example.com' is verified"),
        ({"groups": ["operator"]}, "no_access", "eve@example.com has nothing in the claim 'groups'"),
    ],
    ids=["no tenant", "unverified", "no group"],
)
def test_a_person_whom_the_claims_do_not_place(server, browse, provider, claims, refused, logged):
    provider.add("eve", "Staff", **{"org": {"name": "acme"}} | claims)
    browser, before = browse(server), rows(server)

    assert browser.sign_in("eve") == refused
    assert (browser.me, rows(server)) == ("unauthenticated", before)
    assert logged in server.log


def test_cancelling_at_the_provider(server, browse):
    browser = browse(server)

    assert browser.finish(browser.at_provider(browser.begin(), "ann", cancel="yes")) == "provider_denied"


def test_a_new_signing_key_counts_at_once_and_the_old_one_no_longer(server, browse, provider):
    browse(server, "ann")
    browser = browse(server)
    asked = query_of(url := browser.begin())
    old = provider.token(sub="ann", aud=asked["client_id"], nonce=asked["nonce"])

    provider.rotate_key()

    assert browse(server).sign_in("ann") is None
    provider.set(idToken=old)
    assert browser.finish(browser.at_provider(url, "ann")) == "bad_token"


def test_claims_that_are_only_in_userinfo_at_a_provider_with_no_sign_out(server, browse, provider, request):
    request.addfinalizer(provider.configure)
    provider.configure(is_token_thin=True, signs_out=False)

    browser = browse(server, "ann")

    assert browser.get("/v1/me").json()["roles"] == ["finance"]
    assert browser.post("/console/sso/sign-out").json() == {"url": None}
    assert query_of(browser.begin(fresh=True))["prompt"] == "login"


def test_a_provider_that_is_down_stops_only_signing_in(server, browse, provider):
    working, halfway = browse(server, "ann"), browse(server)
    callback, cookie = halfway.at_provider(halfway.begin(), "ann"), working.cookie

    provider.set(isDown=True)
    server.restart()

    assert halfway.finish(callback) == "provider_unavailable"
    assert halfway.begin(page="/runs") == f"{server.url}/console/?refused=provider_unavailable#/runs"
    assert working.me == "ann@example.com"
    assert working.post("/console/sso/sign-out").json() == {"url": None}
    assert server.http(cookie=cookie).get("/v1/me").json()["code"] == "signed_out"
    provider.set(isDown=False)
    assert halfway.sign_in("ann") is None
