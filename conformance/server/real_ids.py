"""A Schemathesis hook. Random ids would nearly all end at a 404, so most requests are given real ones."""

import itertools
import os
from typing import Any

import httpx
import schemathesis

# These two streams never end on a real thread.
ENDLESS = ("/threads/{thread_id}/stream", "/v1/events/stream")
USES = 12  # Of one set of records, which the requests may have decided or deleted by then.

client = httpx.Client(base_url=os.environ["FUZZED_URL"], headers={"x-api-key": os.environ["FUZZED_KEY"]}, timeout=60)
calls = itertools.count()
real: dict[str, str] = {}


def post(path: str, **body: Any) -> Any:
    return client.post(path, json=body).raise_for_status().json()


def make_records() -> dict[str, str]:
    start = {"input": {"messages": ["Hello"]}, "wait": True}
    paused, asking = post("/v1/runs", graph="agent", **start), post("/v1/runs", graph="asking", **start)
    thread = paused["thread"]
    return {
        "thread_id": thread,
        "thread": thread,
        "run_id": client.get(f"/threads/{thread}/runs").json()[0]["run_id"],
        "checkpoint_id": client.get(f"/threads/{thread}/history").json()[1]["checkpoint_id"],
        "assistant_id": post("/assistants", graph_id="agent")["assistant_id"],
        "cron_id": post("/runs/crons", assistant_id="agent", schedule="0 0 29 2 *")["cron_id"],
        "graph_id": "agent",
        "graph": "agent",
        "runs": paused["id"],
        "approvals": paused["approvals"][0]["id"],
        "effects": paused["effects"][0]["id"],
        "questions": asking["questions"][0]["id"],
    }


@schemathesis.hook
def before_call(context: Any, case: Any, kwargs: Any) -> None:
    number, path = next(calls), case.operation.path
    if number % USES == 0:
        real.update(make_records())
    bodies = [it for it in (case.body if isinstance(case.body, list) else [case.body]) if isinstance(it, dict)]
    for body in bodies:
        if path.endswith(("/wait", "/stream")) and isinstance(body.get("after_seconds"), int | float):
            body["after_seconds"] = min(body["after_seconds"], 0)
    for values in (case.path_parameters or {}, case.query or {}, *bodies):
        for name in list(values):
            meant = path.split("/")[2] if name == "id" and path.startswith("/v1/") else name
            meant = "checkpoint_id" if (path, name) == ("/v1/forks", "checkpoint") else meant
            if path in ENDLESS and meant in ("thread", "thread_id"):
                values[name] = f"absent-{values[name]}"
            elif meant in real and name not in ("runs", "approvals", "effects", "questions") and number % 4:
                values[name] = real[meant]
