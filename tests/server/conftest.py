import json
from contextlib import ExitStack

import jsonschema
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


class Client:
    """A WebSocket client, which checks all that it gets against the server's own AsyncAPI document."""

    def __init__(self, socket, document):
        self.socket, self.pushed, self._document = socket, [], document

    def take(self):
        message = json.loads(self.socket.recv(30))
        schema = self._document["channels"]["live"]["messages"][message["action"]]["payload"]
        jsonschema.Draft7Validator({**schema, "components": self._document["components"]}).validate(message)
        return message

    def reply(self):
        while "ref" not in (message := self.take()):
            self.pushed.append(message)
        return message

    def ask(self, action, **payload):
        self.socket.send(json.dumps({"action": action, "payload": payload or None, "ref": action}))
        reply = self.reply()
        assert reply["ref"] == action
        return reply["payload"]

    def until(self, action, **fields):
        at = 0
        while True:
            if at == len(self.pushed):
                self.pushed.append(self.take())
            if self.pushed[at]["action"] == action and fields.items() <= (self.pushed[at]["payload"] or {}).items():
                return self.pushed[at]["payload"]
            at += 1

    def close_code(self):
        with pytest.raises(ConnectionClosed) as closed:
            self.until("nothing")
        return closed.value.rcvd.code


@pytest.fixture
def join():
    with ExitStack() as sockets:

        def join(server, token=None, prefix="", query="", **options):
            address = f"ws://127.0.0.1:{server.port}{prefix}/v1/ws{query}"
            socket = sockets.enter_context(connect(address, proxy=None, **options))
            client = Client(socket, server.http().get(f"{prefix}/asyncapi.json").json())
            client.me = token and client.ask("hello", token=token)
            return client

        yield join
