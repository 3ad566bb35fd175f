"""Deciding in another person's name, from the library."""

import pytest

from counterfoil import App, Conflict, Forbidden, InvalidInput, Policy, Principal
from counterfoil.runtime.telemetry import traces
from counterfoil.store import schema
from counterfoil.store.effects import audit
from tests.store.marked import columns_with, opened
from tests.support.agents import ALICE, FINANCE, OPERATOR
from tests.support.refunds import POLICY, SECRET, refunds

BOT = Principal("slackbot", roles={"vouch:finance"})


def bot(*roles):
    return Principal("slackbot", roles=roles)


def finance(name):
    return Principal(name, roles={"finance"})


@pytest.fixture
def app(db, service):
    with App(refunds(service), db, policy=Policy(POLICY)) as app:
        yield app


def ask(app, order, by=ALICE):
    return app.start(order, by=by).approvals[0].id


def test_every_record_has_the_person_and_the_bot(app, db, service):
    id = ask(app, "F1")

    run = app.approve(id, arguments={"cents": 90}, by=BOT, on_behalf_of=FINANCE, reason="Part of it")

    assert (run.status, SECRET in repr(run), service.received()) == ("succeeded", False, [{"order": "F1", "cents": 90}])
    new, old = sorted(app.approvals(by=ALICE), key=lambda it: it.id == id)
    assert [(it.by, it.via, it.kind, it.reason) for it in (*old.decisions, *new.decisions)] == [
        ("bob", "slackbot", kind, "Part of it") for kind in ("edited", "approved")
    ]
    [effect] = app.effects(by=ALICE)
    assert (new.decided_by, effect.approved_by, effect.approved_via) == ("bob", ("bob",), {"bob": "slackbot"})
    assert [(it.kind, it.data["by"]) for it in app.events(run.thread, by=ALICE) if it.data.get("via") == BOT.id] == [
        ("approval.edited", "bob"),
        ("approval.approved", "bob"),
    ]
    with opened(db) as database:
        [entry] = audit.entries(database, "default", None, None)
        spans = [
            it.attributes for it in database.read(lambda tx: traces.read(tx, [run.id])).spans if it.kind == "approval"
        ]
    assert (entry.approved_by, entry.decided_via) == (["bob"], {"bob": "slackbot"})
    assert {(step.by, step.via) for step in entry.steps if step.by} == {("bob", "slackbot")}
    assert [(it["user.id"], it["counterfoil.via"]) for it in spans] == [("bob", "slackbot")] * 2


def test_nobody_vouches_beyond_their_grant(app, service):
    id = ask(app, "F1")
    for by, person, words in (
        (bot("finance", "operator"), FINANCE, "needs the role 'vouch:finance'"),
        (bot("vouch:legal"), FINANCE, "needs the role 'vouch:finance'"),
        (BOT, Principal("bob", roles={"finance", "legal"}), "needs the role 'vouch:legal'"),
        (BOT, OPERATOR, "needs the role 'vouch:operator'"),
        (BOT, Principal("bob", "elsewhere", {"finance"}), "of the tenant 'elsewhere'"),
        (BOT, ALICE, "Name the person's roles"),
        (BOT, finance("SlackBot"), "Name the person who decided"),
        (BOT, finance(" \u200b"), "Name the person who decided"),
        (BOT, None, "needs the role 'finance'"),
        (bot("finance", "vouch:legal"), Principal("bob", roles={"legal"}), "needs the role 'finance'"),
        (bot("vouch:finance", "vouch:auditor"), Principal("bob", roles={"finance", "auditor"}), "can only read"),
    ):
        for decide in (app.approve, app.reject):
            with pytest.raises(Forbidden, match=words):
                decide(id, by=by, on_behalf_of=person)
    with pytest.raises(InvalidInput, match="on_behalf_of must be a Principal"):
        app.approve(id, by=BOT, on_behalf_of="bob")

    assert ([it.decisions for it in app.approvals(by=ALICE, status="pending")], service.count()) == ([()], 0)


def test_one_person_is_one_approver_and_not_the_requesters_second(app, service):
    id = ask(app, "T1")
    app.approve(id, by=FINANCE, reason="Seen")

    for spelling in ("bob", "Bob", " bob ", "\uff42ob", "bob\u200b"):
        with pytest.raises(Conflict, match="has already approved"):
            app.approve(id, by=BOT, on_behalf_of=finance(spelling))
    for changes in (None, {"cents": 1}):
        with pytest.raises(Forbidden, match="their own request"):
            app.approve(id, arguments=changes, by=BOT, on_behalf_of=finance("ALICE "))
    assert service.count() == 0
    app.approve(id, by=BOT, on_behalf_of=finance("carol"))

    [approval] = app.approvals(by=ALICE)
    assert [(it.by, it.via, it.reason) for it in approval.decisions] == [("bob", None, "Seen"), ("carol", BOT.id, None)]
    assert service.count() == 1


def test_naming_the_requester_needs_a_grant_of_its_own(app, service):
    id, theirs = ask(app, "N1"), bot("vouch-requesters")
    with pytest.raises(Forbidden, match="needs the role 'vouch-requesters'"):
        app.approve(id, by=BOT, on_behalf_of=finance("alice"))
    with pytest.raises(Forbidden, match="needs its requester"):
        app.approve(id, by=theirs, on_behalf_of=Principal("mallory"))
    assert service.count() == 0

    run = app.approve(id, by=theirs, on_behalf_of=ALICE)

    assert (run.status, SECRET in repr(run), service.count()) == ("succeeded", False, 1)


def test_an_operator_is_vouched_for_by_name_and_lends_the_bot_no_reading(app, service):
    app.start("a1", by=ALICE)
    doubtful, by = ask(app, "A1", by=Principal("carol")), bot("vouch:operator")
    with pytest.raises(Forbidden):
        app.same(doubtful, by=bot("vouch-requesters"), on_behalf_of=Principal("carol"))

    run = app.same(doubtful, by=by, on_behalf_of=OPERATOR)

    assert (run.status, SECRET in repr(run), service.count()) == ("succeeded", False, 1)
    [approval] = app.approvals(by=by)
    assert [(it.by, it.via, it.kind) for it in approval.decisions] == [("olga", "slackbot", "same")]
    assert (approval.already_sent[0]["arguments"]["order"], app.runs(by=by)) == ("a1", [])


def test_a_bot_reads_only_what_it_may_vouch_for(app):
    runs = {order: app.start(order, by=ALICE) for order in ("F1", "L1", "N1", "a1", "A1")}

    for role, orders in {
        "vouch:finance": {"F1"},
        "vouch-requesters": {"N1"},
        "vouch:operator": {"N1", "A1"},
        "vouch:other": set(),
    }.items():
        by = bot(role)
        for listing in (app.approvals, app.effects):
            assert {it.arguments["order"] for it in listing(by=by)} == orders
        for order in orders:
            assert [it.id for it in app.run(runs[order].id, by=by).approvals] == [runs[order].approvals[0].id]
        for order in runs.keys() - orders:
            with pytest.raises(Forbidden):
                app.run(runs[order].id, by=by)


def test_an_erased_person_leaves_no_name_or_reason_in_a_decision(app, db):
    who = Principal("Zq7", roles={"finance", "vouch:finance"})
    app.approve(ask(app, "F1", by=who), by=BOT, on_behalf_of=finance(who.id), reason="Zq7")
    app.approve(ask(app, "F2", by=who), by=who, on_behalf_of=FINANCE)
    assert {"approvals.decisions", "deciders.person"} <= columns_with(db, "Zq7") | columns_with(db, "zq7")

    app.erase(user=who.id, by=OPERATOR)

    assert columns_with(db, "Zq7") | columns_with(db, "zq7") == set()
    [later], [earlier] = (it.decisions for it in app.approvals(by=OPERATOR))
    assert (later.by, later.via, earlier.via) == ("bob", earlier.by, "slackbot")
    with opened(db) as database:
        listed = database.read(lambda tx: tx.all(schema.deciders.select()))
    assert {it.person for it in listed} == {"bob", earlier.by}
