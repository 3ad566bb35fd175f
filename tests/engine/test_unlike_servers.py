"""Servers on one database that were started with different graphs or settings."""

from sqlalchemy import text

from counterfoil import App
from counterfoil.store.resources import crons
from tests.server.background.test_crons import SELDOM, ticking
from tests.store.desk import by_hand
from tests.support.agents import pipeline
from tests.support.server import Worker
from tests.support.service import eventually


def idle():
    return pipeline(("idle", lambda _: None))


def test_a_cron_is_left_to_the_server_that_has_its_graph(serve, service):
    theirs = serve(lambda: {"theirs": ticking(service)}, env={"COUNTERFOIL_LEASE": "60"})
    ours = serve(lambda: {"ours": ticking(service)})
    made = [
        server.sdk().crons.create(graph, schedule=SELDOM, input={"log": [graph]})["cron_id"]
        for server, graph in ((theirs, "theirs"), (ours, "ours"))
    ]
    theirs.kill()  # Its lease lasts, so it seems only slow.

    ours.write(lambda tx: [crons.change(tx, id, next_at=tx.now - 9 + order) for order, id in enumerate(made)])
    eventually(lambda: service.count("tick") == 1)
    assert [cron.id for cron in ours.write(crons.due)] == made[:1]

    theirs.start()
    eventually(lambda: service.count("tick") == 2)


def test_a_small_worker_does_not_lower_the_queues_limit_for_a_large_one(serve_on, postgres_db, tmp_path):
    large = serve_on(postgres_db, idle, env={"COUNTERFOIL_CONCURRENCY": "50", "COUNTERFOIL_LEASE": "60"})

    with Worker(tmp_path / "small", postgres_db, idle, arguments=["--concurrency", "2"]):
        limit = text("SELECT worker_concurrency FROM cf_dbos.queues WHERE name = 'graph:agent'")
        assert large.write(lambda tx: tx.first(limit)[0]) > 50


def test_a_process_without_the_setting_keeps_traces_as_long_as_the_others_do(db, monkeypatch):
    def spans_after_ageing(days):
        with by_hand(db) as sql:
            sql("UPDATE cf_spans SET at = at - :seconds", seconds=days * 86400)
        with App(idle(), db) as app:
            app.recover()
        with by_hand(db) as sql:
            return sql("SELECT count(*) FROM cf_spans").scalar()

    with monkeypatch.context() as patch:
        patch.setenv("COUNTERFOIL_TRACE_KEEP", "90d")
        with App(idle(), db) as app:
            app.start({"log": []})
            app.recover()

    assert spans_after_ageing(30) > 0
    assert spans_after_ageing(61) == 0
