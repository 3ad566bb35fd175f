"""The integration tests that come with `langgraph-sdk`, against the project that comes with them."""

import re
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

from conformance.server.commands import ENV, run

# Named one by one, because another file of that folder connects to a fixed port whatever it is told.
FILES = ("test_assistants", "test_crons", "test_runs", "test_store", "test_threads_crud")
# These two use `threads.stream()`.
LEFT_OUT = "test_threads_history_after_run"
EXPECTED = 20


def _source(folder: Path) -> Path:
    source = folder / f"langgraph_sdk-{version('langgraph-sdk')}"
    if not source.exists():
        options = "--quiet", "--no-deps", "--no-binary=:all:", "--no-build-isolation"
        run(folder, sys.executable, "-m", "pip", "download", *options, f"langgraph-sdk=={version('langgraph-sdk')}")
        with tarfile.open(folder / f"{source.name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return source


def check(folder: Path, db: str, short: bool) -> str:
    source, report = _source(folder), folder / "report.xml"
    serve = "serve", "--port", "0", "--db", db, "--config", source / "integration" / "langgraph.json"
    with subprocess.Popen(
        [sys.executable, "-m", "counterfoil", *serve], env=ENV, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = re.search(r"http://\S+", server.stdout.readline())
            assert address, "the server did not start"
            files = (f"tests/integration/{name}.py" for name in FILES)
            options = "-q", "-m", "integration", "-k", f"not {LEFT_OUT}", f"--junitxml={report}"
            run(source, sys.executable, "-m", "pytest", *options, *files, LANGGRAPH_INTEGRATION_URL=address[0])
        finally:
            server.terminate()
    counts = {name: int(ElementTree.parse(report).find("testsuite").get(name)) for name in ("tests", "skipped")}
    assert counts == {"tests": EXPECTED, "skipped": 0}, counts
    assert server.returncode == 0, f"the server exited with {server.returncode}"
    return f"{EXPECTED} passed, none skipped"
