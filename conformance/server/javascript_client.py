"""`@langchain/langgraph-sdk`, with its streams cut. `conformance/clients` has the front ends that use it."""

import shutil
import tempfile
import time
from pathlib import Path

from langgraph.config import get_stream_writer
from langgraph.graph import MessagesState

from conformance.server.commands import run
from tests.support import service as stand_in
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.server import Server


def _count(*_: object) -> None:
    for number in range(20):
        get_stream_writer()(number)
        time.sleep(0.05)


def check(folder: Path, db: str, short: bool) -> str:
    assert shutil.which("npm"), "this needs Node.js and npm"
    if not (folder / "node_modules").exists():
        shutil.copytree(Path(__file__).with_name("javascript"), folder, dirs_exist_ok=True)
        run(folder, "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund")
    process, port = stand_in.launch()
    shop = stand_in.Service(port)

    def graphs() -> dict[str, object]:
        refund = make_refund(shop, approve=True, then=_count)
        counter = pipeline(("count", lambda state: _count()), state=MessagesState)
        return {"agent": agent([refund], call("refund", order="A1", cents=12000)), "counter": counter}

    with process, Server(Path(tempfile.mkdtemp(dir=folder), "project"), db, graphs) as server:
        said = run(folder, "node", "client.js", server.url, server.key("alice"), seconds=120)
        assert shop.received() == [{"order": "A1", "cents": 12000}], shop.received()
    return f"{said.strip()}; one refund"
