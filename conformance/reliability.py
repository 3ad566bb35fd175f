"""python -m conformance.reliability. Ten simulated steps through real gates, against the two formulas.

Each step is right with chance p. A wrong value shows its flaw with chance v, and only then can the gate refuse it. The
repair is right. A run counts if it succeeded and every value in it is right, which only the simulation knows.
"""

import argparse
import operator
import sys
import tempfile
from pathlib import Path
from random import Random
from typing import Annotated, Literal, TypedDict

from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from counterfoil import App, add_gate, contract
from counterfoil.core.statistics import Rate
from counterfoil.evals import law

STEPS = 10


class State(TypedDict, total=False):
    draft: dict
    kept: Annotated[list, operator.add]


@contract
def step(policy):
    class Step(BaseModel):
        value: Literal["right", "wrong but plausible"]

    return Step


def pipeline(random: Random, accuracy: float, catch: float | None):
    def work(state):
        wrong = "plainly wrong" if random.random() < (catch or 0) else "wrong but plausible"
        kept = [state["draft"]["value"]] if "draft" in state else []
        return {"draft": {"value": "right" if random.random() < accuracy else wrong}, "kept": kept}

    graph = StateGraph(State).add_edge(START, "step_0")
    for at in range(STEPS):
        then = f"step_{at + 1}" if at + 1 < STEPS else END
        if catch is not None:
            then = add_gate(
                graph, step, key="draft", refine=lambda *_: {"draft": {"value": "right"}}, then=then, name=f"s{at}"
            )
        graph.add_node(f"step_{at}", work).add_edge(f"step_{at}", then)
    return graph.compile()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.reliability", description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    options, agrees = parser.parse_args(), True
    line = [*law.lines([0.98] * STEPS, [0.9] * STEPS, law.Repairs())][-1]
    for name, catch, predicted in (("without gates", None, line.without_gates), ("with gates", 0.9, line.with_gates)):
        with (
            tempfile.TemporaryDirectory() as folder,
            App(pipeline(Random(0), 0.98, catch), Path(folder, "runs.db")) as app,
        ):
            states = (app.start({"kept": []}).output for _ in range(options.runs))
            rate = Rate.from_counts(
                sum([*it["kept"], it["draft"]["value"]] == ["right"] * STEPS for it in states), options.runs
            )
        agrees &= rate.low <= predicted <= rate.high
        print(f"{name}: {rate}; the formula gives {predicted:.1%}", flush=True)
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
