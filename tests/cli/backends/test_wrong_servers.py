"""What `--url` makes of addresses and answers that a healthy server would not give."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

PROBLEM = {"Content-Type": "application/problem+json"}


def problem(detail):
    return json.dumps({"code": "some_code", "detail": detail})


class Canned(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.path)
        status, headers, body = self.server.replies[min(len(self.server.requests), len(self.server.replies)) - 1]
        self.send_response(status)
        for name, value in {"Content-Length": len(body.encode()), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def canned():
    """Gives its `replies` in turn, and the last one from then on."""
    with HTTPServer(("127.0.0.1", 0), Canned) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "code", "words"),
    [
        ((200, {}, "<html>Welcome</html>"), 2, "not look like a Counterfoil server"),
        ((200, {}, '{"id": "abcd"}'), 2, "not look like a Counterfoil server"),
        ((404, {}, '{"detail": "Not Found"}'), 2, "it answered 404 to POST /v1/runs"),
        ((307, {"Location": "/login?token=hunter2"}, ""), 2, "redirects to /login. That is not followed"),
        ((403, {}, "<html>No</html>"), 5, "answered 403"),
        ((413, {}, ""), 2, "answered 413"),
        ((429, {"Retry-After": "7", **PROBLEM}, problem("Too many.")), 6, "Too many. Wait 7 s."),
        ((500, PROBLEM, problem("Bad\r\n\x1b[2J\u202e")), 70, "Bad \\u001b[2J\\u202e. The run may have started"),
        ((503, PROBLEM, problem("No database.")), 6, "No database."),
        ((504, {}, "<html>Timeout</html>"), 6, "answered 504. The run may have started"),
        ((200, {"Content-Length": "100"}, "{"), 6, "was cut"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_answer_gives_one_line_and_nothing_is_sent_twice(canned, empty, reply, code, words):
    canned.replies = [reply]
    empty("run", "Hello", "--url", canned.url).refuses(code, words)
    assert canned.requests == ["/v1/runs"]


def test_a_prefix_is_looked_for_on_every_page_before_anything_is_approved(canned, project):
    [approval] = project.start(pay="ada")["approvals"]

    def page(next, *ids):
        items = [{**approval, "id": id.ljust(32, "0"), "policy_hash": ""} for id in ids]
        return 200, {}, json.dumps({"items": items, "next": next})

    canned.replies = [page("one", "abcd1"), page("two"), page(None, "abcd2")]
    project("approve", "abcd", "--url", canned.url).refuses(2, "more than one approval")
    assert canned.requests == [f"/v1/approvals?id_prefix=abcd{more}" for more in ("", "&cursor=one", "&cursor=two")]


def test_a_server_that_is_down_and_a_proxy_that_must_not_see_the_key(canned, empty):
    canned.replies = [(502, {}, "")]
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistened.getsockname()[1]}"
        proxied = {"http_proxy": canned.url, "no_proxy": "", "NO_PROXY": ""}
        empty("run", "Hello", "--url", url, **proxied).refuses(6, f"Cannot reach {url}")
    assert canned.requests == []


def test_addresses_that_cannot_be_used(canned, empty):
    place = canned.url.removeprefix("http://")
    for url in ("", "http://", place, f"ftp://{place}", f"{canned.url}x", f"{canned.url}\n", "sqlite:///a.db"):
        empty("runs", "--url", url).refuses(2, "--url must be a server's address")
    for url in (f"http://ann:hunter2@{place}", f"{canned.url}?key=hunter2"):
        refused = empty("runs", COUNTERFOIL_URL=url)
        refused.refuses(2, "$COUNTERFOIL_URL must have no user, password or query")
        assert "hunter2" not in refused.err
    assert canned.requests == []
