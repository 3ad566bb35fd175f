"""A kill at each named fault point, each time that it is reached, in a run with an approval and two effects."""

import itertools

import pytest
from langgraph.types import interrupt

from counterfoil import App, Applied, NeverApplied
from counterfoil.core import faults
from tests.support.agents import ALICE, FINANCE, HELLO, OPERATOR, agent, call, tool_messages, tool_node_agent
from tests.support.effects import finder, make_mail, make_refund
from tests.support.processes import Process, at, die
from tests.support.service import Service


def desk(service, build):
    """The refund's reply is lost, so it needs its lookup. The mail has no key and cannot be asked about."""

    def lose_the_reply():
        raise TimeoutError

    def confirm() -> str:
        """Ask the customer."""
        return interrupt("Which address?")

    lookup = finder(service, NeverApplied)
    refund = make_refund(
        service, key=service.account + "{order}", approve=True, role="finance", then=lose_the_reply, lookup=lookup
    )
    turns = call("refund", order="A1", cents=50), call("confirm"), call("mail", to="ann")
    return build([refund, confirm, make_mail(service)], *turns)


def play(db, service, build):
    """Everyone's part, from wherever the run stands."""
    with App(desk(service, build), db, lease=0.5) as app:
        run = app.start(HELLO, by=ALICE, request_id=service.account)
        while run.status == "waiting":
            if run.approvals:
                assert service.count() == 0
                run = app.run(app.approve(run.approvals[0].id, by=FINANCE).id, by=ALICE)
            elif run.questions:
                run = app.answer(run.questions[0].id, "ann", by=ALICE)
            else:  # A person looks in the outbox.
                [unknown] = [effect for effect in run.effects if effect.status == "unknown"]
                found = service.find(unknown.idempotency_key)
                assert unknown.name == "mail"
                outcome = Applied(found) if found else NeverApplied()
                run = app.resolve(unknown.id, outcome, attempt=unknown.attempts, by=OPERATOR)
        return run, app.events(run.thread, by=ALICE), app.runs(by=ALICE)


# This run awaits no callback. The travel example is killed at these.
ELSEWHERE = (
    "wait.begun",
    "timer.fired",
    "signal.received",
    "signal.used",
    "approval.edited",
    "effect.accepted",
    "effect.completed",
    "undo.listed",
    "undo.requested",
    "effect.undone",
)


@pytest.mark.parametrize("point", [point for point in faults.POINTS if point not in ELSEWHERE])
def test_a_kill_never_sends_twice_or_unapproved_or_loses_the_run(db, service_port, point):
    for nth in itertools.count(1):
        service = Service(service_port)
        build = agent if nth % 2 else tool_node_agent

        survived, _ = Process(lambda: play(db, service, build), at(point, die, nth)).outcome()  # noqa: B023
        if survived:
            break
        run, events, runs = play(db, service, build)

        assert (run.status, len(runs)) == ("succeeded", nth)
        assert [request["what"] for request in service.requests()] == ["refund", "mail"]
        assert [message.content for message in tool_messages(run)] == ['{"number": 1}', "ann", '{"number": 2}']
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        kinds = [event.kind for event in events]
        assert (kinds.count("approval.requested"), kinds.count("question.asked")) == (1, 1)
        assert kinds.index("approval.approved") < kinds.index("effect.started")
    assert nth > 1, "the run never reaches this point"
