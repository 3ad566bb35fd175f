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
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, interrupt
from pydantic import BaseModel, Field

from counterfoil import App, Applied, Conflict, Declined, Forbidden, InvalidInput, NeverApplied, current, effect
from counterfoil.core import limits
from counterfoil.runtime.sync_app import worker_of
from counterfoil.store.runs import runs
from tests.support.agents import FINANCE, HELLO, OPERATOR, agent, call, pipeline, recovered, statuses, tool_messages
from tests.support.effects import make_refund
from tests.support.processes import die, killed

PEOPLE = [f"user{number}" for number in range(5)]


def draft():
    return f"Dear customer, we are on it. {uuid.uuid4()}"


def mailer(service, key=None, **options):
    @effect(key=key, **options)
    def mail(to: str, text: str = "Hello") -> str:
        service.send("mail", current().idempotency_key, to=to, text=text)
        return f"{to} was mailed"

    return mail


def lost_at_first(texts):
    @effect(key=None)
    def mail(to: str, text: str) -> str:
        texts.append(text)
        if len(texts) == 1:
            raise TimeoutError
        return "sent"

    return mail


def mailed(service):
    return sorted(request["arguments"]["to"] for request in service.requests())


def with_attempts(*attempts):
    """A graph whose node runs the next of these functions each time, and the last from then on."""
    turns = itertools.chain(attempts, itertools.repeat(attempts[-1]))
    return entrypoint()(lambda _: next(turns)())


def stop_after(work):
    return lambda: (work(), interrupt("Go on?"))


def go_on(app, run):
    return app.answer(run.questions[0].id, "yes")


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
class TestAnsweringADoubtfulCall:
    @pytest.fixture
    def waiting(self, make_app, service):
        """Three people were mailed. The node is back with new drafts, for those three and for two more."""

        def begin(people=PEOPLE, **options):
            mail = mailer(service, **options)

            def mail_to(names):
                told = {}
                for to in names:
                    try:
                        told[to] = mail(to, draft())
                    except Declined as refusal:
                        told[to] = refusal.code
                return told

            app = make_app(with_attempts(stop_after(lambda: mail_to(PEOPLE[:3])), lambda: mail_to(people)))
            return app, go_on(app, app.start(1))

        return begin

    @pytest.mark.parametrize("people", [PEOPLE, PEOPLE[::-1]])
    @pytest.mark.parametrize(("rest_of_node", "most"), [(False, 7), (True, 2)])
    def test_true_answers_mail_everyone_once(self, waiting, service, people, rest_of_node, most):
        app, run = waiting(people)
        for _ in range(most):
            for approval in run.approvals:
                likeliest = approval.already_sent[0]
                if likeliest["arguments"]["to"] == approval.arguments["to"]:
                    run = app.same(approval.id, likeliest["id"], by=OPERATOR, rest_of_node=rest_of_node)
                else:
                    run = app.approve(approval.id, by=OPERATOR, rest_of_node=rest_of_node)

        assert (run.output, mailed(service)) == ({to: f"{to} was mailed" for to in people}, PEOPLE)

    def test_new_for_the_rest_does_not_cover_a_call_that_looks_like_one_that_was_sent(self, waiting, service):
        app, run = waiting(PEOPLE[::-1])

        [approval] = app.approve(run.approvals[0].id, by=OPERATOR, rest_of_node=True).approvals

        assert (approval.arguments["to"], approval.doubtful, mailed(service)) == (PEOPLE[2], True, PEOPLE)

    def test_one_rejection_can_cover_the_rest(self, waiting, service):
        app, run = waiting(PEOPLE[3:])

        run = app.reject(run.approvals[0].id, by=OPERATOR, rest_of_node=True)

        assert (run.output, mailed(service)) == (dict.fromkeys(PEOPLE[3:], "rejected"), PEOPLE[:3])
        assert [it.rest_of_node for it in app.approvals()] == [True]

    def test_a_holder_of_the_effects_role_may_answer(self, waiting, service):
        app, run = waiting(PEOPLE[3:4], approve=lambda: False, role="finance")
        with pytest.raises(Forbidden):
            app.approve(run.approvals[0].id)

        assert app.approve(run.approvals[0].id, by=FINANCE).status == "succeeded"

    @pytest.mark.parametrize("effect_id", [None, "0" * 32, 7])
    def test_the_same_as_which(self, waiting, effect_id):
        app, run = waiting()

        with pytest.raises(InvalidInput, match=run.approvals[0].already_sent[0]["id"]):
            app.same(run.approvals[0].id, effect_id, by=OPERATOR)

        assert app.run(run.id) == run

    def test_an_ordinary_approval_is_not_the_same_as_anything(self, make_app, service):
        app = make_app(agent([make_refund(service, approve=True)], call("refund", order="A1", cents=5)))
        run = app.start(HELLO)

        for answer in (app.same, lambda id, by: app.approve(id, by=by, rest_of_node=True)):
            with pytest.raises(InvalidInput, match="not for a doubtful call"):
                answer(run.approvals[0].id, by=OPERATOR)

        assert (app.run(run.id).approvals, service.count()) == (run.approvals, 0)

    def test_nothing_is_the_same_as_an_effect_that_did_not_happen(self, make_app, service):
        @effect(key="{to}")
        def mail(to: str) -> None:
            raise TimeoutError

        app = make_app(entrypoint()(lambda to: mail(to)))
        lost, [approval] = app.start("a").effects[0], app.start("A").approvals
        app.resolve(lost.id, Declined("It bounced."), by=OPERATOR)

        with pytest.raises(Conflict, match="not to have happened"):
            app.same(approval.id, by=OPERATOR)

    def test_nobody_is_asked_about_a_send_that_was_never_applied(self, make_app):
        texts = []
        mail = lost_at_first(texts)
        app = make_app(with_attempts(lambda: mail("a", draft())))

        run = app.resolve(app.start(1).effects[0].id, NeverApplied(), by=OPERATOR)

        assert (run.output, len(set(texts)), statuses(run)) == ("sent", 2, ["failed", "committed"])

    def test_an_unknown_send_is_settled_before_a_call_like_it_is_asked_about(self, make_app):
        texts = []
        mail = lost_at_first(texts)

        graph = StateGraph(dict).add_node("mail", lambda _: {"out": mail("a", draft())})
        graph.add_node("ask", lambda _: interrupt("Go on?") and None).add_edge(START, "mail").add_edge(START, "ask")
        app = make_app(graph.compile())
        run = go_on(app, app.start({}))

        assert (run.approvals, statuses(run)) == ([], ["unknown"])
        run = app.resolve(run.effects[0].id, Applied("found"), by=OPERATOR)

        assert (app.same(run.approvals[0].id, by=OPERATOR).output, len(texts)) == ({"out": "found"}, 1)

    def test_new_holds_against_the_very_send_that_was_shown_beside_it(self, make_app, service):
        mail = mailer(service)
        app = make_app(with_attempts(stop_after(lambda: mail("a", draft())), lambda: mail("a", draft())))

        run = app.approve(go_on(app, app.start(1)).approvals[0].id, by=OPERATOR)

        assert (run.status, mailed(service)) == ("succeeded", ["a", "a"])

    def test_a_call_that_is_being_asked_about_keeps_its_approval_through_a_replay(self, make_app, service, hooks):
        mail, both_asked = mailer(service), threading.Barrier(2)

        @entrypoint()
        def graph(_):
            with ThreadPoolExecutor() as pool:
                sends = [pool.submit(copy_context().run, mail, to, draft()) for to in "ab"]
            return [send.result() for send in sends], interrupt("Go on?")

        app = make_app(graph)
        hooks.append(lambda point: point == "effect.proposed" and both_asked.wait(30))  # Or one could pause the other.
        first, second = go_on(app, app.start(1)).approvals
        hooks.pop()

        assert [it.id for it in app.same(first.id, first.already_sent[0]["id"], by=OPERATOR).approvals] == [second.id]

    def test_a_fork_can_be_given_the_stored_result(self, make_app, service):
        mail = mailer(service)
        app = make_app(pipeline(("send", lambda _: {"log": [mail("a")]})))
        thread = app.start({"log": []}).thread
        [approval] = app.fork(thread, app.history(thread)[1]).approvals

        assert (app.same(approval.id, by=OPERATOR).output, service.count()) == ({"log": ["a was mailed"]}, 1)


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

    # As the outcome of a sibling would.
    worker_of(app).db.write(lambda tx: runs.wake_if_waiting(tx, runs.get(tx, run.id).thread_id, run.id))

    assert ([it.output for it in app.recover()], service.count()) == ([[]], 2)
