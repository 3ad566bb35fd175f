"""The processes, and what is done to them."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from tests.support.postgres import Postgres
from tests.support.server import Server, Worker
from tests.support.service import eventually

LEASE = 2
SLOTS = 4  # Fewer in all than there are customers, so that some runs go through the queue and some do not.
# Dealt in shuffled rounds, so that even a short run meets each.
FAULTS = ("kill", "kill", "kill", "kill api", "freeze", "freeze", "cut", "restart database", "skew", "deploy")


def _with_skew(build, skew):
    if skew:
        seconds, nanoseconds = time.time, time.time_ns
        time.time, time.time_ns = lambda: seconds() + skew, lambda: nanoseconds() + skew * 10**9
    return build()


class Cluster:
    def __init__(self, folder, build, **env):
        """`build` returns the graph, in each process."""
        self._stack, self._build = ExitStack(), partial(_with_skew, build)
        self._postgres = self._stack.enter_context(Postgres())
        db, options = self._postgres.url(self._postgres.create()), {"env": {"COUNTERFOIL_LEASE": str(LEASE), **env}}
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

    def complaints(self):
        """Return the commonest lines of the processes' logs."""
        lines = Counter(line[:160] for it in (*self.apis, *self.workers) for line in it.log.splitlines())
        return [f"{count} x {line}" for line, count in lines.most_common(30)]

    def endure(self, jobs, at_once, faults, random):
        """Run the jobs, with this many faults spread among them. Return how many there were of each kind."""
        plan = [fault for _ in range(0, faults, len(FAULTS)) for fault in random.sample(FAULTS, len(FAULTS))]
        spacing, suffered, futures = len(jobs) // faults, Counter(), []
        with ThreadPoolExecutor(at_once) as pool:
            for number, job in enumerate(jobs):
                futures.append(pool.submit(job))
                # Jobs are let in as the faults go by, so that every fault has runs to fall on.
                if (number + 1) % spacing == 0 and suffered.total() < faults:
                    eventually(lambda: sum(not it.done() for it in futures) <= at_once, 300)
                    time.sleep(random.uniform(0.1, 0.6))
                    self.suffer(fault := plan[suffered.total()], random)
                    suffered[fault] += 1
                    print(f"{sum(it.done() for it in futures):>5} over; {fault}", flush=True)
            for future in futures:
                future.result()
        self.settle()
        return suffered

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
