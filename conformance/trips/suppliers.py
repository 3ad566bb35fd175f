"""An airline, a hotel and a bank, outside the cluster. Each logs what it did for each trip.

The airline drops repeats of an idempotency key, as all three do for cancellations. The hotel and the bank carry out
every booking and transfer that reaches them, so a second send shows in the log.
"""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from socketserver import ThreadingMixIn
from xmlrpc.server import SimpleXMLRPCServer

from conformance.trips.plans import BANK_SECONDS

# Time in which a fault can fall between a request and its record.
_REPLY_SECONDS = 0.05
_SETTLES_AFTER = {"prompt": 0.3, "doubled": 0.3, "lost": 0.3, "late": BANK_SECONDS + 2, "very late": 25}


@dataclass(frozen=True)
class Entry:
    what: str
    number: int
    """Of the booking or transfer that it is about."""
    key: str | None = None


class Suppliers:
    def __init__(self, plans):
        self.logs = {plan.trip: [] for plan in plans}
        self.api = None  # The bank's client, once there is a cluster.
        self.settlements = []
        self._plans, self._numbers = {plan.trip: plan for plan in plans}, itertools.count(1)
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(256)

    def note(self, trip, what, number=None, key=None, *, once=False):
        with self._lock:
            if not (once and (entry := self._find(trip, what, key))):
                self.logs[trip].append(entry := Entry(what, number or next(self._numbers), key))
            return entry

    def _find(self, trip, what, key):
        return next((entry for entry in self.logs[trip] if (entry.what, entry.key) == (what, key)), None)

    def _dispatch(self, method, arguments):
        reply = getattr(self, method)(*arguments)
        time.sleep(_REPLY_SECONDS)
        return reply

    def book(self, trip, what, key):
        """Return the booking's number, or None if there is no room."""
        if what == "hotel" and self._plans[trip].hotel == "full":
            return None
        return self.note(trip, what, key=key, once=what == "flight").number

    def find(self, trip, what, key):
        return (entry := self._find(trip, what, key)) and entry.number

    def cancel(self, trip, what, number, key):
        """Return whether the booking was cancelled, or the transfer refunded."""
        if what == "hotel" and self._plans[trip].hotel == "no refunds":
            return False
        return bool(self.note(trip, f"{what} cancelled", number, key, once=True))

    def transfer(self, trip, card, key):
        """Accept a transfer, and return its reference."""
        plan, begun = self._plans[trip], self.note(trip, "transfer", key=key)
        self.settlements.append(settlement := self._pool.submit(self._settle, plan, begun, card))
        if plan.callback == "early":
            settlement.result()
        return begun.number

    def _settle(self, plan, begun, card):
        time.sleep(_SETTLES_AFTER.get(plan.callback, 0))
        self.note(plan.trip, "charge" if card == "good" else "refusal", begun.number, begun.key)
        outcome = {"outcome": "applied", "result": begun.number} if card == "good" else {"outcome": "declined"}
        body = {"reference": begun.key if plan.callback_names == "key" else begun.number, **outcome}

        def call_back(_):
            reply = self.api.request("POST", "/completions", json=body)
            self.note(plan.trip, "callback taken" if reply.is_success else "callback refused", begun.number)

        with ThreadPoolExecutor(2) as twins:
            list(twins.map(call_back, range({"lost": 0, "doubled": 3}.get(plan.callback, 1))))

    def status(self, trip, key, reference):
        """Return the last thing that the bank did under a key, with the transfer's number."""
        lookup = self._plans[trip].lookup
        entry = next(filter(None, (self._find(trip, what, key) for what in ("charge", "refusal", "transfer"))), None)
        if entry is None or lookup == "is down":
            return "unseen", None
        return "denied" if entry.what == "transfer" and lookup == "lags" and reference else entry.what, entry.number


class _Server(ThreadingMixIn, SimpleXMLRPCServer):
    daemon_threads, request_queue_size = True, 256

    def handle_error(self, *_):
        pass  # Workers are killed in mid-request on purpose.


@contextmanager
def serving(suppliers):
    """Yield the URL at which the workers reach the suppliers."""
    with _Server(("127.0.0.1", 0), logRequests=False, allow_none=True) as server:
        server.register_instance(suppliers)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
