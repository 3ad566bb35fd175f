"""The gate: what it takes, what it says, and what it records."""

import json
import pickle
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, model_validator

from counterfoil import CommaList, ContractError, Flaw, Outcome, contract, quoted
from counterfoil.testing import Reply
from tests.contracts import tickets
from tests.contracts.tickets import FORGED, GOOD, TEXT, policy, ticket
from tests.support.providers import chat_anthropic, chat_openai

POLICY = policy()


def gate(data, input=TEXT):
    return ticket.gate(data, input=input, policy=POLICY)


def of(model, *checks):
    declared = contract(name="plain", checks=checks)(lambda _: model)
    return lambda data, input=None: declared.gate(data, input=input, policy=POLICY)


def found(verdict):
    return [(flaw.path, flaw.code) for flaw in verdict.errors]


@pytest.mark.parametrize(
    "data",
    [
        GOOD,
        json.dumps(GOOD),
        json.dumps(GOOD).encode(),
        ticket.model(policy(most=9))(**GOOD),
        AIMessage(f"```json\n{json.dumps(GOOD)}\n```"),
        AIMessage([{"type": "thinking", "thinking": "Hmm"}, {"type": "text", "text": json.dumps(GOOD)}]),
        AIMessage("Here", tool_calls=[{"name": "Ticket", "args": GOOD, "id": "1"}]),
        ToolMessage(json.dumps(GOOD), tool_call_id="1"),
    ],
)
def test_what_passes(data):
    verdict = gate(data)

    assert verdict
    assert (verdict.outcome, verdict.errors, verdict.feedback) == (Outcome.PASSED, (), "")
    assert verdict.value is verdict.require()
    assert verdict.value == ticket.model(POLICY)(**GOOD)
    assert (verdict.policy_hash, verdict.schema_hash) == (POLICY.hash, ticket.schema_hash(POLICY))


def test_every_error_is_given_with_its_path():
    verdict = gate({"urgency": 8, "tags": ["a", 2]})

    assert not verdict
    assert (verdict.outcome, verdict.value) == ("invalid", None)
    assert found(verdict) == [("urgency", "less_than_equal"), ("tags.1", "string_type"), ("evidence", "missing")]
    with pytest.raises(ContractError, match=r"tags\.1: .*; evidence: Field required") as caught:
        verdict.require()
    assert pickle.loads(pickle.dumps(caught.value)).verdict == verdict


@pytest.mark.parametrize(
    "data", [None, 3, "", "{", "[]", "\ud800", b"\xff", [GOOD], object(), {1: 2}, {"tags": "[a"}, AIMessage("")]
)
def test_bad_data_never_raises(data):
    assert gate(data).outcome == "invalid"


def test_one_contract_takes_three_providers_spellings_and_refuses_abc(provider):
    evidence, tags = GOOD["evidence"], ["a", "b"]
    for chat, data in (
        (chat_openai(provider.url), {"urgency": "3", "tags": tags, "evidence": evidence}),
        (chat_anthropic(provider.url), {"urgency": 3, "tags": "a,b", "evidence": evidence}),
        (chat_openai(provider.url, "local"), {"priority": 3, "tags": '["a", "b"]', "evidence": evidence}),
    ):
        provider.script(Reply(data=data), Reply(data={**data, "urgency": "abc"}))
        bound = chat.bind_tools([ticket.model(POLICY)])

        assert gate(bound.invoke(TEXT)).value.model_dump() == {"urgency": 3, "tags": tags, "evidence": evidence}
        assert found(gate(bound.invoke(TEXT))) == [("urgency", "int_parsing")]


class Line(BaseModel):
    cents: int = Field(gt=0, alias="amountCents")


class Order(BaseModel):
    lines: list[Line]
    numbers: CommaList[int] = []


def test_an_instance_is_validated_again_wherever_it_stands():
    line, check = Line(amountCents=5), of(Order)
    order = Order(lines=[line], numbers="1, 2,")
    assert check(order).value == order == check(order.model_dump()).value
    assert order.numbers == [1, 2]

    line.cents = -5

    assert [len(check(data).errors) for data in (order, {"lines": [line]})] == [1, 1]


def test_a_strict_model_reads_a_call_as_json():
    class Due(BaseModel):
        model_config = ConfigDict(strict=True)
        day: date

    reply = AIMessage("", tool_calls=[{"name": "Due", "args": {"day": "2026-01-02"}, "id": "1"}])

    assert of(Due)(reply).value == of(Due)(Due(day=date(2026, 1, 2))).value == Due(day=date(2026, 1, 2))


@pytest.mark.parametrize(
    ("parts", "outcome"),
    [
        ({"response_metadata": {"finish_reason": "MAX_TOKENS"}}, "cut_off"),
        ({"response_metadata": {"finish_reason": "SAFETY"}}, "refused"),
        ({"response_metadata": {"done_reason": "length"}}, "cut_off"),
        ({"response_metadata": {"incomplete_details": {"reason": "max_output_tokens"}}}, "cut_off"),
        ({"additional_kwargs": {"refusal": "No."}}, "refused"),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "refused"),
        ({"additional_kwargs": {"refusal": None}, "response_metadata": {"finish_reason": "stop"}}, "passed"),
    ],
)
def test_how_a_reply_ended(parts, outcome):
    assert gate(AIMessage(**{"content": json.dumps(GOOD), **parts})).outcome == outcome


class Tree(BaseModel):
    child: "Tree | None" = None


class Loose(BaseModel):
    child: Any = None


class Extras(BaseModel, extra="allow"):
    pass


def nested(depth):
    return {"child": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("model", [Tree, Loose, Extras, RootModel[dict]])
def test_deep_data_is_refused(model):
    check, loop = of(model), {}
    loop["child"] = loop

    assert check(nested(60))
    assert check(json.dumps(nested(60)))
    for data in nested(70), json.dumps(nested(70)), loop:
        assert found(check(data)) == [("", "too_deep")]
    assert found(check('{"child":' * 100_000)) == [("", "json_invalid")]


def test_large_data_is_refused_before_it_is_validated():
    text = "x" * 9_000_000
    large = {**GOOD, "tags": [text]}
    bomb = [[[["x"] * 1000] * 1000] * 1000]
    for data in json.dumps(large), json.dumps(large).encode(), AIMessage(text):
        assert found(gate(data)) == [("", "too_large")]
    assert found(of(Loose)({"child": text})) == found(of(Loose)({"child": bomb})) == [("", "too_large")]
    assert found(gate(large)) == [("tags.0", "string_too_long")]
    assert found(gate({**GOOD, "tags": ["x"] * 1_000_001})) == [("tags", "too_long")]
    assert found(gate({**GOOD, "tags": [0] * 10_001})) == [("", "too_many_errors")]


class Cat(BaseModel, str_strip_whitespace=True):
    type: Literal["cat"]
    name: str = Field(max_length=3)
    default: tuple[int, str] = (1, "a")

    @model_validator(mode="after")
    def shout(self):
        self.name = self.name.upper()
        return self


class Dog(BaseModel, extra="forbid"):
    type: Literal["dog"]
    weights: dict[str, Decimal]
    born: date | None = None


class Pets(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="type")]]
    best: Cat | None = None


class Short(BaseModel, str_max_length=2):
    name: str


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (Pets, {"pets": [{"type": "cat", "name": " tom "}, {"type": "dog", "weights": {"a": "1.5"}}]}),
        (Pets, {"pets": [], "best": {"type": "cat", "name": "a", "default": ["2", "b"]}}),
        (Pets, {"pets": [{"type": "cat", "name": "felix"}, {"type": "dog", "born": "x", "tail": 1}, {"type": "eel"}]}),
        (Short, {"name": "abc"}),
    ],
)
def test_the_limits_change_nothing_else_about_a_model(model, data):
    verdict = of(model)(data)
    try:
        expected = model.model_validate(data), []
    except ValidationError as error:
        expected = None, [(".".join(map(str, each["loc"])), each["type"]) for each in error.errors()]

    assert (verdict.value, found(verdict)) == expected


class Claim(BaseModel):
    evidence: str | None


class Report(BaseModel):
    claims: list[Claim]


@pytest.mark.parametrize(
    ("evidence", "input", "passes"),
    [
        ("on fire. Please  send", TEXT, True),
        (None, TEXT, True),
        ("on fire", {"subject": "Help", "body": [TEXT]}, True),
        ("on fire", [{"role": "user", "content": [{"type": "text", "text": TEXT}]}], True),
        ("on fire", [HumanMessage(TEXT), AIMessage("No")], True),
        ("on fire", [("user", TEXT), ("ai", "No")], True),
        ("On Fire", TEXT, False),
        (" ", TEXT, False),
        ("on fire", None, False),
        ("on fire", ["on", "fire"], False),
        ("on fire", [HumanMessage("Hi"), AIMessage(TEXT), ToolMessage(TEXT, tool_call_id="1")], False),
        ("on fire", [("user", "Hi"), ("assistant", TEXT), {"role": "system", "content": TEXT}], False),
    ],
)
def test_quotations(evidence, input, passes):
    verdict = of(Report, quoted("claims.evidence"))({"claims": [{"evidence": None}, {"evidence": evidence}]}, input)

    assert [flaw.path for flaw in verdict.errors] == ([] if passes else ["claims.1.evidence"])


def test_every_check_runs_and_may_answer_in_its_own_way():
    def positive(line):
        """Must be even."""
        return line.cents % 2 == 0

    def raises(line, input):
        raise ValueError(f"Not {input}")

    def many(line):
        yield Flaw("cents", "Too low", "low")
        yield "Too odd"

    verdict = of(Line, positive, raises, many, lambda _: None, lambda _: True)({"cents": 1}, "this")

    assert verdict.errors == (
        Flaw("", "Must be even.", "positive"),
        Flaw("", "Not this", "raises"),
        Flaw("cents", "Too low", "low"),
        Flaw("", "Too odd", "many"),
    )


def test_each_verdict_is_an_event_of_bounded_size_without_the_value(make_app):
    wordy = contract(name="wordy", checks=[lambda _: ["\0\ud800" + "x" * 100_000] * 500])(lambda _: Line)

    def node(_):
        assert ticket.gate(GOOD, input=TEXT)
        assert not ticket.gate(FORGED, input=TEXT)
        assert len(wordy.gate({"cents": 1}).errors) == 500

    app = make_app(tickets.one_node(node), policy=POLICY)
    run = app.start(tickets.ASK)

    passed, forged, long = tickets.gate_events(app, run)
    hashes = {"contract": "ticket", "policy_hash": run.policy_hash, "schema_hash": ticket.schema_hash(POLICY)}
    assert (passed.kind, passed.data) == ("gate.passed", {**hashes, "branch": forged.data["branch"]})
    assert (forged.kind, forged.data["errors"][0]["code"]) == ("gate.invalid", "not_quoted")
    assert FORGED["evidence"] not in json.dumps(forged.data)
    assert long.data["error_count"] == 500
    assert len(json.dumps(long.data)) < 20_000


def test_a_list_as_text_that_is_not_unicode_is_invalid():
    assert [flaw.path for flaw in of(Order)({"lines": [], "numbers": '["\ud800"]'}).errors] == ["numbers"]
