"""Forks a new process for each job. The hash seed is fixed when Python starts, so each seed has its own server.

A server imports everything and runs a program once before it serves, which would otherwise be most of a job's time.
"""

import faulthandler
import gc
import os
import pickle
import socket
import socketserver
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Self

from conformance.programs.model import Kill
from conformance.programs.worker import Job, work

# A process that lives this long has hung. It writes its threads' stacks and exits.
_HUNG_SECONDS = 180


class Died(Exception):
    """The process ended before its job did."""


class ForkServer:
    def __init__(self, hash_seed: int, folder: Path, warm_up: Job) -> None:
        self._address = str(folder / f"{hash_seed}.socket")
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, self._address],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        with self._process.stdin as pipe:
            pickle.dump(warm_up, pipe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()

    def wait_until_ready(self) -> None:
        if not self._process.stdout.readline():
            raise SystemExit("A fork server could not start. Its error is above.")

    def run(self, job: Job) -> Kill | None:
        """Do the job in a new process, and return what `work` does."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._address)
            connection.sendall(pickle.dumps(job))
            with connection.makefile("rb") as replies:
                reply = replies.read()
        if not reply:
            raise Died
        return pickle.loads(reply)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        job: Job = pickle.load(self.rfile)
        with (job.folder / "stderr.txt").open("a") as errors:
            os.dup2(errors.fileno(), sys.stderr.fileno())
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        try:
            self.wfile.write(pickle.dumps(work(job)))
        except BaseException:
            traceback.print_exc()


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = max_children = 128

    def __init__(self, address: str, parent: int) -> None:
        super().__init__(address, _Handler)
        self._parent = parent

    def service_actions(self) -> None:
        super().service_actions()
        if os.getppid() != self._parent:
            sys.exit()


def _serve(address: str) -> None:
    parent = os.getppid()
    work(pickle.load(sys.stdin.buffer))
    gc.collect()
    gc.freeze()  # Or each child's first collection would walk, and so copy, all of the server's memory.
    with _Server(address, parent) as server, suppress(KeyboardInterrupt):
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    _serve(sys.argv[1])
