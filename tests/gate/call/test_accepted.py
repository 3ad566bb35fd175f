"""An accepted effect waits for its callback, its lookup or its deadline, and only a person has it sent again."""

import asyncio
import threading
from datetime import timedelta

import pytest
import tenacity
from langgraph.func import entrypoint, task
from langgraph.types import RetryPolicy

from counterfoil import Accepted, App, Applied, Conflict, Declined, NeverApplied, NotSeen, NotSent, current, effect
from tests.support.agents import HELLO, OPERATOR, agent, call, pipeline, recovered, statuses, tool_messages
from tests.support.bank import BANK, PAID, REFUSED, Paid, begin, checkout, make_charge
from tests.support.processes import killed
from tests.support.service import eventually

one_database = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def later(app, clock, run, by):
    clock.advance(by)
    app.recover()
    return app.run(run.id)


def test_an_accepted_effect_troubles_nobody_until_its_callback_carries_the_run_on(make_app, service):
    app = make_app(checkout(make_charge(service)))
    run = app.start("A1")

    [wait], [charge] = run.waits, run.effects
    assert (run.status, charge.status, charge.reference, charge.error) == ("waiting", "accepted", "t1", None)
    assert (wait.id, wait.kind, wait.name) == (charge.id, "accepted_effect", "charge")
    assert wait.until == charge.updated_at + timedelta(days=2)
    assert (app.effects(status="unknown", by=OPERATOR), app.recover()) == ([], [])

    assert app.complete("t1", PAID, by=BANK) is None
    run = app.run(run.id)
    assert (run.status, run.output, run.waits, service.count()) == ("succeeded", PAID.result, [], 1)
    events = [event for event in app.events(run.thread) if event.kind.startswith("effect.")]
    assert [it.kind.removeprefix("effect.") for it in events] == ["proposed", "started", "accepted", "committed"]
    assert (events[-1].data["evidence"], events[-1].data["by"]) == ("callback", "bank")


@one_database
@pytest.mark.parametrize(("outcome", "told"), [(PAID, ("success", "cents=5")), (REFUSED, ("error", "No funds."))])
def test_a_model_hears_only_of_the_outcome(make_app, service, outcome, told):
    app = make_app(agent([make_charge(service)], call("charge", order="A1")))
    run = app.start(HELLO)
    assert tool_messages(run) == []

    app.complete("t1", outcome, by=BANK)

    assert [(it.status, it.content) for it in tool_messages(app.run(run.id))] == [told]


class TestDeadline:
    def test_it_is_unknown_afterwards_and_a_late_callback_still_ends_it(self, make_app, service, clock):
        app = make_app(checkout(make_charge(service)))
        run = later(app, clock, app.start("A1"), "47h")
        assert statuses(run) == ["accepted"]

        run = later(app, clock, run, "1h")
        assert (app.effects(status="unknown", by=OPERATOR), run.waits[0].kind) == (run.effects, "effect")
        assert "did not finish in time" in run.effects[0].error.message

        app.complete("t1", PAID, by=BANK)
        assert (app.run(run.id).output, service.count()) == (PAID.result, 1)

    @one_database
    def test_a_process_without_the_code_lets_it_pass_too(self, make_app, service, clock):
        run = make_app(checkout(make_charge(service))).start("A1")

        assert statuses(later(make_app({}), clock, run, "2d")) == ["unknown"]

    @one_database
    @pytest.mark.parametrize("answer", [NotSeen(), Accepted("t1", within="9d")], ids=lambda it: type(it).__name__)
    def test_no_lookup_extends_it(self, make_app, service, clock, answer):
        asked = []
        app = make_app(checkout(make_charge(service, lookup=lambda: asked.append(1) or answer)))
        first = app.start("A1")

        run = later(app, clock, first, "47h")
        assert (statuses(run), run.waits, len(asked)) == (["accepted"], first.waits, 1)
        assert statuses(later(app, clock, run, "1h")) == statuses(later(app, clock, run, "1h")) == ["unknown"]
        assert len(asked) == 3


class TestLookup:
    @pytest.mark.parametrize(("answer", "output"), [(PAID, PAID.result), (REFUSED, "no_funds")])
    def test_it_makes_up_for_a_lost_callback(self, make_app, service, clock, answer, output):
        answers = {"t1": [answer, NotSeen()]}
        app = make_app(checkout(make_charge(service, lookup=lambda: answers[current().reference].pop())))

        run = later(app, clock, app.start("A1"), "2s")
        assert statuses(run) == ["accepted"]
        assert (later(app, clock, run, "5s").output, service.count()) == (output, 1)

    @one_database
    def test_it_is_reached_in_an_effect_that_its_node_makes(self, make_app, service, clock):
        answers = [NotSeen()]

        @entrypoint()
        def order(name):
            return make_charge(service, lookup=lambda: answers[-1])(name)

        app = make_app(order)
        run = app.start("A1")
        answers.append(PAID)

        assert (later(app, clock, run, "1m").output, service.count()) == (PAID.result, 1)

    def test_it_can_say_that_a_request_whose_reply_was_lost_is_accepted(self, make_app, service, clock):
        def time_out(reference):
            raise TimeoutError

        def lookup():
            raise Accepted("t1", within="1h")

        app = make_app(checkout(make_charge(service, time_out, lookup=lookup, dedupe_window="24h")))
        run = app.start("A1")
        assert (statuses(run), run.effects[0].reference) == (["accepted"], "t1")

        app.complete("t1", PAID, by=BANK)
        assert (app.run(run.id).output, service.count()) == (PAID.result, 1)


EAGER = {
    "window": {"dedupe_window": "30d"},
    "never applied": {"lookup": lambda: NeverApplied()},
    "settled": {"lookup": lambda: NotSeen(), "settle": "1s"},
}


class TestResending:
    @one_database
    @pytest.mark.parametrize("options", EAGER.values(), ids=EAGER)
    def test_nothing_but_a_person_causes_it(self, make_app, service, clock, options):
        app = make_app(checkout(make_charge(service, **options)))
        run = app.start("A1")
        for step in ("1h", "2d", "1h"):
            run = later(app, clock, run, step)
        assert (statuses(run), service.count()) == (["unknown"], 1)

        run = app.resolve(run.effects[0].id, NeverApplied(), by=OPERATOR)
        assert (statuses(run), service.count()) == (["accepted"], 2)
        assert run.waits[0].until - clock.now() > timedelta(hours=47)

        for step in ("1h", "2d", "1h"):
            run = later(app, clock, run, step)
        assert (statuses(run), service.count()) == (["unknown"], 2)

    @one_database
    def test_a_lookup_does_not_free_the_key_of_a_run_that_has_ended(self, make_app, service, clock):
        app = make_app(checkout(make_charge(service, **EAGER["never applied"])))
        later(app, clock, app.cancel(app.start("A1").id), "3d")

        assert (statuses(app.start("A1")), service.count()) == (["unknown"], 1)

    @one_database
    def test_the_resend_that_a_person_asked_for_is_tried_until_it_leaves(self, make_app, service):
        endings = [Accepted("t2"), NotSent(), Accepted("t1")]

        @effect(key="{order}")
        def charge(order: str):
            raise endings.pop()

        app = make_app(checkout(charge))
        [charged] = app.resolve(app.start("A1").effects[0].id, NeverApplied(), by=OPERATOR).effects

        assert (charged.status, charged.reference, charged.attempts) == ("accepted", "t2", 3)

    def test_an_attempt_that_overran_its_timeout_is_accepted_late(self, make_app, service, clock):
        released = threading.Event()
        charge = make_charge(service, lambda _: released.wait(30), timeout=0.05, dedupe_window="30d")
        app = make_app(checkout(charge))
        run = app.start("A1")
        assert statuses(run) == ["unknown"]

        released.set()
        eventually(lambda: statuses(app.run(run.id)) == ["accepted"])

        assert (statuses(later(app, clock, run, "3d")), service.count()) == (["unknown"], 1)

    @pytest.mark.parametrize("point", ["effect.sent", "effect.accepted", "effect.completed"])
    def test_a_kill_loses_neither_the_charge_nor_its_callback(self, db, make_app, service, point):
        def call_back(app):
            app.complete(service.requests()[0]["key"], PAID, by=BANK)

        def work():
            with App(checkout(make_charge(service)), db, lease=0.5) as app:
                app.start("A1")
                call_back(app)

        killed(work, point)
        app = make_app(checkout(make_charge(service)))
        if point != "effect.completed":
            call_back(app)

        assert (recovered(app).output, service.count()) == (PAID.result, 1)


class TestOtherRuns:
    def test_one_that_asks_for_the_same_key_waits_for_the_same_callback(self, make_app, service):
        app = make_app(checkout(make_charge(service)))
        runs = [app.start("A1"), app.start("A1")]
        assert [run.status for run in runs] == ["waiting"] * 2

        app.complete("t1", PAID, by=BANK)

        assert ([app.run(run.id).output for run in runs], service.count()) == ([PAID.result] * 2, 1)

    @one_database
    def test_a_refusal_frees_the_key_for_one_that_was_waiting(self, make_app, service):
        app = make_app(checkout(make_charge(service)))
        first, second = app.start("A1"), app.start("A1")

        app.complete("t1", REFUSED, by=BANK)
        app.complete("t2", PAID, by=BANK)

        assert (app.run(first.id).output, app.run(second.id).output) == ("no_funds", PAID.result)
        assert len({request["key"] for request in service.requests()}) == 2

    def test_a_cancelled_run_leaves_its_charge_to_be_completed(self, make_app, service):
        app = make_app(checkout(make_charge(service)))
        run = app.cancel(app.start("A1").id)
        assert statuses(run) == ["accepted"]
        with pytest.raises(Conflict, match=run.effects[0].id):
            app.erase(thread=run.thread, by=OPERATOR)

        app.complete("t1", PAID, by=BANK)

        assert (app.run(run.id).status, app.start("A1").output, service.count()) == ("cancelled", PAID.result, 1)

    @one_database
    def test_the_model_of_a_superseding_run_is_told_not_to_repeat_it(self, make_app, service):
        app = make_app(agent([make_charge(service)], call("charge", order="A1")))
        [told] = tool_messages(app.start(HELLO, thread=app.start(HELLO).thread, supersede=True))

        assert (told.status, told.content.endswith("will finish later. Do not repeat it.")) == ("success", True)


def accept(service, order):
    raise Accepted(begin(service, order), within="2d")


RULES = {
    "default": {},
    "all but": {"retry": tenacity.retry_if_not_exception_type(Declined)},
    "anything": {"retry": tenacity.retry_if_exception_type(BaseException), "retry_error_callback": lambda _: None},
}


async def in_task_group(service, order):
    async def send():
        await asyncio.to_thread(accept, service, order)

    async def fail_to_stop():
        try:
            await asyncio.Event().wait()
        finally:
            raise Declined("Never mind.")

    async with asyncio.TaskGroup() as group:
        group.create_task(fail_to_stop())
        group.create_task(send())


async def in_gather(service, order):
    await asyncio.gather(asyncio.to_thread(accept, service, order), asyncio.sleep(0))


async def hidden_by_a_refusal(service, order):
    try:
        accept(service, order)
    except BaseException:
        raise Declined("Something went wrong.") from None


async def hidden_by_the_timeout(service, order):
    try:
        accept(service, order)
    finally:
        await asyncio.Event().wait()


async def returned(service, order):
    return Accepted(begin(service, order))


async def in_a_retry_loop(service, order):
    async for attempt in tenacity.AsyncRetrying(stop=tenacity.stop_after_attempt(3), **RULES["all but"]):
        with attempt:
            await in_task_group(service, order)


@one_database
class TestHowItIsRaised:
    def assert_accepted_once(self, app, service, input="A1"):
        run = app.start(input)
        assert (run.status, statuses(run), service.count()) == ("waiting", ["accepted"], 1)
        app.complete("t1", PAID, by=BANK)
        assert (app.run(run.id).status, service.count()) == ("succeeded", 1)

    @pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
    @pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
    def test_tenacity_does_not_send_it_again(self, make_app, service, rule, is_async):
        def charge(order: str) -> Paid:
            """Charge."""
            accept(service, order)

        async def acharge(order: str) -> Paid:
            """Charge."""
            accept(service, order)

        retrying = tenacity.retry(stop=tenacity.stop_after_attempt(3), **rule)
        tool = effect(key="{order}")(retrying(acharge if is_async else charge))

        self.assert_accepted_once(make_app(agent([tool], call(tool.__name__, order="A1"))), service, HELLO)

    def test_tenacity_still_retries_other_errors(self, make_app, service):
        @effect(key="{order}")
        @tenacity.retry(retry=tenacity.retry_if_exception_type(ConnectionRefusedError))
        def charge(order: str) -> Paid:
            if service.first_time("connect"):
                raise ConnectionRefusedError
            accept(service, order)

        self.assert_accepted_once(make_app(checkout(charge)), service)

    @pytest.mark.parametrize(
        "body", [in_task_group, in_gather, hidden_by_a_refusal, hidden_by_the_timeout, returned, in_a_retry_loop]
    )
    def test_it_is_found_in_an_async_body(self, make_app, service, body):
        @effect(key="{order}", timeout=0.1 if body is hidden_by_the_timeout else None)
        async def charge(order: str) -> Paid:
            """Charge."""
            return await body(service, order)

        app = make_app(agent([charge], call("charge", order="A1")))
        run = app.start(HELLO)
        eventually(lambda: statuses(app.run(run.id)) == ["accepted"], 5)
        app.complete("t1", PAID, by=BANK)

        assert (app.run(run.id).status, service.count()) == ("succeeded", 1)

    def test_a_keyless_one_in_a_task_under_a_retry_policy(self, make_app, service):
        charge = make_charge(service, key=None)
        pay = task(lambda order: charge(order), name="pay", retry_policy=RetryPolicy(retry_on=lambda _: True))

        self.assert_accepted_once(make_app(entrypoint()(lambda order: pay(order).result())), service)

    @pytest.mark.parametrize(
        ("raised", "why"),
        [
            (Accepted(None), "Its reference must be text"),
            (Accepted("t1", within="soon"), "`within` must be a positive duration"),
            (BaseExceptionGroup("", [Accepted("t1"), Accepted("t2")]), "several references"),
        ],
    )
    def test_a_bad_one_is_unknown_and_not_sent_again(self, make_app, service, clock, raised, why):
        def fail(reference):
            raise raised

        app = make_app(checkout(make_charge(service, fail, dedupe_window="24h", lookup=lambda: NeverApplied())))
        [charge] = later(app, clock, app.start("A1"), "1h").effects

        assert (charge.status, why in charge.error.message, service.count()) == ("unknown", True, 1)
        app.complete(charge.idempotency_key, Applied({"cents": 5}), by=BANK)
        assert app.run(charge.run_id).output == PAID.result

    def test_outside_an_effect_it_fails_the_run_and_says_why(self, make_app):
        def node(state):
            raise Accepted("t1")

        run = make_app(pipeline(node)).start({"log": []})

        assert (run.status, "in the body of an @effect" in run.error.message) == ("failed", True)
