"""Finds the task in which a run failed."""

from collections.abc import Iterable

from counterfoil.core.errors import Problem, RunProblem
from counterfoil.graph.loading.loaded_graph import node_path


def at(problem: Problem, ns: str | None) -> Problem:
    """Return the problem with the task at `ns` as its place, unless it has one already."""
    if not ns or isinstance(problem, RunProblem):
        return problem
    return RunProblem(problem.code, problem.message, problem.traceback, node_path(ns), ns)


def origin_of(error: BaseException, raised: Iterable[tuple[BaseException, str]]) -> str | None:
    """Return the namespace of the innermost task that raised `error`. Each task around that one raises it too."""
    errors = [error]
    while isinstance(errors[-1], BaseExceptionGroup):
        errors.append(errors[-1].exceptions[0])
    origin = None
    for it, ns in raised:
        if any(it is known for known in errors) and not node_path(origin or "").startswith(f"{node_path(ns)}/"):
            origin = ns
    return origin
