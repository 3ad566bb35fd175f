"""Runs a server's command, and ends it and its descendants when our process ends, even by SIGKILL.

Run as a script, at the head of a process group: supervisor.py PARENT VARIABLES COMMAND... It imports nothing of ours,
so that it starts in milliseconds.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0


def supervise(parent: int, variables: list[str], command: list[str]) -> None:
    try:  # The SDK and Python each add variables of their own.
        server = subprocess.Popen(command, env={name: os.environ[name] for name in variables if name in os.environ})
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}")
    os.close(0)
    os.close(1)  # Or the client would not see the server's end.
    signal.signal(signal.SIGTERM, lambda *_: None)
    while os.getppid() == parent and server.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            server.wait(_POLL_SECONDS)
    os.killpg(0, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():  # The SDK has seen to this. Without it the client's own group would be killed.
        os.setsid()
    supervise(int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
