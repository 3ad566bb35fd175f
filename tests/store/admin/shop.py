"""A shop whose runs are removed by retention, and a graph that does one named step in each."""

from contextlib import suppress
from datetime import timedelta

from langgraph.types import interrupt
from sqlalchemy import func, select

from counterfoil import (
    Accepted,
    Declined,
    NotFound,
    current,
    effect,
    undo,
    wait_for,
)
from counterfoil.gate.undo import notice
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store import schema
from counterfoil.store.effects import audit
from counterfoil.store.runs import runs
from tests.support.agents import pipeline
from tests.support.effects import make_mail
from tests.support.trips import Trips

DAY = 86400
EVERYTHING = {"keep_threads": 5 * DAY, "keep_checkpoints": 1, "keep_runs": DAY}


def desk(service):
    """The last item of the log is a step and its argument. The step's result, or a refusal's code, is added."""
    mail, trips = make_mail(service), Trips(service)

    @effect(key="{order}", amount=1, approve=lambda order, **_: "large" in order)
    def pay(order: str, how: str = "") -> str:
        service.send("pay", current().idempotency_key, order=order)
        if how == "slowly":
            raise Accepted("reference")
        if how:
            raise Declined("No.") if how == "badly" else TimeoutError
        return "paid"

    def regret(trip):
        trips.book(trip)
        undo()

    steps = {"pay": pay, "mail": mail, "book": trips.book, "unbook": trips.unbook, "regret": regret}
    steps |= {"ask": interrupt, "await": wait_for, "told": notice.text, "say": str, "insist": pay}
    steps |= {"crash": lambda *order: (pay(*order), 1 / service.count("mend"))[0]}

    def act(state):
        name, *arguments = state["log"][-1].split()
        try:
            return {"log": [steps[name](*arguments)]}
        except Declined as refusal:
            if name == "insist":
                raise
            return {"log": [refusal.code]}

    return pipeline(act, ("end", lambda _: None))


class Shop:
    def __init__(self, app, store, clock):
        self.app, self.store, self.clock = app, store, clock

    def do(self, step, thread=None, **options):
        return self.app.start({"log": [step]}, thread=thread, **options)

    def result(self, step, thread=None):
        return self.do(step, thread).output["log"][-1]

    def prune(self, days=0, dry_run=False, **rules):
        if days:
            self.clock.advance(days * DAY)
        return retention.apply_to_all(self.store, Retention(**rules or EVERYTHING), dry_run=dry_run)

    def forget(self):
        """Delete every thread that is at rest, and let the time pass for which its deletion is on record."""
        self.prune(6)
        self.do("say")  # The newest thread's row always stays.
        self.prune(2)

    def just_after_midnight(self):
        """So that no new day begins, with its own totals, in the middle of a test."""
        self.clock.advance(to=self.clock.now().replace(hour=0, minute=1) + timedelta(days=1))

    def has(self, run):
        with suppress(NotFound):
            return bool(self.app.run(run.id))
        return False

    def thread(self, name):
        return self.store.read(lambda tx: runs.find_thread(tx, "default", name))

    def sizes(self):
        def count(tx, table):
            return tx.all(select(func.count()).select_from(table))[0][0]

        return self.store.read(lambda tx: {name: count(tx, it) for name, it in schema.metadata.tables.items()})

    def audit(self, since=None):
        return audit.entries(self.store, "default", since, None)
