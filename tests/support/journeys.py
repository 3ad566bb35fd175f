"""Graphs whose runs are worth forking, retrying, cancelling and undoing."""

from langgraph.types import interrupt

from counterfoil import current
from tests.support.agents import pipeline
from tests.support.trips import Trips


def graphs(service):
    trips = Trips(service, book={"amount": lambda trip, flight: 100}, charge={"amount": lambda trip, card: 30})

    def book(state):
        trips.book(f"{current().thread}/{state['log'][-1]}")

    def pay(state):
        trips.charge(f"{current().thread}/{state['log'][-1]}", "good")

    def ask(_):
        interrupt("Go on?")

    def book_again(_):
        trips.book(f"{current().thread}/again")

    def stumble(_):
        service.send("try")
        raise ConnectionError("The airline is down")

    return {
        "journey": pipeline(book, pay),
        "hesitant": pipeline(book, ask, book_again, ("ask_again", ask)),
        "stumbling": pipeline(stumble),
    }


def start(http, graph, *log, **more):
    input = {"messages": ["Where is L7?"]} if graph == "subagent" else {"log": list(log)}
    return http.post("/v1/runs", json={"graph": graph, "input": input, "wait": True, **more}).raise_for_status().json()


def read(http, run, end=""):
    return http.get(f"/v1/runs/{run['id']}{end}").raise_for_status().json()


def fork(http, run, node, **more):
    """Returns the reply to a fork from before that node."""
    step = next(it for it in read(http, run, "/steps")["steps"] if it["tasks"][0]["node"] == node)
    return http.post(
        "/v1/forks", json={"thread": run["thread"], "checkpoint": step["checkpoint"], "wait": True, **more}
    )
