"""Copied into each test's project. Its input says what it asks and sends; $TROUBLE says what goes wrong."""

import asyncio
import json
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, TypedDict

from langgraph.config import get_config
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from counterfoil import Declined, current, effect

TROUBLE = os.environ.get("TROUBLE")


class State(TypedDict, total=False):
    ask: Any
    pay: str
    answer: Any
    receipt: Any
    seen: Any


def wait_until_shown(words):
    """The tests make standard error a file."""
    while words.encode() not in os.pread(2, 1_000_000, 0):
        time.sleep(0.02)


@effect(key="{to}", approve=lambda to: to != "friend", role="finance")
def pay(to: str) -> int:
    with Path(__file__).with_name("sent.jsonl").open("a") as log:
        print(json.dumps(to), file=log)
    if TROUBLE == "timeout":
        raise TimeoutError
    if TROUBLE == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if TROUBLE in ("ctrl-c in a send", "ctrl-c twice"):
        os.kill(os.getpid(), signal.SIGINT)
        wait_until_shown("Stopping once")
    if TROUBLE == "ctrl-c twice":
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()
    if TROUBLE == "slow":
        wait_until_shown("effect.started")
    return 7


async def ask(state: State):
    print("noise from the graph")
    if TROUBLE == "raise":
        raise ValueError("the node broke\x1b[2J")
    if TROUBLE == "ctrl-c":
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.Event().wait()
    seen = [current().context, get_config()["configurable"].get("tone"), os.environ.get("GREETING")]
    return {"seen": seen, "answer": interrupt(state["ask"]) if "ask" in state else None}


def act(state: State):
    if TROUBLE == "ctrl-c in a thread":
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()
    try:
        return {"receipt": pay(state["pay"])} if "pay" in state else {}
    except Declined as refusal:
        return {"receipt": str(refusal)}


builder = StateGraph(State).add_sequence([ask, act]).add_edge(START, "ask")
graph = builder.compile()


def factory():
    return graph


async def async_factory():
    return builder


def needs_client(config, client):
    return graph
