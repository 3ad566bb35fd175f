"""Between Django and the agent service: nothing is lost or doubled, and it is one trace."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
from people import AFTER_MAIL, PATIENCE, REFUND, kinds, notes, statuses


def revive_with_a_second_kill(desk):
    dead = desk.agent.process
    with ThreadPoolExecutor() as pool:
        reviving = pool.submit(desk.revive)
        while desk.agent.process is dead:
            time.sleep(0.001)
        desk.agent.process.kill()
        reviving.result()
    desk.revive()


def test_what_is_written_with_the_agent_down_outlives_django_too(desk, alice, sam):
    waiting = alice.open(REFUND)
    sam.wait(waiting, "review")
    sam.edit(waiting, "Edited")
    sam.do(f"/replies/{sam.draft(waiting)}/reject")
    sam.wait(waiting, "with_staff")
    sam.edit(waiting, "Edited again")
    draft, before = sam.draft(waiting), sam.read(waiting)
    desk.agent.kill()

    id = alice.open("Where is my parcel?")
    alice.write(id, "And the other parcel?")
    assert (alice.read(id)["state"], sam.say(f"/replies/{draft}/reject").status_code) == ("queued", 503)
    sam.do(f"/replies/{draft}/approve")
    alice.write(waiting, "Any news?")  # Its run must not cancel the one that is about to send.
    desk.backend.kill()
    revive_with_a_second_kill(desk)

    assert kinds(alice.wait(id, "answered")) == ["customer"] * 2 + ["triaged", "searching", "found", "answer"] * 2
    after = sam.wait(waiting, "with_staff")
    assert notes(after) == [*notes(before), "Sam approved the draft.", AFTER_MAIL]
    assert (statuses(after), len(desk.catcher.mails())) == (["void", "rejected", "sent"], 1)


def test_what_the_agent_did_with_django_down_is_recorded_once(desk, alice, sam, on_next_mail):
    id = alice.open(REFUND)
    draft = sam.draft(id)
    on_next_mail(lambda _: desk.backend.kill())

    with suppress(httpx.TransportError):  # The kill may come before the answer.
        sam.say(f"/replies/{draft}/approve")
    desk.backend.process.wait(PATIENCE)
    desk.revive()

    assert kinds(sam.wait(id, "answered")) == ["customer", "triaged", "searching", "found", "note", "mail"]
    assert len(desk.catcher.mails()) == 1


def test_a_second_try_is_saved_once_and_other_words_or_anothers_are_not_lost(alice, log_in):
    first = {"subject": "Parcel", "text": "Where is it?", "seen": max(alice.listed(), default=0)}
    id, again, bobs = (it.do("/tickets", **first).json()["id"] for it in (alice, alice, log_in("bob")))
    assert id == again != bobs

    seen = alice.read(id)["revision"]
    for text in ("Hello?", "Hello?", "Anyone?"):
        alice.do(f"/tickets/{id}/messages", text=text, seen=seen)
    alice.write(id, "Anyone?")

    said = [it["text"] for it in alice.wait(id, "answered")["entries"] if it["kind"] == "customer"]
    assert said == ["Where is it?", "Hello?", "Anyone?", "Anyone?"]


def test_a_message_on_which_the_agent_failed_stays_before_staff(alice, sam):
    id = alice.open("Break the model")
    assert notes(sam.wait(id, "with_staff")) == ["The assistant failed, so this needs a person."]

    alice.write(id, "Where is my parcel?")

    sam.wait(id, "with_staff", lambda it: "answer" in kinds(it))


def test_one_trace_runs_from_django_to_the_model_calls(data, alice):
    def spans(service):
        lines = (data / f"{service}-spans.jsonl").read_text().split("\n")[:-1]  # The last may be half written.
        return {span["context"]["span_id"]: span for span in map(json.loads, lines)}

    id = alice.open("Where is my parcel?")
    alice.wait(id, "answered")

    [root] = [it for it in spans("django").values() if it["attributes"]["helpdesk.ticket"] == id]
    deadline, trace = time.monotonic() + PATIENCE, {}
    while "invoke_agent helpdesk" not in [it["name"] for it in trace.values()]:
        assert time.monotonic() < deadline, trace
        time.sleep(0.1)
        trace = {
            key: it for key, it in spans("agent").items() if it["context"]["trace_id"] == root["context"]["trace_id"]
        }
    calls = [it for it in trace.values() if it["name"].startswith("chat ")]
    assert {it["name"] for it in calls} == {"chat gpt-5.4-mini", "chat gpt-5.4"}
    for span in calls:
        while span["parent_id"] in trace:
            span = trace[span["parent_id"]]
        assert span["parent_id"] == root["context"]["span_id"]
