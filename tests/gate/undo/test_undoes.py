"""Declaring an undo, and calling it directly: which original it gets, and when it is refused or has to wait."""

import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langchain.tools import tool
from langgraph.func import entrypoint
from langgraph.types import interrupt

from counterfoil import Accepted, Applied, Declined, InvalidInput, NeverApplied, NotSeen, Principal, current, effect
from counterfoil.core import faults
from counterfoil.core.action import idempotency_key
from counterfoil.core.values import digest
from tests.support.agents import ALICE, OPERATOR, statuses
from tests.support.effects import make_mail, make_refund
from tests.support.processes import meeting
from tests.support.trips import Trips, live, sent

BOOK, UNBOOK = ("book", "T1"), ("unbook", "T1")


def desk(*effects):
    """A graph that makes the calls that it is given, and returns their results or the codes of their refusals."""
    by_name = {it.__name__: it for it in effects}

    def outcome(name, *args):
        try:
            return interrupt("Go on?") if name == "pause" else by_name[name](*args)
        except Declined as refusal:
            return refusal.code

    return entrypoint()(lambda calls: [outcome(*call) for call in calls])


def once(error):
    calls = itertools.count()

    def then():
        if not next(calls):
            raise error

    return then


class TestDeclaring:
    @pytest.mark.parametrize(
        ("original", "options", "complaint"),
        [
            ({"key": None}, {}, "In place of key=None"),
            ({}, {"key": None}, "In place of key=None"),
            ({}, {"key": "cancel {order}"}, "Give both key='{order}'"),
            ({}, {"name": "refund"}, "they have one name"),
            ({}, {"editable": "cents", "approve": True}, "cannot be `editable`"),
            ({}, {"undoes": print}, "must be an effect"),
        ],
    )
    def test_a_mistake_is_refused(self, service, original, options, complaint):
        with pytest.raises(InvalidInput, match=complaint):

            @effect(**{"key": "{order}", "undoes": make_refund(service, **original), **options})
            def recall(order: str, cents: int): ...

    def test_every_required_parameter_must_be_the_originals(self, service):
        with pytest.raises(InvalidInput, match="'reason' is not one of that effect's"):
            effect(key="{to}", name="recall", undoes=make_mail(service, "{to}"))(lambda to, reason: None)

    def test_an_effect_has_one_undo_and_an_undo_has_none(self, service):
        trips = Trips(service)
        for original, complaint in ((trips.book, "'unbook' already does"), (trips.unbook, "is itself an undo")):
            with pytest.raises(InvalidInput, match=complaint):
                effect(key="{trip}", name="other", undoes=original)(lambda trip: None)

    def test_the_original_may_be_a_tool(self, make_app, service):
        mail = make_mail(service, "{to}")
        recall = effect(key="{to}", name="recall", undoes=tool(mail))(lambda to: None)

        run = make_app(entrypoint()(lambda to: (mail(to), recall(to)))).start("ann")

        assert statuses(run) == ["undone", "committed"]

    def test_a_key_function_that_differs_fails_the_run_before_anything_is_sent(self, make_app, service):
        trips = Trips(service, unbook={"key": lambda trip: f"cancel {trip}"})

        run = make_app(desk(*trips.tools)).start([BOOK, UNBOOK])

        assert ("Give both the same `key`" in run.error.message, statuses(run)) == (True, ["committed"])


class TestKeys:
    def test_an_undo_holds_its_key_until_a_new_original_is_sent(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))

        outputs = [app.start([it]).output[0]["number"] for it in (BOOK, UNBOOK, UNBOOK, BOOK, UNBOOK, UNBOOK)]

        assert (outputs, service.count()) == ([1, 2, 2, 3, 4, 4], 4)

    def test_an_original_that_is_declined_does_not_let_the_undo_go_again(self, make_app, service):
        def refuse_the_second():
            if service.count("book") == 2:
                raise Declined("Sold out.")

        app = make_app(desk(*Trips(service, book={"then": refuse_the_second}).tools))

        assert app.start([BOOK, UNBOOK, BOOK, UNBOOK]).output[1:] == [{"number": 2}, "declined", {"number": 2}]

    def test_idempotency_keys_count_failures_and_undos_from_where_they_began(self, make_app, service):
        app = make_app(desk(*Trips(service, book={"then": once(Declined("Not now."))}).tools))
        app.start([BOOK, BOOK, UNBOOK, BOOK])

        expected = [idempotency_key(digest(ALICE.tenant, "book", "T1"), used) for used in range(3)]
        assert [it["key"] for it in service.requests("book")] == expected

    def test_a_key_that_only_looks_the_same_is_refused_and_one_of_its_own_is_not(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))
        assert app.start([BOOK, ("unbook", "t1")]).output[1] == "undo_mismatch"

        app.approve(app.start([("book", "t1")]).approvals[0].id, by=OPERATOR)
        run = app.start([UNBOOK, ("unbook", "t1")])

        assert (statuses(run), live(service)) == (["committed"] * 2, [])

    def test_nobody_can_call_a_doubtful_call_the_same_as_one_that_was_undone(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))
        app.start([BOOK])
        [doubt] = app.start([("book", "t1")]).approvals
        app.start([UNBOOK])

        with pytest.raises(Exception, match="has been undone"):
            app.same(doubt.id, by=OPERATOR)


class TestWhatItMayUndo:
    def payments(self, service, **options):
        @effect(key="{order}", **options)
        def pay(order: str, amount: Decimal) -> None:
            service.send("pay")

        @effect(key="{order}", undoes=pay)
        def refund(order: str, amount: Decimal) -> None:
            service.send("refund")

        return desk(pay, refund)

    def test_a_partial_refund_is_no_undo_but_an_equal_amount_is(self, make_app, service):
        run = make_app(self.payments(service)).start(
            [("pay", "A", "10.50"), ("refund", "A", "5"), ("refund", "A", "10.5")]
        )

        assert (run.output[1], statuses(run)) == ("undo_mismatch", ["undone", "abandoned", "committed"])
        assert (sent(service), run.waits) == (["pay", "refund"], [])

    def test_what_was_sent_counts_and_not_what_was_asked_for(self, make_app, service):
        app = make_app(self.payments(service, approve=True, editable="amount"))
        [approval] = app.start([("pay", "A", "120"), ("refund", "A", "120"), ("refund", "A", "90")]).approvals

        run = app.approve(approval.id, arguments={"amount": "90"}, by=OPERATOR)

        assert (run.output[1], sent(service)) == ("undo_mismatch", ["pay", "refund"])

    def test_the_originals_authorize_must_pass_for_what_was_sent(self, make_app, service):
        trips = Trips(service, book={"authorize": lambda principal, flight: flight.startswith(principal.id)})
        app, mallory = make_app(desk(*trips.tools)), Principal("mallory")
        app.start([("book", "T1", "alice 1")], by=ALICE)

        assert app.start([UNBOOK, ("unbook", "unknown")], by=mallory).output == ["denied", "denied"]
        assert (app.start([UNBOOK], by=ALICE).output, live(service)) == ([{"number": 2}], [])
        assert app.start([UNBOOK], by=mallory).output == ["denied"]

    def test_with_no_original_only_a_body_that_needs_none_goes_through(self, make_app, service):
        assert make_app(desk(*Trips(service).tools)).start([UNBOOK]).output == ["nothing_to_undo"]
        app = make_app(self.payments(service))

        app.start([("refund", "A", 5), ("refund", "A", 5), ("pay", "A", 7), ("refund", "A", 7)])

        assert sent(service) == ["refund", "pay", "refund"]

    def test_an_erased_original_is_not_undone(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))
        app.start([BOOK], thread="a"), app.erase(thread="a", by=OPERATOR)

        [attempt] = app.start([UNBOOK]).effects

        assert (attempt.status, "erased" in attempt.error.message, live(service)) == ("abandoned", True, ["T1"])

    def test_an_erased_pair_still_counts_for_the_next_key(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))
        app.start([BOOK, UNBOOK], thread="a"), app.erase(thread="a", by=OPERATOR)

        assert (statuses(app.start([BOOK])), live(service)) == (["committed"], ["T1"])

    def test_its_rules_and_lookup_read_the_original(self, make_app, service):
        options = {
            "approve": lambda: current().undoing.arguments["flight"] == "dear",
            "lookup": lambda: Applied(current().undoing.result),
            "then": once(TimeoutError()),
        }
        app = make_app(desk(*Trips(service, unbook=options).tools))

        assert app.start([BOOK, UNBOOK]).output == [{"number": 1}] * 2
        assert app.start([("book", "T1", "dear"), UNBOOK]).status == "waiting"

    def test_an_approval_never_undoes_a_later_original(self, make_app, service):
        app = make_app(desk(*Trips(service, unbook={"approve": True}).tools))
        app.start([BOOK])
        stale, fresh = (app.start([UNBOOK]).approvals[0] for _ in range(2))
        app.approve(fresh.id), app.start([BOOK])

        assert (app.approve(stale.id).output, live(service), service.count()) == ([{"number": 2}], ["T1"], 3)

    def test_nor_does_one_that_was_asked_for_when_there_was_none(self, make_app, service):
        app = make_app(desk(*Trips(service, unbook={"approve": True}).tools))
        [stale] = app.start([UNBOOK]).approvals
        app.start([BOOK])

        assert (app.approve(stale.id).output, live(service)) == (["undo_mismatch"], ["T1"])

    @pytest.mark.parametrize(("refunded", "outcome"), [(7, ["undone", "committed"]), (5, ["committed"] * 2)])
    def test_a_send_from_before_it_was_declared_an_undo_is_not_repeated(self, make_app, service, refunded, outcome):
        def pay(order: str, amount: Decimal) -> None: ...

        def refund(order: str, amount: Decimal) -> None: ...

        before = make_app(desk(*map(effect(key="{order}"), (pay, refund))))
        first = before.start([("pay", "A", 7), ("refund", "A", refunded)])
        app = make_app(self.payments(service))
        app.start([("refund", "A", 7)])

        assert (statuses(app.run(first.id)), service.count()) == (outcome, 0)


class TestReplays:
    def replayed(self, make_app, graph, calls):
        app = make_app(graph)
        return app.answer(app.start(calls).questions[0].id, "yes")

    def test_each_call_gets_what_it_got_before(self, make_app, service):
        other = ("book", "T1", "LH2")
        calls = [UNBOOK, BOOK, other, UNBOOK, other, UNBOOK, BOOK, ("pause",)]

        run = self.replayed(make_app, desk(*Trips(service).tools), calls)

        numbers = [it["number"] if isinstance(it, dict) else it for it in run.output]
        assert (numbers, service.count()) == (["nothing_to_undo", 1, "key_conflict", 2, 3, 4, 5, "yes"], 5)

    def test_calls_that_come_back_with_other_text_keep_their_effects(self, make_app, service):
        trips = Trips(service)

        @entrypoint()
        def order(_):
            calls = trips.book, trips.unbook, trips.book
            receipts = [call("T1", f"As drafted in {uuid.uuid4().hex}, with thanks") for call in calls]
            return interrupt("Go on?") and [receipt["number"] for receipt in receipts]

        run = self.replayed(make_app, order, "go")

        assert (run.output, sent(service), service.count()) == ([1, 2, 3], ["book", "unbook", "book"], 3)


class TestWaitingForEachOther:
    @pytest.mark.parametrize("error", [TimeoutError(), Accepted("ref")], ids=["unknown", "accepted"])
    @pytest.mark.parametrize("outcome", [Applied({"number": 1}), Declined("No.")], ids=["applied", "declined"])
    def test_an_undo_waits_for_an_open_original(self, make_app, service, error, outcome):
        app = make_app(desk(*Trips(service, book={"then": once(error)}).tools))
        [booking], undoing = app.start([BOOK]).effects, app.start([UNBOOK])
        assert (undoing.status, [it.id for it in undoing.waits], service.count()) == ("waiting", [booking.id], 1)

        app.resolve(booking.id, outcome, by=OPERATOR), app.recover()

        assert app.run(undoing.id).output == [{"number": 2} if isinstance(outcome, Applied) else "nothing_to_undo"]

    def test_it_looks_the_original_up(self, make_app, service):
        answers = iter([NotSeen(), Applied({"number": 1})])
        app = make_app(
            desk(*Trips(service, book={"then": once(TimeoutError()), "lookup": lambda: next(answers)}).tools)
        )
        app.cancel(app.start([BOOK]).id)

        assert (app.start([UNBOOK]).status, live(service)) == ("succeeded", [])

    @pytest.mark.parametrize("outcome", [Applied({}), Declined("No.")], ids=["applied", "declined"])
    def test_a_new_original_waits_for_an_open_undo(self, make_app, service, outcome):
        app = make_app(desk(*Trips(service, unbook={"then": once(TimeoutError())}).tools))
        cancellation, booking = app.start([BOOK, UNBOOK]).effects[1], app.start([BOOK])
        assert booking.status == "waiting"

        app.resolve(cancellation.id, outcome, by=OPERATOR)

        assert app.run(booking.id).output == [{"number": 3 if isinstance(outcome, Applied) else 1}]

    def test_it_also_waits_for_an_undo_that_had_no_original(self, make_app, service):
        mail = make_mail(service, "{to}")

        @effect(key="{to}", undoes=mail)
        def recall(to: str) -> None:
            raise TimeoutError

        app = make_app(desk(mail, recall))
        [recalling], mailing = app.start([("recall", "ann")]).effects, app.start([("mail", "ann")])
        assert (mailing.status, service.count()) == ("waiting", 0)

        app.cancel(recalling.run_id), app.resolve(recalling.id, NeverApplied(), by=OPERATOR)

        assert (app.run(mailing.id).status, service.count()) == ("succeeded", 1)

    def race(self, app, *inputs):
        faults.hooks.append(meeting("effect.starting", len(inputs)))
        with ThreadPoolExecutor(len(inputs)) as pool:
            runs = list(pool.map(app.start, inputs))
        app.recover()
        return [app.run(run.id) for run in runs]

    def test_racing_undos_send_one(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))
        app.start([BOOK])

        runs = self.race(app, *[[UNBOOK]] * 4)

        assert ([run.output for run in runs], service.count()) == ([[{"number": 2}]] * 4, 2)

    def test_whoever_wins_a_race_the_ledger_agrees_with_the_service(self, make_app, service):
        app = make_app(desk(*Trips(service).tools))

        runs = self.race(app, *[[BOOK, UNBOOK, BOOK], [UNBOOK, BOOK, UNBOOK]] * 2)

        standing = [it for it in app.effects(by=OPERATOR) if (it.name, it.status) == ("book", "committed")]
        assert all(a != b for a, b in itertools.pairwise(it["what"] for it in service.requests()))
        assert (len(live(service)), len(runs)) == (len(standing), 4)
