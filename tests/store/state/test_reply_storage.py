"""Where recorded replies are kept, for how long, and who cannot get at them."""

import pytest
from langchain_core.messages import AIMessage
from langgraph.func import entrypoint, task
from langgraph.types import interrupt

from counterfoil import App, Principal
from counterfoil.gate.leg import active_leg
from counterfoil.runtime.admin import retention
from counterfoil.runtime.environment import Retention
from counterfoil.store.encryption import cipher, rotation
from counterfoil.store.runs import threads
from counterfoil.store.runs.journal import Journal
from counterfoil.store.state import replies
from counterfoil.testing import ScriptedModel
from tests.keeping.whole import back_up, restore
from tests.store.marked import MARK, columns_with, opened, operator, stored
from tests.support.agents import pipeline

EMPTY = {"log": []}


def desk(*texts):
    """Its draft is in no state or question, so only the record holds it."""
    drafts = iter(texts)
    chat = ScriptedModel(script=lambda _: next(drafts))

    def write(_):
        text = chat.invoke("Write").text
        if interrupt("Good?") == "Fail":
            raise RuntimeError("It failed.")
        return {"log": [text]}

    return pipeline(write, ("wait", lambda _: interrupt("More?") and None))


def kept(db):
    return sum(column == "replies.id" for column, _ in stored(db))


@pytest.mark.parametrize("ending", ["its task is saved", "cancelled", "failed", "superseded"])
def test_a_reply_goes_once_nothing_can_ask_for_it(db, make_app, ending):
    app = make_app(desk("One"))
    run = app.start(EMPTY)
    assert kept(db) == 1

    if ending == "cancelled":
        app.cancel(run.id)
    elif ending == "superseded":
        app.start(EMPTY, thread=run.thread, supersede=True)
    else:
        after = app.answer(run.questions[0].id, "Fail" if ending == "failed" else "Yes")
        assert after.status == ("failed" if ending == "failed" else "waiting")

    assert kept(db) == 0


def test_an_ordinary_step_asks_for_no_commit_and_writes_no_reply(make_app, monkeypatch):
    saved, due, save = [], [], replies.save
    monkeypatch.setattr(replies, "save", lambda tx, id, changes: saved.extend(changes) or save(tx, id, changes))
    monkeypatch.setattr(Journal, "renew", lambda _: None)
    monkeypatch.setattr(Journal, "flush_unless_held", lambda _: None)  # So that only the run's end commits.
    monkeypatch.setattr("counterfoil.graph.execution.driver._TICK", 3600)

    def write(_):
        journal = active_leg().journal
        journal.flush()
        ScriptedModel(script=lambda _: "Hi").invoke("Write")
        due.append((len(journal.pending.replies), bool(journal.pending)))

    run = make_app(pipeline(write)).start(EMPTY, durability="sync")

    assert (run.usage.model_calls, due, saved) == (1, [(1, False)], [])


def test_a_long_run_keeps_only_the_replies_of_its_open_task(db, make_app):
    chat = ScriptedModel(script=lambda _: "Hi")

    @task
    def draft():
        return interrupt(chat.invoke("Write").text)

    app = make_app(entrypoint()(lambda _: [draft().result() for _ in range(4)]))
    run, counts = app.start("Go"), []
    while run.questions:
        counts.append(kept(db))
        run = app.answer(run.questions[0].id, "Yes")

    assert (counts, kept(db), run.usage.model_calls) == ([1] * 4, 0, 4)


def test_tenants_with_the_same_thread_and_prompt_keep_their_own(make_app):
    app, people = make_app(desk("Ann's", "Bob's")), [Principal("ann", "north"), Principal("bob", "south")]
    runs = [app.start(EMPTY, by=by, thread="one") for by in people]

    logs = [app.answer(run.questions[0].id, "Yes", by=by).output["log"] for run, by in zip(runs, people, strict=True)]

    assert logs == [["Ann's"], ["Bob's"]]


def test_erasing_takes_it(db, make_app):
    app = make_app(desk(MARK))
    run = app.start(EMPTY)
    assert "replies.value" in columns_with(db)

    app.erase(thread=run.thread, by=operator())

    assert not columns_with(db)


def test_it_is_encrypted_and_outlasts_a_change_of_key(db, make_app, monkeypatch):
    old, new = cipher.new_key(), cipher.new_key()
    monkeypatch.setenv(cipher.VARIABLE, old)
    with App(desk(MARK), db) as app:
        run = app.start(EMPTY)
    assert (kept(db), columns_with(db)) == (1, set())

    monkeypatch.setenv(cipher.VARIABLE, f"{new},{old}")
    with opened(db) as database:
        rotation.rotate(database)
    monkeypatch.setenv(cipher.VARIABLE, new)

    assert make_app(desk("Another")).answer(run.questions[0].id, "Yes").output["log"] == [MARK]


def test_a_restored_run_has_it(db, make_app, tmp_path):
    run, restored = make_app(desk("One")).start(EMPTY), f"sqlite:///{tmp_path}/restored.db"

    restore(back_up(db, tmp_path / "backup"), restored)

    with App(desk("Another"), restored) as app:
        assert app.answer(run.questions[0].id, "Yes").output["log"] == ["One"]


def test_retention_leaves_it_to_a_waiting_run_and_takes_it_with_its_thread(db, make_app):
    make_app(desk("One")).start(EMPTY)
    with opened(db) as database:
        retention.apply_to_all(database, Retention(keep_checkpoints=1), dry_run=False)
        assert kept(db) == 1

        database.write(lambda tx: threads.delete(tx, 1, operator()))

    assert kept(db) == 0


def test_a_reply_that_cannot_be_stored_is_still_returned(make_app, caplog):
    chat = ScriptedModel(script=lambda _: AIMessage("Hi", additional_kwargs={"client": object()}))

    run = make_app(pipeline(("write", lambda _: {"log": [chat.invoke("Write").text]}))).start(EMPTY)

    assert run.output["log"] == ["Hi"]
    assert "cannot be recorded" in caplog.text


@pytest.mark.parametrize(
    "odd", ["\ud800", {1: 2, "a": 10**30}, {"a", "b"}, b"\xff", object()], ids=lambda it: type(it).__name__
)
def test_a_request_with_odd_values_is_replayed(make_app, odd):
    drafts = iter(["One", "Two"])
    chat = ScriptedModel(script=lambda _: next(drafts))
    app = make_app(pipeline(("write", lambda _: {"log": [chat.invoke("Write", odd=odd).text, interrupt("Good?")]})))

    assert app.answer(app.start(EMPTY).questions[0].id, "Yes").output["log"] == ["One", "Yes"]


def test_a_request_that_refers_to_itself_is_still_made(make_app):
    chat, odd = ScriptedModel(script=lambda _: "Hi"), []
    odd.append(odd)

    run = make_app(pipeline(("write", lambda _: {"log": [chat.invoke("Write", odd=odd).text]}))).start(EMPTY)

    assert run.output["log"] == ["Hi"]
