import pytest

from tests.support.collector import Collector


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture
def setenv(monkeypatch):
    return lambda **values: [monkeypatch.setenv(name, str(value)) for name, value in values.items()]
