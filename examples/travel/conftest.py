"""The suppliers run in a real process, and the model is a real OpenAI client that talks to the kit's `provider`."""

import asyncio
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import agency
import bank_webhook
import pytest
import uvicorn

from counterfoil import AsyncApp
from counterfoil.testing import Reply

SERVE = """
import socket, sys, suppliers, uvicorn
uvicorn.Server(uvicorn.Config(suppliers.app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
"""


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


class Trip:
    """One trip, as the suppliers see it."""

    def __init__(self, db, provider, suppliers_url, webhook):
        self.id = uuid.uuid4().hex[:8]
        self._db, self._provider, self._url, self._webhook = db, provider, suppliers_url, webhook

    def script(self, *turns):
        """Have the model make these calls, a dict of them for each turn, and then repeat the last result."""

        def reply(request):
            done = sum(bool(message.get("tool_calls")) for message in request["messages"])
            if done == len(turns):
                return request["messages"][-1]["content"]
            return Reply(calls=[(name, {"trip": self.id, **arguments}) for name, arguments in turns[done].items()])

        self._provider.script(reply)

    def start(self, app):
        return app.start({"messages": [("user", "Book my trip")]}, thread=self.id, request_id=self.id)

    def entries(self, supplier):
        log = agency.HTTP.get(f"{self._url}/log", params={"trip": self.id}).json()
        return [entry for entry in log if entry["supplier"] == supplier]

    def log(self):
        return {it: " ".join(entry["status"] for entry in self.entries(it)) for it in ("airline", "hotel", "bank")}

    def settle(self, *, notify=True):
        """Have the bank end its latest transfer. Without `notify`, its webhook is lost."""
        url = f"{self._url}/orders/{self.entries('bank')[-1]['reference']}/settle"
        self._post(url, params={"notify": notify}).raise_for_status()

    def post_to_webhook(self, body, headers):
        return self._post(f"{url_of(self._webhook)}/bank", content=body, headers=headers)

    def _post(self, url, **request):
        """Serve the webhook meanwhile from the calling process, so that a test can kill it there too."""

        async def serve():
            server = uvicorn.Server(uvicorn.Config(bank_webhook.app, log_config=None, lifespan="off"))
            async with AsyncApp({}, self._db) as bank_webhook.ledger:
                serving = asyncio.create_task(server.serve([self._webhook.dup()]))
                try:
                    return await asyncio.to_thread(agency.HTTP.post, url, timeout=60, **request)
                finally:
                    server.should_exit = True
                    await serving

        return asyncio.run(serve())


@pytest.fixture(scope="module")
def suppliers():
    """Return their address, and the socket to which the bank sends its webhooks."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as webhook:
        env = {**os.environ, "BANK_WEBHOOK_URL": f"{url_of(webhook)}/bank", "BANK_MANUAL": "1"}
        command, here = [sys.executable, "-c", SERVE, str(listener.fileno())], Path(__file__).parent
        with subprocess.Popen(command, cwd=here, env=env, pass_fds=[listener.fileno()]) as process:
            yield url_of(listener), webhook
            process.kill()


@pytest.fixture
def new_trip(counterfoil_db, provider, suppliers, monkeypatch):
    monkeypatch.setenv("SUPPLIERS_URL", suppliers[0])
    monkeypatch.setenv("TRAVEL_MODEL", "openai:gpt-4o-mini")
    return lambda: Trip(counterfoil_db, provider, *suppliers)
