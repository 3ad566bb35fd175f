"""One clear error, no traceback, and nothing changed."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.cli.command import Project

MISSING_ARGUMENT = "from counterfoil import effect\n\n@effect(key='{nope}')\ndef pay(to: str): ...\n"


def manifest(target, **keys):
    return json.dumps({"graphs": {"main": target}, **keys})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"langgraph.json": '{"graphs": {},}'}, "not valid JSON"),
        ({"langgraph.json": "[]"}, "must hold an object"),
        ({"langgraph.json": "{}"}, "at graphs"),
        ({"langgraph.json": '{"graphs": {}}'}, "names no graphs"),
        ({"langgraph.json": '{"é": 1}'.encode("cp1252")}, "Save it as UTF-8"),
        ({"langgraph.json": manifest("./graph.py")}, "./file.py:name"),
        ({"langgraph.json": manifest("./gone.py:graph")}, "there is no file"),
        ({"langgraph.json": manifest("gone:graph")}, "No module named 'gone'"),
        ({"langgraph.json": manifest("./graph.py:gone")}, "defines no 'gone'"),
        ({"langgraph.json": manifest("./graph.py:TROUBLE")}, "is a NoneType"),
        ({"langgraph.json": manifest("./graph.py:needs_client")}, "but it needs 'client'"),
        ({"langgraph.json": manifest("./json.py:graph"), "json.py": ""}, "defines no 'graph'"),
        ({"langgraph.json": manifest("graph:graph", counterfoil={"migration": "a:b"})}, "counterfoil.migration"),
        ({"langgraph.json": manifest("graph:graph", counterfoil={"migrations": "graph:ask"})}, "not a dict"),
        ({"graph.py": "def ("}, "SyntaxError"),
        ({"graph.py": "x = 1".encode("utf-16")}, "cannot be loaded"),
        ({"graph.py": "raise SystemExit(0)"}, "graph.py, line 1: SystemExit"),
        ({"graph.py": MISSING_ARGUMENT}, "nope"),
        ({".env": "A=1".encode("utf-16")}, "Save it as UTF-8"),
    ],
)
def test_a_project_that_cannot_be_loaded(project, files, words):
    for name, content in files.items():
        project.write(name, content)
    before = project.files()
    project("run", "--input", "{}").refuses(2, words)
    assert project.files() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "either a message"),
        (["run", " "], "empty"),
        (["run", "Hello"], "none of the graph's state keys"),
        (["run", "--input", "{pay: 1}"], "not valid JSON"),
        (["run", "--input", '{"pay": NaN}'], "JSON has no NaN"),
        (["run", "--input", '{"pay": "a", "pay": "b"}'], "appears twice"),
        (["run", "--input", '{"pay": "\\ud800"}'], "not valid Unicode"),
        (["run", "--input", "[" * 50_000], "nested"),
        (["run", "--input", "@gone.json"], "cannot be read"),
        (["run", "--input", "{}", "--configurable", "1"], "must be a dict"),
        (["run", "--input", "{}", "--thread", ""], "thread's name"),
        (["run", "--input", "{}", "--tenant", "a\x1b"], "A tenant"),
        (["run", "--input", "{}", "--db", "nonsense"], "must be a URL"),
        (["run", "--input", "{}", "--db", ""], "must be a URL"),
        (["run", "--input", "{}", "--db", "sqlite:///:memory:"], "must name a file"),
        (["runs", "--config", "gone.json"], "cannot be read"),
        (["runs", "--status", "done"], "--status must be one of"),
        (["resolve", "abcd", "applied"], "needs --result"),
        (["answer", "abcd"], "--text"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_arguments(project, arguments, words):
    before = project.files()
    project(*arguments).refuses(2, words)
    assert project.files() == before


def test_running_needs_a_project(empty):
    empty("run", "Hello").refuses(2, "counterfoil init")
    assert empty.files() == {}


def test_wrong_ids(on_each_db):
    cli = on_each_db
    run = cli.start(pay="ada")
    cli("approve", "").refuses(2, "at least 4")
    cli("approve", "%%%%").refuses(4, "no approval")
    cli("approve", run["id"]).refuses(4, "no approval")
    refused = cli("show", "zzzz", "--json").exits(4)
    assert (refused.out, json.loads(refused.err)["error"]["code"]) == ("", "not_found")
    assert cli("approvals", "--json").json() == run["approvals"]


@pytest.mark.parametrize("arguments", [["runs"], ["show", "abcd"], ["history", "t"], ["approve", "abcd"], ["recover"]])
def test_a_mistyped_database_is_not_created(project, arguments):
    before = project.files()
    project(*arguments, "--db", "sqlite:///typo.db").refuses(4, "no Counterfoil database")
    assert project.files() == before


def test_a_project_that_has_not_run_has_nothing_to_list(project):
    before = project.files()
    assert project("runs", "--json").json() == project("recover", "--json").json() == []
    assert project.files() == before


def test_other_files_are_left_alone(project):
    with closing(sqlite3.connect(project.root / "other.db")) as other:
        other.execute("CREATE TABLE theirs (x)")
    before = project.files()
    project("runs", "--db", "other.db").refuses(4, "no Counterfoil database")
    project("runs", "--db", "graph.py").refuses(6, "not a database")
    project("run", "--input", "{}", "--db", "gone/new.db").refuses(6, "cannot be used")
    assert project.files() == before


def test_another_postgres_database_is_left_alone_and_no_password_is_shown(project, postgres):
    name = postgres.create()
    for database, code, words in [(name, 4, "no Counterfoil"), (name, 4, "no Counterfoil"), ("typo", 6, "not exist")]:
        refused = project("runs", "--db", postgres.url(database).replace("test@", "test:hunter2@"))
        refused.refuses(code, words)
        assert "hunter2" not in refused.err
    postgres.drop(name)


def test_a_database_from_a_newer_release_is_refused(project):
    project.start(code=0)
    with closing(sqlite3.connect(project.root / "counterfoil.db")) as db, db:
        db.execute("UPDATE cf_version SET version_num = '9999'")
    project("runs").refuses(5, "newer release")


@pytest.mark.parametrize("command", ["status", "reliability", "eval case abcd", "policy try"])
def test_a_command_that_no_server_offers_does_not_fall_back_to_the_local_database(tmp_path, command):
    Project(tmp_path)(*command.split(), COUNTERFOIL_URL="unused").refuses(2, "works only on a database")
