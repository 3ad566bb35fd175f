"""The audit export: every way that a call can end, users' text, pages, and a kill."""

import csv
import json
import tracemalloc
from contextlib import closing, suppress
from pathlib import Path

import pytest
from langgraph.func import entrypoint

from counterfoil import Applied, Conflict, Declined, NeverApplied, Policy, Principal, effect
from counterfoil.cli.commands import audit as command_module
from counterfoil.cli.options import Scope
from counterfoil.core import faults
from counterfoil.store import schema
from counterfoil.store.db import engines
from counterfoil.store.db.database import Database
from counterfoil.store.effects import audit, ledger
from counterfoil.store.runs import runs
from tests.cli.command import Project
from tests.support.agency import agency
from tests.support.agents import ALICE, FINANCE, OPERATOR, STRANGER
from tests.support.bank import BANK
from tests.support.processes import Process, die

CAROL, DAVE = Principal("carol", roles={"finance"}), Principal("dave")
POLICY = {
    "effects": {
        "refund": [
            {"when": "cents == 1000", "role": "finance"},
            {"when": "cents == 2000", "role": "finance", "approvers": 2},
            {"when": "cents == 9000", "deny": True, "reason": "Too much."},
        ]
    }
}


@effect(key="{order}", amount=lambda cents, **_: cents, authorize=lambda principal, **_: principal.id != "mallory")
def refund(order: str, cents: int) -> dict:
    if order.startswith("lost"):
        raise TimeoutError
    if order == "closed":
        raise Declined("The account is closed.", code="closed")
    return {"paid": cents}


@entrypoint()
def desk(asked: list) -> None:
    for order, cents in asked:
        with suppress(Declined):
            refund(order, cents)


@pytest.fixture
def command(db, tmp_path):
    (tmp_path / "out").mkdir()
    project = Project(tmp_path / "out")
    project.env["COUNTERFOIL_DB"] = db
    return project


@pytest.fixture
def store(db):
    with closing(Database(engines.parse(db), 10)) as database:
        yield database


def exported(command, *options):
    return [json.loads(line) for line in command("audit", "-", *options).exits(0).out.splitlines()]


def test_every_ending_is_told_as_it_was(make_app, command, store):
    app = make_app(desk, policy=Policy(POLICY))

    def ask(order, cents=5, by=ALICE, **options):
        return app.start([[order, cents]], by=by, **options)

    def resolve(order, outcome, reason):
        unknown = ask(order).effects[0]
        app.resolve(unknown.id, outcome, by=OPERATOR, reason=reason)
        return unknown

    paid = ask("A", thread="t", request_id="ticket-7")
    ask("A", by=DAVE)
    ask("A", 6, by=DAVE)
    ask("A", by=Principal("mallory"))
    two = ask("B", 2000).approvals[0]
    app.approve(two.id, by=FINANCE, reason="Checked.")
    app.approve(two.id, by=CAROL)
    app.approve(ask("C", 2000).approvals[0].id, by=FINANCE)
    refused = ask("D", 2000).approvals[0]
    app.approve(refused.id, by=FINANCE)
    app.reject(refused.id, by=CAROL, reason="Fraud.")
    approved = ask("E", 1000)
    app.approve(approved.approvals[0].id, by=FINANCE, wait=False)
    app.cancel(approved.id, by=ALICE)
    ask("F", 9000)
    ask("closed")
    ask("lost")
    resolve("lost-found", Applied({"paid": 5}), "On the statement.")
    resolve("lost-twice", NeverApplied(), "Not on it.")
    wrong = resolve("lost-late", Declined("No."), "They said so.")
    store.write(lambda tx: ledger.commit(tx, ledger.get(tx, wrong.id), ledger.Receipt({"paid": 5})))
    app.approve(ask("private", 1000, by=Principal("erin")).approvals[0].id, by=FINANCE, reason="It is private.")
    app.erase(user="erin", by=OPERATOR)
    ask("private", 1000)
    ask("theirs", by=STRANGER)
    thrifty = make_app(desk, policy=Policy({"budget": {"amount": 1, "when_spent": "ask"}}))
    thrifty.approve(thrifty.start([["G", 2]], by=ALICE).approvals[0].id, by=OPERATOR, reason="Once.")

    rows = exported(command)

    told = ("key", "outcome", "attempts", "approved_by", "rejected_by", "resolved_by", "reason", "result")
    assert [tuple(row[name] for name in told) for row in rows] == [
        ("A", "committed", 1, [], None, None, None, {"paid": 5}),
        ("A", "repeated", 0, [], None, None, None, None),
        ("A", "conflict", 0, [], None, None, None, None),
        ("A", "withheld", 0, [], None, None, None, None),
        ("B", "committed", 1, ["bob", "carol"], None, None, None, {"paid": 2000}),
        ("C", "proposed", 0, [], None, None, None, None),
        ("D", "rejected", 0, [], "carol", None, "Fraud.", None),
        ("E", "dropped", 0, [], None, None, None, None),
        ("F", "denied", 0, [], None, None, None, None),
        ("closed", "declined", 1, [], None, None, None, None),
        ("lost", "unknown", 1, [], None, None, None, None),
        ("lost-found", "committed", 1, [], None, "olga", "On the statement.", {"paid": 5}),
        ("lost-twice", "unknown", 2, [], None, None, None, None),
        ("lost-late", "contradicted", 1, [], None, "olga", "They said so.", {"paid": 5}),
        (None, "committed", 1, ["bob"], None, None, None, None),
        (None, rows[15]["outcome"], 0, [], None, None, None, None),
        (None, "granted", 0, ["olga"], None, None, "Once.", None),
        ("G", "committed", 1, [], None, None, None, {"paid": 2}),
    ]
    first, [effect_row] = rows[0], paid.effects
    assert first | {"asked_at": 0, "sent_at": 0, "steps": 0} == {
        "doubtful": False,
        "same_as": None,
        **dict.fromkeys(("summary", "asked", "reference", "completed_by", "signalled_by")),
        "decided_via": {},
        **dict.fromkeys(("undoes", "undone_by", "undo_requested_by")),
        "edited_by": [],
        "contradicted": False,
        "asked_at": 0,
        "tenant": "default",
        "requester": "alice",
        "name": "refund",
        "outcome": "committed",
        "arguments": {"order": "A", "cents": 5},
        "key": "A",
        "amount": 5,
        "approved_by": [],
        "rejected_by": None,
        "resolved_by": None,
        "reason": None,
        "result": {"paid": 5},
        "error": None,
        "attempts": 1,
        "sent_at": 0,
        "policy_hash": paid.policy_hash,
        "policy_mode": None,
        "graph": paid.graph,
        "thread": "t",
        "run_id": paid.id,
        "request_id": "ticket-7",
        "effect_id": effect_row.id,
        "idempotency_key": effect_row.idempotency_key,
        "erased": False,
        "steps": 0,
    }
    assert [(row["requester"], row["arguments"], row["effect_id"]) for row in rows[1:4]] == [
        ("dave", first["arguments"], effect_row.id),
        ("dave", None, effect_row.id),
        ("mallory", None, effect_row.id),
    ]

    def steps(row):
        return [(step["kind"].partition(".")[2], step["by"]) for step in row["steps"]]

    assert (steps(rows[4]), rows[4]["steps"][0]["reason"]) == (
        [("signed", "bob"), ("approved", "carol"), ("committed", None)],
        "Checked.",
    )
    assert steps(rows[7]) == [("approved", "bob"), ("void", None)]
    assert steps(rows[12]) == [("unknown", None), ("not_applied", "olga"), ("unknown", None)]
    assert "Too much." in rows[8]["error"]["message"]
    assert [at for at, row in enumerate(rows) if row["erased"] and row["arguments"] is None] == [14, 15]
    assert rows[15]["outcome"] in ("repeated", "conflict")
    assert not any(word in json.dumps(rows) for word in ("erin", "private"))

    assert exported(command, "--since", rows[1]["asked_at"], "--until", rows[5]["asked_at"]) == rows[1:5]
    assert [row["key"] for row in exported(command, "--tenant", "elsewhere")] == ["theirs"]
    command("audit", "all.jsonl").exits(0)
    assert [json.loads(line) for line in (command.root / "all.jsonl").read_text().splitlines()] == rows


def test_a_process_is_told_with_who_edited_completed_signalled_and_undid(make_app, command, service):
    app = make_app(agency(service))
    run = app.start({"steps": ["book", "passport", "charge", "fail"], "trip": "=T"}, by=ALICE, thread="t")
    app.signal("t", "passport", {"number": "X1"}, by=BANK)
    app.approve(app.run(run.id, by=ALICE).approvals[0].id, arguments={"cents": 90}, by=OPERATOR, reason="Too much.")
    app.complete("ref-=T", Applied(7), by=BANK)
    with pytest.raises(Conflict):
        app.complete("ref-=T", Declined("No."), by=Principal("other bank", roles={"service"}))
    app.undo(run.id, by=OPERATOR, reason="Gave up.")

    book, signal, charge, unbook = exported(command)

    assert book.items() >= {"outcome": "undone", "undone_by": unbook["effect_id"], "summary": "Book trip =T"}.items()
    assert signal.items() >= {"outcome": "signalled", "signalled_by": "bank", "requester": "alice"}.items()
    assert (signal["arguments"], signal["run_id"]) == ({"name": "passport"}, run.id)
    assert (charge["asked"]["cents"], charge["arguments"]["cents"], charge["reason"]) == (12000, 90, "Too much.")
    told = "outcome", "result", "contradicted", "reference", "edited_by", "approved_by", "completed_by", "resolved_by"
    assert [charge[name] for name in told] == ["committed", 7, True, "ref-=T", ["olga"], ["olga"], "bank", None]
    told = "undoes", "requester", "undo_requested_by", "reason"
    assert [unbook[name] for name in told] == [book["effect_id"], "alice", "olga", "Gave up."]

    app.erase(user="alice", by=OPERATOR)
    erased = exported(command)
    assert [row["erased"] for row in erased] == [True] * 4
    assert not any(word in json.dumps(erased) for word in ("=T", "passport", "12000", "alice", "Too much", "Gave up"))


def test_a_signal_that_comes_before_any_run_is_there_too(make_app, command, store, service):
    store.write(lambda tx: runs.open_thread(tx, ALICE, "early"))
    make_app(agency(service)).signal("early", "passport", by=BANK)

    [row] = exported(command)

    assert (row["signalled_by"], row["requester"], row["thread"], row["run_id"]) == ("bank", "alice", "early", None)


def test_text_stays_text(make_app, command):
    shown = {
        "=1+1": "'=1+1",
        " @SUM(A1)": "' @SUM(A1)",
        "-2": "'-2",
        "\uff1d1": "'\uff1d1",
        "007": "'007",
        "'quoted": "''quoted",
        "a;=1+1": "a\\u003b=1+1",
        '\t=1,"\r\n': '\\t=1,"\\r\\n',
        "\x1b[2J\u202e\\n": "\\u001b[2J\\u202e\\\\n",
        "Zoë 注文": "Zoë 注文",
    }
    make_app(desk).start([[text, -5] for text in shown], by=Principal("=cmd|x"), thread="+t")

    command("audit", "all.CSV").exits(0)
    printed = command("audit", "-").out

    assert (command.root / "all.CSV").read_bytes().startswith(b"\xef\xbb\xbfasked_at,")
    with open(command.root / "all.CSV", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["key"] for row in rows] == list(shown.values())
    assert [json.loads(row["arguments"])["order"] for row in rows] == list(shown)
    assert {(row["requester"], row["thread"], row["amount"], row["erased"]) for row in rows} == {
        ("'=cmd|x", "'+t", "-5", "false")
    }
    assert printed.isascii()
    assert all(line.isprintable() for line in printed.splitlines())
    assert [json.loads(line)["key"] for line in printed.splitlines()] == list(shown)
    page = (Path(__file__).parents[3] / "docs/operate/audit.md").read_text()
    assert [name for name in rows[0] if f"`{name}`" not in page] == []


def test_pages_lose_nothing_and_hold_little(make_app, store, monkeypatch):
    app = make_app(desk)
    app.start([["A", 5]] * 8)
    [row] = store.read(lambda tx: tx.all(schema.effects.select()))
    store.write(lambda tx: tx.execute(schema.events.update().values(at=row.created_at)))
    twin = {**row._asdict(), "arguments": {"note": "x" * 20_000}}

    def peak(first, last):
        """Of an export to which that many have been added, all at one moment."""
        more = [{**twin, "id": f"{n:032}", "identity": str(n), "folded": str(n)} for n in range(first, last)]
        store.write(lambda tx: tx.append(schema.effects, more))
        tracemalloc.start()
        try:
            ids = [entry.effect_id for entry in audit.entries(store, "default", None, None)]
            assert (len(ids), len(set(ids))) == (last + 8, last + 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(audit, "_PAGE", 5)
    assert peak(0, 20) + 1_000_000 > peak(20, 200)  # All of them would be 4 MB.


def test_a_kill_or_an_error_leaves_no_file_that_looks_whole(db, make_app, command):
    assert make_app(desk).start([[str(order) * 990, 5] for order in range(6)]).error is None
    file = command.root / "all.jsonl"

    def export(nth):
        audit._PAGE, pages = 2, iter(range(1, 99))
        faults.hooks.append(lambda point: point == "audit.read" and next(pages) == nth and die())
        command_module.audit(str(file), scope=Scope(db=db))

    assert not Process(lambda: export(3)).outcome()[0]
    [left] = command.root.iterdir()
    assert (left.suffix, left.stat().st_size > 0, left.stat().st_mode & 0o077) == (".partial", True, 0)

    Process(lambda: export(None)).result()
    whole = file.read_text()
    assert not Process(lambda: export(2)).outcome()[0]
    assert (file.read_text(), len(whole.splitlines())) == (whole, 6)

    before = command.files()
    command("audit", "all.jsonl", "--tenant", "defualt").refuses(4, "never had a thread")
    command("audit", "test.db").refuses(2, ".jsonl or .csv")
    command("audit", "no/such.csv").refuses(2, "Cannot write")
    command("audit", "all.jsonl", "--since", "1/3/2026").refuses(2, "--since must be")
    command("audit", "all.jsonl", "--since", "2026-03-01", "--until", "2026-03-01").refuses(2, "the next day")
    assert command.files() == before
