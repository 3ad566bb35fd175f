"""An async node that blocks the event loop which all of a project's graphs share."""

import asyncio
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import pytest
from sqlalchemy import func, select

from counterfoil import effect
from counterfoil.store import schema
from tests.support.agents import pipeline
from tests.support.service import eventually


class _Bank(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # So that the client keeps its connection, which belongs to one loop.

    def do_POST(self):
        self.server.paid.append(self.path)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def bank():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Bank) as server:
        server.paid = []
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_other_graphs_wait_for_the_loop_while_health_checks_and_leases_go_on(serve, service, bank):
    address = f"http://127.0.0.1:{bank.server_port}"

    def build():
        client = httpx.AsyncClient(base_url=address, trust_env=False, limits=httpx.Limits(keepalive_expiry=None))

        @effect(key="{order}")
        async def refund(order: str) -> int:
            return (await client.post(f"/{order}")).status_code

        async def pay(state):
            return {"log": [await refund(state["log"][0]), id(asyncio.get_running_loop())]}

        async def block(_):
            service.wait("go")

        return {"pay": pipeline(pay), "block": pipeline(block)}

    server = serve(build)
    sdk, http = server.sdk(), server.http()
    _, _, loop = sdk.runs.wait(None, "pay", input={"log": ["A1"]})["log"]

    def start(graph, order):
        run = sdk.runs.create(sdk.threads.create()["thread_id"], graph, input={"log": [order]})
        return run["thread_id"], run["run_id"]

    def leased_until():
        return server.write(lambda tx: tx.first(select(func.max(schema.threads.c.lease_until)))[0])

    blocking = start("block", "")
    eventually(lambda: "Async code is blocking its event loop" in server.log)
    waiting, before = start("pay", "A2"), leased_until()
    eventually(lambda: leased_until() > before + 1)

    assert (http.get("/ok").status_code, http.get("/ready").status_code) == (200, 200)
    assert bank.paid == ["/A1"]
    service.signal("go")
    assert sdk.runs.join(*waiting)["log"] == ["A2", 204, loop]
    assert sdk.runs.join(*blocking) == {"log": [""]}
    assert bank.paid == ["/A1", "/A2"]
    assert ", in block, and every run" in server.log
