"""The process behind `serve --workers`. It loads no project and opens no database.

Each worker is the same command run again, and is a whole server but for the listening socket. The supervisor accepts
connections and deals them out in turn, replaces a worker that ends, counts the rate, and passes on notifications.

Uvicorn's and Gunicorn's supervisors have workers accept from one socket, which gives most of a burst to whichever
wakes first, and a keep-alive client then stays there. `SO_REUSEPORT` spreads only on Linux, and lets a second server
share the port unnoticed. Neither gives workers a way to reach each other.
"""

import asyncio
import json
import logging
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from counterfoil.core.errors import InvalidInput
from counterfoil.server.auth.rate_limit import RateLimit
from counterfoil.server.listener import listen, url_of
from counterfoil.server.options import Options
from counterfoil.server.workers.link import VARIABLE, Messages

log = logging.getLogger("counterfoil")

# A worker that leaves a connection untaken for this long, or this many of them, is passed over until it catches up.
_STUCK_SECONDS, _STUCK_CONNECTIONS = 1.0, 64
# Past this, notifications for a worker that is not reading are dropped. It polls too.
_UNREAD_BYTES = 1 << 16
# Longer than a worker takes to end after its drain.
_ENDING_SECONDS = 10
_LONGEST_REST = 30.0
_RETRY_SECONDS = 0.02


def supervise(
    options: Options, address: tuple[str, int], environment: Mapping[str, str], announce: Callable[[str, str], None]
) -> int:
    """Serve until SIGTERM or SIGINT, and return 0, or else the exit code of a worker that has refused to start."""
    if not hasattr(socket, "send_fds"):
        raise InvalidInput("Several workers need Linux, macOS or another Unix. Use --workers 1.")
    listen(*address).close()  # Refused now, before a worker has claimed any run.
    if options.log_format == "json":
        from counterfoil.server import json_logs

        json_logs.write_as_json()
    return asyncio.run(_Supervisor(options, environment).run(address, announce))


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, messages: Messages, connections: socket.socket) -> None:
        self.process, self.messages, self.connections = process, messages, connections
        self.id: str | None = None
        """Its id among the database's workers, once it has started."""
        self.is_serving = False
        self.untaken: deque[tuple[socket.socket, float]] = deque()

    def offer(self, connection: socket.socket) -> bool:
        """Send the worker a connection, unless it is in no state to take one."""
        waited = time.monotonic() - self.untaken[0][1] if self.untaken else 0
        if not self.is_serving or waited > _STUCK_SECONDS or len(self.untaken) >= _STUCK_CONNECTIONS:
            return False
        try:
            socket.send_fds(self.connections, [b"."], [connection.fileno()])
        except OSError:
            return False
        self.untaken.append((connection, time.monotonic()))
        return True

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()


class _Supervisor:
    def __init__(self, options: Options, environment: Mapping[str, str]) -> None:
        self._options, self._environment, self._started_at = options, environment, time.time()
        self._rate = RateLimit(options.rate)
        self._workers: deque[_Worker] = deque()
        """The next to be given a connection is first."""
        self._has_one_started, self._all_started, self._stopping = False, asyncio.Event(), asyncio.Event()
        self._authentication, self._exit_code = "", 0
        self._dealing: set[asyncio.Task[None]] = set()

    async def run(self, address: tuple[str, int], announce: Callable[[str, str], None]) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        keepers = [asyncio.create_task(self._keep_one(is_first=not it)) for it in range(self._options.workers)]
        accepting = asyncio.create_task(self._accept(address, announce))
        for task in (*keepers, accepting):  # Each goes on until the stop, unless it fails.
            task.add_done_callback(lambda _: None if self._stopping.is_set() else self._stop())
        await self._stopping.wait()
        accepting.cancel()
        await asyncio.wait(keepers, timeout=self._options.drain + _ENDING_SECONDS)
        for worker in self._workers:
            log.warning("Worker %d has not ended after its drain, and is being killed.", worker.process.pid)
            worker.kill()
        await asyncio.gather(*keepers)
        with suppress(asyncio.CancelledError):
            await accepting
        return self._exit_code

    def _stop(self) -> None:
        """Have the workers drain. It is a message, since a terminal or systemd may have sent them the signal too."""
        self._stopping.set()
        for worker in self._workers:
            if worker.id is None:
                worker.kill()
            else:
                worker.messages.send("stop")

    async def _accept(self, address: tuple[str, int], announce: Callable[[str, str], None]) -> None:
        await self._all_started.wait()
        with listen(*address) as listener:
            listener.setblocking(False)
            announce(url_of(address[0], listener), self._authentication)
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # The client has left, or there are no descriptors to spare for now.
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    await self._deal(connection)

    async def _deal(self, connection: socket.socket) -> None:
        while not self._stopping.is_set():
            for _ in range(len(self._workers)):
                self._workers.rotate(-1)
                if self._workers[-1].offer(connection):
                    return
            await asyncio.sleep(_RETRY_SECONDS)
        connection.close()

    async def _keep_one(self, *, is_first: bool) -> None:
        """Keep one worker going. A replacement that cannot start is tried again, for as long as others are serving."""
        rest = 0.0
        while not self._stopping.is_set():
            worker = await self._start(is_first=is_first)
            code, is_first = await self._attend(worker), False
            if self._stopping.is_set():
                return
            is_tried_again = self._all_started.is_set() and (code < 0 or any(it.is_serving for it in self._workers))
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            if worker.id is None and not is_tried_again:
                if code <= 0:  # Otherwise it has said why.
                    log.warning("Worker %d %s as it started.", worker.process.pid, how)
                self._exit_code = max(code, 1)
                return
            rest = 0 if worker.id else min(max(2 * rest, 1), _LONGEST_REST)
            log.warning("Worker %d %s. Starting another%s.", worker.process.pid, how, f" in {rest:g} s" if rest else "")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), rest)

    async def _start(self, *, is_first: bool) -> _Worker:
        (messages, their_messages), (connections, their_connections) = socket.socketpair(), socket.socketpair()
        with their_messages, their_connections:
            inherited = their_messages.fileno(), their_connections.fileno()
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, *sys.orig_argv[1:]),
                env={**self._environment, VARIABLE: json.dumps([*inherited, self._started_at, is_first])},
                pass_fds=inherited,
                preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_IGN),  # No traceback while it loads.
            )
        connections.setblocking(False)
        self._workers.append(worker := _Worker(process, await Messages.over(messages), connections))
        if self._stopping.is_set():
            worker.kill()
        # The first starts alone, so that only it migrates, warns or refuses. Meanwhile the others import.
        if is_first or self._has_one_started:
            worker.messages.writer.write(b"\n")
        return worker

    async def _attend(self, worker: _Worker) -> int:
        """Answer a worker until it has ended, and return its exit code."""
        listening = asyncio.create_task(self._listen(worker))
        code = await worker.process.wait()
        worker.is_serving = False
        await asyncio.wait([listening], timeout=_STUCK_SECONDS)  # A process that it forked may hold its socket open.
        listening.cancel()
        self._workers.remove(worker)
        worker.messages.writer.close()
        worker.connections.close()
        for connection, _ in worker.untaken:
            self._dealing.add(task := asyncio.create_task(self._deal(connection)))
            task.add_done_callback(self._dealing.discard)
        if worker.id is not None and code != 0:
            self._tell_others(worker, "died", worker.id)
        return code

    async def _listen(self, worker: _Worker) -> None:
        async for message in worker.messages:
            match message:
                case ["notify", *_]:
                    self._tell_others(worker, *message)
                case ["count", tenant]:
                    worker.messages.send("wait", await self._rate.count(tenant))
                case ["took"]:
                    worker.untaken.popleft()[0].close()
                case ["leaving"]:
                    worker.is_serving = False
                case ["started", worker_id, authentication]:
                    worker.id, worker.is_serving, self._authentication = worker_id, True, authentication
                    self._note_started(worker)

    def _note_started(self, worker: _Worker) -> None:
        if not self._has_one_started:
            self._has_one_started = True
            for other in (it for it in self._workers if it is not worker):
                other.messages.writer.write(b"\n")
        if sum(it.is_serving for it in self._workers) == self._options.workers:
            self._all_started.set()

    def _tell_others(self, sender: _Worker, *message: object) -> None:
        for it in self._workers:
            if it is not sender and it.id and it.messages.writer.transport.get_write_buffer_size() < _UNREAD_BYTES:
                it.messages.send(*message)
