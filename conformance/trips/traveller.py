"""One traveller's part, through `/v1`. What they were told goes into the trip's log, for the checker."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

from conformance.trips.plans import PASSPORT_SECONDS

_POLL = 1.0
_PATIENCE = 120  # With no change in the run.


def travel(api, consulate, suppliers, plan):
    for card in plan.cards:
        order = _Order(api, consulate, suppliers, plan, card)
        if not order.see_through():
            return
    if plan.ending in ("undone", "cancelled"):
        order.undo("undo")


class _Order:
    def __init__(self, api, consulate, suppliers, plan, card):
        self._api, self._consulate, self._plan = api, consulate, plan
        self._log, self._note = suppliers.logs[plan.trip], partial(suppliers.note, plan.trip)
        self._once = {"Idempotency-Key": f"{plan.trip}-{card}"}
        self._input = {"trip": plan.trip, "card": card, "fails": plan.ending == "fails"}
        self._is_over = Event()

    def see_through(self):
        """Order the trip, and return whether its run came to an end by itself."""
        began, rooms = time.monotonic(), self._rooms()
        body = {"input": self._input, "thread": self._plan.trip}
        started = self._api.request("POST", "/runs", json=body, headers=self._once)
        if not started.is_success:  # The undo of an earlier order still has the thread.
            return False
        self._path = f"/runs/{started.json()['id']}"
        self._note("order")
        with ThreadPoolExecutor(1) as pool:
            passport = pool.submit(self._bring_passport, began, rooms)
            try:
                return self._follow()
            finally:
                self._is_over.set()
                passport.result()

    def _rooms(self):
        return sum(entry.what == "hotel" for entry in self._log)

    def _bring_passport(self, not_asked_at, rooms):
        """The wait begins after the room is booked, so its deadline is at least the timeout after `not_asked_at`."""
        when = self._plan.passport
        while when != "early" and not self._is_over.wait(0.05):
            now = time.monotonic()
            if self._rooms() > rooms:
                break
            not_asked_at = now
        time.sleep({"prompt": 0.5, "late": PASSPORT_SECONDS + 1}.get(when, 0))
        for _ in range({"lost": 0, "doubled": 2}.get(when, 1)):
            path = f"/threads/{self._plan.trip}/signals/passport"
            reply = self._consulate.request("POST", path, json={"value": "X1"}, headers=self._once)
            if reply.is_success and time.monotonic() < not_asked_at + PASSPORT_SECONDS:
                self._note("passport in time")

    def _follow(self):
        if self._plan.ending == "cancelled":
            time.sleep(self._plan.patience)
            self._note("cancelling")
            if self.undo("cancel", undo=True):
                return False
        seen, deadline = None, 0.0
        while (run := self._api.call("GET", self._path))["status"] not in ("succeeded", "failed", "cancelled"):
            if any(wait["kind"] == "effect" for wait in run["waits"]) and run == seen:
                return False
            if run != seen:
                seen, deadline = run, time.monotonic() + _PATIENCE
            elif time.monotonic() > deadline:
                self._note("gave up")
                return False
            time.sleep(_POLL)
        return True

    def undo(self, action, **body):
        if is_taken := self._api.request("POST", f"{self._path}/{action}", json=body).is_success:
            self._note("undo taken")
        return is_taken
