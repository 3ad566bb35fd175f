"""What each way of ending does to the ledger, the run and the model."""

import asyncio
import threading
import time

import pytest
from langchain.agents.middleware import ToolRetryMiddleware

from counterfoil import (
    App,
    Applied,
    Conflict,
    Declined,
    Failed,
    Forbidden,
    InvalidInput,
    NeverApplied,
    NotFound,
    NotSeen,
    NotSent,
    Principal,
    current,
    effect,
)
from counterfoil.gate.call import delivery
from counterfoil.graph.execution.refusal import UNCAUGHT
from tests.support.agents import (
    ALICE,
    FINANCE,
    HELLO,
    OPERATOR,
    STRANGER,
    agent,
    call,
    pipeline,
    recovered,
    statuses,
    tool_messages,
)
from tests.support.effects import finder, make_refund
from tests.support.processes import killed
from tests.support.service import eventually

REFUND = call("refund", order="A1", cents=50)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(delivery, "_FIRST_BACKOFF", 0.001)


def raising(*errors):
    """Raises each in turn, and then nothing."""
    left = list(errors)

    def then():
        if left:
            raise left.pop(0)

    return then


def keys(service):
    return [request["key"] for request in service.requests()]


class CardError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "code"), [(Declined("No funds.", code="funds"), "funds"), (CardError("No funds."), "CardError")]
)
def test_a_refusal_reaches_the_model_and_the_next_call_gets_a_new_key(make_app, service, error, code):
    refund = make_refund(service, then=raising(error), declines=[CardError])

    run = make_app(agent([refund], REFUND, REFUND)).start(HELLO)

    assert [(m.status, m.content) for m in tool_messages(run)] == [("error", "No funds."), ("success", '{"number": 2}')]
    assert (statuses(run), run.effects[0].error.code, len(set(keys(service)))) == (["failed", "committed"], code, 2)


def test_a_timeout_is_unknown_even_under_a_listed_base_error(make_app, service):
    refund = make_refund(service, then=raising(type("ReadTimeout", (CardError,), {})()), declines=CardError)

    assert (statuses(make_app(agent([refund], REFUND, REFUND)).start(HELLO)), service.count()) == (["unknown"], 1)


def test_retry_middleware_cannot_send_a_declined_call_again(make_app, service):
    refund = make_refund(service, key=None, then=raising(Declined("No.")))

    run = make_app(agent([refund], REFUND, middleware=[ToolRetryMiddleware(initial_delay=0)])).start(HELLO)

    assert (tool_messages(run)[0].status, service.count()) == ("error", 1)


def test_a_calling_tool_does_not_carry_on_past_a_refusal(make_app, service):
    refund = make_refund(service, then=raising(Declined("No.")))

    def settle() -> str:
        """Refund, then thank."""
        refund("A1", 50)
        return "Thank you"

    [answer] = tool_messages(make_app(agent([settle], call("settle"))).start(HELLO))

    assert (answer.status, answer.content, answer.tool_call_id) == ("error", "No.", "call-0-0")


@pytest.mark.parametrize("words", ["No.", "No"])
def test_uncaught_in_a_node_a_refusal_fails_the_run(make_app, service, words):
    refund = make_refund(service, then=raising(Declined(words, code="closed")))

    run = make_app(pipeline(("pay", lambda _: refund("A1", 50)))).start({"log": []})

    assert (run.status, run.error.code, run.error.message) == ("failed", "closed", f"No. {UNCAUGHT}")


def test_failed_ends_the_run_past_any_middleware_and_only_retry_tries_again(make_app, service):
    refund = make_refund(service, approve=True, then=raising(Failed("Bad credentials.")))
    app = make_app(agent([refund], REFUND, middleware=[ToolRetryMiddleware(initial_delay=0)]))

    run = app.approve(app.start(HELLO).approvals[0].id)
    assert (run.status, run.error.code, tool_messages(run), service.count()) == ("failed", "failed", [], 1)

    run = app.approve(app.retry(run.id).approvals[0].id)
    assert (run.status, statuses(run), len(set(keys(service)))) == ("succeeded", ["failed", "committed"], 2)


@pytest.mark.parametrize(("times", "status", "attempts"), [(2, "succeeded", 3), (5, "failed", 5)])
def test_not_sent_is_retried_under_the_same_key_and_approval(make_app, service, times, status, attempts):
    app = make_app(agent([make_refund(service, approve=True, then=raising(*[NotSent()] * times))], REFUND))

    run = app.approve(app.start(HELLO).approvals[0].id)

    assert (run.status, run.effects[0].attempts, len(set(keys(service)))) == (status, attempts, 1)


def test_any_other_exception_is_unknown_and_the_model_sees_none_of_it(make_app, service):
    app = make_app(agent([make_refund(service, then=raising(ValueError("token=hunter2")))], REFUND))
    run = app.start(HELLO)
    assert (run.status, statuses(run), run.effects[0].error.message) == (
        "waiting",
        ["unknown"],
        "ValueError: token=hunter2",
    )

    run = app.start(HELLO, thread=run.thread, supersede=True)

    assert "hunter2" not in str(run.output)


class TestTimeout:
    def test_an_async_body_is_cancelled(self, make_app):
        cancelled = threading.Event()

        @effect(key=None, timeout="50ms")
        async def refund(order: str, cents: int) -> dict:
            """Refund an order."""
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()

        assert statuses(make_app(agent([refund], REFUND)).start(HELLO)) == ["unknown"]
        assert cancelled.wait(30)

    def test_a_sync_body_runs_on_and_its_late_receipt_finishes_the_run(self, make_app, service):
        refund = make_refund(service, timeout="50ms", then=lambda: service.wait("go on"), lookup=NeverApplied)
        app = make_app(agent([refund], REFUND))

        assert statuses(app.start(HELLO)) == ["unknown"]
        service.signal("go on")

        assert (recovered(app).status, service.count()) == ("succeeded", 1)

    def test_nothing_is_sent_again_while_an_attempt_is_still_running(self, make_app, service):
        def hang_once():
            if service.first_time("send"):
                service.wait("go on")
                raise ConnectionError

        app = make_app(agent([make_refund(service, timeout=1, then=hang_once)], REFUND))
        run = app.resolve(app.start(HELLO).effects[0].id, NeverApplied(), by=OPERATOR)
        assert (run.status, app.recover(), service.count()) == ("waiting", [], 1)

        service.signal("go on")
        assert (recovered(app).status, service.count()) == ("succeeded", 2)


class TestLookup:
    def test_never_applied_sends_again_under_the_same_key(self, make_app, service):
        refund = make_refund(service, then=raising(TimeoutError()), lookup=NeverApplied)

        run = make_app(agent([refund], REFUND)).start(HELLO)

        assert (run.status, run.effects[0].attempts, len(set(keys(service)))) == ("succeeded", 2, 1)

    def test_an_async_lookup_can_find_a_refusal(self, make_app, service):
        async def lookup(order, cents):
            raise Declined(f"{cents} for {order} bounced.")

        run = make_app(agent([make_refund(service, then=raising(TimeoutError()), lookup=lookup)], REFUND)).start(HELLO)

        assert (tool_messages(run)[0].content, service.count()) == ("50 for A1 bounced.", 1)

    @pytest.mark.parametrize("lookup", [lambda: 1 / 0, lambda: None, lambda: False])
    def test_one_that_breaks_settles_nothing(self, make_app, service, lookup):
        refund = make_refund(service, then=raising(TimeoutError()), lookup=lookup, settle="1ms")

        assert (statuses(make_app(agent([refund], REFUND)).start(HELLO)), service.count()) == (["unknown"], 1)

    def test_settle_takes_not_seen_for_never_once_the_time_has_passed(self, make_app, service):
        app = make_app(agent([make_refund(service, then=raising(TimeoutError()), lookup=NotSeen, settle=2)], REFUND))
        began = time.time()
        assert statuses(app.start(HELLO)) == ["unknown"]

        assert (recovered(app).status, service.count()) == ("succeeded", 2)
        assert time.time() > began + 2

    def test_access_is_checked_again_before_a_resend(self, make_app, service):
        refund = make_refund(
            service, then=raising(TimeoutError()), lookup=NeverApplied, authorize=lambda _: not service.count()
        )

        run = make_app(agent([refund], REFUND)).start(HELLO)

        assert (statuses(run), run.effects[0].error.code, service.count()) == (["failed"], "denied", 1)

    def test_expiry_is_checked_again_before_a_resend(self, make_app, service):
        app = make_app(agent([make_refund(service, approve=True, expires=2, then=raising(TimeoutError()))], REFUND))
        [approval] = app.start(HELLO).approvals
        [unknown] = app.approve(approval.id).effects
        eventually(lambda: time.time() > approval.expires_at.timestamp())

        run = app.resolve(unknown.id, NeverApplied(), by=OPERATOR)

        assert (run.effects[0].error.code, service.count()) == ("approval_expired", 1)

    def test_an_effect_of_a_plain_node_is_found_by_its_import_path_after_a_cancel(self, db, make_app):
        def graph():
            return pipeline(("pay", lambda _: {"log": [importable("A1")]}))

        killed(lambda: App(graph(), db, lease=1).start({"log": []}, by=ALICE, context={"till": 7}), "effect.sent")
        app = make_app({})
        app.cancel(app.runs(by=ALICE)[0].id, by=ALICE)

        [found] = eventually(lambda: app.recover() or app.effects(by=ALICE, status="committed"))
        assert found.result == "alice found A1 at till 7"

    def test_an_effect_that_cannot_be_imported_is_found_by_running_the_graph(self, make_app, service):
        def graph(lookup):
            refund = make_refund(service, then=raising(TimeoutError()), lookup=lookup)
            return pipeline(("pay", lambda _: {"log": [refund("A1", 50)]}))

        make_app(graph(NotSeen)).start({"log": []})

        assert (recovered(make_app(graph(finder(service)))).status, service.count()) == ("succeeded", 1)


@effect(
    key="{order}",
    lookup=lambda order: Applied(f"{current().principal.id} found {order} at till {current().context['till']}"),
)
def importable(order: str) -> str:
    return order


class TestDedupeWindow:
    def test_past_the_window_nothing_is_sent_again(self, make_app, service):
        refund = make_refund(service, dedupe_window="1ms", then=raising(TimeoutError()))

        assert (statuses(make_app(agent([refund], REFUND)).start(HELLO)), service.count()) == (["unknown"], 1)

    def test_a_service_that_stays_down_is_tried_again_later(self, make_app, service):
        app = make_app(agent([make_refund(service, dedupe_window="1h", then=raising(*[TimeoutError()] * 6))], REFUND))
        assert (app.start(HELLO).status, service.count()) == ("waiting", 5)

        assert recovered(app).status == "succeeded"
        assert sum(request["applied"] for request in service.requests()) == 1

    @pytest.mark.parametrize("error", [Failed("Bad credentials."), NotSent()])
    def test_a_resend_that_fails_says_nothing_of_the_first_attempt(self, make_app, service, error):
        refund = make_refund(service, dedupe_window="1h", then=raising(TimeoutError(), *[error] * 4))

        run = make_app(agent([refund], REFUND)).start(HELLO)

        assert (run.status, statuses(run)) == ("waiting", ["unknown"])


class TestResolve:
    @pytest.fixture
    def app(self, make_app, service):
        return make_app(agent([make_refund(service, then=raising(TimeoutError()))], REFUND))

    @pytest.mark.parametrize(
        ("outcome", "told", "sent"),
        [
            (Applied({"number": 9}), '{"number": 9}', 1),
            (NeverApplied(), '{"number": 2}', 2),
            (Declined("No."), "No.", 1),
        ],
    )
    def test_each_outcome(self, app, service, outcome, told, sent):
        [unknown] = app.start(HELLO).effects

        run = app.resolve(unknown.id, outcome, by=OPERATOR, reason="Rang the bank")

        assert (run.status, tool_messages(run)[0].content, service.count()) == ("succeeded", told, sent)
        assert ("olga", "Rang the bank") in [(e.data.get("by"), e.data.get("reason")) for e in app.events(run.thread)]
        with pytest.raises(Conflict):
            app.resolve(unknown.id, NeverApplied(), by=OPERATOR)

    def test_a_wrong_result_given_where_the_type_is_not_known_can_be_corrected(self, app, make_app, service):
        [unknown] = app.start(HELLO).effects
        make_app({}).resolve(unknown.id, Applied("not a dict"), by=OPERATOR)
        assert recovered(app).error.code == "contract"

        run = app.resolve(unknown.id, Applied({"number": 1}), by=OPERATOR)

        assert (app.retry(run.id).status, service.count()) == ("succeeded", 1)

    def test_what_is_refused(self, app):
        run = app.start(HELLO, by=ALICE)
        for error, outcome, by in [
            (Forbidden, NeverApplied(), ALICE),
            (Forbidden, NeverApplied(), FINANCE),
            (NotFound, NeverApplied(), STRANGER),
            (InvalidInput, NotSeen(), OPERATOR),
            (InvalidInput, Applied("not a dict"), OPERATOR),
        ]:
            with pytest.raises(error):
                app.resolve(run.effects[0].id, outcome, by=by)

        assert app.run(run.id, by=ALICE) == run


class TestAuthorize:
    def test_a_denial_asks_nobody_and_reaches_the_model(self, make_app, service):
        refund = make_refund(service, approve=True, authorize=lambda principal, order: order != "A1")

        run = make_app(agent([refund], REFUND)).start(HELLO)

        assert (run.status, statuses(run), tool_messages(run)[0].status) == ("succeeded", ["abandoned"], "error")

    def test_a_stored_result_is_withheld_from_someone_without_access(self, make_app, service):
        async def authorize(principal):
            return principal == ALICE

        app = make_app(agent([make_refund(service, authorize=authorize)], REFUND))
        app.start(HELLO, by=ALICE)

        run = app.start(HELLO, by=Principal("mallory"))

        assert (run.effects, tool_messages(run)[0].status, "number" in str(run.output)) == ([], "error", False)

    def test_one_that_raises_fails_the_run_unseen_by_the_model(self, make_app, service):
        refund = make_refund(service, authorize=lambda _: {}["hunter2"])

        run = make_app(agent([refund], REFUND, middleware=[ToolRetryMiddleware(initial_delay=0)])).start(HELLO)

        assert (run.status, tool_messages(run), service.count()) == ("failed", [], 0)


@pytest.mark.parametrize("rule", [lambda cents: cents / 0, lambda: None])
def test_an_approve_rule_that_gives_no_answer_asks_a_person(make_app, service, rule):
    assert make_app(agent([make_refund(service, approve=rule)], REFUND)).start(HELLO).status == "waiting"


def test_keys_are_per_tenant(make_app, service):
    app = make_app(agent([make_refund(service)], REFUND))

    for by in (ALICE, OPERATOR, STRANGER):
        app.start(HELLO, by=by)

    assert len(set(keys(service))) == service.count() == 2


def test_the_key_for_the_service_leaves_versions_out(tmp_path, service):
    for version in (1, 2):
        with App(
            agent([make_refund(service, version=version)], REFUND), tmp_path / f"{version}.db", version=version
        ) as app:
            app.start(HELLO)

    assert (service.count(), len(set(keys(service)))) == (2, 1)


def test_a_key_from_the_request_holds_across_a_fork(make_app, service):
    app = make_app(agent([make_refund(service, key=lambda order: (order, current().request_id))], REFUND))
    first = app.start(HELLO, request_id="ticket-1")

    app.fork(first.thread, app.history(first.thread)[-1])
    assert service.count() == 1
    app.start(HELLO, request_id="ticket-2")
    assert (service.count(), app.start(HELLO, request_id="ticket-1").id) == (2, first.id)


def test_an_effect_inside_an_effect_is_refused(make_app, service):
    refund = make_refund(service)

    @effect(key=None)
    def settle() -> dict:
        """Settle."""
        return refund("A1", 50)

    run = make_app(agent([settle], call("settle"))).start(HELLO)

    assert ("inside another effect" in run.effects[0].error.message, service.count()) == (True, 0)


def test_what_an_effect_knows_of_its_run(make_app):
    @effect(key=None, amount="cents", approve=True, role="finance")
    def refund(order: str, cents: int) -> list:
        """Refund an order."""
        now = current()
        return [
            now.principal.id,
            now.run_id,
            now.request_id,
            now.thread,
            now.context,
            dict(now.policy),
            now.idempotency_key,
        ]

    app = make_app(agent([refund], REFUND))
    run = app.start(HELLO, by=ALICE, thread="t", request_id="r", context={"shop": 1})
    [done] = app.approve(run.approvals[0].id, by=FINANCE).effects

    assert (done.result, done.amount) == (["alice", run.id, "r", "t", {"shop": 1}, {}, done.idempotency_key], 50)
