"""A served effect that its service finishes later."""

import pytest

from tests.mcp.serving.governed import Shop, code, one_database, value
from tests.support.bank import BANK, PAID, REFUSED, make_charge


@one_database
@pytest.mark.parametrize("key", [None, "k"])
async def test_the_client_is_told_to_come_back_and_then_gets_the_outcome(db, app, service, key):
    shop = Shop(db, make_charge(service, dedupe_window="24h"))

    def charge(order):
        return shop("charge", {"order": order}, key and key + order)

    assert [code(await charge(order)) for order in ("A1", "A1", "A2")] == ["unknown accepted"] * 3

    app.complete("t1", PAID, by=BANK)
    app.complete("t2", REFUSED, by=BANK)

    assert (value(await charge("A1")), code(await charge("A2"))) == ({"cents": 5}, "declined no_funds")
    assert service.count() == 2
