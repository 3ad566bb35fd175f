import pytest
from desk import agent, scripted, standin

from counterfoil import App


@pytest.fixture(autouse=True)
def fresh_shop(tmp_path, monkeypatch):
    with standin.running(tmp_path / "shop.db") as address:
        monkeypatch.setenv("SHOP_URL", address)
        yield


@pytest.fixture
def app(tmp_path):
    with App(agent.build(scripted.model()), db=tmp_path / "counterfoil.db") as app:
        yield app
