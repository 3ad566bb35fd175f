"""Adds a contract's repair to the user's graph as nodes: a check, a refine step that leads back to it, and a way out.

The count of attempts is in a channel of its own, so it is checkpointed with the value that it is about.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any, Literal, TypedDict, cast

from langgraph.channels import LastValue
from langgraph.constants import END
from langgraph.graph import StateGraph
from langgraph.types import Command, interrupt

from counterfoil.contracts import replies
from counterfoil.contracts.attempts import giving_up, make_durable, record
from counterfoil.contracts.built import Built, as_data
from counterfoil.contracts.contract import Contract
from counterfoil.contracts.verdict import Flaw, Outcome, Verdict, brief
from counterfoil.core import limits
from counterfoil.core.errors import InvalidInput
from counterfoil.core.values import as_json
from counterfoil.gate.current import current
from counterfoil.gate.leg import active_leg
from counterfoil.store.db.database import off_loop


def add_gate(
    graph: StateGraph[Any, Any, Any, Any],
    contract: Contract[Any],
    *,
    key: str,
    refine: Callable[[Any, Verdict[Any]], Any],
    then: str = END,
    into: str | None = None,
    input: str | Callable[[Any], Any] | None = None,
    otherwise: Literal["fail", "ask"] = "fail",
    name: str | None = None,
) -> str:
    """Add the nodes `NAME_gate` and `NAME_refine`, and return the gate's name, for an edge to lead to.

    The question of `otherwise="ask"` has `errors`, `value` and `schema`. `app.retry` judges the same value again; to
    ask the model again, fork from before it.

    Args:
        key: Where in the state the value is. Of a list of messages, the last is taken.
        refine: `(state, verdict) -> update`, sync or async. It puts a new value at `key`.
        then: The node that follows a pass.
        into: Where the value goes, as JSON data, once it has passed. By default it replaces `key`.
        input: What the checks are given as `input`: a key of the state, or a function of it.
        otherwise: After the last attempt, a refusal or a cut-off reply: fail the run, or ask a person for the value,
            in a node `NAME_ask`.
        name: By default the contract's.
    """
    if not isinstance(graph, StateGraph) or not isinstance(contract, Contract) or not callable(refine):
        raise InvalidInput("add_gate takes a StateGraph that is not yet compiled, a @contract and a refine function.")
    if otherwise not in ("fail", "ask"):
        raise InvalidInput(f'`otherwise` must be "fail" or "ask". Got {otherwise!r:.80}.')
    keys = [each for each in graph.schemas[graph.state_schema] if each in graph.channels]
    for used in key, into or key, input if isinstance(input, str) else key:
        if used not in keys:
            raise InvalidInput(f"The graph's state has no key {used!r}. It has: {', '.join(keys)}.")
    if into is None and not isinstance(graph.channels[key], LastValue):
        raise InvalidInput(f"{key!r} has a reducer, so the value cannot replace it. Name another key with `into`.")

    nodes = _Nodes(graph.state_schema, contract, name or contract.name, key, into or key, input, then, otherwise)
    nodes.add_to(graph, keys, refine)
    return nodes.gate_name


class _Nodes:
    def __init__(
        self,
        schema: type,
        contract: Contract[Any],
        name: str,
        key: str,
        into: str,
        input: str | Callable[[Any], Any] | None,
        then: str,
        otherwise: str,
    ) -> None:
        self._schema, self._contract, self._key, self._into, self._input = schema, contract, key, into, input
        self._then, self._asks = then, otherwise == "ask"
        self.gate_name, self._refine_name, self._ask_name = f"{name}_gate", f"{name}_refine", f"{name}_ask"
        self._channel = f"{name}_repair"

    def add_to(self, graph: StateGraph[Any, Any, Any, Any], keys: list[str], refine: Callable[..., Any]) -> None:
        names = [self.gate_name, self._refine_name, *([self._ask_name] if self._asks else [])]
        if taken := [name for name in names if name in graph.nodes]:
            raise InvalidInput(f"The graph already has a node {taken[0]!r}. Give this gate another `name`.")
        self._is_declared = self._channel in keys
        config = getattr(self._schema, "model_config", {})
        if not self._is_declared and (is_dataclass(self._schema) or config.get("extra") == "forbid"):
            raise InvalidInput(  # LangGraph makes the state from every channel of the graph.
                f"Add the field `{self._channel}: Any = None` to {self._schema.__name__}, for the count of attempts."
            )
        seen = cast(Any, TypedDict)("Repair", dict.fromkeys([*keys, self._channel], Any))

        def refining(values: Any) -> Any:
            self._make_durable()
            return self._carrying_on(values, refine(self._state(values), self._last_verdict(values)))

        async def arefining(values: Any) -> Any:
            await off_loop(self._make_durable)
            return self._carrying_on(values, await refine(self._state(values), self._last_verdict(values)))

        is_async = inspect.iscoroutinefunction(refine) or inspect.iscoroutinefunction(type(refine).__call__)
        add: Any = graph.add_node
        add(self.gate_name, self._gate, input_schema=seen, destinations=(self._then, *names[1:]))
        add(self._refine_name, arefining if is_async else refining, input_schema=seen)
        graph.add_edge(self._refine_name, self.gate_name)
        if self._asks:
            add(self._ask_name, self._ask, input_schema=seen, destinations=(self._then, self._ask_name))

    def _gate(self, values: Any) -> Command[Any]:
        built, last = self._contract._under(None), values.get(self._channel)
        # A run that was cancelled in mid-repair leaves its count behind.
        attempt = last["attempt"] + 1 if last and last["run"] == current().run_id else 1
        verdict = self._judge(built, self._candidate(values), values, "nodes", attempt)
        if verdict.outcome is Outcome.INVALID and attempt <= built.max_retries:
            return self._going(self._refine_name, verdict, attempt)
        if not verdict and not self._asks:
            raise giving_up(built, verdict, attempt)
        return self._going(self._ask_name, verdict, attempt)

    def _ask(self, values: Any) -> Command[Any]:
        """Ask a person, once a step. A loop here would judge and record the earlier answers again at each resume."""
        built, last = self._contract._under(None), values[self._channel]
        question = {
            "contract": built.name,
            "outcome": last["outcome"],
            "errors": last["errors"],
            "value": _shown(self._candidate(values), built.title),
            "schema": built.schema,
        }
        attempt = last["attempt"] + 1
        return self._going(self._ask_name, self._judge(built, interrupt(question), values, "person", attempt), attempt)

    def _judge(self, built: Built[Any], data: Any, values: Any, route: str, attempt: int) -> Verdict[Any]:
        source = self._input
        verdict = built.judge(data, source(self._state(values)) if callable(source) else values.get(source))
        record(built, verdict, route=route, attempt=attempt)
        return verdict

    def _going(self, if_failed: str, verdict: Verdict[Any], attempt: int) -> Command[Any]:
        if verdict:
            return Command(goto=self._then, update={self._into: as_data(verdict.require()), self._channel: None})
        last = {"outcome": verdict.outcome.value, "errors": brief(verdict.errors)}
        return Command(goto=if_failed, update={self._channel: {**last, "run": current().run_id, "attempt": attempt}})

    def _carrying_on(self, values: Any, update: Any) -> list[Command[Any]]:
        """Return the update, with the count of attempts marked as this run's, since a fork is a new run."""
        kept = {self._channel: {**values[self._channel], "run": current().run_id}}
        return [update if isinstance(update, Command) else Command(update=update), Command(update=kept)]

    def _candidate(self, values: Any) -> Any:
        value = values.get(self._key)
        return value[-1] if isinstance(value, list) and value and replies.is_message(value[-1]) else value

    def _state(self, values: Mapping[str, Any]) -> Any:
        """Return the state as the user's own nodes get it."""
        theirs = {key: value for key, value in values.items() if key != self._channel or self._is_declared}
        return theirs if issubclass(self._schema, dict) else self._schema(**theirs)

    def _last_verdict(self, values: Any) -> Verdict[Any]:
        return self._contract._under(None).failed(*(Flaw(**error) for error in values[self._channel]["errors"]))

    def _make_durable(self) -> None:
        if leg := active_leg():
            leg.host.locate(self._refine_name).await_durable()
            make_durable()


def _shown(value: Any, title: str) -> Any:
    """Return the value that failed, for a person to start from, or None if it is too large or has no JSON form."""
    if replies.is_message(value):
        answer = replies.answer_in(value, title)
        value = answer if isinstance(answer, str) else None
    try:
        return as_json(value, "The value", limits.ARGUMENT_BYTES)
    except InvalidInput:
        return None
