"""An edited approval under encryption, erasure, and a restore."""

from langgraph.func import entrypoint

from counterfoil import App, NeverApplied, effect
from counterfoil.store.encryption import cipher
from counterfoil.store.encryption.cipher import VARIABLE
from tests.gate.call.test_edited_calls import desk
from tests.gate.call.test_edits import LARGE, editable
from tests.keeping.whole import back_up, findings, restore
from tests.store.marked import MARK, columns_with
from tests.support.agents import FINANCE, OPERATOR
from tests.support.effects import finder


def edited_with_the_mark(make_app):
    @effect(key=None, approve=True, editable="text", summary="Mail {text}")
    def mail(text: str) -> None:
        pass

    app = make_app(entrypoint()(lambda _: mail(MARK)))
    [first] = app.start(1).approvals
    run = app.approve(first.id, arguments={"text": f"{MARK}!"}, reason=MARK)
    assert (run.effects[0].asked, run.effects[0].summary) == ({"text": MARK}, f"Mail {MARK}!")
    assert [(it.id, it.summary) for it in app.approvals(status="void")] == [(first.id, f"Mail {MARK}")]
    return app, run


def test_erasure_removes_both_sets_of_values_and_the_summary(make_app, db):
    app, run = edited_with_the_mark(make_app)
    assert columns_with(db) >= {
        "effects.asked",
        "effects.summary",
        "approvals.former_arguments",
        "approvals.former_summary",
    }

    app.erase(thread=run.thread, by=OPERATOR)

    assert (columns_with(db), findings(db)) == (set(), {})


def test_they_are_encrypted(make_app, db, monkeypatch):
    monkeypatch.setenv(VARIABLE, cipher.new_key())

    edited_with_the_mark(make_app)

    assert columns_with(db) == set()


def test_a_restore_does_not_send_values_that_no_process_had_checked(make_app, db, blank, service, tmp_path):
    graph = desk(editable(service, lookup=finder(service, NeverApplied)))
    [approval] = make_app(graph, policy=LARGE).start(120).approvals
    make_app({}).approve(approval.id, arguments={"cents": 5000}, by=FINANCE)

    restore(back_up(db, tmp_path / "backup"), new := blank())

    with App(graph, new, policy=LARGE) as app:
        app.recover()
        [again] = app.approvals(by=OPERATOR, status="pending")
    assert (again.arguments["cents"], again.asked["cents"], again.roles) == (5000, 120, ("finance", "chief"))
    assert service.count() == 0
