"""A model's reply that stops halfway, with its last tokens shown and not stored."""

import threading

from langchain_core.callbacks import BaseCallbackHandler

from counterfoil.gate.leg import active_leg


def words(name, count):
    """The `Provider` sends each as one token."""
    return [f"{name:.3}-{number:02} " for number in range(count)]


class Stall(BaseCallbackHandler):
    """Stalls the first reply that has the words "old".

    At the third it waits for its signal, and then lets nothing more commit. After the sixth it stops.
    """

    raise_error = True

    def __init__(self, service, signal="reading"):
        self.service, self.signal = service, signal

    def on_llm_new_token(self, token, **_):
        if token == "old-02 ":
            self.service.wait(self.signal)
            journal = active_leg().journal
            journal.flush()
            journal._committing.acquire()
        if token == "old-06 ":
            threading.Event().wait()
