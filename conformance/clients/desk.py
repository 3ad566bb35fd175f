"""The agent that the clients talk to. Its model does what the last message says, word for word."""

from typing import Any

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import interrupt

from counterfoil import wait_for
from counterfoil.testing import Reply
from tests.support.effects import make_mail, make_refund
from tests.support.providers import chat_openai
from tests.support.service import Service
from tests.support.stalling import Stall, words

# Agent Chat UI offers to answer only the stock middleware's questions, and Agent Inbox only those of its own shape.
_QUESTIONS = {
    "plain": "Which colour?",
    "review": {
        "action_requests": [{"name": "Which colour?", "args": {}}],
        "review_configs": [{"action_name": "Which colour?", "allowed_decisions": ["approve", "reject"]}],
    },
    "inbox": {
        "action_request": {"action": "Which colour?", "args": {}},
        "config": {"allow_accept": False, "allow_edit": False, "allow_respond": True, "allow_ignore": True},
    },
}
_stalled: set[str] = set()


def model(request: dict[str, Any]) -> Reply:
    """Follow a message such as `refund A 50 and refund B 90 then mail ann`, and then repeat the tools' results."""
    messages = request["messages"]
    last = max(number for number, message in enumerate(messages) if message["role"] == "user")
    content, since = messages[last]["content"], messages[last + 1 :]
    text = content if isinstance(content, str) else content[0]["text"]
    if text.startswith("Stall"):  # The first reply to it stops halfway.
        is_first = text not in _stalled
        _stalled.add(text)
        return Reply("".join(words("old" if is_first else "new", 9)))
    turns = [] if text.startswith("Hello") else text.split(" then ")
    if (done := sum(message["role"] == "assistant" for message in since)) < len(turns):
        return Reply(calls=[_call(*call.split()) for call in turns[done].split(" and ")])
    return Reply(f"Done: {[message['content'] for message in since if message['role'] == 'tool'] or text}")


def _call(name: str, *given: str) -> tuple[str, dict[str, Any]]:
    names = {
        "refund": ("order", "cents"),
        "mail": ("to",),
        "ask": ("shape",),
        "work": ("until",),
        "expect": ("signal",),
    }[name]
    return name, {key: int(word) if key == "cents" else word for key, word in zip(names, given, strict=True)}


class _StallTwice(Stall):
    """Also holds the reply that replaces the stalled one, so that a page has time to draw it."""

    def on_llm_new_token(self, token: Any, **_: Any) -> None:
        super().on_llm_new_token(token)
        if token == "new-04 ":
            self.service.wait(f"drawn after {self.service.count('kill')}")


def graphs(service: Service, model_url: str) -> dict[str, Any]:
    @tool
    def ask(shape: str) -> str:
        """Ask the user."""
        return str(interrupt(_QUESTIONS[shape]))

    @tool
    def work(until: str) -> str:
        """Work until the check says to stop."""
        service.signal(f"working {until}")
        service.wait(until)
        return "worked"

    @tool
    def expect(signal: str) -> str:
        """Wait for a signal."""
        return str(wait_for(signal))

    # Neither has a key, so that whatever is sent twice reaches the service twice.
    effects = make_refund(service, None, approve=True, editable=["cents"]), make_mail(service)
    return {
        "desk": create_agent(
            chat_openai(model_url, callbacks=[_StallTwice(service, f"reading {service.count('kill')}")]),
            [*effects, ask, work, expect],
        )
    }
