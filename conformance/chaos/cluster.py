"""The processes, and what is done to them."""

import threading
import time
from contextlib import ExitStack
from functools import partial

from conformance.chaos import desk
from tests.support.postgres import Postgres
from tests.support.server import Server, Worker

LEASE = 2
SLOTS = 4  # Fewer in all than there are customers, so that some runs go through the queue and some do not.
# Dealt in shuffled rounds, so that even a short run meets each.
FAULTS = ("kill", "kill", "kill", "kill api", "freeze", "freeze", "cut", "restart database", "skew", "deploy")


class Cluster:
    def __init__(self, folder, payments, mail, without):
        self._stack, self._build = ExitStack(), partial(desk.build, payments, mail, without)
        self._postgres = self._stack.enter_context(Postgres())
        db, options = self._postgres.url(self._postgres.create()), {"env": {"COUNTERFOIL_LEASE": str(LEASE)}}
        build = partial(self._build, 0)
        self.apis = [
            self._stack.enter_context(Server(folder / f"api-{n}", db, build, arguments=["--no-worker"], **options))
            for n in range(2)
        ]
        self.workers = [
            self._stack.enter_context(
                Worker(folder / f"worker-{n}", db, build, arguments=["--concurrency", str(SLOTS)], **options)
            )
            for n in range(3)
        ]
        self._thaws = {}

    def close(self):
        self.settle()
        for process in (*self.apis, *self.workers):
            process.is_quiet = True
        self._stack.close()

    def settle(self):
        for thaw in self._thaws.values():
            thaw.join()

    def suffer(self, fault, random):
        worker = random.choice(self.workers)
        if worker in self._thaws:
            self._thaws[worker].join()
        match fault:
            case "kill":
                worker.restart()
            case "kill api":
                random.choice(self.apis).restart()
            case "freeze":
                worker.process.freeze()
                self._thaws[worker] = threading.Timer(LEASE * random.uniform(1.5, 2.5), worker.process.thaw)
                self._thaws[worker].start()
            case "cut":
                self._postgres.cut_connections()
            case "restart database":
                self._postgres.crash()
                time.sleep(random.uniform(0, 1))
                self._postgres.start()
            case "skew":
                worker.restart(partial(self._build, random.choice([-3600, 3600])))
            case "deploy":
                self.settle()
                for process in (*self.workers, *self.apis):
                    assert process.stop() == 0, process.log
                    process.start(partial(self._build, 0))
