"""Loads each part of a project as a server would, and goes on past those that fail. It runs in a child process."""

import asyncio
import inspect
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langgraph.store.memory import InMemoryStore

from counterfoil.cli.backends.workspace import Workspace
from counterfoil.cli.commands.doctor import differences, environment
from counterfoil.cli.commands.doctor.report import IF_SLOW, Finding, Part, Report
from counterfoil.cli.commands.doctor.tool_search import ToolSearch, place_in
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.graph.loading.factory import Factory, Occasion
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.policy.document import Policy
from counterfoil.runtime.declared import Declared
from counterfoil.runtime.environment import Retention, Tracing
from counterfoil.runtime.project.manifest import Project
from counterfoil.runtime.project.registry import Graphs
from counterfoil.server import manifest
from counterfoil.server.auth.authentication import load_auth
from counterfoil.server.http.custom_app import load_app
from counterfoil.server.options import Options


class Examination:
    def __init__(
        self,
        project: Project,
        space: Workspace | Exception,
        tell: Callable[[object], None],
        timeout: int,
        stopped: Mapping[tuple[str, str], Part],
    ) -> None:
        """`tell` reaches the parent. `stopped` has the parts that ended earlier children, which are not tried again."""
        self._project, self._space, self._tell, self._timeout, self._stopped = project, space, tell, timeout, stopped
        self._report, self._search = Report(), ToolSearch(project.root)
        self._keys = manifest.ServerManifest()
        self._policy: Policy | None = None

    def run(self) -> Report:
        project, ours = self._project, self._project.manifest.counterfoil
        log = logging.getLogger("counterfoil")
        log.handlers = [_Warnings(self._report.findings)]
        signal.signal(signal.SIGALRM, self._time_out)
        # As a default, it also holds in any thread that the project starts.
        guard = _Guard(self._stop)
        register_configure_hook(ContextVar("counterfoil_doctor", default=guard), inheritable=True)
        self._load(Part("settings", "settings", project.file.name), self._settings)
        if isinstance(self._space, Workspace):
            self._load(Part("policy", "policy"), partial(self._load_policy, self._space))
        os.chdir(project.root)  # Graphs open their files as they would under a server.
        for name, target in project.manifest.graphs.items():
            self._load(Part("graph", name, target), partial(self._graph, name))
        if auth := self._target("auth", "path"):
            self._load(Part("auth", "auth", auth), partial(self._auth, auth))
        if app := self._target("http", "app"):
            self._load(Part("app", "custom app", app), partial(self._app, app))
        if index := project.manifest.store and project.manifest.store.index:
            self._load(Part("embed", "embeddings", str(index.get("embed", ""))), self._embeddings)
        if ours.migrations:
            self._load(Part("migrations", "migrations", ours.migrations), self._migrations)
        self._load(Part("effects", "effects' names"), self._compare)
        self._report.parts = [it for it in self._report.parts if it.error or it.target]
        return self._report

    def _target(self, section: str, key: str) -> str | None:
        """Return what a key names, straight from the file, since another key may keep the rest from being read."""
        keys = (self._project.manifest.model_extra or {}).get(section)
        return keys[key] if isinstance(keys, dict) and isinstance(keys.get(key), str) else None

    def _load(self, part: Part, load: Callable[[], None]) -> None:
        if earlier := self._stopped.get((part.kind, part.name)):
            self._report.parts.append(earlier)
            return
        self._report.parts.append(part)
        self._tell(part)
        signal.alarm(self._timeout)
        try:
            load()
        except BaseException as error:
            part.error, part.cure = describe(error), _cure(error.__cause__ or error)
        finally:
            signal.alarm(0)
            sys.stdout.flush()

    def _stop(self, what: str, cure: str, frame: FrameType | None = None) -> NoReturn:
        """End this process. An exception could be swallowed, and would leave libraries half imported."""
        stack = traceback.extract_stack(frame or inspect.currentframe())
        places = [place for it in stack if (place := place_in(self._project.root, it.filename, it.lineno))]
        self._tell((f"{what}, at {places[-1]}." if places else f"{what}.", cure))
        os._exit(1)

    def _time_out(self, _: int, frame: FrameType | None) -> None:
        what = f"It was still loading after {self._timeout} s"
        self._stop(what, IF_SLOW, frame)

    def _settings(self) -> None:
        self._keys, unsupported = manifest.examine(self._project)
        self._report.findings += [Finding("setting", it.setting, it.message, it.cure, it.stops) for it in unsupported]
        self._report.findings += [*environment.of_variables(), *differences.of_access(self._keys)]
        if isinstance(self._space, Exception):
            raise self._space
        self._project.graph_name(next(iter(self._project.manifest.graphs), None))
        for settings in (Options, Tracing, Retention):
            settings.from_environment()
        _ = self._space.url

    def _load_policy(self, space: Workspace) -> None:
        if space.policy is None:
            self._report.findings.append(differences.default_budget())
        else:
            self._policy, self._report.parts[-1].target = space.policy.current(), str(space.policy.path)

    def _graph(self, name: str) -> None:
        graphs = Graphs({name: (given := self._project.graph(name))}, None, {})
        source = graphs.named(name)
        if isinstance(source, Factory):
            asyncio.run(self._made(source, given.function))
        else:
            self._look_at(source)

    async def _made(self, factory: Factory, function: Callable[..., Any]) -> None:
        """Call a factory as a server does to describe its graph. A server starts even if that would fail."""
        name = factory.name
        try:
            async with factory.open(Occasion("assistants.read", {}, InMemoryStore())) as loaded:
                self._look_at(loaded)
            message = f"The factory of {name} was called with no config and no user. It may give a run other tools."
        except InvalidInput as error:
            if error.code != "factory_failed":
                raise
            self._search.add(name, function)
            message = f"{error.message.rstrip('.')}, when it was called with no config and no user."
        self._report.findings.append(Finding("unseen", name, message, "Check the tools that it can choose from."))

    def _look_at(self, loaded: LoadedGraph) -> None:
        self._report.findings += differences.of_graph(loaded)
        self._search.add(loaded.name, loaded.graph)

    def _auth(self, path: str) -> None:
        self._report.findings += differences.of_auth(load_auth(self._project, path), self._keys)

    def _app(self, path: str) -> None:
        self._report.findings += differences.of_app(load_app(self._project, path), self._keys)

    def _embeddings(self) -> None:
        """Make the provider's client, which needs its package and its key. Hugging Face's would download a model."""
        index = self._project.memory_index()
        if index and not str(index.config["embed"]).startswith("huggingface:"):
            index.load()

    def _migrations(self) -> None:
        alone = self._project.manifest.model_copy(update={"graphs": {}, "store": None})
        replace(self._project, manifest=alone).graphs()

    def _compare(self) -> None:
        """Make the checks that need every graph at once."""
        declared = Declared.so_far()
        self._report.tools = self._search.tools()
        self._report.findings += self._search.blind_spots
        if failed := ", ".join(it.name for it in self._report.parts if it.kind == "graph" and it.error):
            message = f"The graphs that did not load were not searched: {failed}."
            self._report.findings.append(Finding("unseen", "graphs", message, "Mend them, and run this again."))
        for warning in declared.warnings(self._policy) if self._policy and not failed else ():
            self._report.findings.append(Finding("setting", "policy", warning, "Correct the rule, or remove it."))
        self._search.require_distinct_effects()


def _cure(error: BaseException) -> str | None:
    """Return what to do about an error. One of our own says so itself."""
    if isinstance(error, InvalidInput):
        return None
    if isinstance(error, ModuleNotFoundError):
        return f"Install the project and its dependencies where Counterfoil is: {sys.prefix}."
    if isinstance(error, ImportError):
        return "Install the version of that library for which the project was written, or update the import."
    if isinstance(error, SystemExit | EOFError):
        return 'Move the code that makes it a script under `if __name__ == "__main__":`.'
    if isinstance(error, KeyError) or "api_key" in str(error).lower():
        return "If it needs a variable, set that in the shell or in the project's env file."
    return "Mend that line. `COUNTERFOIL_TRACEBACK=1 counterfoil graph` shows the whole traceback."


class _Guard(BaseCallbackHandler):
    """Ends the process before a LangChain tool or model starts, should the project call one while it loads."""

    run_inline = True

    def __init__(self, stop: Callable[[str, str], NoReturn]) -> None:
        self._stop = stop

    def _refuse(self, what: str) -> NoReturn:
        self._stop(
            f"It was stopped as it called {what} while loading, which it would do at each start of a server",
            'Move that call into a node, or under `if __name__ == "__main__":`.',
        )

    def on_tool_start(self, serialized: dict[str, Any], *_: Any, **__: Any) -> None:
        self._refuse(f"the tool {serialized.get('name')!r}")

    def on_llm_start(self, *_: Any, **__: Any) -> None:
        self._refuse("a model")

    on_chat_model_start = on_llm_start


class _Warnings(logging.Handler):
    """Keeps the warnings that a server would log as it loaded the project."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(logging.WARNING)
        self._findings = findings

    def emit(self, record: logging.LogRecord) -> None:
        found = Finding("difference", "warning", record.getMessage(), "A server starts all the same, and logs this.")
        if found not in self._findings:
            self._findings.append(found)
