"""API keys that expire."""

from datetime import datetime, timedelta

from counterfoil.store import schema
from tests.support.agents import agent, call
from tests.support.effects import make_refund
from tests.support.server import APPROVE, HELLO
from tests.support.service import eventually


def test_an_expired_key_ends_what_a_revoked_one_does(serve, empty, service):
    server = serve(lambda: agent([make_refund(service, approve=True)], call("refund", order="A1", cents=5)))
    empty.env["COUNTERFOIL_DB"] = server.db
    made = empty("keys", "create", "ann", "--expires", "90d", "--json").json()
    sdk, other = server.sdk(made["key"]), server.sdk(server.key("ann"))
    thread = sdk.threads.create()["thread_id"]
    sdk.runs.wait(thread, "agent", input=HELLO)
    late = sdk.runs.create(thread, "agent", command={"resume": APPROVE}, after_seconds=600)["run_id"]
    sdk.crons.create("agent", schedule="0 0 1 1 *", input=HELLO)

    def pass_time(tx):
        tx.change(schema.keys, made["id"], expires_at=tx.now)
        tx.change(schema.legs, late, due_at=tx.now)
        tx.execute(schema.crons.update().values(next_at=tx.now))

    with server.http(made["key"]).stream("GET", "/v1/events/stream", params={"thread": thread}) as stream:
        server.write(pass_time)

        assert b"key_expired" in stream.read()
    lasts = datetime.fromisoformat(made["expires_at"]) - datetime.fromisoformat(made["created_at"])
    assert round(lasts / timedelta(minutes=1)) == 90 * 24 * 60
    assert "has expired" in server.http(made["key"]).get("/v1/me").json()["detail"]
    assert "expired" in str(other.runs.join(thread, late))
    eventually(lambda: [it["enabled"] for it in other.crons.search()] == [False])
    assert (len(other.http.get("/v1/runs")["items"]), service.count()) == (1, 0)
    _, expired, active = (line.split() for line in empty("keys", "list").out.splitlines())
    assert (expired[1], active[1], active[4]) == ("expired", "active", "never")


def test_a_date_and_what_is_no_expiry(project):
    before = project.files()
    for given in ("90", "", "0d", "2020-01-01", "soon", "9999-12-31T23:00-05:00"):
        project("keys", "create", "ann", "--expires", given).refuses(2, "such as 90d")
    assert project.files() == before

    made = project("keys", "create", "ann", "--expires", "2130-06-30", "--json").json()

    assert made["expires_at"].startswith("2130-06-30T00:00:00")
