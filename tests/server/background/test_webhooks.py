"""Webhooks, sent to listeners that these tests start."""

import json
import threading
from base64 import b64encode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from counterfoil import InvalidInput, sleep
from counterfoil.server.background.webhooks import require_listed
from counterfoil.server.manifest import ServerManifest
from counterfoil.server.options import Options
from counterfoil.store import schema
from tests.support.agency import agency
from tests.support.agents import agent, call, pipeline
from tests.support.effects import finder, make_refund
from tests.support.server import APPROVE, HELLO, refusal
from tests.support.service import eventually

EMPTY = {"log": []}
SECRET = "whsec_" + b64encode(b"a secret of thirty-two bytes ...").decode()


class Listener(ThreadingHTTPServer):
    """`reply` gives the status of each answer, and may take its time."""

    request_queue_size = 128

    def __init__(self, reply, location):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.location, self.requests = reply, location, []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/hook"

    def verified(self, count):
        eventually(lambda: len(self.requests) >= count)
        return [Webhook(SECRET).verify(body, headers) for headers, body in self.requests]

    def handle_error(self, *_):
        pass  # Servers are killed in mid-request on purpose.


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"] or 0))))
        self.send_response(self.server.reply())
        self.send_header("Location", self.server.location)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def start(reply=lambda: 204, location=""):
            listener = stack.enter_context(Listener(reply, location))
            threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(listener.shutdown)
            return listener

        yield start


def settings(*endpoints, hosts=()):
    return {
        "COUNTERFOIL_WEBHOOK_SECRET": SECRET,
        "COUNTERFOIL_WEBHOOK_URLS": ",".join(it.url for it in endpoints),
        "COUNTERFOIL_WEBHOOK_HOSTS": ",".join(it.host for it in hosts),
    }


def quick():
    return pipeline(("done", lambda _: {"log": ["done"]}))


def outbox(server):
    return server.write(lambda tx: [(it.attempts, it.due_at - tx.now) for it in tx.all(schema.outbox.select())])


def test_the_operator_hears_of_approvals_unknown_outcomes_and_ends(serve, service, listen):
    def build():
        settled = make_refund(service, name="settled", then=lambda: 1 / 0, lookup=finder(service))
        refund = make_refund(service, approve=True, role="finance", then=lambda: 1 / 0)
        return pipeline(("first", lambda _: settled("A", 1) and None), ("second", lambda _: refund("B", 5)))

    listener, second = listen(), listen()
    server = serve(build, env=settings(listener, second))
    sdk = server.sdk()
    thread = sdk.threads.create()["thread_id"]

    [approval] = sdk.runs.wait(thread, "agent", input=EMPTY)["__interrupt__"]
    [doubt] = sdk.runs.wait(thread, "agent", command={"resume": {approval["id"]: APPROVE}})["__interrupt__"]
    run = listener.verified(2)[0]["data"]["run_id"]
    server.http().post(f"/v1/runs/{run}/cancel", json={}).raise_for_status()
    eventually(lambda: not outbox(server))

    needed, unknown, ended = listener.verified(3)
    assert [it["type"] for it in (needed, unknown, ended)] == ["approval.needed", "effect.unknown", "run.ended"]
    where = {"tenant": "default", "thread": thread, "run_id": run}
    assert needed["data"].items() >= {**where, "approval": approval["id"], "role": "finance"}.items()
    assert unknown["data"] == {**where, "effect": doubt["id"], "name": "refund", "attempt": 1}
    assert ended["data"] == {**where, "status": "cancelled", "code": None}
    assert second.verified(3) == [needed, unknown, ended]
    headers, body = listener.requests[0]
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"finance", b"anybody"), headers)


def test_the_operator_hears_of_what_a_process_cannot_put_right(serve_on, sqlite_db, service, listen):
    listener = listen()
    server = serve_on(sqlite_db, lambda: agency(service), env=settings(listener))

    def post(path, **body):
        return server.http().post(f"/v1/{path}", json={**body, "wait": True})

    steps = ["book", "undo", "charge", "passport"]
    run = post("runs", input={"steps": steps, "trip": "stuck"}, thread="t").json()
    charge = post(f"approvals/{run['approvals'][0]['id']}/approve").json()["effects"][-1]
    post("completions", reference="ref-stuck", outcome="applied", result=7)
    for _ in range(2):  # As a service that is answered with a 409 does.
        post("completions", reference="ref-stuck", outcome="declined", message="private")
    post("threads/t/signals/passport", value="private")
    eventually(lambda: not outbox(server))

    heard = [(it["type"], it["data"]) for it in listener.verified(4) if it["type"] != "approval.needed"]
    where = {"tenant": "default", "thread": "t", "run_id": run["id"]}
    assert sorted(heard, key=lambda it: it[0]) == [
        ("effect.contradicted", {**where, "effect": charge["id"], "name": "charge"}),
        ("signal.refused", {**where, "signal": "passport"}),
        ("undo.stuck", {**where, "effect": run["effects"][0]["id"], "name": "book", "code": "declined"}),
    ]


def test_a_runs_own_webhook_tells_how_it_stopped(serve_on, sqlite_db, service, listen):
    def build():
        paying = agent([make_refund(service, approve=True)], call("refund", order="A", cents=5))
        return {"quick": quick(), "failing": pipeline(("fail", lambda _: 1 / 0)), "paying": paying}

    listener = listen()
    sdk = serve_on(sqlite_db, build, env=settings(hosts=[listener])).sdk()
    runs = [
        sdk.runs.create(None, graph, input=input, webhook=listener.url, metadata={"note": "é"})["run_id"]
        for graph, input in (("quick", EMPTY), ("failing", EMPTY), ("paying", HELLO))
    ]

    done, failed, paused = sorted(listener.verified(3), key=lambda it: runs.index(it["run_id"]))
    assert (done["status"], done["values"], done["metadata"]) == ("success", {"log": ["done"]}, {"note": "é"})
    assert (failed["status"], failed["error"]["error"]) == ("error", "ZeroDivisionError")
    assert paused["interrupts"][0]["value"]["action_requests"][0]["name"] == "refund"


def test_a_runs_own_webhook_waits_for_the_end_of_its_sleep(serve_on, sqlite_db, listen):
    listener = listen()
    napping = lambda: pipeline(("nap", lambda _: sleep(0.2) or {"log": ["awake"]}))  # noqa: E731

    serve_on(sqlite_db, napping, env=settings(hosts=[listener])).sdk().runs.create(
        None, "agent", input=EMPTY, webhook=listener.url
    )

    assert [(it["status"], it["values"]) for it in listener.verified(1)] == [("success", {"log": ["awake"]})]


def test_it_is_sent_again_under_the_same_id_also_across_a_kill(serve, listen):
    listener = listen(lambda: 500)
    server = serve(quick, env=settings(listener))
    server.sdk().runs.wait(None, "agent", input=EMPTY)
    eventually(lambda: any(attempts and wait < 5 for attempts, wait in outbox(server)))

    server.kill()
    failures, listener.reply = len(listener.requests), lambda: 200
    server.start()
    eventually(lambda: not outbox(server))

    assert len(listener.verified(2)) == failures + 1
    assert len({(headers["webhook-id"], body) for headers, body in listener.requests}) == 1


def test_it_gives_up_in_the_end_and_at_once_on_a_receiver_that_is_gone(serve_on, sqlite_db, listen):
    failing, gone = listen(lambda: 500), listen(lambda: 410)
    server = serve_on(sqlite_db, quick, env=settings(failing, gone))
    server.sdk().runs.wait(None, "agent", input=EMPTY)
    eventually(lambda: [wait < 5 for _, wait in outbox(server)] == [True])

    server.write(lambda tx: tx.execute(schema.outbox.update().values(attempts=11, due_at=tx.now)))

    eventually(lambda: not outbox(server))
    assert (server.log.count("Gave up on the webhook"), len(gone.requests)) == (1, 1)
    assert "/hook" not in server.log


def test_a_host_that_is_not_listed_gets_nothing_by_request_redirect_or_proxy(serve_on, sqlite_db, listen):
    unlisted = listen()
    listed = listen(lambda: 307, unlisted.url)
    proxy = dict.fromkeys(["HTTP_PROXY", "http_proxy"], f"http://{unlisted.host}") | {"NO_PROXY": "", "no_proxy": ""}
    server = serve_on(sqlite_db, quick, env=settings(hosts=[listed]) | proxy)
    sdk = server.sdk()
    cron = sdk.crons.create("agent", schedule="0 0 1 1 *")["cron_id"]

    for refused in (
        refusal(sdk.runs.create, None, "agent", input=EMPTY, webhook=unlisted.url),
        refusal(sdk.crons.create, "agent", schedule="* * * * * *", webhook=unlisted.url),
        refusal(sdk.crons.update, cron, webhook=unlisted.url),
    ):
        assert (refused["status"], refused["code"]) == (422, "webhook_not_allowed")
    sdk.runs.wait(None, "agent", input=EMPTY, webhook=listed.url)
    eventually(lambda: any(attempts and wait < 5 for attempts, wait in outbox(server)))
    assert (bool(listed.requests), unlisted.requests) == (True, [])

    server.kill()
    before = len(listed.requests)
    server.start(env={"COUNTERFOIL_WEBHOOK_HOSTS": ""})
    eventually(lambda: "Left the webhook" in server.log)
    server.write(lambda tx: tx.execute(schema.outbox.update().values(due_at=tx.now - 8 * 86400)))
    eventually(lambda: "Dropped the webhook" in server.log and not outbox(server))
    assert len(listed.requests) == before


@pytest.mark.parametrize("env", [{}, settings()], ids=["no settings", "only the secret"])
def test_a_server_without_the_settings_leaves_webhooks_to_one_that_has_them(serve, listen, env):
    operator, caller = listen(), listen()
    first = serve(quick, env=settings(operator, hosts=[caller]))
    run = first.sdk().runs.create(None, "agent", input=EMPTY, webhook=caller.url, after_seconds=3600)
    first.stop()

    second = serve(quick, env=env)
    second.sdk().runs.wait(None, "agent", input=EMPTY)
    second.sdk().runs.cancel(run["thread_id"], run["run_id"])
    eventually(lambda: "Left the webhook" in second.log)
    assert "Webhooks to 127.0.0.1 are left to the servers that have" in second.log
    assert operator.requests == caller.requests == []

    first.start()
    assert operator.verified(1)[0]["data"]["status"] == "succeeded"
    assert caller.verified(1)[0]["run_id"] == run["run_id"]


def test_a_server_without_the_settings_does_not_unsubscribe_another(serve, listen):
    listener = listen()
    first = serve(quick, env=settings(listener))
    serve(quick).stop()

    first.sdk().runs.wait(None, "agent", input=EMPTY)

    assert listener.verified(1)[0]["data"]["status"] == "succeeded"


def test_the_word_none_ends_the_subscriptions(serve, listen):
    listener = listen(lambda: 500)
    server = serve(quick, env=settings(listener))
    server.sdk().runs.wait(None, "agent", input=EMPTY)
    assert outbox(server)

    server.restart(env={"COUNTERFOIL_WEBHOOK_URLS": "none"})
    server.sdk().runs.wait(None, "agent", input=EMPTY)

    assert outbox(server) == []
    assert "Webhooks no longer go to 127.0.0.1" in server.log


def is_allowed(address, hosts="hooks.example,*.team.example,ports.example:9000,[2001:db8::1]", **manifest):
    """This only reads the address."""
    service = SimpleNamespace(
        options=Options(webhook_hosts=hosts), server_manifest=ServerManifest.model_validate(manifest)
    )
    try:
        require_listed(service, address)
    except InvalidInput:
        return False
    return True


def test_an_address_is_judged_by_the_host_that_it_would_reach():
    allowed = [
        *("https://hooks.example/a?b=c", "http://HOOKS.example", "https://hooks.example:443", "http://[2001:db8::1]"),
        *("https://a.team.example/", "http://ports.example:9000/", "https://user:word@hooks.example/"),
    ]
    refused = [
        *("https://hooks.example.other.example", "https://otherhooks.example", "https://hooks.example@other.example"),
        *("https://other.example/hooks.example", "https://other.example#.team.example", "https://team.example"),
        *("https://other.example?.team.example", "https://other.example\\.team.example", "https://ports.example"),
        *("https://hooks.example:9000", "https://a.team.example:22", "http://[2001:db8::2]", "http://2"),
        *("ftp://hooks.example", "//hooks.example", "/hook", "", "https://", "https://hooks.example:x", "http://\0"),
        *("https://hooks.example:0", "https://other.example%2f.team.example", "https://a b.team.example"),
    ]

    assert [it for it in allowed if not is_allowed(it)] == []
    assert [it for it in refused if is_allowed(it)] == []
    assert not is_allowed(allowed[0], hosts="")
    assert not is_allowed(allowed[0], http={"disable_webhooks": True})
    policy = {"url": {"allowed_domains": ["ours.example"], "allowed_ports": [8443], "require_https": True}}
    spellings = ("https://ours.example:8443", "http://ours.example", "https://ours.example:8444")
    assert [is_allowed(it, webhooks=policy) for it in spellings] == [True, False, False]


def test_a_slow_receiver_delays_no_other_however_many_addresses_it_has(serve, listen):
    answer = threading.Event()
    slow, prompt = listen(lambda: answer.wait(60) and 204), listen()
    server = serve(quick, env=settings(hosts=[slow, prompt]))
    sdk = server.sdk()
    try:
        later = [
            {"assistant_id": "agent", "input": EMPTY, "after_seconds": 3600, "webhook": f"{slow.url}/{number}"}
            for number in range(70)
        ]
        server.http().post("/runs/batch", json=later).raise_for_status()
        sdk.runs.cancel_many(status="pending")
        sdk.runs.wait(None, "agent", input=EMPTY, webhook=prompt.url)

        assert prompt.verified(1)[0]["status"] == "success"
        assert sum(attempts > 0 for attempts, _ in outbox(server)) < 20
    finally:
        answer.set()
    eventually(lambda: len({json.loads(body)["run_id"] for _, body in slow.requests}) == 70)
