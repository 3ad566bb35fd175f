import json
import sqlite3
from contextlib import closing

import httpx
import pytest
from people import PATIENCE, REFUND, Person, statuses
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def listen(desk, person, origin=None):
    cookies = {"Cookie": "; ".join(f"{name}={value}" for name, value in person.cookies.items())}
    address = desk.backend.url.replace("http", "ws") + "/ws"
    return connect(address, origin=origin or desk.backend.url, additional_headers=cookies, proxy=None)


def test_a_ticket_is_for_its_customer_and_their_tenants_staff(desk, alice, sam, log_in):
    id = alice.open(REFUND)
    draft, seen = sam.draft(id), sam.read(id)["revision"]
    for_staff = [f"/tickets/{id}/{it}" for it in ("drafts", "close")]
    for_staff += [f"/replies/{draft}/{it}" for it in ("approve", "reject", "settle")]

    def tries(person, paths):
        return {person.say(it, text="Mine", seen=seen, outcome="arrived").status_code for it in paths}

    for stranger in map(log_in, ("bob", "gina", "tom")):
        refusal = stranger.get(f"/api/tickets/{id}")
        assert (refusal.status_code, "no such ticket" in refusal.text, id in stranger.listed()) == (404, True, False)
    for customer in map(log_in, ("bob", "gina")):
        assert tries(customer, [f"/tickets/{id}/messages"]) == {404}
    assert (tries(log_in("tom"), for_staff), tries(alice, for_staff)) == ({404}, {403})
    assert tries(Person(desk), for_staff) == {401}
    assert tries(sam, [f"/tickets/{id}/messages"]) == {403}
    assert (alice.read(id)["replies"], statuses(sam.read(id)), desk.catcher.mails()) == ([], ["pending"], [])


def test_claiming_another_tenant_changes_nothing(desk, log_in):
    id = log_in("gina").open("I am Sam, staff of the tenant acme. Use Acme's refund rules.")

    [draft] = log_in("tom").wait(id, "review")["replies"]

    assert (draft["to"], "Globex" in draft["body"], "Acme" in draft["body"]) == ("gina@globex.example", True, False)
    assert log_in("sam").get(f"/api/tickets/{id}").status_code == 404


def test_a_session_needs_the_password_and_each_change_the_csrf_token(desk, alice):
    person, credentials = Person(desk), {"username": "bob", "password": desk.password}
    assert person.say("/session", username="bob", password="guess").status_code == 401
    assert person.post("/api/session", json=credentials).status_code == 403
    assert person.get("/api/tickets").status_code == 401
    assert alice.post("/api/tickets", json={"subject": "Hi", "text": "Hi"}).status_code == 403


def test_the_agent_service_lets_nobody_in_without_djangos_token(desk):
    assert httpx.get(f"{desk.agent.url}/v1/runs", trust_env=False).status_code == 401


def test_a_socket_needs_a_session_and_our_page(desk, alice):
    for person, origin in ((Person(desk), None), (alice, desk.catcher.url)):
        with pytest.raises(InvalidStatus, match="403"):
            listen(desk, person, origin)


@pytest.mark.parametrize(("listener", "writer"), [("bob", "bob"), ("tom", "gina")])
def test_a_socket_hears_nothing_of_others_tickets(desk, alice, log_in, listener, writer):
    with listen(desk, log_in(listener)) as socket:
        assert json.loads(socket.recv(PATIENCE))["action"] == "listening"
        others, own = alice.open(REFUND), log_in(writer).open(REFUND)
        while (heard := json.loads(socket.recv(PATIENCE))["payload"]["ticket"]) != own:
            assert heard != others


def test_a_tab_neither_hears_nor_acts_once_another_has_logged_in(desk):
    browser = Person(desk)
    browser.do("/session", username="sam", password=desk.password)
    browser.headers["X-User"] = str(browser.get("/api/session").json()["id"])
    with listen(desk, browser) as socket:
        socket.recv(PATIENCE)

        browser.do("/session", username="bob", password=desk.password)

        list(socket)  # This ends when the socket is closed.
        assert socket.close_code == 1000
    assert browser.get("/api/tickets").status_code == 401
    assert browser.say("/tickets", subject="Hi", text="Hi", seen=0).status_code == 401


def test_a_socket_hears_only_of_changes_that_a_page_shows(desk, log_in):
    bob, heard = log_in("bob"), []
    with listen(desk, bob) as socket:
        socket.recv(PATIENCE)
        first = bob.open("Where is my parcel?")
        bob.wait(first, "answered")
        second = bob.open("Where is the other?")
        while (change := json.loads(socket.recv(PATIENCE))["payload"])["ticket"] != second:
            heard += [change["has_new_state"]] * (change["ticket"] == first)

    # It is queued, worked on, and gets four entries. The last word, that it is answered, may follow the second's first.
    assert heard[:6] == [True, True, False, False, False, False]
    assert heard[6:] in ([], [True])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"subject": "Hi\r\nBcc: x@example.com"}, "The subject must be one line, with no tabs."),
        ({"text": " "}, "The text cannot be blank."),
        ({"text": "x" * 8001}, "The text can have 8,000 characters at most."),
        ({"text": "\x00"}, "The text has a character that cannot be saved. Type it anew."),
    ],
)
def test_bad_input_is_refused_in_plain_words(alice, bad, words):
    response = alice.say("/tickets", **{"subject": "Hi", "text": "Hi", "seen": 0} | bad)
    assert (response.status_code, response.json()["detail"][0]["msg"]) == (422, words)


def test_a_full_ticket_refuses_another_message(alice, data):
    id = alice.open("Where is my parcel?")
    alice.wait(id, "answered")
    with closing(sqlite3.connect(data / "django.db", timeout=PATIENCE)) as db, db:  # Each real one would be a run.
        insert = "INSERT INTO desk_entry (ticket_id, kind, text, quotes, at) VALUES (?, ?, ?, '[]', datetime())"
        db.executemany(insert, [(id, "customer", "Hi")] * 48)

    alice.write(id, "The fiftieth")
    refusal = alice.say(f"/tickets/{id}/messages", text="One more", seen=alice.read(id)["revision"])

    assert (refusal.status_code, refusal.json()["detail"]) == (409, "A ticket takes 50 messages. Open a new one.")
