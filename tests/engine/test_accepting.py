"""What a server does between a request and its graph's first step, and in which order tenants get a slot."""

import json
from collections import Counter
from contextvars import ContextVar

from sqlalchemy import Engine, event

from counterfoil import Principal, current
from counterfoil.engine import sweeper
from counterfoil.server.auth.authentication import Admitter
from counterfoil.store.db.database import Database
from counterfoil.store.db.prepared import Prepared
from tests.support.agents import pipeline
from tests.support.service import eventually

EMPTY = {"log": []}


def watching_the_database():
    """Return a graph whose output is what its request has done to the database, after authentication."""
    seen = ContextVar("seen", default=None)
    admit, transact, prepared = Admitter.admit, Database._try, Prepared._run
    requests = []

    def note(*entry):
        if (log := seen.get()) is not None:
            log.append(entry)

    async def admit_and_watch(self, request):
        caller = await admit(self, request)
        requests.append([])
        seen.set(requests[-1])
        return caller

    def run_prepared(self, connection, each):
        note(str(self.statement.compile(connection, column_keys=list(each[0]))), repr(each))
        return prepared(self, connection, each)

    Admitter.admit, Prepared._run = admit_and_watch, run_prepared
    Database._try = lambda *given, **options: note("transaction", options["write"]) or transact(*given, **options)
    event.listen(Engine, "before_cursor_execute", lambda _, __, sql, values, *rest: note(sql, repr(values)))

    async def first(_):
        return {"log": [json.dumps(requests[-1])]}

    return pipeline(first)


def test_a_client_that_waits_causes_one_transaction_before_its_graph_and_nothing_is_read_twice(serve):
    sdk = serve(watching_the_database).sdk()
    thread = sdk.threads.create()["thread_id"]

    def before_the_first_step(thread, **options):
        return [tuple(it) for it in json.loads(sdk.runs.wait(thread, "agent", input=EMPTY, **options)["log"][-1])]

    def transactions(log):
        return [is_write for sql, is_write in log if sql == "transaction"]

    eventually(lambda: transactions(before_the_first_step(None)) == [True])  # Once the server has looked for work.
    logs = [before_the_first_step(it, if_not_exists="create") for it in (None, "new", thread, thread)]

    # The last transaction is the graph's own: it loads the thread's state.
    assert list(map(transactions, logs)) == [[True], [True], [True], [True, False]]
    reads = [Counter(it for it in log if it[0].startswith("SELECT")) for log in logs]
    assert [[read for read, times in counted.items() if times > 1] for counted in reads] == [[]] * 4
    assert min(map(len, reads)) > 2


def test_with_one_slot_a_tenants_one_run_goes_among_the_first_three_beside_anothers_forty(serve_on, sqlite_db, service):
    def build():
        def work(state):
            service.send("began", tenant=state["log"][0])
            service.wait("go")

        return pipeline(work)

    server = serve_on(sqlite_db, build, env={"COUNTERFOIL_CONCURRENCY": "1"})
    busy, quiet = (server.sdk(server.key("alice", tenant=name)) for name in ("busy", "quiet"))
    for _ in range(40):
        busy.runs.create(None, "agent", input={"log": ["busy"]})
    quiet.runs.create(None, "agent", input={"log": ["quiet"]})

    service.signal("go")

    eventually(lambda: service.count() >= 3)
    assert "quiet" in [it["tenant"] for it in service.received()[:3]]


def test_recover_takes_tenants_in_turn(make_app, service, monkeypatch):
    monkeypatch.setattr(sweeper, "_AT_ONCE", 1)
    app = make_app(pipeline(("work", lambda _: {"log": [service.send("began", tenant=current().principal.tenant)]})))
    for tenant in ["busy"] * 5 + ["quiet"]:
        app.start(EMPTY, by=Principal("alice", tenant), wait=False)

    app.recover()

    assert [it["tenant"] for it in service.received()[:2]] == ["busy", "quiet"]
