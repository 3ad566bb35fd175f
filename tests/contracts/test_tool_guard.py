"""`ToolGuardMiddleware`, above all where a tool reaches an effect."""

import asyncio
import json
import threading
import time

import pytest
from langchain.agents.middleware import after_agent
from langchain_core.tools import tool
from langgraph.errors import GraphBubbleUp
from langgraph.types import interrupt

from counterfoil import Applied, Declined, InvalidInput, ToolGuardMiddleware, effect
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.runs import waits
from tests.contracts.tickets import one_node, ticket
from tests.support.agents import HELLO, OPERATOR, agent, call, statuses, tool_messages

BRIEF = 0.2


@pytest.fixture(params=["sync", "async"])
def guarded(request, app_of):
    """An app whose agent calls the tool once, through `invoke` or `ainvoke`."""

    def make(function, timeout=30, also=(), **options):
        guard = ToolGuardMiddleware({LookupError: "not_found"}, timeout=timeout, **options)
        work = tool("work", description="Work.")(function)
        inner = agent([work], call("work", id="call-7"), middleware=[guard, *also])
        return app_of(inner if request.param == "async" else one_node(lambda state: inner.invoke(state)))

    return make


@pytest.fixture
def released():
    """Holds a tool until the test sets it, or ends."""
    event = threading.Event()
    yield event
    event.set()


def shown(run):
    [message] = tool_messages(run)
    assert (message.status, message.tool_call_id) == ("error", "call-7")
    told = json.loads(message.content)
    assert (set(told), told["tool_call_id"]) == ({"error", "tool_call_id"}, "call-7")
    return told["error"]


def raising(error):
    def work():
        raise error

    return work


def mailer(sent, then=lambda: None, **options):
    @effect(key=None, **options)
    def mail() -> str:
        sent.append(1)
        then()
        return "Sent"

    return mail


def test_a_result_passes_and_a_known_error_is_a_code(guarded, caplog):
    assert tool_messages(guarded(lambda: "Fine").start(HELLO))[0].content == "Fine"
    assert shown(guarded(raising(KeyError("order 7"))).start(HELLO)) == "not_found"
    assert shown(guarded(lambda: ticket.gate({}).require()).start(HELLO)) == "contract_invalid"
    assert not caplog.records


def test_an_unknown_error_is_logged_and_shown_with_no_detail(guarded, caplog):
    run = guarded(raising(TimeoutError("password=hunter2"))).start(HELLO)

    assert shown(run) == "internal_error"
    assert "hunter2" in caplog.text
    assert "call-7" in caplog.text


def test_a_call_that_hangs_times_out_and_can_start_no_effect_afterwards(guarded, released):
    sent, over = [], threading.Event()
    mail = mailer(sent)

    def work():
        released.wait()
        try:
            mail()
        finally:
            over.set()

    @after_agent
    def while_the_run_lasts(*_):
        released.set()
        assert over.wait(30)

    run = guarded(work, timeouts={"work": BRIEF}, also=[while_the_run_lasts]).start(HELLO)

    assert (shown(run), sent, run.effects) == ("timeout", [], [])


def test_an_async_tool_is_cancelled_at_its_limit(app_of):
    cancelled = []

    async def work():
        """Work."""
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    app = app_of(agent([work], call("work", id="call-7"), middleware=[ToolGuardMiddleware(timeout=0.01)]))

    assert (shown(app.start(HELLO)), cancelled) == ("timeout", [True])


def test_questions_approvals_and_refusals_go_as_they_do_without_it(guarded):
    app = guarded(lambda: interrupt("Which?"))
    assert tool_messages(app.answer(app.start(HELLO).questions[0].id, "That"))[0].content == "That"

    sent = []
    mail = mailer(sent, approve=True)
    app = guarded(lambda: mail())
    [message] = tool_messages(app.reject(app.start(HELLO).approvals[0].id, reason="Too rude"))
    assert (message.status, "Too rude" in message.content, sent) == ("error", True, [])
    assert tool_messages(app.approve(app.start(HELLO).approvals[0].id))[0].content == "Sent"


def test_what_is_not_a_tools_error_goes_through(guarded):
    class Stop(BaseException):
        pass

    for error in Declined("No"), Stop(), InvalidInput("Misuse"), ExceptionGroup("", [KeyError(), GraphBubbleUp()]):
        assert guarded(raising(error)).start(HELLO).status == "failed"


@pytest.mark.parametrize("through", ["tool", "subagent"])
def test_the_clock_stops_while_an_effect_is_in_flight(guarded, through):
    sent = []
    mail = mailer(sent, lambda: time.sleep(1.2))
    helper = agent([tool("mail", description="Mail.")(mail)], call("mail"), middleware=[ToolGuardMiddleware()])

    run = guarded(lambda: mail() if through == "tool" else helper.invoke(HELLO) and "Sent", timeout=1).start(HELLO)

    assert (tool_messages(run)[0].content, sent) == ("Sent", [1])


def test_an_unknown_effect_parks_the_run(guarded):
    sent = []
    mail = mailer(sent, raising(KeyError("A known error, but from inside the effect")))
    app = guarded(lambda: mail())

    run = app.start(HELLO)

    assert (run.status, statuses(run), tool_messages(run)) == ("waiting", ["unknown"], [])
    run = app.resolve(run.effects[0].id, Applied("Seen"), by=OPERATOR)
    assert (tool_messages(run)[0].content, sent) == ("Seen", [1])


def test_a_replay_that_fails_before_it_reaches_its_unknown_effect_tells_the_model_nothing(make_app):
    sent = []
    mail = mailer(sent, raising(ConnectionError()))

    def work():
        """Work."""
        if sent:
            raise KeyError("The replay does not get as far")
        mail()

    def ask():
        """Ask."""
        return interrupt("Meanwhile?")

    guard = ToolGuardMiddleware({KeyError: "not_found"})
    app = make_app(agent([work, ask], [call("work"), call("ask")], middleware=[guard]))

    run = app.start(HELLO)
    worker_of(app).db.write(lambda tx: waits.mark_woken(tx, run.id))  # Or the call that still waits would be skipped.
    run = app.answer(run.questions[0].id, "Yes")

    assert (run.status, statuses(run)) == ("failed", ["unknown"])
    assert "does not get as far" in run.error.message


def test_after_an_effect_only_a_known_error_reaches_the_model(guarded, released):
    sent = []
    mail = mailer(sent)

    def after_mailing(then, **options):
        return guarded(lambda: (mail(), then()), **options).start(HELLO)

    assert after_mailing(raising(OSError("Disk full"))).error.message == "OSError: Disk full"
    assert after_mailing(released.wait, timeout=1).error.code == "tool_timeout"
    assert shown(after_mailing(raising(KeyError()))) == "not_found"
    assert sent == [1, 1, 1]


def test_a_tool_that_gives_up_on_its_own_effect_is_not_shown_as_failed(app_of):
    sent, begun, given_up = [], asyncio.Event(), asyncio.Event()

    @effect(key=None)
    async def mail() -> str:
        sent.append(1)
        begun.set()
        await given_up.wait()
        return "Sent"

    async def work():
        """Work."""
        sending = asyncio.ensure_future(mail())
        await begun.wait()
        if not given_up.is_set():
            asyncio.get_running_loop().call_later(BRIEF, given_up.set)
            raise KeyError("While the mail is on its way")
        return await sending

    guard = ToolGuardMiddleware({KeyError: "not_found"})
    run = app_of(agent([work], call("work"), middleware=[guard])).start(HELLO)

    assert (run.status, statuses(run), sent) == ("failed", ["committed"], [1])


@pytest.mark.parametrize(
    "options", [{"errors": [KeyError]}, {"errors": {KeyError: ""}}, {"timeout": None}, {"timeouts": {"work": "soon"}}]
)
def test_bad_options(options):
    with pytest.raises(InvalidInput):
        ToolGuardMiddleware(**options)
