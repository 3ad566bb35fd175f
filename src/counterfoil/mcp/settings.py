"""The user's settings for an MCP server and its tools."""

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, StrictBool, ValidationError, model_validator

from counterfoil.core import limits
from counterfoil.core.approval import LIFETIME
from counterfoil.core.errors import InvalidInput
from counterfoil.policy.sections import Name, Seconds, Strict, explained

M = TypeVar("M", bound=BaseModel)
Function = Callable[..., Any]


class ToolSettings(Strict):
    hide: bool = False
    read: bool | None = None
    key: str | Function | None = None
    approve: StrictBool | Function = True
    role: Name | None = None
    expires: Seconds = Decimal(LIFETIME)
    authorize: Function | None = None
    lookup: Function | None = None
    settle: Seconds | None = None
    dedupe_window: Seconds | None = None
    amount: str | float | Function | None = None
    editable: tuple[str, ...] = ()
    summary: str | Function | None = None
    undoes: str | None = None
    timeout: Seconds | None = None
    errors: Literal["declined", "unknown"] = "declined"
    max_result_bytes: Annotated[int, Field(gt=0, le=limits.MCP_RESULT_BYTES)] = limits.MCP_RESULT_BYTES

    @property
    def is_governed(self) -> bool:
        """Whether the settings ask for a key, an approval, a role or the like, which makes the tool an effect."""
        asks = "approve" in self.model_fields_set and self.approve
        return any((asks, self.key, self.role, self.authorize, self.amount, self.lookup, self.editable, self.undoes))

    @model_validator(mode="after")
    def _read_or_effect(self) -> Self:
        if self.read and self.is_governed:
            raise ValueError(
                "A read cannot have a key, approve, role, authorize, amount, lookup, editable or undoes. "
                "Leave out `read`"
            )
        return self


class ServerSettings(Strict):
    """The settings under the `counterfoil` key of a server's entry."""

    trusted: bool = False
    prefix: bool = False
    questions: bool = True
    protocol: Literal["auto", "legacy"] = "auto"
    timeout: Seconds = Decimal(60)
    start_timeout: Seconds = Decimal(30)  # `npx` may have to download it.
    tools: dict[str, ToolSettings] = Field(default_factory=dict)


def checked(model: type[M], data: Any, what: str) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = " ".join(explained(detail, data).removeprefix(": ") for detail in error.errors()[:5])
        raise InvalidInput(f"{what} has a problem. {problems}", code="bad_mcp_config") from None


def for_tool(name: str, layers: Iterable[Mapping[str, ToolSettings]]) -> ToolSettings:
    """Merge the settings that match a tool. In each layer, patterns apply in order, and the tool's own name last."""
    merged = ToolSettings()
    for layer in layers:
        matching = [it for pattern, it in layer.items() if pattern != name and fnmatchcase(name, pattern)]
        for it in [*matching, *([layer[name]] if name in layer else [])]:
            stated = {field: getattr(it, field) for field in it.model_fields_set}
            merged = merged.model_copy(update={"read": None, **stated} if it.is_governed else stated)
    return merged
