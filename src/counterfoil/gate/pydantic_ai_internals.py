"""Pydantic AI's private names. `tests/gate/test_pydantic_ai_internals.py` pins each one."""

import sys
from typing import Any


def run_context() -> Any:
    """Return the `RunContext` of the agent that is running this code, or None. No public module exports its getter."""
    module = sys.modules.get("pydantic_ai._run_context")
    return module and module.get_current_run_context()
