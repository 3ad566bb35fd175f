"""`summary` and `editable` as they are declared, and summaries that go wrong."""

import threading

import pytest

from counterfoil import InvalidInput, current
from counterfoil.core import limits
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund


@pytest.fixture
def summary_of(make_app, service):
    """Takes a call through its approval to its send, and returns the summary that the approver saw."""

    def through(summary, order="A1"):
        refund = make_refund(service, approve=True, summary=summary)
        app = make_app(agent([refund], call("refund", order=order, cents=1250)))
        [approval] = app.start(HELLO).approvals
        [sent] = app.approve(approval.id).effects
        assert (sent.summary, service.received()) == (approval.summary, [{"order": order, "cents": 1250}])
        return approval.summary

    return through


async def in_dollars(cents):
    return f"Refund ${cents / 100:.2f} for {current().principal.id}"


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("Refund {cents:,} cents of {order}", "Refund 1,250 cents of A1"),
        (in_dollars, "Refund $12.50 for local"),
        (lambda cents: cents / 0, None),
        ("{order.total}", None),
        (lambda cents: cents, None),
        (lambda: " \n", None),
        (lambda: "x" * 10**7, "x" * 299 + "…"),
        (lambda: "\ud800", "\ufffd"),
    ],
    ids=["template", "async", "raises", "no attribute", "not text", "blank", "huge", "surrogate"],
)
def test_a_summary_never_blocks_its_approval(summary_of, summary, expected):
    assert summary_of(summary) == expected


def test_an_argument_cannot_add_lines_or_hide_text(summary_of):
    assert summary_of("Refund {order}", "A1\r\n\x1b[2K\u202e{cents}") == "Refund A1 \ufffd[2K\ufffd{cents}"


def test_a_summary_that_hangs_is_left_out(summary_of, monkeypatch, caplog):
    monkeypatch.setattr(limits, "SUMMARY_SECONDS", 0.01)
    over = threading.Event()

    assert summary_of(lambda: over.wait(60) and "Late") is None
    assert "`summary` of the effect 'refund' was left out" in caplog.text
    over.set()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"editable": ["cent"]}, "'cent', which is not an argument"),
        ({"editable": True}, "must list arguments"),
        ({"editable": ["order"]}, "part of the key"),
        ({"summary": "Refund {amount}"}, "'amount', which is not an argument"),
        ({"summary": "Refund {cents"}, "malformed"),
        ({"summary": lambda amount: ""}, "asks for 'amount'"),
    ],
)
def test_a_mistake_is_refused_at_declaration(service, options, why):
    with pytest.raises(InvalidInput, match=why):
        make_refund(service, **options)
