import pytest

from counterfoil import App
from counterfoil.testing import Provider
from tests.contracts import tickets


@pytest.fixture
def provider():
    with Provider() as started:
        yield started


@pytest.fixture
def app_of(sqlite_db):
    """Apps on SQLite alone, for what does not depend on the database."""
    apps = []

    def make(graph, policy=None):
        apps.append(App(graph, sqlite_db, policy=policy or tickets.policy()))
        return apps[-1]

    yield make
    for app in apps:
        app.close(wait=False)
