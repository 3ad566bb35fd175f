"""The Playground in Chromium: what is typed is kept, and is sent once."""

import enum
import re
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal, TypedDict

from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from playwright.sync_api import expect
from pydantic import BaseModel, Field

from tests.server.desks import desks
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.web.pages import PHONE, button, link, press_at_once


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Part(BaseModel):
    name: str
    parts: list["Part"] = []
    spare: "Part | None" = None


class Order(BaseModel):
    account: int = Field(description="As on the statement")
    total: Decimal = Field(gt=0, le=500)
    speed: Speed
    due: date
    product: Part
    note: str | None
    is_gift: bool = True
    size: Literal["S", "L"] | None = "S"
    at: datetime | None = None
    tags: list[str] = []
    counts: dict[str, int] = {}
    extra: Any = None


class Joke(TypedDict):
    topic: str
    joke: str


class Support(MessagesState):
    customer: str


def graph(state, work):
    return StateGraph(state).add_node("work", work).add_edge(START, "work")


def build(service):
    @entrypoint()
    def shout(text: str) -> str:
        return f"{text.upper()} {interrupt('Anything else?')}"

    @entrypoint()
    def total(amounts: list[int]) -> int:
        return sum(amounts)

    def take(order):
        service.send("order", **order.model_dump(mode="json", exclude_unset=True))

    return {
        "agent": agent(
            [make_refund(service, approve=True)], "Hello", "Again", *[call("refund", order="L1", cents=5)] * 3
        ),
        "order": graph(Order, take),
        "joke": graph(Joke, lambda state: {"joke": f"A joke on {state['topic']}"}),
        "support": graph(Support, lambda state: {"messages": [("ai", f"Hello {state['customer']}")]}),
        "shout": shout,
        "total": total,
    }


shared, desk = desks(build)


def lose_the_next_reply(page):
    page.route("**/v1/runs", lambda route: (route.fetch(), route.abort()), times=1)


def test_a_message_outlasts_what_goes_wrong_and_is_sent_once(desk, open_page, serious_faults):
    page = open_page(desk.server, desk.key, "/playground")
    message, ending = page.get_by_label("Message", exact=True), page.locator(".ending")

    message.fill("Where is my lamp?")
    link(page, "Ledger").click()
    link(page, "Playground").click()
    lose_the_next_reply(page)
    message.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("may or may not have been sent")
    page.reload()
    expect(message).to_have_value("Where is my lamp?")
    button(page, "Send").dblclick()
    expect(page.locator(".bubble")).to_have_text(["Where is my lamp?", "Hello"])
    expect(ending).to_contain_text("Finished")
    expect(message).to_have_value("")
    assert desk.listed("runs", "request") == [("Where is my lamp?",)]

    phone = open_page(desk.server, desk.key, "/playground", color_scheme="dark", **PHONE)
    phone.get_by_role("link", name="Where is my lamp?").click()
    expect(phone.locator(".ending")).to_contain_text("Finished")
    tabs = (page, phone)

    def both(name, text):
        """Returns the tab that lost, which keeps its text and says why."""
        statuses = press_at_once(*(button(it, name) for it in tabs))
        assert sorted(statuses) == [200, 409]
        [(request,)] = desk.listed("runs", "request")[-1:]
        lost = tabs[request == f"{text} 0"]
        expect(lost.get_by_role("alert")).to_contain_text("It was not sent. This conversation has moved on")
        expect(lost.get_by_label("Message", exact=True)).to_have_value(re.compile(text))

    def write(text):
        for at, it in enumerate(tabs):
            it.get_by_label("Message", exact=True).fill(f"{text} {at}")

    write("It is late")
    both("Send", "It is late")
    expect(page.locator(".bubble").last).to_have_text("Again")
    expect(ending).to_contain_text("Finished")
    message.fill("Refund it")
    message.press("Enter")
    for it in tabs:
        expect(button(it, "Approve")).to_be_visible()
        expect(it.locator(".ending")).to_contain_text("Waiting")

    write("Never mind")
    for it in tabs:
        button(it, "Send").click()
        expect(it.get_by_role("dialog")).to_contain_text("It is still waiting for an approval")
    assert serious_faults(phone) == []
    both("Stop it and send this", "Never mind")
    for it in tabs:
        expect(it.get_by_role("log")).to_contain_text("Never mind")
        expect(it.locator(".ending")).to_contain_text("Waiting")
        button(it, "Cancel the run").click()
    assert serious_faults(page) == []
    assert sorted(set(press_at_once(*(button(it, "Cancel it") for it in tabs)))) == [200, 409]
    expect(ending).to_contain_text("Stopped")
    assert desk.listed("runs", "status") == [("succeeded",)] * 2 + [("cancelled",)] * 2

    button(page, "New conversation").click()
    message.fill("My card is 4111")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key or token")).to_be_visible()
    assert "My card" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_label("API key or token").fill(desk.server.key("bob", tenant=desk.tenant))
    page.keyboard.press("Enter")
    link(page, "Playground").click()
    expect(page.get_by_role("navigation", name="Your conversations")).to_contain_text("None yet")
    expect(message).to_have_value("")


def test_a_graph_with_no_messages_gets_a_form_from_its_input_schema(desk, service, open_page, serious_faults):
    page = open_page(desk.server, desk.key, "/playground?graph=order", timezone_id="Asia/Kolkata")
    log, ending = page.get_by_role("log"), page.locator(".ending")

    def field(name):
        return page.get_by_label(name, exact=True)

    field("Account").fill("9007199254740993")
    field("Total").fill("500.01")
    field("Extra").fill('{"half": ')
    button(page, "Add to Tags").click()
    button(page, "Send").click()
    page.reload()
    expect(field("Extra")).to_have_value('{"half": ')
    button(page, "Send").click()
    problems = [
        "It has to be more than 0 and at most 500.",
        "Choose one.",
        *["Fill this in."] * 3,
        re.compile("as JSON"),
    ]
    expect(page.locator("small.bad:not(:empty)")).to_have_text(problems)
    expect(field("Message")).to_have_count(0)
    assert serious_faults(page) == []

    field("Total").fill("19.90")
    field("Speed").select_option(label="fast")
    field("Due").fill("2031-02-03")
    field("Name").fill("Lamp")
    button(page, "Add Spare").click()
    field("Name").last.fill("Bulb")
    field("No value for Size").check()
    field("At").fill("2031-02-03T10:30")
    field("Tags 1").fill("<b>false</b>")
    field("A new name in Counts").fill("__proto__")
    page.keyboard.press("Enter")
    field("__proto__").fill("2")
    field("Extra").fill('{"half": 0.5}')
    assert press_at_once(button(page, "Send")) == [200]
    expect(ending).to_contain_text("Finished")
    assert service.received() == [
        {
            "account": 2**53 + 1,
            "total": "19.90",
            "speed": "fast",
            "due": "2031-02-03",
            "note": None,
            "product": {"name": "Lamp", "spare": {"name": "Bulb"}},
            "size": None,
            "at": "2031-02-03T10:30:00+05:30",
            "tags": ["<b>false</b>"],
            "counts": {"__proto__": 2},
            "extra": {"half": 0.5},
        }
    ]
    expect(log.locator(".result")).to_contain_text("Account9007199254740993Total19.90")

    def begin(graph):
        button(page, "New conversation").click()
        field("Graph").select_option(graph)

    begin("joke")
    field("Topic").fill("cats")
    button(page, "Send").click()
    expect(log.locator(".result")).to_contain_text("TopiccatsJokeA joke on cats")
    other = open_page(desk.server, desk.key, page.url.partition("#")[2].replace("graph=joke&", ""))
    for it in (page, other):
        expect(it.locator(".ending")).to_contain_text("Finished")
        it.get_by_label("Topic").fill("dogs")
    assert sorted(press_at_once(button(page, "Send"), button(other, "Send"))) == [200, 409]
    assert desk.listed("runs", "graph") == [("order",), ("joke",), ("joke",)]

    begin("support")
    field("Customer").fill("Ann")
    field("Message").fill("Hi")
    lose_the_next_reply(page)
    field("Message").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("may or may not")
    field("Message").press("Enter")
    expect(page.locator(".bubble")).to_have_text(["Hi", "Hello Ann"])
    expect(ending).to_contain_text("Finished")
    field("Message").fill("Still me")
    lose_the_next_reply(page)
    field("Message").press("Enter")
    expect(page.locator(".bubble")).to_have_text(["Hi", "Hello Ann", "Still me", "Hello Ann"])
    expect(field("Message")).to_have_value("")

    begin("shout")
    field("Input").fill("hey")
    button(page, "Send").click()
    field("Answer").fill("there")
    button(page, "Send the answer").click()
    expect(log.locator(".result")).to_contain_text("HEY there")

    begin("total")
    expect(page.locator(".composer legend")).to_have_css("clip-path", "none")  # Or there would be only "Add".
