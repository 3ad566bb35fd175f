"""A node that runs again makes its calls in another order, and with other text."""

import asyncio
import itertools
import secrets
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from langchain_core.tools import tool
from langgraph.func import entrypoint
from langgraph.types import RetryPolicy, interrupt
from pydantic import BaseModel, Field

from counterfoil import App, Declined, current, effect
from counterfoil.core import limits
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.runs import runs, waits
from tests.gate.call.replaying import PEOPLE, draft, go_on, mailed, mailer, stop_after, with_attempts
from tests.support.agents import HELLO, OPERATOR, agent, call, pipeline, recovered, statuses, tool_messages
from tests.support.effects import make_refund
from tests.support.processes import die, killed


class TestKeylessCalls:
    def test_they_are_matched_by_their_arguments_in_any_order(self, make_app, service):
        mail = mailer(service)
        app = make_app(
            with_attempts(
                stop_after(lambda: [mail(to) for to in ("a", "b", "a")]),
                lambda: [mail(to) for to in ("b", "a", "a", "c", "a")],
            )
        )

        run = go_on(app, app.start(1))

        assert (run.output, mailed(service)) == ([f"{to} was mailed" for to in "baaca"], list("aaabc"))

    def test_one_that_comes_ahead_of_a_sent_one_is_not_already_done(self, make_app, service):
        mail, told = mailer(service), {}

        def mail_to(names):
            for to in names:
                try:
                    told[to] = mail(to)
                except Declined as refusal:
                    told[to] = refusal.code

        app = make_app(with_attempts(stop_after(lambda: mail_to("a")), lambda: mail_to("ba")))
        run = go_on(app, app.start(1))

        assert (told, mailed(service), len(run.approvals)) == ({"a": "a was mailed"}, ["a"], 1)

    def test_approvals_under_gather_each_pay_once_and_nobody_is_asked_twice(self, make_app, service):
        mail, attempts = mailer(service, approve=lambda to: to in PEOPLE[::2]), itertools.count()

        async def one(to, delay):
            await asyncio.sleep(delay / 100)
            return await asyncio.to_thread(mail, to)

        @entrypoint()
        async def desk(people):
            shift = next(attempts) * 2
            return await asyncio.gather(*(one(to, (at + shift) % len(people)) for at, to in enumerate(people)))

        app, asked = make_app(desk), []
        run = app.start(PEOPLE)
        while run.approvals:
            asked.append(run.approvals[0].arguments["to"])
            run = app.approve(run.approvals[0].id)

        assert (run.status, mailed(service), sorted(asked)) == ("succeeded", PEOPLE, PEOPLE[::2])

    def test_a_new_call_waits_for_siblings_to_account_for_what_was_sent(self, make_app, service, hooks):
        mail, is_held = mailer(service), threading.Event()

        def again():
            hooks.append(lambda point: point == "effect.held" and is_held.set())
            with ThreadPoolExecutor(2) as pool:
                new = pool.submit(copy_context().run, mail, "b")
                old = pool.submit(copy_context().run, lambda: is_held.wait(10) and mail("a"))
                return new.result(), old.result()

        app = make_app(with_attempts(stop_after(lambda: mail("a")), again))
        run = go_on(app, app.start(1))

        assert (list(run.output), mailed(service)) == (["b was mailed", "a was mailed"], ["a", "b"])

    def test_the_hold_ends_though_a_semaphore_keeps_the_siblings_out(self, make_app, service, short_hold):
        mail, attempts = mailer(service), itertools.count()

        @entrypoint()
        async def desk(_):
            turn = asyncio.Semaphore(1)

            async def one(to):
                async with turn:
                    return await asyncio.to_thread(mail, to)

            await asyncio.gather(*map(one, "ba" if next(attempts) else "a"))
            return interrupt("Go on?")

        app = make_app(desk)
        [approval] = go_on(app, app.start(1)).approvals

        assert (approval.doubtful, approval.arguments["to"]) == (True, "b")
        assert (app.approve(approval.id, by=OPERATOR).status, mailed(service)) == ("succeeded", ["a", "b"])

    @pytest.mark.parametrize("key", [None, "{to}"])
    def test_a_shrinking_query_after_a_kill(self, db, service, short_hold, key):
        def desk(dies):
            mail = mailer(service, key)

            @entrypoint()
            def newsletter(people):
                for to in [it for it in people if it not in mailed(service)]:
                    if dies and service.count() == 2:
                        die()
                    mail(to)

            return App(newsletter, db, lease=1)

        killed(lambda: desk(True).start(PEOPLE))
        with desk(False) as app:
            run = recovered(app)
            if key is None:
                [approval] = run.approvals
                assert (
                    sorted(sent["arguments"]["to"] for sent in approval.already_sent) == mailed(service) == PEOPLE[:2]
                )
                run = app.approve(approval.id, by=OPERATOR, rest_of_node=True)

        assert (run.status, mailed(service)) == ("succeeded", PEOPLE)

    def test_a_retry_of_the_node_does_not_send_a_new_draft(self, make_app, service, short_hold):
        mail, attempts = mailer(service), itertools.count()

        def reply(state):
            sent = mail("a", draft())
            if not next(attempts):
                raise ConnectionError
            return {"log": [sent]}

        app = make_app(pipeline(reply, retry_policy=RetryPolicy(initial_interval=0.01)))
        run = app.same(app.start({"log": []}).approvals[0].id, by=OPERATOR)

        assert (run.output, service.count()) == ({"log": ["a was mailed"]}, 1)


@pytest.mark.usefixtures("short_hold")
class TestAKeyedCallWithOtherText:
    def test_at_its_own_site_it_gets_the_stored_result(self, make_app, service):
        mail, refund = mailer(service, "{to}"), make_refund(service, approve=True)
        app = make_app(with_attempts(lambda: [mail("a", draft()), refund("A1", 5)]))

        run = app.approve(app.start(1).approvals[0].id)

        assert (run.output, service.count()) == (["a was mailed", {"number": 2}], 2)
        [noted] = [event for event in app.events(run.thread) if event.kind == "effect.reworded"]
        assert noted.data["changed"] == ["text"]

    def test_a_model_is_told_what_was_sent(self, make_app, service):
        mail, refund = mailer(service, "{to}"), make_refund(service, approve=True)

        @tool
        def settle() -> str:
            """Mail, then refund."""
            return f"{mail('a', draft())} {refund('A1', 5)}"

        app = make_app(agent([settle], call("settle")))
        run = app.approve(app.start(HELLO).approvals[0].id)

        assert service.requests()[0]["arguments"]["text"] in tool_messages(run)[0].content

    @pytest.mark.parametrize(
        ("first", "second", "options"),
        [
            (5, 6, {}),
            ("5", "6", {}),
            (Decimal("5.5"), Decimal("6.5"), {}),
            (True, False, {}),
            ("five", "six", {"amount": lambda value: len(value)}),
        ],
    )
    def test_a_changed_number_or_amount_is_a_conflict(self, make_app, service, first, second, options):
        @effect(key="{order}", **options)
        def pay(order: str, value) -> None:
            service.send("pay", current().idempotency_key)

        app = make_app(with_attempts(stop_after(lambda: pay("A1", first)), lambda: pay("A1", second)))

        assert (go_on(app, app.start(1)).error.code, service.count()) == ("key_conflict", 1)

    def test_a_second_call_and_a_call_from_another_site_are_conflicts(self, make_app, service):
        mail = mailer(service, "{to}")

        def twice():
            with pytest.raises(Declined, match="other arguments"):
                [mail("a", draft()) for _ in range(2)]

        app = make_app(with_attempts(stop_after(twice), twice, lambda: mail("a", draft())))

        assert go_on(app, app.start(1)).status == "succeeded"
        assert (app.start(1).error.code, service.count()) == ("key_conflict", 1)


@pytest.mark.usefixtures("short_hold")
class TestArgumentsThatKeepChanging:
    @pytest.mark.parametrize("key", [None, "{to}", "{to}:{text}"])
    def test_the_second_void_fails_the_run(self, make_app, service, key):
        mail = mailer(service, key, approve=True)
        app = make_app(with_attempts(lambda: mail("a", draft())))
        [first] = app.start(1).approvals

        [second] = app.approve(first.id).approvals
        run = app.approve(second.id)

        assert (second.replaces, run.error.code, service.count()) == (first.id, "arguments_keep_changing", 0)
        assert "The 'text' of 'mail' changes" in run.error.message
        assert "@task" in run.error.message

    @pytest.mark.parametrize("key", [None, "{payment.order}"])
    @pytest.mark.parametrize("factory", [uuid.uuid4, lambda: datetime.now(UTC) + timedelta(days=30)])
    def test_a_default_factory_is_named(self, make_app, key, factory):
        class Payment(BaseModel):
            order: str
            ref: str = Field(default_factory=lambda: str(factory()).replace(" ", "T"))

        @effect(key=key, approve=True)
        def pay(payment: Payment) -> None:
            """Pay."""

        app = make_app(agent([pay], call("pay", payment={"order": "A1"})))
        run = app.approve(app.approve(app.start(HELLO).approvals[0].id).approvals[0].id)

        assert ("'payment.ref'" in run.error.message, statuses(run)) == (True, ["abandoned"] * 2)

    def test_one_that_could_be_a_new_turn_of_a_loop_is_not_asked_about_for_ever(self, make_app, service):
        mail, numbers = mailer(service, approve=True), itertools.count()
        app = make_app(with_attempts(lambda: mail(f"user{next(numbers)}")))
        run = app.start(1)
        for _ in range(limits.STRANDED_APPROVALS):
            run = app.approve(run.approvals[0].id)

        assert (run.error.code, service.count()) == ("arguments_keep_changing", 0)

    def test_a_loop_that_changes_its_order_keeps_its_approvals(self, make_app, service):
        refund, attempts = make_refund(service, None, approve=True), itertools.count()

        @entrypoint()
        def desk(amounts):
            shift = next(attempts) % len(amounts)
            return [refund("A1", cents) for cents in amounts[shift:] + amounts[:shift]]

        app = make_app(desk)
        run = app.start([100, 200, 300])
        for _ in range(3):
            run = app.approve(run.approvals[0].id)

        assert (run.status, service.count()) == ("succeeded", 3)

    @pytest.mark.parametrize("key", [None, "{to}"])
    def test_a_rejection_reaches_the_reworded_call(self, make_app, service, key):
        mail = mailer(service, key, approve=True)
        app = make_app(with_attempts(lambda: mail("a", draft())))

        run = app.reject(app.start(1).approvals[0].id, reason="Too curt.")

        assert (run.error.code, "Too curt." in run.error.message, service.count()) == ("rejected", True, 0)


@pytest.mark.parametrize(
    ("first", "again", "is_reworded"),
    [
        ("JPY", "USD", False),
        ("ann@example.com", "bob@example.com", False),
        ("DE89 3704 0044 0532 0130 00", "GB29 NWBK 6016 1331 9268 19", False),
        ("ref-1f3a9c2e", "ref-77b0d1aa", True),
        ("Refund", "Your refund", True),
    ],
)
def test_another_address_or_code_is_no_rewording(make_app, service, first, again, is_reworded):
    mail = mailer(service, key="{to}")
    app = make_app(with_attempts(stop_after(lambda: mail("a", first)), lambda: mail("a", again)))

    run = go_on(app, app.start(1))

    assert (run.error and run.error.code, service.count()) == (None if is_reworded else "key_conflict", 1)


@pytest.mark.parametrize(
    "reference",
    [
        lambda: f"PAY-f{uuid.uuid4().hex[:7]}",
        lambda: f"pay_{uuid.uuid4().hex}",
        lambda: f"AbCDE{secrets.token_urlsafe(16)}",
        lambda: f"{datetime.now(UTC):%Y%m%d%H%M%S%f}",
    ],
    ids=["short hex", "long hex", "token", "stamp"],
)
def test_a_key_that_is_made_up_anew_is_doubtful(make_app, service, short_hold, reference):
    @effect(key="{ref}")
    def pay(ref: str, customer: int) -> None:
        service.send("pay", current().idempotency_key)

    app = make_app(with_attempts(stop_after(lambda: pay(reference(), 7))))

    assert ([it.doubtful for it in go_on(app, app.start(1)).approvals], service.count()) == ([True], 1)


def test_a_doubt_that_has_gone_leaves_the_inbox_when_its_call_is_sent(make_app, service, short_hold):
    mail = mailer(service)
    app = make_app(
        with_attempts(
            stop_after(lambda: mail("a")),
            lambda: mail("b", draft()),
            lambda: (mail("a"), mail("b", draft())) and [it.id for it in other.approvals(status="pending")],
        )
    )
    other = make_app({})
    run = go_on(app, app.start(1))
    assert [it.doubtful for it in run.approvals] == [True]

    # As the outcome of another call in its task would.
    worker_of(app).db.write(lambda tx: waits.mark_woken(tx, run.id))
    worker_of(app).db.write(lambda tx: runs.wake_if_waiting(tx, runs.get(tx, run.id).thread_id, run.id))

    assert ([it.output for it in app.recover()], service.count()) == ([[]], 2)
