"""An HTTP server and a mail server that take a request and then answer badly, and real clients' calls to them."""

import json
import smtplib
import socket
import socketserver
import struct
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler

import aiohttp
import botocore.config
import botocore.exceptions
import botocore.session
import httpx
import openai
import requests
import stripe


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def take(self):
        """Count a request, and return how to answer it. The last way stands for all later ones."""
        self.taken += 1
        return self.ways[min(self.taken, len(self.ways)) - 1]

    @property
    def port(self):
        return self.server_address[1]

    @property
    def patience(self):
        """How long a client should wait."""
        return 0.3 if "hang" in self.ways else 60


def _break_off(handler, way):
    if way == "hang":
        handler.rfile.read()  # Until the client gives up.
    if way == "reset":
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        handler.connection.close()
    return way in ("hang", "drop", "reset")


class Http(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        if _break_off(self, way := self.server.take()):
            return
        error = {"message": "No.", "code": "idempotency_key_in_use" if way == 409 else "no"}
        body = b"<html>" if way == "garble" else json.dumps({"error": error, "__type": "No"}).encode()
        self.send_response(way if isinstance(way, int) else 200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body) + 100 * (way == "cut")))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        way = self.server.ways[0]
        self.wfile.write(b"220 Hello\r\n")
        for line in self.rfile:
            command, reply = line[:4].upper(), 250
            if command == b"RCPT" and way == "drop early":
                return
            if command == b"RCPT" and way == "no such user":
                reply = 550
            if command == b"DATA":
                self.wfile.write(b"354 Go on\r\n")
                while self.rfile.readline() not in (b".\r\n", b""):
                    pass
                if _break_off(self, self.server.take()):
                    return
                reply = way if isinstance(way, int) else 250
            if command == b"QUIT":
                reply = 421 if way == "bad goodbye" else 221
            self.wfile.write(b"%d So\r\n" % reply)


@contextmanager
def serving(handler, *ways):
    """With the way "closed", the port is held but takes no connection."""
    with _Server(("127.0.0.1", 0), handler, bind_and_activate=False) as server:
        server.ways, server.taken = ways, 0
        server.server_bind()
        if ways == ("closed",):
            yield server
            return
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _url(server):
    return f"http://127.0.0.1:{server.port}"


def with_stripe(server, retries=0):
    stripe.enable_telemetry = False
    addresses = dict.fromkeys(("api", "connect", "files", "meter_events"), _url(server))
    http = stripe.RequestsClient(timeout=server.patience)
    client = stripe.StripeClient("stand-in", base_addresses=addresses, max_network_retries=retries, http_client=http)
    client.v1.refunds.create({"charge": "A1"})


_aws = botocore.session.Session()


def with_botocore(server, retries=0):
    config = botocore.config.Config(read_timeout=server.patience, retries={"max_attempts": retries}, proxies={})
    keys = {"aws_access_key_id": "stand-in", "aws_secret_access_key": "stand-in"}
    with closing(_aws.create_client("sqs", "eu-west-1", endpoint_url=_url(server), config=config, **keys)) as client:
        client.send_message(QueueUrl=f"{_url(server)}/refunds", MessageBody="A1")


def with_requests(server):
    response = requests.post(_url(server), timeout=server.patience)
    response.raise_for_status()
    response.json()


def with_httpx(server):
    httpx.post(_url(server), timeout=server.patience).raise_for_status().json()


async def with_async_httpx(server):
    async with httpx.AsyncClient(timeout=server.patience) as client:
        (await client.post(_url(server))).raise_for_status().json()


async def with_aiohttp(server):
    timeout = aiohttp.ClientTimeout(sock_read=server.patience)
    async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as client, client.post(_url(server)) as it:
        await it.json()


def with_urllib(server):
    with urllib.request.urlopen(_url(server), b"", server.patience) as response:
        response.read()


def with_openai(server):
    with openai.OpenAI(base_url=_url(server), api_key="stand-in", max_retries=0, timeout=server.patience) as client:
        client.images.generate(prompt="A receipt")


def with_smtplib(server):
    with smtplib.SMTP("127.0.0.1", server.port, local_hostname="shop.test", timeout=server.patience) as smtp:
        smtp.sendmail("desk@shop.test", "alice@shop.test", "Refunded.")


BASE_ERRORS = {
    with_stripe: stripe.StripeError,
    with_botocore: (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError),
    with_requests: requests.RequestException,
    with_httpx: httpx.HTTPError,
    with_async_httpx: httpx.HTTPError,
    with_aiohttp: aiohttp.ClientError,
    with_urllib: urllib.error.URLError,
    with_openai: openai.OpenAIError,
    with_smtplib: smtplib.SMTPException,
}
