"""What a newcomer types: `--help`, `demo` and `init`."""

import re
import shlex
import signal
import zipfile
from pathlib import Path

import pytest

from tests.cli.command import python, run_module, suggested

ROOT = Path(__file__).parents[3]


def test_help_imports_nothing_slow(empty):
    helped = python("-X", "importtime", "-m", "counterfoil", "--help", cwd=empty.root).exits(0)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in helped.err.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"langgraph", "langchain_core", "sqlalchemy", "pydantic", "rich", "httpx"})


@pytest.mark.slow
def test_the_demo_pays_once_where_plain_langgraph_pays_twice(empty, tmp_path):
    (tmp_path / "scratch").mkdir()
    env = {"TMPDIR": str(tmp_path / "scratch"), "DESK_MODEL": "not used", "COUNTERFOIL_DB": "not used"}
    counted = python("-m", "counterfoil", "demo", "--json", cwd=empty.root, env=env).json()
    assert counted == {
        "langgraph": {"refunds": 2, "refunded_cents": 24_000, "mails": 1, "first_exit_code": -signal.SIGKILL},
        "counterfoil": {"refunds": 1, "refunded_cents": 12_000, "mails": 1, "first_exit_code": -signal.SIGKILL},
    }
    assert [*empty.root.iterdir(), *(tmp_path / "scratch").iterdir()] == []


def test_following_the_printed_advice_from_init_to_a_refund(empty):
    waiting = empty(*suggested(empty("init").exits(0), "run"), cwd="desk").exits(3)
    assert "amount_cents = 12000" in waiting.out
    assert "[scripted model] I refunded 120.00" in empty(*suggested(waiting, "approve"), cwd="desk").exits(0).out
    assert "already been refunded" in empty("run", "Refund 120.00 on order A1", cwd="desk").exits(0).out
    assert "has 0 problems and 0 warnings" in empty("policy", "check", cwd="desk").exits(0).out
    assert "Of 2 effects, 1 would change" in empty("policy", "try", "--mode", "strict", cwd="desk").exits(0).out
    assert "Model scripted, system prompt " in empty("show", waiting.out.split()[1], cwd="desk").exits(0).out
    counted = python("-m", "desk.standin", cwd=empty.root / "desk").json()
    assert counted == {"refunds": 1, "refunded_cents": 12_000, "mails": 1}


@pytest.mark.slow
def test_the_desk_passes_its_own_tests_and_the_manuals(empty, request):
    page = (ROOT / "docs/test/testing.md").read_text()
    empty("init", ".").exits(0)
    empty.write("tests/test_layers.py", "\n".join(re.findall(r"```python pytest\n(.*?)```", page, re.DOTALL)))
    plugin, env = ("-p", "counterfoil.testing.plugin"), {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    tested = run_module("pytest", "-v", *plugin, cwd=empty.root, env=env).exits(0)

    assert len(re.findall(r"test_layers.py::\w+ PASSED", tested.out)) == page.count("def test_") > 0
    commands = [shlex.split(line) for line in re.findall(r"^counterfoil ((?:crashtest|eval) .*)", page, re.MULTILINE)]
    commands[0] += [] if request.config.getoption("--full") else ["--point", "effect.sent:refund#1"]
    shown = [empty(*command).exits(0).out for command in commands]
    assert [
        "Nothing was seen" in shown[0],
        "Passed 100.0%" in " ".join(shown[1].split()),
        "no evidence" in shown[3],
    ] == [True] * 3


def test_init_writes_everything_or_nothing(empty):
    empty.write("taken/README.md", "mine")
    empty.write("blocked/tests", "a file where a folder must go")
    before = sorted(empty.root.rglob("*"))
    empty("init", "taken").refuses(5, "already has README.md")
    empty("init", "blocked").refuses(2, "Cannot write")
    assert sorted(empty.root.rglob("*")) == before


def test_the_wheel_holds_the_whole_desk(empty):
    written = empty("init", "--json").json()["files"]
    assert {".env", ".gitignore", "langgraph.json", "policy.yaml"} <= set(written)
    python("-m", "hatchling", "build", "-t", "wheel", "-d", str(empty.root), cwd=ROOT).exits(0)
    with zipfile.ZipFile(next(empty.root.glob("*.whl"))) as wheel:
        shipped = [name.partition("templates/desk/")[2] for name in wheel.namelist() if "templates/desk/" in name]
    assert sorted(name.replace("dot-", ".") for name in shipped) == sorted(written)
