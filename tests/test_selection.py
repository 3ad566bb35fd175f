"""Which tests run by default and with `--quick`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.manual.pages import ROOT, rows_of, spans
from tests.support import selection
from tests.support.selection import SHARE_VARIABLE, SHARES


@pytest.fixture(autouse=True)
def no_named_share(monkeypatch):
    monkeypatch.delenv(SHARE_VARIABLE, raising=False)


def item(id, *fixtures, marker=None):
    return SimpleNamespace(nodeid=id, fixturenames=fixtures, get_closest_marker=lambda name: name == marker)


def variants(module, db):
    return [f"{module}::test_{number}[{db}]" for number in range(100)]


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True, env={"PATH": os.environ["PATH"]})


def test_over_the_rotation_each_variant_runs_once_and_every_other_test_each_time():
    rotating = variants("tests/test_a.py", "postgres")
    always = [
        *variants("tests/test_a.py", "sqlite"),
        *variants("tests/test_without_sqlite.py", "postgres"),
        *(id for db in ("sqlite", "postgres") for id in variants("tests/store/db/test_a.py", db)),
    ]
    items = [item(id) for id in rotating + always]

    shares = [{it.nodeid for it in selection.in_share(items, share)} for share in range(SHARES)]

    assert all(set(always) < share for share in shares)
    assert sorted(id for share in shares for id in share - set(always)) == sorted(rotating)


def test_the_share_follows_the_commit(tmp_path):
    git(tmp_path, "init", "--quiet")
    for number in range(SHARES):
        git(tmp_path, "commit", "--quiet", "--allow-empty", "--message", str(number))
        assert selection.choose_share(tmp_path) == int(git(tmp_path, "rev-parse", "HEAD"), 16) % SHARES


@pytest.mark.parametrize("has_broken_git", [False, True])
def test_without_a_commit_it_follows_the_source(tmp_path, has_broken_git):
    (tmp_path / "src").mkdir()
    if has_broken_git:
        (tmp_path / ".git").write_text("gitdir: absent")

    def share_of(version):
        (tmp_path / "src/code.py").write_text(f"VERSION = {version}")
        return selection.choose_share(tmp_path)

    assert {share_of(version) for version in range(100)} == set(range(SHARES))
    assert share_of(1) == share_of(1)


def test_the_variable_overrides_it(monkeypatch):
    for share in range(SHARES):
        monkeypatch.setenv(SHARE_VARIABLE, str(share))
        assert selection.choose_share(ROOT) == share
    for wrong in (str(SHARES), "-1", "all"):
        monkeypatch.setenv(SHARE_VARIABLE, wrong)
        with pytest.raises(pytest.UsageError, match="from 0 to 7"):
            selection.choose_share(ROOT)


@pytest.mark.slow
def test_a_quiet_run_names_its_share():
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-p", "no:cacheprovider", __file__]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=150)
    assert f"{SHARE_VARIABLE}={selection.choose_share(ROOT)}\n" in printed


def test_quick_takes_first_cases_that_need_no_other_program():
    promised = [f"{min(selection.PROMISE_MODULES)}::test_{number}" for number in range(5)]
    items = [
        item("a.py::test_slow", marker="slow"),
        *(item(f"a.py::test_{fixture}", fixture) for fixture in ("postgres", "browser", "node_modules")),
        *(item(f"a.py::test_1[{case}]") for case in ("postgres-x", "sqlite-x", "sqlite-y")),
        *map(item, ["a.py::test_2", "b.py::test_1", *promised, f"{promised[0]}[again]"]),
    ]

    chosen = [it.nodeid for it in selection.quick(items)]

    assert chosen == ["a.py::test_1[sqlite-x]", "b.py::test_1", *promised]


def test_the_guide_leads_from_each_promise_to_the_modules_that_quick_runs():
    rows = [row for row in rows_of("contributing") if row[0].strip().isdigit()]

    assert [int(row[0]) for row in rows] == list(range(1, 10))
    assert {path for row in rows for path in spans(row[-1])} == selection.PROMISE_MODULES
    for row in rows:
        assert f" {spans(row[-2])[0]}" in (ROOT / spans(row[-1])[0]).read_text()


def test_each_path_that_is_named_exists():
    assert [it for it in (*selection.ALWAYS_BOTH, *selection.PROMISE_MODULES) if not (ROOT / it).exists()] == []
