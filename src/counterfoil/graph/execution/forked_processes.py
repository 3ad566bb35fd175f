"""A process that a node forks is outside the run, as a thread of the node's own is.

It inherits the node's context, and with it a copy of the leg, whose counters and queue the run never sees again.
"""

from langchain_core.runnables.config import var_child_runnable_config

from counterfoil.gate.leg import active, active_leg
from counterfoil.graph.metering import langchain_models
from counterfoil.graph.streaming import token_callback


def leave_run() -> None:
    """Let go of the leg, in a child that has just been forked. `current()` and the config can still be read."""
    if active_leg() is None:
        return
    active.set(None)
    langchain_models.attached.set(None)
    token_callback.attached.set(None)
    if config := var_child_runnable_config.get():
        var_child_runnable_config.set({**config, "callbacks": None})
