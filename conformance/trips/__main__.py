"""python -m conformance.trips. Exits with 1 if the checker finds anything, or with `--without`, if it does not."""

import argparse
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from conformance.chaos.cluster import Cluster
from conformance.chaos.customer import Api
from conformance.trips import agency, checker, plans
from conformance.trips.suppliers import Suppliers, serving
from conformance.trips.traveller import travel

_TRAVELLERS = 24
_QUIET_SECONDS = 2
_PATIENCE = 300
# For each guard: what the checker has to say once it is out, and the choices with which a trip depends on it.
_GUARDS = {
    "no-resend": ("sent to the bank", {"callback": "very late", "lookup": "lags"}),
    "early": ("lost a callback", {"callback": "early", "callback_names": "reference", "lookup": "is down"}),
    "inbox": ("half done", {"hotel": "no refunds", "passport": "lost"}),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m conformance.trips", description=__doc__)
    parser.add_argument("--trips", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="fixes the trips and the faults, but not how they meet")
    parser.add_argument("--without", choices=_GUARDS, help="take a guard out, to see the check fail")
    return parser


def _all(api: Api, path: str, **filters: str) -> list[dict]:
    found, cursor = [], {}
    while True:
        page = api.call("GET", path, params={"limit": 1000, **filters, **cursor})
        found += page["items"]
        if not (cursor := page["next"] and {"cursor": page["next"]}):
            return found


def _inbox(api: Api) -> dict[str, list[dict]]:
    """Return what waits for a person, by trip."""
    inbox = defaultdict(list)
    for kind, items in (
        ("unknown", _all(api, "/effects", status="unknown")),
        ("stuck undo of", _all(api, "/waits", kind="stuck_undo")),
    ):
        for item in items:
            inbox[item["thread"]].append({"kind": kind, "name": item["name"], "reference": item.get("reference")})
    return inbox


def _at_rest(api: Api, suppliers: Suppliers) -> tuple[dict, dict]:
    """Return the logs and the inbox, once nothing more happens without a person."""

    def is_busy() -> bool:
        return (
            not all(it.done() for it in suppliers.settlements)
            or any(_all(api, "/runs", status=status) for status in ("queued", "running"))
            or any(wait["until"] for wait in _all(api, "/waits"))
        )

    deadline, before = time.monotonic() + _PATIENCE, None
    while True:
        now = None if is_busy() else ({trip: [*log] for trip, log in suppliers.logs.items()}, _inbox(api))
        if now is not None and now == before:
            return now
        if time.monotonic() > deadline:
            raise TimeoutError(f"The cluster did not come to rest. It waits for: {_all(api, '/waits')[:10]}")
        before = now
        time.sleep(_QUIET_SECONDS if now else 0.5)


def _tell(api: Api, trip: str, log: list) -> None:
    print(f"\n{trip}'s log:", ", ".join(f"{entry.what} {entry.number}" for entry in log))
    for event in _all(api, "/events", thread=trip):
        print("   ", event["at"][11:22], event["run_id"], event["kind"], event["data"])


def main() -> int:
    options, began = _parser().parse_args(), time.monotonic()
    if not 0 < options.faults <= options.trips:
        _parser().error("--faults must be from 1 to the number of trips")
    random = Random(options.seed)
    sign, choices = _GUARDS.get(options.without, ("", {}))
    dealt = [replace(plan, **choices) for plan in plans.deal(options.trips, random)]
    suppliers = Suppliers(dealt)
    with serving(suppliers) as url, tempfile.TemporaryDirectory() as name:
        (policy := Path(name) / "policy.yaml").write_text(agency.POLICY)
        build = partial(agency.build, url, options.without)
        with closing(Cluster(Path(name), build, COUNTERFOIL_POLICY=str(policy))) as cluster:
            urls, key = [it.url for it in cluster.apis], cluster.apis[0].key
            api, suppliers.api = Api(urls, key("agency", "operator")), Api(urls, key("bank", "service"))
            consulate = Api(urls, key("consulate", "service"))
            journeys = [partial(travel, api, consulate, suppliers, plan) for plan in dealt]
            suffered = cluster.endure(journeys, _TRAVELLERS, options.faults, random)
            logs, inbox = _at_rest(api, suppliers)
            for settlement in suppliers.settlements:
                settlement.result()
            found = [(trip, it) for trip, log in logs.items() for it in checker.findings(log, inbox[trip])]
            for trip in [] if options.without else [*dict(found)][:3]:
                _tell(api, trip, logs[trip])
            complaints = cluster.complaints()
    print(f"{options.trips} trips and {suffered.total()} faults in {time.monotonic() - began:.0f} s: {dict(suffered)}")
    for ended, count in Counter(checker.outcome(log, inbox[trip]) for trip, log in logs.items()).most_common():
        print(f"{count / options.trips:6.1%} {ended} ({count})")
    print("Inbox:", dict(Counter(f"{it['kind']} {it['name']}" for items in inbox.values() for it in items)))
    print("Logs:", dict(Counter(entry.what for log in logs.values() for entry in log)))
    print(*(f"{trip} {finding}" for trip, finding in found[:10]), f"{len(found)} findings", sep="\n")
    if options.without:
        return int(not any(sign in finding for _, finding in found))
    if found:
        print(*complaints, sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
