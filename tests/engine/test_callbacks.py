"""Callbacks that come early, twice, with the wrong words, or from the wrong party."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.func import entrypoint

from counterfoil import (
    Accepted,
    App,
    Applied,
    AsyncApp,
    Conflict,
    Forbidden,
    InvalidInput,
    NeverApplied,
    Principal,
    effect,
)
from counterfoil.core import limits
from counterfoil.store.effects import completions
from tests.store.marked import columns_with
from tests.support.agents import ALICE, OPERATOR, statuses
from tests.support.bank import BANK, PAID, REFUSED, Paid, checkout, make_charge

one_database = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
ENDINGS = pytest.mark.parametrize(
    ("outcome", "output"), [(PAID, PAID.result), (REFUSED, "no_funds")], ids=["yes", "no"]
)
CONTRADICTIONS = pytest.mark.parametrize(
    ("first", "second"), [(PAID, REFUSED), (REFUSED, PAID), (PAID, Applied({"cents": 6}))], ids=["no", "yes", "other"]
)
OTHER_BANK = Principal("bank", tenant="elsewhere", roles={"service"})


@pytest.fixture
def app(make_app, service):
    return make_app(checkout(make_charge(service)))


def conflict(app, *arguments, by=BANK, **options):
    with pytest.raises(Conflict) as refusal:
        app.complete(*arguments, by=by, **options)
    return refusal.value.code


def contradictions(app, run):
    return [event.data for event in app.events(run.thread) if event.kind == "effect.contradicted"]


async def test_an_async_app_without_the_graph_records_it_for_one_that_has(db, app):
    run = app.start("A1")

    async with AsyncApp({}, db) as receiver:
        await receiver.complete("t1", Applied({"cents": 5}), by=BANK)

    assert app.run(run.id).status == "queued"
    assert [it.output for it in app.recover()] == [PAID.result]


@one_database
def test_without_wait_the_run_is_only_queued(app):
    run = app.start("A1")

    app.complete("t1", PAID, by=BANK, wait=False)

    assert (app.run(run.id).status, statuses(app.run(run.id))) == ("queued", ["committed"])


class TestRepeats:
    @ENDINGS
    def test_many_at_once_count_once(self, app, outcome, output):
        run = app.start("A1")
        names = ["t1", run.effects[0].idempotency_key] * 3

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda name: app.complete(name, outcome, by=BANK), names))

        kinds = [event.kind for event in app.events(run.thread)]
        assert (app.run(run.id).output, contradictions(app, run)) == (output, [])
        assert kinds.count("effect.committed") + kinds.count("effect.failed") == 1

    @one_database
    @pytest.mark.parametrize("again", [{"cents": "5", "delivery": 2}, None])
    def test_another_spelling_of_the_result_is_one(self, app, again):
        run = app.start("A1")
        app.complete("t1", PAID, by=BANK)

        app.complete("t1", Applied(again), by=BANK)

        assert contradictions(app, run) == []

    @CONTRADICTIONS
    def test_a_contradiction_changes_nothing_and_is_on_record(self, app, first, second):
        run = app.start("A1")
        app.complete("t1", first, by=BANK)
        [before] = app.run(run.id).effects

        assert conflict(app, "t1", second) == "contradicted"

        [after], [said] = app.run(run.id).effects, contradictions(app, run)
        assert (after.status, after.result, said["effect"], said["by"]) == (
            before.status,
            before.result,
            after.id,
            "bank",
        )

    @one_database
    def test_the_refusal_of_a_first_charge_does_not_end_the_next(self, app):
        [first] = app.start("A1").effects
        app.complete("t1", REFUSED, by=BANK)
        run = app.start("A1")

        for name in ("t1", first.idempotency_key):
            app.complete(name, REFUSED, by=BANK)

        assert statuses(app.run(run.id)) == ["accepted"]


@one_database
class TestAfterAPersonHadItSentAgain:
    @pytest.fixture
    def run(self, app):
        return app.resolve(app.start("A1").effects[0].id, NeverApplied(), by=OPERATOR)

    def test_a_refusal_counts_only_if_it_is_of_the_latest_attempt(self, app, run):
        app.complete("t1", REFUSED, by=BANK)
        assert conflict(app, run.effects[0].idempotency_key, REFUSED) == "ambiguous_reference"
        assert statuses(app.run(run.id)) == ["accepted"]

        app.complete("t2", REFUSED, by=BANK)
        assert app.run(run.id).output == "no_funds"

    def test_two_receipts_do_not_go_unnoticed(self, app, run):
        app.complete("t1", PAID, by=BANK)

        assert (app.run(run.id).output, conflict(app, "t2", PAID)) == (PAID.result, "contradicted")
        app.complete("t1", PAID, by=BANK)


class TestEarly:
    @ENDINGS
    @pytest.mark.parametrize("by_key", [False, True], ids=["reference", "key"])
    def test_one_that_comes_while_the_body_runs_ends_it(self, make_app, service, outcome, output, by_key):
        def call_back(reference):
            for _ in range(2):
                app.complete(service.requests()[0]["key"] if by_key else reference, outcome, by=BANK)

        app = make_app(checkout(make_charge(service, call_back)))
        run = app.start("A1")

        assert (run.output, run.effects[0].reference) == (output, "t1")
        assert conflict(app, "t1", REFUSED if outcome is PAID else PAID) == "contradicted"

    def test_one_that_is_being_kept_as_the_body_ends_is_not_missed(self, postgres_db, service, monkeypatch):
        looked, accepted, keep, accept = threading.Event(), threading.Event(), completions._keep, completions.accept

        def keep_late(*arguments):
            looked.set()
            accepted.wait(0.5)  # In vain, if the two take turns.
            return keep(*arguments)

        def call_back(reference):
            pool.submit(app.complete, reference, PAID, by=BANK)
            assert looked.wait(30)

        monkeypatch.setattr(completions, "_keep", keep_late)
        monkeypatch.setattr(completions, "accept", lambda *it: (accept(*it), accepted.set())[0])
        with ThreadPoolExecutor(1) as pool, App(checkout(make_charge(service, call_back)), postgres_db) as app:
            assert app.start("A1").output == PAID.result

    @one_database
    @CONTRADICTIONS
    def test_of_two_that_contradict_the_first_stands(self, app, first, second):
        app.complete("t1", first, by=BANK)
        assert conflict(app, "t1", second) == "contradicted"

        run = app.start("A1")

        assert (run.output, len(contradictions(app, run))) == (PAID.result if first is PAID else "no_funds", 1)

    def test_one_is_kept_for_an_hour(self, db, app, clock):
        for name in ("t1", "t2", "t3"):
            app.complete(name, Applied({"cents": 5, "note": "marker"}), by=BANK)

        clock.advance("59m")
        app.recover()
        assert app.start("A1").status == "succeeded"
        clock.advance("1m")
        assert app.start("A2").status == "waiting"
        app.recover()
        assert not any("early" in column for column in columns_with(db, "marker"))

    def test_a_tenant_has_only_so_many(self, app, clock, monkeypatch):
        monkeypatch.setattr(limits, "EARLY_COMPLETIONS", 2)
        run = app.start("A1")
        for name in ("x", "y", "y"):
            app.complete(name, PAID, by=BANK)

        assert conflict(app, "z", PAID) == "too_many_completions"

        app.complete("z", PAID, by=OTHER_BANK)
        app.complete("t1", PAID, by=BANK)
        assert app.run(run.id).status == "succeeded"
        clock.advance("1h")
        app.complete("z", PAID, by=BANK)


@one_database
class TestFlawedResults:
    @pytest.mark.parametrize("is_early", [False, True], ids=["in time", "early"])
    @pytest.mark.parametrize(("cents", "why"), [("many", "declared type"), (4, "`verify`")])
    def test_the_charge_stands_and_no_caller_gets_the_result(self, make_app, service, is_early, cents, why):
        app = make_app(checkout(make_charge(service, verify=lambda result: result.cents == 5)))
        run = None if is_early else app.start("A1")
        make_app({}).complete("t1", Applied({"cents": cents}), by=BANK)
        run = app.start("A1") if is_early else app.recover()[0]
        assert (run.error.code, why in run.error.message, statuses(run)) == ("contract", True, ["committed"])

        app.complete("t1", Applied({"cents": cents}), by=BANK)
        app.complete("t1", PAID, by=BANK)

        assert (app.retry(run.id).output, service.count()) == (PAID.result, 1)

    def test_an_operator_overrules_verify(self, make_app, service):
        app = make_app(checkout(make_charge(service, verify=lambda result: False)))
        run = app.start("A1")
        app.complete("t1", PAID, by=BANK)

        app.resolve(run.effects[0].id, PAID, by=OPERATOR)

        assert app.retry(run.id).output == PAID.result


def numbered(name, reference=7):
    @effect(key="{order}", name=name)
    def send(order: str) -> Paid:
        raise Accepted(reference)

    return send


@one_database
class TestClashes:
    @pytest.fixture
    def sends(self):
        return {name: numbered(name) for name in ("charge", "payout")}

    @pytest.fixture
    def app(self, make_app, sends):
        return make_app(entrypoint()(lambda words: sends[words[0]](words[1])))

    def test_the_effect_has_to_be_named_even_once_the_other_has_ended(self, app, sends):
        charge, payout = app.start(["charge", "A1"]), app.start(["payout", "A1"])
        assert conflict(app, 7, PAID) == "ambiguous_reference"

        app.complete("7", PAID, effect="charge", by=BANK)
        assert conflict(app, 7, PAID) == "ambiguous_reference"
        assert [app.run(run.id).status for run in (charge, payout)] == ["succeeded", "waiting"]

        app.complete(7, PAID, effect=sends["payout"], by=BANK)
        assert app.run(payout.id).status == "succeeded"

    def test_two_of_one_name_are_told_apart_by_id(self, app):
        first, second = app.start(["charge", "A1"]), app.start(["charge", "A2"])
        assert conflict(app, 7, PAID, effect="charge") == "ambiguous_reference"

        app.complete(7, PAID, effect=second.effects[0].id, by=BANK)

        assert [app.run(run.id).status for run in (first, second)] == ["waiting", "succeeded"]

    def test_an_early_one_is_kept_for_the_effect_that_it_names(self, app):
        app.complete(7, PAID, effect="payout", by=BANK)

        assert [app.start([name, "A1"]).status for name in ("charge", "payout")] == ["waiting", "succeeded"]


@one_database
class TestRefusals:
    def test_a_requester_cannot_complete_their_own_charge(self, app):
        run = app.start("A1", by=ALICE)

        with pytest.raises(Forbidden, match="'service' or 'operator'"):
            app.complete("t1", PAID, by=ALICE)

        app.complete("t1", REFUSED, by=OPERATOR)
        assert app.run(run.id, by=ALICE).output == "no_funds"

    def test_another_tenant_reaches_nothing_and_learns_nothing(self, app):
        app.complete("t1", PAID, by=OTHER_BANK)
        run = app.start("A1")

        for name in ("t1", run.effects[0].idempotency_key):
            app.complete(name, PAID, by=OTHER_BANK)

        assert statuses(app.run(run.id)) == ["accepted"]

    def test_bad_input_is_named_and_changes_nothing(self, app):
        run = app.start("A1")
        for reference, outcome, options, words in [
            ("t1", NeverApplied(), {}, "Applied.result. or Declined"),
            ("t1", PAID.result, {}, "Applied.result. or Declined"),
            ("t1", Applied("x" * limits.VALUE_BYTES * 2), {}, "The result"),
            ("t1", PAID, {"effect": print}, "`effect` must be"),
            *((bad, PAID, {}, "A reference must be") for bad in (None, "", "t1\0", "t" * 201)),
        ]:
            with pytest.raises(InvalidInput, match=words):
                app.complete(reference, outcome, by=BANK, **options)

        assert app.run(run.id) == run

    def test_a_uuid_is_its_text(self, make_app):
        app = make_app(checkout(numbered("charge", reference := uuid.uuid4())))
        run = app.start("A1")

        app.complete(str(reference), PAID, by=BANK)

        assert app.run(run.id).output == PAID.result
