"""Reading servers from Claude's, Cursor's or VS Code's file, or from a mapping such as `MultiServerMCPClient` takes.

Servers stand under `mcpServers` or `servers`. A command runs in the project's folder: the file's own, or the one above
`.vscode` or `.cursor`. `enabled`, `disabled`, `disabledTools`, `excludeTools`, `includeTools` and `envFile` are
followed. An entry with `sandboxEnabled`, `headersHelper`, or `oauth` and no token is named as a problem and not
started.
"""

import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote

from dotenv import dotenv_values
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import checked_name, digest
from counterfoil.mcp import settings
from counterfoil.mcp.files.variables import Variables, workspace_of
from counterfoil.mcp.secrets import Secrets, secrets_in
from counterfoil.mcp.settings import ServerSettings

log = logging.getLogger("counterfoil")

Given = str | os.PathLike[str] | Mapping[str, Any]

Text = Annotated[str, BeforeValidator(lambda it: json.dumps(it) if isinstance(it, bool) else it)]

_TRANSPORTS = {"stdio": "stdio", "local": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
# Without these, neither `npx` nor a script's `#!/usr/bin/env` can start anything.
_INHERITED = ("PATH", "HOME")


class _Switch(BaseModel):
    enabled: bool = True
    disabled: bool = False


class _Entry(BaseModel):
    """One server's entry in the file. Unknown keys are allowed, since they belong to other clients."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    transport: str | None = Field(None, validation_alias=AliasChoices("transport", "type"))
    command: str | Path | None = None
    args: list[Text | Path] = []
    env: dict[str, Text | None] | None = None
    env_file: str | Path | None = Field(None, alias="envFile")
    cwd: str | Path | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, Text] | None = None
    auth: Any = None
    oauth: Any = None
    headers_helper: Any = Field(None, alias="headersHelper")
    is_sandboxed: bool = Field(False, alias="sandboxEnabled")
    disabled_tools: list[str] = Field([], validation_alias=AliasChoices("disabledTools", "excludeTools"))
    only_tools: list[str] = Field(["*"], alias="includeTools")
    counterfoil: ServerSettings = Field(default_factory=ServerSettings)


@dataclass(frozen=True, repr=False)
class Address:
    """All that a session depends on. Two addresses that differ in any field share no session."""

    transport: str
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    auth: Any = None


@dataclass(frozen=True, repr=False)
class Server:
    name: str
    address: Address
    settings: ServerSettings
    credentials: Secrets
    """The secrets that are hidden everywhere, results included."""
    private: Secrets
    """The credentials, and all other text that came from the environment. Hidden in errors and logs."""
    only_tools: list[str]
    disabled_tools: list[str]

    def offers(self, tool: str) -> bool:
        return tool not in self.disabled_tools and (tool in self.only_tools or "*" in self.only_tools)

    @property
    def identity(self) -> str:
        auth, ours = self.address.auth, self.settings
        where = {**vars(self.address), "auth": auth if isinstance(auth, str | None) else str(id(auth))}
        return digest(self.name, json.dumps(where), ours.protocol, ours.questions, str(ours.start_timeout))


@dataclass(frozen=True)
class Config:
    servers: dict[str, Server | str]
    """By name, each server or why it cannot be used here."""
    file: Path | None


def read(given: Given) -> Config:
    """Read the servers. Only a file that cannot be read at all raises: a bad entry is named in its own place."""
    file = None if isinstance(given, Mapping) else Path(os.path.abspath(given))
    data: Any = given if file is None else json_in(file, is_lenient=True)
    if isinstance(data, Mapping) and isinstance(inner := data.get("mcp"), Mapping) and "servers" in inner:
        data = inner  # VS Code's settings.json.
    sections = [data[key] for key in ("mcpServers", "servers") if key in data] if isinstance(data, Mapping) else []
    if not all(isinstance(section, Mapping) for section in sections or [data]):
        example = '{"mcpServers": {"files": {"command": "npx", "args": [...]}}}'
        raise unusable(f"{file or 'The mapping'} must give each server by name, as in {example}")
    listed = data["inputs"] if isinstance(data.get("inputs"), list) else []
    inputs = {str(it.get("id")): it for it in listed if isinstance(it, Mapping)}
    entries: dict[str, Any] = {}
    servers: dict[str, Server | str] = {}
    for name, raw in (item for section in sections or [data] for item in section.items()):
        try:
            if entries.setdefault(name, raw) != raw:
                raise _cannot_use(name, "`mcpServers` and `servers` say different things of it. Keep one")
            if entry := _entry(name, raw):
                servers[name] = _server(name, entry, Variables(workspace_of(file), inputs))
        except InvalidInput as error:
            servers[str(name)] = error.message
    return Config(servers, file)


def json_in(file: Path, *, is_lenient: bool = False) -> Any:
    """Return a file's JSON. `is_lenient` allows comments and trailing commas."""
    try:
        content = file.read_bytes()
        try:
            return json.loads(content)
        except json.JSONDecodeError as error:
            if not is_lenient:
                raise
            import json5  # It is hundreds of times slower, so plain JSON does not go through it.

            return json5.loads(error.doc)
    except OSError as error:
        raise unusable(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise unusable(f"{file} is not UTF-8 text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise unusable(f"{file} is not valid JSON: {str(error).replace('<string>:', 'line ').rstrip('.')}") from None


def unusable(why: str) -> InvalidInput:
    return InvalidInput(f"{why}.", code="bad_mcp_config")


def _cannot_use(name: str, why: str) -> InvalidInput:
    return unusable(f"The MCP server {name!r:.200} cannot be used: {why}")


def _entry(name: str, raw: Any) -> _Entry | None:
    """Return a server's entry, checked, or None if it is switched off."""
    what = f"The MCP server {name!r:.200}"
    if not isinstance(raw, Mapping):
        raise _cannot_use(name, "its entry must be an object, with a `command` or a `url`")
    given = dict(raw)
    switch = settings.checked(_Switch, given, what)
    if switch.disabled or not switch.enabled:
        return None
    if "/" in checked_name(name, "An MCP server's name"):
        raise unusable(f"{what} needs a name without a slash, since its tools are `server/tool`")
    if isinstance(given.get("tools"), list):  # Copilot's name for it.
        given.setdefault("includeTools", given.pop("tools"))
    entry = settings.checked(_Entry, given, what)
    if misplaced := sorted(ServerSettings.model_fields.keys() & (entry.model_extra or {})):
        log.warning("%s has %s outside its `counterfoil` key, so that is ignored.", what, misplaced)
    return entry


def _server(name: str, entry: _Entry, variables: Variables) -> Server:
    is_sse = (entry.url or "").partition("?")[0].rstrip("/").endswith("/sse")
    stated = entry.transport or ("stdio" if entry.command else "sse" if is_sse else "http")
    transport = _TRANSPORTS.get(re.sub("[-_]", "", stated.lower()))
    if transport is None:
        raise unusable(f"The MCP server {name!r} has the transport {stated!r}. Use stdio, http or sse")
    if not (entry.command if transport == "stdio" else entry.url):
        raise unusable(f"The MCP server {name!r} needs a `command` for stdio, or a `url` for HTTP")
    address = _child(name, entry, variables) if transport == "stdio" else _remote(name, transport, entry, variables)
    if variables.lacking:
        raise unusable(f"The MCP server {name!r} needs {'. It also needs '.join(variables.lacking)}")
    credentials = [*_credentials(address, variables.used), *variables.passwords]
    private = [*credentials, *(value for value in variables.used.values() if not value.isdecimal())]
    hidden = Secrets(credentials), Secrets(private)
    return Server(name, address, entry.counterfoil, *hidden, entry.only_tools, entry.disabled_tools)


def _child(name: str, entry: _Entry, variables: Variables) -> Address:
    if entry.is_sandboxed:
        raise _cannot_use(name, "there is no sandbox here. Run it in a container, and remove `sandboxEnabled`")
    env: dict[str, str | None] = {it: os.environ.get(it) for it in _INHERITED}
    if entry.env_file and (path := variables.path(entry.env_file)) and not variables.lacking:
        try:
            with path.open(encoding="utf-8-sig") as stream:
                env |= dotenv_values(stream=stream, interpolate=False)
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "It is not UTF-8 text"
            raise _cannot_use(name, f"its envFile {entry.env_file} cannot be read. {why}") from None
    env |= {key: value and variables.expanded(value) for key, value in (entry.env or {}).items()}
    words = map(variables.expanded, [entry.command or "", *entry.args])
    command = tuple(os.path.expanduser(it) if it.startswith("~/") else it for it in words)
    given = {key: value for key, value in env.items() if value is not None}
    return Address("stdio", command, given, str(variables.path(entry.cwd or "")))


def _remote(name: str, transport: str, entry: _Entry, variables: Variables) -> Address:
    if isinstance(entry.auth, Mapping | list):  # The HTTP client's own error would quote it.
        raise _cannot_use(name, "its `auth` must be a token or an `httpx2.Auth`")
    if entry.headers_helper:
        raise _cannot_use(name, "`headersHelper` is not run here. Give `headers` in its place")
    headers = {key: variables.expanded(value).strip() for key, value in (entry.headers or {}).items()}
    if entry.oauth and entry.auth is None and "authorization" not in map(str.lower, headers):
        raise _cannot_use(name, "its `oauth` needs a person at a browser. Give it a token as `auth`")
    auth = variables.expanded(entry.auth) if isinstance(entry.auth, str) else entry.auth
    return Address(transport, url=variables.expanded(entry.url or ""), headers=headers, auth=auth)


def _credentials(address: Address, variables: dict[str, str]) -> list[str]:
    named = [*variables.items(), *address.env.items(), *address.headers.items()]
    found = [address.auth] if isinstance(address.auth, str) else []
    for text in (address.url, *address.command, *address.env.values()):
        found += [form for it in re.findall(r"://[^/\s:@]*:([^/\s@]+)@", text) for form in (it, unquote(it))]
    named += parse_qsl(address.url.partition("?")[2])
    named += [(flag, value) for flag, _, value in (it.partition("=") for it in address.command) if flag[:1] == "-"]
    named += [(flag, value) for flag, value in pairwise(address.command) if flag[:1] == "-" and "=" not in flag]
    return [*found, *(secret for name, value in named for secret in secrets_in(name, value))]
