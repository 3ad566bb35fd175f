"""The ways to run a graph that are compared. Each is opened on a SQLite file, which the bare graph leaves alone."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from counterfoil import AsyncApp

Say = Callable[[str, str], Awaitable[list[BaseMessage]]]
"""Given a thread's name and the user's text, runs the graph to its end and returns the thread's messages."""

Runner = Callable[[Any, Path], AbstractAsyncContextManager[Say]]


class Invalid(Exception):
    """The work that was measured is not the work that was meant, so its figures say nothing."""


@asynccontextmanager
async def bare(graph: Any, _: Path) -> AsyncIterator[Say]:
    async def say(_: str, text: str) -> list[BaseMessage]:
        return list((await graph.ainvoke({"messages": [("user", text)]}))["messages"])

    yield say


@asynccontextmanager
async def stock(graph: Any, file: Path) -> AsyncIterator[Say]:
    async with AsyncSqliteSaver.from_conn_string(str(file)) as saver:
        await saver.setup()
        # The saver takes SQLite's default, which some builds lower. Counterfoil always asks for these two.
        await saver.conn.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
        saved = graph.copy({"checkpointer": saver})

        async def say(thread: str, text: str) -> list[BaseMessage]:
            config = {"configurable": {"thread_id": thread}}
            return list((await saved.ainvoke({"messages": [("user", text)]}, config, durability="sync"))["messages"])

        yield say


@asynccontextmanager
async def counterfoil(graph: Any, file: Path) -> AsyncIterator[Say]:
    async with AsyncApp(graph, file) as app:

        async def say(thread: str, text: str) -> list[BaseMessage]:
            run = await app.start({"messages": [("user", text)]}, thread=thread)
            if run.status != "succeeded":
                raise Invalid(f"A run is {run.status}. {run.error or ''}")
            return list(run.output["messages"])

        yield say
