from itertools import count

import pytest

from tests.cli.command import Project


@pytest.fixture
def blank(request, db, tmp_path):
    """Gives new databases of the same kind, with no tables."""
    if db.startswith("sqlite"):
        return (f"sqlite:///{tmp_path}/new-{number}.db" for number in count()).__next__
    postgres = request.getfixturevalue("postgres")

    def create():
        name = postgres.create()
        request.addfinalizer(lambda: postgres.drop(name))
        return postgres.url(name)

    return create


@pytest.fixture
def command(tmp_path):
    return Project(tmp_path)
