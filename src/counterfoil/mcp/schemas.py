"""Validating arguments and results against a tool's JSON Schemas. A `$ref` is never fetched.

Other clients use a tool whatever its schema says, and its server checks the arguments anyway. So a part of a schema
that is broken, or too slow to apply, is passed over, and the rest is still checked.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, reduce
from operator import getitem
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry

from counterfoil.core import limits
from counterfoil.core.action import stored_arguments
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import as_json
from counterfoil.gate.declare.parameters import Given, IsInjected, Parameters
from counterfoil.mcp.patterns import Matcher

# Under these, to pass over a part can make a good value fail.
_INVERTING = {"not", "oneOf", "then", "else", "contains", "unevaluatedProperties", "unevaluatedItems"}
_MENDING_PASSES = 8

_matcher: ContextVar[Matcher] = ContextVar("counterfoil_matcher")


class Schema:
    def __init__(self, schema: Any, what: str) -> None:
        """Compile a schema. Raises `InvalidInput` if it is not an object, or is too large."""
        self.data = as_json(schema, f"Its {what}", limits.ARGUMENT_BYTES)
        if not isinstance(self.data, dict):
            raise InvalidInput(f"Its {what} is not a JSON Schema object.")
        kind: Any = Draft202012Validator
        with suppress(AttributeError, TypeError, ValueError):
            kind = validator_for(self.data, kind)
        text = json.dumps(self.data)
        usable = json.loads(text, object_hook=_without_dialect)
        self.broken_at = _mend(usable, kind)
        """The paths of the parts that are not valid JSON Schema, and are passed over."""
        self._validator = _bounded(kind, '"patternProperties"' in text)(usable, registry=Registry())
        self.properties: dict[str, Any] = self.data["properties"] if usable.get("properties") else {}
        required = usable.get("required")
        self.required = [it for it in required if isinstance(it, str)] if isinstance(required, list) else []

    def flaw_in(self, value: Any, matcher: Matcher | None = None) -> str | None:
        errors: list[ValidationError] = []
        token = _matcher.set(matcher := matcher or Matcher())
        with suppress(Exception):  # A reference is followed only now. What was found before a bad one still counts.
            errors += self._validator.iter_errors(value)
        _matcher.reset(token)
        if self.broken_at or matcher.was_unsure:
            errors = [it for it in errors if _INVERTING.isdisjoint(it.schema_path)]
        error = best_match(errors)
        return None if error is None else f"{error.json_path}: {error.message[:500]}"

    def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Fill in defaults, so that approvers and policies see them. Skip any that the schema itself would refuse."""
        matcher = Matcher()
        for name, schema in self.properties.items():
            if name not in arguments and isinstance(schema, dict) and "default" in schema:
                filled = {**arguments, name: schema["default"]}
                arguments = arguments if self.flaw_in(filled, matcher) else filled
        return arguments


class SchemaParameters(Parameters):
    """Takes the arguments' names, types and defaults from a tool's JSON Schema, since its body takes any."""

    def __init__(self, body: Callable[..., Any], name: str, is_injected: IsInjected, schema: Schema) -> None:
        super().__init__(body, name, is_injected)
        self._schema = schema

    def __contains__(self, name: str) -> bool:
        return name in self._schema.properties or not self._schema.properties

    def __str__(self) -> str:
        return ", ".join(self._schema.properties)

    @property
    def required(self) -> list[str]:
        return self._schema.required

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given:
        given = super().take(args, kwargs)
        arguments = stored_arguments(given.arguments)
        if flaw := self._schema.flaw_in(arguments):
            raise InvalidInput(flaw)
        return Given(self._schema.with_defaults(arguments), given.injected)

    def validate_edit(self, stored: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        if flaw := self._schema.flaw_in(stored):
            raise InvalidInput(flaw)
        return super().validate_edit(stored, names)


def _without_dialect(part: dict[str, Any]) -> dict[str, Any]:
    """Drop `$schema`, on meeting which jsonschema would go back to its own keywords."""
    return {key: value for key, value in part.items() if key != "$schema" or not isinstance(value, str)}


def _mend(schema: dict[str, Any], kind: Any) -> list[str]:
    """Empty each part that the metaschema refuses, or remove it if it is still refused. Return their paths."""
    checker = kind(kind.META_SCHEMA)
    broken: set[str] = set()
    for _ in range(_MENDING_PASSES):
        errors = {tuple(it.absolute_path): it for error in checker.iter_errors(schema) if (it := best_match([error]))}
        if not errors:
            return sorted(broken)
        for path, error in errors.items():
            broken.add(error.json_path)
            with suppress(LookupError, TypeError):  # It is the root, or lay inside a part that has just gone.
                parent = reduce(getitem, path[:-1], schema)
                if parent[path[-1]] == {}:
                    del parent[path[-1]]
                else:
                    parent[path[-1]] = {}
    schema.clear()
    return ["$"]


@cache
def _bounded(kind: Any, has_pattern_properties: bool) -> Any:
    """Return a validator class in which no keyword uses `re`, which lacks `\\p{L}` and cannot be stopped."""
    keywords = {"pattern": _pattern, "patternProperties": _pattern_properties}
    if has_pattern_properties:
        keywords |= {"additionalProperties": _additional_properties, "unevaluatedProperties": _passed_over}
    return extend(kind, keywords)  # type: ignore[no-untyped-call]


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and _matcher.get().search(pattern, value) is False:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, by_pattern: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        for pattern, part in by_pattern.items():
            if _matcher.get().search(pattern, name):
                yield from validator.descend(value[name], part, path=name, schema_path=pattern)


def _additional_properties(validator: Any, part: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        matches = (_matcher.get().search(pattern, name) for pattern in schema.get("patternProperties", ()))
        if name in schema.get("properties", ()) or any(it is not False for it in matches):
            continue
        if part is False:
            yield ValidationError(f"Additional properties are not allowed ({name!r} was unexpected)")
        else:
            yield from validator.descend(value[name], part, path=name)


def _passed_over(validator: Any, part: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    _matcher.get().was_unsure = True
    yield from ()
