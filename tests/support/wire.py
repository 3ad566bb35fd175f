"""A relay in front of PostgreSQL that counts round trips, and cuts a connection at a chosen byte."""

import re
import socket
import threading
from contextlib import suppress

from sqlalchemy import make_url


class Wire:
    """Connect to `url`. A round trip begins whenever a client sends after it has heard from the server.

    The `COMMIT` of a read counts as one, though nobody waits for it.
    """

    def __init__(self, url):
        url = make_url(url)
        self._server = url.host, url.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.set(port=self._listener.getsockname()[1]).render_as_string()
        self.trips = []
        """The statements of each round trip, on any connection. Clear it before what you mean to count."""
        self.carried = {"requests": 0, "replies": 0}
        """Bytes, so far."""
        self.cuts = 0
        self._cut_at, self._is_delivered = {}, None
        self._guard = threading.Lock()
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _sever(self._listener, *self._sockets)
        self._listener.close()

    def cut(self, direction, after):
        """Let `after` more bytes of "requests" or of "replies" through, and then cut the connection that has more."""
        self._cut_at[direction] = self.carried[direction] + after

    def cut_commit(self, is_delivered):
        """Cut off the client that next sends `COMMIT`. `is_delivered()` may block, and says if it arrives."""
        self._is_delivered = is_delivered

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(self._server) as server:
            self._sockets += client, server
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            session = _Session(self.trips)
            replies = threading.Thread(target=self._carry, args=("replies", server, client, session.hear), daemon=True)
            replies.start()
            self._carry("requests", client, server, session.say)
            replies.join()

    def _carry(self, direction, source, sink, note):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                with self._guard:
                    allowed = self._cut_at.get(direction, float("inf")) - self.carried[direction]
                    if is_cut := allowed < len(data):
                        data, self.cuts = data[:allowed], self.cuts + 1
                        del self._cut_at[direction]
                    self.carried[direction] += len(data)
                    is_delivered = self._is_delivered if "COMMIT" in (note(data) or ()) else None
                    if is_delivered:
                        self._is_delivered, self.cuts = None, self.cuts + 1
                if is_delivered:
                    _sever(source)
                if is_delivered is None or is_delivered():
                    sink.sendall(data)
                if is_cut or is_delivered:
                    break
        _sever(source)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)  # What was let through still arrives.


def _sever(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class _Session:
    """Reads the statements out of a client's messages."""

    def __init__(self, trips):
        self._trips, self._trip, self._unread, self._prepared = trips, None, b"", {}
        self._last_kind, self._goes_on = None, False

    def hear(self, _):
        if not self._goes_on:
            self._trip = None

    def say(self, data):
        """Return the statements that these bytes complete."""
        if self._trip is None:
            self._trip = []
            self._trips.append(self._trip)
        self._unread, before = self._unread + data, len(self._trip)
        while len(self._unread) >= 5:
            start = int(self._unread[0] != 0)  # The messages that open a session have no letter.
            end = start + int.from_bytes(self._unread[start : start + 4])
            if len(self._unread) < end:
                break
            kind, fields = self._unread[:start], self._unread[start + 4 : end].split(b"\0", 2)
            self._unread = self._unread[end:]
            if kind in (b"H", b"S"):  # `Pipeline` sends Flush just before a Sync that it does not wait for.
                self._goes_on = (self._last_kind, kind) in ((b"E", b"H"), (b"H", b"S"))
            self._last_kind = kind
            if kind == b"P":
                self._prepared[fields[0]] = fields[1]
            elif kind in (b"B", b"Q"):
                text = fields[0] if kind == b"Q" else self._prepared[fields[1]]
                self._trip.append(re.sub(r"\s+", " ", text.decode()))
        return self._trip[before:]
