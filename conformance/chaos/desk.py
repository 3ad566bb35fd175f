"""The graph: an approved refund at a service that deduplicates, then a mail at one that neither does nor can be asked.

Both are keyless, so only their call sites tell a replay from a new call.
"""

import time
import uuid

from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from counterfoil import current, effect
from counterfoil.store.effects import calls, history
from counterfoil.store.runs import runs
from counterfoil.testing import ScriptedModel

# Time in which a fault can fall between a send and its record, or in a model's call.
_REPLY_SECONDS = 0.05


def build(payments, mail, without):
    if without == "fence":
        runs.fence = _renew_unchecked
    if without == "ledger":  # For the mail alone: a refund that was always new would be asked for without end.
        known, recorded = history.identity, calls.RecordedCall._equal_calls
        calls.RecordedCall._equal_calls = lambda it: [] if it.action.name == "notify" else recorded(it)
        history.identity = lambda *it: uuid.uuid4().hex if it[2].name == "notify" else known(*it)

    @effect(key=None, approve=True, dedupe_window="24h")
    def refund(order: str) -> str:
        """Refund an order."""
        payments.send_deduplicated("refund", current().idempotency_key, order=order)
        time.sleep(_REPLY_SECONDS)
        return "Refunded."

    @effect(key=None)
    def notify(order: str) -> str:
        """Tell the customer."""
        mail.send("mail", order=order)
        time.sleep(_REPLY_SECONDS)
        return "Sent."

    def script(messages):
        time.sleep(_REPLY_SECONDS)
        name = {1: "refund", 3: "notify"}.get(len(messages))
        return (
            AIMessage("", tool_calls=[{"id": name, "name": name, "args": {"order": messages[0].text}}])
            if name
            else "Done"
        )

    return create_agent(ScriptedModel(script=script), [refund, notify])


def _renew_unchecked(tx, thread_id, epoch, lease):
    thread = tx.lock(thread_id)
    thread.lease_until = tx.now + lease
    return thread
