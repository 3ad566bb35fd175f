"""Signing out of the console, in Chromium, with several tabs of one browser."""

import pytest
from playwright.sync_api import expect

from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.web.pages import ASK, button


@pytest.fixture
def server(serve_on, sqlite_db, service):
    return serve_on(sqlite_db, lambda: agent([make_refund(service, approve=True)], call("refund", order="A1", cents=5)))


def key_field(page):
    return page.get_by_label("API key or token")


def sign_in(page, key, *, stay=False):
    key_field(page).fill(key)
    page.get_by_label("Stay signed in").set_checked(stay)
    button(page, "Sign in").click()
    expect(button(page, "Sign out")).to_be_visible()


def new_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


@pytest.mark.parametrize("stay", [True, False], ids=["on the device", "in each tab"])
def test_every_tab_is_signed_out(server, open_page, stay):
    key = server.key("alice")
    server.http(key).post("/v1/runs", json=ASK)
    first, elsewhere = open_page(server), open_page(server, key)
    sign_in(first, key, stay=stay)
    second, away = new_tab(first), new_tab(first)
    for tab in (second, away):
        if not stay:
            sign_in(tab, key)
        expect(button(tab, "Approve")).to_be_visible()
    away.goto(f"{server.url}/ok")  # It keeps its storage, and runs none of the console's code.

    button(first, "Sign out").click()

    expect(key_field(second)).to_be_visible()
    sign_in(first, server.key("bob"))  # The next person's session must not revive the last one's key.
    away.go_back()
    second.reload()
    for tab in (second, away):
        expect(key_field(tab)).to_be_visible()
        assert key not in tab.evaluate("JSON.stringify([sessionStorage, localStorage])")
    expect(button(elsewhere, "Approve")).to_be_enabled()


def test_tabs_keep_their_own_keys_until_then(server, open_page):
    alice, bob = server.key("alice"), server.key("bob")
    first = open_page(server)
    sign_in(first, alice)
    second = new_tab(first)
    sign_in(second, bob, stay=True)

    first.reload()

    for tab, name in ((first, "alice"), (second, "bob"), (new_tab(first), "bob")):
        expect(tab.locator(".who .name")).to_have_text(name)


def test_a_wrong_key_is_not_kept_and_the_next_person_begins_at_the_inbox(server, open_page):
    alice, bob = server.key("alice"), server.key("bob")
    page = open_page(server, at="/runs")

    def stored():
        return page.evaluate("JSON.stringify([sessionStorage, localStorage])")

    key_field(page).fill("cfk_mistyped")
    page.get_by_label("Stay signed in").check()
    button(page, "Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("not accepted")
    assert "mistyped" not in stored()

    sign_in(page, alice, stay=True)
    expect(page).to_have_url(f"{server.url}/console/#/runs")
    button(page, "Sign out").click()
    sign_in(page, bob, stay=True)
    expect(page).to_have_url(f"{server.url}/console/#/inbox")

    server.revoke(bob)
    expect(page.get_by_role("alert")).to_contain_text("no longer accepted")
    assert bob not in stored()
