"""Running cases through pydantic-evals, under a spending cap, with each result written down as it comes.

An evaluator gets the case as `ctx.inputs`, and a `ctx.output` with `run`, `trajectory` and `answer`. Resuming notices
edited cases and another graph, policy or evaluator, but not edited code. The cap counts what was spent before, except
by tries that were under way when the process was killed outright.
"""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

import pydantic_evals
from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext
from pydantic_evals.lifecycle import CaseLifecycle
from pydantic_evals.reporting import ReportCase

from counterfoil.core import budget
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import digest
from counterfoil.evals import scoring
from counterfoil.evals.attempt import Bench, Outcome
from counterfoil.evals.cases import Case
from counterfoil.evals.report import Trial
from counterfoil.gate.concurrency import in_thread
from counterfoil.graph.execution import thread_pools
from counterfoil.policy.document import Policy

_ANSWER_LENGTH = 2000


def digest_of(case: Case) -> str:
    fields = case.model_dump(mode="json", exclude={"notes"}, exclude_defaults=True)
    return digest(json.dumps(fields, sort_keys=True))[:16]


class _Stopped(Exception):
    pass


class _Threads(ThreadPoolExecutor):
    """Gives each sync node its own thread. In a pool, a hung node would hold up other tries, Ctrl-C and the report."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_thread(partial(function, *args, **kwargs))


@dataclass
class CostCap:
    """A spending cap. Each run gets a share of the rest as its budget, so parallel runs cannot pass the cap together.

    A run can still pass its share by one call, whose cost is known only afterwards.
    """

    left: Decimal | None
    slots: int
    spent: Callable[[Decimal], None]
    """Called with the cost of a try that is not reported, since the cap or Ctrl-C cut it short."""
    is_empty: bool = field(default=False, init=False)

    async def run(self, bench: Bench, case: Case, policy: Policy | None) -> Outcome:
        if self.left is None:
            return await bench.run(case, policy, self.spent)
        if self.is_empty or self.left <= 0:
            raise _Stopped
        share, own = (self.left / self.slots).quantize(Decimal("1e-9")), policy._ours.budget.cost if policy else None
        data = json.loads(policy._pinned.text) if policy else {}
        is_ours = own is None or share < own
        capped = Policy({**data, "budget": {**data.get("budget", {}), "cost": f"{share:f}"}}) if is_ours else policy
        self.left, self.slots, cost = self.left - share, self.slots - 1, share
        try:
            outcome = await bench.run(case, capped, self.spent)
            cost = outcome.run.usage.cost
        finally:
            self.left, self.slots = self.left + share - cost, self.slots + 1
        code = outcome.run.error and outcome.run.error.code
        if code == "unpriced_model":
            raise InvalidInput(f"--max-cost cannot be kept. {outcome.run.error}", code=code)
        if is_ours and code == budget.code("cost"):
            self.is_empty = True
            self.spent(cost)
            raise _Stopped
        return outcome


@dataclass
class _Expected(Evaluator[Case, Outcome, int]):
    def evaluate(self, ctx: EvaluatorContext[Case, Outcome, int]) -> dict[str, EvaluationReason]:
        found = scoring.checks(ctx.inputs.expect, ctx.output)
        return {name: EvaluationReason(why is None, why) for name, why in found.items()}


async def evaluate(
    bench: Bench,
    tries: Sequence[tuple[Case, int]],
    policy: Policy | None,
    cap: CostCap,
    evaluators: Sequence[Any],
    keep: Callable[[Trial], None],
) -> None:
    """Run the tries. The first error that is not a case's own result is raised once those under way are over."""
    errors: list[Exception] = []
    thread_pools.use_instead(_Threads())

    async def task(case: Case) -> Outcome:
        if errors:
            raise _Stopped
        try:
            return await cap.run(bench, case, policy)
        except Exception as error:
            errors.extend(() if isinstance(error, _Stopped) else [error])
            raise

    class Recorder(CaseLifecycle[Case, Outcome, int]):
        async def teardown(self, result: Any) -> None:
            if isinstance(result, ReportCase):
                keep(_trial_of(result))
                result.output = None  # Or every run's whole state would stay in memory until the end.

    cases = [
        pydantic_evals.Case[Case, Outcome, int](name=f"{case.name} #{repeat}", inputs=case, metadata=repeat)
        for case, repeat in tries
    ]
    dataset = pydantic_evals.Dataset(name="counterfoil", cases=cases, evaluators=[_Expected(), *evaluators])
    await dataset.evaluate(task, max_concurrency=cap.slots, progress=False, lifecycle=Recorder)
    for error in errors:
        raise error


def _trial_of(result: ReportCase[Case, Outcome, int]) -> Trial:
    case, it = result.inputs, result.output
    checks = {name: None if mark.value else mark.reason or "It failed." for name, mark in result.assertions.items()}
    checks |= {failure.name: f"The evaluator raised {failure.error_message}" for failure in result.evaluator_failures}
    return Trial(
        case=case.name,
        repeat=result.metadata or 1,
        digest=digest_of(case),
        checks=checks,
        path=it.trajectory.nodes,
        tools=list(it.trajectory.tools),
        answer=it.answer[:_ANSWER_LENGTH],
        cost=float(it.run.usage.cost),
        seconds=round(it.seconds, 4),
        violations=scoring.violations(it),
        interventions=scoring.interventions(it),
        catches=scoring.catches(case.expect, it),
    )
