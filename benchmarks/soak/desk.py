"""The graph that is served. A message is the name of the tool to call and an order, or "crash"."""

import asyncio
import os
import sqlite3
import threading
from functools import cache

from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from counterfoil import effect
from counterfoil.testing import ScriptedModel

_kept = []


@cache
def _pin_the_wal() -> sqlite3.Connection:
    reader = sqlite3.connect("counterfoil.db", check_same_thread=False)
    reader.executescript("BEGIN; SELECT count(*) FROM sqlite_master;")
    return reader


LEAKS = {
    "memory": lambda: _kept.append(os.urandom(460)),  # About 0.1 MB a minute.
    "threads": lambda: threading.Thread(target=threading.Event().wait, daemon=True).start(),
    "handles": lambda: os.open(os.devnull, os.O_RDONLY),
    "wal": _pin_the_wal,
    "rows": lambda: None,  # The server is started without retention.
}
"""What each call of the model can be made to leave behind, to see the soak fail."""


@effect(key="{order}")
def charge(order: str) -> str:
    """Charge for an order."""
    return "Charged."


@effect(key=None, approve=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return "Refunded."


@effect(key="{order}")
def mail(order: str) -> str:
    """Tell the customer, through a service that never replies."""
    raise TimeoutError


async def search(order: str) -> str:
    """Look for an order, slowly enough to be left or cancelled meanwhile."""
    await asyncio.sleep(2)
    return "Found."


def _script(messages):
    for leak in os.environ.get("SOAK_LEAKS", "").split():
        LEAKS[leak]()
    if messages[-1].type == "tool":
        return f"The outcome was {messages[-1].status}."
    name, order = messages[-1].text.split()
    if name == "crash":
        raise ValueError(order)
    return AIMessage("", tool_calls=[{"id": order, "name": name, "args": {"order": order}}])


graph = create_agent(ScriptedModel(script=_script), [charge, refund, mail, search])
