"""Running a closure in a real process, and killing or freezing that process at a named point."""

import itertools
import multiprocessing
import os
import signal
import threading
import traceback

import cloudpickle

from counterfoil.core import faults
from counterfoil.testing.points import at as at
from counterfoil.testing.points import die as die
from counterfoil.testing.points import freeze as freeze

# A fork server has the imports done already, so that a new process costs milliseconds.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preload"])


def freeze_anywhere():
    signal.raise_signal(signal.SIGSTOP)


def meeting(point, parties):
    """A hook that holds the first few threads to reach the point until all of them have."""
    barrier, arrivals = threading.Barrier(parties, timeout=30), itertools.count(1)

    def hook(name):
        if name == point and next(arrivals) <= parties:
            barrier.wait()

    return hook


def _main(payload, pipe):
    work, hooks = cloudpickle.loads(payload)
    faults.hooks.extend(hooks)
    try:
        outcome = True, work()
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(cloudpickle.dumps(outcome))


class Process:
    """Build graphs and apps inside `work`: only plain values and functions cross over."""

    def __init__(self, work, *hooks):
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_main, args=(cloudpickle.dumps((work, hooks)), theirs), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self._process.kill()
        self._process.join()

    def terminate(self):
        self._process.terminate()

    def exit_code(self, seconds=0):
        """None if it is still running after that long."""
        self._process.join(seconds)
        return self._process.exitcode

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def outcome(self):
        """(True, result), or (False, None) if SIGKILL ended it."""
        with self, self._pipe:
            assert self._pipe.poll(90), "the process hung"
            try:
                returned, value = cloudpickle.loads(self._pipe.recv_bytes())
            except EOFError:
                self._process.join()
                assert self._process.exitcode == -signal.SIGKILL
                return False, None
        assert returned, value
        return True, value

    def result(self):
        survived, value = self.outcome()
        assert survived, "the process was killed"
        return value


def killed(work, point=None, nth=1):
    """Run `work`, which must die by SIGKILL: at the point if one is given, or else by its own `die()`."""
    survived, _ = Process(work, *([at(point, die, nth)] if point else [])).outcome()
    assert not survived, "the process was meant to die"
