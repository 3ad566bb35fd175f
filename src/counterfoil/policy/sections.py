"""The sections of a policy that are ours. A slip in one would switch a guard off, so every key is checked."""

from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.principal import OPERATOR, require_deciding_role
from counterfoil.core.values import checked_name, typed_seconds
from counterfoil.policy.conditions import compiled

# `budgte` and `effect` are this close to ours. `efforts` and `appraisals` are not.
_NEAR_MISS = 0.8
_ONLY_IN_BUDGET = ("model_calls", "tool_calls", "active_time", "context_tokens", "when_spent")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"It must be a number, not {str(value).lower()}")
    return value


def _name(value: str) -> str:
    try:
        return checked_name(value, "It")
    except InvalidInput as error:
        raise ValueError(error.message) from None


def _condition(text: str) -> str:
    compiled(text)
    return text


Count = Annotated[int, BeforeValidator(_number), Field(ge=0, lt=2**53)]
Sum = Annotated[Decimal, BeforeValidator(_number), Field(ge=0, lt=10**24, decimal_places=18)]
Seconds = Annotated[Decimal, BeforeValidator(typed_seconds)]
Name = Annotated[str, AfterValidator(_name)]


def suggestion(word: str, known: Collection[str]) -> str:
    close = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(known)}."


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any) -> Any:
        unknown = [key for key in data if key not in cls.model_fields] if isinstance(data, Mapping) else []
        if unknown:
            raise ValueError(" ".join(f"There is no key {it!r}. {suggestion(it, cls.model_fields)}" for it in unknown))
        return {} if data is None else data


class Price(Strict):
    """A model's price, in US dollars for a million tokens."""

    input: Sum
    output: Sum


class PerDay(Strict):
    cost: Sum | None = None
    amount: Sum | None = None


class Budget(Strict):
    """A run's limits, where None is no limit. The defaults are meant to be met only by a model in a loop."""

    model_calls: Count | None = 250
    tool_calls: Count | None = 2_500
    steps: Count | None = 25_000
    effects: Count | None = 1_000
    tokens: Count | None = None
    cost: Sum | None = None
    active_time: Seconds | None = None
    amount: Sum | None = None
    context_tokens: Count | None = None
    tenant_per_day: PerDay = Field(default_factory=PerDay)
    when_spent: Literal["fail", "ask"] = "fail"
    role: Name = OPERATOR
    prices: dict[str, Price] = Field(default_factory=dict)


class _Deciders(Strict):
    role: Name | None = None
    approvers: Annotated[Count, Field(ge=1, le=limits.APPROVERS)] = 1
    self_approval: bool | None = None

    @property
    def excludes_requester(self) -> bool:
        """Whether the requester is barred from approving. By default they are when several approvers are needed."""
        return self.approvers > 1 if self.self_approval is None else not self.self_approval


class Approvals(_Deciders):
    expires: Seconds | None = None


class Rule(_Deciders):
    when: Annotated[str, Field(max_length=limits.CONDITION_LENGTH), AfterValidator(_condition)] | None = None
    deny: bool = False
    approve: bool | None = None
    reason: Annotated[str, Field(max_length=limits.REASON_LENGTH)] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set - {"when", "reason"}:
            raise ValueError("A rule needs one of deny, approve, role, approvers and self_approval")
        return self

    @property
    def asks(self) -> bool:
        return bool(self.model_fields_set & {"role", "approvers"}) if self.approve is None else self.approve


class Sections(Strict):
    max_retries: Annotated[Count, Field(le=limits.REPAIRS)] = 2
    budget: Budget = Field(default_factory=Budget)
    approvals: Approvals = Field(default_factory=Approvals)
    effects: dict[Name, list[Rule]] = Field(default_factory=dict)
    undo_on: list[Literal["failed", "cancelled"]] = Field(default_factory=list)

    @field_validator("undo_on", mode="before")
    @classmethod
    def _endings(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else [] if given is None else given

    @field_validator("effects", mode="before")
    @classmethod
    def _one_or_several(cls, effects: Any) -> Any:
        if effects is not None and not isinstance(effects, Mapping):
            raise ValueError("It must map each effect's name, or a pattern, to a rule or a list of rules")
        return {name: rules if isinstance(rules, list) else [rules] for name, rules in (effects or {}).items()}


def checked(policy: Mapping[str, Any]) -> Sections:
    """Validate Counterfoil's sections of a policy. Raises `InvalidInput` with every problem."""
    problems = list(_strays(policy))
    try:
        sections = Sections.model_validate({key: policy[key] for key in Sections.model_fields if key in policy})
    except ValidationError as error:
        problems += [explained(detail, policy) for detail in error.errors()]
    if problems:
        raise InvalidInput(" ".join(problems), code="bad_policy")
    return sections


def require_deciding_roles(sections: Sections) -> None:
    """Refuse a policy for new runs that gives approvals to a role which cannot decide. A run keeps the one it has."""
    named = {"budget": sections.budget.role, "approvals": sections.approvals.role}
    rules = ((f"effects.{name}", rule.role) for name, its in sections.effects.items() for rule in its)
    for where, role in (*named.items(), *rules):
        require_deciding_role(role, f"`{where}.role`", code="bad_policy")


def _strays(policy: Mapping[str, Any]) -> Iterable[str]:
    for key in policy:
        if key in Sections.model_fields:
            continue
        if close := get_close_matches(key.lower(), Sections.model_fields, n=1, cutoff=_NEAR_MISS):
            yield f"Did you mean {close[0]!r} by {key!r}? If it is a section of your own, give it a less similar name."
        elif key in _ONLY_IN_BUDGET and not isinstance(policy[key], dict | list):
            yield f"{key!r} limits nothing here. Did you mean to indent it under 'budget'?"


def explained(detail: ErrorDetails, data: Any) -> str:
    path = ""
    for part in detail["loc"]:
        if isinstance(part, int) and not isinstance(data, list):  # A lone rule, which was put in a list.
            continue
        path += f"[{part}]" if isinstance(part, int) else f".{part}"
        data = data[part] if isinstance(part, int) else data.get(part) if isinstance(data, dict) else None
    why = "It must be a mapping" if detail["type"] == "model_type" else detail["msg"].removeprefix("Value error, ")
    return f"{path.removeprefix('.')}: {why}{'' if why[-1] in '.?' else '.'}"
