"""Signals on threads that the SDK makes, edits and forks."""

from langgraph.types import interrupt

from counterfoil import wait_for
from tests.server.desks import desks
from tests.support.agents import pipeline

EMPTY = {"log": []}


def build(_):
    def ask(_):
        return {"log": [wait_for("n"), interrupt("Right?")]}

    def read(_):
        return {"log": [wait_for("n")]}

    return {"asking": pipeline(read, ask), "reading": pipeline(read)}


shared, desk = desks(build)


def signalled(desk, chat, *values):
    for value in values:
        desk.sdk.http.post(f"/v1/threads/{chat.id}/signals/n", json={"value": value})
    return chat


def test_a_signal_that_comes_before_its_run_is_kept_for_that_run_alone(desk):
    chat = signalled(desk, desk.chat("reading"), 1, 2)
    assert chat.run(EMPTY) == {"log": [1]}

    held = chat.start(EMPTY, after_seconds=1)
    assert signalled(desk, chat, 3).join(held) == {"log": [1, 3]}


def test_an_edit_and_a_fork_give_the_redone_wait_its_signal_again(desk):
    chat = signalled(desk, desk.chat("asking"), 1, 2, 3)
    chat.pause(EMPTY)
    chat.edit({"log": ["edited"]})
    assert chat.resume("yes") == {"log": [1, "edited", 2, "yes"]}

    chat.pause(None, checkpoint=chat.before("read"))
    assert chat.resume("no") == {"log": [1, 2, "no"]}
