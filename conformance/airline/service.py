"""The stand-in airline, and the unreliable network in front of it. It runs in a process of its own.

It never deduplicates: a write is carried out as often as it arrives, whatever its key. But it can say for
good that a key was not applied. Every attempt takes a ticket first, and that answer voids the key's
outstanding tickets, so a request still on its way is turned back while a later one with the same key is not.
"""

import itertools
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from conformance.airline.kills import Fate
from conformance.airline.recordings import Conversation

Request = dict[str, Any]

# Only reached when the other party has died. Below the client's own timeout, so that this is what it hears.
_PATIENCE = 30


class Books:
    """The airline itself. Its log has a line for every write that arrived and every question about a key."""

    def __init__(self, conversations: list[Conversation], log: Path, *, fences: bool) -> None:
        self._messages = {conversation.name: conversation.messages for conversation in conversations}
        self._log, self._fences = log, fences
        self._numbers = itertools.count(1)
        self._tickets: dict[str, set[int]] = {}
        self._results: dict[str, str] = {}
        self._lock = threading.Lock()
        log.write_text("")

    def ticket(self, request: Request) -> int:
        with self._lock:
            number = next(self._numbers)
            self._tickets.setdefault(request["key"], set()).add(number)
            return number

    def write(self, request: Request) -> str | None:
        with self._lock:
            if request["ticket"] not in self._tickets.get(request["key"], ()):
                self._note("fenced", request)
                return None
            self._note("write", request)
            # The position only picks the recorded reply. A repeat gets it again, and so looks fine to the agent.
            result: str = self._messages[request["write"]["conversation"]][request["write"]["position"]].text
            self._results[request["key"]] = result
            return result

    def outcome(self, request: Request) -> str | None:
        with self._lock:
            if self._fences:
                self._tickets.pop(request["key"], None)
            result = self._results.get(request["key"])
            self._note("never_applied" if result is None else "found", request)
            return result

    def _note(self, event: str, request: Request) -> None:
        with self._log.open("a", encoding="utf-8") as log:
            log.write(json.dumps({"event": event, **request}) + "\n")


class Network:
    """Passes writes on, but can hold one at a chosen point until its sender has been killed."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._fate: Fate | None = None
        self._late: list[Request] = []
        self._caught, self._killed, self._released = (threading.Semaphore(0) for _ in range(3))

    def write(self, request: Request) -> str | None:
        # The worst moment for a straggler: its key has just been given a new ticket.
        self.flush({})
        fate, self._fate = self._fate, None
        if fate is None:
            return self._books.write(request)
        if fate is Fate.APPLIED:
            self._books.write(request)
        self._caught.release()
        self._killed.acquire(timeout=_PATIENCE)
        if fate is Fate.SLOW:
            self._books.write(request)
        elif fate is Fate.LATE:
            self._late.append(request)
        self._released.release()
        return None

    def trap(self, request: Request) -> None:
        self._fate = Fate(request["fate"])

    def caught(self, _: Request) -> bool:
        return self._caught.acquire(timeout=_PATIENCE)

    def release(self, _: Request) -> bool:
        self._killed.release()
        return self._released.acquire(timeout=_PATIENCE)

    def flush(self, _: Request) -> None:
        while self._late:
            self._books.write(self._late.pop(0))


def serve(conversations: list[Conversation], log: Path, fences: bool, parent: Connection) -> None:
    """Sends its port to the parent, and serves until the parent closes the pipe or dies."""
    books = Books(conversations, log, fences=fences)
    network = Network(books)
    verbs: list[Callable[[Request], object]] = [books.ticket, books.outcome, network.write]
    verbs += [network.trap, network.caught, network.release, network.flush]
    routes = {f"/{verb.__name__}": verb for verb in verbs}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            if not body or len(body) < length:  # Its sender was killed part of the way through.
                return
            reply = json.dumps(routes[self.path](json.loads(body))).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    parent.send(server.server_port)
    with suppress(EOFError):
        parent.recv()
