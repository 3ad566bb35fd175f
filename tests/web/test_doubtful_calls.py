"""A doubtful call's card in Chromium, and the TypeScript client's answers."""

import re

import pytest
from playwright.sync_api import expect

from tests.keeping.whole import back_up, restore
from tests.support.doubtful import refunded, refunding, start
from tests.support.service import eventually
from tests.web.pages import button
from tests.web.test_contracts import node, project  # noqa: F401

CLIENT = """
import { Live } from "./dist/index.js";

const [url, same, effect, isNew, refused] = process.argv.slice(2), live = new Live(url), rest = { rest_of_node: true };
await live.same(same, { effect, reason: "A typo", ...rest });
await live.approve(isNew, undefined, rest);
await live.reject(refused, "No", rest);
console.log(await live.same(same).catch((it) => it.code));
live.close();
"""


@pytest.fixture
def server(serve_on, sqlite_db, service):
    return serve_on(sqlite_db, lambda: refunding(service))


def receipts(http, run):
    def output():
        found = http.get(f"/v1/runs/{run['id']}").json()
        return found["status"] == "succeeded" and found["output"]

    return eventually(output)["receipts"]


def test_the_card_compares_and_takes_each_answer(server, service, open_page, serious_faults):
    key, operator = server.key("alice"), server.key("olga", "operator")
    alice = server.http(key)
    start(server.http(server.key("carol")), "lamp A1", "B1")
    start(alice, "lamp a1")
    requester, page = open_page(server, key), open_page(server, operator)

    expect(requester.get_by_role("article")).to_contain_text(
        re.compile("not shown to you.*role operator has to decide")
    )
    expect(requester.get_by_role("article").get_by_role("button")).to_have_count(0)
    expect(page.get_by_role("link", name="Doubtful call")).to_be_visible()
    expect(page.locator(".comparison > dl")).to_have_count(2)
    expect(page.locator(".is-different .string")).to_have_text(["lamp a1", "lamp A1"])
    expect(page.locator(".differs")).to_have_text(["a1", "A1"])
    assert serious_faults(page) == []
    button(page, "It is new: send it").click()
    eventually(lambda: service.count() == 3)

    run = start(alice, "lamp a1 ", "b1")
    at = f"/inbox/approval/{run['approvals'][0]['id']}"
    phone = open_page(server, operator, at, viewport={"width": 360, "height": 740}, color_scheme="dark")
    phone.get_by_label(re.compile('"lamp A1"')).check()
    expect(phone.locator(".is-different .string").last).to_have_text("lamp A1")
    phone.get_by_label(re.compile('"lamp a1"')).check()
    expect(phone.locator(".is-different")).to_contain_text("white space only")
    assert serious_faults(phone) == []
    button(phone, "It is the same").click()
    expect(phone.get_by_text("It is a repeat, so it was not sent again")).to_be_visible()
    page.get_by_role("link", name=re.compile('Doubtful call.*"b1"')).click()
    page.get_by_label("the others like it").check()
    button(page, "Reject").click()

    expect(page.get_by_text("Rejected, with the others like it, by olga")).to_be_visible()
    assert (receipts(alice, run), refunded(service)) == ([3, "rejected"], ["lamp A1", "B1", "lamp a1"])
    page.get_by_role("link", name="Its run").click()
    story = "Asked about a doubtful call.*Found to be the same.*Already done in other words.*Differs in: order"
    expect(page.locator(".timeline")).to_contain_text(re.compile(story, re.S))


def test_the_typescript_client_gives_each_answer(server, service, project):  # noqa: F811
    http = server.http()
    effect = start(http, "A1", "B1", "C1", "D1", "E1", "F1")["effects"][0]["id"]
    runs = [start(http, *orders) for orders in (("a1", "b1"), ("c1", "d1"), ("e1", "f1"))]
    same, new, refused = (it["approvals"][0]["id"] for it in runs)
    project.write("web/client.js", CLIENT)
    node(project, "../node_modules/typescript/bin/tsc", "--noCheck", "--declaration", "false")

    ran = node(project, "--experimental-websocket", "client.js", server.url, same, effect, new, refused)

    assert ran.stdout.strip() == "already_decided", ran.stderr
    assert [receipts(http, it) for it in runs] == [[1, 2], [7, 8], ["rejected"] * 2]


def test_after_a_restore_the_card_asks_whether_it_was_done(serve_on, sqlite_db, tmp_path, service, open_page):
    restore(back_up(sqlite_db, tmp_path / "backup"), restored := f"sqlite:///{tmp_path / 'restored.db'}")
    server = serve_on(restored, lambda: refunding(service))
    run = start(server.http(), "A1")
    page = open_page(server)

    expect(page.get_by_role("article")).to_contain_text("no record of it to compare with")
    expect(page.locator(".comparison")).to_have_count(0)
    button(page, "It was already done").click()
    page.get_by_role("link", name="the earlier one").click()
    page.get_by_label("It happened").check()
    page.get_by_label("Its result").fill('{"number": 7}')
    page.get_by_label("How do you know?").fill("It is on the statement")
    button(page, "Settle").click()

    assert (receipts(server.http(), run), service.count()) == ([7], 0)
