"""`langgraph.json` and its graphs."""

UNNAMED = "default"
"""The name of a graph that was given to an `App` without one."""
