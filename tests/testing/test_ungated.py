"""Unit-testing code that waits, is called back and undoes."""

from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator

from counterfoil import (
    Accepted,
    Applied,
    CounterfoilError,
    Declined,
    InvalidInput,
    TimedOut,
    asleep,
    aundo,
    await_for,
    current,
    effect,
    sleep,
    undo,
    wait_for,
)
from counterfoil.testing import call_node, ungated
from tests.support.agents import pipeline


class Paper(BaseModel):
    number: int


@effect(key="{trip}")
def charge(trip: str) -> Paper:
    raise Accepted("transfer-1")


@pytest.fixture
def airline():
    log = []

    @effect(key="{trip}")
    def book(trip: str, seat: str = "1A") -> str:
        log.append(f"book {trip}")
        return current().idempotency_key

    @effect(key="{trip}", undoes=book)
    async def unbook(trip: str) -> None:
        log.append(f"unbook {trip} {current().undoing.arguments['seat']}")

    return log, book, unbook


def test_waits_take_their_signals_in_order_and_then_time_out():
    with ungated(signals=[("vote", {"number": "1"}), ("vote", "spoilt"), ("vote", {"number": 2}), ("go", None)]):
        sleep("3d")
        assert [wait_for("vote", type=Paper).number for _ in range(2)] == [1, 2]
        assert wait_for("go") is None
        with pytest.raises(TimedOut):
            wait_for("vote", timeout="1d")
        with pytest.raises(AssertionError, match="`signals`"):
            wait_for("vote")


def test_a_signal_that_trips_a_validator_is_passed_over_as_in_a_run():
    with ungated(signals=[("vote", {}), ("vote", {"number": 2})]):
        assert wait_for("vote", type=Annotated[int, BeforeValidator(lambda it: it["number"])]) == 2


def test_an_accepted_effect_ends_as_scripted():
    with ungated(completions=[("charge", Declined("No funds.")), ("charge", Applied({"number": 7}))]):
        with pytest.raises(Declined, match="No funds"):
            charge("T1")
        assert charge("T1") == Paper(number=7)
        with pytest.raises(Accepted):
            charge("T2")
    with pytest.raises(InvalidInput, match="Applied"), ungated(completions={"charge": 7}):
        pass


def test_undo_reverses_the_blocks_effects_and_frees_their_keys(airline):
    log, book, _ = airline
    with ungated(completions={"charge": Applied({"number": 7})}):
        first, other, same = book("T1"), book("T2", "2B"), book("T1")
        charge("T1")

        assert (first, first) == (same, current().idempotency_key)
        assert [(it.name, it.reference) for it in undo()] == [("charge", "transfer-1")]
        assert undo(book) == []
        assert len({first, other, book("T1")}) == 3
    assert log[3:] == ["unbook T2 2B", "unbook T1 1A", "book T1"]


async def test_async_code_and_a_node_alone(airline):
    log, book, unbook = airline

    async def order(state):
        book("T1")
        await asleep("3d")
        return {"log": [await await_for("passport"), await aundo()]}

    assert call_node(pipeline(order), "order", {"log": []}, signals={"passport": "X1"}) == {"log": ["X1", []]}
    assert log == ["book T1", "unbook T1 1A"]
    with ungated(), pytest.raises(Declined, match="No 'book'"):
        await unbook("T1")


@pytest.mark.parametrize("call", [lambda: sleep("1s"), lambda: wait_for("go"), undo])
def test_a_body_can_no_more_wait_or_undo_than_in_a_run(call):
    with ungated(), pytest.raises(CounterfoilError, match="inside an effect"):
        effect(key=None, name="pay")(lambda: call())()
