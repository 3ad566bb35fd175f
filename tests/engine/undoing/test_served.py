"""An undo's run as the SDK's clients see it, and on workers that DBOS feeds."""

from counterfoil import App, Policy
from tests.engine.undoing.trips import BOOKED, TRIP, UNDONE, asks, fails, sent, trip
from tests.server.desks import Chat
from tests.support.agents import OPERATOR, pipeline
from tests.support.processes import at, die
from tests.support.server import APPROVE, Worker, refusal
from tests.support.service import eventually


def test_an_sdk_thread_is_busy_while_it_is_undone_and_as_it_was_afterwards(serve_on, sqlite_db, service, tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("mode: a\npolicies: {a: {undo_on: [failed, cancelled]}}")

    def build():
        def last(state):
            return fails(state) if state["log"][0] == "T1" else asks(state)

        return {"agent": trip(service, last, approve=True).graph, "echo": pipeline(("echo", lambda _: {}))}

    sdk = serve_on(sqlite_db, build, arguments=["--policy", str(policy)]).sdk()
    chat = Chat(sdk)
    with App({}, sqlite_db) as app:

        def pending():
            return eventually(lambda: app.approvals(by=OPERATOR, status="pending"))[0].id

        def has_status(status):
            return eventually(lambda: chat.status == status)

        chat.run(TRIP, raise_error=False)
        approval, history = pending(), chat.history()
        assert (chat.status, chat.interrupts, chat.runs()) == ("busy", [], ["error"])
        assert chat.refused({approval: APPROVE})["code"] == "undo_run"
        assert refusal(chat.edit, {"log": ["x"]})["code"] == refusal(chat.run)["code"] == "thread_busy"
        app.approve(approval, by=OPERATOR)
        has_status("error")
        assert (chat.history(), chat.runs(), sent(service)) == (history, ["error"], UNDONE)
        assert refusal(chat.run)["code"] == "undone"
        held = chat.start(checkpoint=chat.before("mail"), after_seconds=1)  # It is checked when its time comes.
        assert (chat.join(held)["__error__"]["error"], sent(service)) == ("undone", UNDONE)
        copy = chat.copy()
        assert refusal(copy.run, checkpoint=copy.before("mail"))["code"] == "undone"

        chat = Chat(sdk)
        chat.join(first := chat.start({"log": ["T2"]}))
        sdk.runs.cancel(chat.id, first)
        approval = pending()
        behind = Chat(sdk, "echo", chat.id).start({"log": ["next"]}, multitask_strategy="interrupt")
        app.approve(approval, by=OPERATOR)
        assert (chat.join(behind)["log"][-1], sent(service)) == ("next", UNDONE * 2)
        has_status("idle")


def test_workers_carry_it_through_a_kill_and_an_approval(postgres_db, service, tmp_path):
    def build():
        return {"trip": trip(service, fails, approve=True).graph}

    with App(build(), postgres_db, policy=Policy({"undo_on": "failed"})) as starter, App({}, postgres_db) as app:
        run = starter.start(TRIP, wait=False)
        with Worker(tmp_path / "first", postgres_db, build, hooks=[at("effect.undone", die)]) as first:
            [approval] = eventually(lambda: app.approvals(status="pending"))
            assert sent(service) == BOOKED
            app.approve(approval.id)
            assert first.process.exit_code(60) is not None
        with Worker(tmp_path / "second", postgres_db, build):
            eventually(lambda: app.run(approval.run_id).status == "succeeded")

        assert (app.run(run.id).status, sent(service)) == ("failed", UNDONE)
