"""Runs the mail catcher, the agent service and Django on loopback, and starts a service again if it dies."""

import argparse
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from catcher import Catcher

HERE = Path(__file__).parent.resolve()
# The agent service takes up to 20 s to finish its steps.
STOP_SECONDS = 30


class DidNotStart(SystemExit):
    pass


class Service:
    """A child that takes `--port`, and prints its address once it listens. It keeps its port across restarts."""

    def __init__(self, name: str, command: list[str], env: Mapping[str, str], port: int = 0) -> None:
        self.name, self.command, self.env, self.port = name, command, env, port
        self.process: subprocess.Popen[str] | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self) -> None:
        self.process = subprocess.Popen(
            [*self.command, "--port", str(self.port)],
            cwd=HERE / self.name,
            env=self.env,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops each in turn.
        )
        for line in self.process.stdout:
            if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                self.port = int(found[1])
                threading.Thread(target=shutil.copyfileobj, args=(self.process.stdout, sys.stdout), daemon=True).start()
                return
        self.kill()
        raise DidNotStart(f"The {self.name} did not start.")

    def stop(self) -> None:
        if self.process:
            try:
                self.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(STOP_SECONDS)
            finally:
                self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Desk:
    catcher: Catcher
    agent: Service
    backend: Service
    password: str

    def revive(self) -> None:
        """Start each service that has died. One that dies again as it starts is left for the next call."""
        for service in (self.agent, self.backend):
            if service.process.poll() is not None:
                try:
                    service.start()
                except DidNotStart:
                    print(f"The {service.name} died as it started, and will be tried again.", flush=True)
                else:
                    print(f"The {service.name} died, and is now process {service.process.pid}.", flush=True)


def kept_secret(file: Path, size: int = 32) -> str:
    if not file.exists():
        file.write_text(secrets.token_hex(size))
    return file.read_text()


@contextmanager
def running(data: Path, env: Mapping[str, str], port: int = 0) -> Iterator[Desk]:
    data.mkdir(mode=0o700, parents=True, exist_ok=True)
    catcher, password = Catcher(data / "mail"), kept_secret(data / "password", 6)
    shared = {
        **env,
        "HELPDESK_SECRET": kept_secret(data / "agent-secret"),
        "no_proxy": f"127.0.0.1,{env.get('no_proxy') or env.get('NO_PROXY', 'localhost')}",
    }
    for_agent = {
        "HELPDESK_SMTP": catcher.address,
        "COUNTERFOIL_DB": str(data / "agent.db"),
        "COUNTERFOIL_TRACE_EXPORT": "both" if env.get("OTEL_EXPORTER_OTLP_ENDPOINT") else "file",
        "COUNTERFOIL_TRACE_FILE": str(data / "agent-spans.jsonl"),
    }
    with ExitStack() as stack:
        agent = Service("agent", [str(Path(sys.executable).with_name("counterfoil")), "serve"], shared | for_agent)
        stack.callback(agent.stop)
        agent.start()
        for_django = {
            "HELPDESK_AGENT": f"ws://127.0.0.1:{agent.port}",
            "HELPDESK_DATA": str(data),
            "HELPDESK_DJANGO_SECRET": kept_secret(data / "django-secret"),
            "HELPDESK_PASSWORD": password,
        }
        backend = Service("backend", [sys.executable, "manage.py", "serve"], shared | for_django, port)
        stack.callback(backend.stop)
        backend.start()
        yield Desk(catcher, agent, backend, password)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="Django's. By default, any that is free.")
    parser.add_argument("--data", type=Path, default=HERE / "data", help="The folder for databases, mail and secrets.")
    given = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), running(given.data.resolve(), os.environ, given.port) as desk:
        print(
            f"Help desk  {desk.backend.url}  (process {desk.backend.process.pid})",
            f"Mail       {desk.catcher.url}",
            f"Agent      {desk.agent.url}  (process {desk.agent.process.pid})",
            "Customers  alice and bob at Acme, gina at Globex",
            "Staff      sam and sue at Acme, tom at Globex",
            f"Password   {desk.password}",
            "Ctrl-C stops it all.",
            sep="\n",
            flush=True,
        )
        while True:
            time.sleep(1)
            desk.revive()


if __name__ == "__main__":
    main()
