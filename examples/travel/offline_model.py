"""Stands in for a language model, so that the agent runs with no API key. It matches one pattern and nothing more."""

import re

from langchain.messages import AIMessage, AnyMessage

from counterfoil.testing import ScriptedModel


def _reply(messages: list[AnyMessage]) -> AIMessage | str:
    asked = max(at for at, message in enumerate(messages) if message.type == "human")
    results = [message for message in messages[asked:] if message.type == "tool"]
    if not (found := re.fullmatch(r"Book trip (\S+) to (.+) on my (\w+) card", messages[asked].text)):
        return '[scripted model] Say "Book trip T1 to Lisbon on my visa card".'
    trip, city, card = found.groups()

    def call(tool: str, **arguments: object) -> AIMessage:
        return AIMessage(
            "", tool_calls=[{"name": tool, "args": {"trip": trip, **arguments}, "id": f"c{len(messages)}"}]
        )

    if len(results) == 3 or any(result.status == "error" for result in results):
        return f"[scripted model] {results[-1].text}"
    if len(results) < 2:
        return call("book_hotel" if results else "book_flight", city=city)
    prices = re.findall(r"cents=(\d+)", " ".join(result.text for result in results))
    return call("check_out", cents=sum(map(int, prices)), card=card)


MODEL = ScriptedModel(script=_reply)
