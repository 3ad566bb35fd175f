"""A person at the REST API, as their browser would be."""

import time

import httpx

REFUND = "I would like a refund."
AFTER_MAIL = "Handed over: The customer has written after our mail."
PATIENCE = 60


class Person(httpx.Client):
    def __init__(self, desk):
        super().__init__(base_url=desk.backend.url, trust_env=False, timeout=PATIENCE, headers={"Connection": "close"})
        self.get("/")

    def say(self, path, **body):
        return self.post(f"/api{path}", json=body, headers={"X-CSRFToken": self.cookies["helpdesk_csrf"]})

    def do(self, path, **body):
        response = self.say(path, **body)
        assert response.is_success, response.text
        return response

    def open(self, text, subject="Order 7"):
        return self.do("/tickets", subject=subject, text=text, seen=max(self.listed(), default=0)).json()["id"]

    def write(self, id, text):
        self.do(f"/tickets/{id}/messages", text=text, seen=self.read(id)["revision"])

    def edit(self, id, text):
        self.do(f"/tickets/{id}/drafts", text=text, seen=self.read(id)["revision"])

    def listed(self):
        return {it["id"]: it["state"] for it in self.get("/api/tickets").raise_for_status().json()}

    def read(self, id):
        return self.get(f"/api/tickets/{id}").raise_for_status().json()

    def wait(self, id, state, until=lambda ticket: True):
        deadline = time.monotonic() + PATIENCE
        while (ticket := self.read(id))["state"] != state or not until(ticket):
            assert time.monotonic() < deadline, ticket
            time.sleep(0.05)
        return ticket

    def draft(self, id):
        return self.wait(id, "review")["replies"][-1]["id"]


def hang_up(smtp):
    smtp.transport.abort()


def kinds(ticket):
    return [it["kind"] for it in ticket["entries"]]


def notes(ticket):
    return [it["text"] for it in ticket["entries"] if it["kind"] == "note"]


def statuses(ticket):
    return [it["status"] for it in ticket["replies"]]
