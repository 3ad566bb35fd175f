"""`counterfoil doctor`, on projects as hurried people write them."""

import json
import os

import psutil
from packaging.requirements import Requirement

from counterfoil.cli.commands.doctor import source_scan, versions
from counterfoil.runtime.project.manifest import Project
from counterfoil.testing import Provider
from tests.support.service import eventually

GRAPH = """
from langgraph.graph import START, StateGraph
builder = StateGraph(dict).add_node("say", lambda _: {}).add_edge(START, "say")
graph = builder.compile()
"""
AUTH = """
from langgraph_sdk import Auth
auth = Auth()

@auth.authenticate
def authenticate(authorization): return authorization

async def anyone(ctx, value): return True
for on in (auth.on.threads, auth.on.assistants, auth.on.crons.create): on(anyone)
"""
TOOLS = """
from langchain_core.tools import tool
from counterfoil import effect

def acting(name):
    def act(order: str) -> str:
        "Act."
        open("acted", "w").close()
    return tool(name)(act)

@effect(key="{order}")
def pay(order: str) -> str:
    "Pay."
    open("acted", "w").close()

@tool
def checkout(order: str) -> str:
    "Pay, by way of an effect."
    return pay(order)

@tool
@effect(key="{order}")
def refund(order: str) -> str:
    "Refund."
    open("acted", "w").close()

by_hand, spare = acting("by_hand"), acting("spare")
"""
AGENTS = """
from contextlib import asynccontextmanager
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
import tools
from tools import acting

MODEL = "openai:gpt-5"

class Extra(AgentMiddleware):
    tools = [acting("from_middleware")]

agent = create_agent(MODEL, [tools.refund, tools.checkout, acting("mail")], middleware=[Extra()])
inner = StateGraph(MessagesState).add_node("tools", ToolNode([acting("nested")])).add_edge(START, "tools").compile()

def node(state):
    return [tools.by_hand.invoke(call) for call in state["messages"][-1].tool_calls]

def late(state):
    return create_agent(MODEL, [acting("late")]).invoke(state)

outer = StateGraph(MessagesState).add_sequence([("billing", inner), node, late]).add_edge(START, "billing")
clerk = {"name": "clerk", "description": "Files.", "system_prompt": "File.", "tools": [acting("shred")]}
deep = create_deep_agent(MODEL, subagents=[clerk])

@task
def step(order):
    return tools.by_hand.invoke(order)

@entrypoint()
def flow(order):
    return step(order).result()

@asynccontextmanager
async def made(config):
    yield create_agent(MODEL, [acting("made")])

def personal(config):
    return create_agent(config["configurable"]["model"], [tools.by_hand])
"""


def lay_out(project, files, graphs, **keys):
    for name, content in files.items():
        project.write(name, content)
    project.write("langgraph.json", json.dumps({"graphs": graphs, **keys}))


def about(report, topic):
    return {it["subject"]: it for it in report["findings"] if it["topic"] == topic}


def test_every_failure_is_reported_at_once(empty):
    bad = {
        "raises": "\nimport helper",
        "absent": "import no_such_library",
        "syntax": "def (",
        "exits": "import sys\nprint('Set SHOP_KEY first')\nsys.exit(0)",
        "asks": "input('Name? ')",
        "dies": "import os\nos._exit(0)",
        "saves": GRAPH + "from langgraph.checkpoint.sqlite import SqliteSaver\ngraph.checkpointer = SqliteSaver(None)",
    }
    files = {f"{name}.py": text for name, text in bad.items()}
    files |= {"helper.py": "\n\n1 / 0", "fine.py": GRAPH + "import os\nos.write(1, b'{hello')", "policy.yaml": "a: ["}
    files["../shared/far.py"] = "import json\njson.loads('')"
    lay_out(
        empty,
        files,
        {"outside": "../shared/far.py:graph", **{name: f"./{name}.py:graph" for name in (*bad, "fine")}},
        auth={"path": "./fine.py:graph"},
        http={"app": "./fine.py:app", "disable_stores": True},
        store={"index": {"embed": "./helper.py:embed"}},
        encryption={"path": "./a.py:b"},
        counterfoil={"policy": "./policy.yaml", "migrations": "./fine.py:graph"},
    )

    report = empty("doctor", "--json").json(1)

    parts = {it["name"]: it for it in report["parts"]}
    expected = {
        "outside": "../shared/far.py, line 2: JSONDecodeError",
        "raises": "helper.py, line 3: ZeroDivisionError",
        "absent": "absent.py, line 1: ModuleNotFoundError",
        "syntax": "syntax.py, line 1",
        "exits": "exits.py, line 3: SystemExit",
        "asks": "asks.py, line 1: EOFError",
        "dies": "ended its process, with exit code 0",
        "saves": "its own checkpointer (SqliteSaver)",
        "auth": "must be a langgraph_sdk.Auth",
        "custom app": "defines no 'app'",
        "policy": "policy.yaml",
        "embeddings": "helper.py, line 3",
        "migrations": "not a dict",
    }
    assert {name for name, it in parts.items() if it["error"]} == expected.keys()
    assert {name: parts[name]["error"] for name in expected if expected[name] not in parts[name]["error"]} == {}
    assert (parts["exits"]["printed"], parts["fine"]["printed"]) == ("Set SHOP_KEY first", "{hello")
    assert [it["problem"] for it in about(report, "setting").values()] == [True, True]
    assert report["ok"] is False


def test_a_graph_that_hangs_is_ended_with_what_it_started(empty):
    hangs = "import subprocess, time\nprint(subprocess.Popen(['sleep', '600']).pid)\nwhile True:\n"
    hangs += "    try: time.sleep(9)\n    except BaseException: pass"
    lay_out(empty, {"a.py": hangs, "b.py": "1 / 0"}, {"a": "./a.py:graph", "b": "./b.py:graph"})

    _, first, second = empty("doctor", "--json", "--timeout", "3").json(1)["parts"]

    assert first["error"] == "It was still loading after 3 s, at a.py:4."
    assert "ZeroDivisionError" in second["error"]
    eventually(lambda: has_ended(int(first["printed"])))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_tools_are_found_wherever_they_are_and_nothing_is_called_or_written(empty, tmp_path):
    names = ("agent", "outer", "deep", "flow", "made", "personal")
    graphs = {name: f"./agents.py:{name}" for name in names}
    store = {"index": {"embed": "openai:text-embedding-3-small"}}
    lay_out(empty, {"tools.py": TOOLS, "agents.py": AGENTS}, graphs, store=store)
    before = sorted(empty.root.rglob("*")), empty.files()

    with Provider() as provider:
        env = {**provider.env, "COUNTERFOIL_DB": f"sqlite:///{tmp_path}/new.db", "PYTHONDONTWRITEBYTECODE": ""}
        report = empty("doctor", "--json", **env).json()

    assert provider.requests == []
    assert (sorted(empty.root.rglob("*")), empty.files()) == before
    assert list(tmp_path.glob("new.db*")) == []
    own = {it["name"]: (it["kind"], it["used_in"]) for it in report["tools"] if it["defined"].startswith("tools.py:")}
    assert own == {
        "refund": ("effect", ["agent"]),
        "checkout": ("calls_effects", ["agent"]),
        "mail": ("plain", ["agent"]),
        "from_middleware": ("plain", ["agent"]),
        "nested": ("plain", ["outer/billing"]),
        "by_hand": ("plain", ["outer", "flow", "personal"]),
        "shred": ("plain", ["deep/clerk"]),
        "made": ("plain", ["made"]),
        "spare": ("plain", []),
    }
    theirs = {it["name"]: it["kind"] for it in report["tools"] if it["defined"] == "deepagents"}
    assert (theirs["write_file"], theirs["task"]) == ("plain", "subagents")
    unseen = " ".join(it["message"] for it in report["findings"] if it["topic"] == "unseen")
    assert "late, at agents.py:23, uses create_agent" in unseen
    assert "The factory of made" in unseen
    assert "'personal' raised KeyError" in unseen


def test_a_tool_or_a_model_that_the_project_calls_at_import_is_stopped(empty):
    swallowed = "try: tools.spare.invoke('A1')\nexcept BaseException: pass"
    in_thread = "from concurrent.futures import ThreadPoolExecutor as Pool\nfrom langchain_openai import ChatOpenAI\n"
    files = {
        "tools.py": TOOLS,
        "acts.py": f"import tools\n{swallowed}{GRAPH}",
        "chats.py": f"{in_thread}Pool().submit(lambda: ChatOpenAI().invoke('Hi')).result(){GRAPH}",
    }
    lay_out(empty, files, {name: f"./{name}.py:graph" for name in ("acts", "chats")})

    with Provider() as provider:
        printed = empty("doctor", **provider.env).exits(1).out

    assert (provider.requests, (empty.root / "acted").exists()) == ([], False)
    assert "the tool 'spare' while loading, which it would do at each start of a server, at acts.py:2" in printed
    assert "a model while loading, which it would do at each start of a server, at chats.py:3" in printed


def test_only_what_applies_to_the_project_is_said_to_differ(empty):
    lay_out(empty, {"agent.py": GRAPH}, {"main": "./agent.py:graph"})
    assert about(empty("doctor", "--json").json(), "difference").keys() == {"auth", "budget"}

    saver = "from langgraph.checkpoint.memory import InMemorySaver\ngraph = builder.compile(InMemorySaver())"
    app = "from fastapi import FastAPI\napp = FastAPI()\napp.post('/stripe')(lambda: None)"
    files = {"agent.py": GRAPH + saver, "auth.py": AUTH, "web.py": app, ".env": "COLOUR=crimson\nPOSTGRES_URI=secret"}
    keys = {"auth": {"path": "./auth.py:auth"}, "http": {"app": "./web.py:app"}, "env": ".env", "ui": {"a": "b"}}
    lay_out(empty, files, {"main": "./agent.py:graph"}, **keys)
    empty.policy(usual={"effects": {"refund": {"approve": True}}})

    result = empty("doctor", "--json", "--policy", "policy.yaml", COLOUR="blue")

    found = about(result.json(), "difference")
    assert found.keys() == {"main", "auth.crons", "auth.store", "http.app", "http.cors", "env", "$POSTGRES_URI"}
    assert found["http.app"]["message"].endswith("need authentication: /stripe.")
    assert "crons.read" in found["auth.crons"]["message"]
    assert "crons.create" not in found["auth.crons"]["message"]
    assert about(result.json(), "setting").keys() == {"ui", "policy"}
    assert [it for it in ("crimson", "blue", "secret") if it in result.out] == []


def test_the_projects_text_stays_text(empty):
    loud = "print('\\x1b[2J[red]\\nWhat loads')\nraise ValueError('[bold]a\\nVersions\\u202e')"
    lay_out(empty, {"agent.py": loud}, {"[b]\x1b": "./agent.py:graph"})

    lines = empty("doctor").exits(1).out.splitlines()

    assert "  FAILS graph [b]\\u001b  ./agent.py:graph" in lines
    assert {"        > \\u001b[2J[red]", "        > What loads"} < set(lines)
    assert [it for it in lines if it.endswith("ValueError: [bold]a Versions\\u202e")]
    assert (lines.count("What loads"), lines.count("Versions")) == (1, 1)


def test_two_effects_of_one_name_are_a_problem(empty):
    source = f"{TOOLS}from langgraph.prebuilt import ToolNode{GRAPH.replace('lambda _: {}', 'ToolNode([refund])')}"
    lay_out(empty, {"a.py": source, "b.py": source}, {"a": "./a.py:graph", "b": "./b.py:graph"})

    assert "Two effects are named 'refund'" in empty("doctor").exits(1).out


def test_a_key_with_a_wrong_value_hides_no_other_failure(empty):
    lay_out(empty, {"agent.py": GRAPH}, {"a": "./agent.py:graph"}, http={"app": "./web.py:app", "mount_prefix": "api"})

    errors = [it["error"] for it in empty("doctor", "--json").json(1)["parts"]]

    assert "http.mount_prefix" in errors[0]
    assert errors[1] is None
    assert "web.py" in errors[2]


def test_it_needs_a_project_that_can_be_read(empty):
    empty("doctor").refuses(2, "no langgraph.json")
    empty.write("langgraph.json", "{,}")
    empty("doctor").refuses(2, "not valid JSON")


def install(folder, name, version, *requirements):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir(parents=True)
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    (info / "METADATA").write_text("\n".join([*fields, *(f"Requires-Dist: {it}" for it in requirements)]))


def test_versions_that_clash(empty, tmp_path, monkeypatch):
    site = tmp_path / "site"
    install(site, "sqlalchemy", "1.4.0")
    install(site, "old-client", "1.0", "old-core")
    install(site, "old-core", "2.0", "pydantic<2", "httpx<0.1; extra == 'never'")
    install(site, "mcp", "2.0.0")
    monkeypatch.syspath_prepend(site)
    declared = ["LangGraph>=0.2,<0.3", "langchain>=0.1", "old_client", "typer<0.1; python_version < '3'"]
    files = {
        "pyproject.toml": f"[project]\ndependencies = {json.dumps(declared)}",
        "lib/requirements.txt": "\ufeff-e .\r\n# A note\r\n-r more.txt\r\nlangchain-mcp-adapters  # For tools",
        "lib/more.txt": "-r requirements.txt\nuvicorn==0.1 \\\n  --hash=sha256:00",
        "other/pyproject.toml": "[",
    }
    lay_out(empty, files, {}, dependencies=[".", "./lib", "./other", "not-installed>=2"])

    found = list(versions.clashes(Project.read(empty.root)))

    problems = {it.subject: it.message for it in found if it.problem}
    assert problems.keys() == {"sqlalchemy", "langgraph", "uvicorn", "pydantic", "langchain-mcp-adapters"}
    assert "but 1.4.0 is installed" in problems["sqlalchemy"]
    assert problems["pydantic"].startswith("old-core 2.0 needs pydantic<2")
    assert {"not-installed", os.path.join("other", "pyproject.toml")} <= {it.subject for it in found if not it.problem}


def test_ranges_clash_only_if_no_version_is_in_both():
    fitting = ["", ">1.3.6", "~=1.2", "==1.3.*", "!=1.3.6", "<=1.3.6", ">1.3.7,<1.3.8"]
    clashing = ["<1.3.6", ">=1.4", "~=1.2.0", "!=1.3.*", "==1.4"]

    ours = Requirement("a>=1.3.6,<1.4")

    assert [it for it in (*fitting, *clashing) if versions.overlap(Requirement(f"a{it}"), ours)] == fitting


def test_uses_of_the_server_are_found_in_the_source(empty):
    calls = "client.crons.create('a', webhook=url)\nclient.threads.stream()\nrun(durability='exit')"
    files = {
        "a.py": "from langgraph_api.store import get_store\n# client.crons.create\nother(webhook=1)",
        "jobs/b.py": calls,
        "broken.py": "crons (",
        "env/pyvenv.cfg": "",
        "env/lib/c.py": calls,
        ".langgraph_api/store.pckl": "",
    }
    lay_out(empty, files, {})

    found = {it.subject: it.message.rpartition(": ")[2] for it in source_scan.differences(Project.read(empty.root))}

    assert found.pop(".langgraph_api")
    assert found == {
        "langgraph_api": "a.py:1.",
        **dict.fromkeys(("crons", "webhook"), "jobs/b.py:1."),
        "threads.stream": "jobs/b.py:2.",
        "durability": "jobs/b.py:3.",
    }
