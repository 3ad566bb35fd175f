"""The differential test can fail, and the manual says what its list says."""

import re
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest

from conformance.differential import known
from conformance.differential.compare import ABSENT, Comparison, Difference

ROOT = Path(__file__).parents[2]
A, B, C, D = (str(uuid.uuid4()) for _ in range(4))
NOW = datetime.now(UTC).isoformat()


def section(heading):
    page = (ROOT / "docs/start/moving.md").read_text(encoding="utf-8")
    return re.split(r"\n#", page.partition(f"# {heading}\n")[2])[0]


def test_the_manual_has_exactly_the_listed_differences():
    rows = [line for line in section("What differs").splitlines() if line.startswith("|")]

    assert rows[2:] == [f"| {it.what} | {it.why} |" for it in known.entries()]
    assert all(it.cases for it in known.entries())


def test_the_manual_names_the_versions_that_are_compared():
    pins = (ROOT / "benchmarks/servers/dev.txt").read_text() + (ROOT / "constraints.txt").read_text()
    [server], [sdk] = (re.findall(rf"^langgraph-{name}==(\S+)", pins, re.MULTILINE)[:1] for name in ("api", "sdk"))

    assert f"langgraph-api {server})" in section("The API")
    assert f"SDK {sdk} " in section("The API")


def test_ids_and_recent_times_may_differ():
    there = {"id": A, "path": f"/runs/{A}", B: 1, "at": NOW}
    here = {"id": C, "path": f"/runs/{C}", D: 1, "at": datetime.now(UTC).isoformat()}

    assert list(Comparison().of("s", there, here)) == []


@pytest.mark.parametrize(
    ("there", "here", "found"),
    [
        ({"a": 1}, {"a": True}, ("s/a", 1, True)),
        ({"a": None}, {}, ("s/a", None, ABSENT)),
        ({}, {"a": None}, ("s/a", ABSENT, None)),
        ([A, A], [C, D], ("s", "<id>", "<another id>")),
        ([A, B], [C, C], ("s", "<id>", "<another id>")),
        (NOW, NOW.replace("+00:00", "Z"), ("s", "<time>+00:00", "<time>Z")),
        ("2001-01-01T09:00:00", "2001-01-01T08:00:00", ("s", "2001-01-01T09:00:00", "2001-01-01T08:00:00")),
        ([{"values": 1}, {"custom": 2}], [{"custom": 2}], ("s", {"values": 1}, ABSENT)),
    ],
    ids=["type", "missing", "extra", "one id for two", "two ids for one", "zone", "fixed time", "missing part"],
)
def test_anything_else_is_a_difference(there, here, found):
    assert list(Comparison().of("s", there, here)) == [Difference(*found)]


def test_a_case_covers_only_its_own_place_and_values():
    listed = Difference("cancel:rollback/cancel/status", 202, 204)
    others = [
        Difference("cancel:rollback/cancel/status", 202, 200),
        Difference("cancel:rollback/cancel/status/more", 202, 204),
        Difference("threads/delete/status", 202, 204),
    ]

    unlisted, unused = known.sort_out([listed, *others])

    assert unlisted == others
    assert len(unused) == sum(len(it.cases) for it in known.entries()) - 1
