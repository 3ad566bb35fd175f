"""Validating arguments and results against a tool's JSON Schemas. A `$ref` is never fetched."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.core.values import as_json


class Schema:
    def __init__(self, schema: Any, what: str) -> None:
        """Compile a schema. Raises `InvalidInput` if it is broken."""
        self.data = as_json(schema, f"Its {what}", limits.ARGUMENT_BYTES)
        if not isinstance(self.data, dict) or not isinstance(self.data.get("$schema", ""), str):
            raise InvalidInput(f"Its {what} is not a JSON Schema object.")
        kind = validator_for(self.data, Draft202012Validator)
        try:
            kind.check_schema(self.data)
        except SchemaError as error:
            raise InvalidInput(f"Its {what} is broken at {error.json_path}: {error.message[:200]}.") from None
        except Exception as error:
            raise InvalidInput(f"Its {what} is broken: {describe(error)[:200]}.") from None
        self._validator = kind(self.data, registry=Registry(), format_checker=None)
        self.properties: dict[str, Any] = self.data.get("properties", {})

    def flaw_in(self, value: Any) -> str | None:
        try:
            error = best_match(self._validator.iter_errors(value))
        except Exception as failure:  # References and some patterns are read only now.
            return f"the tool's schema cannot be applied ({describe(failure)[:200]})"
        return None if error is None else f"{error.json_path}: {error.message[:500]}"

    def with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Fill in defaults, so that approvers and policies see them. Skip any that the schema itself would refuse."""
        for name, schema in self.properties.items():
            if name not in arguments and isinstance(schema, dict) and "default" in schema:
                filled = {**arguments, name: schema["default"]}
                arguments = arguments if self.flaw_in(filled) else filled
        return arguments
