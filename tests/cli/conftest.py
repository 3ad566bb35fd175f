from pathlib import Path

import pytest

from tests.cli.command import Project


@pytest.fixture
def empty(tmp_path):
    (tmp_path / "empty").mkdir()
    return Project(tmp_path / "empty")


@pytest.fixture
def project(tmp_path):
    """With the sample graph, on its default database."""
    project = Project(tmp_path / "project")
    project.write("graph.py", Path(__file__).with_name("sample_graph.py").read_bytes())
    project.configure()
    return project


@pytest.fixture
def on_each_db(project, db):
    project.env["COUNTERFOIL_DB"] = db
    return project
