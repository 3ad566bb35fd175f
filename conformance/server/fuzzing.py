"""Schemathesis, against the server's own OpenAPI document."""

import re
import sys
import tempfile
from pathlib import Path

from langgraph.graph import MessagesState
from langgraph.types import interrupt

from conformance.server.commands import run
from tests.support import service as stand_in
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_refund
from tests.support.server import Server

CHECKS = "not_a_server_error", "content_type_conformance", "response_schema_conformance"


def check(folder: Path, db: str, short: bool) -> str:
    process, port = stand_in.launch()
    shop = stand_in.Service(port)

    def graphs() -> dict[str, object]:
        refund = make_refund(shop, key=None, approve=True)
        asking = pipeline(("ask", lambda state: {"messages": [str(interrupt("Which?"))]}), state=MessagesState)
        return {"agent": agent([refund], call("refund", order="A1", cents=1)), "asking": asking}

    home = Path(tempfile.mkdtemp(dir=folder))
    with process, Server(home / "project", db, graphs, env={"COUNTERFOIL_MAX_QUEUED": "100000"}) as server:
        key = server.key("olga", "operator")
        said = run(
            home,
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--no-color"),
            *("--header", f"X-Api-Key: {key}", "--checks", ",".join(CHECKS), "--continue-on-failure"),
            *("--phases", "fuzzing" if short else "coverage,fuzzing", "--max-examples", "3" if short else "50"),
            *("--generation-with-security-parameters", "false", "--suppress-health-check", "all", "--no-shrink"),
            *("--max-redirects", "0", "--warnings", "off", *(("--seed", "0") if short else ())),
            seconds=3000,
            SCHEMATHESIS_HOOKS=str(Path(__file__).with_name("real_ids.py")),
            FUZZED_URL=server.url,
            FUZZED_KEY=key,
        )
        # An error in the middle of a stream, or in the background, has no status to show it.
        assert not re.search("Exception in ASGI|Could not ", server.log), server.log[-20_000:]
        assert server.http().get("/ready").is_success
        server.process.kill()
        (server.folder / "log").write_text("")  # Runs with nonsense for input have failed, as they should.
    return f"{re.search(r'([0-9]+) generated', said)[1]} requests, no 500"
