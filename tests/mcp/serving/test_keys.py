"""How a governed server tells a repeat from a new call."""

import itertools

import pytest

from counterfoil import (
    App,
    Declined,
    Failed,
)
from tests.keeping.whole import prune
from tests.mcp.serving.governed import A1, Shop, code, one_database, raising, told, value
from tests.support.agents import FINANCE, OPERATOR
from tests.support.effects import make_mail, make_refund


@one_database
async def test_a_repeat_is_told_that_it_is_one(db, service):
    shop = Shop(db, make_refund(service))

    first, again = await shop(), await shop()

    assert (value(first), len(first.content), service.count()) == (value(again), 1, 1)
    assert "already been done" in again.content[-1].text


async def test_a_clients_key_is_for_one_caller_one_tool_and_one_set_of_arguments(db, service):
    mail, ann = make_mail(service), {"to": "ann"}
    shop = Shop(db, mail)
    shop.server.tool(mail, name="post")

    assert code(await shop("mail", ann)) == "declined key_required"
    assert [value(await shop("mail", ann, key))["number"] for key in "aab"] == [1, 1, 2]
    assert code(await shop("mail", {"to": "bob"}, "a")) == "declined key_conflict"
    assert value(await shop("post", ann, "a")) == {"number": 3}
    shop.by = FINANCE
    assert value(await shop("mail", ann, "a")) == {"number": 4}


@one_database
async def test_a_clients_key_holds_for_a_keyed_effect_too(db, service):
    counter = itertools.count()
    shop = Shop(db, make_refund(service, key=lambda: next(counter)), make_mail(service, key="{to}"))

    assert [value(await shop(key="k")) for _ in range(2)] == [{"number": 1}] * 2
    assert value(await shop("mail", {"to": "ann"}, "k")) == {"number": 2}
    assert code(await shop("mail", {"to": "bob"}, "k")) == "declined key_conflict"


@one_database
@pytest.mark.parametrize("key", [None, lambda counter=itertools.count(): next(counter)])  # noqa: B008
async def test_a_clients_key_outlives_its_thread_and_its_run(db, service, key):
    shop, other = Shop(db, make_refund(service, key=key)), {"order": "B2", "cents": 5}
    first = value(await shop(key="k"))

    prune(db, 3600, keep_threads=60)
    assert code(await shop("refund", other, "k")) == "declined key_conflict"
    assert value(await shop(key="k")) == first
    assert prune(db, 3600, keep_threads=60, keep_runs=60).removed_runs == 2
    assert [code(await shop("refund", it, "k")) for it in (A1, other)] == ["unknown erased"] * 2
    assert service.count() == 1


@one_database
async def test_a_clients_key_outlives_its_first_run_while_a_repeats_run_stays(db, service):
    counter = itertools.count()
    shop = Shop(db, make_refund(service, key=lambda: next(counter)))
    assert value(await shop(key="k")) == value(await shop(key="k"))

    assert prune(db, 3600, keep_runs=60).removed_runs == 1

    assert (code(await shop(key="k")), service.count()) == ("unknown erased", 1)


@one_database
@pytest.mark.parametrize("is_pruned", [False, True])
async def test_a_clients_key_outlives_an_erasure(db, service, is_pruned):
    counter = itertools.count()
    shop = Shop(db, make_refund(service, key=lambda: next(counter)))
    value(await shop(key="k"))

    with App({}, db) as app:
        app.erase(tenant="default", by=OPERATOR)
    if is_pruned:
        value(await shop(key="other"))  # The newest thread's row always stays.
        assert prune(db, 3600, keep_runs=60).removed_runs == 1

    assert (code(await shop(key="k")), service.count()) == ("unknown erased", 1 + is_pruned)


@one_database
@pytest.mark.parametrize("key", ["", "k" * 201, "a\x00b", 7, {"a": 1}])
async def test_a_malformed_key_is_refused(db, service, key):
    assert (code(await Shop(db, make_refund(service))(key=key)), service.count()) == ("declined invalid_key", 0)


@one_database
@pytest.mark.parametrize("error", [Declined("No funds", code="funds"), Failed("No funds", code="funds")])
async def test_a_refusal_is_replayed_for_its_key(db, service, error):
    shop = Shop(db, make_refund(service, then=raising(error)))

    first, again = await shop(key="k"), await shop(key="k")

    assert (code(first), told(first), first.content) == ("declined funds", told(again), again.content)
    assert "No funds" in first.content[0].text
    assert service.count() == 1
    assert ([code(await shop()) for _ in range(2)], service.count()) == (["declined funds"] * 2, 3)
