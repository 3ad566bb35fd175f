import pytest

from counterfoil.core import limits


@pytest.fixture
def short_hold(monkeypatch):
    """For a doubtful call that has no sibling to wait for."""
    monkeypatch.setattr(limits, "HOLD_SECONDS", 0.02, raising=False)
