"""Separate databases that send to one account at a provider."""

from langgraph.func import entrypoint

from counterfoil import App, Principal, current, effect


@effect(key="{order}")
def refund(order: str) -> str:
    return current().idempotency_key


def test_they_share_an_idempotency_key_unless_their_tenants_differ(db, tmp_path):
    def key_in(url, tenant):
        with App(entrypoint()(lambda order: refund(order)), url) as app:
            return app.start("1001", by=Principal("ann", tenant)).output

    other = f"sqlite:///{tmp_path / 'other.db'}"

    assert key_in(db, "default") == key_in(other, "default") != key_in(other, "eu")
