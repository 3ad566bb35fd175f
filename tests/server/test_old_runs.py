"""What a server's clients get once retention has removed old runs."""

import re

from langgraph.types import interrupt

from counterfoil import Declined
from tests.keeping.whole import findings, prune
from tests.server.desks import Chat, desks, outcome
from tests.support.agents import pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.server import APPROVE, refusal

DAY = 86400
BARE = (409, "bare_resume")


def graphs(service):
    refund, mail = make_refund(service, approve=True), make_mail(service)
    steps = {"refund": lambda order: refund(order, 50), "mail": mail, "ask": interrupt, "say": str}

    def act(state):
        name, argument = state["log"][-1].split()
        try:
            return {"log": [steps[name](argument)]}
        except Declined as refused:
            return {"log": [refused.code]}

    return {"agent": pipeline(act)}


shared, desk = desks(graphs)


def do(step):
    return {"log": [step]}


def remove_old_runs(desk, **rules):
    return prune(desk.server.db, 2 * DAY, keep_checkpoints=1, keep_runs=DAY, **rules)


def test_a_stale_page_decides_nothing_though_the_pause_that_it_shows_is_gone(desk, service):
    chat, other = desk.chat("agent"), desk.chat("agent")
    for it in (chat, other):
        it.pause(do(f"refund {it.id}"))
        it.resume(APPROVE)
        it.run(do("say hello"))
    desk.sdk.threads.delete(other.id)
    desk.chat("agent")  # So that the deleted one is not the newest, whose row would stay.
    remove_old_runs(desk)
    assert desk.listed("approvals") == []

    other = Chat(desk.sdk, id=desk.sdk.threads.create(thread_id=other.id)["thread_id"])
    for it in (chat, other):
        it.pause(do(f"refund another-{it.id}"))
        assert (outcome(it.refused(APPROVE)), service.count()) == (BARE, 2)
    for it in (chat, other):
        it.resume(APPROVE, checkpoint=it.head)
    assert service.count() == 4

    chat.run(do("say hello"))
    remove_old_runs(desk)
    chat.pause(do("ask why"))
    assert outcome(chat.refused(APPROVE)) == BARE
    assert chat.resume("So.")["log"][-1] == "So."


def test_an_idempotency_key_that_comes_again_late_starts_and_answers_nothing(desk, service):
    chat, first, second = desk.chat("agent"), *({"headers": {"Idempotency-Key": it}} for it in "ab")
    chat.run(do("mail ann"), **first)
    chat.pause(do("ask why"))
    chat.resume("So.", **second)
    chat.run(do("say hello"))
    remove_old_runs(desk)
    assert chat.runs() == ["success"]

    assert outcome(refusal(chat.run, do("mail ann"), **first)) == (409, "request_mismatch")
    chat.pause(do("ask again"))
    assert outcome(chat.refused("So.", **second)) == (409, "request_mismatch")
    assert (len(chat.interrupts), service.count()) == (1, 1)


def test_every_page_shows_what_is_left(desk):
    http, chat = desk.server.http(desk.server.key("olga", "operator", tenant=desk.tenant)), desk.chat("agent")

    def ids():
        return {it["id"] for kind in ("runs", "effects", "approvals") for it in http.get(f"/v1/{kind}").json()["items"]}

    chat.pause(do("refund A1"))
    chat.resume(APPROVE)
    chat.run(do("mail ann"))
    chat.run(do("say hello"))
    gone = ids()
    remove_old_runs(desk)
    gone -= ids()
    chat.run(do("refund A1"))
    desk.chat("agent").pause(do("refund a1"))  # Doubtful, beside an effect that is gone.
    assert len(gone) == 5

    paths = [path for path, methods in http.get("/openapi.json").json()["paths"].items() if "get" in methods]
    paths = [path for path in paths if path.startswith("/v1") and not path.endswith("/stream")]
    for path in paths:
        for id in gone | ids() if "{id}" in path else ["none"]:
            query = {"thread": chat.id} if path in ("/v1/events", "/v1/checkpoints") else {}
            status = http.get(re.sub("{.*}", id, path), params=query).status_code
            assert status in ((404, 422) if id in gone else (200, 404, 422)), (path, id)

    events = http.get("/v1/events", params={"thread": chat.id}).json()["items"]
    assert (events[0]["kind"], events[1]["seq"]) == ("events.removed", events[0]["seq"] + 1)
    assert '"outcome": "removed"' in http.get("/v1/audit").text.splitlines()[0]
    assert (chat.history()[0]["values"]["log"][-1], findings(desk.server.db)) == ("erased", {})
