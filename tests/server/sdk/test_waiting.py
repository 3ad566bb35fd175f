"""What `runs.wait` costs the database, and that the reads which it leaves out change none of its replies."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from sqlalchemy import Engine, event

from counterfoil import Principal
from counterfoil.core.errors import LeaseLost
from counterfoil.store.db.database import Database
from counterfoil.store.db.prepared import Prepared
from counterfoil.store.db.transaction import Tx
from counterfoil.store.runs import heartbeat, runs, threads
from tests.server.desks import Chat
from tests.support.agents import pipeline
from tests.support.processes import at
from tests.support.service import eventually
from tests.support.wire import Wire

EMPTY, DONE = {"log": []}, {"log": ["done"]}
HOUR = 3600
UNHURRIED = {"COUNTERFOIL_LEASE": str(HOUR)}
_TIMERS = (
    *("POLL_SECONDS", "_POLL_SECONDS", "_TIMER_POLL_SECONDS", "_QUICK_SECONDS"),
    *("_LINGER", "_LONGEST_LINGER", "_LONGEST_BEAT", "_BLOCKED_SECONDS"),
)


def done(_):
    return DONE


def without_timers(*nodes):
    """Return a graph for a server that never polls, and commits nothing merely because time has passed."""
    for name, module in list(sys.modules.items()):
        if name.startswith("counterfoil."):
            vars(module).update({timer: HOUR for timer in _TIMERS if timer in vars(module)})
    return pipeline(*nodes)


def logging_statements(path):
    log, transact, prepared = path.open("a", buffering=1), Database._try, Prepared._run

    def note(*entry):
        log.write(json.dumps(entry) + "\n")

    def run_prepared(self, connection, each):
        note("statement", str(self.statement.compile(connection, column_keys=list(each[0]))))
        return prepared(self, connection, each)

    Database._try = lambda *given, **options: note("transaction", options["write"]) or transact(*given, **options)
    Prepared._run = run_prepared
    event.listen(Engine, "before_cursor_execute", lambda _, __, sql, *rest: note("statement", sql))
    return without_timers(done)


def new_thread_and_run(sdk):
    assert Chat(sdk).run(EMPTY) == DONE


def test_a_new_thread_and_its_run_take_three_writes_and_read_only_to_authenticate(serve, db, tmp_path):
    path = tmp_path / "statements"
    server = serve(partial(logging_statements, path), env=UNHURRIED)
    # Authenticate, and make the thread. Authenticate, accept and claim the run, and end it.
    writes, most = [False, True, False, True, True], 37 if db.startswith("sqlite") else 38

    def costs(sdk, writes, most):
        path.write_text("")
        new_thread_and_run(sdk)
        new_thread_and_run(sdk)  # Whatever follows the first reply is logged by the end of this.
        log = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        statements = [sql for kind, sql in log if kind == "statement" and not sql.startswith("BEGIN")]
        found = [is_write for kind, is_write in log if kind == "transaction"]
        print(found, len(statements))
        return found == 2 * writes and len(statements) <= 2 * most

    eventually(partial(costs, server.sdk(), writes, most))  # Once the server's first look for work is over.
    # A key must still be good when the run has ended.
    eventually(partial(costs, server.sdk(server.key("alice")), [*writes, False], most + 1))


def test_a_new_thread_and_its_run_wait_for_ten_round_trips(serve_on, postgres_db):
    with Wire(postgres_db) as wire:
        sdk = serve_on(wire.url, partial(without_timers, done), env=UNHURRIED).sdk()

        def is_as_pinned():
            wire.trips.clear()
            new_thread_and_run(sdk)
            awaited = [trip for trip in wire.trips if trip != ["COMMIT"] and "pg_notify" not in str(trip)]
            print([[sql[:40] for sql in trip] for trip in awaited])
            return 0 < len(awaited) <= 1 + 3 + 1 + 2 + 3  # For the five transactions above.

        eventually(is_as_pinned)


@pytest.mark.parametrize("same_thread", [True, False])
def test_what_waits_for_a_thread_or_a_slot_begins_when_that_is_free_without_a_poll(
    serve_on, sqlite_db, service, same_thread
):
    def hold(state):
        if state["log"] == ["hold"]:
            service.signal("held")
            service.wait("go")
        return DONE

    env = UNHURRIED | {"COUNTERFOIL_CONCURRENCY": "2" if same_thread else "1"}
    sdk = serve_on(sqlite_db, partial(without_timers, hold), env=env).sdk()
    new_thread_and_run(sdk)  # From now on a run is claimed as it is accepted.
    first = Chat(sdk)
    second = first if same_thread else Chat(sdk)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(first.run, {"log": ["hold"]})
        service.wait("held")
        later = second.start({"log": ["later"]})
        service.signal("go")

        assert waiting.result() == {"log": ["hold", "done"]}
    eventually(lambda: sdk.runs.get(second.id, later)["status"] == "success")


def meanwhile(service, chat, act):
    """Return the reply to `runs.wait`, having called `act` with the run's id when its server was about to end it."""
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(chat.run, EMPTY, raise_error=False)
        service.wait("ending")
        act(run_id := chat.sdk.runs.list(chat.id)[0]["run_id"])
        service.signal("go")
        return run_id, waiting.result()


def hold_the_end(service):
    service.signal("ending")
    service.wait("go")


def cancel_elsewhere(server, run_id):
    server.write(lambda tx: threads.stop_sdk_run(tx, run_id, Principal("bob"), "cancelled", roll_back=False))


def test_a_key_that_is_revoked_as_the_run_ends_is_not_given_its_output(serve, service):
    hooks = [at("leg.stopping", partial(hold_the_end, service))]
    server = serve(partial(without_timers, done), env=UNHURRIED, hooks=hooks)
    chat = Chat(server.sdk(key := server.key("alice")))

    run_id, reply = meanwhile(service, chat, lambda _: server.revoke(key))

    assert reply["__error__"]["error"] == "unauthenticated"
    assert chat.by(server.sdk(server.key("alice"))).join(run_id) == DONE


def test_a_run_that_another_process_cancels_as_it_ends_is_answered_from_the_database(serve, service):
    server = serve(partial(pipeline, done), hooks=[at("leg.stopping", partial(hold_the_end, service))])
    chat = Chat(server.sdk())

    run_id, reply = meanwhile(service, chat, partial(cancel_elsewhere, server))

    assert (chat.runs(), reply) == (["interrupted"], chat.join(run_id))


def test_a_run_that_is_taken_over_as_it_ends_is_answered_with_the_new_drivers_output(serve, service):
    def saving_nothing():
        heartbeat._LINGER = heartbeat._LONGEST_LINGER = heartbeat._LONGEST_BEAT = HOUR
        return pipeline(done)

    def take_over(run_id):
        first.write(lambda tx: runs.release(runs.open_thread(tx, Principal("ann", roles=["operator"]), chat.id)))
        other = serve(lambda: pipeline(("done", lambda _: {"log": ["again"]})))
        chat.by(other.sdk()).join(run_id)

    first = serve(saving_nothing, env=UNHURRIED, hooks=[at("leg.stopping", partial(hold_the_end, service))])
    chat = Chat(first.sdk())

    assert meanwhile(service, chat, take_over)[1] == {"log": ["again"]}


def test_the_output_of_an_end_that_did_not_commit_is_not_given(serve, service):
    def losing_the_end():
        finish = Tx.finish

        def finish_or_fail(tx):
            if any(it["kind"] == "run.succeeded" for it in tx.events):
                service.signal("ending")
                raise LeaseLost
            finish(tx)

        Tx.finish = finish_or_fail
        return without_timers(done)

    chat = Chat(serve(losing_the_end, env=UNHURRIED).sdk())

    run_id, reply = meanwhile(service, chat, partial(chat.sdk.runs.cancel, chat.id))

    assert reply == chat.join(run_id) == {}
