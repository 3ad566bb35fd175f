"""What a scenario is written with: a real SDK client whose replies are recorded."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
from langgraph_sdk.client import LangGraphClient
from langgraph_sdk.schema import StreamPart

_HEADERS = ("content-location", "location", "x-pagination-next", "x-pagination-total")


@dataclass
class Script:
    """One scenario's calls to one server."""

    url: str
    project: Path
    replies: dict[str, Any] = field(default_factory=dict)
    requests: set[tuple[str, str]] = field(default_factory=set)
    """The method and path of each request whose reply was recorded."""
    tag: str = field(default_factory=lambda: str(uuid.uuid4()))
    """Sets this scenario's things apart from those of the scenarios that run beside it."""
    failure: str | None = None
    _responses: list[httpx.Response] = field(default_factory=list)
    _clients: list[httpx.AsyncClient] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sdk = self.user(None)
        self.threads, self.runs = self.sdk.threads, self.sdk.runs

    def user(self, name: str | None) -> LangGraphClient:
        async def note(response: httpx.Response) -> None:
            self._responses.append(response)

        headers = {"Authorization": f"Bearer {name}"} if name else {}
        options = {
            "timeout": None,
            "trust_env": False,
            "follow_redirects": True,
            "verify": False,  # Loopback has no TLS, whose setup is slow.
            "limits": httpx.Limits(max_keepalive_connections=0),  # After a 500 the peer drops the connection.
        }
        client = httpx.AsyncClient(base_url=self.url, headers=headers, event_hooks={"response": [note]}, **options)
        self._clients.append(client)
        return LangGraphClient(client)

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()

    async def see(self, step: str, call: Awaitable[Any] | AsyncIterator[StreamPart], *, words: bool = False) -> Any:
        """Record a call's status, headers and result, and return the result. Of a refusal, the words only if asked."""
        assert step not in self.replies, f"The step {step!r} comes twice."
        self._responses.clear()
        try:
            result = await call if isinstance(call, Awaitable) else [{it.event: it.data} async for it in call]
        except httpx.HTTPStatusError as refusal:
            result, reply = None, {"refused": refusal.response.status_code, **({"why": str(refusal)} if words else {})}
        else:
            reply = {"body": result}
            answers = [it for it in self._responses if not it.is_redirect]
            for response in answers[:1]:  # There is none for the rest of a stream that was open.
                reply |= {name: response.headers[name] for name in _HEADERS if name in response.headers}
                reply["status"] = response.status_code
        self.requests |= {(it.request.method, it.request.url.path) for it in self._responses}
        self.replies[step] = reply
        return result

    async def thread(self, graph: str | None = None, input: Any = None, **options: Any) -> str:
        """Make a thread and return its id. With a graph, also run that until it stops."""
        thread = (await self.threads.create())["thread_id"]
        if graph:
            await self.runs.wait(thread, graph, input=input or {"log": []}, raise_error=False, **options)
        return thread

    async def hold(self, thread: str, **options: Any) -> tuple[str, Callable[[], None]]:
        """Start a run that stays in its second node. Return its id, and a function that lets it go on."""
        name = str(uuid.uuid4())
        run = await self.runs.create(thread, "held", input={"value": name}, durability="sync", **options)
        while not (self.project / f"{name}.reached").exists():
            await asyncio.sleep(0.05)
        return run["run_id"], (self.project / name).touch

    async def until(self, is_so: Callable[[Any], Any], call: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        while not is_so(result := await call(*arguments)):
            await asyncio.sleep(0.1)
        return result

    async def state(self, thread: str, *keys: str) -> dict[str, Any]:
        """Return some keys of a thread's state: by default, its values and its next nodes."""
        state = await self.threads.get_state(thread)
        return {key: state[key] for key in keys or ("values", "next")}

    async def history(self, thread: str, *keys: str) -> list[dict[str, Any]]:
        states = await self.threads.get_history(thread, limit=100)
        return [{key: state[key] for key in keys or ("values", "next")} for state in states]

    async def opened(self) -> None:
        """Wait until a stream that another task is recording has been answered."""
        self._responses.clear()
        while not self._responses:
            await asyncio.sleep(0.05)

    async def at_rest(self, thread: str) -> None:
        await self.until(lambda it: it["status"] != "busy", self.threads.get, thread)


@dataclass(frozen=True)
class Scenario:
    name: str
    play: Callable[..., Awaitable[None]]
    arguments: tuple[Any, ...]
    has_auth: bool
    is_alone: bool
    """Whether it would disturb other scenarios, and so waits until they have ended."""
    is_in_short_form: bool


SCENARIOS: list[Scenario] = []


def scenario(*cases: tuple[Any, ...], auth: bool = False, alone: bool = False) -> Callable[[Any], Any]:
    """Register a scenario, once for each tuple of arguments."""

    def register(play: Any) -> Any:
        for number, case in enumerate(cases or [()]):
            name = ":".join([play.__name__, *map(str, case)])
            SCENARIOS.append(Scenario(name, play, case, auth, alone, number % 3 == 0))
        return play

    return register
