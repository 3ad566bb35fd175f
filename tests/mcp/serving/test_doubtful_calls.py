"""A governed server's call that may already have been sent."""

from tests.mcp.serving.governed import A1, Shop, code, told, value
from tests.support.agents import OPERATOR
from tests.support.effects import make_refund


async def test_the_client_is_not_told_that_it_was_not_done_and_gets_the_stored_result(db, app, service):
    shop, lookalike = Shop(db, make_refund(service)), {**A1, "order": "a1"}
    await shop()

    asked = await shop(arguments=lookalike)

    assert code(asked) == "pending doubtful_call"
    assert "may already have been done" in asked.content[0].text
    app.same(told(asked)["approval_id"], by=OPERATOR)
    assert (value(await shop(arguments=lookalike)), service.received()) == ({"number": 1}, [A1])
