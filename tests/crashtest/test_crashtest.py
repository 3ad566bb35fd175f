"""`counterfoil crashtest`, on graphs whose tools write to a file."""

from xml.etree import ElementTree

import pytest

from counterfoil.testing import Reply
from tests.cli.command import Project

GRAPH = '''
import os, signal
from pathlib import Path
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from pydantic import BaseModel
from counterfoil import NeverApplied, current, effect
from counterfoil.testing import ScriptedModel
from tests.support.agents import agent, call, model, pipeline, tool_node_agent


def note(name, text="x"):
    with open(name, "a") as file:
        file.write(text + "\\n")


def look(order: str) -> str:
    """Look."""
    return "Found"


def refund(order: str) -> str:
    """Refund."""
    note("refunds")
    return "Refunded"


def script(messages):
    note("model")
    return model(call("look", order="A1"), call("refund", order="A1")).script(messages)


approval = HumanInTheLoopMiddleware({"refund": True})
plain = create_agent(ScriptedModel(script=script), [look, refund], middleware=[approval])


def governed(**options):
    @effect(key="{order}", **options)
    def refund(order: str) -> str:
        """Refund."""
        note("keys", current().idempotency_key)
        return "Refunded"

    return agent([refund], call("refund", order="A1"))


bare, deduplicated = lambda: governed(), lambda: governed(dedupe_window="1h")
lying = lambda: governed(lookup=lambda: NeverApplied())
cache = {}
forgetful = pipeline(("load", lambda _: cache.update(order="A1")), ("use", lambda _: {"log": [cache["order"]]}))
spoilt = pipeline(("take", lambda _: None), ("use", lambda _: Path("used").touch(exist_ok=False)))
forking = pipeline(("fork", lambda _: None if os.fork() else signal.pause()), ("end", lambda _: None))
asking = pipeline(("ask", lambda _: {"log": [interrupt("Which?")]}))


@effect(key="{order}", dedupe_window="1h")
def pay(order: str) -> str:
    """Pay."""
    return tool(refund).invoke({"order": order})


async def ask(order: str) -> str:
    """Ask."""
    return interrupt("Sure?")


wrapped = effect(key="{order}", dedupe_window="1h")(tool(look))
mixed = tool_node_agent([pay, wrapped, ask], [call(it, order="A1") for it in ("pay", "look", "ask")])
mixed = mixed.builder.compile(checkpointer=InMemorySaver())


class Kind(BaseModel):
    name: str


def sorting():
    from langchain_openai import ChatOpenAI

    class Sum(BaseModel):
        cents: int

    def asks(shape):
        chat = ChatOpenAI(model="gpt-4o-mini").with_structured_output(shape)
        return lambda _: {"log": [chat.invoke([("system", shape.__name__), ("user", "Hi")]).model_dump()]}

    return pipeline(("kind", asks(Kind)), ("sum", asks(Sum)), ("use", lambda it: note("sums", str(it["log"]))))
'''


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("graph.py", GRAPH)
    project.write("input.json", '\ufeff{"messages": ["Hi"], "log": []}\r\n')
    return project


def crashtest(project, graph, *arguments):
    return project("crashtest", f"graph:{graph}", "--input", "input.json", "--yes", *arguments)


def kinds(result, code):
    return {it["point"]: [one["kind"] for one in it["findings"]] for it in result.json(code)["points"]}


@pytest.mark.slow
def test_a_plain_refund_is_reported_at_the_point_where_it_pays_twice(project):
    found = kinds(crashtest(project, "plain", "--read-only", "look", "--json", "--junit", "out.xml"), 1)

    failing = {point for point, findings in found.items() if findings}
    # The tool's result commits while the next checkpoint is being queued, so a kill there may lose it too.
    assert failing - {"checkpoint.queued#8"} == {"tool.after:refund#1"}
    assert {"tool.before:refund#1", "tool.after:look#1", "question.answered#1", "checkpoint.committed#3"} < set(found)
    lines = {name: len((project.root / name).read_text().split()) for name in ("model", "refunds")}
    assert lines == {"model": 3, "refunds": 1 + len(found) + len(failing)}
    failed, *_ = ElementTree.parse(project.root / "out.xml").findall("testcase[failure]")
    assert (failed.get("name"), "@effect" in failed[0].text) == ("tool.after:refund#1", True)

    alone = crashtest(project, "plain", "--point", "tool.after:look#1").exits(1).out
    assert "look ran twice" in alone
    assert "pass --read-only look" in alone


@pytest.mark.parametrize(
    ("graph", "code", "findings", "sends"),
    [("bare", 0, ["unknown"], 1), ("deduplicated", 0, [], 2), ("lying", 1, ["ran twice"], 2)],
)
def test_an_effect_that_is_killed_as_it_is_sent(project, graph, code, findings, sends):
    point = "effect.sent:refund#1"

    assert kinds(crashtest(project, graph, "--point", point, "--json"), code) == {point: findings}
    recorded, *rerun = (project.root / "keys").read_text().split()
    assert (len(rerun), len(set(rerun)), recorded in rerun) == (sends, 1, False)


def test_a_loss_is_the_agents_only_if_a_run_with_no_kill_goes_well(project):
    point = ("--point", "checkpoint.committed#3", "--json")

    assert [*kinds(crashtest(project, "forgetful", *point), 1).values()] == [["lost"]]
    assert [*kinds(crashtest(project, "spoilt", *point), 3).values()] == [["inconclusive"]]
    assert [*kinds(crashtest(project, "spoilt", *point, "--reset", "rm -f used"), 0).values()] == [[]]


def test_a_tool_that_an_effect_calls_is_judged_as_that_effect(project):
    options = "--point", "tool.after:refund#1", "--answer", '"yes"', "--json"

    assert [*kinds(crashtest(project, "mixed", *options), 0).values()] == [[]]


def test_each_node_is_given_its_own_recorded_reply(project, provider):
    provider.script(Reply(data={"name": "refund"}), Reply(data={"cents": 5}))
    options = "--input", "input.json", "--yes", "--point", "checkpoint.committed#3"

    shown = project("crashtest", "./graph.py:sorting", *options, **provider.env).exits(0).out

    assert (project.root / "sums").read_text() == "[{'name': 'refund'}, {'cents': 5}]\n" * 2
    assert (len(provider.requests), "called no tool or effect" in shown) == (2, True)


def test_a_process_that_the_graph_leaves_running_holds_nothing_up(project):
    options = "--point", "checkpoint.committed#3", "--timeout", "600", "--json"

    assert [*kinds(crashtest(project, "forking", *options), 0).values()] == [[]]


def test_what_it_cannot_do_is_refused_and_it_calls_nothing_unasked(project):
    project("crashtest", "graph:plain", "--input", "input.json").refuses(2, "really calls")
    crashtest(project, "plain", "--reset", "exit 7").refuses(2, "--reset exited with 7")
    crashtest(project, "missing").refuses(2, "defines no 'missing'")
    assert not (project.root / "refunds").exists()
    crashtest(project, "asking").refuses(2, "--answer")
    crashtest(project, "asking", "--answer", '"A1"', "--point", "nowhere").refuses(2, "question.answered#1")
