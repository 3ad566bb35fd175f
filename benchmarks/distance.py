"""A relay on loopback that puts a server a set time away, for every contender alike.

Whatever a client sends is held for the whole delay, and replies pass at once, so each round trip pays once. Bytes are
held side by side, as on a network: a client that sends several statements without waiting pays for one. The relay
has a process of its own, so its CPU time is not counted as anybody's.
"""

import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def relay(port: int, seconds: float) -> Iterator[int]:
    """Yield a port that leads to `port`. The relay ends when its input closes, so it never outlives this process."""
    command = [sys.executable, "-I", __file__, str(port), str(seconds)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield int(process.stdout.readline())


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    with suppress(OSError):
        while True:
            if not held or select.select([source], [], [], max(0, held[0][0] - time.monotonic()))[0]:
                data = source.recv(1 << 16)
                held.append((time.monotonic() + seconds, data))
            while held and held[0][0] <= time.monotonic():
                if not (data := held.popleft()[1]):
                    sink.shutdown(socket.SHUT_WR)
                    return
                sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _connect(client: socket.socket, port: int, seconds: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_carry, args=(server, client, 0), daemon=True)
        replies.start()
        _carry(client, server, seconds)
        replies.join()


def _accept(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        threading.Thread(target=_connect, args=(listener.accept()[0], port, seconds), daemon=True).start()


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    threading.Thread(target=_accept, args=(listener, int(sys.argv[1]), float(sys.argv[2])), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()
