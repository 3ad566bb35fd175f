"""What a call's span says of each way in which the call can end."""

from contextlib import closing

import pytest

from counterfoil import App, Declined, Failed
from counterfoil.runtime.telemetry import traces
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from tests.support.agents import HELLO, agent, call
from tests.support.effects import make_refund

REFUND = call("refund", order="A1", cents=50)


@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        (None, {}, [(None, "committed", None), (None, "committed", True)]),
        (None, {"approve": True}, [(None, "proposed", None)]),
        (None, {"authorize": lambda _: {}["missing"]}, [("effect_error", None, None)]),
        (Declined("No", code="funds"), {}, [("funds", "failed", None)] * 2),
        (Failed("No", code="closed"), {}, [("closed", "failed", None)]),
        (TimeoutError(), {}, [(None, "unknown", None)]),
    ],
    ids=["done", "paused", "broken option", "declined", "failed", "unknown"],
)
def test_a_span_ends_with_its_calls_error_and_its_effects_status(sqlite_db, service, error, options, expected):
    def then():
        if error:
            raise error

    with App(agent([make_refund(service, then=then, **options)], REFUND, REFUND), sqlite_db) as app:
        run = app.start(HELLO)
    with closing(Database(engines.parse(sqlite_db), 10)) as database:
        spans = [it for it in database.read(lambda tx: traces.read(tx, [run.id])).spans if it.kind == "effect"]

    names = "counterfoil.effect.status", "counterfoil.effect.repeat"
    assert [(it.error, *map(it.attributes.get, names)) for it in spans] == expected
    assert all(it.end for it in spans)
