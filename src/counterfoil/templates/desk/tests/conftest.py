from pathlib import Path

import pytest
from desk import agent, scripted, standin

from counterfoil import Policy

POLICY = Path(__file__).parents[1] / "policy.yaml"


@pytest.fixture(autouse=True)
def fresh_shop(tmp_path, monkeypatch):
    with standin.running(tmp_path / "shop.db") as address:
        monkeypatch.setenv("SHOP_URL", address)
        yield


@pytest.fixture
def mode():
    """None, for the one that the file names, unless a test is parametrized with another."""


@pytest.fixture
def app(make_app, mode):
    return make_app(agent.build(scripted.model()), policy=Policy.load(POLICY, mode))
