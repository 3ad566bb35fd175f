"""A contract as built for one policy: its model, its schema hash, and the code that checks a value."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import from_json

from counterfoil.contracts import bounds, replies
from counterfoil.contracts.bounds import SIZE, OutOfBounds
from counterfoil.contracts.checks import Check
from counterfoil.contracts.reads import Reads
from counterfoil.contracts.verdict import Flaw, Outcome, Verdict
from counterfoil.core.errors import InvalidInput
from counterfoil.gate.current import current, is_in_run, using
from counterfoil.policy.document import Policy

M = TypeVar("M", bound=BaseModel)
Version = int | str | Callable[[Any], int | str]

_PASSED, _new = Outcome.PASSED, object.__new__
# Listing errors takes microseconds each, and a list of a million wrong items would hold a worker for seconds.
_MOST_ERRORS = 10_000
# In these the order means nothing, and may be that of a set, which differs between processes.
_UNORDERED = ("enum", "required", "anyOf", "oneOf", "type")


class Built(Generic[M]):
    def __init__(
        self, name: str, build: Callable[[Any], type[M]], checks: Sequence[Check], version: Version, policy: Policy
    ) -> None:
        self.reads = reads = Reads(policy)
        self.name, self.policy_hash, self.max_retries = name, policy.hash, policy._ours.max_retries
        with _as_the_current_policy(reads.view):
            self.model = model = build(reads.view)
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise InvalidInput(
                f"The contract {name!r} must return a Pydantic model class. It returned {model!r:.80}.",
                code="bad_contract",
            )
        try:
            model.model_rebuild()
            self.schema = model.model_json_schema()
        except (PydanticUserError, NameError) as error:
            raise InvalidInput(f"The contract {name!r} has no JSON schema: {error}", code="bad_contract") from error
        self.title = re.sub(r"[^\w-]", "_", model.model_config.get("title") or model.__name__, flags=re.ASCII)[:64]
        self.version = checked_version(version(reads.view) if callable(version) else version)
        for check in checks:
            if "policy" in check.wants:
                reads.count_parameter(check.function, "policy")
        reads.count_held(model, *(check.function for check in checks))
        hashed = json.dumps([_canonical(self.schema), reads.freeze()], sort_keys=True, default=str)
        self.schema_hash = hashlib.sha256(hashed.encode()).hexdigest()
        self._checks, self._view = checks, reads.view
        self._takes_any_depth = bounds.takes_any_depth(model)
        self._own = model.__pydantic_validator__
        self._wary = None if self._takes_any_depth else bounds.wary_validator(model)

    def judge(self, data: Any, input: Any) -> Verdict[M]:
        """Check `data` and return the verdict. Each line on the way to a pass shows in benchmarks/contracts."""
        try:
            kind, wary = type(data), self._wary
            if kind is dict and wary is not None:
                value = wary.validate_python(data)
            elif kind is str and wary is not None and len(data) <= SIZE:
                value = wary.validate_json(data)
            elif replies.is_message(data):
                return self._judge_message(data, input)
            else:
                value = self._validate_with_care(data)
        except ValidationError as error:
            return self.failed(*_flaws_in(error))
        except OutOfBounds as error:
            return self.failed(error.flaw)
        except RecursionError:
            return self.failed(bounds.TOO_DEEP)
        if self._checks and (flaws := self._flaws_beyond_schema(value, input)):
            return self.failed(*flaws)
        verdict: Verdict[M] = _new(Verdict)  # Calling the class would take a tenth as long as a small validation.
        verdict.outcome, verdict.value, verdict.errors = _PASSED, value, ()
        verdict.policy_hash, verdict.schema_hash = self.policy_hash, self.schema_hash
        return verdict

    def _validate_with_care(self, data: Any) -> Any:
        if not isinstance(data, str | bytes | bytearray):
            return self._own.validate_python(bounds.unpacked(data), by_name=True)
        if len(data) > SIZE:
            raise OutOfBounds(bounds.TOO_LARGE)
        if self._takes_any_depth:
            try:
                parsed = from_json(data)
            except (TypeError, ValueError):  # Validation says so in its own words.
                parsed = None
            bounds.unpacked(parsed)
        return self._own.validate_json(data, by_name=True)

    def _judge_message(self, message: Any, input: Any) -> Verdict[M]:
        if ending := replies.ending_of(message):
            return self.ended(ending)
        answer = replies.answer_in(message, self.title)
        return self.failed(answer) if isinstance(answer, Flaw) else self.judge(answer, input)

    def _flaws_beyond_schema(self, value: M, input: Any) -> list[Flaw]:
        return [flaw for check in self._checks for flaw in check.flaws(value, input=input, policy=self._view)]

    def failed(self, *flaws: Flaw) -> Verdict[M]:
        return Verdict(Outcome.INVALID, None, flaws, self.policy_hash, self.schema_hash)

    def ended(self, outcome: Outcome) -> Verdict[M]:
        return Verdict(outcome, None, (replies.FLAWS[outcome],), self.policy_hash, self.schema_hash)


def _as_the_current_policy(view: Any) -> AbstractContextManager[None]:
    """Make `view` the current policy. The run's own may be another, and reads from that would go unnoted."""
    return using(replace(current(), policy=view)) if is_in_run() else nullcontext()


def as_data(value: BaseModel) -> Any:
    """Return a value as JSON data for a graph's state. A checkpoint imports classes, and cannot import this model."""
    return value.model_dump(mode="json", round_trip=True, by_alias=False)


def checked_version(version: object) -> int | str:
    if isinstance(version, bool) or not isinstance(version, int | str) or not 0 < len(str(version)) <= 200:
        raise InvalidInput(
            f"A contract's version must be a whole number, short text, or a function from the policy to one. "
            f"Got {version!r:.80}.",
            code="bad_contract",
        )
    return version


def _flaws_in(error: ValidationError) -> list[Flaw]:
    if error.error_count() > _MOST_ERRORS:
        return [Flaw("", f"It has {error.error_count()} errors, too many to list.", "too_many_errors")]
    found = error.errors(include_url=False, include_context=False, include_input=False)
    return [Flaw(".".join(map(str, each["loc"])), each["msg"], each["type"]) for each in found]


def _canonical(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_canonical, schema))
    if not isinstance(schema, dict):
        return schema
    parts = {str(key): _canonical(part) for key, part in schema.items()}
    for key in (*_UNORDERED, *(["default"] if schema.get("uniqueItems") else [])):
        if isinstance(parts.get(key), list):
            parts[key].sort(key=lambda part: json.dumps(part, sort_keys=True, default=str))
    return parts
