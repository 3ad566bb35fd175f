"""`@contract`: what is built when, and what its hash follows."""

import copy
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, create_model, field_validator

from counterfoil import CounterfoilError, InvalidInput, Policy, contract, current
from counterfoil.testing import ungated
from tests.contracts import tickets
from tests.contracts.tickets import policy, ticket


class Named(BaseModel):
    name: str


def test_a_model_is_built_once_for_each_policy_hash_and_keeps_its_title():
    built, together = [], threading.Barrier(8)

    @contract
    def counted(policy):
        built.append(policy.triage.most)
        return create_model("Counted", **{f"field{n}": (int, Field(le=policy.triage.most)) for n in range(200)})

    def model(_):
        same = policy()
        together.wait()
        return counted.model(same)

    with ThreadPoolExecutor(8) as pool:
        [only] = set(pool.map(model, range(8)))
    with ungated(policy=policy(most=9)):
        assert counted.model() is not only
        assert counted.schema()["title"] == counted.schema(policy())["title"] == "Counted"
    assert built == [3, 9]


def test_the_cache_is_bounded():
    plain = contract(name="plain")(lambda _: create_model("Plain"))
    first = plain.model(policy(most=0))
    for most in range(1, 65):
        plain.model(policy(most=most))

    assert plain.model(policy(most=0)) is not first


SETS = """
from enum import Enum
from typing import Literal, Union
from pydantic import create_model
from counterfoil import Policy, contract

@contract
def sets(policy):
    words = set(policy.words)
    for name in {"a", "b", "c", "d"}:
        policy.get(name)
    fields = {word: (Literal[tuple(words)], ...) for word in words}
    either = Union[tuple(create_model(word) for word in words)]
    mixed = (set[int | str], {1, *words})
    return create_model("M", kind=(Enum("Kind", {w: w for w in words}), ...), either=either, mixed=mixed, **fields)

rules = Policy({"words": ["red", "green", "blue", "black", "white"], "b": 1})
print(sets.schema_hash(rules), sets.schema(rules)["required"])
"""


def test_the_hash_is_the_same_in_every_process():
    started = [
        subprocess.Popen([sys.executable, "-c", SETS], env={**os.environ, "PYTHONHASHSEED": seed}, stdout=-1, text=True)
        for seed in "12"
    ]
    (hash, order), (other_hash, other_order) = (process.communicate()[0].split(" ", 1) for process in started)

    assert order != other_order
    assert hash == other_hash


BASE = {"rules": {"least": 2, "deep": {"word": "a", "spare": 1}, "words": ["x"]}, "other": {"thing": 1}, "empty": {}}
CHANGES = {
    "least": lambda data: data["rules"].update(least=3),
    "word": lambda data: data["rules"]["deep"].update(word="b"),
    "spare": lambda data: data["rules"]["deep"].update(spare=2),
    "words": lambda data: data["rules"]["words"].append("y"),
    "added": lambda data: data["rules"].update(added=None),
    "thing": lambda data: data["other"].update(thing=2),
    "filled": lambda data: data["empty"].update(key=1),
}
RULES, EVERYTHING = {"least", "word", "spare", "words", "added"}, set(CHANGES)


def followed(declared):
    """The changes of policy that change its hash."""

    def hash_after(change):
        data = copy.deepcopy(BASE)
        change(data)
        return declared.schema_hash(Policy(data))

    return {name for name, change in CHANGES.items() if hash_after(change) != hash_after(len)}


READS = [
    (lambda policy: None, set()),
    (lambda policy: policy.rules.least, {"least"}),
    (lambda policy: policy["rules"]["deep"].word, {"word"}),
    (lambda policy: "y" in policy.rules.words, {"words"}),
    (lambda policy: [policy.rules.least for _ in "ab"], {"least"}),
    (lambda policy: getattr(policy.rules, "added", 1), {"added"}),
    (lambda policy: policy.rules.get("added"), {"added"}),
    (lambda policy: "added" in policy.rules, {"added"}),
    (lambda policy: bool(policy.empty), {"filled"}),
    (lambda policy: list(policy.rules.deep), {"word", "spare"}),
    (lambda policy: {**policy.rules.deep}, {"word", "spare"}),
    (lambda policy: f"{policy.rules.deep}", {"word", "spare"}),
    (lambda policy: policy.rules.deep == {}, {"word", "spare"}),
    (lambda policy: copy.deepcopy(policy.rules.deep), {"word", "spare"}),
    (lambda policy: create_model("Deep", word=str).model_validate(policy.rules.deep), {"word"}),
    (lambda policy: list(policy.rules.items()), RULES),
    (lambda policy: policy.hash, EVERYTHING),
]


@pytest.mark.parametrize(("read", "expected"), READS)
def test_the_hash_follows_exactly_what_the_function_reads(read, expected):
    @contract
    def declared(policy):
        read(policy)
        return Named

    assert followed(declared) == expected


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (lambda value, policy: len(value.name) >= policy.rules.least, {"least"}),
        (lambda value, policy: value.name.startswith(policy["rules"]["deep"].word.lower()), {"word"}),
        (lambda value, policy: all(word != policy.rules.deep.word for word in policy.rules.words), {"word", "words"}),
        (lambda value, policy: value.name != "rare" or policy.rules.added, {"added"}),
        (lambda value, policy: policy.rules.get(value.name, True), RULES),
        (lambda value, policy: (policy.other if not value else policy.rules).least > 0, RULES | {"thing"}),
        (lambda value, policy: policy.rules.deep["spare" if value else "word"] == 1, {"word", "spare"}),
        (lambda value, policy: bool(policy), EVERYTHING),
        (partial(lambda value, policy: policy.rules.least > 0), EVERYTHING),
        (lambda value: current().policy.rules.least > 0, EVERYTHING),
    ],
)
def test_it_covers_what_a_check_may_read_before_any_has_run(check, expected):
    declared = contract(name="declared", checks=[check])(lambda _: Named)

    assert followed(declared) == expected
    with ungated(policy=Policy(BASE)):
        before = declared.schema_hash()
        assert declared.gate({"name": "apple"})
        assert declared.schema_hash() == before


def test_it_covers_what_validators_read():
    def at_least(value, rules):
        assert len(value) >= rules.spare
        return value

    @contract
    def lazy(policy):
        class Inner(BaseModel):
            name: Annotated[str, AfterValidator(partial(at_least, rules=policy.rules.deep))]

        class Outer(BaseModel):
            inner: list[Inner] = Field(max_length=policy.other.thing)

            @field_validator("inner")
            @classmethod
            def enough(cls, inner):
                return inner[: policy.rules.least]

        return Outer

    assert followed(lazy) == {"least", "word", "spare", "thing"}
    assert lazy.gate({"inner": [{"name": "a"}]}, policy=Policy(BASE))
    assert not lazy.gate({"inner": [{"name": ""}]}, policy=Policy(BASE))


ESCAPED = {}


def test_a_read_that_the_hash_missed_is_refused():
    @contract(checks=[lambda value: ESCAPED["policy"].rules.least > 0])
    def leaky(policy):
        ESCAPED["policy"] = policy
        return Named

    with pytest.raises(InvalidInput, match="after it was built") as caught:
        leaky.gate({"name": "a"}, policy=Policy(BASE))
    assert caught.value.code == "late_policy_read"


def test_it_follows_the_schema_and_contracts_that_it_builds_on():
    @contract
    def inner(policy):
        _ = policy.rules.least
        return Named

    @contract
    def outer(policy):
        return create_model("Outer", inner=inner.model(policy))

    @contract
    def from_the_run(_):
        return create_model("Outer", inner=inner.model(), n=(int, current().policy.other.thing))

    assert followed(outer) == {"least"}
    with ungated(policy=Policy({})):
        assert followed(from_the_run) == {"least", "thing"}
    assert inner.schema_hash(Policy(BASE)) != outer.schema_hash(Policy(BASE))


def test_the_stamp(app_of):
    versioned = contract(name="versioned", version=lambda policy: policy.db.schema_version)(lambda _: Named)
    rules = policy(db={"schema_version": 7})
    graph = tickets.one_node(lambda _: {"structured_response": [ticket.stamp(), versioned.stamp()]})

    run = app_of(graph, rules).start(tickets.ASK, thread="ticket-7")

    stamp, other = run.output["structured_response"]
    assert stamp == {
        "run_id": run.id,
        "thread": "ticket-7",
        "policy_hash": rules.hash,
        "schema_hash": ticket.schema_hash(rules),
        "schema_version": 2,
    }
    assert other["schema_version"] == 7


async def not_plain(value):
    pass


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: contract(Named), "goes on a plain function"),
        (lambda: contract(lambda _: dict).model(policy()), "must return a Pydantic model"),
        (lambda: contract(lambda _: create_model("M", x=(Callable, ...))).model(policy()), "no JSON schema"),
        (lambda: contract(lambda policy: policy.mode).model(policy()), "cannot read policy.mode"),
        (lambda: contract(version=1.5)(lambda _: Named), "version"),
        (lambda: contract(checks=[not_plain])(lambda _: Named), "not async"),
        (lambda: contract(checks=[lambda value, text: None])(lambda _: Named), "`input` and `policy`"),
        (lambda: contract(checks=[lambda _: 3])(lambda _: Named).gate({"name": ""}, policy=policy()), "gave a int"),
        (lambda: ticket.gate({}, policy={"triage": {}}), "must be a Policy"),
        (lambda: ticket.gate({}), "outside a Counterfoil run"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(CounterfoilError, match=words):
        mistake()


def test_a_section_that_the_policy_lacks_is_named():
    with pytest.raises(AttributeError, match=r"no 'triage' here\. It has: other"):
        ticket.model(Policy({"other": 1}))
