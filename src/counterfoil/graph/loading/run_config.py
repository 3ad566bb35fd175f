"""Stores the context and config that a run was started with, and restores them on every leg."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.loading.auth_user import User

_CONFIG_TYPES = {
    "configurable": dict,
    "metadata": dict,
    "tags": list,
    "recursion_limit": int,
    "max_concurrency": int,
    "run_name": str,
}
# With any of these, LangGraph would time-travel, or take new input for a resume and drop it.
_RESERVED = {"checkpoint_id", "checkpoint_ns", "checkpoint_map", "run_id"}


class Origin(TypedDict):
    """Holds what a LangGraph server tells a graph about its run."""

    assistant_id: str
    graph_id: str
    user: dict[str, Any] | None
    key_id: NotRequired[str | None]
    """The API key that asked for the run. Once it is revoked, the run's own requests to its server are refused."""


@dataclass(frozen=True)
class Settings:
    context: Any
    config: dict[str, Any]
    durability: str
    origin: Origin | None = None
    breakpoints: dict[str, str | list[str]] = field(default_factory=dict)
    """Under "before" and "after", the nodes that take the place of the graph's own."""

    @property
    def user(self) -> User | None:
        return User(self.origin["user"]) if self.origin and self.origin["user"] else None

    def config_for(self, thread: str | None, leg_id: str | None) -> dict[str, Any]:
        ours: dict[str, Any] = {} if thread is None else {"thread_id": thread}
        if self.origin:
            ours |= {"assistant_id": self.origin["assistant_id"], "graph_id": self.origin["graph_id"]}
            ours |= {"run_id": leg_id} if leg_id else {}
        if user := self.user:
            ours |= {
                "langgraph_auth_user": user,
                "langgraph_auth_user_id": user.identity,
                "langgraph_auth_permissions": user.permissions,
                "user_id": self.config.get("configurable", {}).get("user_id", user.identity),
            }
        return {**self.config, "configurable": {**self.config.get("configurable", {}), **ours}}

    @classmethod
    def checked(cls, context: Any, config: Any, durability: str) -> "Settings":
        if durability not in ("async", "sync"):
            raise InvalidInput(f'durability must be "async" or "sync". Got {durability!r}.')
        if not isinstance(config, dict):
            raise InvalidInput(f"config must be a dict. Got a {type(config).__name__}.")
        for key, value in config.items():
            if key not in _CONFIG_TYPES:
                raise InvalidInput(
                    f"config is stored with the run, and can hold only {', '.join(_CONFIG_TYPES)}. Got {key!r}. "
                    "Your own values go under 'configurable', and callbacks on graph.with_config(callbacks=...)."
                )
            kind = _CONFIG_TYPES[key]
            if not isinstance(value, kind) or (isinstance(value, int) and value < 1):
                raise InvalidInput(f"config[{key!r}] must be a {'positive int' if kind is int else kind.__name__}.")
            for name in value if isinstance(value, dict) else ():
                if not isinstance(name, str) or name in _RESERVED or name.startswith("__"):
                    raise InvalidInput(
                        f"config[{key!r}] cannot set {name!r}, which belongs to the runtime. "
                        "To go back to a checkpoint, use fork."
                    )
        return cls(context, config, durability)

    def pack(self) -> bytes:
        values = [self.context, self.config, self.durability, self.origin, self.breakpoints]
        return CODEC.pack(values, "The context or config", limits.VALUE_BYTES)

    @classmethod
    def unpack(cls, data: bytes) -> "Settings":
        return cls(*CODEC.unpack(data))
