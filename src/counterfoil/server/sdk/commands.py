"""A request's `update` and `goto`, checked against the graph.

LangGraph would write an update to any channel that it names, its own included, and would keep one that its
reducer refuses, after which the thread could not be read.
"""

from typing import Any

from langgraph.channels import BaseChannel
from langgraph.constants import END
from langgraph.types import Command, Send

from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput, describe
from counterfoil.graph.checkpoint.codec import CODEC
from counterfoil.graph.loading.loaded_graph import Graph
from counterfoil.graph.state import graph_migration
from counterfoil.server.sdk import requests


def steers(command: requests.Command | None) -> bool:
    return command is not None and bool(command.update or command.goto)


def ends(command: requests.Command | None) -> bool:
    return command is not None and command.goto == [END]


def checked(graph: Graph, state: Any, command: requests.Command) -> Command[Any]:
    pairs = list(command.update.items() if isinstance(command.update, dict) else command.update)
    for key, value in pairs:
        channel = graph.channels.get(key)
        if not isinstance(channel, BaseChannel) or not graph_migration.is_state(key):
            raise InvalidInput(f"command.update: The graph's state has no key {key!r:.80}.")
        trial = channel.from_checkpoint(state[key]) if isinstance(state, dict) and key in state else channel.copy()
        try:
            trial.update([CODEC.unpack(CODEC.pack(value, "The update", limits.INPUT_BYTES))])
        except InvalidInput:
            raise
        except Exception as error:
            raise InvalidInput(f"command.update: The state key {key!r} cannot take that: {describe(error)}") from error
    if len(pairs) > len(dict(pairs)):
        raise InvalidInput("command.update: It names a key twice. Give each key one value.")
    goto: list[Any] = [
        it if isinstance(it, str) else Send(it.node, it.input if it.arg is None else it.arg) for it in command.goto
    ]
    for node in (it if isinstance(it, str) else it.node for it in goto if it != END):
        if node not in graph.nodes or node.startswith("__"):
            raise InvalidInput(f"command.goto: The graph has no node {node!r}.")
    return Command(update=dict(pairs) or None, goto=goto)
