"""Notices from real servers, and the commands."""

import sys
import threading

import pytest
from langgraph.func import entrypoint

from counterfoil.store import schema
from tests.cli.command import Project
from tests.server.background.test_webhooks import listen as listen
from tests.server.background.test_webhooks import settings
from tests.support.effects import make_refund
from tests.support.inboxes import links
from tests.support.service import eventually

PUBLIC = {"COUNTERFOIL_PUBLIC_URL": "https://desk.example/agents"}


@pytest.fixture
def command(tmp_path):
    return Project(tmp_path)


def refunding(service):
    refund = make_refund(service, approve=True, summary="Refund order {order}")
    return entrypoint()(lambda asked: refund(asked["order"], 5))


def start(server, order):
    return server.http().post("/v1/runs", json={"input": {"order": order}, "wait": True}).raise_for_status().json()


def test_a_hanging_service_holds_up_nothing_and_a_kill_loses_nothing(serve, service, chats, mailbox, listen, command):
    hanging, dead, hooks, over = chats(), chats(), listen(), threading.Event()
    hanging.reply, dead.reply = lambda: over.wait(120) and 500, lambda: 503
    addresses = f"{hanging.address} {dead.address} {mailbox.address()}"
    server = serve(lambda: refunding(service), env=PUBLIC | settings(hooks) | {"COUNTERFOIL_NOTICE_URLS": addresses})
    [approval] = start(server, "A")["approvals"]
    eventually(lambda: hanging.attempts)

    [link] = links(mailbox.mail(1).get_body(["plain"]).get_content())
    assert link == f"https://desk.example/agents/console/#/inbox/approval/{approval['id']}"
    other = start(server, "B")["approvals"][0]
    assert (
        server.http().post(f"/v1/approvals/{other['id']}/approve", json={"wait": True}).json()["status"] == "succeeded"
    )
    assert len(hooks.verified(3)) == 3
    eventually(lambda: 'notices_failing{channel="json-2",tenant="default"} 1.0' in server.http().get("/metrics").text)
    status = command("status", "--db", server.db).out
    assert "Notices to json-2 have been failing for" in status
    assert "The service answered with the status 503." in status

    server.kill()
    over.set()
    hanging.reply = lambda: 200
    server.write(lambda tx: tx.execute(schema.channels.update().values(next_at=0)))  # The lease runs out.
    server.start()
    eventually(lambda: hanging.posts)
    assert links(hanging.posts[0]["message"]) == [link]
    stored = server.write(lambda tx: [tx.all(it.select()) for it in schema.metadata.tables.values()])
    assert dead.TOKEN not in f"{stored}{status}{server.log}"

    server.write(lambda tx: tx.execute(schema.outbox.update().values(due_at=tx.now - 8 * 86400)))
    eventually(lambda: not server.write(lambda tx: tx.all(schema.outbox.select())))
    assert "Dropped the webhook" not in server.log


def test_a_server_with_no_settings_leaves_the_channels_and_loads_no_apprise(serve_on, sqlite_db, service, chat):
    def build():
        refund = make_refund(service, approve=True)
        return entrypoint()(lambda asked: refund("A", 5) if asked["order"] else {"has": "apprise" in sys.modules})

    def channels():
        return [it.name for it in server.write(lambda tx: tx.all(schema.channels.select()))]

    server = serve_on(sqlite_db, build, env=PUBLIC | {"COUNTERFOIL_NOTICE_URLS": chat.address})
    plain = serve_on(sqlite_db, build)
    server.kill()
    assert start(plain, None)["output"] == {"has": False}
    start(plain, "A")
    server.start()
    assert eventually(lambda: chat.titles) == ["Approval needed"]

    plain.restart(env={"COUNTERFOIL_NOTICE_URLS": "none"})
    assert channels() == []
    assert "Notices no longer go to json," in plain.log
    plain.kill()
    with pytest.raises(ChildProcessError, match=r"Address 1 of \$COUNTERFOIL_NOTICE_URLS") as refused:
        plain.start(env={"COUNTERFOIL_NOTICE_URLS": "slack://s3cret"})
    assert "s3cret" not in str(refused.value)


def test_the_commands_check_and_try_the_channels(command, chats, mailbox, request):
    dead = chats()
    dead.reply = lambda: 403
    assert command("notices", "test").code == 2
    command.write("notices.yaml", f"on-call:\n  to: {dead.address}\n  roles: operator")
    variables = {"COUNTERFOIL_NOTICE_URLS": mailbox.address(), "COUNTERFOIL_NOTICE_FILE": "notices.yaml"}
    command.write(".env", "".join(f"{name}={value}\n" for name, value in (PUBLIC | variables).items()))

    listed = command("notices", "check", "--json").json()
    assert [(it["name"], it["roles"]) for it in listed] == [("email", ["*"]), ("on-call", ["operator"])]
    tried = command("notices", "test")
    assert (tried.code, tried.out) == (6, "email: Sent.\non-call: The service answered with the status 403.\n")
    assert mailbox.mails[0]["Subject"] == "A test notice"
    if request.config.getoption("--full"):
        assert "on-call" in command("notices", "check").out
        assert command("notices", "test", "oncall").code == 4
        assert (command("notices", "test", "email").code, len(dead.attempts)) == (0, 1)
