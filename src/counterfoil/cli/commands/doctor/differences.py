"""Says how the loaded parts of a project will behave here, where that is not how they do under LangGraph's server."""

from collections.abc import Iterator

from langgraph.checkpoint.memory import InMemorySaver
from langgraph_sdk import Auth
from starlette.applications import Starlette

from counterfoil.cli.commands.doctor.report import Finding, some
from counterfoil.graph.langgraph_internals import handlers_of
from counterfoil.graph.loading.loaded_graph import LoadedGraph
from counterfoil.policy.sections import Budget
from counterfoil.server.http.custom_app import routes_of
from counterfoil.server.manifest import ServerManifest

_USUAL = ("create", "read", "search", "update", "delete")
# For each resource, its actions, and who may take one that no handler covers.
_RESOURCES = {
    "threads": ((*_USUAL, "create_run"), "the user who started the thread, and operators"),
    "assistants": (_USUAL, "the user who created the assistant, and operators. Anyone may run a graph's own"),
    "crons": (_USUAL, "the user who created the cron, and operators"),
    "store": (("put", "get", "search", "delete", "list_namespaces"), "operators. Graphs use the store as before"),
}


def _differs(subject: str, message: str, cure: str) -> Finding:
    return Finding("difference", subject, message, cure)


def default_budget() -> Finding:
    limits = Budget()
    return _differs(
        "budget",
        f"There is no policy, so a run fails after {limits.model_calls} model calls or {limits.tool_calls} tool calls.",
        "If a run needs more, write a policy with a `budget`.",
    )


def of_access(keys: ServerManifest) -> Iterator[Finding]:
    if keys.auth is None:
        yield _differs(
            "auth",
            "There is no `auth`, so until it has API keys the server answers only this machine, and no hosted page.",
            "Make a key with `counterfoil keys create`, or name the page's origin in `http.cors.allow_origins`.",
        )
    elif keys.http.cors is None or "*" in keys.http.cors.allow_origins:
        message = "CORS allows any origin, but a request with cookies from a page of another origin is refused."
        yield _differs("http.cors", message, "If a front end sends cookies, name it in `http.cors.allow_origins`.")


def of_graph(loaded: LoadedGraph) -> Iterator[Finding]:
    if isinstance(loaded.graph.checkpointer, InMemorySaver):
        message = f"The graph {loaded.name} has a checkpointer in memory, which the database replaces."
        yield _differs(loaded.name, message, "Read its threads through the server, and not from that object.")
    if loaded.graph.store is not None:
        message = f"The graph {loaded.name} has a store in memory, which the database replaces, with what it holds."
        yield _differs(loaded.name, message, "Reach the store through `runtime.store`, and put any first items there.")


def of_auth(auth: Auth, keys: ServerManifest) -> Iterator[Finding]:
    for resource, (actions, who) in _RESOURCES.items():
        bare = [action for action in actions if not handlers_of(auth, resource, action)]
        if bare and not getattr(keys.http, f"disable_{'runs' if resource == 'crons' else resource}"):
            which = resource if len(bare) == len(actions) else ", ".join(f"{resource}.{action}" for action in bare)
            message = f"The auth has no handler for {which}. There any user is allowed, and here only {who}."
            yield _differs(f"auth.{resource}", message, f"To allow others, add an `@auth.on.{resource}` handler.")


def of_app(app: Starlette, keys: ServerManifest) -> Iterator[Finding]:
    own = (it for it in routes_of(app) if getattr(it, "include_in_schema", True))
    paths = list(dict.fromkeys(it.path or "/" for it in own))
    if paths and keys.http.enable_custom_route_auth is None:
        when = "" if keys.auth else " once the server has API keys"
        message = f"The custom app's routes will need authentication{when}: {some(paths, 8)}."
        yield _differs("http.app", message, 'To keep them open, set "enable_custom_route_auth": false under `http`.')
