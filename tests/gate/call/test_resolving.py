"""A resolution speaks of one attempt, so one that comes twice or late cannot cause another send."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from counterfoil import App, Applied, Conflict, Declined, InvalidInput, NeverApplied
from tests.keeping.whole import back_up, restore
from tests.support.agents import HELLO, OPERATOR, agent, call, statuses
from tests.support.effects import make_refund

OUTCOMES = [Applied({"number": 1}), NeverApplied(), Declined("No.")]


def time_out():
    raise TimeoutError


@pytest.fixture
def app(make_app, service):
    """No send of its refund is ever answered."""
    return make_app(agent([make_refund(service, then=time_out)], call("refund", order="A1", cents=5)))


@pytest.mark.parametrize("outcome", OUTCOMES, ids=lambda it: type(it).__name__)
def test_a_resolution_of_an_earlier_attempt_is_a_conflict(app, service, outcome):
    [shown] = app.start(HELLO).effects
    run = app.resolve(shown.id, NeverApplied(), attempt=shown.attempts, by=OPERATOR)
    assert (statuses(run), run.effects[0].attempts) == (["unknown"], 2)

    with pytest.raises(Conflict, match="attempt 2") as refusal:
        app.resolve(shown.id, outcome, attempt=shown.attempts, by=OPERATOR)

    assert (refusal.value.code, app.run(run.id).effects, service.count()) == ("stale_attempt", run.effects, 2)
    app.resolve(shown.id, outcome, attempt=2, by=OPERATOR)
    assert service.count() == 2 + isinstance(outcome, NeverApplied)


@pytest.mark.parametrize("outcome", OUTCOMES[1:], ids=lambda it: type(it).__name__)
@pytest.mark.parametrize("first", [{}, {"attempt": 1}], ids=["bare", "named"])
def test_only_the_first_resolution_may_say_that_nothing_happened_without_naming_the_attempt(
    app, service, first, outcome
):
    [shown] = app.start(HELLO).effects
    app.resolve(shown.id, NeverApplied(), by=OPERATOR, **first)

    with pytest.raises(Conflict, match="attempt 2") as refusal:
        app.resolve(shown.id, outcome, by=OPERATOR)

    assert (refusal.value.code, service.count()) == ("stale_attempt", 2)
    assert app.resolve(shown.id, Applied({"number": 2}), by=OPERATOR).status == "succeeded"


def test_a_resend_that_a_lookup_caused_does_not_count_as_a_resolution(make_app, service):
    def lookup():
        return NeverApplied() if service.first_time("lookup") else None

    app = make_app(agent([make_refund(service, then=time_out, lookup=lookup)], call("refund", order="A1", cents=5)))
    [shown] = app.start(HELLO).effects
    assert shown.attempts == 2

    with pytest.raises(Conflict, match="attempt 2"):
        app.resolve(shown.id, NeverApplied(), attempt=1, by=OPERATOR)
    assert app.resolve(shown.id, Declined("No."), by=OPERATOR).status == "succeeded"


@pytest.mark.parametrize("named", [{}, {"attempt": 1}], ids=["bare", "named"])
def test_of_many_operators_who_ask_for_a_resend_one_gets_it(app, service, named):
    [shown] = app.start(HELLO).effects

    with ThreadPoolExecutor(3) as pool:
        asked = [pool.submit(app.resolve, shown.id, NeverApplied(), by=OPERATOR, **named) for _ in range(8)]

    assert sorted(type(it.exception()).__name__ for it in asked) == ["Conflict"] * 7 + ["NoneType"]
    assert service.count() == 2


def test_an_attempt_is_a_whole_number(app, service):
    [shown] = app.start(HELLO).effects
    for wrong in ("1", 1.0, True, shown):
        with pytest.raises(InvalidInput, match=r"effect\.attempts"):
            app.resolve(shown.id, NeverApplied(), attempt=wrong, by=OPERATOR)

    assert service.count() == 1


def test_an_attempt_that_a_restore_presumed_does_not_share_its_number_with_a_real_one(db, tmp_path, service):
    graph = agent([make_refund(service, then=time_out, approve=True)], call("refund", order="A1", cents=5))
    with App(graph, db) as app:
        run = app.start(HELLO)
    restore(back_up(db, tmp_path / "backup"), restored := f"sqlite:///{tmp_path / 'restored.db'}")
    with App(graph, restored) as app:
        [shown] = app.run(run.id).effects
        [approval] = app.resolve(shown.id, NeverApplied(), attempt=shown.attempts, by=OPERATOR).approvals
        assert statuses(app.approve(approval.id)) == ["unknown"]

        with pytest.raises(Conflict, match="attempt 2"):
            app.resolve(shown.id, NeverApplied(), attempt=shown.attempts, by=OPERATOR)

        told = [it.data["attempt"] for it in app.events(run.thread) if it.kind == "effect.unknown"]
    assert (told, service.count()) == ([1, 2], 1)
