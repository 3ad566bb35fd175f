"""The keys of `langgraph.json` that only a server reads."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from counterfoil.core.errors import InvalidInput
from counterfoil.runtime.project.manifest import Project

# These concern the building of an image, or turn off something that does not exist here.
_HARMLESS = {
    *("$schema", "python_version", "node_version", "api_version", "base_image", "image_distro", "source"),
    *("pip_config_file", "pip_installer", "dockerfile_lines", "keep_pkg_tools", "_INTERNAL_docker_tag", "name"),
    *("auth.disable_studio_auth", "auth.openapi", "auth.cache", "webhooks.env_prefix"),
    *("http.disable_a2a", "http.logging_headers"),
    *("checkpointer.ttl.sweep_interval_minutes", "checkpointer.ttl.sweep_limit"),
}
# To start without these would put data where, or in a form that, the project has ruled out.
_ESSENTIAL = {
    "encryption": "Without $COUNTERFOIL_ENCRYPTION_KEYS, which takes its place, data would be stored unencrypted",
    "checkpointer.path": "The threads in that checkpointer would seem to vanish",
    "store.path": "The memories in that store would seem to vanish",
}
_EFFECTS = {
    "store.index": "The store has no semantic search.",
    "checkpointer.ttl.strategy": "Only `delete` is, so threads do not expire.",
    "http.middleware_order": "The custom app's middleware always comes first.",
}

Minutes = Annotated[float, Field(gt=0, le=50_000_000)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def unread(self, above: str = "") -> Iterator[str]:
        yield from (above + key for key, value in (self.model_extra or {}).items() if value not in ({}, [], False))
        for name, value in self:
            if isinstance(value, _Section):
                yield from value.unread(f"{above}{name}.")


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


class Http(_Section):
    app: str | None = None
    cors: Cors | None = None
    configurable_headers: Headers = Headers()
    enable_custom_route_auth: bool | None = None
    """Unset, the project's own routes need authentication whenever ours do."""
    middleware_order: str = "middleware_first"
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
    strategy: str = "delete"
    default_ttl: Minutes | None = None


class Checkpointer(_Section):
    ttl: ThreadTtl = ThreadTtl()


class UrlPolicy(_Section):
    require_https: bool = False
    allowed_domains: list[str] = Field(default_factory=list)
    allowed_ports: list[int] = Field(default_factory=list)


class Webhooks(_Section):
    url: UrlPolicy = UrlPolicy()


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
        ttl = self.checkpointer.ttl
        return ttl.default_ttl * 60 if ttl.default_ttl and ttl.strategy == "delete" else None


def _descriptions(project: Project) -> dict[str, str]:
    """Read the graphs' descriptions from the project's file, since its manifest keeps only their paths."""
    entries = json.loads(project.file.read_bytes())["graphs"].items()
    given = {name: entry.get("description") for name, entry in entries if isinstance(entry, dict)}
    return {name: text for name, text in given.items() if isinstance(text, str)}


def read(project: Project) -> tuple[ServerManifest, list[str]]:
    """Return the server's keys, and a warning for each key that has an effect under another server but not here."""
    server_manifest, store = project.checked(ServerManifest), project.manifest.store
    server_manifest.graphs = _descriptions(project)
    keys = [key for key in server_manifest.unread() if key not in _HARMLESS]
    keys += [f"store.{key}" for key, value in ((store and store.model_extra) or {}).items() if value]
    keys += ["checkpointer.ttl.strategy"] if server_manifest.checkpointer.ttl.strategy != "delete" else []
    keys += ["http.middleware_order"] if server_manifest.http.middleware_order != "middleware_first" else []
    for key in keys:
        if key in _ESSENTIAL:
            raise InvalidInput(
                f"{project.file} has `{key}`, which is not supported. {_ESSENTIAL[key]}, so the server will not "
                "start until that key is removed.",
                code="bad_project",
            )
    name = project.file.name
    return server_manifest, [
        f"`{key}` in {name} is not supported. {_EFFECTS.get(key, 'It is ignored.')}" for key in keys
    ]
