"""What the library's `stream` shows of a run that sleeps."""

import pytest
from langgraph.func import entrypoint
from langgraph.types import interrupt

from counterfoil import sleep, wait_for
from tests.support.bank import make_charge
from tests.support.fans import sends, sends_in_a_subgraph, tasks

MODES = ["values", "updates", "tasks", "checkpoints", "debug", "custom", "messages"]


@pytest.mark.parametrize("fan", [sends, sends_in_a_subgraph, tasks])
def test_it_shows_the_graphs_own_question_and_no_timer_signal_or_accepted_effect(make_app, service, fan):
    charge = make_charge(service)
    waits = [lambda: interrupt({"wait": "or go?"}), lambda: sleep("1d"), lambda: wait_for("visa"), lambda: charge("A1")]
    graph, input = fan(lambda item: waits[item](), range(4))

    *parts, run = make_app(graph).stream(input, stream_mode=MODES, subgraphs=True)

    silent = [it.id for it in run.waits if it.kind != "question"]
    assert (len(silent), [id for id in silent if id in repr((parts, run.output))]) == (3, [])
    assert {it["type"] for it in parts if "or go?" in repr(it)} == {"values", "updates", "tasks", "debug"}


def test_an_entrypoint_that_sleeps_has_no_update_and_no_output(make_app):
    [run] = make_app(entrypoint()(lambda _: sleep("1d"))).stream(1, stream_mode=["values", "updates"])

    assert (run.status, run.output) == ("waiting", None)
