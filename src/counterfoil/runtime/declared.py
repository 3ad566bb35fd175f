"""The effects and tools that a process has declared, and the rules of a policy that match none of them."""

import gc
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, MethodType, ModuleType
from typing import Any

from counterfoil.gate.declare import catalog
from counterfoil.gate.declare.definition import Definition
from counterfoil.policy.document import Policy
from counterfoil.policy.rules import matches
from counterfoil.policy.sections import suggestion

# By module and name, so that none of these packages has to be installed.
_TOOL_TYPES = (("langchain_core.tools", "BaseTool"), ("fastmcp.tools", "Tool"), ("pydantic_ai.tools", "Tool"))


@dataclass(frozen=True)
class Tool:
    name: str
    effects: frozenset[str]
    """The ledger's name for the tool if it is an effect, or else for the effects that its function refers to."""
    mcp_read: str | None
    """The `server/tool` name of a tool that reads from an MCP server. A rule matches `name` only exactly."""

    def effects_under(self, pattern: str) -> frozenset[str]:
        if self.mcp_read and pattern == self.name:
            return frozenset({self.mcp_read})
        return self.effects if matches(pattern, self.name) else frozenset()


@dataclass(frozen=True)
class Declared:
    effects: Mapping[str, Definition]
    """The effects, by their names in the ledger."""

    @classmethod
    def so_far(cls) -> "Declared":
        return cls({it.name: it for it in sorted(catalog.declared(), key=lambda it: it.name)})

    @cached_property
    def tools(self) -> Sequence[Tool]:
        return list(map(described, live_tools()))

    def tools_of(self, effect: str) -> set[str]:
        """Return the names of the tools that are this effect, or that are seen to call it."""
        return {tool.name for tool in self.tools if effect in tool.effects_under(tool.name)}

    def matched_by(self, pattern: str) -> list[Definition]:
        as_tools = {name for tool in self.tools for name in tool.effects_under(pattern)}
        return [effect for name, effect in self.effects.items() if name in as_tools or matches(pattern, name)]

    def why_idle(self, pattern: str) -> str | None:
        """Return a warning if the rules under this pattern match no effect."""
        if any(matches(pattern, name) for name in self.effects) or self.matched_by(pattern):
            return None
        if plain := sorted((tool for tool in self.tools if matches(pattern, tool.name)), key=lambda tool: tool.name):
            if read := plain[0].mcp_read:
                return f"It matches only reads, such as {read!r}. For those, give the exact name or one with a slash."
            return (
                f"It matches the tool {plain[0].name!r}, which is not an effect, so it holds only for effects that the "
                "tool calls. None was found. Put @effect on the tool, or name those effects."
            )
        known = sorted({*self.effects, *(tool.name for tool in self.tools if tool.effects)})
        choices = suggestion(pattern, known) if known else "It declares none."
        return f"It matches none of the project's effects, unless one is made while a run goes on. {choices}"

    def warnings(self, policy: Policy) -> Iterator[str]:
        for pattern in policy._ours.effects:
            if why := self.why_idle(pattern):
                yield f"The policy has a rule for {pattern!r}. {why}"


def live_tools() -> list[Any]:
    """Return every tool of the process. One can be held by anything, so the garbage collector is asked."""
    bases = (getattr(sys.modules[module], name) for module, name in _TOOL_TYPES if module in sys.modules)
    kinds = {id(kind): kind for base in bases for kind in _family(base)}
    found = (it for it in gc.get_referrers(*kinds.values()) if id(type(it)) in kinds)
    return [it for it in found if isinstance(getattr(it, "name", None), str)]


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield from _family(child)


def described(tool: Any) -> Tool:
    if own := catalog.definition_of(tool):
        return Tool(tool.name, frozenset({own.name}), None)
    metadata = getattr(tool, "metadata", None)
    remote = metadata.get("mcp") if isinstance(metadata, dict) else None
    read = remote.get("name") if isinstance(remote, dict) and remote.get("read") else None
    bodies = (getattr(tool, slot, None) for slot in catalog.TOOL_BODIES)
    return Tool(tool.name, frozenset(name for body in bodies for name in _effects_named_in(body)), read)


def _effects_named_in(body: object) -> Iterator[str]:
    """Yield the effects that a function reaches through a global, a closure or a module's attribute."""
    body = body.__func__ if isinstance(body, MethodType) else body
    if not isinstance(body, FunctionType) or not isinstance(body := inspect.unwrap(body), FunctionType):
        return
    names = body.__code__.co_names
    values = [body.__globals__.get(name) for name in names]
    for cell in body.__closure__ or ():
        with suppress(ValueError):  # Its variable has no value yet.
            values.append(cell.cell_contents)
    values += [vars(it).get(name) for it in values if issubclass(type(it), ModuleType) for name in names]
    for value in values:
        with suppress(Exception):  # A lazy proxy may raise anything when it is asked for an attribute.
            if found := catalog.definition_of(value):
                yield found.name
