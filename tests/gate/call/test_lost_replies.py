"""A lost reply is never a refusal, however the body reports it. The errors are those of real clients."""

import asyncio
import inspect
import json
import os
from functools import partial

import httpx
import psycopg
import pytest
import stripe
from langgraph.func import entrypoint

from counterfoil import App, Declined, Failed, NotSent, effect
from counterfoil.gate.call import delivery
from tests.support import flaky
from tests.support.flaky import BASE_ERRORS, Http, Smtp, serving, with_httpx, with_smtplib, with_stripe

HTTP_CLIENTS = [client for client in BASE_ERRORS if client is not with_smtplib]
LOST = ["hang", "drop", "reset", "cut", 500, 503]


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setattr(delivery, "_FIRST_BACKOFF", 0.001)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def outcomes(sqlite_db):
    """Gives a function that sends `bodies` as one effect, each under a key of its own, and says how each ended."""

    def run(bodies, **options):
        @effect(key="{name}", **options)
        def send(name: str) -> None:
            return {str(key): body for key, body in bodies.items()}[name]()

        with App(entrypoint()(lambda name: send(name)), sqlite_db) as app:
            effects = {name: app.start(str(name)).effects[0] for name in bodies}
        return {name: "not_sent" if it.error.code == "not_sent" else it.status for name, it in effects.items()}

    return run


def calling(client, *ways, raising=None):
    """A body that calls a server of its own. `raising` is what it turns every error into."""

    def body():
        with serving(Smtp if client is with_smtplib else Http, *ways) as server:
            try:
                return asyncio.run(client(server)) if inspect.iscoroutinefunction(client) else client(server)
            except Exception as error:
                if raising is None:
                    raise
                raise raising("It did not work.") from error

    return body


@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_a_clients_base_error_in_declines_covers_only_its_refusals(outcomes, client):
    expected = {**dict.fromkeys([*LOST, "closed"], "unknown"), 400: "failed", 402: "failed"}

    assert outcomes({way: calling(client, way) for way in expected}, declines=BASE_ERRORS[client]) == expected


@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_not_sent_for_every_error_is_believed_only_where_nothing_was_lost(outcomes, client):
    expected = {**dict.fromkeys(LOST, "unknown"), "closed": "not_sent", 429: "not_sent"}

    assert outcomes({way: calling(client, way, raising=NotSent) for way in expected}) == expected


@pytest.mark.parametrize("raising", [Declined, Failed])
def test_so_are_declined_and_failed(outcomes, raising):
    expected = {"hang": "unknown", "drop": "unknown", 502: "unknown", 408: "unknown", "closed": "failed", 402: "failed"}

    assert outcomes({way: calling(with_stripe, way, raising=raising) for way in expected}) == expected


def test_a_success_that_cannot_be_read_is_no_refusal(outcomes):
    clients = [with_stripe, flaky.with_requests, with_httpx, flaky.with_aiohttp]

    found = outcomes({client.__name__: calling(client, "garble", raising=Declined) for client in clients})

    assert list(found.values()) == ["unknown"] * 4


def test_a_mail_servers_5xx_is_a_refusal_but_its_silence_is_not(outcomes):
    expected = dict.fromkeys(["hang", "drop", "reset", "bad goodbye"], "unknown")
    expected |= dict.fromkeys([550, 554, "no such user"], "failed")

    found = outcomes({way: calling(with_smtplib, way) for way in expected}, declines=BASE_ERRORS[with_smtplib])

    assert found == expected


def test_a_mail_is_not_sent_until_its_text_has_left(outcomes):
    expected = {"closed": "not_sent", "drop early": "not_sent", "drop": "unknown", "hang": "unknown"}

    assert outcomes({way: calling(with_smtplib, way, raising=NotSent) for way in expected}) == expected


def test_a_refusal_of_the_clients_own_retry_does_not_settle_its_first_try(outcomes):
    bodies = {
        "stripe": calling(partial(with_stripe, retries=1), "drop", 409, raising=Declined),
        "botocore": calling(partial(flaky.with_botocore, retries=1), "drop", 400, raising=Declined),
    }

    assert outcomes(bodies) == {"stripe": "unknown", "botocore": "unknown"}


@pytest.mark.parametrize("client", [with_httpx, flaky.with_requests, flaky.with_urllib])
def test_one_try_that_may_have_arrived_is_enough(outcomes, client):
    def twice(first, second):
        try:
            calling(client, first)()
        except Exception:
            calling(client, second, raising=NotSent)()

    expected = {("hang", "closed"): "unknown", ("drop", "closed"): "unknown", ("closed", "drop"): "unknown"}
    expected |= {("closed", "hang"): "unknown", ("closed", "closed"): "not_sent"}

    assert outcomes({ways: partial(twice, *ways) for ways in expected}) == expected


class ShopError(Exception):
    pass


def test_a_lost_reply_is_found_wherever_an_error_keeps_it(outcomes):
    def caught():
        with pytest.raises(httpx.HTTPError) as raised:
            calling(with_httpx, "drop")()
        return raised.value

    def hidden():
        try:
            raise caught()
        except httpx.HTTPError:
            raise ShopError from None

    def in_args():
        raise ShopError("No.", caught())

    def in_a_group():
        raise ShopError from ExceptionGroup("Both", [ValueError(), ExceptionGroup("One", [caught()])])

    def in_a_circle():
        error = ShopError()
        error.itself, error.reason = error, caught()
        raise error

    def as_a_response():
        raise ShopError(httpx.Response(504))

    async def cancelled():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            raise ShopError from None

    bodies = {body.__name__: body for body in (hidden, in_args, in_a_group, in_a_circle, as_a_response)}
    bodies["cancelled"] = lambda: asyncio.run(asyncio.wait_for(cancelled(), 0.01))

    assert outcomes(bodies, declines=ShopError) == dict.fromkeys(bodies, "unknown")


def test_what_only_looks_like_a_lost_reply_is_still_a_refusal(outcomes):
    def an_amount():
        raise ShopError(500)

    def a_bad_argument():
        try:
            json.loads("{")
        except ValueError as error:
            raise Declined("That is not JSON.") from error

    def raised_after_the_handler():
        with pytest.raises(httpx.HTTPStatusError):
            calling(with_httpx, 503)()
        raise Declined("This service does nothing when it is busy.")

    bodies = {body.__name__: body for body in (an_amount, a_bad_argument, raised_after_the_handler)}

    assert outcomes(bodies, declines=ShopError) == dict.fromkeys(bodies, "failed")


def test_a_databases_lost_connection_is_no_refusal(outcomes, postgres_db):
    def execute(statement):
        with psycopg.connect(postgres_db) as connection:
            connection.execute(statement)

    expected = {"SELECT pg_terminate_backend(pg_backend_pid())": "unknown", "SELECT 1 / 0": "failed"}

    assert outcomes({it: partial(execute, it) for it in expected}, declines=psycopg.Error) == expected


def test_a_timeout_that_the_caller_is_handling_is_not_the_effects(make_app):
    refund = effect(key=None, name="refund", declines=stripe.StripeError)(calling(with_stripe, 402))

    @entrypoint()
    def desk(_):
        try:
            raise TimeoutError("The cache did not answer.")
        except TimeoutError:
            with pytest.raises(Declined):
                refund()
        return "refused"

    assert make_app(desk).start("A1").output == "refused"


def test_after_a_lost_reply_the_next_request_does_not_pay_again(make_app):
    with serving(Http, "hang", 200) as server:
        refund = effect(key="{order}", name="refund", declines=stripe.StripeError)(lambda order: with_stripe(server))
        app = make_app(entrypoint()(lambda order: refund(order)))

        first, second = app.start("A1"), app.start("A1")

    assert (first.status, second.status, server.taken) == ("waiting", "waiting", 1)
    assert "is no answer" in first.effects[0].error.message


@pytest.mark.parametrize(("way", "status"), [("closed", "unknown"), (429, "unknown"), (402, "failed")])
def test_a_resend_that_is_turned_away_says_nothing_of_the_first_attempt(make_app, way, status):
    ways = iter(["drop"])
    body = lambda order: calling(with_httpx, next(ways, way), raising=Declined)()  # noqa: E731
    refund = effect(key="{order}", name="refund", dedupe_window="1h")(body)

    [found] = make_app(entrypoint()(lambda order: refund(order))).start("A1").effects

    assert (found.status, found.attempts > 1) == (status, True)


@pytest.mark.parametrize(
    ("way", "status"), [*((way, "unknown") for way in ("hang", "closed", 500, 401, 404)), (402, "failed")]
)
def test_a_lookup_that_gets_no_answer_cannot_decline(make_app, way, status):
    lookup = calling(with_stripe, way, raising=Declined)
    refund = effect(key=None, name="refund", lookup=lookup)(calling(with_stripe, "drop"))

    assert make_app(entrypoint()(lambda _: refund())).start("A1").effects[0].status == status
