import socket
from contextlib import ExitStack

import pytest

from tests.support.inboxes import Chat, Mailbox


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """Some plugins have a public host built in. Should one not have been pointed here, it must reach nothing."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"something tried to reach {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def chats():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Chat(**options))


@pytest.fixture
def chat(chats):
    return chats()


@pytest.fixture
def mailbox():
    with Mailbox() as it:
        yield it
