"""Who is told of what, and when. An embedded app fills the outbox, and each test moves the database's clock."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from langgraph.func import entrypoint
from langgraph.types import interrupt

from counterfoil import App, Applied, NotSeen, Policy, Principal
from counterfoil.core.principal import superuser
from counterfoil.runtime.sync_app import worker_of
from counterfoil.server.notices import channels
from counterfoil.server.notices.sender import NoticeSender
from counterfoil.server.options import Options
from counterfoil.store import schema
from counterfoil.store.admin import copy_database
from counterfoil.store.db import engines
from counterfoil.store.encryption import cipher, rotation
from counterfoil.store.resources import metrics
from counterfoil.store.streams import notices
from tests.keeping.whole import back_up, findings, restore
from tests.store.marked import opened
from tests.support.agency import agency
from tests.support.doubtful import refunding
from tests.support.effects import make_refund
from tests.support.fans import sends
from tests.support.inboxes import links
from tests.support.service import eventually

INBOX = "https://desk.example/console/#/inbox"
ROOT = superuser("root")


class Post:
    """A server's sender, which looks for what is due only when it is told to."""

    def __init__(self, app, clock, folder, **routes):
        (folder / "notices.yaml").write_text(json.dumps(routes))
        options = Options(notice_file="notices.yaml", public_url="https://desk.example")
        self.channels, self.db, self.clock = channels.load(options, folder), worker_of(app).db, clock
        self.sender = NoticeSender(self.db, self.channels, options.public_url)
        self.sender.subscribe()

    def due(self):
        return self.db.read(partial(notices.with_notices_due, ours=[it.id for it in self.channels]))

    def after(self, duration):
        self.clock.advance(duration)
        for channel in self.due():
            self.sender.attend(channel)

    def rows(self):
        return self.db.read(lambda tx: tx.all(schema.outbox.select()))

    def status(self):
        return self.db.read(metrics.status)["notices"]


@pytest.fixture
def post_of(clock, tmp_path):
    return lambda app, **routes: Post(app, clock, tmp_path, **routes)


@pytest.fixture
def desk(make_app, service):
    """Makes an app that refunds the order which is its input."""

    def make(**options):
        refund = make_refund(service, **{"approve": True, "summary": "Refund order {order}", **options})
        return make_app(entrypoint()(lambda order: refund(order, 4711)))

    return make


@pytest.fixture
def many(request):
    return 500 if request.config.getoption("--full") else 20


def test_a_channel_hears_only_of_its_tenants_roles_and_kinds(make_app, service, post_of, chats):
    steps = {
        "finance": make_refund(service, name="pay_out", approve=True, role="finance"),
        "legal": make_refund(service, name="sign", approve=True, role="legal"),
        "nobody": make_refund(service, name="confirm", approve=True),
        "question": lambda *_: interrupt("Which?"),
    }
    app = make_app(entrypoint()(lambda step: steps[step]("A", 5)))
    routes = {
        "usual": {},
        "finance": {"tenants": "acme", "roles": "finance"},
        "operator": {"tenants": "acme", "roles": "operator"},
        "questions": {"tenants": "*", "kinds": "question"},
    }
    heard = {name: chats() for name in routes}
    post = post_of(app, **{name: {"to": heard[name].address, **it} for name, it in routes.items()})
    ids = {}
    for tenant in ("default", "acme", "globex"):
        for step in steps:
            [wait] = app.start(step, by=Principal("alice", tenant)).waits
            ids[f"{INBOX}/{wait.kind}/{wait.id}"] = tenant, step
    post.after("3s")

    told = {name: {ids[it] for it in links(chat.posts[0]["message"]) if it != INBOX} for name, chat in heard.items()}
    assert told == {
        "usual": {("default", step) for step in steps},
        "finance": {("acme", "finance")},
        "operator": {("acme", "nobody"), ("acme", "question")},
        "questions": {(tenant, "question") for tenant in ("default", "acme", "globex")},
    }
    assert heard["finance"].posts[0]["message"].startswith("“Pay out”\nDecide by ")
    assert heard["usual"].titles == ["4 things are waiting for you"]
    assert "For “globex”" in heard["questions"].posts[0]["message"]


def test_arguments_stay_out_unless_asked_for(make_app, service, post_of, chats):
    def lose():
        raise TimeoutError("private error")

    steps = {
        "approval": make_refund(service, name="pay", approve=lambda order: f"private why {order}"),
        "unknown": make_refund(service, then=lose),
        "question": lambda *_: interrupt({"text": "private question"}),
    }
    app = make_app(entrypoint()(lambda step: steps[step]("private order", 5)))
    usual, full = chats(), chats()
    post = post_of(app, usual={"to": usual.address}, full={"to": full.address, "arguments": True})
    for step in steps:
        app.start(step, thread=f"private thread {step}", by=Principal("private user"))
    assert "private" not in str(post.rows())
    post.after("3s")

    assert usual.titles == full.titles == ["3 things are waiting for you"]
    assert "private" not in usual.posts[0]["message"]
    assert [it for it in full.posts[0]["message"].splitlines() if "private" in it] == [
        *["Details: “order: private order, cents: 5”"] * 2,
        "Details: “text: private question”",
    ]


def test_a_doubtful_call_goes_to_its_role_and_to_operators(make_app, service, post_of, chats):
    app, finance, operator = make_app(refunding(service, approve=True, role="finance")), chats(), chats()
    post = post_of(app, a={"to": finance.address, "roles": "finance"}, b={"to": operator.address, "roles": "operator"})
    app.approve(app.start({"orders": ["A"]}).approvals[0].id, by=ROOT)
    [doubtful] = app.start({"orders": ["a"]}).approvals
    post.after("3s")

    assert finance.titles == operator.titles == ["This may have been done already"]
    assert links(operator.posts[0]["message"]) == [f"{INBOX}/approval/{doubtful.id}"]


def test_a_stuck_undo_goes_to_operators(make_app, service, post_of, chat):
    app = make_app(agency(service))
    post = post_of(app, chat={"to": chat.address, "roles": "operator"})
    booking = app.start({"steps": ["book", "undo"], "trip": "stuck"}).effects[0]
    post.after("3s")

    assert chat.titles == ["This could not be undone"]
    assert chat.posts[0]["message"] == f"“Book trip stuck”\nOpen it: {INBOX}/stuck/{booking.id}"


def test_a_spent_budget_goes_to_its_role(make_app, service, post_of, chat):
    refund = make_refund(service, amount="cents")
    policy = Policy({"budget": {"amount": 1, "when_spent": "ask", "role": "finance"}})
    app = make_app(entrypoint()(lambda order: refund(order, 5)), policy=policy)
    post = post_of(app, chat={"to": chat.address, "roles": "finance"})
    app.start("A")
    post.after("3s")

    assert chat.posts[0]["message"].startswith("An agent has used up its budget, and asks for more.\nDecide by")


def test_an_edit_is_told_of_only_if_someone_else_has_to_approve_it(make_app, service, post_of, chat):
    refund = make_refund(service, approve=True, role="finance", editable="cents", summary="Refund {cents}")
    policy = Policy({"effects": {"refund": {"when": "cents > 100", "approvers": 2}}})
    app = make_app(entrypoint()(lambda order: refund(order, 5)), policy=policy)
    post = post_of(app, chat={"to": chat.address})
    for cents in (4, 400):
        app.approve(app.start(str(cents)).approvals[0].id, arguments={"cents": cents}, by=ROOT)
    post.after("3s")

    assert [it["message"].splitlines()[0] for it in chat.posts] == ["“Refund 400”"]


def test_an_unknown_effect_is_first_left_to_its_lookup(desk, post_of, chat):
    found = set()
    app = desk(approve=False, then=lambda: 1 / 0, lookup=lambda order: Applied({}) if order in found else NotSeen())
    post = post_of(app, chat={"to": chat.address})
    app.start("A")
    [lost] = app.start("B").effects
    post.after("5s")
    found.add("A")
    app.recover()
    post.after("1m")

    assert chat.titles == ["Check whether this happened"]
    assert links(chat.posts[0]["message"]) == [f"{INBOX}/effect/{lost.id}"]


def test_an_effect_that_is_resent_all_day_is_told_of_once(desk, post_of, chat, service):
    app = desk(approve=False, then=lambda: 1 / 0, dedupe_window="1d")
    post = post_of(app, chat={"to": chat.address})
    app.start("A")
    post.after("10m")
    first_round = service.count()
    app.recover()
    post.after("10m")

    assert service.count() > first_round
    assert chat.titles == ["Check whether this happened"]


def test_what_is_settled_by_then_is_not_told_of(desk, post_of, chat):
    app = desk(expires="10m")
    post = post_of(app, chat={"to": chat.address})
    app.reject(app.start("A").approvals[0].id)
    app.cancel(app.start("B").id)
    app.start("expired, though nobody has swept")
    assert len(post.rows()) == 6
    post.after("11m")

    assert (chat.attempts, post.rows()) == ([], [])


def test_a_fan_out_is_one_notice_and_one_reminder(make_app, service, post_of, chat, many):
    refund, slow = make_refund(service, approve=True), threading.Event()

    def branch(order):
        return (order != "last" or slow.wait(120)) and refund(order, 5)

    graph, input = sends(branch, [*map(str, range(many - 1)), "last"])
    app = make_app(graph)
    post = post_of(app, chat={"to": chat.address})
    with ThreadPoolExecutor() as pool:
        started = pool.submit(app.start, input)
        eventually(lambda: len(post.rows()) == 2 * (many - 1), 120)
        post.after("3s")
        slow.set()
    run = started.result()
    post.after("3s")
    for approval in run.approvals[:2]:
        app.approve(approval.id)
        post.after("5m")
    post.after("23h")
    post.after("10m")

    assert chat.titles == [f"{many} approvals needed", f"{many - 2} approvals expire soon"]
    assert chat.posts[0]["message"].endswith(f"And {many - 5} more.\nSee all {many}: {INBOX}?run={run.id}")


def test_a_minute_of_separate_runs_is_a_few_digests_and_one_reminder(desk, post_of, chat, many):
    app = desk()
    post = post_of(app, chat={"to": chat.address})
    began = post.clock.now()
    for number in range(many):
        app.start(str(number))
        post.after(max((number + 1) * 60 / many - (post.clock.now() - began).total_seconds(), 0.001))
    post.after("3m")
    digests = [int(it.split()[0]) if it[0].isdigit() else 1 for it in chat.titles]
    assert (sum(digests), len(digests) <= 7) == (many, True), digests

    post.after(23 * 3600 + 1 - (post.clock.now() - began).total_seconds() + 10)
    post.after("10m")
    assert chat.titles[len(digests) :] == [f"{many} approvals expire soon"]


@pytest.mark.parametrize(
    ("expires", "remind", "minute"), [("3h", "30m", 150), ("20m", "1h", 10), ("70m", "1h", 35), ("100s", "1h", None)]
)
def test_a_reminder_comes_once_and_in_good_time(desk, post_of, chat, expires, remind, minute):
    app = desk(expires=expires)
    post = post_of(app, chat={"to": chat.address, "remind": remind})
    app.start("A")
    post.after("3s")
    if minute:
        post.after((minute - 2) * 60)
        assert chat.titles == ["Approval needed"]
    for _ in range(4):
        post.after("55s")

    assert chat.titles == ["Approval needed", *["An approval expires soon"] * bool(minute)]


def test_a_dead_service_shows_and_gets_one_digest_when_it_is_back(desk, post_of, chat):
    app, chat.reply = desk(), lambda: 503
    post = post_of(app, chat={"to": chat.address})
    runs = []
    for number in range(12):
        runs.append(app.start(str(number)))
        post.after("5m")
    app.reject(runs[0].approvals[0].id)

    [channel] = post.status()["channels"]
    assert (channel["count"], channel["problem"]) == (11, "The service answered with the status 503.")
    assert channel["failing_for"] >= 55 * 60
    assert len(chat.attempts) < 12
    figures = post.db.read(lambda tx: [list(metrics.read(tx, tenant)) for tenant in ("default", "acme")])
    assert (("notices_failing", ("default", "chat"), 11) in figures[0], figures[1]) == (True, [])

    chat.reply = lambda: 200
    post.after("15m")
    assert chat.titles == ["11 approvals needed"]
    assert post.status()["channels"][0].items() >= {"count": 0, "problem": None, "failing_for": None}.items()


def test_a_mended_address_loses_nothing_and_a_new_route_gets_only_its_own(desk, post_of, chats):
    app, wrong, right = desk(), chats(), chats()
    wrong.reply = lambda: 404
    app.start("before there was a channel")
    app.start("theirs", by=Principal("alice", "acme"))
    post = post_of(app, chat={"to": wrong.address})
    post.after("1h")
    assert (len(wrong.attempts), post.status()["untold_tenants"]) == (1, ["acme"])

    old = post_of(app, chat={"to": right.address})
    old.after("1s")
    app.start("unsent")
    new = post_of(app, chat={"to": right.address, "tenants": "acme"})
    old.after("1m")
    new.after("1m")

    assert [it["message"].splitlines()[0] for it in right.posts] == [
        "“Refund order before there was a channel”",
        "“Refund order theirs”",
    ]


def test_of_two_servers_one_sends(desk, post_of, chat, clock):
    app = desk()
    posts = [post_of(app, chat={"to": chat.address}) for _ in range(2)]
    app.start("A")
    clock.advance("3s")
    [seen], done = posts[0].due(), threading.Event()
    chat.reply = lambda: (len(chat.attempts) > 1 or done.wait(60)) and 200

    with ThreadPoolExecutor() as pool:
        first = pool.submit(posts[0].sender.attend, seen)
        eventually(lambda: chat.attempts)
        posts[1].sender.attend(seen)
        done.set()

    assert (first.result(), len(chat.attempts)) == (None, 1)


def test_nothing_of_an_erased_thread_is_sent(desk, post_of, chat):
    app = desk()
    post = post_of(app, chat={"to": chat.address, "arguments": True})
    app.start("private", thread="t")
    app.erase(thread="t", by=ROOT)
    app.start("B")
    post.after("3s")

    assert [it["message"].splitlines()[0] for it in chat.posts] == ["“Refund order B”"]


def test_what_is_unsent_outlasts_a_new_key_and_a_move(db, service, post_of, chat, tmp_path, monkeypatch):
    old, new, first = cipher.new_key(), cipher.new_key(), f"sqlite:///{tmp_path}/first.db"
    refund = make_refund(service, approve=True, summary="Refund order {order}")
    monkeypatch.setenv("COUNTERFOIL_ENCRYPTION_KEYS", old)
    with App(entrypoint()(lambda order: refund(order, 5)), first) as app:
        post_of(app, chat={"to": chat.address})
        app.start("A")
    monkeypatch.setenv("COUNTERFOIL_ENCRYPTION_KEYS", f"{new},{old}")
    with opened(first) as database:
        rotation.rotate(database)
    monkeypatch.setenv("COUNTERFOIL_ENCRYPTION_KEYS", new)
    if db.startswith("sqlite"):
        restore(back_up(first, tmp_path / "backup"), db)
    else:
        copy_database.move(engines.parse(first), engines.parse(db), str)

    assert findings(db) == {}
    with App({}, db) as app:
        post_of(app, chat={"to": chat.address}).after("2m")
    assert "“Refund order A”" in chat.posts[0]["message"]
