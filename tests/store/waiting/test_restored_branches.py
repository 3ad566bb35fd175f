"""Branches that wait side by side, in a run that is restored from a backup."""

from counterfoil import App, NeverApplied, TimedOut, sleep, undo, wait_for
from counterfoil.store.effects import gaps
from tests.engine.undoing.trips import booking, sent
from tests.keeping.whole import back_up, findings, restore
from tests.store.marked import opened
from tests.support import fans


def test_a_restored_branch_is_not_undone_by_its_timeout_when_another_wakes(db, blank, clock, service, tmp_path):
    book, _ = booking(service, "flight", lookup=lambda: NeverApplied())

    def work(trip):
        book(trip)
        try:
            return sleep("2d") if trip == "A" else wait_for("passport", timeout="1d")
        except TimedOut:
            return len(undo())

    (graph, input), new = fans.sends(work, "AB"), blank()
    with App(graph, db) as app:
        run = app.start(input)
    restore(back_up(db, tmp_path / "backup"), new)
    clock.advance("3d")
    with App(graph, new) as app:
        app.recover()
        assert ([wait.kind for wait in app.run(run.id).waits], sent(service)) == (["signal"], ["flight"] * 2)
        with opened(new) as store:
            store.write(gaps.reconcile)
        app.recover()
        assert (app.run(run.id).status, sent(service)[2:]) == ("succeeded", ["unflight"])
    assert findings(new) == {}
