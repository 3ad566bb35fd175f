"""The commands for waits, signals, completions, edits and undos, on a database and through a server."""

import json
import shlex
from functools import partial

import pytest

from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.resources import metrics
from tests.cli.command import suggested
from tests.server.desks import desks
from tests.support.agency import agency, sent

shared, desk = desks(lambda service: {"order": agency(service)})

GRAPH = """
from tests.support.agency import agency
from tests.support.service import Service

service = Service({port})
service.account = {account!r}
graph = agency(service)
"""


@pytest.fixture
def local(project, service):
    project.write("graph.py", GRAPH.format(port=service.port, account=service.account))
    return project


@pytest.fixture
def remote(empty, desk):
    key = desk.server.key("olga", "operator", tenant=desk.tenant)
    empty.env |= {"COUNTERFOIL_URL": desk.server.url, "COUNTERFOIL_API_KEY": key}
    return empty


@pytest.fixture(params=["local", "remote"])
def cli(request):
    return request.getfixturevalue(request.param)


def filled(command, **blanks):
    return [blanks.get(word, word) for word in command]


def test_a_trip_goes_through_by_the_hints_that_are_printed(cli, service):
    odd, asked = "--tenant=x $(y)/..", {"steps": ["passport", "charge", "sleep"], "trip": "T[b]\u202e"}
    waiting = cli("run", f"--thread={odd}", "--input", json.dumps(asked)).exits(3)
    assert "signal passport until 20" in waiting.out

    assert "The run refused it" in cli(*filled(suggested(waiting, "signal"), JSON="5")).exits(2).out
    asking = cli(*filled(suggested(waiting, "signal"), JSON='{"number": "X1"}')).exits(0)
    assert "> Charge 12000 for T[b]" in asking.out
    changing = shlex.split(asking.out.partition("To change cents or note:")[2].splitlines()[0])[1:]
    cli(*filled(changing, **{"NAME=VALUE": "cents=ninety"})).refuses(2, "--set cents is not valid JSON")
    accepted = cli(*filled(changing, **{"NAME=VALUE": "cents=9000"}), "--set", "note=007").exits(3)
    assert '(changed from {"cents": 12000, "note": ""})  (reference "ref-T[b]\\u202e")' in accepted.out
    assert service.received("charge") == [{"cents": 9000, "note": "007"}]

    cli("complete", "ref-T[b]\u202e", "applied", "--result", "7").exits(0)
    cli("complete", "ref-T[b]\u202e", "declined").refuses(5, "another outcome")
    [timer] = cli("waits", "--kind", "timer", "--json").json()
    assert (timer["thread"], timer["until"] > timer["created_at"]) == (odd, True)
    shown = cli("show", timer["run_id"]).exits(0).out
    assert "timer until 20" in shown
    assert ("counterfoil recover" in shown) == ("COUNTERFOIL_URL" not in cli.env)
    assert all(line.isprintable() for line in (asking.out + accepted.out + shown).splitlines())


def test_what_stands_is_shown_and_undone_as_planned(cli, service):
    failed = cli("run", "--input", '{"steps": ["book", "mail", "fail"], "trip": "stuck"}').exits(1)
    assert "Still standing: book (" in failed.out

    plan = cli(*suggested(failed, "undo")).exits(0)
    assert 'Would send unbook {"trip": "stuck"}' in plan.out
    assert ("Would still stand: effect" in plan.out, sent(service)) == (True, ["book", "mail"])
    stuck = cli(*suggested(plan, "undo")).exits(1)
    assert "is stuck, so that book still stands" in stuck.out
    assert "counterfoil retry" not in stuck.out
    assert "stuck_undo" in cli("waits").exits(0).out

    cli(*filled(suggested(stuck, "dismiss"), TEXT="Later")).exits(0)
    undone = cli(*suggested(stuck, "undo"), "--json").json()
    [booking], [undo] = undone["undoes"], undone["effects"]
    assert (undo["undoes"], sent(service)) == (booking, ["book", "mail", "unbook"])
    assert f"(undone by {undo['id'][:8]})" in cli("effects", "--status", "undone").exits(0).out


def test_cancel_undoes_a_sleeping_run(cli, service):
    run = cli.start(steps=["book", "sleep"])
    assert "timer until 20" in cli("runs").exits(0).out

    assert cli("cancel", run["id"][:8], "--undo", "--json").json()["undo"]["undoes"] == [run["effects"][0]["id"]]
    assert sent(service) == ["book", "unbook"]


def test_a_service_signals_without_reading(remote, desk):
    run = remote.start("--thread", "..", steps=["passport", "passport"])
    bank = partial(remote, COUNTERFOIL_API_KEY=desk.server.key("bank", "service", tenant=desk.tenant))
    sending = "passport", '{"number": "X1"}', "--request-id", "d1", "--json"

    assert bank("signal", "..", *sending).json() == {"thread": "..", "name": "passport", "refusal": None, "run": None}
    bank("signal", "nobody", *sending[:2]).refuses(4, "no thread 'nobody'")
    [again] = remote("signal", "..", *sending).json()["run"]["waits"]
    assert again["id"] != run["waits"][0]["id"]


def test_status_counts_what_is_waited_for_and_what_is_late(make_app, clock, empty, db, service):
    app = make_app(agency(service))
    for step in ("sleep", "passport", "passport"):
        app.start({"steps": [step]})
    app.start({"steps": ["book", "undo"], "trip": "stuck"})
    app.approve(app.start({"steps": ["charge"]}).approvals[0].id)

    found = empty("status", "--db", db, "--json").json()
    kinds = "timers", "signals", "accepted_effects", "stuck_undos", "overdue"
    assert [found[it]["count"] for it in kinds] == [1, 2, 1, 1, 0]

    clock.advance("4d")
    late = worker_of(app).db.read(metrics.status)["overdue"]
    assert (late["count"], round(late["oldest"] / 3600)) == (3, 24)
