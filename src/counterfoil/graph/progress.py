"""Lets a node send messages to those who follow its thread."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import as_json
from counterfoil.gate.leg import active_leg
from counterfoil.graph.langgraph_internals import running_namespace
from counterfoil.graph.loading.loaded_graph import node_path

declared: dict[str, type["Progress"]] = {}


class Progress(BaseModel):
    """The base of a message type. Each subclass joins the server's AsyncAPI document, under its own name."""

    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if cls is not _declared_as(cls):
            return
        earlier = declared.get(cls.__name__, cls)
        if (earlier.__module__, earlier.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InvalidInput(
                f"{earlier.__module__} already has a Progress type named {cls.__name__!r}. Clients tell them apart "
                "by name, so give this one another."
            )
        declared[cls.__name__] = cls


def _declared_as(kind: type[Progress]) -> type[BaseModel]:
    """Return `Page` for `Page[int]`, so that a process which never met that type has the same document."""
    return kind.__pydantic_generic_metadata__["origin"] or kind


class Note(Progress):
    """What `progress` makes of plain text."""

    text: str


def progress(message: Progress | str, /) -> None:
    """Add a `progress` event to the thread's record, from any node, tool or subgraph. Outside a run it does nothing.

    A step that runs again, after a pause or a crash, sends its messages again.
    """
    message = Note(text=message) if isinstance(message, str) else message
    if not isinstance(message, Progress) or type(message) is Progress:
        raise InvalidInput(f"progress takes text, or an instance of a subclass of Progress. Got {message!r:.80}.")
    value = as_json(message.model_dump(mode="json", by_alias=True), "The message", limits.PROGRESS_BYTES)
    if leg := active_leg():
        data = {"type": _declared_as(type(message)).__name__, "node": node_path(running_namespace()), "value": value}
        leg.emit("progress", data)
