"""`@effect`, and what it has to know about the frameworks that call it.

Importing this module loads no framework and no database library: a framework's types are recognised by name.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast, get_args, get_origin

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import Duration
from counterfoil.gate.declare.options import Options
from counterfoil.gate.declare.parameters import Parameters
from counterfoil.mcp.serving import present_request

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

Target = TypeVar("Target", bound="Callable[..., Any] | BaseTool")

_INJECTED_TYPES = {
    ("langgraph", "ToolRuntime"),
    ("langgraph", "Runtime"),
    ("langgraph", "BaseStore"),
    ("langchain_core", "RunnableConfig"),
    ("langchain_core", "BaseRunManager"),
    ("langchain_core", "BaseCallbackManager"),
    ("pydantic_ai", "RunContext"),
    ("fastmcp", "Context"),
    ("fastmcp", "UserSession"),
    ("uncalled_for", "Dependency"),  # FastMCP's `Depends(...)` and its like, as a default or in `Annotated`.
}
# LangChain fills these in by their name alone.
_INJECTED_NAMES = ("callbacks", "run_manager")
_STREAM_WRITER = Callable[[Any], None]  # LangGraph's `StreamWriter` is only an alias.


def effect(
    *misplaced: Any,
    key: str | Callable[..., Any] | None = ...,  # type: ignore[assignment]
    name: str | None = None,
    approve: bool | Callable[..., Any] = False,
    role: str | None = None,
    expires: Duration = "24h",
    authorize: Callable[..., Any] | None = None,
    lookup: Callable[..., Any] | None = None,
    settle: Duration | None = None,
    dedupe_window: Duration | None = None,
    declines: type[Exception] | Collection[type[Exception]] = (),
    timeout: Duration | None = None,
    verify: Callable[..., Any] | None = None,
    amount: str | float | Callable[..., Any] | None = None,
    version: str | int | None = None,
    undoes: "Callable[..., Any] | BaseTool | None" = None,
    editable: str | Collection[str] = (),
    summary: str | Callable[..., Any] | None = None,
) -> Callable[[Target], Target]:
    """Declare that a function, a method or a LangChain tool does something that cannot be taken back.

    Each call is recorded in the ledger before the body runs, and a repeat gets the stored result. The body must make
    one outside change, with its client's retries off. The decorator works above or below `@tool`. Injected parameters
    such as `ToolRuntime` reach the body but are not stored, compared or shown, and a secret-typed one is refused.

    Args:
        key: Required. What makes two calls the same action: a format string or a function of the
            arguments. None says that each call the graph makes is a new action.
        name: Its name in the ledger, by default the function's. Set it to survive a rename.
        approve: Whether a person must approve: a bool, or a function of the arguments.
        role: The role that an approver needs. Without one, the requester or an operator decides.
        expires: How long an approval stands, from when it is asked for.
        authorize: `(principal, **arguments) -> bool`. Checked on proposal, at the start, and before a
            stored result is handed out.
        lookup: Asks the service after doubt, given the stored arguments. Returns `Applied(result)`,
            `NeverApplied()` or `NotSeen()`, or raises `Declined`.
        settle: This long after an attempt, `NotSeen` counts as `NeverApplied`.
        dedupe_window: How long after the first send the service drops repeats of our key.
        declines: Exception types that mean the service said no. Their text is shown to the model.
        timeout: After this long, the outcome is unknown.
        verify: `(result, **arguments) -> bool`. Whether the result completes the job.
        amount: What it spends: a number, an argument's name, or a function of the arguments.
        version: Changing it voids the approvals that are still unused.
        undoes: Another effect. This one reverses the call of it that holds the same key, which frees that key.
        editable: The arguments that an approver may change.
        summary: One sentence for people: a format string or a function of the arguments.
    """
    if misplaced or key is ...:  # type: ignore[comparison-overlap]
        raise InvalidInput(
            'An effect needs a key, which says what makes two calls the same action: @effect(key="{order_id}"), '
            "or @effect(key=None) if each call is a new action."
        )
    if role is not None and approve is False:
        message = f"This effect names the role {role!r} but asks for no approval. Did you mean approve=True?"
        warnings.warn(message, stacklevel=2)
    options = Options(
        key, name, approve, role, expires, authorize, lookup, settle, dedupe_window, declines, timeout, verify,
        amount, version, editable=editable, summary=summary,
    )  # fmt: skip
    return functools.partial(_gated, options if undoes is None else _as_undo(options, undoes))


def _as_undo(options: Options, undoes: object) -> Options:
    from counterfoil.gate.declare.catalog import definition_of

    if (original := definition_of(undoes)) is None:
        raise InvalidInput(f"`undoes` must be an effect, as in undoes=book. Got {undoes!r:.80}.")
    return replace(options, undoes=original)


def _gated(options: Options, target: Any) -> Any:
    # The gate loads SQLAlchemy. It does so now, so that no call has to wait for that.
    from counterfoil.gate.declare.catalog import definition_of
    from counterfoil.gate.declare.decorator import gated
    from counterfoil.gate.declare.definition import Definition

    if (existing := definition_of(target)) is not None:
        raise InvalidInput(f"{existing.name!r} is already an effect. Apply effect() once.")
    if isinstance(target, classmethod | staticmethod):
        raise InvalidInput(f"Put @effect below @{type(target).__name__}, next to the def.")
    if ("langchain_core", "BaseTool") not in _bases(type(target)):
        function = _without_bound_arguments(target) if isinstance(target, functools.partial) else target
        definition = Definition(function, options, _is_injected)
        return gated(function, definition, definition.parameters, present_request)

    from counterfoil.graph.langchain_internals import bodies_of, fields_of
    from counterfoil.mcp.adapters.adapters_internals import server_of

    # A tool is copied, and gated behind its own validation so that the gate sees what the body would.
    bodies, tool = bodies_of(target), target.model_copy()
    hidden = [name for name, hint in fields_of(target).items() if _is_injected(name, hint)]
    named = replace(options, name=options.name or tool.name)
    is_like_adapters = tool.response_format == "content_and_artifact" and isinstance(tool.args_schema, dict)
    if is_like_adapters and bodies.keys() == {"coroutine"} and server_of(tool.coroutine):
        from counterfoil.mcp.adapters.effect import gated_body

        object.__setattr__(tool, "coroutine", gated_body(tool.coroutine, named, _is_injected, tool.args_schema))
        return tool
    definition = Definition(next(iter(bodies.values())), named, _is_injected, hidden)
    definition.parameters.add_schema(target.args_schema)
    definition.tool_name = tool.name
    for slot, body in bodies.items():
        parameters = Parameters(body, definition.name, _is_injected, hidden)
        object.__setattr__(tool, slot, gated(body, definition, parameters, present_request))
    return tool


def _without_bound_arguments(partial: "functools.partial[Any]") -> Callable[..., Any]:
    """A plain function in place of a partial. What that binds, typically a client, is no argument of the effect."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return partial(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await partial(*args, **kwargs)

    function: Any = functools.update_wrapper(acall if inspect.iscoroutinefunction(partial) else call, partial.func)
    signature = inspect.signature(partial)
    left = {name: p for name, p in signature.parameters.items() if name not in partial.keywords}
    function.__signature__ = signature.replace(parameters=list(left.values()))
    function.__annotations__ = {k: hint for k, hint in function.__annotations__.items() if k in (*left, "return")}
    return cast(Callable[..., Any], function)


def _is_injected(name: str, hint: Any) -> bool:
    if name in _INJECTED_NAMES or hint == _STREAM_WRITER:
        return True
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        marks = [mark if isinstance(mark, type) else type(mark) for mark in parts[1:]]
        is_marked = any(
            ("langchain_core", "InjectedToolArg") in _bases(mark) or _is_injected(name, mark) for mark in marks
        )
        return is_marked or _is_injected(name, parts[0])
    if type(None) in parts and any(_is_injected(name, part) for part in parts):
        return True
    return not _INJECTED_TYPES.isdisjoint(_bases(origin or hint))


def _bases(kind: Any) -> set[tuple[str, str]]:
    """Return the package and name of a class and of each of its bases."""
    return {(base.__module__.partition(".")[0], base.__name__) for base in getattr(kind, "__mro__", ())}
