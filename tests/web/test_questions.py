"""A question's card in Chromium, with LangChain's own middleware and `interrupt()` as people write it."""

import re
from contextlib import closing
from typing import Any, Literal, TypedDict

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from playwright.sync_api import expect
from pydantic import BaseModel, Field, field_validator

from counterfoil import add_gate, contract
from tests.server.desks import Desk, desks
from tests.support.agents import agent, call, pipeline
from tests.support.service import eventually
from tests.support.shops import FREE, Shop
from tests.web.pages import PHONE, button, press_at_once


class Delivery(BaseModel):
    floor: int = Field(ge=0)
    speed: Literal["slow", "fast"] = "slow"

    @field_validator("floor")
    @classmethod
    def exists(cls, floor):
        if floor == 13:
            raise ValueError("There is no such floor")
        return floor


def build(service):
    @tool
    def ship(order: str, boxes: int = 1, speed: Literal["slow", "fast"] = "slow") -> str:
        """Ship an order."""
        return str(service.send("ship", order=order, boxes=boxes, speed=speed))

    @tool
    def close(account: int) -> str:
        """Close an account."""
        return str(service.send("close", account=account))

    @tool
    def ask(about: str) -> str:
        """Ask the customer."""
        return "Nobody answered"

    def reviewed(*calls, **options):
        allowed = {"ship": True, "close": {"allowed_decisions": ["approve", "reject"]}}
        allowed["ask"] = {"allowed_decisions": ["respond"], "description": "The agent has a question for you"}
        return agent([ship, close, ask], list(calls), middleware=[HumanInTheLoopMiddleware(allowed, **options)])

    def asking(*given, then=lambda it: it, **named):
        return pipeline(("ask", lambda _: {"log": [then(interrupt(*given, **named))]}))

    def insist(_):
        answer = interrupt("How many?")
        while not answer.isdigit():
            answer = interrupt(f"{answer} is no number. How many?")
        return {"log": [answer]}

    config = {"allow_accept": True, "allow_edit": True, "allow_respond": False, "allow_ignore": True}
    request = {"action_request": {"action": "mail", "args": {"to": "ann"}}, "config": config, "description": "Send it?"}
    return {
        "batch": reviewed(call("ship", order="A1"), call("close", account=2**53 + 1), call("ask", about="colour")),
        "pair": reviewed(call("ship", order="A1"), call("ship", order="A2")),
        "each": reviewed(call("ship", order="B1"), interrupt_mode="per_call"),
        "inbox": asking([request]),
        "refund": asking("Approve the refund?", then=lambda it: "paid" if it else "kept"),
        "vague": asking({"question": "Refund of 50", "order": "A1"}, then=lambda it: "paid" if it else "kept"),
        "count": asking("How many?", then=int),
        "typed": asking("Where to?", response_schema=Delivery, then=lambda it: it.model_dump()),
        "maybe": asking("Any note?", response_schema=str | None),
        "speed": asking("How fast?", response_schema=Literal["slow", "fast"]),
        "colour": asking({"question": "Which colour?", "options": ["red", "green"]}),
        "insist": pipeline(insist),
        "stop": pipeline(("pay", lambda _: {"log": ["paid"]}), interrupt_before=["pay"]),
    }


shared, desk = desks(build)


@pytest.fixture
def full(pytestconfig):
    if not pytestconfig.getoption("--full"):
        pytest.skip("It runs with --full.")


class Asker:
    """Starts runs as alice, and shows their questions on her page and an operator's."""

    def __init__(self, desk, open_page):
        self.http = desk.server.http(desk.key)
        self.page = open_page(desk.server, desk.key)
        olga = desk.server.key("olga", "operator", tenant=desk.tenant)
        self.other = open_page(desk.server, olga, color_scheme="dark", **PHONE)
        for page in (self.page, self.other):
            expect(page.get_by_role("navigation", name="Pages")).to_be_visible()

    def show(self, graph, *pages):
        input = {"messages": ["Hello"], "log": [], "draft": {"floor": -1, "speed": "fast"}}
        self.run = self.http.post("/v1/runs", json={"graph": graph, "input": input, "wait": True}).json()
        for page in pages or (self.page, self.other):
            page.evaluate("it => { location.hash = it }", f"/inbox/question/{self.run['questions'][0]['id']}")
            expect(page.get_by_role("article")).to_contain_text(self.run["thread"])

    def both(self, name):
        """Press a button twice on both pages at once. One answer may count."""
        assert sorted(press_at_once(button(self.page, name), button(self.other, name))) == [200, 409]

    def output(self):
        def ended():
            run = self.http.get(f"/v1/runs/{self.run['id']}").json()
            return run["status"] == "succeeded" and run["output"]

        return eventually(ended)


@pytest.fixture
def asker(desk, open_page):
    return Asker(desk, open_page)


def choices_of(group):
    return group.locator("label")


def test_each_call_of_the_middleware_gets_its_own_decision_of_those_that_it_allows(asker, service, serious_faults):
    page, other = asker.page, asker.other
    asker.show("batch")
    for it in (page, other):
        shipping, ending, asking = (it.get_by_role("radiogroup").nth(at) for at in range(3))
        expect(choices_of(shipping)).to_have_text(["Approve", "Change it", "Reply instead", "Reject"])
        expect(choices_of(ending)).to_have_text(["Approve", "Reject"])
        expect(choices_of(asking)).to_have_text(["Reply instead"])
        shipping.get_by_label("Change it").check()
        it.get_by_label("Boxes").fill("3")  # Which the model left out, so only the tool's schema has it.
        ending.get_by_label("Reject").check()
        it.get_by_label("Reason", exact=True).fill("It has a balance")
        asking.get_by_label("Reply instead").check()
        it.get_by_label("Your reply").fill("Green")
    assert serious_faults(other) == []
    asker.both("Send the decisions")

    results = {it["name"]: it["content"] for it in asker.output()["messages"] if it["type"] == "tool"}
    assert (results["ask"], "It has a balance" in results["close"]) == ("Green", True)
    assert service.received() == [{"order": "A1", "boxes": 3, "speed": "slow"}]
    closed = "Approved with a change.*9007199254740993Rejected.*balance.*Replied instead.*Answered by (alice|olga)"
    expect(page.get_by_role("article")).to_contain_text(re.compile(closed))

    asker.show("each")
    expect(page.locator(".decision button")).to_have_text(["Approve", "Change it", "Reply instead", "Reject"])
    for it, speed in ((page, "fast"), (other, "slow")):
        it.locator("[data-action=edit]").click()
        it.get_by_label("Speed").select_option(label=speed)
    asker.both("Approve with this change")
    asker.output()
    [_, sent] = service.received()
    lost = other if sent["speed"] == "fast" else page
    expect(lost.get_by_role("alert")).to_have_text(re.compile(r"Your answer was not recorded\. It was .* by \w+\.$"))

    asker.show("pair")
    asker.both("Approve all 2")
    asker.output()
    assert service.count() == 4

    asker.show("inbox")
    expect(page.locator(".decision button")).to_have_text(["Approve", "Change it", "Skip it"])
    asker.both("Approve")
    assert asker.output()["log"] == [[{"type": "accept", "args": {"action": "mail", "args": {"to": "ann"}}}]]


def test_someone_who_follows_the_link_of_anothers_question_is_told_whose_it_is(desk, open_page):
    asked = {"graph": "refund", "input": {"log": []}, "wait": True}
    [question] = desk.server.http(desk.key).post("/v1/runs", json=asked).json()["questions"]

    page = open_page(
        desk.server, desk.server.key("bob", "finance", tenant=desk.tenant), f"/inbox/question/{question['id']}"
    )

    expect(page.get_by_role("alert")).to_have_text("This is for the person whose conversation it is, or an operator.")


def test_a_no_is_never_sent_as_text_and_a_refused_answer_says_why_and_stays(asker, serious_faults):
    page, other = asker.page, asker.other
    card, field = page.get_by_role("article"), page.get_by_label("Answer", exact=True)
    asker.show("refund")
    expect(card.get_by_role("heading")).to_have_text("Approve the refund?")
    asker.both("No")
    assert asker.output()["log"] == ["kept"]
    expect(card).to_contain_text(re.compile(r"Answered by (alice|olga)\..*No"))

    asker.show("vague")
    field.fill("  ")
    button(page, "Send the answer").click()
    expect(card).to_contain_text("Fill this in.")
    for it, text in ((page, "false"), (other, "No, keep it")):
        it.get_by_label("Answer", exact=True).fill(text)
        button(it, "Send the answer").dblclick()
        expect(it.get_by_role("alert")).to_contain_text("Nothing is sent yet")
    assert serious_faults(page) == []
    asker.both("Answer No")
    assert asker.output()["log"] == ["kept"]

    asker.show("maybe")
    for it in (page, other):
        button(it, "Send the answer").click()
        expect(it.get_by_role("alert")).to_contain_text("This answer is empty")
    asker.both("Send it empty")
    assert asker.output()["log"] == [None]

    asker.show("count", page)
    field.fill("a dozen")
    button(page, "Send the answer").click()
    expect(page.get_by_role("alert")).to_have_text("That answer was not taken. It needs a whole number.")
    page.reload()
    expect(page.get_by_role("alert")).to_have_text("That answer was not taken. It needs a whole number.")
    expect(field).to_have_value("a dozen")
    asker.http.post(f"/v1/runs/{asker.run['id']}/cancel")
    expect(card).to_contain_text("It closed with no answer: alice cancelled its run.")

    asker.show("typed")
    page.get_by_label("Floor").fill("13")
    button(page, "Send the answer").click()
    expect(page.get_by_role("alert")).to_have_text("That answer was not taken. floor: There is no such floor")
    for it in (page, other):
        it.get_by_label("Floor").fill("12")
    asker.both("Send the answer")
    assert asker.output()["log"] == [{"floor": 12, "speed": "slow"}]

    asker.show("insist", page)
    field.fill("twelve")
    button(page, "Send the answer").click()
    card.get_by_role("link", name="twelve is no number. How many?").click()
    expect(card).to_contain_text("It asks again, after this answer from alice")
    expect(field).to_have_value("twelve")

    asker.show("stop")
    asker.both("Carry on")
    assert asker.output()["log"] == ["paid"]


def test_every_other_decision_counts_once_and_is_in_its_formats_own_shape(full, asker, service):
    for graph, choice, label, name, expected in (
        ("each", "Reject", "Reason", "Reject it", "with reason: Not now"),
        ("each", "Reply instead", "Your reply", "Send the reply", "'Not now'"),
        ("each", None, None, "Approve", "'tool'"),
        ("inbox", "Change it", "To", "Approve with this change", "{'action': 'mail', 'args': {'to': 'Not now'}}"),
        ("inbox", None, None, "Skip it", "[{'type': 'ignore', 'args': None}]"),
        ("refund", None, None, "Yes", "'paid'"),
        ("speed", None, None, "fast", "['fast']"),
        ("colour", None, None, "green", "['green']"),
    ):
        asker.show(graph)
        for page in (asker.page, asker.other) if choice else ():
            button(page, choice).click()
            page.get_by_label(label, exact=True).fill("Not now")
        asker.both(name)
        assert expected in str(asker.output())
    assert service.count() == 1

    asker.show("vague")
    for page in (asker.page, asker.other):
        page.get_by_label("Answer", exact=True).fill("yes")
        button(page, "Send the answer").click()
    asker.both("Send it as words")
    [answered, *_] = asker.http.get("/v1/questions", params={"status": "answered"}).json()["items"]
    assert answered["answer"] == "yes"

    asker.show("vague")
    for page in (asker.page, asker.other):
        page.get_by_label("Answer", exact=True).fill("yes")
        button(page, "Send the answer").click()
    asker.both("Answer Yes")
    assert asker.output()["log"] == ["paid"]


def test_an_mcp_servers_question_and_a_contracts_get_their_own_fields(
    full, serve_on, sqlite_db, service, open_page, tmp_path
):
    class Draft(TypedDict):
        draft: Any

    def build():
        @contract
        def delivery(policy):
            return Delivery

        graph = StateGraph(Draft)
        graph.add_edge(START, add_gate(graph, delivery, key="draft", refine=lambda *_: {}, otherwise="ask"))
        tools = shop.tools(quote=FREE)
        return {"repair": graph} | {it: agent(tools, call("quote", order=it)) for it in ("A1", "plain")}

    with closing(Shop(tmp_path, service, None, "auto")) as shop:
        asker = Asker(Desk(serve_on(sqlite_db, build), service), open_page)
        page = asker.page

        asker.show("A1")
        expect(page.get_by_role("article").get_by_role("heading").first).to_have_text("Refund 100 on A1?")
        for it in (page, asker.other):
            button(it, "Answer it").click()
            it.get_by_label("Sure").select_option(label="Yes")
        asker.both("Send the answer")
        asker.output()
        assert service.count() == 1

        for name, outcome in (("Decline", "Not refunded."), ("Accept", "Done.")):
            asker.show("plain")
            asker.both(name)
            assert outcome in str(asker.output()["messages"][-2]["content"])
        assert service.count() == 2

    asker.show("repair", page)
    expect(page.get_by_label("What is wrong")).to_contain_text("floor")
    page.get_by_label("Floor", exact=True).fill("2")
    button(page, "Send the answer").click()
    assert asker.output()["draft"] == {"floor": 2, "speed": "fast"}
