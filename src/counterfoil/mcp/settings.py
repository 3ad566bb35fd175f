"""What the user says of a server and its tools."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, StrictBool, ValidationError

from counterfoil.core import limits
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
    expires: Seconds = Decimal(86400)
    authorize: Function | None = None
    lookup: Function | None = None
    settle: Seconds | None = None
    dedupe_window: Seconds | None = None
    amount: str | float | Function | None = None
    timeout: Seconds | None = None
    errors: Literal["declined", "unknown"] = "declined"
    max_result_bytes: Annotated[int, Field(gt=0, le=limits.MCP_RESULT_BYTES)] = limits.MCP_RESULT_BYTES


class ServerSettings(Strict):
    """An entry's `counterfoil` key."""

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


def for_tool(name: str, by_pattern: Mapping[str, ToolSettings]) -> ToolSettings:
    """Patterns apply in their order, and the tool's own name last."""
    matching = [it for pattern, it in by_pattern.items() if pattern != name and fnmatchcase(name, pattern)]
    matching += [by_pattern[name]] if name in by_pattern else []
    return ToolSettings(**{field: getattr(it, field) for it in matching for field in it.model_fields_set})
