"""A graph's input as a tool's arguments, which have to be an object."""

from typing import Any, get_type_hints

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from counterfoil.graph.loading.loaded_graph import Graph

ANY_OBJECT: dict[str, Any] = {"type": "object"}
WRAPPER = "input"
"""The one argument of a graph whose input is not an object."""


def of_input(_: str, graph: Graph) -> dict[str, Any]:
    try:
        schema = graph.get_input_jsonschema()
    except Exception:
        return _by_field(graph)
    name = schema.get("$ref", "").removeprefix("#/$defs/")  # The root of a recursive model is a reference.
    return {**schema["$defs"][name], "$defs": schema["$defs"]} if name else schema


def _by_field(graph: Graph) -> dict[str, Any]:
    """Build the schema field by field.

    Pydantic refuses a whole state for one field with no JSON form and, on Python 3.11, for a `typing.TypedDict`.
    """
    try:
        hints = get_type_hints(input_type(graph))
    except (NameError, TypeError):
        return ANY_OBJECT
    fields = {name: _or_any(hint) for name, hint in hints.items()}
    return TypeAdapter(TypedDict("Input", fields, total=False)).json_schema() if fields else ANY_OBJECT  # type: ignore[operator]


def input_type(graph: Graph) -> Any:
    """Return a StateGraph's input schema, or the type of an entrypoint's parameter."""
    channel = graph.channels[graph.input_channels] if isinstance(graph.input_channels, str) else None
    return getattr(channel, "UpdateType", None)


def _or_any(hint: Any) -> Any:
    try:
        TypeAdapter(hint).json_schema()
    except Exception:
        return Any
    return hint


def is_wrapped(schema: dict[str, Any]) -> bool:
    return schema.get("type") != "object" and not schema.keys().isdisjoint(("type", "anyOf", "oneOf", "enum"))


def _with_plain_messages(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace LangChain's schema of a message, which is 20 KB and leaves out the form that everybody sends."""
    properties, definitions = schema.get("properties", {}), schema.get("$defs", {})
    if "/HumanMessage" not in str(properties.get("messages")):
        return schema
    message = {"type": "object", "properties": {"role": {"type": "string"}, "content": {"type": ["string", "array"]}}}
    messages = {"type": "array", "items": message, "description": 'Such as [{"role": "user", "content": "Hello"}].'}
    plain, used = {**schema, "properties": {**properties, "messages": messages}, "$defs": {}}, None
    while used != plain["$defs"]:
        used, text = plain["$defs"], str(plain)
        plain["$defs"] = {name: it for name, it in definitions.items() if f"'#/$defs/{name}'" in text}
    return plain


def of_arguments(schema: dict[str, Any]) -> dict[str, Any]:
    if not is_wrapped(schema):
        return _with_plain_messages(schema) | ANY_OBJECT
    inner = dict(schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    only = {"properties": {WRAPPER: inner}, "required": [WRAPPER], "additionalProperties": False}
    return ANY_OBJECT | only | definitions
