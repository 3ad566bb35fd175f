"""Where notices arrive: a real mail server, and a stand-in for a chat service's host. Both are on loopback."""

import asyncio
import email
import email.policy
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.smtp import SMTP

from tests.support.service import eventually


def links(text):
    return re.findall(r"https?://[^\s<>|\"()]+", text)


class Mailbox:
    """It refuses the recipient nobody@example.com."""

    def __init__(self):
        self.mails, self._loop = [], asyncio.new_event_loop()
        listening = self._loop.create_server(lambda: SMTP(self, hostname="localhost", loop=self._loop), "127.0.0.1", 0)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.close()

    def address(self, to="dana@example.com"):
        return f"mailto://127.0.0.1:{self._server.sockets[0].getsockname()[1]}?from=desk@example.com&to={to}"

    def mail(self, number):
        """Waits for it. The first is 1."""
        eventually(lambda: len(self.mails) >= number, 90)
        return self.mails[number - 1]

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address == "nobody@example.com":
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


class Chat(ThreadingHTTPServer):
    """`reply` gives the status of each answer, and may take its time. `posts` has what was answered with 200."""

    TOKEN = "s3cretT0ken"

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.reply, self.attempts, self.posts, self.host = lambda: 200, [], [], f"127.0.0.1:{self.server_port}"
        self.address = f"json://{self.host}/{self.TOKEN}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def titles(self):
        return [it["title"] for it in self.posts]

    def handle_error(self, *_):
        pass  # Senders give up, and are killed, in mid-request on purpose.


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.attempts.append(self.path)
        if (status := self.server.reply()) == 200:
            self.server.posts.append(post)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *_):
        pass
