"""Repairs an answer that fails its contract, inside `create_agent`'s model call.

An agent is built before any run's policy is known, and `response_format=ToolStrategy(...)` fixes its schema then. So
the middleware offers the output tool itself. It has only wrap hooks, which add no steps to the graph.
"""

from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, AgentState, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain.agents.middleware.types import PrivateStateAttr
from langchain.agents.structured_output import ProviderStrategy, StructuredOutputValidationError, ToolStrategy
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.types import Command

from counterfoil.contracts import replies
from counterfoil.contracts.attempts import Attempts, make_durable
from counterfoil.contracts.built import as_data
from counterfoil.contracts.contract import Contract
from counterfoil.core.errors import InvalidInput
from counterfoil.gate.current import current
from counterfoil.store.db.database import off_loop

_ACCEPTED = "The answer was accepted."
_TOO_EARLY = "Not accepted yet. Wait for the results of the other tools, and then give the answer on its own."


class _State(AgentState[Any]):
    # Between two attempts the model may call tools, and so leave the node.
    contract_attempts: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]


class ContractMiddleware(AgentMiddleware[Any, Any]):
    """Makes an agent end with a `structured_response` that has passed the contract. Put it first in the list.

    Args:
        strategy: The class `ToolStrategy` or `ProviderStrategy`.
        input: What the checks are given as `input`: a key of the state, or a function of it.
    """

    state_schema = _State

    def __init__(
        self, contract: Contract[Any], strategy: type = ToolStrategy, *, input: str | Callable[[Any], Any] = "messages"
    ) -> None:
        if not isinstance(contract, Contract) or strategy not in (ToolStrategy, ProviderStrategy):
            raise InvalidInput("ContractMiddleware takes a @contract, and the class ToolStrategy or ProviderStrategy.")
        self._contract, self._by_tool, self._input = contract, strategy is ToolStrategy, input

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        turn = self._turn(request)
        turn.attempts.resume()
        while True:
            try:
                response = handler(turn.request())
            except Exception as error:
                if (response := turn.reply_in(error)) is None:  # type: ignore[assignment]
                    raise
            if ended := turn.take(response):
                return ended
            make_durable()

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ExtendedModelResponse[Any]:
        turn = self._turn(request)
        await off_loop(turn.attempts.resume)
        while True:
            try:
                response = await handler(turn.request())
            except Exception as error:
                if (response := turn.reply_in(error)) is None:  # type: ignore[assignment]
                    raise
            if ended := turn.take(response):
                return ended
            await off_loop(make_durable)

    def _turn(self, request: ModelRequest[Any]) -> "_Turn":
        state: Any = request.state
        last = state.get("contract_attempts")
        attempts = Attempts(
            self._contract._under(None),
            "tool_strategy" if self._by_tool else "provider_strategy",
            self._input(state) if callable(self._input) else state.get(self._input),
            made=last["made"] if last and last["run"] == current().run_id else 0,
        )
        return _Turn(request, attempts, self._by_tool)


class _Turn:
    """Runs one visit to the model node: attempts until one passes, or until the model calls real tools."""

    def __init__(self, request: ModelRequest[Any], attempts: Attempts[Any], by_tool: bool) -> None:
        self.attempts, self._request, self._by_tool = attempts, request, by_tool
        self._title = attempts.built.title
        self._said: list[AnyMessage] = []
        if by_tool and any(getattr(tool, "name", None) == self._title for tool in request.tools):
            raise InvalidInput(f"The agent has a tool named {self._title!r}, like the contract's model. Rename one.")

    def request(self) -> ModelRequest[Any]:
        request = self._request.override(messages=[*self._request.messages, *self._said])
        schema = {**deepcopy(self.attempts.built.schema), "title": self._title}
        if not self._by_tool:
            return request.override(response_format=ProviderStrategy(schema))
        function = {"name": self._title, "description": schema.get("description", ""), "parameters": schema}
        tools = [*request.tools, {"type": "function", "function": function}]
        return request.override(tools=tools, tool_choice="any", response_format=None)

    def reply_in(self, error: Exception) -> ModelResponse[Any] | None:
        if isinstance(error, StructuredOutputValidationError):
            return ModelResponse([error.ai_message])
        if ending := replies.ending_in(error):
            self.attempts.count(self.attempts.built.ended(ending))
        return None

    def take(self, response: ModelResponse[Any]) -> ExtendedModelResponse[Any] | None:
        """Judge a response. Return what the node ends with, or None if the model is to try again."""
        built, reply = self.attempts.built, next(m for m in reversed(response.result) if isinstance(m, AIMessage))
        calls = [*reply.tool_calls, *reply.invalid_tool_calls]
        answers = [call for call in calls if self._by_tool and call["name"] == self._title]
        self._said += response.result  # type: ignore[arg-type]
        if ending := replies.ending_of(reply):  # Before any tool runs, since its arguments may be cut off too.
            self.attempts.count(built.ended(ending))
        if self._request.tools and any(call not in answers for call in reply.tool_calls):
            self._tell(answers, _TOO_EARLY, "error")
            return self._leaving(None)
        if calls and not answers:
            verdict = self.attempts.count(built.failed(replies.NO_ANSWER))
        else:
            verdict = self.attempts.judge(reply)
        if verdict:
            self._tell(calls, _ACCEPTED, "success")
            return self._leaving(as_data(verdict.require()))
        self._tell(calls, verdict.feedback, "error")
        if not calls:
            self._said.append(HumanMessage(verdict.feedback, additional_kwargs={"lc_source": "counterfoil"}))
        return None

    def _tell(self, calls: list[Any], text: str, status: str) -> None:
        self._said += [
            ToolMessage(text, tool_call_id=call["id"] or "", name=call["name"], status=status) for call in calls
        ]

    def _leaving(self, value: Any) -> ExtendedModelResponse[Any]:
        made = self.attempts.made if value is None else 0
        update: dict[str, Any] = {"contract_attempts": {"run": current().run_id, "made": made} if made else None}
        if value is None and self._request.state.get("structured_response") is not None:
            update["structured_response"] = None  # That of an earlier run would pass for this one's.
        return ExtendedModelResponse(ModelResponse(list(self._said), value), Command(update=update))
