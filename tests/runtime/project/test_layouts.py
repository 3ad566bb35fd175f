"""Every layout of files that LangGraph's server loads, and the module names that stored state depends on."""

import json
import sys

import pytest

from counterfoil.runtime.project import manifest
from tests.cli.command import Project
from tests.support.processes import Process

GRAPH = """
from dataclasses import dataclass
from typing import Any, TypedDict
from langgraph.graph import StateGraph

@dataclass
class Note:
    text: str

class State(TypedDict, total=False):
    note: Any
    seen: Any

def look(state):
    note = state.get("note")
    seen = {"module": __name__, "file": __file__, "kept": note and isinstance(note, Note) and note.text}
    return {"note": Note("kept"), "seen": seen}

graph = StateGraph(State).add_node(look).set_entry_point("look").compile()
"""


@pytest.fixture
def project(tmp_path, sqlite_db):
    made = Project(tmp_path / "project")
    made.env["COUNTERFOIL_DB"] = sqlite_db
    return made


def lay_out(project, graphs, dependencies=(), files=None):
    for name, text in {**dict.fromkeys(graphs, GRAPH), **(files or {})}.items():
        project.write(name, text)
    targets = {file: f"./{file}:graph" for file in graphs}
    project.write("langgraph.json", json.dumps({"graphs": targets, "dependencies": [".", *dependencies]}))


def run(project, file):
    """One more turn on the thread of that file's graph."""
    seen = project.start("--graph", file, "--thread", file.replace("/", " "), code=0, seen=None)["output"]["seen"]
    assert seen["file"] == str(project.root / file)
    return seen


@pytest.mark.parametrize(
    ("file", "dependencies", "files", "name"),
    [
        ("agent/graph.py", ["./agent"], {}, "agent.graph"),
        ("agent/agent.py", ["./agent"], {"agent/__init__.py": ""}, "agent.agent"),
        ("src/agent/graph.py", [], {"src/agent/__init__.py": "from agent.graph import graph"}, "agent.graph"),
        ("lesson-1/graph.py", [], {}, "graph"),
    ],
)
def test_a_file_keeps_the_module_name_under_which_its_classes_were_stored(project, file, dependencies, files, name):
    lay_out(project, [file], dependencies, files)
    assert run(project, file)["module"] == name


@pytest.mark.parametrize("dependency", ["./agent", "agent"])
def test_a_file_named_as_its_folder_is_the_module_that_its_neighbours_import(project, dependency):
    main = f"{GRAPH}\nimport helper, sys\nassert helper.agent is sys.modules[__name__]"
    lay_out(project, ["agent/agent.py"], [dependency], {"agent/agent.py": main, "agent/helper.py": "import agent"})
    assert run(project, "agent/agent.py")["module"] == "agent"


def test_state_that_was_stored_before_its_folder_was_a_dependency_still_opens(project):
    lay_out(project, ["agent/agent.py"])
    assert run(project, "agent/agent.py")["module"] == "agent.agent"
    lay_out(project, ["agent/agent.py"], ["./agent"])
    assert run(project, "agent/agent.py")["kept"] == "kept"


def test_files_of_one_name_keep_their_own_classes_as_others_come_and_go(project):
    first, second = "lesson-1/graph.py", "lesson_1 /graph.py"
    lay_out(project, [first])
    run(project, first)
    lay_out(project, [first, second])
    assert run(project, first)["kept"] == "kept"
    assert run(project, second)["kept"] is None
    lay_out(project, [second, first, "graph.py"])
    assert [run(project, file)["kept"] for file in (first, second)] == ["kept", "kept"]
    assert run(project, "graph.py")["module"] == "graph"
    lay_out(project, [second])
    assert run(project, second)["kept"] == "kept"


def test_odd_files_load_side_by_side_and_keep_their_state(project):
    graphs = ["json.py", "agent.v2.py", "test/graph.py", "flow.py", "stale/graph.py", "v1.0/my agent.py"]
    lay_out(project, graphs, files={"flow/__init__.py": "", "stale/__init__.py": "from stale.gone import graph"})
    assert [run(project, "agent.v2.py")["kept"] for _ in range(2)] == [None, "kept"]
    assert run(project, "flow.py")["kept"] is None


def test_a_projects_file_hides_no_library(project):
    uses = f"{GRAPH}\nfrom colorsys import rgb_to_hsv\nfrom watchfiles import watch"
    lay_out(project, ["watchfiles.py"], ["./tools"], {"watchfiles.py": uses, "tools/colorsys.py": ""})
    assert [run(project, "watchfiles.py")["kept"] for _ in range(2)] == [None, "kept"]


@pytest.mark.parametrize("target", ["./agents/graph.py:Note", "agents.graph:Note"])
def test_a_graphs_package_keeps_its_name_and_copies_and_strays_are_no_libraries(project, tmp_path, target):
    site = Project(tmp_path / "site")
    installed = {"agents/__init__.py": "some_agents", "shared/__init__.py": "shared", "tools.py": "careless"}
    for file, package in {**installed, "sharp.py": "sharp_tools"}.items():
        site.write(file, f"raise ImportError('{file} is the installed one')")
        site.write(f"{package}-1.0.dist-info/RECORD", f"{file},,")
    site.write("shared-1.0.dist-info/direct_url.json", json.dumps({"url": project.root.as_uri()}))
    main = f"{GRAPH}\nimport agents, shared, tools"
    lay_out(project, ["agents/graph.py"], files={**dict.fromkeys(installed, ""), "agents/graph.py": main})

    def module_of_class():
        sys.path.append(str(site.root))
        return manifest.Project.read(project.root).load(target, "The class").__module__

    assert Process(module_of_class).result() == "agents.graph"
