"""The private names and undocumented behaviour of LangGraph and its SDK.

`tests/graph/test_assumptions.py` pins each one. The patches change nothing for a graph that runs outside Counterfoil,
except that `durability="sync"` stops failing in a child with no checkpointer.
"""

import copy
import inspect
import weakref
from collections.abc import Callable, Collection, Coroutine, Generator, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from types import FrameType
from typing import Any, Literal

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal._scratchpad import PregelScratchpad
from langgraph.cache.base import BaseCache
from langgraph.config import get_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, START, TASKS
from langgraph.errors import GraphInterrupt
from langgraph.func import _TaskFunction
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel, _runner
from langgraph.pregel._algo import task_path_str as task_path_str  # The text by which a step's writes are ordered.
from langgraph.pregel._loop import PregelLoop, SyncPregelLoop
from langgraph.types import Command, PregelExecutableTask
from langgraph_sdk import Auth
from langgraph_sdk.runtime import _ExecutionRuntime, _ReadRuntime

from counterfoil.core.errors import LegClosed
from counterfoil.core.values import digest
from counterfoil.gate.concurrency import setting
from counterfoil.graph.replay import call_inputs
from counterfoil.graph.replay.call_sites import CodeSite, loops_in

Graph = Pregel[Any, Any, Any, Any]
Kind = Literal["task", "subgraph", "question"]

NULL_TASK = "00000000-0000-0000-0000-000000000000"  # Holds the writes of a `Command` that was given as input.
BRANCH, JOIN = "branch:to:", "join:"  # Prefixes of the channels that wake a node, by one edge or by several.
WHOLE_STATE = "__root__"  # The one channel of a state that has no keys.
COPY, INPUT = "__copy__", "__input__"  # As `as_node`, these copy a checkpoint, or write straight to its channels.
PUSH = "__pregel_push"  # Starts the path of a task that a `Send` or a call of a `@task` made.
STEP_TAG = "graph:step:"  # Starts a tag that a node's own run has, and the runs inside it do not.
DELTAS = "counters_since_delta_snapshot"  # In a checkpoint's metadata, names its delta channels.
DURABILITY = "__pregel_durability"  # In `configurable`, shows that a child graph does not save its steps.
RESUMING, RESUME_MAP = "__pregel_resuming", "__pregel_resume_map"  # A `RemoteGraph` passes on a resume only in these.
TRANSCRIPT_TYPES = ("TranscriptChannel", "_TranscriptWrite", "_TranscriptRef")  # That channel, and its values.
TRANSCRIPT_CODE = 8  # The msgpack extension in which a stock saver stores one. LangGraph 1.2 has no name for it.
ExecutionRuntime, ReadRuntime = _ExecutionRuntime, _ReadRuntime  # Factories tell them apart by class.

_SCRATCHPAD = "__pregel_scratchpad"  # In `configurable`, holds the counters that number a task's calls.
_READ = "__pregel_read"  # In `configurable`, reads a channel as it was when the step began.
_LIBRARIES = ("langgraph.", "langchain.", "langchain_core.", "counterfoil.graph.")
# A node's function or a tool is called from one of these, or from `run_in_executor`'s wrapper in a thread.
_CALLERS_OF_NODES = ("langgraph._internal._runnable", "langgraph.prebuilt.tool_node")
_IN_EXECUTOR = ("langchain_core.runnables.config", "wrapper")
_BETWEEN = ("counterfoil.graph.", "langgraph._internal._replay")  # On the stack between a loop and its checkpointer.
_task_site: ContextVar[CodeSite] = ContextVar("counterfoil_task_site")
_tool_node: ContextVar[str] = ContextVar("counterfoil_tool_node")


def running_configurable() -> dict[str, Any]:
    """Return the `configurable` of the task that this code runs in. It is empty outside a graph."""
    return (var_child_runnable_config.get() or {}).get("configurable", {})


def running_namespace() -> str:
    """Return the namespace of the task that this code runs in, or "" outside a graph."""
    return str((var_child_runnable_config.get() or {}).get("metadata", {}).get("langgraph_checkpoint_ns", ""))


def is_in_tool_node(namespace: str) -> bool:
    """Return whether this code was called by a `ToolNode` in that task, which runs all of its calls side by side."""
    return _tool_node.get(None) == namespace


def sends_reader() -> Callable[[], list[Any]]:
    """Return a function that gives the input of each `Send` of the running step, even one that has finished."""
    read = running_configurable().get(_READ)
    return lambda: [send.arg for send in (read([TASKS]).get(TASKS, ()) if read else ())]


def using(saver: object, where: RunnableConfig) -> RunnableConfig:
    """Return a config with which a graph or a subgraph reads and writes that checkpoint through `saver`."""
    return {"configurable": {**where["configurable"], CONFIG_KEY_CHECKPOINTER: saver}}


def writes_of(update: Any) -> dict[str, Any]:
    """Return an update by channel, whichever of the forms that a node may return it has."""
    return dict(Command(update=update)._update_as_tuples())


def revivable_types(graph: Graph) -> Collection[tuple[str, ...]] | None:
    """Return the types that the graph's schemas name, which LANGGRAPH_STRICT_MSGPACK still lets it load."""
    return graph._serde_allowlist


def async_functions(graph: Graph) -> list[object]:
    """Return what the nodes call under `astream`, including a `ToolNode`'s wrapper for middleware."""
    return [getattr(node, name, None) for node in _nodes(graph) for name in ("afunc", "_awrap_tool_call")]


def can_block(graph: Graph) -> bool:
    """Return whether every node has a sync form, so that the graph can run under `stream`."""
    return all(getattr(node, "func", True) is not None for node in _nodes(graph))


def _nodes(graph: Graph) -> Iterator[object]:
    for node in graph.nodes.values():
        yield from _nodes(node.bound) if isinstance(node.bound, Pregel) else [node.bound]


def authenticator_of(auth: Auth) -> Any:
    """Return the `@auth.authenticate` function, or None. `Auth` has no public way to read what it was given."""
    return auth._authenticate_handler


def handlers_of(auth: Auth, resource: str, action: str) -> list[Any]:
    """Return the `@auth.on` functions that are the most specific for an action."""
    specific = (auth._handlers.get(key) for key in ((resource, action), (resource, "*"), ("*", action)))
    return next(filter(None, specific), auth._global_handlers)


def wrap_caches(wrap: Callable[[BaseCache[Any], Callable[[], list[Any]]], BaseCache[Any]]) -> None:
    """Give each run of any graph `wrap(cache, list_tasks)` as its cache. No hook sees the caches of all subgraphs."""

    def set_cache(loop: PregelLoop, cache: BaseCache[Any] | None) -> None:
        proxy = weakref.proxy(loop)
        vars(loop)["cache"] = None if cache is None else wrap(cache, lambda: list(proxy.tasks.values()))

    PregelLoop.cache = property(lambda loop: vars(loop)["cache"], set_cache)  # type: ignore[assignment]


def starting_with_breakpoints() -> Graph | None:
    """Return the graph that is asking the checkpointer where to start, if this call of it has breakpoints.

    A graph that a node builds or looks up is shown to no callback and no checkpointer, so it is found on the stack.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    if frame is None or frame.f_back is None or frame.f_code.co_name not in ("__enter__", "__aenter__"):
        return None
    loop = frame.f_locals.get("self")
    if not isinstance(loop, PregelLoop) or not (loop.interrupt_before or loop.interrupt_after):
        return None
    graph: Graph = copy.copy(frame.f_back.f_locals["self"])
    graph.interrupt_before_nodes, graph.interrupt_after_nodes = loop.interrupt_before, loop.interrupt_after
    return graph


class _NothingToSave:
    """Acts as a finished future, for a sync loop or an async one."""

    def result(self) -> None:
        return None

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


@dataclass(frozen=True)
class Arrival:
    """Describes a call of a `@task`, a subgraph or `interrupt()` that LangGraph is about to number."""

    kind: Kind
    callee: list[str]
    """A task's name, or the names of a subgraph's nodes."""
    input: Any
    site: CodeSite
    turn: int
    """The number that LangGraph would give it."""
    begin: Callable[[int], str]
    """Makes the call under a number, and returns what its work adds to the caller's namespace."""
    answers: int = 0
    """For a question, how many its task has had answered."""


def install() -> None:
    """Have `checkpointer.number_call` told of each call, and `checkpointer.note_pause` of each subgraph's pause.

    LangGraph has no hook with which to choose the number of a call of a `@task`, a subgraph or `interrupt()`.
    `checkpointer.begin_task` is told of each task, and may return a pause that it is to raise without running.
    `checkpointer.call_task` makes each call of a `@task`, in its caller's own thread. The call has the task's name.
    """
    _hook_runner()
    _hook_subgraphs()
    _hook_tasks()
    _hook_questions()
    _hook_tool_nodes()
    # Under `durability="sync"` a loop waits for its last save, and fails if it has no checkpointer and so began none.
    PregelLoop._put_checkpoint_fut = _NothingToSave()  # type: ignore[assignment]


def _numbering_of(checkpointer: Any) -> Callable[[RunnableConfig, Arrival], None] | None:
    return getattr(checkpointer, "number_call", None)


def calls_a_node(frame: FrameType) -> bool:
    """Return whether this is the frame from which LangGraph calls a node's function or a tool."""
    module = frame.f_globals.get("__name__")
    return module in _CALLERS_OF_NODES or (module, frame.f_code.co_name) == _IN_EXECUTOR


def _site_of(frame: FrameType | None) -> CodeSite:
    """Return the place of the call that led to this frame."""
    lines: list[tuple[str, int]] = []
    in_loop = False
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if calls_a_node(frame):
            return CodeSite(digest(lines)[:16], in_loop)
        if module.startswith(("asyncio.", "concurrent.futures.")):
            break
        if not module.startswith(_LIBRARIES):
            line, loops = frame.f_lineno, loops_in(code.co_filename)
            lines.append((code.co_qualname, line - code.co_firstlineno))
            in_loop |= loops is None or any(code.co_firstlineno <= at and line in body for at, body in loops)
        frame = frame.f_back
    return CodeSite(digest(lines)[:16], True)


def _hook_runner() -> None:
    """Ask before a node or a `@task` runs. A callback comes too late: others would be told of a run that never ends."""
    run, arun = vars(_runner)["run_with_retry"], vars(_runner)["arun_with_retry"]

    def pause_of(task: PregelExecutableTask) -> GraphInterrupt | None:
        where = task.config["configurable"]
        begin_task = getattr(where.get(CONFIG_KEY_CHECKPOINTER), "begin_task", None)
        return begin_task(task.id, where["checkpoint_ns"]) if begin_task else None

    async def raise_async(pause: GraphInterrupt) -> None:
        raise pause

    def run_task(task: PregelExecutableTask, *args: Any, **options: Any) -> Any:
        if pause := pause_of(task):
            raise pause
        return run(task, *args, **options)

    def arun_task(task: PregelExecutableTask, *args: Any, **options: Any) -> Coroutine[Any, Any, Any]:
        return raise_async(pause) if (pause := pause_of(task)) else arun(task, *args, **options)

    def with_one_pause(tick: Callable[..., Any]) -> Callable[..., Any]:
        """Leave out all but one of a step's tasks that would only pause. Each costs the runner a pass over the rest."""

        def tick_some(self: Any, tasks: list[PregelExecutableTask], **options: Any) -> Any:
            left_out = set([task.id for task in tasks if pause_of(task)][1:]) if len(tasks) > 1 else ()
            return tick(self, [task for task in tasks if task.id not in left_out], **options)

        return tick_some

    vars(_runner).update(run_with_retry=run_task, arun_with_retry=arun_task)
    for name in ("tick", "atick"):
        setattr(_runner.PregelRunner, name, with_one_pause(getattr(_runner.PregelRunner, name)))


def _hook_subgraphs() -> None:
    init: Callable[..., None] = PregelLoop.__init__
    leave = PregelLoop._suppress_interrupt

    def init_subgraph(self: PregelLoop, input: Any, **options: Any) -> None:
        config = options["config"]
        scratchpad, number_call = config["configurable"].get(_SCRATCHPAD), _numbering_of(options["checkpointer"])
        if scratchpad is None or number_call is None:
            init(self, input, **options)
            return

        def begin(number: int) -> str:
            counted = {**config["configurable"], _SCRATCHPAD: replace(scratchpad, subgraph_counter=lambda: number)}
            init(self, input, **{**options, "config": {**config, "configurable": counted}})
            vars(self)["_counterfoil_call"] = config, str(number)
            return str(number)

        nodes, site = sorted(options["nodes"].keys() - {START}), _site_of(inspect.currentframe())
        number_call(config, Arrival("subgraph", nodes, input, site, scratchpad.subgraph_counter(), begin))

    def leave_subgraph(self: Any, kind: Any, error: Any, traceback: Any) -> bool | None:
        if isinstance(error, GraphInterrupt) and (call := vars(self).get("_counterfoil_call")):
            self.checkpointer.note_pause(*call)
        return leave(self, kind, error, traceback)

    PregelLoop.__init__ = init_subgraph  # type: ignore[method-assign]
    PregelLoop._suppress_interrupt = leave_subgraph  # type: ignore[method-assign,assignment]


def _hook_tasks() -> None:
    call_task, accept_push = _TaskFunction.__call__, PregelLoop.accept_push

    def call_from_site(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        where = running_configurable()
        call = update_wrapper(partial(call_task, self, *args, **kwargs), self.func, ["__name__"], [])
        through = getattr(where.get(CONFIG_KEY_CHECKPOINTER), "call_task", None)
        with setting(_task_site, _site_of(inspect.currentframe())):  # An async graph accepts it in another task.
            return through(where["checkpoint_ns"], call) if through else call()

    def accept_task(self: PregelLoop, task: Any, write_idx: int, call: Any = None) -> Any:
        if call is None or (number_call := _numbering_of(self.checkpointer)) is None:
            return accept_push(self, task, write_idx, call)
        pushed: Any = None

        def begin(number: int) -> str:
            nonlocal pushed
            pushed = accept_push(self, task, number, call)
            return str(pushed.config["configurable"]["checkpoint_ns"].rpartition("|")[2])

        input, site = call_inputs.of_task(call.func, *call.input), _task_site.get(CodeSite("", True))
        try:
            number_call(task.config, Arrival("task", [call.func.__name__], input, site, write_idx, begin))
        except LegClosed as closed:
            if isinstance(self, SyncPregelLoop):
                raise
            # An async loop hands only an `Exception` to the caller, whose thread would otherwise wait for ever.
            raise RuntimeError("This task was not started, because its run has stopped.") from closed
        return pushed

    _TaskFunction.__call__ = call_from_site  # type: ignore[method-assign,assignment]
    PregelLoop.accept_push = accept_task  # type: ignore[method-assign]


def _hook_tool_nodes() -> None:
    parse = ToolNode._parse_input

    def parse_and_note(self: ToolNode, input: Any) -> Any:
        _tool_node.set(running_namespace())
        return parse(self, input)

    ToolNode._parse_input = parse_and_note  # type: ignore[method-assign]


def _hook_questions() -> None:
    slot = vars(PregelScratchpad)["interrupt_counter"]

    def counter_of(scratchpad: PregelScratchpad) -> Any:
        count = slot.__get__(scratchpad)
        frame = (here := inspect.currentframe()) and here.f_back
        if frame is None or frame.f_code.co_name != "interrupt":
            return count
        config = get_config()
        if (number_call := _numbering_of(config["configurable"].get(CONFIG_KEY_CHECKPOINTER))) is None:
            return count
        numbers = []

        def begin(number: int) -> str:
            numbers.append(number)
            return f"?{number}"

        value, answers = frame.f_locals["value"], len(scratchpad.resume)
        number_call(config, Arrival("question", ["interrupt"], value, _site_of(frame), count(), begin, answers))
        return numbers.pop

    PregelScratchpad.interrupt_counter = property(counter_of, slot.__set__)  # type: ignore[assignment]
