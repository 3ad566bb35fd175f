"""The job whose stream is timed: a `create_agent` run whose model passes on each line of a socket as a token.

The user's message is the socket's port. The peers load this file too, so it imports nothing of ours.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult


class Model(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "relayed"

    def _generate(self, *_: Any, **__: Any) -> ChatResult:
        raise NotImplementedError("This model only streams.")

    async def _astream(self, messages: list[BaseMessage], *_: Any, **__: Any) -> AsyncIterator[ChatGenerationChunk]:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(messages[0].text))
        try:
            async for line in reader:
                yield ChatGenerationChunk(message=AIMessageChunk(line.decode()))
        finally:
            writer.close()


graph = create_agent(Model())
