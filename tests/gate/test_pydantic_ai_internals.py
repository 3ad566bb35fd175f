"""What Counterfoil relies on in Pydantic AI without its promising it."""

from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel as Model

from counterfoil.gate.pydantic_ai_internals import run_context


async def test_a_tool_can_find_its_run_context():
    def name() -> str:
        return run_context().tool_name

    result = await Agent(Model(), tools=[name]).run("Hello")

    assert (result.output, run_context()) == ('{"name":"name"}', None)
