"""The AsyncAPI document. chanx works out the channel and its operations.

Its schemas come from a registry that every consumer in the process shares, and in which a name is taken only once.
So ours are made apart, which also lets a user's type have the name of one of ours.
"""

from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from pydantic.json_schema import JsonSchemaMode, models_json_schema

from counterfoil.graph import progress
from counterfoil.server.websocket import messages
from counterfoil.server.websocket.chanx_imports import (
    AsyncAPIGenerator,
    BaseMessage,
    RouteInfo,
    normalize_discriminators,
)
from counterfoil.server.websocket.consumer import LiveConsumer

_SCHEMAS, _MESSAGES = "#/components/schemas/", "#/channels/live/messages/"


def asyncapi(path: str, host: str, *, is_secure: bool) -> dict[str, Any]:
    servers = {"counterfoil": {"host": host, "protocol": "wss" if is_secure else "ws"}}
    route = RouteInfo(path, None, "", LiveConsumer)
    document = AsyncAPIGenerator([route], "Counterfoil", version("counterfoil"), servers=servers).generate()
    handled = {kind.model_fields["action"].default: kind for kind in messages.Request.__subclasses__()}
    replies: list[type[BaseMessage]] = list(messages.Reply.__subclasses__())
    pushed = [*messages.PUSHED, *(messages.for_progress(it) for _, it in sorted(progress.declared.items()))]
    modes: dict[type[BaseMessage], JsonSchemaMode] = dict.fromkeys(handled.values(), "validation")
    modes |= dict.fromkeys([*replies, *pushed], "serialization")

    refs, found = models_json_schema(list(modes.items()), ref_template=_SCHEMAS + "{model}")
    normalize_discriminators(found)
    _spell_out_nulls(found)
    schemas, described = found["$defs"], {}
    for kind, mode in modes.items():
        schema = schemas[refs[kind, mode]["$ref"].removeprefix(_SCHEMAS)]
        always = ["action", "payload"] if mode == "serialization" else ["action"]
        schema["required"] = sorted({*always, *schema.get("required", ())})
        correlation = {"correlationId": {"location": "$message.payload#/ref"}} if "ref" in kind.model_fields else {}
        described[kind.model_fields["action"].default] = {"payload": refs[kind, mode], **correlation}

    def pointers(*kinds: type[BaseMessage]) -> list[dict[str, str]]:
        return [{"$ref": _MESSAGES + quote(kind.model_fields["action"].default)} for kind in kinds]

    operations = document["operations"]
    for action, operation in operations.items():
        theirs = [it["$ref"] for it in operation["reply"]["messages"]]
        operation["messages"] = pointers(handled[action])
        operation["reply"]["messages"] = pointers(
            *(it for it in replies if any(ref.endswith(it.__name__.lower()) for ref in theirs))
        )
    operations["push"] = {"action": "send", "channel": {"$ref": "#/channels/live"}, "messages": pointers(*pushed)}
    document["channels"]["live"]["messages"] = described
    return {**document, "components": {"schemas": schemas}}


def _spell_out_nulls(schema: Any) -> None:
    """Give each null in a union an `enum`. chanx's generator drops a plain null, and its client then refuses it."""
    if isinstance(schema, dict):
        for option in options if isinstance(options := schema.get("anyOf"), list) else ():
            if option == {"type": "null"}:
                option["enum"] = [None]
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        _spell_out_nulls(part)
