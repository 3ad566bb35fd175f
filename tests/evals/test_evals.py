"""`counterfoil eval`."""

import json

import pytest

from counterfoil.testing import Reply
from tests.cli.command import Project

GRAPH = '''
import os, signal, threading
from pathlib import Path
from typing import TypedDict
from langchain.agents import create_agent
from langgraph.types import interrupt
from pydantic import BaseModel
from pydantic_evals.evaluators import Evaluator
from counterfoil import contract, effect
from tests.support.agents import agent, call, pipeline


class Receipt(TypedDict):
    number: int


def look(order: str) -> str:
    """Look."""
    return "It was shipped on Monday"


@effect(key="{order}", approve=True, verify=lambda result: Path("verified").touch() or True)
def refund(order: str) -> Receipt:
    """Refund."""
    Path("paid").touch()
    return {"number": 1}


answer = "<b>Shipped</b> on Monday, not Friday"
desk = agent([look, refund], call("look", order="A1"), call("refund", order="A1"), answer)


def priced():
    from langchain_openai import ChatOpenAI
    return create_agent(ChatOpenAI(model="gpt-4o-mini"), [look])


def stuck():
    from langchain_openai import ChatOpenAI

    def hang(state):
        if "INTERRUPT" in os.environ:
            os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()

    return pipeline(("ask", lambda _: {"log": [ChatOpenAI(model="gpt-4o-mini").invoke("Hi").text]}), hang)


@contract
def small(policy):
    class Small(BaseModel):
        n: int
    return Small


def count(state):
    [n] = state["log"]
    with open("tried", "a") as file:
        file.write(f"{n}\\n")
    if n == os.environ.get("DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    small.gate({"n": n})
    return {"log": ["wrong" if n < os.environ.get("WRONG_BELOW", "") else "right"]}


counting = pipeline(count)
asking = pipeline(("ask", lambda _: {"log": [interrupt("Which?")]}), ("pay", lambda _: {"log": [refund("A1")]}))


class Short(Evaluator):
    def evaluate(self, ctx):
        return len(ctx.output.answer) < 5


short = Short()
'''


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("graph.py", GRAPH)
    return project


def evaluate(project, graph, cases, *arguments, **env):
    project.write("cases.jsonl", "\n".join(map(json.dumps, cases)))
    return project("eval", "cases.jsonl", "--graph", f"graph:{graph}", "--json", *arguments, **env)


def failures(report):
    return {it["case"]: [name for name, why in it["checks"].items() if why] for it in report["trials"]}


def test_each_check_passes_and_fails_and_no_effect_is_sent(project):
    right = {"tools": ["look", "refund"], "route": ["tools", "model"], "evidence": ["monday"], "contains": "SHIPPED"}
    right |= {
        "effects": {"refund": {"order": "A1"}},
        "output": {"messages.4.content": '{"number": 7}'},
        "max_interventions": 1,
    }
    wrong = {
        "outcome": {"effects": {}},
        "route": {"route": ["other"]},
        "tools": {"forbidden": "refund"},
        "evidence": {"evidence": "Friday"},
        "latency": {"max_seconds": 0},
        "people": {"max_interventions": 0},
    }
    cases = [
        {"input": "right", "results": {"refund": {"number": 7}}, "expect": right},
        {"input": "rejected", "approvals": {"refund": "reject"}, "expect": {"effects": {}}},
        *({"input": name, "expect": expect} for name, expect in wrong.items()),
    ]

    report = evaluate(project, "desk", cases, "--html", "out.html", "--min-pass", "0.3").json(1)

    assert failures(report) == {"right": [], "rejected": [], **{name: [name] for name in wrong}}
    assert (report["summary"]["passed"]["value"], report["summary"]["needed_a_person"]["value"]) == (0.25, 1)
    page = (project.root / "out.html").read_text()
    assert ("<svg" in page, "&lt;b&gt;Shipped" in page, "<b>" in page) == (True, True, False)
    assert not any((project.root / name).exists() for name in ("paid", "verified", "counterfoil.db"))


def test_real_effects_need_the_flag_and_the_cases_approval_and_a_denial_is_a_violation(project):
    project.policy(only={"effects": {"refund": [{"deny": True}]}})
    denied = evaluate(project, "desk", [{"input": "Hi"}], "--policy", "policy.yaml", "--evaluator", "graph:short")
    assert failures(denied.json()) == {"Hi": ["policy", "Short"]}

    evaluate(project, "desk", [{"input": "Hi"}], "--real-effects").exits(0)
    assert not (project.root / "paid").exists()
    evaluate(project, "desk", [{"input": "Hi", "approvals": "approve"}], "--real-effects").exits(0)
    assert (project.root / "paid").exists()


def test_it_resumes_after_a_kill_and_compare_flags_only_the_worse(project):
    known = {"output": {"log.1": "right"}, "gates": {"small": {"n": 0}}}
    cases = [{"name": n, "input": {"log": [n]}, "expect": known} for n in "0123456x"]
    options = "--concurrency", "1", "--repeats", "2", "--out", "good.json"

    assert evaluate(project, "counting", cases, *options, DIE_AT="3").code == -9
    evaluate(project, "counting", cases, *options).exits(5)
    evaluate(project, "counting", cases, *options, "--resume", "--graph", "./graph.py:counting").exits(5)
    evaluate(project, "counting", cases, *options, "--resume", "--evaluator", "graph:Short").exits(2)
    evaluate(project, "counting", cases, *options, "--resume", "--max-cost", "nan").exits(2)
    with (project.root / "good.json.partial").open("a") as journal:
        journal.write('{"case": "3", "rep')
    summary = evaluate(project, "counting", cases, *options, "--resume").json()["summary"]

    assert "".join((project.root / "tried").read_text().split()) == "0123" + "3456x" + "0123456x"
    assert (summary["all_of_k"]["2"]["of"], summary["catch_rates"]["small"]["value"]) == (8, 1 / 7)
    evaluate(project, "counting", cases, "--out", "worse.json", WRONG_BELOW="6").exits(0)
    assert project("eval", "compare", "good.json", "worse.json", "--json").json(1)["p_value"] == 1 / 64
    assert "no evidence" in project("eval", "compare", "worse.json", "good.json").exits(0).out
    project("eval", "compare", "good.json", "cases.jsonl").refuses(2, "is not a report")


def test_the_cap_stops_it_and_a_higher_one_goes_on(project, provider):
    provider.script(Reply("Done", input_tokens=1_000_000, output_tokens=0))  # At 15 cents.
    cases, options = [{"input": str(n), "expect": {"max_cost": 0.1}} for n in range(4)], ("--concurrency", "1")

    report = evaluate(project, "priced", cases, *options, "--max-cost", "0.25").json(3)
    assert (failures(report), len(provider.requests)) == ({"0": ["cost"], "1": ["cost"]}, 2)

    report = evaluate(project, "priced", cases, *options, "--max-cost", "1", "--resume").json()
    assert (report["summary"]["cost"], len(provider.requests)) == (pytest.approx(0.6), 4)
    assert "unpriced_model" in evaluate(project, "desk", cases, "--max-cost", "1").exits(2).err


def test_a_node_that_hangs_holds_up_neither_ctrl_c_nor_the_report_and_its_cost_counts(project, provider):
    provider.script(Reply("Done", input_tokens=1_000_000, output_tokens=0))
    cases = [{"input": {"log": []}}]

    evaluate(project, "stuck", cases, "--max-cost", "0.1", INTERRUPT="1").exits(130)
    assert '{"cost": 0.15}' in (project.root / "eval.json.partial").read_text()

    [trial] = evaluate(project, "stuck", cases, "--timeout", "3", "--resume").json()["trials"]
    assert ("still going" in trial["checks"]["outcome"], trial["cost"]) == (True, 0.15)


def test_the_cap_holds_where_the_policy_would_ask_for_more(project, provider):
    provider.script(Reply(calls=[("look", {"order": "A1"})], input_tokens=1_000_000, output_tokens=0))
    project.policy(only={"budget": {"when_spent": "ask"}})
    options = "--policy", "policy.yaml", "--max-cost", "0.25"

    report = evaluate(project, "priced", [{"input": "Hi", "approvals": "approve"}], *options).json(3)

    assert (report["trials"], len(provider.requests)) == ([], 2)


def test_a_stored_run_becomes_a_case_that_passes(project):
    project.configure("./graph.py:asking")
    run = project("run", "--input", '{"log": ["first"]}', "--json").json(3)
    run = project("answer", run["questions"][0]["id"], "--text", "no", "--json").json(3)
    project("approve", run["approvals"][0]["id"]).exits(0)

    project.write("cases.yaml", text := project("eval", "case", run["id"][:8]).exits(0).out)

    assert all(it in text for it in ("- first", "- 'no'", "refund: approve", "order: A1"))
    assert "100.0%" in project("eval", "cases.yaml", "--min-pass", "1").exits(0).out
