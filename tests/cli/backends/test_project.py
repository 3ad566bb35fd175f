"""Finding and loading a project."""

import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "target", ["graph:graph", "graph.py:builder", ".\\graph.py:factory", {"path": "./graph.py:async_factory"}]
)
def test_ways_to_name_a_graph(project, target):
    project.configure(target)
    assert "ask --> act" in project("graph").exits(0).out


@pytest.mark.parametrize(
    ("file", "module"),
    [("app/agents/a.py", "app.agents.a"), ("src/app/a.py", "app.a"), ("my-app/a.py", "a"), ("app/__init__.py", "app")],
)
def test_a_file_gets_the_name_that_an_import_would_give_it(project, file, module):
    project.write(file, f"import {module} as same\nfrom graph import graph\nprint(__name__, same.graph is graph)")
    project.configure(f"./{file}:graph")
    assert project("graph").exits(0).err == f"{module} True\n"


def test_a_subfolder_and_config_lead_to_the_same_database(project, empty):
    project.write(".env", "COUNTERFOIL_DB=sqlite:///ours.db")
    project.write("sub/file", "")
    run = project("run", "--input", "{}", "--json", cwd="sub").json()
    assert (project.root / "ours.db").exists()
    assert [it["id"] for it in empty("runs", "--config", project.root, "--json").json()] == [run["id"]]
    assert [it["id"] for it in empty("runs", "--db", "../project/ours.db", "--json").json()] == [run["id"]]


def test_the_shell_wins_over_the_projects_environment(project):
    project.configure(env={"GREETING": "project"})
    assert project.start(code=0)["output"]["seen"][2] == "project"
    assert project("run", "--input", "{}", "--json", GREETING="shell").json()["output"]["seen"][2] == "shell"


def test_files_as_windows_saves_them(project):
    for name, text in {
        "langgraph.json": '{\n"graphs": {"main": "./graph.py:graph"},\n"env": "my.env"\n}\n',
        "my.env": "GREETING=héllo\nOTHER=1\n",
        "graph.py": (project.root / "graph.py").read_text(),
        "input.json": '{\n"ask": "Zoë?"\n}\n',
    }.items():
        project.write(name, text.replace("\n", "\r\n").encode("utf-8-sig"))
    [question] = project("run", "--input", "@input.json", "--json").json(3)["questions"]
    assert question["value"] == "Zoë?"
    assert project("answer", question["id"], "1", "--json").json()["output"]["seen"][2] == "héllo"


def test_a_paused_run_is_migrated_as_the_project_says(project):
    project.configure(counterfoil={"version": 1})
    [question] = project.start(ask="Sure?")["questions"]
    project.write("steps.py", "steps = {1: lambda state: {**state, 'pay': 'friend'}}")
    project.configure(counterfoil={"version": 2, "migrations": "./steps.py:steps"})
    assert project("answer", question["id"], "true", "--json").json()["output"]["receipt"] == 7


def test_choosing_among_graphs(project):
    project.write("langgraph.json", json.dumps({"graphs": {"a": "graph:graph", "b": "graph:builder"}}))
    project("run", "--input", "{}").refuses(2, "--graph. langgraph.json has: a, b")
    project("run", "--input", "{}", "--graph", "c").refuses(4, "no graph 'c'")
    assert project.start("--graph", "b", code=0)["graph"] == "b"


@pytest.mark.parametrize("words", ["serve --port 0", "crashtest agent --input input.json --yes", "eval cases.yaml"])
def test_the_projects_variables_are_set_before_langgraph_reads_them(tmp_path, words):
    flag = "from langgraph.checkpoint.serde._msgpack import STRICT_MSGPACK_ENABLED as on"
    (tmp_path / "agent.py").write_text(f"{flag}; open('seen', 'w').write(str(on))")
    (tmp_path / "input.json").write_text("{}")
    (tmp_path / "cases.yaml").write_text("- {input: Hi, expect: {status: succeeded}}")
    manifest = {"graphs": {"agent": "./agent.py:graph"}, "env": {"LANGGRAPH_STRICT_MSGPACK": "true"}}
    (tmp_path / "langgraph.json").write_text(json.dumps(manifest))

    subprocess.run([sys.executable, "-m", "counterfoil", *words.split()], cwd=tmp_path, timeout=120, check=False)

    assert (tmp_path / "seen").read_text() == "True"
