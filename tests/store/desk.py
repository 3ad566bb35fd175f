"""A deployment with work under way, for the tests of backups and copies."""

from contextlib import contextmanager

from langgraph.config import get_store
from langgraph.types import interrupt
from sqlalchemy import text

from counterfoil import Applied, NeverApplied, current, effect
from counterfoil.store.admin import copy_rows, sessions
from counterfoil.store.db import engines
from tests.support.agents import pipeline
from tests.support.processes import die


def desk(service, *, key="{order}", asks=False, **options):
    """Pays the order that its input names, after a question if `asks`. `lookup=True` gives a final answer."""

    def lookup(order):
        found = service.find(current().idempotency_key)
        return Applied(found) if found else NeverApplied()

    if options.get("lookup") is True:
        options["lookup"] = lookup
    send = service.send_deduplicated if "dedupe_window" in options else service.send

    @effect(key=key, name="pay", **options)
    def pay(order: str) -> dict:
        return send("pay", current().idempotency_key, order=order)

    def ask(state):
        get_store().put(("orders",), state["log"][0], {"seen": True})
        return {"log": [interrupt("Go?") if asks else "go", "long " * 50]}

    def act(state):
        return {"log": [pay(state["log"][0])]}

    return pipeline(ask, act)


def order(name="A1"):
    return {"log": [name]}


def applied(service):
    return sum(request["applied"] for request in service.requests())


def content(db):
    with sessions.reading(engines.parse(db)) as connection:
        return copy_rows.sums_of(connection) | {"cf_settings": None}  # PostgreSQL notes there where its rows lie.


@contextmanager
def by_hand(db):
    """Runs SQL as someone with a shell on the database could, with foreign keys off."""
    with sessions.connected(engines.parse(db)) as connection:
        if db.startswith("postgres"):
            connection.exec_driver_sql("SET session_replication_role = replica")
        yield lambda statement, **values: connection.execute(text(statement), values)
        connection.commit()


def dying_at(step):
    return lambda reached: reached == step and die()
