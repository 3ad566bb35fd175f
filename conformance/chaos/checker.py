"""Reads the services' logs, the customers' diary and the public API, and nothing else."""

from collections import Counter
from collections.abc import Iterator


def findings(api, payments, mail, diary, orders, totals: Counter) -> Iterator[str]:
    refunds = payments.requests()
    paid = Counter(it["arguments"]["order"] for it in refunds if it["applied"])
    mailed = Counter(it["order"] for it in mail.received())
    approved = {it["order"] for it in diary.received("approved")}
    followed = {it["order"]: it for it in diary.received("followed")}
    totals.update({"refunds": paid.total(), "resends dropped": len(refunds) - paid.total(), "mails": mailed.total()})
    for order in orders:
        if paid[order] != (order in approved):
            yield f"{order} was {'' if order in approved else 'not '}approved, and refunded {paid[order]} times"
        if mailed[order] > 1:
            yield f"{order} was mailed {mailed[order]} times"
        runs = api.call("GET", "/runs", params={"thread": order})["items"]
        if order not in followed or [run["id"] for run in runs] != [followed[order]["run"]]:
            yield f"{order} does not have exactly the run that was accepted"
            continue
        [run], seen = runs, followed[order]["events"]
        unknown = [effect["name"] for effect in run["effects"] if effect["status"] == "unknown"]
        totals.update({run["status"]: 1, "unknown mails": len(unknown)})
        if (run["status"], unknown) not in (("succeeded", []), ("waiting", ["notify"])):
            yield f"{order} is {run['status']}, with {unknown} unknown: {run['error']}"
        elif run["status"] == "succeeded" and not mailed[order]:
            yield f"{order} succeeded, and was not mailed"
        record = api.call("GET", "/events", params={"thread": order, "limit": 1000})["items"]
        record = [[event["seq"], event["kind"]] for event in record]
        kinds = [kind for _, kind in record]
        totals.update({"takeovers": kinds.count("run.recovered"), "events streamed": len(seen)})
        if [seq for seq, _ in record] != list(range(1, len(record) + 1)) or seen != record[: len(seen)]:
            yield f"{order} has a gap or a repeat in its stream"
        elif seen != record and f"run.{run['status']}" not in [kind for _, kind in seen[-1:]]:
            # A customer leaves a run that waits on an unknown mail. A thawed worker may then bring its receipt.
            news = [kind for kind in kinds[len(seen) :] if kind.startswith(("effect.", "approval."))]
            if kinds[len(seen) - 1] == "run.waiting" and news == ["effect.committed"]:
                totals.update({"late receipts": 1})
            else:
                yield f"{order} is {run['status']}, and its stream stopped before {kinds[len(seen) :]}"
        if "run.succeeded" in kinds[:-1]:
            yield f"{order} went on after its end: {kinds[kinds.index('run.succeeded') :]}"
