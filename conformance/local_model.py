"""The support desk on a real model: a tool call through ChatOpenAI, a stop for approval, and the end of the run.

SERVE is a script, run as `SERVE CACHE PORT`, that serves an OpenAI-compatible API on loopback. This checks the
wire format and the gate. It says nothing about the quality of the model's answers.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

REQUEST = "Refund 12000 cents on order A1."
EXPECTED = {"order_id": "A1", "amount_cents": 12_000}
# A very small model calls tools reliably only after a few examples. These are history: nothing in them is run.
EXAMPLES = [("B7", 4_500), ("C2", 31_000), ("D9", 800)]
# The first start may have to download the model.
START_SECONDS, COMMAND_SECONDS = 1800, 600


def conversation() -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for order_id, cents in EXAMPLES:
        call = {"id": f"example-{order_id}", "name": "refund", "args": {"order_id": order_id, "amount_cents": cents}}
        messages += [
            {"role": "user", "content": f"Refund {cents} cents on order {order_id}."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(call["args"])},
            {"role": "assistant", "content": f"I have refunded {cents} cents on order {order_id}."},
        ]
    return [*messages, {"role": "user", "content": REQUEST}]


@contextmanager
def serving(script: Path, cache: Path, log: Path) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    with log.open("w") as output, subprocess.Popen([script, cache, str(port)], stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"FAILED: the model's server did not start.\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def is_ready(url: str) -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/models", timeout=5):
        return True
    return False


def python(folder: Path, *arguments: str) -> Any:
    """The JSON that a module prints. No key, tracing or database of the caller's is passed on."""
    foreign = ("OPENAI_", "LANGSMITH_", "LANGCHAIN_", "COUNTERFOIL_", "DESK_", "SHOP_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, timeout=COMMAND_SECONDS)
    if done.returncode not in (0, 3):
        sys.exit(f"FAILED: {' '.join(arguments[:2])} exited with {done.returncode}.")
    return json.loads(done.stdout)


def require(what: str, found: object, expected: object) -> None:
    if found != expected:
        sys.exit(f"FAILED: {what}: expected {expected!r}, found {found!r}")
    print(f"ok  {what}: {found}", flush=True)


def check(desk: Path, url: str) -> None:
    options = {"base_url": url, "api_key": "none", "temperature": 0, "max_tokens": 96, "use_responses_api": False}
    (desk / ".env").write_text(f"DESK_MODEL=openai:local\nDESK_MODEL_OPTIONS={json.dumps(options)}\n")

    run = python(desk, "counterfoil", "run", "--input", json.dumps({"messages": conversation()}), "--json")
    asked = run["output"]["messages"][-1]
    print(f"    the model's reply: {asked['content']!r}, calling {asked['tool_calls']}")
    require("provider", asked["response_metadata"].get("model_provider"), "openai")
    require("status", run["status"], "waiting")
    require("waiting for", [(it["effect"], it["arguments"]) for it in run["approvals"]], [("refund", EXPECTED)])
    require("refunds at the shop", python(desk, "desk.standin")["refunds"], 0)

    run = python(desk, "counterfoil", "approve", run["approvals"][0]["id"], "--json")
    require("status after approval", run["status"], "succeeded")
    counted = python(desk, "desk.standin")
    require("refunds at the shop", counted["refunds"], 1)
    require("cents paid", counted["refunded_cents"], EXPECTED["amount_cents"])
    print(f"    the model's reply: {run['output']['messages'][-1]['content']!r}\n    usage: {run['usage']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("serve", type=Path, metavar="SERVE")
    parser.add_argument("--cache", type=Path, required=True, help="where SERVE keeps the model, outside the checkout")
    arguments = parser.parse_args()
    if not (arguments.serve.is_file() and os.access(arguments.serve, os.X_OK)):
        parser.error(f"{arguments.serve} is not a script that can be run")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="counterfoil-model-") as name:
        folder = Path(name)
        python(folder, "counterfoil", "init", "desk", "--json")
        with serving(arguments.serve.resolve(), arguments.cache.resolve(), folder / "server.log") as url:
            check(folder / "desk", url)
    print(f"Passed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
