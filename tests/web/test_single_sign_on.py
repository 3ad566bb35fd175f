"""Single sign-on in Chromium, at a real provider."""

import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from counterfoil.store import schema
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.identity_provider import IdentityProvider
from tests.support.service import eventually
from tests.web.pages import ASK, PHONE, button, press_at_once

PROXY = Path(__file__).parents[1] / "support" / "proxy.mjs"


@pytest.fixture(scope="module")
def provider():
    with IdentityProvider() as provider:
        provider.add("ann", "Finance team")
        provider.add("bob", "Finance team")
        provider.add("eve", "Visitors")
        yield provider


@pytest.fixture
def server(serve_on, sqlite_db, service):
    def build():
        return agent([make_refund(service, approve=True, role="finance")], call("refund", order="A1", cents=5))

    return serve_on(sqlite_db, build)


@pytest.fixture
def approval(server):
    return server.http(server.key("carl")).post("/v1/runs", json=ASK).json()["approvals"][0]["id"]


@pytest.fixture
def proxy(server):
    command = ["node", PROXY, "/agents", str(server.port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield SimpleNamespace(url=process.stdout.readline().strip())


@pytest.fixture
def other_site():
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(b"<title>Another port</title>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/"
        site.shutdown()


def name_on(page):
    return page.locator(".who .name")


def new_tab(page, url=None):
    tab = page.context.new_page()
    tab.goto(url or page.url)
    return tab


def expire(server, context):
    """Leaves the row and the cookie as they are once their time has passed."""
    [cookie] = [it for it in context.cookies() if it["name"].endswith("-session")]
    context.add_cookies([{**cookie, "value": "1~over"}])
    server.write(lambda tx: tx.execute(schema.console_sessions.update().values(ends_at=tx.now)))


def test_a_day_behind_a_proxy(server, proxy, provider, approval, open_page, serious_faults, service):
    server.restart(env=provider.settings_for(proxy.url))
    item = f"{proxy.url}/console/#/inbox/approval/{approval}"
    page = open_page(proxy, provider=provider, **PHONE, at=item.partition("#")[2])
    page.clock.install()

    provider.sign_in(page, "eve")
    expect(page.get_by_role("alert")).to_contain_text("has not been given access")
    assert serious_faults(page) == []

    provider.sign_in(page, "ann")  # The provider remembers Eve, and asks all the same.
    page.get_by_label("Reason").fill("The lamp came broken")
    expect(page).to_have_url(item)
    expect(page.locator(".connection")).to_have_text("Live")
    assert "session" not in page.evaluate("document.cookie + JSON.stringify(localStorage)")

    expire(server, page.context)
    expect(page.get_by_text("Your session has expired")).to_be_visible()
    expect(page.get_by_label("Reason")).to_be_hidden()
    page.clock.fast_forward("01:00:00")  # Long enough for what was read to leave the cache.
    assert serious_faults(page) == []
    button(page, "Sign in").click()
    expect(page.get_by_label("Reason")).to_be_visible()
    expect(page.get_by_label("Reason")).to_have_value("The lamp came broken")
    expect(page.locator(".connection")).to_have_text("Live")
    button(page, "Approve").click()
    eventually(service.count)
    [effect] = server.http(server.key("olga", "operator")).get("/v1/effects").json()["items"]
    assert effect["approved_by"] == ["ann@example.com"]

    other = new_tab(page)
    expect(name_on(other)).to_have_text("ann@example.com")
    button(page, "Sign out").click()
    button(page, "Yes").click()
    for tab in (page, other):
        expect(button(tab, "Sign in")).to_be_visible()
    provider.sign_in(other, "bob")
    for tab in (other, page):
        expect(name_on(tab)).to_have_text("bob@example.com")
        expect(tab).not_to_have_url(re.compile(approval))


def test_other_pages_and_other_people_in_one_browser(server, provider, approval, open_page, other_site, service):
    page = open_page(provider.connect(server), provider=provider, at=f"/inbox/approval/{approval}", **PHONE)
    provider.sign_in(page, "ann")
    expect(button(page, "Approve")).to_be_enabled()

    foreign = new_tab(page, other_site)  # The same site, so the browser does send the cookie.
    with foreign.expect_response(f"{server.url}/threads") as posted:
        foreign.evaluate(
            "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(() => {})",
            f"{server.url}/threads",
        )
    assert posted.value.status == 403  # With no cookie it would be 401.
    connect = "url => new Promise(end => { const it = new WebSocket(url); it.onopen = it.onclose = e => end(e.type) })"
    assert foreign.evaluate(connect, f"ws://127.0.0.1:{server.port}/v1/ws") == "close"

    bobs = open_page(server, provider=provider)
    provider.sign_in(bobs, "bob")
    expect(name_on(bobs)).to_have_text("bob@example.com")
    held = []
    page.route("**/v1/me", lambda route: held.append(route))  # So that the tab cannot notice before it is used.
    page.context.add_cookies(bobs.context.cookies())
    with page.expect_response("**/approve") as approved:
        button(page, "Approve").click()
    assert (approved.value.json()["code"], service.count()) == ("other_user", 0)
    eventually(lambda: page.wait_for_timeout(1) or held)
    page.unroute("**/v1/me")  # Which lets them go on.
    expect(name_on(page)).to_have_text("bob@example.com")
    expect(page).not_to_have_url(re.compile(approval))

    second = new_tab(page)
    statuses = press_at_once(button(page, "Sign out"), button(second, "Sign out"), url="**/sso/sign-out")
    assert statuses == [200, 200]
    expect(bobs.get_by_text("You have been signed out")).to_be_visible()
