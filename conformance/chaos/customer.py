"""One order's life, through `/v1` on whichever API process answers."""

import json
import random
import time
from contextlib import suppress

import httpx

_ENDS = ("run.succeeded", "run.failed", "run.cancelled")
_PATIENCE = 120


class Api:
    def __init__(self, urls, key=None):
        self._urls = urls
        self._client = httpx.Client(timeout=20, trust_env=False, limits=httpx.Limits(max_keepalive_connections=50))
        self._client.headers.update({"x-api-key": key} if key else {})

    def call(self, method, path, **options):
        return self.request(method, path, **options).json()

    def request(self, method, path, **options):
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                reply = self._client.request(method, f"{random.choice(self._urls)}/v1{path}", **options)
                if reply.status_code != 503:
                    assert reply.status_code < 500, reply.text
                    return reply
            time.sleep(0.1)
        raise TimeoutError(path)

    def follow(self, thread):
        """A thread's events, through any number of cut streams."""
        seq, deadline = 0, time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            url, headers = f"{random.choice(self._urls)}/v1/events/stream", {"Last-Event-ID": str(seq)}
            with (
                suppress(httpx.TransportError),
                self._client.stream("GET", url, params={"thread": thread}, headers=headers, timeout=5) as reply,
            ):
                for line in reply.iter_lines() if reply.is_success else ():
                    if line.startswith("data:") and (event := json.loads(line[5:])).get("kind", "token") != "token":
                        seq = event["seq"]
                        yield event
            time.sleep(0.1)


def order(api, diary, name, *, approve):
    """What the customer did and saw goes to a log like the services' own, for the checker."""
    body = {"input": {"messages": [name]}, "thread": name}
    run = api.call("POST", "/runs", json=body, headers={"Idempotency-Key": name})
    seen, doubted = [], set()
    for event in api.follow(name):
        seen.append([event["seq"], event["kind"]])
        if event["kind"] == "approval.requested":
            diary.send("approved" if approve else "rejected", order=name)
            api.call("POST", f"/approvals/{event['data']['approval']}/{'approve' if approve else 'reject'}", json={})
        if event["kind"] == "effect.unknown":
            doubted.add(event["data"]["name"])
        if event["kind"] in _ENDS or (event["kind"] == "run.waiting" and "notify" in doubted):
            break
    diary.send("followed", order=name, run=run["id"], events=seen)
