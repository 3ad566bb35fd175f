"""Drive real front ends against a served agent, on both databases, and count what reaches the service."""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from conformance.clients import desk
from conformance.server.commands import run
from counterfoil.testing import Provider
from tests.support import service as stand_in
from tests.support.postgres import Postgres, find_binaries
from tests.support.server import Server

CLIENTS = (
    "useStream-1.8",
    "useStream-1.17",
    "agent-chat-ui",
    "agent-inbox",
    "ag-ui",
    "assistant-ui",
    "retries",
    "kills",
)
_SOURCE = Path(__file__).with_name("javascript")
_QUIET = {"DO_NOT_TRACK": "1", "SCARF_ANALYTICS": "false", "COPILOTKIT_TELEMETRY_DISABLED": "true"}


def install(folder: Path) -> None:
    """Put the scripts in `folder`, with the locked packages unless it has them already."""
    lock = folder / "package-lock.json"
    is_installed = (folder / "node_modules").exists() and lock.read_bytes() == (_SOURCE / lock.name).read_bytes()
    shutil.copytree(_SOURCE, folder, dirs_exist_ok=True)
    if not is_installed:
        run(folder, "npm", "ci", **_QUIET)


def _kill_on_request(server: Server, service: stand_in.Service) -> None:
    with suppress(OSError):  # The check is over.
        for done in itertools.count():
            while service.count("kill") == done:
                time.sleep(0.1)
            server.restart()


def check(folder: Path, project: Path, db: str, clients: list[str], short: bool) -> str:
    process, port = stand_in.launch()
    service = stand_in.Service(port)
    with (
        process,
        Provider(desk.model) as model,
        Server(project, db, partial(desk.graphs, service, model.url)) as server,
    ):
        threading.Thread(target=_kill_on_request, args=(server, service), daemon=True).start()
        settings = {
            "apiUrl": server.url,
            "apiKey": server.key("alice"),
            "service": {"url": f"http://127.0.0.1:{port}", "account": service.account},
            "clients": clients,
            "short": short,
        }
        return run(folder, "node", "main.js", SETTINGS=json.dumps(settings), **_QUIET)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m conformance.clients", description=__doc__)
    parser.add_argument("--only", choices=CLIENTS, action="append", help="drive this client alone")
    parser.add_argument("--on", choices=("sqlite", "postgres"), help="use one database")
    parser.add_argument("--short", action="store_true", help="use SQLite only, and pass over the longer scenarios")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="install the clients here, to use them again")
    args = parser.parse_args()
    kinds = [args.on] if args.on else ["sqlite"] if args.short else ["sqlite", "postgres"]
    if shutil.which("npm") is None or ("postgres" in kinds and find_binaries() is None):
        parser.error("this needs Node.js, npm, and PostgreSQL's initdb and pg_ctl")
    with tempfile.TemporaryDirectory(prefix="counterfoil-clients-") as temporary, ExitStack() as stack:
        install(folder := args.keep or Path(temporary, "javascript"))
        for kind in kinds:
            db = f"sqlite:///{temporary}/counterfoil.db"
            if kind == "postgres":
                postgres = stack.enter_context(Postgres())
                db = postgres.url(postgres.create())
            try:
                said = check(folder, Path(temporary, kind), db, args.only or list(CLIENTS), args.short)
            except AssertionError as failure:
                sys.exit(f"FAILED: clients on {kind}: {failure}")
            print(*(f"ok  on {kind}, {line}" for line in said.splitlines()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
