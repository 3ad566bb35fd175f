"""`counterfoil demo --serve`: the support desk in the console, with work waiting."""

import os
import sys
import webbrowser
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn
from unittest.mock import patch

from counterfoil.cli.backends.workspace import Workspace
from counterfoil.cli.commands.demo.processes import REQUEST, staged
from counterfoil.cli.output import terminal
from counterfoil.core.principal import Principal
from counterfoil.runtime.sync_app import App
from counterfoil.server import process
from counterfoil.server.options import Options


def serve(port: int) -> NoReturn:
    def announce(address: str, _: str) -> None:
        terminal.line("The console is at ", (f"{address}/console/", "bold"))
        terminal.line("A refund waits for approval, and a mail's outcome is unknown. Ctrl-C ends it and keeps nothing.")
        if sys.stdout.isatty():
            webbrowser.open(f"{address}/console/")

    for name in [it for it in os.environ if it.startswith(("COUNTERFOIL_", "DESK_"))]:  # Meant for a real project.
        del os.environ[name]
    with TemporaryDirectory(prefix="counterfoil-demo-") as folder, staged(Path(folder)) as stage, chdir(folder):
        os.environ["SHOP_URL"] = stage.shop_url
        space = Workspace(None, stage.folder)
        with space.app(graphs=True, policy=space.policy, create=True) as app:
            _make_work(app)
        project, address = space.required_project(), ("127.0.0.1", port)
        process.serve(project, space.url, space.policy, Options.from_environment(), address, announce, drives=True)
    sys.stdout.flush()
    os._exit(0)


def _make_work(app: App) -> None:
    def ask(ticket: int, text: str) -> Any:
        return app.start({"messages": [("user", text)]}, by=Principal("support"), thread=f"ticket-{ticket}")

    shop = import_module("desk.shop")
    send = shop.mail

    def lose_the_reply(*given: Any) -> NoReturn:
        send(*given)
        raise TimeoutError("The mail service did not answer in time.")

    ask(101, "Where is order A2?")
    [approval] = ask(102, "Refund 250.00 on order A3, I changed my mind").approvals
    app.reject(approval.id, by=Principal("accounts", roles={"finance"}), reason="The chair has to come back first.")
    with patch.object(shop, "mail", lose_the_reply):
        ask(103, "Refund 24.00 on order A2, both mugs were cracked")
    ask(104, REQUEST)
