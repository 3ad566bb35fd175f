"""A project for `serve --workers`, whose processes import it for themselves. A run's input names its test's service."""

import os

from langgraph.config import get_stream_writer
from langgraph.func import entrypoint
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from counterfoil import current, effect
from counterfoil.engine import graph_loop, notifier, slots, watcher
from tests.support.service import Service

if os.environ.get("NO_POLLING"):  # So that nothing gets from one worker to another but by a notification.
    notifier.POLL_SECONDS = watcher._POLL_SECONDS = watcher._QUICK_SECONDS = 3600
    slots._OTHERS_FIRST_SECONDS = 3600
    graph_loop._BLOCKED_SECONDS = 3600  # Only a poll finds a run that came while the loop seemed blocked.


def service_of(asked):
    service = Service(asked["port"])
    service.account = asked["account"]
    return service


@effect(key="{order}", approve=True)
def refund(order: str, asked: dict) -> dict:
    return service_of(asked).send("refund", current().idempotency_key)


@effect(key="{order}")
def pay(order: str, asked: dict) -> dict:
    return service_of(asked).send("pay", current().idempotency_key)


@entrypoint()
def agent(asked: dict) -> dict:
    service = service_of(asked)
    if "pay" in asked:
        pay(asked["pay"], asked)
    service.send("ran", pid=os.getpid())
    if "hold" in asked:
        service.wait(asked["hold"])
    if "refund" in asked:
        refund(asked["refund"], asked)
    get_stream_writer()("done")
    return {"pid": os.getpid()}


app = Starlette(routes=[Route("/pid", lambda _: JSONResponse(os.getpid()))])
