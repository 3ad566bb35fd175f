"""Time a cached gate beside the bare Pydantic validation of the same model and data, with nothing recorded.

Exits with 1 if the two disagree, or, without --short, if the gate takes more than 1.2 times as long.
"""

import argparse
import json
import os
import platform
import sys
from importlib.metadata import version
from statistics import median, quantiles
from timeit import Timer
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from counterfoil import Policy, contract
from counterfoil.testing import ungated

_SLOWEST_RATIO = 1.2
_ROUNDS, _SHORT_ROUNDS = 600, 10
_BATCH_SECONDS = 0.001  # Short, so that most batches are not interrupted.

POLICY = Policy({"triage": {"max_urgency": 3, "queues": ["billing", "shipping"]}, "orders": {"max_lines": 50}})


@contract
def ticket(policy):
    class Ticket(BaseModel):
        queue: Literal[tuple(policy.triage.queues)]
        urgency: int = Field(ge=1, le=policy.triage.max_urgency)
        summary: str = Field(min_length=10, max_length=200)
        tags: list[str]
        evidence: str

    return Ticket


@contract
def order(policy):
    class Line(BaseModel):
        sku: str = Field(pattern=r"^[A-Z]-\d+$")
        quantity: int = Field(gt=0)
        cents: int = Field(ge=0)

    class Order(BaseModel):
        customer: str
        lines: list[Line] = Field(max_length=policy.orders.max_lines)

    return Order


TICKET = {
    "queue": "billing",
    "urgency": 2,
    "summary": "The customer was charged twice for order A1.",
    "tags": ["refund", "card"],
    "evidence": "my card shows two payments of 49.00",
}
ORDER = {"customer": "Ada Lovelace", "lines": [{"sku": f"A-{n}", "quantity": 2, "cents": 499} for n in range(20)]}
CASES = [
    ("ticket of 5 fields", ticket, TICKET, {**TICKET, "urgency": 8}),
    ("order of 20 lines", order, ORDER, {**ORDER, "lines": ORDER["lines"] * 3}),
]


def _agree(declared, validate, good, bad) -> bool:
    try:
        validate(bad)
    except ValidationError as error:
        same_errors = [flaw.code for flaw in declared.gate(bad).errors] == [each["type"] for each in error.errors()]
        return same_errors and declared.gate(good).value == validate(good)
    return False


def _rounds(declared, method: str, data, rounds: int) -> list[tuple[float, float]]:
    """Seconds a call, bare and gated. The two take turns, and each goes first in half of the rounds."""
    names = {"declared": declared, "model": declared.model(), "data": data}
    bare, gated = Timer(f"model.{method}(data)", globals=names), Timer("declared.gate(data)", globals=names)
    calls = max(int(_BATCH_SECONDS / min(bare.repeat(5, 100)) * 100), 1)
    turns = ((bare, gated) if number % 2 else (gated, bare) for number in range(rounds))
    timed = ({timer: timer.timeit(calls) / calls for timer in turn} for turn in turns)
    return [(times[bare], times[gated]) for times in timed]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.contracts", description=__doc__)
    parser.add_argument("--short", action="store_true", help=f"{_SHORT_ROUNDS} rounds, and the times are not judged")
    args = parser.parse_args()
    rounds, worst = _SHORT_ROUNDS if args.short else _ROUNDS, 0.0
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, load {os.getloadavg()[0]:.1f}, "
        f"Python {platform.python_version()}, pydantic {version('pydantic')}, {rounds} interleaved rounds"
    )
    print(f"{'':<32}{'bare µs':>9}{'gate µs':>9}{'ratio':>8}{'quartiles':>15}")
    for name, declared, good, bad in CASES:
        for form, method, encode in ("JSON text", "model_validate_json", json.dumps), ("dict", "model_validate", dict):
            with ungated(policy=POLICY):  # The policy is found as in a run, but there is no journal.
                if not _agree(declared, getattr(declared.model(), method), encode(good), encode(bad)):
                    print(f"INVALID: the gate and Pydantic disagree on the {name}, as {form}")
                    return 1
                times = _rounds(declared, method, encode(good), rounds)
            low, ratio, high = quantiles([gated / bare for bare, gated in times], n=4)
            bare, gated = (median(column) * 1e6 for column in zip(*times, strict=True))
            print(f"{f'{name}, {form}':<32}{bare:>9.2f}{gated:>9.2f}{ratio:>8.2f}{f'{low:.2f} to {high:.2f}':>15}")
            worst = max(worst, ratio)
    if args.short:
        return 0
    is_met = worst <= _SLOWEST_RATIO
    print(f"{'MET' if is_met else 'MISSED'}: the worst ratio is {worst:.2f}; the target is at most {_SLOWEST_RATIO}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
