"""Which tests run by default, and which with `--quick`. `--full` runs them all."""

import os
import subprocess
import zlib

import pytest

SHARES = 8
SHARE_VARIABLE = "POSTGRES_SHARE"

# Tests of storage and faults, whose PostgreSQL variants are in every share.
ALWAYS_BOTH = (
    *(f"tests/engine/test_{name}.py" for name in ("database", "every_point", "runs")),
    *(f"tests/gate/call/test_{name}.py" for name in ("approvals", "corners", "effects")),
    *("tests/graph/checkpoint/", "tests/store/db/", "tests/store/effects/test_ledger_machine.py"),
)

# The main tests of the promises in docs/start/guarantees.md.
# A test compares this with the table in docs/project/contributing.md.
PROMISE_MODULES = {
    "tests/engine/test_runs.py",
    "tests/gate/call/test_approvals.py",
    "tests/gate/call/test_effects.py",
    "tests/gate/call/test_outcomes.py",
    "tests/gate/usage/test_budgets.py",
    "tests/policy/test_pinning.py",
    "tests/policy/test_rules.py",
    "tests/runtime/test_access.py",
    "tests/runtime/test_streaming.py",
}
_NEED_OTHER_PROGRAMS = {"postgres", "node_modules", "browser"}


def choose_share(root):
    """Return the share that the environment names, or else the one that belongs to the tree at `root`."""
    if named := os.environ.get(SHARE_VARIABLE):
        if named not in map(str, range(SHARES)):
            raise pytest.UsageError(f"{SHARE_VARIABLE} is {named!r}. Give a number from 0 to {SHARES - 1}.")
        return int(named)
    commit = _commit(root)
    return (int(commit, 16) if commit else _source_checksum(root)) % SHARES


def _commit(root):
    if not (root / ".git").exists():  # git would answer for a repository further up.
        return None
    try:
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None


def _source_checksum(root):
    """Stands in for the commit, so that a CI which is given an archive still rotates."""
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(root.glob("src/**/*.py"))))


def in_share(items, share):
    """Return all tests but the PostgreSQL variants of other shares. A test with no SQLite variant always runs."""
    ids = {item.nodeid for item in items}

    def rotates(id):
        return "postgres" in id and id.replace("postgres", "sqlite") in ids and not id.startswith(ALWAYS_BOTH)

    return [it for it in items if not rotates(it.nodeid) or zlib.crc32(it.nodeid.encode()) % SHARES == share]


def quick(items):
    """Return the first case of each test in the promises' modules, and of the first test in every other module."""
    firsts = {}
    for item in filter(_can_be_quick, items):
        module, test = item.nodeid.partition("::")[0], item.nodeid.partition("[")[0]
        firsts.setdefault(test if module in PROMISE_MODULES else module, item)
    return list(firsts.values())


def _can_be_quick(item):
    is_postgres_variant = "postgres" in item.nodeid.partition("[")[2]
    return not (is_postgres_variant or _NEED_OTHER_PROGRAMS & {*item.fixturenames} or item.get_closest_marker("slow"))
