"""An accepted effect waits for its callback, its lookup or its deadline, and only a person has it sent again."""

from tests.support.agents import OPERATOR, statuses
from tests.support.bank import BANK, PAID, REFUSED, checkout, make_charge


def test_an_accepted_effect_troubles_nobody_until_its_callback_carries_the_run_on(make_app, service):
    app = make_app(checkout(make_charge(service)))
    run = app.start("A1")

    assert (run.status, statuses(run), run.effects[0].reference) == ("waiting", ["accepted"], "t1")
    assert [(wait.kind, wait.name) for wait in run.waits] == [("accepted_effect", "charge")]
    assert (app.effects(status="unknown", by=OPERATOR), app.recover()) == ([], [])

    assert app.complete("t1", PAID, by=BANK) is None
    run = app.run(run.id)
    assert (run.status, run.output, run.waits, service.count()) == ("succeeded", PAID.result, [], 1)


def test_a_refusal_reaches_the_caller(make_app, service):
    app = make_app(checkout(make_charge(service)))
    run = app.start("A1")

    app.complete("t1", REFUSED, by=BANK)

    run = app.run(run.id)
    assert (run.output, statuses(run), run.effects[0].error.message) == ("no_funds", ["failed"], "No funds.")
