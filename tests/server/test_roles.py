"""A bot that decides for people, and an auditor, at a server's doors. test_every_route.py walks her past each route."""

import csv
import json
from functools import partial

import httpx
import pytest
from fastapi import FastAPI
from langgraph_sdk import Auth

from counterfoil import App, Principal
from counterfoil.server.v1 import audit
from tests.cli.command import Project
from tests.server.desks import desks, race
from tests.support.refunds import POLICY, SECRET, ask, decide, person, refunds
from tests.support.server import APPROVE, refusal
from tests.support.service import eventually

shared, desk = desks(lambda service: {"agent": refunds(service)}, json.dumps(POLICY))


@pytest.fixture
def key(desk):
    return partial(desk.server.key, tenant=desk.tenant)


@pytest.fixture
def alice(desk):
    return desk.server.http(desk.key)


def code(reply):
    return reply.status_code, reply.json()["code"]


def deciders(http, id):
    return [(it["by"], it["via"], it["kind"]) for it in http.get(f"/v1/approvals/{id}").json()["decisions"]]


class TestABot:
    def test_over_http(self, desk, key, alice, service):
        bot, ours, theirs = desk.server.http(key("bot", "vouch:finance")), ask(alice, "F1"), ask(alice, "L1")
        stranger = desk.server.http(key("bot", "vouch:finance", tenant="elsewhere"))
        bob = person("bob", "finance")

        assert [it["id"] for it in bot.get("/v1/approvals").json()["items"]] == [ours]
        assert [bot.get(f"/v1/approvals/{it}").status_code for it in (ours, theirs)] == [200, 403]
        assert code(decide(bot, ours, **person("bob", "finance", "operator"))) == (403, "cannot_vouch")
        assert code(decide(alice, ours, **bob)) == (403, "cannot_vouch")
        assert decide(bot, ours, on_behalf_of={"id": "bob", "tenant": "elsewhere"}).status_code == 422
        assert [decide(by, id, **bob).status_code for by, id in ((bot, theirs), (stranger, ours))] == [403, 404]
        assert (decide(bot, ours).status_code, service.count()) == (403, 0)
        reply = decide(bot, ours, **person("alice", "finance"))  # Who may read the thread.

        assert (reply.json()["status"], SECRET in reply.text, service.count()) == ("succeeded", False, 1)
        assert deciders(alice, ours) == [("alice", "bot", "approved")]
        assert bot.get("/v1/events", params={"thread": reply.json()["thread"]}).status_code == 403

    def test_gets_nothing_through_the_sdk(self, desk, key, alice, service):
        id, bot = ask(alice, "F1"), desk.server.sdk(key("bot", "vouch:finance"))
        thread = alice.get(f"/v1/approvals/{id}").json()["thread"]

        problem = refusal(bot.runs.wait, thread, "agent", command={"resume": {id: APPROVE}})

        assert (problem["status"], refusal(bot.threads.get_state, thread)["status"], service.count()) == (403, 403, 0)

    def test_and_its_person_at_once_are_one_approver(self, desk, key, alice, service):
        id = ask(alice, "T1")
        bob, bot = (desk.server.http(it) for it in (key("bob", "finance"), key("bot", "vouch:finance")))

        replies = race(lambda: decide(bob, id), lambda: decide(bot, id, **person("Bob ", "finance")))

        assert (sorted(it.status_code for it in replies), len(deciders(bob, id)), service.count()) == ([200, 409], 1, 0)

    def test_over_the_websocket(self, desk, key, alice, join):
        id, bot = ask(alice, "F1"), join(desk.server, key("bot", "vouch:finance"))

        assert bot.ask("approve", id=id, **person("bob", "legal"))["code"] == "cannot_vouch"
        assert "run_id" in bot.ask("reject", id=id, **person("bob", "finance"))
        assert deciders(alice, id) == [("bob", "bot", "rejected")]

    def test_with_the_command(self, desk, alice, tmp_path):
        command, where = Project(tmp_path), ("--db", desk.server.db, "--tenant", desk.tenant)
        command("keys", "create", "bot", "--vouch-for", "auditor", *where).refuses(2, "can only read")
        key = command("keys", "create", "bot", "--vouch-for", "finance", "--vouch-for-requesters", *where).exits(0).out
        bot, url = partial(command, COUNTERFOIL_API_KEY=key.strip()), ("--url", desk.server.url)
        ours, own = ask(alice, "F1"), ask(alice, "N1")

        bot("approve", ours, "--role", "finance", *url).refuses(2, "needs --on-behalf-of")
        bot("approve", ours[:8], "--on-behalf-of", "bob", "--role", "finance", *url).exits(0)
        bot("reject", own, "--on-behalf-of", "alice", *url).exits(0)

        assert deciders(alice, own) == [("alice", "bot", "rejected")]
        assert "Decided by bob through bot at" in bot("approvals", "--status", "used", *url).exits(0).out


class TestAnAuditor:
    def test_can_send_no_message_but_to_watch(self, desk, key, alice, join, service):
        run = alice.post("/v1/runs", json={"input": "F1", "wait": True}).json()
        live = join(desk.server, key("alice", "auditor", "finance"))
        of_run, of_effect, of_approval = ({"id": it["id"]} for it in (run, run["effects"][0], run["approvals"][0]))
        messages = {
            "subscribe": {"thread": run["thread"]},
            "start": {"input": "F2"},
            **dict.fromkeys(("approve", "reject", "same", "answer"), of_approval),
            "resolve": {**of_effect, "outcome": "declined"},
            **dict.fromkeys(("cancel", "undo_run"), of_run),
            **dict.fromkeys(("undo_effect", "dismiss"), of_effect),
            "signal": {"thread": run["thread"], "name": "go"},
            "complete": {"reference": "r", "outcome": "declined"},
        }
        offered = alice.get("/asyncapi.json").json()["operations"].keys()

        assert (live.me["read_only"], offered - messages.keys()) == (
            True,
            {"hello", "unsubscribe", "watch_inbox", "push"},
        )
        told = {action: live.ask(action, **payload).get("detail", "") for action, payload in messages.items()}
        assert [action for action, detail in told.items() if "'auditor' can only read" not in detail] == []
        assert (live.pushed, service.count()) == ([], 0)

    def test_exports_what_the_database_would(self, desk, key, alice, tmp_path):
        bot = desk.server.http(key("bot", "vouch:finance"))
        decide(bot, ask(alice, "F1\n=é"), **person("bob", "finance")).raise_for_status()
        ask(alice, "L1")
        ask(desk.server.http(key("alice", tenant=f"not {desk.tenant}")), "F2")
        command, url = Project(tmp_path), ("--url", desk.server.url)
        auditor = partial(command, COUNTERFOIL_API_KEY=key("ann", "auditor"))

        said = auditor("audit", "served.csv", *url).exits(0).err
        command("audit", "stored.csv", "--db", desk.server.db, "--tenant", desk.tenant).exits(0)

        assert said == f"Exported 2 rows of the tenant {desk.tenant}.\n"
        assert (tmp_path / "served.csv").read_bytes() == (tmp_path / "stored.csv").read_bytes()
        first, second = csv.DictReader((tmp_path / "served.csv").read_text("utf-8-sig").splitlines())
        assert json.loads(first["decided_via"]) == {"bob": "bot"}
        later = auditor("audit", "-", "--since", second["asked_at"], *url).exits(0).out
        assert json.loads(later)["key"] == "L1"
        command("audit", "no.csv", *url, COUNTERFOIL_API_KEY=desk.key).refuses(5, "the role 'auditor' or 'operator'")
        assert sorted(it.name for it in tmp_path.iterdir()) == ["served.csv", "stored.csv"]


def test_the_export_is_sent_as_it_is_read_and_one_that_is_cut_is_not_kept(serve_on, sqlite_db, service, tmp_path):
    def build():
        audit._LINES = audit.audit._PAGE = 1
        return refunds(service)

    def hold_the_last_page(point, pages=iter(range(1, 99))):  # noqa: B008
        if point == "audit.read" and next(pages) % 3 == 0:
            eventually(lambda: (tmp_path / "go").exists())
            if (tmp_path / "fail").exists():
                raise OSError("The disk has gone.")

    with App(refunds(service), sqlite_db) as app:
        for order in ("1", "2", "3"):
            app.start(order, by=Principal("alice"))
    server = serve_on(sqlite_db, build, hooks=[hold_the_last_page])
    key, other = server.key("ann", "auditor"), server.key("ann", "auditor")

    with server.http(key).stream("GET", "/v1/audit") as reply:
        lines = reply.iter_lines()
        assert [json.loads(next(lines))["key"] for _ in range(2)] == ["1", "2"]
        server.revoke(key)
        (tmp_path / "go").touch()
        with pytest.raises(httpx.RemoteProtocolError):
            next(lines)
    (tmp_path / "fail").touch()
    Project(tmp_path)("audit", "all.jsonl", "--url", server.url, COUNTERFOIL_API_KEY=other).refuses(6, "was cut")
    assert list(tmp_path.glob("*all.jsonl*")) == []


def test_under_a_projects_auth_that_refuses_every_thread_but_alices(serve_on, sqlite_db, service, tmp_path):
    roles = {"alice": [], "nobody": [], "bob": ["finance"], "ann": ["auditor"], "bot": ["vouch:finance"]}

    def build():
        auth, app = Auth(), FastAPI()
        app.get("/report")(lambda: SECRET)
        app.get("/v1/audit")(lambda: SECRET)

        @auth.authenticate
        async def authenticate(authorization):
            return {"identity": authorization, "permissions": roles[authorization]}

        @auth.on
        async def only_alice(ctx, value):
            return ctx.user.identity == "alice"

        return {"agent": refunds(service), "auth": auth, "app": app}

    (policy := tmp_path / "policy.yaml").write_text(json.dumps({"policies": {"main": POLICY}}))
    server = serve_on(sqlite_db, build, manifest={"counterfoil": {"policy": str(policy)}})
    alice, nobody, bob, ann, bot = (server.http(authorization=name) for name in roles)
    id = ask(alice, "F1")
    ask(alice, "L1")

    def ledger(http):
        page = http.get("/v1/effects").json()
        return page["scope"], [it["key"] for it in page["items"]]

    assert (decide(bot, id, **person("bob", "finance")).json()["status"], service.count()) == ("succeeded", 1)
    assert [it["id"] for it in bob.get("/v1/approvals?decided_by=me").json()["items"]] == [id]
    assert [ledger(it) for it in (bob, ann)] == [("roles", ["F1"]), ("tenant", ["L1", "F1"])]
    assert (nobody.get("/v1/effects").status_code, ann.get(f"/v1/approvals/{id}").status_code) == (403, 200)
    for path in ("/report", "/v1/audit"):
        assert [it.get(path).status_code for it in (alice, ann)] == [200, 403]
