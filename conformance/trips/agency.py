"""The graph: a flight, a hotel, a passport and a charge, all undone if one of them falls through."""

from functools import partial
from typing import TypedDict
from xmlrpc.client import ServerProxy

from langgraph.graph import END, START, StateGraph

from conformance.trips.plans import BANK_SECONDS, PASSPORT_SECONDS
from counterfoil import (
    Accepted,
    Applied,
    Declined,
    NeverApplied,
    NotSeen,
    TimedOut,
    current,
    effect,
    sleep,
    undo,
    wait_for,
)
from counterfoil.store.effects import completions, ledger
from counterfoil.store.undoing import stuck_undos

POLICY = "{mode: usual, policies: {usual: {undo_on: [failed]}}}"


class Order(TypedDict):
    trip: str
    card: str
    fails: bool
    is_paid: bool


def _take_out(guard):
    if guard == "no-resend":  # A lookup counts as a person.
        ledger.mark_not_applied = partial(ledger.mark_not_applied, by="a lookup")
    if guard == "early":
        completions._keep = lambda *_: None
    if guard == "inbox":
        stuck_undos.add = lambda *_: None


def build(url, without):
    _take_out(without)

    def ask(method, *arguments):
        with ServerProxy(url, allow_none=True) as suppliers:
            return getattr(suppliers, method)(*arguments)

    def find_room(trip):
        number = ask("find", trip, "hotel", current().idempotency_key)
        return Applied(number) if number else NotSeen()

    def find_transfer(trip):
        status, number = ask("status", trip, current().idempotency_key, current().reference)
        if status == "refusal":
            raise Declined("No funds.")
        if status == "transfer":
            raise Accepted(number, within=BANK_SECONDS)
        return {"charge": Applied(number), "denied": NeverApplied(), "unseen": NotSeen()}[status]

    @effect(key="{trip}", dedupe_window="24h")
    def flight(trip: str) -> int:
        return ask("book", trip, "flight", current().idempotency_key)

    @effect(key="{trip}", lookup=find_room)
    def hotel(trip: str) -> int:
        if (number := ask("book", trip, "hotel", current().idempotency_key)) is None:
            raise Declined("The hotel is full.")
        return number

    @effect(key="{trip}", lookup=find_transfer)
    def charge(trip: str, card: str) -> int:
        raise Accepted(ask("transfer", trip, card, current().idempotency_key), within=BANK_SECONDS)

    def declare_undo(original):
        @effect(key="{trip}", name=f"cancel_{original.__name__}", undoes=original, dedupe_window="24h")
        def cancel(trip: str) -> None:
            if not ask("cancel", trip, original.__name__, current().undoing.result, current().idempotency_key):
                raise Declined("It cannot be cancelled.")

    for original in (flight, hotel, charge):
        declare_undo(original)

    def book(order: Order):
        try:
            flight(order["trip"])
            hotel(order["trip"])
            wait_for("passport", timeout=PASSPORT_SECONDS)
            charge(order["trip"], order["card"])
        except (Declined, TimedOut):
            undo()
            return {"is_paid": False}
        return {"is_paid": True}

    def issue(order: Order):
        sleep(0.2)
        if order["fails"]:
            raise RuntimeError("The tickets cannot be printed.")

    graph = StateGraph(Order).add_node(book).add_node(issue).add_edge(START, "book")
    return graph.add_conditional_edges("book", lambda order: "issue" if order["is_paid"] else END).compile()
