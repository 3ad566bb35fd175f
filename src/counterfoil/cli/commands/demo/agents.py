"""The demo's agents. Each public function is the whole life of one process.

Both sides have the desk's model, prompt and shop. They differ in what runs the graph.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from counterfoil.cli.commands.demo.processes import AT_THE_KILL, REQUEST, Stage
from counterfoil.core.principal import Principal
from counterfoil.runtime.sync_app import App

_CUSTOMER, _APPROVER = Principal("customer"), Principal("approver", roles={"finance"})
_INPUT: Any = {"messages": [("user", REQUEST)]}
_THREAD = "ticket-1"
_CONFIG: RunnableConfig = {"configurable": {"thread_id": _THREAD}}


def counterfoil_until_killed(stage: Stage, pipe: Connection) -> None:
    desk = _desk(stage, pipe)
    with App(desk.agent.build(desk.scripted.model()), stage.folder / "counterfoil.db") as app:
        [approval] = app.start(_INPUT, by=_CUSTOMER, thread=_THREAD).approvals
        pipe.send(f"The refund waits for approval: {approval.arguments}")
        pipe.send("It is approved.")
        app.approve(approval.id, by=_APPROVER)


def counterfoil_afterwards(stage: Stage, pipe: Connection) -> None:
    desk = _desk(stage)
    with App(desk.agent.build(desk.scripted.model()), stage.folder / "counterfoil.db") as app:
        [run] = app.recover()
        events = app.events(_THREAD, by=_CUSTOMER)
    for event in events:
        if event.kind == "effect.unknown":
            pipe.send(f"The ledger shows a {event.data['name']} that was started, with no outcome.")
        elif event.kind == "effect.committed" and event.data.get("evidence") == "lookup":
            pipe.send("The shop is asked, and has the receipt. Nothing is sent again.")
    pipe.send(f"The run {run.status}: {run.output['messages'][-1].text}")


def langgraph_until_killed(stage: Stage, pipe: Connection) -> None:
    with _plain_agent(stage, _desk(stage, pipe)) as agent:
        [paused] = agent.invoke(_INPUT, _CONFIG, durability="sync")["__interrupt__"]
        pipe.send(f"The refund waits for approval: {paused.value['action_requests'][0]['args']}")
        pipe.send("It is approved.")
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), _CONFIG, durability="sync")


def langgraph_afterwards(stage: Stage, pipe: Connection) -> None:
    with _plain_agent(stage, _desk(stage)) as agent:
        pipe.send(f"The last checkpoint says to run {', '.join(map(repr, agent.get_state(_CONFIG).next))} next.")
        state = agent.invoke(None, _CONFIG, durability="sync")
    pipe.send(f"The run ended: {state['messages'][-1].text}")


def _desk(stage: Stage, killer: Connection | None = None) -> SimpleNamespace:
    """Import the support desk's modules from the folder that `init` wrote."""
    os.environ["SHOP_URL"] = stage.shop_url
    sys.path.insert(0, str(stage.folder))
    desk = SimpleNamespace(**{name: import_module(f"desk.{name}") for name in ("agent", "scripted", "shop")})
    if killer is not None:
        refund = desk.shop.refund

        def refund_and_await_the_kill(*args: Any, **kwargs: Any) -> None:
            refund(*args, **kwargs)
            killer.send(AT_THE_KILL)
            threading.Event().wait()

        desk.shop.refund = refund_and_await_the_kill
    return desk


@contextmanager
def _plain_agent(stage: Stage, desk: SimpleNamespace) -> Iterator[Any]:
    """Build the agent as durably as stock LangGraph allows: a saver on disk, written before each step goes on."""

    def refund(order_id: str, amount_cents: int) -> Any:
        """Refund money on an order."""
        return desk.shop.refund(order_id, amount_cents, reference=order_id)

    def mail_customer(order_id: str, text: str) -> Any:
        """Mail the customer who placed an order."""
        return desk.shop.mail(order_id, text)

    with SqliteSaver.from_conn_string(str(stage.folder / "langgraph.db")) as saver:
        yield create_agent(
            desk.scripted.model(),
            [desk.agent.look_up_order, refund, mail_customer],
            system_prompt=desk.agent.PROMPT,
            middleware=[HumanInTheLoopMiddleware({"refund": True})],
            checkpointer=saver,
        )
