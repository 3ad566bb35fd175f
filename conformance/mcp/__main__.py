"""python -m conformance.mcp. It needs npm, and downloads the two servers."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from conformance.server.commands import ENV, run
from counterfoil import App, mcp_tools
from tests.support.agents import HELLO, agent, call, statuses, tool_messages

HERE = Path(__file__).parent
INVENTORY = HERE.parent.parent / "examples" / "inventory" / "server.py"


def _servers(folder: Path, stack: ExitStack) -> dict[str, object]:
    assert shutil.which("npm"), "this needs Node.js and npm"
    shutil.copy(HERE / "package.json", folder)
    run(folder, "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund")
    programs = folder / "node_modules" / ".bin"
    command = ["node", "--require", HERE / "loopback.cjs", programs / "mcp-server-everything", "streamableHttp"]
    everything = stack.enter_context(
        subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    )
    stack.callback(everything.kill)
    port = next(line.split()[1] for line in everything.stdout if line.startswith("port "))
    (folder / "notes").mkdir()
    trusted = {"counterfoil": {"trusted": True}}
    return {
        "inventory": {"command": sys.executable, "args": [INVENTORY], "cwd": folder, **trusted},
        "files": {"command": programs / "mcp-server-filesystem", "args": [folder / "notes"], **trusted},
        "everything": {"transport": "streamable_http", "url": f"http://127.0.0.1:{port}/mcp"},
    }


def check(folder: Path, stack: ExitStack) -> str:
    reads = {f"everything/{name}": {"read": True} for name in ("get-sum", "get-structured-content", "get-tiny-image")}
    free = {name: {"approve": False} for name in ("inventory/create_item", "everything/trigger-elicitation-request")}
    tools = stack.enter_context(mcp_tools(_servers(folder, stack), tools=reads | free))
    assert not tools.problems, tools.problems
    note = folder / "notes" / "stock.txt"
    turns = [
        call("create_item", name="Bolt", category="parts", quantity=7),
        [call("list_items"), call("get-sum", a=3, b=4), call("get-structured-content", location="Chicago")],
        call("get-tiny-image"),
        call("write_file", path=str(note), content="7 bolts"),
        call("read_text_file", path=str(note)),
        call("trigger-elicitation-request"),
    ]
    app = stack.enter_context(App(agent(tools, *turns), folder / "agent.db"))

    waiting = app.start(HELLO)
    assert [it.effect for it in waiting.approvals] == ["files/write_file"], waiting
    assert not note.exists(), "the file was written before its approval"
    [question] = app.approve(waiting.approvals[0].id).questions
    done = app.answer(question.id, {"responses": {"1": {"action": "accept", "content": {"name": "Ann"}}}})

    told = {message.name: message for message in tool_messages(done)}
    assert (done.status, statuses(done)) == ("succeeded", ["committed"] * 3), done
    assert {message.status for message in told.values()} == {"success"}, told
    assert note.read_text() == told["read_text_file"].text == "7 bolts"
    for name, word in {"list_items": "Bolt", "get-sum": "7", "trigger-elicitation-request": "Ann"}.items():
        assert word in told[name].text, told[name]
    assert "image" in [block["type"] for block in told["get-tiny-image"].content]
    return f"{len(tools)} tools of three servers; the write waited for its approval, and a question for its answer"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        print(f"ok  mcp: {check(Path(folder).resolve(), stack)}")
