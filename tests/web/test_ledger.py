"""The Ledger, the list of what she decided, and an auditor's console, in Chromium."""

import csv
import json
import re
from pathlib import Path

import pytest
from langgraph_sdk import Auth
from playwright.sync_api import expect

from tests.support.refunds import POLICY, SECRET, ask, decide, person, refunds
from tests.web.pages import PHONE, WIDE, button, link
from tests.web.test_contracts import node, project  # noqa: F401

ROLES = {"alice": [], "carol": [], "barred": [], "bob": ["finance"], "ann": ["auditor"], "slackbot": ["vouch:finance"]}
CLIENT = """
import { Live } from "./dist/index.js";

const [url, yes, no] = process.argv.slice(2), live = new Live(url, { token: "slackbot" });
const on_behalf_of = { id: "bob", roles: ["finance"] };
await live.approve(yes, undefined, { on_behalf_of });
await live.reject(no, "No", { on_behalf_of });
live.close();
"""


@pytest.fixture
def server(serve_on, sqlite_db, service, tmp_path):
    def build():
        auth = Auth()

        @auth.authenticate
        async def authenticate(authorization):
            name = authorization.removeprefix("Bearer ")
            return {"identity": name, "permissions": ROLES[name]}

        @auth.on
        async def admit(ctx, value):
            return ctx.user.identity != "barred"

        return {"agent": refunds(service), "auth": auth}

    (policy := tmp_path / "policy.yaml").write_text(json.dumps({"policies": {"main": POLICY}}))
    return serve_on(sqlite_db, build, manifest={"counterfoil": {"policy": str(policy)}})


@pytest.fixture
def asked(server):
    """By order, the approvals of a morning's work."""
    alice, bob, bot = (server.http(authorization=it) for it in ("alice", "bob", "slackbot"))
    ids = {order: ask(alice, order) for order in ("F-lamp", "F-chair-no", "F-sofa", "T-desk", "L-rug", "mug")}
    for reply in (
        decide(bob, ids["F-sofa"], "reject", reason="It was delivered"),
        decide(bob, ids["T-desk"]),
        decide(bot, ids["F-chair-no"], **person("Bob", "finance")),
        decide(bob, ids["F-lamp"], arguments={"cents": 90}),
    ):
        reply.raise_for_status()
    return ids


def rows(page):
    return page.locator(".entries li")


def test_each_person_is_told_what_they_decided_and_whose_actions_they_see(server, asked, open_page, serious_faults):
    page = open_page(server, "bob", "/decided", **PHONE)
    main = page.get_by_role("main")

    expect(rows(page)).to_have_text(
        [
            re.compile("^Refund 90 cents of order F-lamp Done .*You approved it with changed values"),
            re.compile("F-chair-no Refused .*You approved it through slackbot"),
            re.compile("T-desk Needs another approver"),
            re.compile("F-sofa Rejected .*You rejected it: It was delivered"),
        ]
    )
    assert serious_faults(page) == []
    page.get_by_label("Search").fill("chair")
    expect(rows(page)).to_have_count(1)
    rows(page).get_by_role("link").click()
    expect(page.get_by_role("article")).to_contain_text("The card has expired.")
    link(main, "Decided").click()
    expect(rows(page).get_by_role("link")).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("chair")

    link(page, "Ledger").click()
    expect(main).to_contain_text("your own conversations, and those that needed approval from your role")
    expect(rows(page)).to_have_count(4)
    page.get_by_label("Status").select_option(label="Not done")
    expect(rows(page)).to_have_text([re.compile("F-chair-no Not done .*Bob through slackbot. The card has expired")])
    assert serious_faults(page) == []
    page.get_by_label("To", exact=True).fill("2001-01-01")
    expect(main).to_contain_text("Nothing that you may see fits")
    expect(button(page, "Export for audit")).to_have_count(0)

    for name, words in (("carol", "No actions that you may see"), ("barred", "You may not see the ledger")):
        expect(open_page(server, name, "/ledger").get_by_role("main")).to_contain_text(words)


def test_an_auditor_reads_and_exports_and_is_refused_nothing(server, asked, open_page, serious_faults):
    page, refused = open_page(server, "ann", f"/inbox/approval/{asked['L-rug']}", **WIDE, color_scheme="dark"), []
    page.on("response", lambda it: it.status == 403 and refused.append(it.url))
    main, card = page.get_by_role("main"), page.get_by_role("article")

    expect(card).to_contain_text("Refund 120 cents of order L-rug")
    expect(card).to_contain_text("As an auditor you can read this, and cannot decide it.")
    expect(main.get_by_role("button")).to_have_count(0)
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Ledger", "Approvals"])
    link(page, "Its run").click()
    expect(main).to_contain_text(re.compile("^Run .*order L-rug", re.S))
    link(page.get_by_role("navigation"), "Approvals").click()
    expect(rows(page)).to_have_count(6)
    page.get_by_label("Search").fill("chair")
    expect(rows(page)).to_have_text([re.compile("alice asked, Bob through slackbot approved it")])
    assert serious_faults(page) == []

    page.goto(f"{server.url}/console/#/playground")
    expect(rows(page)).to_have_count(6)
    expect(main).to_contain_text("from everyone's conversations")
    button(page, "Export for audit").click()
    assert serious_faults(page) == []
    with page.expect_download() as download:
        button(page, "CSV").click()
    text = Path(download.value.path()).read_text("utf-8")
    assert (text[0], len(list(csv.DictReader(text.splitlines()))), SECRET in text) == ("\ufeff", 6, False)
    button(page, "Close").click()
    rows(page).filter(has_text="F-lamp").get_by_role("link").click()
    expect(card).to_contain_text("Done")
    page.goto(f"{server.url}/console/#/approvals/{asked['F-lamp']}")
    expect(card).to_contain_text("Changed and approved by bob")
    assert refused == []


def test_the_typescript_client_decides_for_someone(server, project):  # noqa: F811
    alice = server.http(authorization="alice")
    ids = [ask(alice, order) for order in ("F1", "F2")]
    project.write("web/client.js", CLIENT)
    node(project, "../node_modules/typescript/bin/tsc", "--noCheck", "--declaration", "false")

    assert node(project, "--experimental-websocket", "client.js", server.url, *ids).returncode == 0

    decisions = [alice.get(f"/v1/approvals/{id}").json()["decisions"][0] for id in ids]
    assert [(it["by"], it["via"], it["kind"]) for it in decisions] == [
        ("bob", "slackbot", kind) for kind in ("approved", "rejected")
    ]
