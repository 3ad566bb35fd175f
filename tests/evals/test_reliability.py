"""The law, the statistics, and figures from real runs."""

import itertools
from fractions import Fraction
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel

from counterfoil import App, contract
from counterfoil.core.statistics import Rate, chance_of_all, chance_of_no_more
from counterfoil.evals import law
from tests.cli.command import Project
from tests.support.agents import pipeline


def test_the_command_prints_the_law_and_finds_a_catch_rate(tmp_path):
    command = Project(tmp_path)

    lines = (
        command("reliability", "--accuracy", "0.98", "--catch", "90%", "--steps", "10", "--plot", "a.svg").exits(0).out
    )

    rows = [line.split() for line in lines.splitlines()]
    assert (rows[5], rows[10]) == (["5", "0.903921", "0.990040"], ["10", "0.817073", "0.980179"])
    assert len(ElementTree.parse(tmp_path / "a.svg").findall("{*}polyline")) == 2
    needed = command("reliability", "--accuracy", "0.98", "--target", "0.99", "--json").json()["catch_for_target"]
    assert needed == pytest.approx((0.99**0.1 - 0.98) / 0.02)
    command("reliability", "--accuracy", "98").refuses(2, "rates from 0 to 1")
    command("reliability", "--accuracy", "0.9,0.8", "--steps", "3").refuses(2, "different numbers of steps")


def test_imperfect_repairs():
    repairs = law.Repairs(accuracy=0.5, most=2, cost=3)

    first, second = law.lines([0.6, 1], [0.8, 0], repairs)

    # Caught and mended, or caught, spoilt, caught and mended.
    assert second.with_gates == pytest.approx(0.6 + 0.4 * (0.8 * 0.5 + 0.8 * 0.5 * 0.8 * 0.5))
    assert first.cost == pytest.approx(1 + 0.4 * (0.8 + 0.8 * 0.5 * 0.8) * 3)
    assert law.catch_for(0.99, [0.6], repairs) is None


def test_the_statistics_agree_with_counting():
    differences = [Fraction(n, 6) for n in (-6, -3, -3, 0, 2, -2, 6, -4)]
    sums = [sum(signed) for signed in itertools.product(*((it, -it) for it in differences))]

    assert chance_of_no_more(differences) == pytest.approx(sum(it <= sum(differences) for it in sums) / len(sums))
    assert (chance_of_no_more([Fraction(0)]), chance_of_all(3, 4, 2)) == (1, 0.5)
    assert str(Rate.from_counts(8, 10)) == "80.0% (49.0% to 94.3%, of 10)"


def test_figures_from_real_runs(db, tmp_path):
    def model(policy):
        class Number(BaseModel):
            n: int

        return Number

    often, fatal = (contract(name=name)(model) for name in ("often", "fatal"))

    def work(state):
        [n] = state["log"]
        if not often.gate({"n": n if n % 2 else None}):
            often.gate({"n": n})
        fatal.gate({"n": n or None}).require()

    with App({"desk": pipeline(work)}, db) as app:
        for n in range(4):
            app.start({"log": [n]})
    command = Project(tmp_path)

    [found] = command("reliability", "--db", db, "--json").json()["graphs"]

    gates = [(it["contract"], it["first_pass"]["value"], it["repair"]["value"], it["gain"]) for it in found["gates"]]
    assert (gates, found["predicted"], found["observed"]["value"]) == (
        [("fatal", 0.75, 0, 0.25), ("often", 0.5, 1, 0)],
        0.75,
        0.75,
    )
    assert "Improving fatal would help most" in command("reliability", "--db", db).exits(0).out
    assert command("reliability", "--db", db, "--tenant", "other", "--json").json()["graphs"] == []
