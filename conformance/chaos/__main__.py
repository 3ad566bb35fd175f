"""python -m conformance.chaos. Exits with 1 if the checker finds anything, or with `--without`, if it does not."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

from conformance.chaos import checker, customer, desk
from conformance.chaos.cluster import Cluster
from tests.support import service

_CUSTOMERS = 16
_REJECTED = 0.05


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m conformance.chaos", description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="fixes the faults, but not the instruction that each meets")
    parser.add_argument("--without", choices=["fence", "ledger"], help="take a guard out, to see the check fail")
    return parser


def main() -> int:
    options, began = _parser().parse_args(), time.monotonic()
    if not 0 < options.faults <= options.runs:
        _parser().error("--faults must be from 1 to the number of runs")
    process, port = service.launch()
    payments, mail, diary = (service.Service(port) for _ in range(3))
    orders, totals = [f"order-{number}" for number in range(options.runs)], Counter()
    with (
        process,
        tempfile.TemporaryDirectory() as folder,
        closing(Cluster(Path(folder), partial(desk.build, payments, mail, options.without))) as cluster,
    ):
        api = customer.Api([it.url for it in cluster.apis])
        random = Random(options.seed)
        jobs = [partial(customer.order, api, diary, name, approve=random.random() > _REJECTED) for name in orders]
        suffered = cluster.endure(jobs, _CUSTOMERS, options.faults, random)
        found = list(checker.findings(api, payments, mail, diary, orders, totals))
        complaints = cluster.complaints()
    print(f"{options.runs} runs and {suffered.total()} faults in {time.monotonic() - began:.0f} s: {dict(suffered)}")
    print(dict(totals), *found[:10], f"{len(found)} findings", sep="\n")
    if found and not options.without:
        print(*complaints, sep="\n")
    # Without the fence, a replaced worker may also just go on writing.
    signs = {"ledger": ("mailed",), "fence": ("mailed", "went on")}.get(options.without)
    return int(bool(found) if signs is None else not any(f"{sign} " in it for sign in signs for it in found))


if __name__ == "__main__":
    sys.exit(main())
