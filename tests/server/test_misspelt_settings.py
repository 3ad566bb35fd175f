import re
from pathlib import Path

from counterfoil.server import misspelt_settings
from tests.support.agents import agent


def test_a_server_warns_of_a_setting_that_is_nearly_ours(serve_on, sqlite_db):
    env = {"COUNTERFOIL_NOTICE_URL": "json://s3cret", "COUNTERFOIL_ENCRYPTION_KEY": "s3cret"}
    log = serve_on(sqlite_db, lambda: agent([]), env=env).log
    assert re.findall(r"Did you mean \$COUNTERFOIL_(\w+)", log) == ["ENCRYPTION_KEYS", "NOTICE_URLS"]
    assert "s3cret" not in log


def test_no_documented_setting_is_warned_of_and_nor_is_what_kubernetes_sets(monkeypatch):
    documented = re.findall(r"COUNTERFOIL_\w+", (Path(__file__).parents[2] / "docs/reference/settings.md").read_text())
    for name in (*documented, "COUNTERFOIL_PORT", "COUNTERFOIL_SERVICE_HOST", "COUNTERFOIL_PORT_8123_TCP"):
        monkeypatch.setenv(name, "1")
    assert list(misspelt_settings.warnings()) == []
