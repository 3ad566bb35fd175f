"""A stand-in for any outside service, in a process of its own. It logs every request, duplicate or not."""

import json
import subprocess
import sys
import threading
import time
import uuid
from collections import defaultdict
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service:
    """A client. Each has a log of its own, and can be pickled into another process."""

    def __init__(self, port):
        self.port, self.account = port, uuid.uuid4().hex

    def _ask(self, verb, **fields):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("POST", f"/{verb}", json.dumps({"account": self.account, **fields}, default=str))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def send(self, what, key=None, /, **arguments):
        """Returns a receipt: {"number": ...}, counting from 1. A repeated key is applied again."""
        return self._ask("send", what=what, key=key, arguments=arguments, dedupe=False)

    def send_deduplicated(self, what, key, **arguments):
        return self._ask("send", what=what, key=key, arguments=arguments, dedupe=True)

    def find(self, key):
        return next(({"number": r["number"]} for r in self._ask("log") if r["key"] == key), None)

    def requests(self, what=None):
        return [request for request in self._ask("log") if what in (None, request["what"])]

    def received(self, what=None):
        """The arguments of every request that arrived, in order."""
        return [request["arguments"] for request in self.requests(what)]

    def count(self, what=None):
        return len(self.requests(what))

    def signal(self, name):
        """With `wait`, lets a test and the code under test take turns, across processes."""
        self._ask("signal", name=name)

    def wait(self, name):
        assert self._ask("wait", name=name), f"nobody signalled {name!r}"

    def first_time(self, name):
        """True once, whichever process asks."""
        return self._ask("tick", name=name) == 1


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


def launch():
    """Returns the process and its port. It ends when its standard input closes."""
    process = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return process, int(process.stdout.readline())


class _Handler(BaseHTTPRequestHandler):
    logs = defaultdict(list)  # noqa: RUF012
    signals = defaultdict(threading.Event)  # noqa: RUF012
    ticks = defaultdict(int)  # noqa: RUF012
    lock = threading.Lock()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self._reply(request)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _reply(self, request):
        with self.lock:
            log, name = self.logs[request["account"]], (request["account"], request.get("name"))
            signal = self.signals[name]
            if self.path == "/log":
                return list(log)
            if self.path == "/tick":
                self.ticks[name] += 1
                return self.ticks[name]
            if self.path == "/send":
                earlier = [r for r in log if request["dedupe"] and r["key"] == request["key"]]
                number = earlier[0]["number"] if earlier else len(log) + 1
                log.append({**request, "number": number, "applied": not earlier})
                return {"number": number}
        return signal.wait(45) if self.path == "/wait" else signal.set()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # Clients are killed in mid-request on purpose.


if __name__ == "__main__":
    server = _Server(("127.0.0.1", 0), _Handler)
    print(server.server_port, flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
