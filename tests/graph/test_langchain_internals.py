"""What Counterfoil relies on in LangChain without its promising it. No app is involved."""

from typing import Annotated

import pytest
from langchain.agents.middleware import ToolRetryMiddleware, wrap_model_call, wrap_tool_call
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import BaseTool, InjectedToolArg, tool
from langchain_core.tracers._streaming import _StreamingCallbackHandler

from counterfoil.graph import langchain_internals as internals
from counterfoil.graph.langgraph_internals import async_functions
from counterfoil.graph.streaming.token_callback import Tap
from tests.support.agents import HELLO, agent, call, pipeline


def ping() -> str:
    """Ping."""
    return "pong"


def lacks_async_hook(graph):
    return internals.lacks_async_hook(async_functions(graph))


@pytest.mark.parametrize("hook", [wrap_model_call, wrap_tool_call])
async def test_a_missing_async_hook_is_known_by_its_message_and_found_beforehand(hook):
    graph = agent([ping], call("ping"), middleware=[hook(lambda request, handler: handler(request))])

    with pytest.raises(NotImplementedError) as raised:
        await graph.ainvoke(HELLO)

    assert internals.is_missing_hook(raised.value)
    assert lacks_async_hook(pipeline(("desk", graph)))


def test_middleware_with_both_forms_is_not_taken_for_it():
    assert not lacks_async_hook(agent([ping], middleware=[ToolRetryMiddleware()]))


def test_the_two_tap_methods_are_what_makes_a_model_stream():
    assert isinstance(Tap(None, "", None), _StreamingCallbackHandler)


class Blocking(BaseTool):
    name: str = "ping"
    description: str = "Ping."

    def _run(self):
        return "sync"


class Both(Blocking):
    async def _arun(self):
        return "async"


@pytest.mark.parametrize(
    ("made", "slots"), [(tool(ping), ["func"]), (Blocking(), ["_run"]), (Both(), ["_run", "_arun"])]
)
def test_a_tools_bodies_are_found(made, slots):
    bodies = internals.bodies_of(made)

    assert (list(bodies), bodies[slots[0]]()) == (slots, made.invoke({}))


def test_a_tools_fields_keep_their_marks():
    @tool
    def greet(user: Annotated[str, InjectedToolArg]):
        """Greet."""

    assert InjectedToolArg in internals.fields_of(greet)["user"].__metadata__


def test_a_callback_is_told_the_type_of_a_model():
    told = []

    class Listener(BaseCallbackHandler):
        def on_chat_model_start(self, *_, invocation_params, **__):
            told.append(invocation_params[internals.MODEL_TYPE])

    FakeListChatModel(responses=["Hello"]).invoke("Hello", {"callbacks": [Listener()]})

    assert told == ["fake-list-chat-model"]
