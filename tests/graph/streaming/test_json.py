"""Values that make the encoder give up. `conformance/differential` compares the rest with LangGraph's server."""

import json
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum

import pytest
from langchain_core.messages import AIMessage

from counterfoil.graph.streaming import plain_json, sdk_json

NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


class Colour(Enum):
    RED = "red"


@dataclass
class Box:
    content: object


class Broken:
    def dict(self):
        raise OSError


def cycle():
    items = [1]
    items.append(items)
    return items


ORDINARY = {
    "bytes": (b"\xfb\xff", "+/8="),
    "decimals": ([Decimal("10.50"), Decimal("1E+2"), Decimal("NaN")], [10.5, 100, None]),
    "times": ([NOON, timedelta(minutes=1.5)], ["2026-01-02T12:00:00+00:00", 90]),
    "keys": ({1: 1, None: 2, Colour.RED: 3, NOON.date(): 4}, {"1": 1, "null": 2, "red": 3, "2026-01-02": 4}),
    "box": (Box({Colour.RED}), {"content": ["red"]}),
    "told": (ValueError("why"), {"error": "ValueError", "message": "why"}),
    "untold": (OSError("postgres://me:secret@db"), {"error": "OSError", "message": "An internal error occurred"}),
    "lock": (threading.Lock(), None),
}


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        ("fine", "fine"),
        ("a\ud83db", "a?b"),
        ({"\udc00": Box("\udc00")}, {"?": {"content": "?"}}),
        (Box([2**70, Decimal(2**70)]), {"content": [2**70, 2**70]}),
        ({(1, "a"): 1, b"\xff": 2}, {'[1,"a"]': 1, "/w==": 2}),
        (cycle(), [1, None]),
        ([Broken(), Decimal("sNaN"), Decimal("1E+999999999")], [None, None, None]),
    ],
    ids=["none", "surrogate", "surrogates inside", "long integers", "keys", "cycle", "failures"],
)
def test_an_odd_value_changes_nothing_beside_it(odd, expected):
    state = {"odd": odd, **{name: value for name, (value, _) in ORDINARY.items()}}

    assert json.loads(sdk_json.dumps(state)) == {"odd": expected, **{name: it for name, (_, it) in ORDINARY.items()}}


def test_a_message_with_half_an_emoji_keeps_its_fields():
    assert sdk_json.plain(AIMessage("a\ud83d", id="1")) == sdk_json.plain(AIMessage("a?", id="1"))


def test_our_own_json_keeps_its_forms_beside_a_lone_surrogate():
    state = Box({"text": "\ud83d", "amount": Decimal("10.50"), "at": NOON})

    assert plain_json.plain(state) == {"content": {"text": "?", "amount": "10.50", "at": "2026-01-02T12:00:00Z"}}
