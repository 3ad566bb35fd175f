"""Reading settings from the environment, and the settings for traces and retention."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import typed_seconds

PREFIX = "COUNTERFOIL_"

Seconds = Annotated[float, BeforeValidator(typed_seconds)]


class Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True)

    @classmethod
    def from_environment(cls, **flags: Any) -> Self:
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            why = first["msg"].removeprefix("Value error, ")
            name = str(first["loc"][0])
            where = f"${PREFIX}{name.upper()}" if flags.get(name) is None else f"--{name.replace('_', '-')}"
            raise InvalidInput(f"{where} cannot be used. {why}") from None


class Tracing(Environment):
    trace_export: Literal["off", "file", "otlp", "both"] = "off"
    trace_file: Path = Path("counterfoil-traces.jsonl")
    trace_content: bool = False
    trace_keep: Seconds | None = None  # Unset, it is what another process last gave the database.


def _with_unit(value: Any) -> Any:
    """Refuse a duration with no unit. Someone who types 90 means days, and 90 seconds would delete most threads."""
    if isinstance(value, str) and not value.strip()[-1:].isalpha():
        raise ValueError(f"It needs a unit, such as 90d or 12h. Got {value!r:.80}")
    return value


SecondsWithUnit = Annotated[Seconds, BeforeValidator(_with_unit)]


def _not_in_minutes(value: Any) -> Any:
    """Refuse what may be meant as months, since the audit cannot be brought back."""
    if isinstance(value, str) and value.strip().lower().endswith("m"):
        raise ValueError(f"Give it in days or hours, such as 180d, since m would be minutes. Got {value!r:.80}")
    return value


class Retention(Environment):
    keep_threads: SecondsWithUnit | None = None
    keep_checkpoints: Annotated[int, Field(ge=1, le=10**9)] | None = None
    keep_runs: Annotated[SecondsWithUnit, BeforeValidator(_not_in_minutes)] | None = None
