"""Reading servers from an `mcpServers` file, or from a mapping such as `MultiServerMCPClient` takes."""

import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import checked_name, digest
from counterfoil.mcp import settings
from counterfoil.mcp.secrets import Secrets, secrets_in
from counterfoil.mcp.settings import ServerSettings

log = logging.getLogger("counterfoil")

Given = str | os.PathLike[str] | Mapping[str, Any]

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
# Without these, neither `npx` nor a script's `#!/usr/bin/env` can start anything.
_INHERITED = ("PATH", "HOME")


class _Entry(BaseModel):
    """One server's entry in the file. Unknown keys are allowed, since they belong to other clients."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    transport: str | None = Field(None, validation_alias=AliasChoices("transport", "type"))
    command: str | Path | None = None
    args: list[str | Path] = []
    env: dict[str, str] | None = None
    cwd: str | Path | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    auth: Any = None
    disabled: bool = False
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
    file = None if isinstance(given, Mapping) else Path(os.path.abspath(given))
    data = given if file is None else json_in(file)
    entries = data.get("mcpServers", data.get("servers", data)) if isinstance(data, Mapping) else None
    if not isinstance(entries, Mapping) or not all(isinstance(entry, Mapping) for entry in entries.values()):
        example = '{"mcpServers": {"files": {"command": "npx", "args": [...]}}}'
        raise unusable(f"{file or 'The mapping'} must give each server by name, as in {example}")
    servers: dict[str, Server | str] = {}
    for name, raw in entries.items():
        if "/" in checked_name(name, "An MCP server's name"):
            raise unusable(f"The MCP server {name!r} needs a name without a slash, since its tools are `server/tool`")
        entry = settings.checked(_Entry, dict(raw), f"The MCP server {name!r}")
        if misplaced := sorted(ServerSettings.model_fields.keys() & (entry.model_extra or {})):
            log.warning("The MCP server %r has %s outside its `counterfoil` key, so that is ignored.", name, misplaced)
        if not entry.disabled:
            servers[name] = _server(name, entry, file.parent if file else Path.cwd())
    return Config(servers, file)


def json_in(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise unusable(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise unusable(f"{file} is not UTF-8 text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise unusable(f"{file} is not valid JSON, which has no comments or trailing commas: {error}") from None


def unusable(why: str) -> InvalidInput:
    return InvalidInput(f"{why}.", code="bad_mcp_config")


def _server(name: str, entry: _Entry, folder: Path) -> Server | str:
    is_sse = (entry.url or "").partition("?")[0].rstrip("/").endswith("/sse")
    stated = entry.transport or ("stdio" if entry.command else "sse" if is_sse else "http")
    transport = _TRANSPORTS.get(re.sub("[-_]", "", stated.lower()))
    if transport is None:
        raise unusable(f"The MCP server {name!r} has the transport {stated!r}. Use stdio, http or sse")
    if not (entry.command if transport == "stdio" else entry.url):
        raise unusable(f"The MCP server {name!r} needs a `command` for stdio, or a `url` for HTTP")
    used: dict[str, str] = {}
    unset: dict[str, None] = {}

    def expanded(text: str | Path) -> str:
        def value(found: re.Match[str]) -> str:
            variable, default = found.groups()
            if not os.environ.get(variable) and default is None:
                unset[variable] = None
            used[variable] = os.environ.get(variable) or default or ""
            return used[variable]

        return _VARIABLE.sub(value, str(text))

    if transport == "stdio":
        env = {it: os.environ[it] for it in _INHERITED if it in os.environ}
        env |= {key: expanded(value) for key, value in (entry.env or {}).items()}
        command = tuple(map(expanded, [entry.command or "", *entry.args]))
        address = Address(transport, command, env, str(folder / expanded(entry.cwd or "")))
    elif isinstance(entry.auth, Mapping | list):  # The HTTP client's own error would quote it.
        return f"The MCP server {name!r} cannot be used: its `auth` must be a token or an `httpx2.Auth`."
    else:
        headers = {key: expanded(value).strip() for key, value in (entry.headers or {}).items()}
        auth = expanded(entry.auth) if isinstance(entry.auth, str) else entry.auth
        address = Address(transport, url=expanded(entry.url or ""), headers=headers, auth=auth)
    if unset:
        return f"The MCP server {name!r} needs ${', $'.join(unset)}, which is not set."
    credentials = _credentials(address, used)
    private = [*credentials, *(value for value in used.values() if not value.isdecimal())]
    return Server(name, address, entry.counterfoil, Secrets(credentials), Secrets(private))


def _credentials(address: Address, variables: dict[str, str]) -> list[str]:
    named = [*variables.items(), *address.env.items(), *address.headers.items()]
    found = [address.auth] if isinstance(address.auth, str) else []
    for text in (address.url, *address.command, *address.env.values()):
        found += [form for it in re.findall(r"://[^/\s:@]*:([^/\s@]+)@", text) for form in (it, unquote(it))]
    named += parse_qsl(address.url.partition("?")[2])
    named += [(flag, value) for flag, _, value in (it.partition("=") for it in address.command) if flag[:1] == "-"]
    named += [(flag, value) for flag, value in pairwise(address.command) if flag[:1] == "-" and "=" not in flag]
    return [*found, *(secret for name, value in named for secret in secrets_in(name, value))]
