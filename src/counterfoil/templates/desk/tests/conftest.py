from pathlib import Path

import pytest
from desk import agent, scripted, standin

from counterfoil import App, Policy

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
def app(tmp_path, mode):
    policy = Policy.load(POLICY, mode)
    with App(agent.build(scripted.model()), db=tmp_path / "counterfoil.db", policy=policy) as app:
        yield app
