"""Each release's databases still open, and their runs finish. `keeping/released/make.py` writes a set."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from counterfoil import App, Applied, NeverApplied
from counterfoil.store.encryption import cipher
from tests.keeping.released.desk import CUSTOMER, STAFF, open_desk, says, turn
from tests.keeping.released.load import DATABASES, loaded, unpacked
from tests.keeping.whole import findings, restore
from tests.support.embedding import INDEX, embed, through

RELEASES = sorted(it.parent for it in Path(__file__).parents[2].glob("keeping/released/[0-9]*/facts.json"))


@pytest.fixture(params=RELEASES, ids=lambda it: it.name)
def release(request, monkeypatch):
    for name in ("KEEP_THREADS", "KEEP_CHECKPOINTS", "KEEP_RUNS", "POLICY", "MODE"):
        monkeypatch.delenv(f"COUNTERFOIL_{name}", raising=False)
    return request.param


def last_words(run):
    return run.status, run.output["messages"][-1].content


def test_this_release_has_a_set():
    assert version("counterfoil") in [it.name for it in RELEASES], "Run python -m tests.keeping.released.make"


@pytest.mark.parametrize("name", DATABASES)
def test_its_runs_finish(request, release, name, service):
    db, facts = loaded(request, release, name)
    turns = facts["turns"]["encrypted" if "encrypted" in name else "plain"]

    with open_desk(db, lambda order, key: service.send("refund", key, order=order)) as app:
        was = {run.thread: run for run in app.runs(status="waiting", by=STAFF)}
        assert findings(db) == {}, "If this version is not released yet, run python -m tests.keeping.released.make"
        assert [last_words(run) for run in app.recover()] == [("succeeded", 'Heard: {"number": 1}')]

        run = app.approve(was["pending"].approvals[0].id, by=STAFF)
        assert last_words(run) == ("succeeded", 'Heard: {"number": 2}')
        run = app.answer(was["asking"].questions[0].id, "Leeds", by=CUSTOMER)
        assert last_words(run) == ("succeeded", f"Ada of Leeds, after {{'turn': {turns - 1}}}")

        unknown = {it.arguments["order"]: it.id for it in app.effects(status="unknown", by=STAFF)}
        run = app.resolve(unknown["lost-applied"], Applied({"receipt": "found"}), by=STAFF)
        assert last_words(run) == ("succeeded", 'Heard: {"receipt": "found"}')
        assert app.resolve(unknown["lost-unsent"], NeverApplied(), by=STAFF).status == "succeeded"
        assert service.requests()[-1]["key"] == facts["idempotency_keys"]["lost-unsent"]

        assert app.start(says("refund paid 50"), thread="paid", request_id="paid", by=CUSTOMER).effects[0].attempts == 1
        assert len(app.runs(thread="paid", by=STAFF)) == 1
        assert '{"receipt": "paid"}' in last_words(app.start(says("refund paid 50"), by=CUSTOMER))[1]

        long = app.start(says(turn(turns)), thread="long", by=CUSTOMER).output["messages"]
        assert [it.content for it in long] == [f"{who}{turn(n)}" for n in range(turns + 1) for who in ("", "Heard: ")]
        assert {run.status for run in app.runs(limit=1000, by=STAFF)} == {"succeeded"}
    assert service.received() == [{"order": order} for order in ("queued", "pending", "lost-unsent")]
    assert findings(db) == {}


@pytest.mark.parametrize("name", DATABASES)
def test_its_memories_are_found_by_meaning(request, release, name):
    db, _ = loaded(request, release, name)

    with through(lambda graph: App(graph, db, index=INDEX), by=CUSTOMER) as within:
        [item] = within(lambda store: store.search(("desk",), query="turn"))

    ours, query = embed([json.dumps(item.value), "turn"])
    assert item.score == pytest.approx(sum(a * b for a, b in zip(ours, query, strict=True)), abs=1e-5)


def test_its_backup_restores(release, db, service, tmp_path, monkeypatch):
    monkeypatch.setenv(cipher.VARIABLE, json.loads((release / "facts.json").read_text())["encryption_key"])
    assert restore(unpacked(release, "backup-encrypted", tmp_path), db).unknown_effects == 3
    with open_desk(db, lambda order, key: service.send("refund", key, order=order)) as app:
        app.recover()
        for effect in app.effects(status="unknown", by=STAFF):
            assert app.resolve(effect.id, Applied({}), by=STAFF).status == "succeeded"
        assert [run.thread for run in app.runs(status="waiting", by=STAFF)] == ["asking"]
    assert (service.count(), findings(db)) == (0, {})
