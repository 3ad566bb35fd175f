"""`mcp_tools`: several servers' tools, as they were pinned and as the user has classed them."""

import glob
import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Self

from langchain_core.tools import BaseTool

from counterfoil.core.errors import InvalidInput
from counterfoil.mcp import settings
from counterfoil.mcp.files.config import Given
from counterfoil.mcp.settings import ToolSettings
from counterfoil.policy.sections import suggestion

if TYPE_CHECKING:
    from counterfoil.mcp.survey import Survey

log = logging.getLogger("counterfoil")

# What OpenAI, Anthropic, Google and Bedrock all accept.
_NAME_LENGTH = 64
_UNFIT = re.compile(r"[^a-zA-Z0-9_-]|^(?=[0-9-])")


class McpTools(list[BaseTool]):
    """A list of LangChain tools. Its sessions end with the process, so closing it is optional."""

    def __init__(self, survey: "Survey") -> None:
        self._survey = survey
        self.problems: dict[str, str] = dict(survey.unreachable)
        """Why a server or a tool is missing, by the server's name or by `server/tool`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the sessions that nothing else has loaded."""
        self._survey.release()


def mcp_tools(
    servers: Given,
    *,
    tools: Mapping[str, Mapping[str, Any]] | None = None,
    lock: str | os.PathLike[str] | None = None,
) -> McpTools:
    """Load the tools of MCP servers. Unless you say otherwise, each is an effect that needs approval.

    A server or a tool that cannot be used is logged and named in `problems`, and the others are returned.

    With a lock, the tools of a server that is down are still offered, so that paused runs can go on when it is back. A
    result over 32 MB on streamable HTTP, or 1 MB on SSE, counts as a lost connection. Sampling and roots are not
    offered.

    Args:
        servers: The path of an `mcpServers` file, or a mapping like it or like `MultiServerMCPClient`'s.
        tools: Settings by `server/tool` or a pattern, such as `{"shop/get_*": {"read": True}}`.
        lock: A file from `counterfoil mcp pin`. By default the one beside `servers`, if there is one.
    """
    from counterfoil.mcp import survey

    ours = {it: settings.checked(ToolSettings, given, f"tools[{it!r}]") for it, given in (tools or {}).items()}
    loaded = assembled(survey.take(servers, lock), ours)
    for problem in loaded.problems.values():
        log.error("%s", problem)
    return loaded


def assembled(survey: "Survey", ours: Mapping[str, ToolSettings]) -> McpTools:
    from counterfoil.mcp.remote import Remote, still_pinned
    from counterfoil.mcp.tools import McpTool

    loaded, layers = McpTools(survey), _settings(survey, ours)

    def is_hidden(server: str, tool: str) -> bool:
        is_disabled = server in survey.holds and not survey.holds[server].server.offers(tool)
        return is_disabled or settings.for_tool(f"{server}/{tool}", layers).hide

    # From the lock where there is one, so that names and paused runs outlast a server that is down.
    known = survey.found if survey.pinned is None else survey.pinned
    offered = {
        (server, tool): pin
        for server in (*survey.holds, *survey.unreachable)
        for tool, pin in known.get(server, {}).items()
        if not is_hidden(server, tool)
    }
    prefixed = {name for name, hold in survey.holds.items() if hold.server.settings.prefix}
    shown, made = _names(offered, prefixed), dict[str, McpTool]()
    undos = {
        (server, tool): original if "/" in original else f"{server}/{original}"
        for server in survey.holds
        for tool in known.get(server, {})
        if (original := settings.for_tool(f"{server}/{tool}", layers).undoes)
        and survey.holds[server].server.offers(tool)
    }
    # An undo is made after its original, and even if no model is to see it. Otherwise `undo` would pass over that
    # original in silence, where a withheld undo is refused and goes to the inbox.
    for server, tool in (*(it for it in shown if it not in undos), *undos):
        name, pin = f"{server}/{tool}", known[server][tool]
        if server in survey.found and (change := still_pinned(name, pin, survey.found[server].get(tool))):
            loaded.problems[name] = change
        if server not in survey.holds or (name in loaded.problems and (server, tool) not in undos):
            continue
        try:
            if (original := undos.get((server, tool))) and original not in made:
                raise InvalidInput(
                    f"It undoes {original!r}, which is not among the tools. {suggestion(original, made)}"
                )
            remote = Remote(survey.holds[server], tool, pin, settings.for_tool(name, layers))
            made[name] = McpTool(shown.get((server, tool), tool), remote, made.get(original or ""))
        except InvalidInput as error:
            loaded.problems.setdefault(name, f"The MCP tool {name!r:.200} cannot be used. {error.message}")
    loaded += [made[name] for name in map("/".join, shown) if name in made and name not in loaded.problems]
    for server, found in survey.found.items():
        for tool in found:
            if tool not in known.get(server, {}) and not is_hidden(server, tool):
                name = f"{server}/{tool}"
                loaded.problems[name] = f"The MCP tool {name!r:.200} is new, and is withheld until it is pinned."
    return loaded


def _settings(survey: "Survey", ours: Mapping[str, ToolSettings]) -> list[Mapping[str, ToolSettings]]:
    """Return the file's settings, then the caller's. Warn of unmatched patterns: a tool would lack its key or role."""
    in_file = {
        f"{glob.escape(name)}/{pattern}": it
        for name, hold in survey.holds.items()
        for pattern, it in hold.server.settings.tools.items()
    }
    names = [
        f"{server}/{tool}"
        for known in (survey.found, survey.pinned or {})
        for server in known
        for tool in known[server]
    ]
    for pattern in {**in_file, **ours}:
        may_be_away = any(fnmatchcase(server, pattern.partition("/")[0]) for server in survey.unreachable)
        if not (may_be_away or pattern in names or any(fnmatchcase(name, pattern) for name in names)):
            log.warning("The settings for %r match no MCP tool. %s", pattern, suggestion(pattern, set(names)))
    return [in_file, ours]


def _names(tools: Iterable[tuple[str, str]], prefixed: set[str]) -> dict[tuple[str, str], str]:
    """Return the name that the model sees for each tool. The ledger's name is always `server/tool`."""
    plain = {(server, tool): _UNFIT.sub("_", tool) for server, tool in tools}
    counts = Counter(plain.values())
    names = {
        (server, tool): _UNFIT.sub("_", f"{server}_{tool}") if counts[name] > 1 or server in prefixed else name
        for (server, tool), name in plain.items()
    }
    counts = Counter(names.values())
    for (server, tool), name in names.items():
        if counts[name] > 1 or not 0 < len(name) <= _NAME_LENGTH:
            mark = hashlib.sha256(f"{server}/{tool}".encode(errors="replace")).hexdigest()[:8]
            names[server, tool] = f"{name[: _NAME_LENGTH - 9]}_{mark}"
    return names
