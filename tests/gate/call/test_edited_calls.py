"""What becomes of an edited call: its types, its replays, and later calls with its key."""

from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from langchain_core.tools import tool
from langgraph.func import entrypoint
from pydantic import AfterValidator, BaseModel, Field

from counterfoil import Declined, Failed, InvalidInput, NeverApplied, Principal, effect, undo
from tests.gate.call.test_approvals import paid
from tests.gate.call.test_edits import REFUND, editable
from tests.support.agents import ALICE, FINANCE, HELLO, OPERATOR, agent, tool_messages
from tests.support.doubtful import refunding


def edit(app, run, **arguments):
    app.approve(run.approvals[0].id, arguments=arguments, by=FINANCE)
    return app.run(run.id, by=OPERATOR)


def once(service, error):
    def then():
        if service.first_time("error"):
            raise error

    return then


def desk(refund):
    @entrypoint()
    def graph(cents):
        try:
            return refund("A1", cents)["number"]
        except Declined as refusal:
            return refusal.code

    return graph


def test_a_later_call_with_the_old_or_the_new_values_is_a_repeat(make_app, service):
    app = make_app(desk(editable(service)))
    edit(app, app.start(120), cents=90)

    assert ([app.start(cents).output for cents in (120, 90, 70)], paid(service)) == ([1, 1, "key_conflict"], [90])


def test_a_repeat_of_the_old_values_needs_authorize_for_what_was_sent(make_app, service):
    app = make_app(desk(editable(service, authorize=lambda principal, cents: principal == ALICE or cents == 120)))
    edit(app, app.start(120, by=ALICE), cents=90)

    assert app.start(120, by=Principal("mallory")).output == "key_conflict"


def test_a_fork_gets_the_edited_effect_and_its_model_is_told(make_app, service):
    app = make_app(agent([editable(service)], REFUND))
    run = edit(app, app.start(HELLO), cents=90)

    [message] = tool_messages(app.fork(run.thread, app.history(run.thread)[-1]))

    assert ("not repeated" in message.content, "from 120 to 90" in message.content, paid(service)) == (True, True, [90])


def test_a_resend_has_the_new_values_and_the_same_key(make_app, service):
    app = make_app(desk(editable(service, then=once(service, TimeoutError()))))
    [unknown] = edit(app, app.start(120), cents=90).effects

    app.resolve(unknown.id, NeverApplied(), by=OPERATOR)

    assert (paid(service), {it["key"] for it in service.requests()}) == ([90, 90], {unknown.idempotency_key})


def test_a_retry_asks_again_even_where_the_old_values_now_need_no_approval(make_app, service):
    app = make_app(desk(editable(service, then=once(service, Failed("Closed")))))
    run = edit(app, app.start(120), cents=90)

    [again] = make_app(desk(editable(service, approve=lambda: False))).retry(run.id).approvals

    assert (again.arguments["cents"], "changed an earlier request" in again.why, paid(service)) == (120, True, [90])


def test_a_flawed_result_is_checked_again_against_what_was_sent(make_app, service):
    app = make_app(desk(editable(service, verify=lambda result: False)))
    run = edit(app, app.start(120), cents=90)

    assert make_app(desk(editable(service, verify=lambda result, cents: cents == 90))).retry(run.id).output == 1


def test_a_model_is_told_which_values_were_declined(make_app, service):
    app = make_app(agent([editable(service, then=once(service, Declined("No funds.")))], REFUND))

    [message] = tool_messages(edit(app, app.start(HELLO), cents=900))

    assert "No funds. Before refund was sent, an approver changed cents from 120 to 900." in message.content


def test_a_doubtful_call_cannot_be_edited(make_app, service):
    app = make_app(refunding(service, approve=True, role="finance", editable="cents"))
    run = edit(app, app.start({"orders": ["A1", "a1"]}), cents=4)

    assert [(it.doubtful, it.editable) for it in run.approvals] == [(True, ())]
    with pytest.raises(InvalidInput, match="may already have been sent"):
        edit(app, run, cents=3)


def test_an_undo_has_the_values_that_were_sent_and_can_itself_be_edited(make_app, service):
    refund = editable(service)

    @effect(key="{order}", undoes=refund, approve=True, role="finance", editable="note")
    def take_back(order: str, cents: int, note: str = "") -> dict:
        return service.send("take_back", cents=cents, note=note)

    @entrypoint()
    def graph(order):
        refund(order, 120)
        undo()

    app = make_app(graph)
    run = edit(app, app.start("A1"), cents=90)

    edit(app, run, note="Sorry")

    assert service.received("take_back") == [{"cents": 90, "note": "Sorry"}]


class Address(BaseModel):
    city: str
    country: str = "US"
    floor: int | None = None


class TestTypes:
    @pytest.fixture
    def shipping(self, make_app):
        sent = []

        @effect(key=None, approve=True, role="finance", editable=["price", "day", "at", "to", "tags", "tens", "code"])
        def ship(
            price: Decimal,
            day: date,
            at: datetime,
            to: Address,
            tags: set[int],
            untyped,
            tens: Annotated[int, AfterValidator(lambda it: it // 10 * 10)] = 10,
            code: Annotated[str, AfterValidator(lambda it: f"X-{it}")] = "",
        ) -> None:
            sent.append(locals())

        @entrypoint()
        def graph(_):
            ship("10.50", "2030-01-01", "2030-01-01T10:00Z", Address(city="Bonn", country="DE"), {1}, Decimal("1.5"))

        app = make_app(graph)
        run = app.start(1)
        return lambda **arguments: (edit(app, run, **arguments), sent[0])

    def test_the_body_gets_them_as_declared_and_the_others_untouched(self, shipping):
        to, at = Address(city="Köln", country="DE"), datetime(2030, 1, 2, tzinfo=UTC)

        run, sent = shipping(price=Decimal("9.90"), day=date(2030, 1, 2), at=at.isoformat(), to=to, tags=[3, 2])

        assert (str(sent["price"]), sent["day"], sent["at"], sent["to"]) == ("9.90", at.date(), at, to)
        assert (sent["tags"], sent["untyped"], run.effects[0].arguments["price"]) == ({2, 3}, Decimal("1.5"), "9.90")

    def test_a_number_may_be_spelled_as_json_allows_and_an_empty_field_left_out(self, shipping):
        _, sent = shipping(price=9.9, to={"city": "Köln", "country": "DE"})

        assert (sent["price"], sent["to"].city) == (Decimal("9.9"), "Köln")

    @pytest.mark.parametrize(
        ("arguments", "why"),
        [
            ({"to": {"city": "Köln"}}, 'would become .*"US"'),
            ({"to": {"city": "Köln", "country": "DE", "flor": 2}}, "would become"),
            ({"tens": 95}, "would become 90"),
            ({"code": "a"}, "each time"),
        ],
    )
    def test_nothing_is_sent_that_the_editor_did_not_give(self, shipping, arguments, why):
        with pytest.raises(InvalidInput, match=why):
            shipping(**arguments)


@pytest.mark.parametrize("place", ["above the tool", "below the tool", "in an agent that a node makes"])
def test_new_values_have_to_pass_the_tools_own_schema(make_app, service, place):
    class Schema(BaseModel):
        order: str
        cents: int = Field(gt=0)

    def refund(order, cents):
        """Refund an order."""
        return service.send("refund", order=order, cents=cents)

    as_tool, as_effect = tool(args_schema=Schema), effect(key="{order}", approve=True, role="finance", editable="cents")
    made = as_effect(as_tool(refund)) if place == "above the tool" else as_tool(as_effect(refund))

    @entrypoint()
    def making(input):
        return agent([made], REFUND).invoke(input)

    app = make_app(making if place == "in an agent that a node makes" else agent([made], REFUND))
    run = app.start(HELLO)

    with pytest.raises(InvalidInput, match="greater than 0"):
        edit(app, run, cents=-5)
    edit(app, app.run(run.id), cents="90")
    assert paid(service) == [90]
