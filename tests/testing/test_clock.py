"""The kit's clock, on both databases."""

from datetime import UTC, datetime, timedelta

import pytest

from counterfoil import InvalidInput
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund


def test_it_moves_by_a_duration_or_to_a_time_and_never_back(make_app, clock, service):
    app = make_app(agent([make_refund(service, approve=True)], call("refund", order="A1", cents=5)))
    [approval] = app.start(HELLO).approvals

    clock.advance("23h")
    assert app.recover() == []
    clock.advance(to=approval.expires_at)
    clock.advance(to=datetime.now(UTC))

    assert [run.status for run in app.recover()] == ["succeeded"]
    assert ([it.status for it in app.approvals()], service.count()) == (["expired"], 0)
    assert approval.expires_at < clock.now() < approval.expires_at + timedelta(hours=1)


@pytest.mark.parametrize("counterfoil_db", ["sqlite:///unused.db"])
@pytest.mark.parametrize(
    "given", [{}, {"to": datetime.now(UTC).replace(tzinfo=None)}, {"to": "3d"}, {"by": 1, "to": datetime.now(UTC)}]
)
def test_what_is_neither_is_refused(clock, given):
    with pytest.raises(InvalidInput, match="either a duration"):
        clock.advance(**given)
