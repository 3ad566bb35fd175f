"""The console in Chromium, against a real server."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langgraph.types import interrupt
from playwright.sync_api import expect

from counterfoil import effect
from counterfoil.testing import ScriptedModel
from tests.cli.command import environment
from tests.support.agents import agent, call, model, pipeline
from tests.support.effects import make_refund
from tests.support.service import eventually
from tests.web.pages import ASK, button, link


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_chat_approve_reject_answer_and_fork(serve_on, sqlite_db, service, open_page):
    def build():
        first, second = (call("refund", order=order, cents=50) for order in ("L1", "L2"))
        chat = agent([make_refund(service, approve=True)], first, "Refunded", second, "Sorry")
        return {"agent": chat, "asking": pipeline(("ask", lambda _: {"log": [interrupt("Which lamp?")]}))}

    server = serve_on(sqlite_db, build)
    page = open_page(server, server.key("alice"), "/playground")
    log = page.get_by_role("log")

    say(page, "Refund L1")
    expect(button(page, "Approve")).to_be_enabled()
    page.get_by_label("Reason").press("Tab")
    page.keyboard.press("Enter")  # On Approve.
    expect(log).to_contain_text("Refunded")
    expect(page.locator(".ending")).to_contain_text("Finished")
    say(page, "And L2")
    held = []
    page.route("**/approve", lambda route: held.append(route))
    second_press = "it => it.dispatchEvent(new MouseEvent('click', {bubbles: true, cancelable: true, detail: 2}))"
    assert button(page, "Approve").evaluate(second_press) is False
    button(page, "Approve").click()
    other = open_page(server, server.key("olga", "operator"))
    other.get_by_label("Reason").fill("Only one")
    button(other, "Reject").click()
    expect(log).to_contain_text("Sorry")
    held.pop().continue_()
    expect(page.get_by_role("alert")).to_contain_text("Your decision was not recorded")
    expect(log).to_contain_text("Reason: Only one")

    link(page, "Ledger").click()
    page.get_by_label("Search").fill("l1")  # Not hexadecimal, or a random id would match it now and then.
    expect(page.locator(".entries li")).to_have_text([re.compile('Done .*"L1".*Approved by alice')])
    page.locator(".entries a").click()
    link(page, "Its run").click()
    link(page, "State").click()
    page.get_by_text("Step 1").click()
    button(page, "Fork from before this step").click()
    button(page, "Fork").click()
    expect(page.locator(".timeline")).to_contain_text(re.compile("Run forked.*Already done.*Run succeeded", re.S))
    assert service.received() == [{"order": "L1", "cents": 50}]

    link(page, "Playground").click()
    page.get_by_label("Graph").select_option("asking")
    page.get_by_label("Input as JSON").check()
    page.get_by_label("The graph's input").fill('{"log": []}')
    button(page, "Send").click()
    page.get_by_label("Answer").fill("The green one")
    button(page, "Send the answer").click()
    expect(log).to_contain_text("The green one")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key or token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_of_two_tabs_that_approve_at_once_one_is_told_that_it_lost(serve_on, sqlite_db, service, open_page):
    odd = "A1\u202e21\u200b<img src=x onerror=alert(1)>"

    def build():
        return agent([make_refund(service, approve=True, role="finance")], call("refund", order=odd, cents=2**53 + 1))

    server = serve_on(sqlite_db, build)
    alice, held = server.http(server.key("alice")), []
    pages = [open_page(server, server.key(name, "finance")) for name in ("bob", "dana")]
    for page in pages:
        expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
        page.route("**/approve", lambda route: held.append(route))
    alice.post("/v1/runs", json=ASK)

    for page in pages:
        arguments = page.get_by_label("The exact arguments")
        expect(arguments).to_have_text("orderA1U+202E21U+200B<img src=x onerror=alert(1)>cents9007199254740993")
        expect(page.get_by_role("article")).to_contain_text(re.compile("alice.*Please refund my lamp.*2[34] h"))
        button(page, "Approve").click()
    eventually(lambda: pages[0].wait_for_timeout(1) or len(held) == 2)
    for route in held:
        route.continue_()

    for page in pages:
        expect(page.get_by_text(re.compile("^Approved by (bob|dana),"))).to_be_visible()
    winner = alice.get("/v1/approvals").json()["items"][0]["decided_by"]
    won, lost = pages if winner == "bob" else reversed(pages)
    expect(lost.get_by_role("alert")).to_contain_text(re.compile(f"Your decision was not recorded.*{winner}"))
    expect(won.get_by_role("alert")).to_have_count(0)
    assert eventually(service.count) == 1


def test_what_changed_is_shown_when_an_approval_replaces_another(serve_on, sqlite_db, service, open_page):
    def build():
        refund = make_refund(service, approve=True)
        return pipeline(("pay", lambda _: refund("A1", 50 if service.first_time("pay") else 5000) and None))

    server = serve_on(sqlite_db, build)
    server.http().post("/v1/runs", json={"input": {"log": []}, "wait": True})
    page = open_page(server)

    button(page, "Approve").click()
    link(page, "A new request").click()

    expect(page.get_by_text("This replaces an earlier request")).to_be_visible()
    expect(page.locator(".changes")).to_have_text("centsBefore50After5000")
    assert service.count() == 0


def test_the_page_catches_up_after_its_server_is_killed_in_mid_stream(serve_on, sqlite_db, service, open_page):
    def build():
        class Halting(ScriptedModel):
            def _stream(self, *given, **named):
                for chunk in super()._stream(*given, **named):
                    if chunk.text == "four ":
                        service.wait("go on")
                    yield chunk

        @effect(key=None)
        def note() -> str:
            """Take a note."""
            return str(service.send("note"))

        return create_agent(Halting(script=model(call("note"), "one two three four five").script), [note])

    server = serve_on(sqlite_db, build)
    chat = open_page(server, at="/playground")
    say(chat, "Count")
    expect(chat.locator(".draft")).to_have_text("one two three")
    [run] = server.http().get("/v1/runs").json()["items"]
    timeline = open_page(server, at=f"/runs/{run['id']}")
    expect(timeline.locator(".timeline")).to_contain_text("Effect committed")

    server.kill()
    expect(chat.get_by_text("Reconnecting")).to_be_visible()
    server.start()
    expect(timeline.locator(".timeline")).to_contain_text("Taken over")
    expect(chat.get_by_text("Live", exact=True)).to_be_visible()
    expect(chat.locator(".bubble")).to_have_text(["Count", "one two three"])
    service.signal("go on")

    expect(chat.locator(".ending")).to_contain_text("Finished")
    expect(chat.locator(".bubble")).to_have_text(["Count", "one two three four five"])
    events = server.http().get("/v1/events", params={"thread": run["thread"]}).json()["items"]
    expect(timeline.locator(".timeline li")).to_have_count(len(events))
    assert service.count() == 1


@pytest.fixture
def demo(tmp_path):
    command, env = [sys.executable, "-m", "counterfoil", "demo", "--serve"], environment(TMPDIR=str(tmp_path))
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield SimpleNamespace(url=re.search(r"(http\S+)/console/", process.stdout.readline())[1])
        finally:
            process.terminate()
    assert (process.returncode, list(tmp_path.glob("counterfoil-demo-*"))) == (0, [])


def test_the_demos_pages_pass_axe_and_its_unknown_mail_is_settled(demo, open_page, serious_faults):
    wide = open_page(demo)
    phone = open_page(demo, viewport={"width": 360, "height": 740}, color_scheme="dark")
    faults = {}
    for page, name in ((wide, "wide"), (phone, "phone")):
        for step, shows in (
            (page.get_by_role("link", name="Approval"), "What led to it"),
            (link(page, "Runs").first, "ticket-101"),
            (page.get_by_role("row", name="ticket-102").get_by_role("link"), "The chair has to come back"),
            (link(page, "Graph"), "Path taken: start → model → tools → model → tools → model → end"),
            (link(page, "State"), "Step 5"),
            (link(page, "Trace"), "execute_tool look_up_order"),
            (link(page, "ticket-102"), "I could not refund"),
            (link(page, "Reliability"), "These runs met no gate"),
            (link(page, "Ledger"), "Mail the customer of order A2"),
            (page.locator(".entries a", has_text="Not known"), "The mail service did not answer"),
        ):
            step.click()
            expect(page.get_by_role("main")).to_contain_text(shows)
            faults[name, shows] = serious_faults(page)
    assert {page: found for page, found in faults.items() if found} == {}

    phone.get_by_label("It happened").check()
    phone.get_by_label("Its result").fill("sent")
    phone.get_by_label("How do you know?").fill("It is in the outbox")
    button(phone, "Settle").click()

    expect(wide.get_by_role("article")).to_contain_text(re.compile("Done.*It is in the outbox"))
    expect(wide.locator(".count")).to_have_text("1")


def test_signing_in_and_the_pages_own_defences(serve_on, sqlite_db, open_page, serious_faults):
    server = serve_on(sqlite_db, lambda: agent([]))
    key = server.key("alice")
    page = open_page(server, "cf_guess", "/runs/" + "0" * 32)
    expect(page.get_by_role("alert")).to_contain_text("not accepted")
    assert serious_faults(page) == []

    page.get_by_label("API key or token").fill(key)
    button(page, "Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("There is no run")
    server.revoke(key)
    expect(page.get_by_label("API key or token")).to_be_visible()

    headers = server.http().get("/console/").headers
    assert {"default-src 'none'", "frame-ancestors 'none'"} < set(headers["content-security-policy"].split("; "))
    assert [server.http().get(f"/console/{it}").status_code for it in ("..%2Fapp.py", "%00", "x" * 5000)] == [404] * 3
