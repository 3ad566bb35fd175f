"""What clients do. Each visit checks that it ended as it should."""

import asyncio
import json
import random
import uuid
from contextlib import aclosing

import httpx
from langgraph_sdk.client import LangGraphClient
from websockets.asyncio.client import connect

from benchmarks.report import require

_WELL, _BADLY = "The outcome was success.", "The outcome was error."


def _ask(tool: str) -> dict:
    return {"messages": [f"{tool} {uuid.uuid4().hex}"]}


def _last(state: dict) -> str:
    return state["messages"][-1]["content"]


async def _post(client: LangGraphClient, path: str, **body: object) -> dict:
    return await client.http.post(f"/v1{path}", json=body)


async def _thread(client: LangGraphClient) -> str:
    return (await client.threads.create())["thread_id"]


async def wait(client: LangGraphClient) -> None:
    thread = await _thread(client)
    for _ in range(2):
        require(_last(await client.runs.wait(thread, "agent", input=_ask("charge"))), _WELL)


async def stream(client: LangGraphClient) -> None:
    """With no thread of its own, so that the server deletes one."""
    parts = client.runs.stream(None, "agent", input=_ask("charge"), stream_mode=["values", "updates", "messages-tuple"])
    require(_last([part.data async for part in parts if part.event == "values"][-1]), _WELL)


async def dropped_stream(client: LangGraphClient) -> None:
    thread = await _thread(client)
    body = {"assistant_id": "agent", "input": _ask("search"), "on_disconnect": "continue"}
    async with client.http.client.stream("POST", f"/threads/{thread}/runs/stream", json=body) as reply:
        run = reply.headers["content-location"].rpartition("/")[2]
        await anext(reply.aiter_raw())
    require(_last(await client.runs.join(thread, run)), _WELL)


async def approval(client: LangGraphClient) -> None:
    run = await _post(client, "/runs", input=_ask("refund"), wait=True)
    verdict, ending = random.choice([("approve", _WELL), ("reject", _BADLY)])
    run = await _post(client, f"/approvals/{run['approvals'][0]['id']}/{verdict}", wait=True)
    require(_last(run["output"]), ending)


async def unknown_effect(client: LangGraphClient) -> None:
    (effect,) = (await _post(client, "/runs", input=_ask("mail"), wait=True))["effects"]
    require(effect["status"], "unknown")
    run = await _post(client, f"/effects/{effect['id']}/resolve", outcome="applied", result="Sent.", wait=True)
    require(_last(run["output"]), _WELL)


async def cancel(client: LangGraphClient) -> None:
    """In the middle of a tool, as seen from a stream of events that is then dropped."""
    run = await _post(client, "/runs", input=_ask("search"))
    following = client.http.client.stream("GET", "/v1/events/stream", params={"thread": run["thread"]})
    async with following as reply, aclosing(reply.aiter_lines()) as lines:
        while not (await anext(lines)).startswith("event: step"):
            pass
        require((await _post(client, f"/runs/{run['id']}/cancel"))["status"], "cancelled")


async def errors(client: LangGraphClient) -> None:
    require((await _post(client, "/runs", input=_ask("crash"), wait=True))["status"], "failed")
    require((await client.http.client.get(f"/v1/runs/{uuid.uuid4()}")).status_code, 404)
    require((await client.http.client.post("/v1/runs", json={uuid.uuid4().hex: 1})).status_code, 422)


async def lists(client: LangGraphClient) -> None:
    for name in ("runs", "approvals", "effects"):
        await client.http.get(f"/v1/{name}", params={"limit": 10})
    await client.threads.search(limit=10)


async def websocket(client: LangGraphClient) -> None:
    """Half of them end without a closing handshake."""
    url: httpx.URL = client.http.client.base_url.copy_with(scheme="ws", path="/v1/ws")
    async with connect(str(url), proxy=None, open_timeout=None) as socket:

        async def ask(action: str, until: str, **payload: object) -> dict:
            await socket.send(json.dumps({"action": action, "payload": payload or None}))
            while (message := json.loads(await socket.recv()))["action"] not in (until, "refused"):
                pass
            require(message["action"], until)
            return message["payload"]

        await ask("watch_inbox", "done")
        run = await ask("start", "accepted", input=_ask("refund"))
        asked = await ask("subscribe", "approval", thread=run["thread"])
        require((await ask("approve", "run_ended", id=asked["approval"]["id"]))["status"], "succeeded")
        if random.getrandbits(1):
            socket.transport.abort()


_VISITS = (wait, stream, dropped_stream, approval, unknown_effect, cancel, errors, lists, websocket)
_LONGEST_VISIT = 60


async def keep_up(client: LangGraphClient, rate: float, seconds: float) -> int:
    """Visits begin on time, whether or not earlier ones have ended. Gives their number."""

    async def visit(number: int) -> None:
        async with asyncio.timeout(_LONGEST_VISIT):
            await _VISITS[number % len(_VISITS)](client)

    clock = asyncio.get_running_loop().time
    began, count = clock(), int(rate * seconds)
    async with asyncio.TaskGroup() as visits:
        for number in range(count):
            await asyncio.sleep(began + number / rate - clock())
            visits.create_task(visit(number))
    return count
