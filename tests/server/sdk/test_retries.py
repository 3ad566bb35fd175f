"""A request for a run that comes again. `conformance/clients` has the SDK that sends such repeats."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
from langgraph.graph import MessagesState

from counterfoil.server.sdk import retries
from counterfoil.store.schema import legs
from tests.server.desks import desks, new_id, on_both_databases, outcome, paid, race
from tests.support.agents import agent, call, pipeline
from tests.support.effects import make_mail, make_refund
from tests.support.server import APPROVE, HELLO, refusal
from tests.support.service import eventually


def graphs(service):
    mail, refund = make_mail(service), make_refund(service, None, approve=True)

    def fail(_):
        service.send("tried")
        raise RuntimeError("No")

    send = "send", lambda _: {"messages": [("ai", f"Mail {mail('ann')['number']}")]}
    return {
        "mail": pipeline(send, state=MessagesState),
        "fail": pipeline(fail, state=MessagesState),
        "mail_and_fail": pipeline(send, fail, state=MessagesState),
        "refunds": agent([refund], call("refund", order="A1", cents=50), call("refund", order="B2", cents=9000)),
    }


shared, desk = desks(graphs)
KEY = {"headers": {"Idempotency-Key": "first"}}
NEW_THREAD, CREATES = "5d0c7d0e-6f0b-4d55-9a41-0c1f6f6a7b01", {"if_not_exists": "create"}


def says(id):
    return {"messages": [{"type": "human", "content": "Hello", "id": id}]}


def overtaken(service):
    """The first request waits between finding that it is new and being recorded."""
    look = retries.Identity._earlier_on

    def look_and_wait(*arguments):
        found = look(*arguments)
        if service.first_time("looked"):
            service.signal("waiting")
            service.wait("go")
        return found

    retries.Identity._earlier_on = look_and_wait
    return graphs(service)["mail"]


@pytest.mark.parametrize(
    ("thread", "options"),
    [(None, KEY), (NEW_THREAD, KEY | CREATES), (NEW_THREAD, CREATES)],
    ids=["no thread", "a new thread", "a new thread and no key"],
)
def test_twins_are_one_run_even_with_no_thread_to_lock(serve_on, postgres_db, service, thread, options):
    runs = serve_on(postgres_db, partial(overtaken, service)).sdk().runs
    send = partial(runs.create, thread, "agent", input=says("first"), **options)
    with ThreadPoolExecutor() as pool, psycopg.connect(postgres_db, autocommit=True) as other:
        first = pool.submit(send)
        service.wait("waiting")
        second = pool.submit(send)
        eventually(lambda: second.done() or other.execute("SELECT FROM pg_locks WHERE NOT granted").fetchall())
        service.signal("go")

    made = first.result()
    assert second.result()["run_id"] == made["run_id"]
    runs.join(made["thread_id"], made["run_id"])
    assert service.count() == 1


class TestIdempotencyKey:
    @on_both_databases
    @pytest.mark.parametrize("has_thread", [True, False])
    def test_is_one_run_whichever_route_it_takes_and_also_at_once(self, desk, service, has_thread):
        thread, runs = desk.chat("mail").id if has_thread else None, desk.sdk.runs

        made = race(*[lambda: runs.create(thread, "mail", input=HELLO, **KEY)] * 4)
        assert len({run["run_id"] for run in made}) == 1
        runs.join(made[0]["thread_id"], made[0]["run_id"])
        assert service.count() == 1

        other = {"input": HELLO, "headers": {"Idempotency-Key": "second"}}
        assert runs.wait(thread, "mail", **other) == runs.wait(thread, "mail", **other)
        other = {"input": HELLO, "headers": {"Idempotency-Key": "third"}}
        assert list(runs.stream(thread, "mail", **other)) == list(runs.stream(thread, "mail", **other))
        assert service.count() == 3

    def test_covers_a_batch(self, desk):
        def send():
            items = [{"assistant_id": "mail", "input": HELLO, "after_seconds": 600}] * 2
            return [run["run_id"] for run in desk.sdk.http.post("/runs/batch", json=items, **KEY)]

        assert (len(set(first := send())), send()) == (2, first)

    def test_with_another_body_is_a_conflict(self, desk, service):
        chat = desk.chat("mail")
        chat.run(HELLO, **KEY)

        assert (outcome(refusal(chat.run, says("other"), **KEY)), service.count()) == ((409, "request_mismatch"), 1)

    def test_belongs_to_one_user_and_one_thread(self, desk, service):
        chat = desk.chat("mail")
        chat.run(HELLO, **KEY)

        assert refusal(chat.by(desk.user("eve")).run, HELLO, **KEY)["status"] == 403
        chat.by(desk.user("olga", "operator")).run(HELLO, **KEY)
        desk.chat("mail").run(HELLO, **KEY)
        assert service.count() == 3

    def test_outlasts_its_thread(self, desk, service):
        chat = desk.chat("mail")
        chat.run(HELLO, **KEY)
        desk.sdk.threads.delete(chat.id)

        problem = refusal(chat.run, HELLO, if_not_exists="create", **KEY)

        assert (outcome(problem), service.count()) == ((409, "request_mismatch"), 1)

    def test_on_a_resume_returns_its_run_and_decides_no_more(self, desk, service):
        chat = desk.chat("refunds")
        chat.pause()

        assert chat.resume(APPROVE, **KEY) == chat.resume(APPROVE, **KEY)
        assert (paid(service), chat.runs()) == ([50], ["success"] * 2)


class TestMessageId:
    @on_both_databases
    def test_marks_a_repeat_for_a_while(self, desk, service):
        chat, input = desk.chat("mail"), says(new_id())

        [run_id] = set(race(*[lambda: chat.start(input)] * 4))
        chat.join(run_id)
        assert (chat.start(input), service.count()) == (run_id, 1)

        desk.server.write(lambda tx: tx.change(legs, run_id, created_at=tx.now - 601))
        chat.run(input)
        assert service.count() == 2

    @on_both_databases
    def test_marks_one_however_many_runs_came_between(self, desk, service):
        chat, input = desk.chat("mail"), says(new_id())
        chat.join(first := chat.start(input))
        later = {"assistant_id": "mail", "thread_id": chat.id, "input": HELLO, "after_seconds": 600}
        desk.sdk.http.post("/runs/batch", json=[later] * 45)

        assert (chat.start(input), service.count()) == (first, 1)

    def test_marks_one_whose_run_is_gone_only_if_that_sent_something(self, desk, service):
        mailed, held, input = desk.chat("mail"), desk.chat("mail"), says(new_id())
        mailed.join(first := mailed.start(input))
        desk.sdk.runs.delete(mailed.id, first)
        desk.sdk.runs.cancel(held.id, unsent := held.start(input, after_seconds=600), action="rollback")

        assert (outcome(refusal(mailed.start, input)), service.count()) == ((409, "request_mismatch"), 1)
        assert held.start(input, after_seconds=600) != unsent

    def test_marks_one_on_a_thread_that_has_paused_since(self, desk):
        chat, input = desk.chat("refunds"), says(new_id())

        assert (chat.pause(input), chat.runs()) == (chat.pause(input), ["success"])

    def test_without_one_or_with_another_the_same_words_are_a_new_request(self, desk, service):
        chat = desk.chat("mail")

        for input in (HELLO, HELLO, says("a"), says("b")):
            chat.run(input)

        assert service.count() == 4

    @pytest.mark.parametrize(("graph", "tries", "mails"), [("fail", 2, 0), ("mail_and_fail", 1, 1)])
    def test_a_failed_run_is_tried_again_only_if_it_sent_nothing(self, desk, service, graph, tries, mails):
        chat, input = desk.chat(graph), says(new_id())

        for _ in range(2):
            assert "__error__" in chat.run(input, raise_error=False)

        assert (service.count("tried"), service.count("mail")) == (tries, mails)
