import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from langgraph_sdk.client import SyncLangGraphClient

import counterfoil
from tests.cli.command import environment
from tests.support.server import Server
from tests.support.service import eventually

PROJECT = "tests.server.workers.project"
IMPORTS = f"{Path(counterfoil.__file__).parents[1]}:{Path(__file__).parents[3]}"


class Supervised:
    """`counterfoil serve` with two workers, in a process group of its own, as a terminal would run it."""

    write = Server.write

    def __init__(self, folder, db, graph=f"{PROJECT}:agent", **env):
        manifest = {"graphs": {"agent": graph}, "http": {"app": f"{PROJECT}:app"}, "env": {"COUNTERFOIL_WORKERS": "2"}}
        (folder / "langgraph.json").write_text(json.dumps(manifest))
        self.folder, self.db, self._open = folder, db, ExitStack()
        command = [sys.executable, "-m", "counterfoil", "serve", "--port", "0", "--db", db]
        env = environment(PYTHONPATH=IMPORTS, **env)
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, process_group=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.close()
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def port(self):
        eventually(lambda: "Workers: " in self.log or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log
        return int(re.search(r" at http://127.0.0.1:(\d+)", self.log)[1])

    @property
    def workers(self):
        return {it.pid for it in psutil.Process(self.process.pid).children()}

    @property
    def is_listening(self):
        return any(it.status == psutil.CONN_LISTEN for it in psutil.Process(self.process.pid).net_connections())

    @property
    def deaths(self):
        return [it for it in self.log.splitlines() if it.startswith("Warning: Worker ")]

    def http(self):
        """A client with one connection, which it keeps."""
        limits, url = httpx.Limits(max_connections=1, keepalive_expiry=None), f"http://127.0.0.1:{self.port}"
        client = httpx.Client(base_url=url, limits=limits, timeout=60, trust_env=False, verify=False)
        return self._open.enter_context(client)

    def client(self, other_than=None):
        """The SDK's client on one worker, whose `pid` it has. `raw` is for other routes."""

        def connect():
            sdk = SyncLangGraphClient(raw := self.http())
            sdk.raw, sdk.pid = raw, raw.get("/pid").json()
            if sdk.pid == other_than:  # Or a long wait for the other would use up this process's descriptors.
                raw.close()
            return sdk.pid != other_than and sdk

        return eventually(connect, 120)

    def both(self):
        return (one := self.client()), self.client(other_than=one.pid)


@pytest.fixture
def supervised(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Supervised(tmp_path, *arguments, **options))
        print((tmp_path / "log").read_text())  # Shown if the test has failed.


@pytest.fixture
def asked(service):
    """Makes a run's input."""
    return lambda **steps: {"port": service.port, "account": service.account, **steps}


@pytest.fixture
def only_in_full(pytestconfig):
    if not pytestconfig.getoption("--full"):
        pytest.skip("It starts several processes from nothing. Use --full.")
