"""The keys of `langgraph.json` that only a server reads, and the variables of LangGraph's server that set them."""

import json
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, model_validator

from counterfoil.core.errors import InvalidInput
from counterfoil.runtime.project.manifest import Project
from counterfoil.server import unsupported
from counterfoil.server.unsupported import Unsupported

Minutes = Annotated[float, Field(gt=0, le=50_000_000)]
WebhookField = Literal[
    "run_id", "thread_id", "assistant_id", "created_at", "updated_at", "metadata", "kwargs", "multitask_strategy",
    "status", "run_started_at", "run_ended_at", "webhook_sent_at", "values", "error", "interrupts",
]  # fmt: skip

_TEMPLATE = re.compile(r"\$\{\{\s*([^}]+?)\s*\}\}")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\n[\t -~]*", re.ASCII)


class _Section(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Cors(_Section):
    allow_origins: list[str] = Field(default_factory=list)
    allow_origin_regex: re.Pattern[str] | None = None
    allow_methods: list[str] = Field(default_factory=lambda: ["*"])
    allow_headers: list[str] = Field(default_factory=lambda: ["*"])
    allow_credentials: bool = False
    expose_headers: list[str] = Field(default_factory=list)
    max_age: int = 600

    def names(self, origin: str) -> bool:
        """Return whether the origin is allowed by name or by pattern, and not only by `*`."""
        pattern = self.allow_origin_regex
        return origin != "*" and (origin in self.allow_origins or bool(pattern and pattern.fullmatch(origin)))


class Headers(_Section):
    includes: list[str] = Field(default_factory=list)
    excludes: list[str] = Field(default_factory=list)
    include: list[str] = Field(default_factory=list)
    exclude: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _either_spelling(self) -> Self:
        self.includes, self.excludes = self.includes or self.include, self.excludes or self.exclude
        return self


class Http(_Section):
    app: str | None = None
    cors: Cors | None = None
    configurable_headers: Headers = Headers()
    enable_custom_route_auth: bool | None = None
    """Unset, the project's own routes need authentication whenever ours do."""
    middleware_order: Literal["middleware_first", "auth_first"] = "middleware_first"
    mount_prefix: Annotated[str, Field(pattern=r"^(/[^/]+)*/?$")] = ""
    disable_assistants: bool = False
    disable_threads: bool = False
    disable_runs: bool = False
    disable_store: bool = False
    disable_meta: bool = False
    disable_mcp: bool = False
    disable_ui: bool = False
    disable_webhooks: bool = False


class Auth(_Section):
    path: str


class ThreadTtl(_Section):
    strategy: Literal["delete", "keep_latest"] = "delete"
    default_ttl: Minutes | None = None


class Serde(_Section):
    pickle_fallback: bool = False


class Checkpointer(_Section):
    backend: str = "default"
    serde: Serde = Serde()
    ttl: ThreadTtl = ThreadTtl()


class UrlPolicy(_Section):
    require_https: bool = False
    max_url_length: PositiveInt = 4096
    allowed_domains: list[str] = Field(default_factory=list)
    allowed_ports: list[int] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _stricter_once_given(cls, data: Any) -> Any:
        """Apply the defaults that LangGraph's server has for a project that sets any key of this section."""
        return {"require_https": True, "max_url_length": 2048, **data} if data and isinstance(data, dict) else data


class Webhooks(_Section):
    url: UrlPolicy = UrlPolicy()
    allowed_fields: set[WebhookField] = Field(default_factory=set)
    env_prefix: str = "LG_WEBHOOK_"
    headers: dict[str, str] = Field(default_factory=dict, repr=False)

    def filled_headers(self) -> dict[str, str]:
        """Return the headers with each `${{ env.NAME }}` replaced. Raises `ValueError`, which quotes no value."""

        def variable(found: re.Match[str]) -> str:
            if not found[1].startswith(f"env.{self.env_prefix}"):
                raise ValueError(f"{found[0]} must name a variable, as ${{{{ env.{self.env_prefix}TOKEN }}}} does")
            if (name := found[1].removeprefix("env.")) not in os.environ:
                raise ValueError(f"${name} is not set")
            return os.environ[name]

        filled = {name.lower(): _TEMPLATE.sub(variable, text).strip() for name, text in self.headers.items()}
        for name, text in filled.items():
            if not _HEADER.fullmatch(f"{name}\n{text}"):
                raise ValueError(f"{name!r} must be a header's name, with one line of ASCII as its value")
        return filled


class ServerManifest(_Section):
    auth: Auth | None = None
    http: Http = Http()
    checkpointer: Checkpointer = Checkpointer()
    webhooks: Webhooks = Webhooks()
    graphs: dict[str, str] = Field(default_factory=dict)
    """The description of each that has one."""

    @property
    def thread_ttl(self) -> float | None:
        """Return how many seconds an idle thread is kept, or None if threads do not expire."""
        minutes = self.checkpointer.ttl.default_ttl
        return minutes and minutes * 60


def read(project: Project) -> tuple[ServerManifest, list[str]]:
    """Return the server's settings and its warnings, or refuse with every setting that stops it."""
    server_manifest, found = examine(project)
    if refused := [str(it) for it in found if it.stops]:
        raise InvalidInput(" ".join(refused), code="bad_project")
    return server_manifest, list(map(str, found))


def examine(project: Project) -> tuple[ServerManifest, list[Unsupported]]:
    """Return the server's settings, and those of the file and the environment that it does not follow."""
    data, name = json.loads(project.file.read_bytes()), project.file.name
    keys = project.checked(ServerManifest)
    described = {graph: entry.get("description") for graph, entry in data["graphs"].items() if isinstance(entry, dict)}
    keys.graphs = {graph: text for graph, text in described.items() if isinstance(text, str)}
    found = [*unsupported.among_keys(data, [project.manifest, keys], name), *unsupported.among_variables(data, name)]
    for variable, apply in _VARIABLES.items():
        try:
            if text := os.environ.get(variable, "").strip():
                apply(keys, text)
        except ValueError as error:
            why = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            found.append(Unsupported(f"${variable}", f"${variable} cannot be used: {why}.", "Correct it, or unset it."))
    saver = keys.checkpointer
    values = {
        "checkpointer.backend": saver.backend != "default" and "path" not in data["checkpointer"],
        "checkpointer.serde.pickle_fallback": saver.serde.pickle_fallback,
        "checkpointer.ttl.strategy": saver.ttl.strategy != "delete" and saver.ttl.default_ttl,
    }
    found += [unsupported.of_value(path, name) for path, is_refused in values.items() if is_refused]
    try:
        keys.webhooks.filled_headers()
    except ValueError as error:
        message = f"`webhooks.headers` in {name} cannot be used: {error}."
        found.append(Unsupported("webhooks.headers", message, "Correct the header, or its variable."))
    return keys, found


def _set_prefix(keys: ServerManifest, text: str) -> None:
    keys.http.mount_prefix = Http(mount_prefix=text).mount_prefix


def _set_cors(keys: ServerManifest, text: str) -> None:
    keys.http.cors = Cors.model_validate_json(text)
    if unknown := sorted(json.loads(text).keys() - Cors.model_fields.keys()):
        raise ValueError(f"{unknown[0]!r} is not a setting of CORS")


def _set_origins(keys: ServerManifest, text: str) -> None:
    """Allow these origins, unless the other settings of CORS list some."""
    origins = [origin.strip() for origin in text.split(",")]
    if keys.http.cors is None and "*" not in origins:
        keys.http.cors = Cors(allow_origins=origins, allow_credentials=True)
    elif keys.http.cors and "allow_origins" not in keys.http.cors.model_fields_set and text != "*":
        keys.http.cors.allow_origins = origins


def _set_thread_ttl(keys: ServerManifest, text: str) -> None:
    keys.checkpointer.ttl = ThreadTtl.model_validate(json.loads(text) if text[0] == "{" else {"default_ttl": text})


# They are applied in this order, over the file.
_VARIABLES = {
    "MOUNT_PREFIX": _set_prefix,
    "LANGGRAPH_MOUNT_PREFIX": _set_prefix,
    "CORS_CONFIG": _set_cors,
    "CORS_ALLOW_ORIGINS": _set_origins,
    "LANGGRAPH_THREAD_TTL": _set_thread_ttl,
}
