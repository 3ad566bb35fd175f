"""Each server, set up as well as its documentation allows, with telemetry off and on a port that the OS picks.

Each keeps its own default durability. Aegra saves in the background. `langgraph dev` works in memory, and looks for new
runs twice a second, which no setting changes.

Where there are many clients, each is also run with a process for each core, and its better setup counts. `langgraph
dev` can have only one, since its data is in that one's memory. Aegra needs Redis for several, and then a `runs.wait`
looks for its result every two seconds, which no setting changes either.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import psutil

from benchmarks import job
from benchmarks.command import Bench
from benchmarks.report import Invalid
from tests.support.postgres import free_port

OURS, OURS_ON_POSTGRES, DEV, AEGRA = "Counterfoil, SQLite", "Counterfoil, PostgreSQL", "langgraph dev", "Aegra"
PEERS = (DEV, AEGRA)
OURS_AWAY, AEGRA_AWAY = f"{OURS_ON_POSTGRES}, 1 ms away", f"{AEGRA}, 1 ms away"
CLIENTS = 32
PROCESSES = os.cpu_count() or 1
SEVERAL = {
    OURS: f"{OURS}, {PROCESSES} workers",
    OURS_ON_POSTGRES: f"{OURS_ON_POSTGRES}, {PROCESSES} workers",
    AEGRA: f"{AEGRA}, {PROCESSES} processes and Redis",
}
"""The name of each contender's setup with several processes."""

_ROOT = Path(__file__).parents[2]
_SHARED = ("langchain==", "langchain-core==", "langgraph==")
_QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LOG_LEVEL": "WARNING",
    "REDIS_BROKER_ENABLED": "false",  # Aegra's quicker way in one process.
}

# Several of Aegra's processes race to make its tables, so its guide to deploying has that done beforehand.
_MIGRATE_AEGRA = """
import asyncio
from aegra_api.core import database, migrations

async def make_the_savers_tables():
    await database.db_manager.initialize()
    await database.db_manager.close()

migrations.run_migrations()
asyncio.run(make_the_savers_tables())
"""

Launch = tuple[list[object], dict[str, str]]


def _wanted_by(peer: str) -> Path:
    return Path(__file__).with_name(f"{peer}.txt")


def _installed(name: str, *wanted: object, python: str | None = None) -> Path:
    """Install a server into an environment of its own, with our LangGraph and LangChain, and return its programs."""
    folder, uv = _ROOT / ".peers" / name, Path(sys.executable).with_name("uv")
    shared = [line for line in (_ROOT / "constraints.txt").read_text().splitlines() if line.startswith(_SHARED)]
    compiled = [] if python else ["--compile-bytecode"]  # Only a benchmark times the first start.
    python = python or os.environ.get("BENCH_PYTHON", ">=3.12")  # Aegra needs that.
    create = [uv, "venv", "--quiet", "--no-project", "--no-python-downloads", "--python", python, folder]
    if not folder.exists() and subprocess.run(create, check=False).returncode:
        sys.exit("The servers need Python 3.12 or later. Set BENCH_PYTHON to the path of one.")
    install = [uv, "pip", "install", "--quiet", *compiled, "--python", folder / "bin/python"]
    subprocess.run(list(map(str, [*install, *wanted, *shared])), check=True)
    return folder / "bin"


def dev_on_this_python() -> Path:
    """Install `langgraph dev` on the Python that runs this, and return the folder of its programs."""
    return _installed("dev-{}.{}".format(*sys.version_info), "-r", _wanted_by("dev"), python=sys.executable)


def _redis() -> Path:
    """Return redis-server. Where the machine has none, micromamba fetches conda-forge's."""
    folder = _ROOT / ".peers" / "redis"
    if found := shutil.which("redis-server") or shutil.which("redis-server", path=folder / "bin"):
        return Path(found)
    if not shutil.which("micromamba"):
        sys.exit("Aegra needs Redis for several processes. Install redis-server, or micromamba to fetch it.")
    subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "redis-server"], check=True)
    return folder / "bin" / "redis-server"


def _dev_command(programs: Path, port: int, runs_at_once: int = CLIENTS) -> list[object]:
    options = ["--no-reload", "--no-browser", "--allow-blocking", "--server-log-level", "ERROR"]
    place = ["--host", "127.0.0.1", "--port", port, "--n-jobs-per-worker", runs_at_once]
    return [programs / "langgraph", "dev", *options, *place]


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Popen
    log: Path

    @property
    def megabytes(self) -> float:
        """Resident, with its child processes. PostgreSQL is not counted."""
        return sum(it.memory_info().rss for it in (self.process, *self.process.children(recursive=True))) / 1e6


@contextmanager
def _running(project: Path, port: int, command: list[object], settings: dict[str, str]) -> Iterator[Running]:
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    with (project / "log").open("wb") as log:
        options = {"cwd": project, "env": inherited | _QUIET | settings, "stdout": log, "stderr": log}
        process = psutil.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield Running(f"http://127.0.0.1:{port}", process, project / "log")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def serving(
    project: Path, graph: str, db: str = "sqlite:///counterfoil.db", **settings: str
) -> AbstractContextManager[Running]:
    """Ours alone, as this process would import it. `graph` is the file that defines one under that name."""
    (project / "langgraph.json").write_text(json.dumps({"graphs": {"agent": f"{graph}:graph"}}))
    return serving_project(project, db, **settings)


def serving_project(project: Path, db: str, **settings: str) -> AbstractContextManager[Running]:
    port = free_port()
    command = [sys.executable, "-m", "counterfoil", "serve", "--port", port, "--db", db]
    return _running(project, port, command, {"PYTHONPATH": os.environ.get("PYTHONPATH", "")} | settings)


def serving_on_dev(programs: Path, project: Path, **settings: str) -> AbstractContextManager[Running]:
    port = free_port()
    return _running(project, port, _dev_command(programs, port), settings)


class Contenders:
    def __init__(self, bench: Bench, graph: ModuleType = job, runs_at_once: int = CLIENTS) -> None:
        """Each serves the `graph` of that module, with room for at least `runs_at_once`."""
        self._bench, self._graph, self._runs_at_once = bench, graph, runs_at_once
        self.launches = {OURS: self._ours, OURS_ON_POSTGRES: self._ours_on_postgres, DEV: self._dev, AEGRA: self._aegra}
        self.several = {
            SEVERAL[OURS]: partial(self._with_workers, self._ours),
            SEVERAL[OURS_ON_POSTGRES]: partial(self._with_workers, self._ours_on_postgres),
            SEVERAL[AEGRA]: self._aegra_with_redis,
        }
        self.distant = {
            OURS_AWAY: partial(self._ours_on_postgres, away=True),
            AEGRA_AWAY: partial(self._aegra, away=True),
        }
        self._programs = {
            "ours": _installed("ours", "-c", _ROOT / "constraints.txt", "--editable", f"{_ROOT}[postgres]"),
            **{peer: _installed(peer, "-r", _wanted_by(peer)) for peer in ("dev", "aegra")},
        }
        python = subprocess.check_output([self._programs["ours"] / "python", "--version"], text=True).strip()
        pins = [line for peer in ("dev", "aegra") for line in _wanted_by(peer).read_text().split() if "==" in line]
        versions = [f"servers on {python}", *(pin.replace("==", " ") for pin in pins)]
        bench.versions += [it for it in versions if it not in bench.versions]

    def _ours(self, port: int, db: str = "sqlite:///counterfoil.db") -> Launch:
        room = {"COUNTERFOIL_CONCURRENCY": str(self._runs_at_once)} if self._runs_at_once > CLIENTS else {}
        return [self._programs["ours"] / "counterfoil", "serve", "--port", port, "--db", db], room

    def _ours_on_postgres(self, port: int, away: bool = False) -> Launch:
        return self._ours(port, self._bench.new_postgres(away=away))

    def _with_workers(self, launch: Callable[[int], Launch], port: int) -> Launch:
        command, settings = launch(port)
        return [*command, "--workers", PROCESSES], settings

    def _dev(self, port: int) -> Launch:
        return _dev_command(self._programs["dev"], port, self._runs_at_once), {}

    def _aegra(self, port: int, away: bool = False) -> Launch:
        """What `aegra serve` runs, without that command's own process."""
        command = [self._programs["aegra"] / "uvicorn", "aegra_api.main:app", "--host", "127.0.0.1", "--port", port]
        pools = {"SQLALCHEMY_POOL_SIZE": CLIENTS, "LANGGRAPH_MAX_POOL_SIZE": CLIENTS}
        settings = {"AEGRA_CONFIG": "langgraph.json", "DATABASE_URL": self._bench.new_postgres(away=away)}
        return [*command, "--no-access-log"], settings | {name: str(size) for name, size in pools.items()}

    def _aegra_with_redis(self, port: int) -> Launch:
        """Start Redis as a child of Aegra's first process, so that it is counted and ended with it."""
        (command, settings), redis_port = self._aegra(port), free_port()
        migrate = [self._programs["aegra"] / "python", "-c", _MIGRATE_AEGRA]
        done = subprocess.run(migrate, cwd=self._bench.folder, env=_QUIET | settings, capture_output=True, check=False)
        if done.returncode:
            raise Invalid(f"Aegra's tables could not be made:\n{done.stderr.decode()[-2000:]}")
        redis = shlex.join(map(str, [_redis(), "--bind", "127.0.0.1", "--port", redis_port, "--save", ""]))
        settings |= {
            "REDIS_BROKER_ENABLED": "true",
            "REDIS_URL": f"redis://127.0.0.1:{redis_port}/0",
            "RUN_MIGRATIONS_ON_STARTUP": "false",
            "N_JOBS_PER_WORKER": str(self._runs_at_once),
        }
        return ["sh", "-c", f'{redis} & exec "$@"', "sh", *command, "--workers", PROCESSES], settings

    def prepared(self, name: str) -> Callable[[], AbstractContextManager[Running]]:
        """A project and an empty database. Entering what this gives starts the process, and does not wait for it."""
        project, port = Path(tempfile.mkdtemp(dir=self._bench.folder)), free_port()
        shutil.copy(str(self._graph.__file__), project / "job.py")
        manifest = {"dependencies": ["."], "graphs": {"agent": "./job.py:graph"}}
        (project / "langgraph.json").write_text(json.dumps(manifest))
        command, settings = (self.launches | self.several | self.distant)[name](port)
        return partial(_running, project, port, command, settings)
