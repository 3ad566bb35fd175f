"""Install the oldest and the newest versions that pyproject.toml allows, and run a sample of the suite with each.

The `beside` environment also has LangGraph's own server, the newest FastAPI and langchain-mcp-adapters. Packages come
from whichever index uv is set up to use, and constraints.txt plays no part.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

CHECKOUT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
EXTRAS = tuple(PROJECT["optional-dependencies"])
OLDEST_PYTHON = PROJECT["requires-python"].removeprefix(">=")
UV = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])) or "uv"
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}

# What the sample imports. Each comes at the newest version that fits the environment.
TOOLS = (
    *("pytest", "pytest-asyncio", "pytest-timeout", "cloudpickle", "hypothesis", "psutil", "jinja2", "cronsim"),
    *("langchain-openai", "langgraph-checkpoint-conformance"),
)
CLIENTS = ("deepagents", "langchain-anthropic", "botocore", "stripe")
GOOGLE = "langchain-google-genai>=4.2"  # Its client has narrow ranges of its own, so it is resolved with ours.
# Each framework's clients have to fit the other's.
PROVIDERS = ("langchain-anthropic>=1.5", "pydantic-ai-slim[anthropic,google,openai]>=2.81")
SHOWN = ("langgraph", "langchain", "langchain-core", "fastapi", "pydantic", "sqlalchemy", "mcp")

# Each of these is the arguments of one call of pytest.
INTERNALS = """-k 'not postgres' tests/graph/test_assumptions.py tests/graph/test_langchain_internals.py
    tests/graph/execution/test_node_cache.py tests/graph/execution/test_subgraph_stops.py"""
# The modules that lean most on one library: CEL, OmegaConf, filelock, chanx, OpenTelemetry, croniter and so on.
LIBRARIES = """-k 'not postgres' tests/policy/test_conditions.py tests/policy/test_files.py
    tests/store/db/test_sqlite_file.py tests/server/websocket tests/server/http/test_http.py
    tests/runtime/telemetry/test_exporting.py tests/server/background/test_crons.py
    tests/store/state/test_vectors.py tests/graph/streaming/test_json.py"""
PROMISES = """--quick tests/gate/call/test_approvals.py tests/gate/call/test_outcomes.py tests/engine/test_runs.py
    tests/runtime/test_streaming.py tests/graph/replay/test_child_calls.py tests/graph/state tests/graph/checkpoint
    tests/store/effects tests/store/migrations tests/store/state tests/contracts/test_declaring.py"""
DOORS = "--quick tests/server/sdk tests/server/v1 tests/server/auth tests/server/background tests/cli/commands"
POSTGRES = """--full -k 'not sqlite' tests/store/db/test_prepared.py tests/store/migrations/test_migrate.py
    tests/engine/test_workers.py::test_an_api_streams_and_approves_what_workers_drive"""
OF_EXTRAS = """--quick tests/mcp tests/server/mcp tests/evals tests/testing tests/contracts tests/graph/metering
    tests/gate/test_pydantic_ai_internals.py tests/store/encryption"""
MCP_FILES = "-k 'not postgres' tests/mcp/test_config.py tests/mcp/test_schemas.py"  # For json5 and regex.
HTTP = "tests/server/http/test_http.py"  # LangGraph's server brings another parser for uvicorn.
ADAPTERS = "--full tests/mcp/adapters"


@dataclass(frozen=True)
class Environment:
    resolution: str
    extras: tuple[str, ...]
    sample: tuple[str, ...]
    beside: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    newest: tuple[str, ...] = ()
    """The packages that nothing may hold back from their newest release."""


# The extras lift some floors, so the oldest versions take two environments.
ENVIRONMENTS = {
    "lowest": Environment("lowest-direct", ("postgres",), (INTERNALS, LIBRARIES, PROMISES, DOORS, POSTGRES)),
    "lowest-extras": Environment(
        "lowest-direct", EXTRAS, (OF_EXTRAS, MCP_FILES), beside=(GOOGLE, *PROVIDERS), tools=CLIENTS
    ),
    "highest": Environment(
        "highest",
        EXTRAS,
        (INTERNALS, LIBRARIES, PROMISES, DOORS, POSTGRES, OF_EXTRAS, ADAPTERS),
        beside=("langchain-mcp-adapters", GOOGLE),
        tools=CLIENTS,
    ),
    "beside": Environment(
        "highest",
        ("postgres",),
        (ADAPTERS, DOORS, HTTP, POSTGRES),
        beside=("langgraph-cli[inmem]", "langchain-mcp-adapters"),
        newest=("langgraph-cli", "langgraph-api", "langchain-mcp-adapters", "fastapi"),
    ),
}


def uv(*arguments: str | Path, given: str = "") -> str:
    done = subprocess.run([UV, "--quiet", *arguments], input=given, env=ENV, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"FAILED: uv {' '.join(map(str, arguments))}\n{done.stderr}")
    return done.stdout


def requirements(extras: tuple[str, ...]) -> list[str]:
    return [*PROJECT["dependencies"], *(line for extra in extras for line in PROJECT["optional-dependencies"][extra])]


def resolved(lines: list[str], *options: str) -> dict[str, Version]:
    plain = ("--no-header", "--no-annotate", "--only-binary", ":all:", "--python", sys.executable)
    pins = uv("pip", "compile", "-", *plain, *options, given="\n".join(lines))
    return {name: Version(version) for name, _, version in (pin.partition("==") for pin in pins.split())}


def versions_in(environment: Environment, *options: str) -> dict[str, Version]:
    newest = resolved(list(environment.newest), "--no-deps", *options) if environment.newest else {}
    lines = [*requirements(environment.extras), *environment.beside, *(f"{it}=={newest[it]}" for it in newest)]
    return resolved(lines, "--resolution", environment.resolution, *options)


def untried_floors() -> list[str]:
    """Return the requirements whose floor neither of the lowest environments has, so that no test vouches for it."""
    lowest = [it for it in ENVIRONMENTS.values() if it.resolution == "lowest-direct"]
    tried = [(requirements(it.extras), versions_in(it, "--python-version", OLDEST_PYTHON)) for it in lowest]
    untried = []
    for line in requirements(EXTRAS):
        requirement = Requirement(line)
        name = canonicalize_name(requirement.name)
        floor = next((Version(it.version) for it in requirement.specifier if it.operator == ">="), None)
        if (oldest := min(versions[name] for lines, versions in tried if line in lines)) != floor:
            untried.append(f"{line}: the oldest that installs is {oldest}")
    return untried


def passes(environment: Environment, versions: dict[str, Version], folder: Path) -> bool:
    python, pins = folder / "bin" / "python", [f"{name}=={version}" for name, version in versions.items()]
    uv("venv", "--allow-existing", "--python", sys.executable, folder)
    uv("pip", "install", "--python", python, "--exact", "--editable", CHECKOUT, *pins, *TOOLS, *environment.tools)
    commands = (
        [python, "-m", "pytest", "-q", "--tb=short", *shlex.split(arguments)] for arguments in environment.sample
    )
    return {subprocess.run(command, cwd=CHECKOUT, env=ENV).returncode for command in commands} == {0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ENVIRONMENTS, action="append", help="check this environment, not all")
    parser.add_argument("--short", action="store_true", help="resolve each environment, but install none")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the environments here, and leave them")
    options = parser.parse_args()
    failed = untried_floors()
    with tempfile.TemporaryDirectory(prefix="counterfoil-versions-") as scratch:
        for name in options.only or ENVIRONMENTS:
            versions = versions_in(ENVIRONMENTS[name])
            print(f"{name}: {', '.join(f'{it} {versions[it]}' for it in SHOWN if it in versions)}", flush=True)
            folder = Path(options.keep or scratch).resolve() / name
            if not options.short and not passes(ENVIRONMENTS[name], versions, folder):
                failed.append(f"the tests in {name}")
    if failed:
        sys.exit("\n".join(f"FAILED: {it}" for it in failed))
    print("ok  each environment resolves" + ("" if options.short else ", and passes its tests"))


if __name__ == "__main__":
    main()
