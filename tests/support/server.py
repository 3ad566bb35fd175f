"""`counterfoil serve` in a real process, on a port that the OS picks."""

import json
import os
import re
import sys
import types
from contextlib import ExitStack, closing

import httpx
import pytest
from langgraph_sdk import get_sync_client

from counterfoil import Principal
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.resources import api_keys
from tests.support.processes import Process
from tests.support.service import eventually

APPROVE = {"decisions": [{"type": "approve"}]}
REJECT = {"decisions": [{"type": "reject"}]}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def _run(folder, arguments, build, manifest, env):
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(env)
    made = build()
    parts = made if isinstance(made, dict) else {"agent": made}
    sys.modules["served"] = types.ModuleType("served")
    vars(sys.modules["served"]).update(parts)
    whole = {"graphs": {name: f"served:{name}" for name in parts if name not in ("auth", "app")}, **manifest}
    if "auth" in parts:
        whole["auth"] = {"path": "served:auth"}
    if "app" in parts:
        whole["http"] = {"app": "served:app", **whole.get("http", {})}
    (folder / "langgraph.json").write_text(json.dumps(whole))

    from counterfoil.cli.program import program

    try:
        program([*arguments, "--config", str(folder)])
    except SystemExit as ending:
        os._exit(ending.code)


class Server:
    """`build` runs in the server's process. It returns a graph, which is named "agent", or a dict of them by name.

    In such a dict, "auth" is the project's `Auth` and "app" its custom app. `manifest` has further keys for
    langgraph.json, and `hooks` are fault hooks for the first start only.
    """

    is_quiet = False

    def __init__(self, folder, db, build, *, manifest=None, env=None, hooks=(), arguments=()):
        self.folder, self.db, self.port, self._open = folder, db, 0, ExitStack()
        # On PostgreSQL a killed server's runs wait for their lease.
        self._build, self._env = build, {"COUNTERFOIL_LEASE": "3", **(env or {})}
        self._manifest, self._arguments = manifest or {}, arguments
        folder.mkdir()
        self.start(hooks=hooks)

    def start(self, build=None, *, env=None, hooks=()):
        """On the same port as before. Raises `ChildProcessError`, with the log, if the server refuses to start."""
        self._build, self._env = build or self._build, {**self._env, **(env or {})}
        (self.folder / "log").touch()
        before = len(self.log)
        arguments = [*self._command(), "--db", self.db, *self._arguments]
        given = self.folder, arguments, self._build, self._manifest, self._env
        self.process = Process(lambda: _run(*given), *hooks)

        def announced():
            has_ended = self.process.exit_code() is not None
            found = re.search(r"(?: at http://.*:(\d+)| at a time)\nDatabase", self.log[before:])
            if has_ended and not found:
                raise ChildProcessError(self.log[before:] or self.process.result())
            return found

        self.port = int(eventually(announced, 60)[1] or 0)

    def _command(self):
        return ["serve", "--port", str(self.port)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._open.close()
        self.kill()
        if self.is_quiet:
            return
        if unusual := [
            line for line in self.log.splitlines() if not line.startswith(("Serving ", "Working ", "Database: "))
        ]:
            print(*unusual, sep="\n")  # Shown if the test has failed.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def kill(self):
        self.process.kill()

    def restart(self, build=None, **options):
        """By SIGKILL."""
        self.kill()
        self.start(build, **options)

    def stop(self):
        """By SIGTERM. Returns the exit code."""
        self.process.terminate()
        return self.process.exit_code(60)

    def key(self, user, *roles, tenant="default"):
        """From the first of these on, the server needs a key."""
        key = api_keys.NewKey()
        self.write(lambda tx: api_keys.create(tx, key, Principal(user, tenant, roles)))
        return key.text

    def revoke(self, key):
        self.write(lambda tx: api_keys.revoke(tx, key.split("_")[1]))

    def write(self, work):
        with closing(Database(engines.parse(self.db), 10)) as db:
            return db.write(work)

    def sdk(self, key=None, **headers):
        return self._open.enter_context(get_sync_client(url=self.url, api_key=key, headers=headers, timeout=60))

    def http(self, key=None, **headers):
        headers |= {"x-api-key": key} if key else {}
        client = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False)
        return self._open.enter_context(client)


class Worker(Server):
    """`counterfoil worker`, which has no port."""

    def _command(self):
        return ["worker"]


def refusal(call, *arguments, **options):
    """The problem that an SDK call is answered with."""
    with pytest.raises(httpx.HTTPStatusError) as refused:
        call(*arguments, **options)
    assert refused.value.response.headers["content-type"] == "application/problem+json"
    return refused.value.response.json()
