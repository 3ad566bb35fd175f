"""Calls a user's factory, which makes a graph for each leg from the run's config."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from langgraph.store.base import BaseStore
from langgraph_sdk.runtime import AccessContext

from counterfoil.core.errors import InvalidInput, Unavailable, describe
from counterfoil.core.values import checked_name
from counterfoil.graph.langgraph_internals import ExecutionRuntime, ReadRuntime
from counterfoil.graph.loading.auth_user import User
from counterfoil.graph.loading.loaded_graph import LoadedGraph, Migration

RUNNING: AccessContext = "threads.create_run"
_REMEMBERED = 32  # A factory seldom makes more than a few shapes.


@dataclass(frozen=True)
class Occasion:
    """Says why a graph is wanted, and for whom."""

    access: AccessContext
    config: Mapping[str, Any]
    store: BaseStore
    user: User | None = None
    context: Any = None

    def runtime(self) -> object:
        given: dict[str, Any] = {"access_context": self.access, "user": self.user, "store": self.store}
        return ExecutionRuntime(**given, context=self.context) if self.access == RUNNING else ReadRuntime(**given)


class Factory:
    shape = ""
    """A factory's shape is not known until a run is claimed."""

    def __init__(
        self, name: str, function: Callable[..., Any], version: str | None, migrations: Mapping[str | None, Migration]
    ) -> None:
        self.name = checked_name(name, "A graph's name")
        self.version, self.migrations = version, migrations
        self._function, self._parameters = function, _parameters(name, function)
        self.made: dict[str, LoadedGraph] = {}
        """The latest graph of each shape. It can read a thread, but what it held open is closed."""

    @asynccontextmanager
    async def open(self, occasion: Occasion) -> AsyncIterator[LoadedGraph]:
        async with AsyncExitStack() as stack:
            try:
                graph = await self._call(occasion, stack)
            except Unavailable:
                raise
            except (Exception, SystemExit) as error:
                message = f"The factory of the graph {self.name!r} raised {describe(error)}"
                raise InvalidInput(message, code="factory_failed") from error
            loaded = await asyncio.to_thread(LoadedGraph, self.name, graph, self.version, self.migrations)
            if earlier := self.made.pop(loaded.shape, None):
                loaded.is_sync_only |= earlier.is_sync_only
            self.made = dict([*self.made.items(), (loaded.shape, loaded)][-_REMEMBERED:])
            yield loaded

    async def _call(self, occasion: Occasion, stack: AsyncExitStack) -> Any:
        config = {**occasion.config, "configurable": dict(occasion.config.get("configurable", {}))}
        arguments = [occasion.runtime() if kind == "runtime" else config for kind in self._parameters]
        made = await asyncio.to_thread(self._function, *arguments)
        if inspect.isawaitable(made):
            made = await made
        if isinstance(made, AbstractAsyncContextManager):
            return await stack.enter_async_context(made)
        return stack.enter_context(made) if isinstance(made, AbstractContextManager) else made


def _parameters(name: str, function: Callable[..., Any]) -> list[str]:
    """Return what each positional parameter of a factory is to be given: "config" or "runtime"."""
    kinds: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        said, is_needed = f"{parameter.name} {parameter.annotation}".lower(), parameter.default is parameter.empty
        kind = "runtime" if "runtime" in said else "config"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or not (is_needed or kind in said):
            break
        if kind in kinds or parameter.kind is parameter.KEYWORD_ONLY:
            if not is_needed:
                break
            raise InvalidInput(
                f"The graph {name!r} cannot be loaded: its factory can take `config` and `runtime`, by position, "
                f"but it needs {parameter.name!r}.",
                code="bad_project",
            )
        kinds.append(kind)
    return kinds
