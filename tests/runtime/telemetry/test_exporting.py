"""What leaves the process: traces, metrics and logs."""

import json
import logging
from collections import Counter

import httpx
import pytest
from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from counterfoil import App, InvalidInput, contract
from tests.support.agents import HELLO, agent, call, pipeline
from tests.support.effects import finder, make_refund
from tests.support.processes import at, die
from tests.support.service import eventually

TRACE, CALLER = "ab" * 16, "cd" * 8


def test_a_run_that_is_paused_killed_and_finished_elsewhere_is_one_connected_trace(serve, service, collector):
    def build():
        refund = make_refund(service, approve=True, lookup=finder(service))
        return agent([refund], call("refund", order="A1", cents=50))

    env = {**collector.env, "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue", "OTEL_SERVICE_NAME": "desk"}
    server = serve(build, env=env, hooks=[at("effect.sent", die)])
    http = server.http(traceparent=f"00-{TRACE}-{CALLER}-01")
    run = http.post("/v1/runs", json={"input": {"messages": ["Hi"]}, "wait": True}).json()
    eventually(lambda: collector.named("leg"))
    eventually(
        lambda: server.write(lambda tx: tx.connection.exec_driver_sql("SELECT exported_seq FROM cf_runs").scalar())
    )
    with pytest.raises(httpx.TransportError):
        http.post(f"/v1/approvals/{run['approvals'][0]['id']}/approve", json={"wait": True})
    server.restart()

    [root] = eventually(lambda: collector.named("invoke_agent agent"))
    spans = {span.id: span for span in collector.spans}
    assert (run["trace_id"], root.parent, len(spans), service.count()) == (TRACE, CALLER, len(collector.spans), 1)
    assert [span.name for span in spans.values() if span.parent not in spans] == [root.name]
    assert {(span.trace_id, span.resource["service.name"]) for span in spans.values()} == {(TRACE, "desk")}
    assert {headers["x-team"] for headers in collector.headers} == {"blue"}
    assert Counter(Counter(it.attributes["process.pid"] for it in collector.named("leg")).values()) == {2: 1, 1: 1}
    cut_short = [span.name for span in spans.values() if span.attributes.get("error.type") == "unfinished"]
    assert cut_short == ["leg", "tools", "execute_tool refund", "effect refund"]
    [listed] = server.http().get("/v1/traces").json()["items"]
    stored = server.http().get(f"/v1/traces/{listed['trace_id']}").json()
    assert {span["span_id"] for span in stored["spans"]} == set(spans)


def test_a_collector_that_never_answers_holds_up_no_run_and_no_file(sqlite_db, collector, setenv, tmp_path):
    file = tmp_path / "traces.jsonl"
    setenv(**collector.env | {"COUNTERFOIL_TRACE_EXPORT": "both", "COUNTERFOIL_TRACE_FILE": file})
    setenv(OTEL_EXPORTER_OTLP_TIMEOUT=600)
    collector.answering.clear()
    with App({"desk": agent([])}, sqlite_db) as app:
        first = app.start(HELLO)
        eventually(lambda: collector.headers)

        assert [app.start(HELLO).status for _ in range(3)] == ["succeeded"] * 3
        written = [json.loads(line) for line in file.read_text().splitlines()]
        assert ([it["context"]["trace_id"] for it in written], collector.spans) == ([f"0x{first.trace_id}"] * 4, [])
        file.unlink()
        collector.answering.set()
        eventually(lambda: len(collector.named("invoke_agent desk")) == 4)
        assert file.stat().st_mode & 0o777 == 0o600


def test_what_the_caller_did_not_sample_is_not_exported(sqlite_db, collector, setenv):
    setenv(**collector.env)
    with App(agent([]), sqlite_db) as app:
        with trace.use_span(NonRecordingSpan(SpanContext(1, 2, True, TraceFlags(0)))):
            app.start(HELLO)
        sampled = app.start(HELLO)
        eventually(lambda: collector.spans)

    assert {span.trace_id for span in collector.spans} == {sampled.trace_id}


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"COUNTERFOIL_TRACE_EXPORT": "jaeger"}, "COUNTERFOIL_TRACE_EXPORT cannot be used"),
        ({"COUNTERFOIL_TRACE_KEEP": "a while"}, "positive duration"),
        ({"COUNTERFOIL_TRACE_EXPORT": "file", "COUNTERFOIL_TRACE_FILE": "/dev/null/x"}, "cannot be written"),
        ({"COUNTERFOIL_TRACE_EXPORT": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(sqlite_db, setenv, env, words):
    setenv(**env)

    with pytest.raises(InvalidInput, match=words):
        App(agent([]), sqlite_db).start(HELLO)


def test_metrics_are_by_tenant_and_logs_name_the_run(serve, service):
    def build():
        @contract
        def ticket(policy):
            class Ticket(BaseModel):
                urgency: int

            return Ticket

        refund = make_refund(service, key=None, approve=lambda cents: cents > 9, amount="cents")

        def work(_):
            logging.getLogger("shop").warning("Low on\nstock")
            ticket.gate({})
            refund("A1", 7), refund("A2", 50)

        return pipeline(work)

    server = serve(build, env={"COUNTERFOIL_LOG_FORMAT": "json", "COUNTERFOIL_METRICS_TOKEN": "scraper"})
    north, south = (server.http(server.key("olga", "operator", tenant=it)) for it in ("north", "south"))
    run = north.post("/v1/runs", json={"input": {"log": []}, "wait": True}).json()

    def figures(client):
        families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples if sample.value)
        return {
            (it.name.removeprefix("counterfoil_"), *it.labels.values()): it.value
            for it in samples
            if "age" not in it.name
        }

    wanted = {
        ("approvals_waiting", "north"): 1,
        ("amount_today", "north"): 7,
        ("gate_failures_total", "ticket", "north"): 1,
    }
    assert [figures(it) for it in (north, south, server.http(authorization="Bearer scraper"))] == [wanted, {}, wanted]
    others = server.http(), server.http(authorization="Bearer guess"), server.http(server.key("ann", tenant="north"))
    assert [it.get("/metrics").status_code for it in others] == [401, 401, 403]
    eventually(lambda: "waiting" in server.log)
    lines = [json.loads(line) for line in server.log.splitlines()[2:]]
    assert [it["logger"] for it in lines] == ["counterfoil", "shop", "counterfoil"]
    assert {(it["run_id"], it["trace_id"]) for it in lines} == {(run["id"], run["trace_id"])}
