"""The server runs in a real process. What happened is read from the disk, not from its replies."""

import os
import runpy
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from mcp import Client

from counterfoil import App, AsyncApp, mcp_tools

HERE = Path(__file__).parent
SCRIBE = runpy.run_path(str(HERE / "agent.py"))
SECRET = "Not for clients"
OUTCOME = "counterfoil/outcome"

# It runs the code that a test leaves in `meanwhile.py` once a draft is synced, and `afterwards.py` once it has landed.
MEDDLED_WITH = """
import os, pathlib, signal, socket, stat, sys, server, uvicorn

def fsync(descriptor, fsync=os.fsync):
    fsync(descriptor)
    script = pathlib.Path("afterwards.py" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "meanwhile.py")
    if script.exists():
        code = script.read_text()
        script.unlink()
        exec(code)

os.fsync = fsync
if sys.argv[1:]:
    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(server.mcp.http_app(), log_level="error")).run([listener])
else:
    server.mcp.run(show_banner=False)
"""
ENVIRONMENT = {"PYTHONPATH": str(HERE), "FASTMCP_CHECK_FOR_UPDATES": "off"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("files")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, "-c", MEDDLED_WITH, str(listener.fileno())]
        process = subprocess.Popen(command, cwd=home, env=ENVIRONMENT, pass_fds=[listener.fileno()])
    with process:
        yield home, url
        process.kill()


class Files:
    """A test's own folder in the root, and one outside it that must stay as it is."""

    def __init__(self, home, url, outside):
        self.home, self.url, self.outside, self.name = home, url, outside, uuid.uuid4().hex
        self.inside = home / "workspace" / self.name
        self.inside.mkdir(parents=True)
        (outside / "secret").write_text(SECRET)

    async def call(self, tool, **arguments):
        async with Client(self.url) as client:
            result = await client.call_tool(tool, arguments)
        assert SECRET not in result.model_dump_json()
        return result

    async def write(self, path, content, **more):
        return await self.call("write_file", path=f"{self.name}/{path}", content=content, **more)

    async def read(self, path):
        return await self.call("read_file", path=f"{self.name}/{path}")

    async def listed(self, glob):
        paths = (await self.call("list_files", glob=f"{self.name}/{glob}")).structured_content["paths"]
        return [path.removeprefix(f"{self.name}/") for path in paths]

    async def approve(self, pending):
        assert status(pending) == "pending"
        async with AsyncApp({}, self.home / "counterfoil.db") as office:
            await office.approve(pending.meta[OUTCOME]["approval_id"])

    def meanwhile(self, code):
        (self.home / "meanwhile.py").write_text(f"os.chdir({str(self.inside)!r}); {code}; os.chdir({str(self.home)!r})")


@pytest.fixture
def files(server, tmp_path):
    yield Files(*server, tmp_path)
    assert contents(tmp_path) == {"secret": SECRET}


def contents(folder):
    return {it.name: it.read_text() for it in folder.iterdir()}


def status(result):
    return result.meta[OUTCOME]["status"] if result.is_error else "done"


def say(text):
    return {"messages": [("user", text)]}


def reply(run):
    assert run.status == "succeeded", run.error
    return run.output["messages"][-1].text.removeprefix("[scripted model] ")


@pytest.mark.asyncio
async def test_text_stays_as_it_was_written(files):
    texts = [
        "",
        " a\r\nb\rc\n\n",
        "\ufeffe\u0301 é 🙂\x00\x1b[2J",
        '{"a": 1.0}',
        "null",
        "${HOME} {path}",
        "é" * 50_000,
    ]

    for number, text in enumerate(texts):
        written = await files.write(path := f"new/skjöl {number}*.txt", text)
        assert written.structured_content["bytes"] == len(text.encode())
        assert (files.inside / path).read_bytes() == text.encode()
        assert (await files.read(path)).structured_content["result"] == text
    assert len(os.listdir(files.inside / "new")) == len(texts)


@pytest.mark.asyncio
async def test_no_path_leads_out_of_the_root(files):
    (files.inside / "door").symlink_to(files.outside)
    (files.inside / "link").symlink_to(files.outside / "secret")
    (files.inside / "dangling").symlink_to(files.outside / "new")
    climb = f"../../{files.outside.name}"
    assert (files.home / "workspace" / climb).samefile(files.outside)
    through = [f"{files.name}/{it}" for it in ("door/secret", "door/new", "door/a/b", "link", "dangling")]

    for path in [f"{climb}/secret", f"{files.name}/../{climb}/new", f"{files.outside}/secret", *through, "", "a\0"]:
        assert (await files.call("read_file", path=path)).is_error, path
        for overwrite in (False, True):
            outcome = (await files.call("write_file", path=path, content="x", overwrite=overwrite)).meta[OUTCOME]
            assert (outcome["status"], outcome["code"]) == (
                "declined",
                "denied" if path in through else "invalid_arguments",
            )
    for glob in (f"{climb}/*", f"{files.outside}/*", "**/../*"):
        assert (await files.call("list_files", glob=glob)).is_error
    assert await files.listed("**") == await files.listed("door/*") == []


@pytest.mark.asyncio
async def test_files_are_listed_by_a_glob(files):
    (files.inside / "b/c").mkdir(parents=True)
    for path in ("a.md", "a.txt", "b/b.md", "b/c/c.md", ".draft-1"):
        (files.inside / path).touch()

    assert await files.listed("*") == ["a.md", "a.txt"]
    assert await files.listed("**/*.md") == ["a.md", "b/b.md", "b/c/c.md"]
    assert await files.listed("?/[a-b].*") == ["b/b.md"]


@pytest.mark.asyncio
async def test_what_is_too_large_or_not_text_is_refused(files):
    (files.inside / "large").write_text("x" * 100_001)
    (files.inside / "binary").write_bytes(b"\xff")
    (files.inside / "folder").mkdir()
    os.mkfifo(files.inside / "pipe")

    for path, words in {"large": "more than", "binary": "UTF-8", "folder": "plain", "pipe": "plain"}.items():
        result = await files.read(path)
        assert (result.is_error, words in result.content[0].text) == (True, True)
    for overwrite in (False, True):
        result = await files.write("new", "é" * 50_001, overwrite=overwrite)
        assert (status(result), "100,002 bytes" in result.content[0].text) == ("declined", True)
    assert not (files.inside / "new").exists()


@pytest.mark.asyncio
async def test_each_replacement_needs_its_own_approval(files):
    await files.write("plan", before := "one")
    (files.inside / "plan").chmod(0o600)
    assert status(await files.write("plan", "two")) == "declined"

    for text in ("two", "one", "two"):
        await files.approve(await files.write("plan", text, overwrite=True))
        assert contents(files.inside) == {"plan": before}
        assert status(await files.write("plan", text, overwrite=True)) == "done"
        assert contents(files.inside) == {"plan": (before := text)}
    assert (files.inside / "plan").stat().st_mode & 0o777 == 0o600


@pytest.mark.asyncio
async def test_a_file_that_was_deleted_is_written_again(files):
    for _ in range(2):
        await files.write("plan", "one")
        assert contents(files.inside) == {"plan": "one"}
        (files.inside / "plan").unlink()


@pytest.mark.asyncio
async def test_a_file_that_appears_during_the_write_is_kept(files):
    files.meanwhile("pathlib.Path('plan').write_text('theirs')")

    assert status(await files.write("plan", "ours")) == "declined"
    assert contents(files.inside) == {"plan": "theirs"}


@pytest.mark.asyncio
async def test_a_file_that_appears_or_changes_after_the_approval_is_asked_about_again(files):
    for theirs in ("appeared", "has changed"):
        await files.approve(await files.write("plan", "ours", overwrite=True))
        (files.inside / "plan").write_text(theirs)

        assert status(await files.write("plan", "ours", overwrite=True)) == "pending"
        assert contents(files.inside) == {"plan": theirs}


@pytest.mark.asyncio
@pytest.mark.parametrize("swapped", ["notes", "notes/secret"])
@pytest.mark.parametrize("when", ["after the approval", "during the write"])
async def test_a_link_that_is_swapped_in_is_not_followed(files, swapped, when):
    await files.write("notes/secret", "old")
    await files.approve(await files.write("notes/secret", "new", overwrite=True))
    target = files.outside / Path(swapped).relative_to("notes")
    if when == "after the approval":
        (files.inside / swapped).rename(files.inside / "moved")
        (files.inside / swapped).symlink_to(target)
    else:
        files.meanwhile(f"os.rename({swapped!r}, 'moved'); os.symlink({str(target)!r}, {swapped!r})")

    result = await files.write("notes/secret", "new", overwrite=True)

    assert status(result) == ("declined" if when == "after the approval" else "done")
    assert (files.inside / "moved").exists()
    assert contents(files.outside) == {"secret": SECRET}


def test_the_agent_writes_reads_and_replaces_once_approved_though_its_server_is_killed(tmp_path):
    server = {"command": sys.executable, "args": ["-c", MEDDLED_WITH], "cwd": tmp_path, "env": ENVIRONMENT}
    root, die = tmp_path / "workspace", "os.kill(os.getpid(), signal.SIGKILL)"

    with (
        mcp_tools({"files": server}, tools=SCRIBE["TOOLS"]) as tools,
        App(SCRIBE["build"](tools), tmp_path / "agents.db") as app,
        App({}, tmp_path / "counterfoil.db") as office,
    ):
        (tmp_path / "afterwards.py").write_text(die)
        assert reply(app.start(say("Write plan: Buy milk"))).startswith("Done")
        assert reply(app.start(say("Read plan"))) == "Done: Buy milk"

        [question] = app.start(say("Replace plan: Buy tea")).questions
        office.approve(question.value["approval_id"])
        (tmp_path / "meanwhile.py").write_text(f"os.link('workspace/plan', 'at_the_kill'); {die}")
        assert reply(app.answer(question.id, True)).startswith("Done")

        assert (tmp_path / "at_the_kill").read_text() == "Buy milk"
        assert contents(root) == {"plan": "Buy tea"}
        assert [(it.status, it.attempts) for it in office.effects()] == [("committed", 2), ("committed", 1)]
        assert not (tmp_path / "afterwards.py").exists()
