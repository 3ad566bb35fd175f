"""The travel example's README, typed line by line. Only its two ports are moved."""

import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from tests.cli.command import Project, environment
from tests.manual.pages import ROOT, blocks_in
from tests.manual.shell import commands_in
from tests.support.service import eventually

EXAMPLE = ROOT / "examples/travel"


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_up(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.slow
def test_its_commands_book_undo_and_book_again(tmp_path):
    ignored = shutil.ignore_patterns("*.db*")
    project, (ours, theirs) = Project(shutil.copytree(EXAMPLE, tmp_path / "travel", ignore=ignored)), free_ports(2)
    server, suppliers = f"http://127.0.0.1:{ours}", f"http://127.0.0.1:{theirs}"
    project.env = {"SUPPLIERS_URL": suppliers, "BANK_WEBHOOK_URL": f"{server}/bank"}
    logs, newest = [], None

    def bank_log():
        entries = httpx.get(f"{suppliers}/log?trip=T1", trust_env=False).json()
        return [f"{it['supplier']} {it['status']} {it['cents']}" for it in entries]

    def launch(*arguments, until):
        process = subprocess.Popen([sys.executable, *arguments], cwd=project.root, env=environment(**project.env))
        stack.enter_context(process)
        stack.callback(process.kill)
        eventually(lambda: is_up(until), 120)

    def is_over():
        runs = httpx.get(f"{server}/v1/runs", trust_env=False).json()["items"]
        return all(run["status"] == "succeeded" for run in runs)

    with ExitStack() as stack:
        for block in blocks_in("travel", (EXAMPLE / "README.md").read_text()):
            for words, comment in commands_in(block.text):
                match words:
                    case ["pip", "install", "."] | ["cd", "examples/travel"]:
                        pass
                    case ["python", file, "&"]:
                        launch(file, until=f"{suppliers}/log?trip=T1")
                    case ["counterfoil", "serve", "&"]:
                        launch("-m", "counterfoil", "serve", "--port", str(ours), until=f"{server}/ready")
                    case ["counterfoil", *arguments]:
                        result = project(*(newest if it in ("RUN", "APPROVAL") else it for it in arguments))
                        is_answered = "the bank" in comment and result.code == 0  # Before the command had looked.
                        result.exits(3 if "waits" in comment and not is_answered else 0)
                        if arguments[0] in ("runs", "signal"):
                            newest = re.findall(r"^(?:Approval )?([0-9a-f]{8,})", result.out, re.MULTILINE)[0]
                    case _:
                        raise AssertionError(f"The reader cannot type {words}.")
            eventually(is_over, 60)
            logs.append(bank_log()[sum(map(len, logs)) :])

    booked, cancelled = (
        ["airline booked 30000", "hotel booked 20000"],
        ["hotel cancelled 20000", "airline cancelled 30000"],
    )
    assert logs == [
        [],
        [*booked, "bank pending 50000", "bank declined 50000", *cancelled],
        [*booked, "bank pending 45000", "bank paid 45000"],
        ["bank cancelled 45000", *cancelled],
    ]
