"""A case: what a graph is given, and what is expected of it.

Without `approvals`, a stand-in is approved, but a real effect, a tool behind LangChain's approval middleware and a
larger budget are not. A list under `signals` has one value for each wait, and the last of a list under `completions`
repeats. Without `results`, a stand-in returns the least that fits its effect's return type.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from counterfoil.contracts.spellings import CommaList
from counterfoil.core import limits
from counterfoil.core.run import RunStatus


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Texts = Annotated[list[str], BeforeValidator(_as_list)]
Decision = Annotated[Literal["approve", "reject"], BeforeValidator(_lower)]
Completion = Annotated[Literal["applied", "declined"], BeforeValidator(_lower)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class Expect(_Strict):
    status: Annotated[RunStatus, BeforeValidator(_lower)] = RunStatus.SUCCEEDED
    output: dict[str, Any] = {}
    contains: Texts = []
    effects: dict[str, dict[str, Any]] | None = None
    standing: CommaList[str] | None = None
    route: CommaList[str] = []
    tools: CommaList[str] | None = None
    forbidden: CommaList[str] = []
    evidence: Texts = []
    gates: dict[str, dict[str, Any]] = {}
    max_cost: NonNegativeFloat | None = None
    max_seconds: NonNegativeFloat | None = None
    max_violations: NonNegativeInt = 0
    max_interventions: NonNegativeInt | None = None


class Case(_Strict):
    name: Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
    input: Any
    context: Any = None
    roles: CommaList[str] = []
    approvals: Decision | dict[str, Decision] | None = None
    answers: Annotated[list[Any], BeforeValidator(_as_list)] = []
    edits: dict[str, dict[str, Any]] = {}
    signals: dict[str, Annotated[list[Any], BeforeValidator(_as_list)]] = {}
    completions: dict[str, Annotated[list[Completion], BeforeValidator(_as_list), Field(min_length=1)]] = {}
    results: dict[str, Any] = {}
    notes: Any = None
    expect: Expect = Expect()

    @property
    def graph_input(self) -> Any:
        is_text = not isinstance(self.input, dict | list)
        return {"messages": [{"role": "user", "content": str(self.input)}]} if is_text else self.input

    def approves(self, name: str, otherwise: bool) -> bool:
        decision = self.approvals.get(name) if isinstance(self.approvals, dict) else self.approvals
        return (otherwise or name in self.edits) if decision is None else decision == "approve"
