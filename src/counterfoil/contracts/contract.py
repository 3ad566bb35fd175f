"""`@contract`: a function from a policy to a Pydantic model."""

import inspect
import threading
from collections.abc import Callable, Iterable
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, overload

from counterfoil.contracts.attempts import record
from counterfoil.contracts.built import Built, M, Version, checked_version
from counterfoil.contracts.checks import Check
from counterfoil.contracts.reads import View
from counterfoil.contracts.verdict import Verdict
from counterfoil.core.errors import CounterfoilError, InvalidInput
from counterfoil.core.values import checked_name
from counterfoil.gate.current import _current, current, is_in_run
from counterfoil.gate.leg import Leg, active
from counterfoil.policy.document import Policy

# Policies in use at once are few: today's modes, and those of runs that are still waiting.
_KEPT = 64
_EXTRAS = {"instructor": "instructor", "pydantic_ai": "pydantic-ai-slim"}


class Contract(Generic[M]):
    """A Pydantic model built from a policy. Methods use the run's pinned policy; outside a run, pass `policy`."""

    def __init__(
        self, build: Callable[[Any], type[M]], *, name: str | None, version: Version, checks: Iterable[Any]
    ) -> None:
        if isinstance(build, type) or not callable(build) or inspect.iscoroutinefunction(build):
            raise InvalidInput(
                "@contract goes on a plain function that takes the policy and returns a Pydantic model class.",
                code="bad_contract",
            )
        self.name = checked_name(name or getattr(build, "__name__", None), "A contract's name")
        self.__doc__ = build.__doc__
        self._build, self._version = build, version if callable(version) else checked_version(version)
        self._checks = tuple(map(Check, [checks] if callable(checks) else checks))
        self._cache: dict[str, Built[M]] = {}
        self._building = threading.RLock()

    def __repr__(self) -> str:
        return f"<contract {self.name}>"

    def model(self, policy: Policy | None = None) -> type[M]:
        return self._under(policy).model

    def schema(self, policy: Policy | None = None) -> dict[str, Any]:
        return deepcopy(self._under(policy).schema)

    def schema_hash(self, policy: Policy | None = None) -> str:
        """Return the SHA-256 of the JSON schema and of the policy values that the contract reads.

        It is the same in every process. Iterating over a section covers all of it, and `current().policy` in a
        validator or a check covers the whole policy. What their helpers read is not covered, so pass them the values.
        """
        return self._under(policy).schema_hash

    def gate(self, data: Any, *, input: Any = None, policy: Policy | None = None) -> Verdict[M]:
        """Judge a dict, JSON text, a model instance or a LangChain message. In a run, the verdict is recorded.

        `input` is what the data was made from, for the checks.

        Text over 8 MB, nesting past 64 levels and a collection of over a million items are invalid.
        """
        try:  # `_under`, without the cost of a call.
            built = self._cache[(_current.get().policy if policy is None else policy).hash]  # type: ignore[union-attr]
        except (AttributeError, KeyError):
            built = self._under(policy)
        verdict = built.judge(data, input)
        if isinstance(active.get(), Leg):
            record(built, verdict)
        return verdict

    def stamp(self) -> dict[str, Any]:
        """Return the ids and hashes to store beside a record of your own, to know under which rules it was made."""
        run, built = current(), self._under(None)
        return {
            "run_id": run.run_id,
            "thread": run.thread,
            "policy_hash": built.policy_hash,
            "schema_hash": built.schema_hash,
            "schema_version": built.version,
        }

    def extract(
        self, source: Any, prompt: Any, /, *, input: Any = None, policy: Policy | None = None, **options: Any
    ) -> M:
        """Ask an Instructor client or a Pydantic AI agent, with repair. Raises `ContractError` if that fails.

        `options` go to its `create` or its `run`. The checks' `input` is the prompt, unless one is given.
        """
        value: M = _route_for(source).extract(self._under(policy), source, prompt, input, options)
        return value

    async def aextract(
        self, source: Any, prompt: Any, /, *, input: Any = None, policy: Policy | None = None, **options: Any
    ) -> M:
        """Do what `extract` does, from async code."""
        value: M = await _route_for(source).aextract(self._under(policy), source, prompt, input, options)
        return value

    def _under(self, policy: Any) -> Built[M]:
        if policy is None and not is_in_run():
            raise CounterfoilError(
                f"The contract {self.name!r} was used outside a Counterfoil run, where no policy is pinned. "
                "Pass policy=Policy.load(...), or run the graph with App(graph).start(...).",
                code="outside_run",
            )
        policy = current().policy if policy is None else policy
        if isinstance(policy, View) and not policy._path:  # Another contract's function, which builds on this one.
            inner = self._under(policy._section)
            policy._reads.adopt(inner.reads)
            return inner
        if not isinstance(policy, Policy):
            raise InvalidInput(f"`policy` must be a Policy, not a {type(policy).__name__}. Use Policy(...).")
        if (built := self._cache.get(policy.hash)) is None:
            with self._building:
                if (built := self._cache.get(policy.hash)) is None:
                    built = Built(self.name, self._build, self._checks, self._version, policy)
                    if len(self._cache) >= _KEPT:
                        del self._cache[next(iter(self._cache))]
                    self._cache[policy.hash] = built
        return built


@overload
def contract(build: Callable[[Any], type[M]], /) -> Contract[M]: ...


@overload
def contract(
    *, name: str | None = None, version: Version = 1, checks: Iterable[Callable[..., Any]] = ()
) -> Callable[[Callable[[Any], type[M]]], Contract[M]]: ...


def contract(
    build: Any = None, /, *, name: str | None = None, version: Version = 1, checks: Iterable[Callable[..., Any]] = ()
) -> Any:
    """Declare a boundary: a function from the policy to a Pydantic model, which is built once for each policy.

    The function is given a read-only mapping, which is not a dict and has no `mode`.

    Args:
        name: Its name in events, by default the function's.
        version: The `schema_version` of its stamp: a number, text, or a function of the policy.
        checks: Business checks, run once the schema has passed. Each takes the value, and `input` and `policy` if it
            names them. It returns True or None, or else False, a message, a `Flaw` or several.
    """

    def decorate(build: Callable[[Any], type[M]]) -> Contract[M]:
        return Contract(build, name=name, version=version, checks=checks)

    return decorate if build is None else decorate(build)


def _route_for(source: Any) -> Any:
    packages = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    for package in _EXTRAS.keys() & packages:
        return import_module(f"counterfoil.contracts.with_{package}")
    message = f"extract() takes an Instructor client or a Pydantic AI agent, not a {type(source).__name__}."
    missing = [f"pip install '{name}'" for package, name in _EXTRAS.items() if find_spec(package) is None]
    if missing:
        raise InvalidInput(f"{message} Install the extra with: {', or '.join(missing)}", code="missing_extra")
    raise InvalidInput(message)
