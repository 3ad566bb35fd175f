"""A stand-in shop, in a process of its own. It counts what it receives, and never drops a repeat.

The desk starts it when first needed, on a loopback port that the OS picks, and it ends with the desk.
Its books stay in shop.db. To read them:  python -m desk.standin
"""

import atexit
import json
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

BOOKS = Path(__file__).resolve().parents[1] / "shop.db"

ORDERS = {
    "A1": {"items": "a desk and a lamp", "status": "delivered", "total_cents": 48_000},
    "A2": {"items": "two mugs", "status": "shipped", "total_cents": 2_400},
    "A3": {"items": "an office chair", "status": "delivered", "total_cents": 25_000},
}

_TABLES = """
CREATE TABLE IF NOT EXISTS refunds (number INTEGER PRIMARY KEY, order_id TEXT, amount_cents INTEGER, reference TEXT);
CREATE TABLE IF NOT EXISTS mails (order_id TEXT, text TEXT);
"""


class _No(Exception):
    pass


class Books:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def order(self, order_id: str) -> dict[str, Any]:
        if order_id not in ORDERS:
            raise _No(f"There is no order {order_id}. The shop has {', '.join(ORDERS)}.")
        [refunded] = self._db.execute("SELECT total(amount_cents) FROM refunds WHERE order_id = ?", [order_id])
        return {"id": order_id, **ORDERS[order_id], "refunded_cents": int(refunded[0])}

    def refund(self, order_id: str, amount_cents: int, reference: str) -> dict[str, Any]:
        order = self.order(order_id)
        if amount_cents > (left := order["total_cents"] - order["refunded_cents"]):
            raise _No(f"At most {left} cents can be refunded on order {order_id}.")
        row = self._db.execute("INSERT INTO refunds VALUES (NULL, ?, ?, ?)", [order_id, amount_cents, reference])
        return {"number": row.lastrowid, "order_id": order_id, "amount_cents": amount_cents}

    def find_refund(self, reference: str) -> dict[str, Any] | None:
        query = "SELECT number, order_id, amount_cents FROM refunds WHERE reference = ?"
        return next(map(dict, self._db.execute(query, [reference])), None)

    def mail(self, order_id: str, text: str) -> str:
        self.order(order_id)
        self._db.execute("INSERT INTO mails VALUES (?, ?)", [order_id, text])
        return "sent"

    def counts(self) -> dict[str, int]:
        [(refunds, cents)] = self._db.execute("SELECT count(*), total(amount_cents) FROM refunds")
        [(mails,)] = self._db.execute("SELECT count(*) FROM mails")
        return {"refunds": refunds, "refunded_cents": int(cents), "mails": mails}


@contextmanager
def _opened(file: Path) -> Iterator[Books]:
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.row_factory = sqlite3.Row
        connection.executescript(_TABLES)
        connection.execute("BEGIN IMMEDIATE")  # Two commands at once each start a shop on the same books.
        yield Books(connection)


def _serve(file: Path) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            routes = {"/order": Books.order, "/refund": Books.find_refund, "/counts": Books.counts}
            self._answer(routes, dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True)))

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self._answer({"/refund": Books.refund, "/mail": Books.mail}, json.loads(body))

        def _answer(self, routes: dict[str, Any], arguments: dict[str, Any]) -> None:
            if (route := routes.get(urlsplit(self.path).path)) is None:
                self.send_error(404)
                return
            try:
                with _opened(file) as books:
                    status, reply = 200, route(books, **arguments)
            except _No as refusal:
                status, reply = 422, str(refusal)
            with suppress(ConnectionError):  # The caller may have been killed. What was done stays done.
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_: Any) -> None:
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    sys.stdin.read()  # Ends when the process that started us does, however it goes.
    server.shutdown()


@contextmanager
def running(file: Path) -> Iterator[str]:
    """Start a shop on these books, and give its address."""
    command = [sys.executable, "-I", __file__, "serve", str(file)]
    # Out of reach of Ctrl-C, so that a request in flight still gets its answer.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        yield process.stdout.readline().strip()


@cache
def on_demand() -> str:
    """The address of a shop that lasts as long as this process."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(running(BOOKS))


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        _serve(Path(sys.argv[2]))
    else:
        with _opened(BOOKS) as books:
            print(json.dumps(books.counts()))
