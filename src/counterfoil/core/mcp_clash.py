"""Explains that the `mcp` extra and langchain-mcp-adapters cannot share an environment, to the user of either."""

import traceback

CLASH = "langchain-mcp-adapters needs version 1 of the mcp package, and Counterfoil's mcp extra needs version 2."
TO_KEEP_ADAPTERS = (
    f"{CLASH} To keep the adapters, whose tools work under effect(...), run: pip uninstall fastmcp fastmcp-slim && "
    "pip install 'mcp<2'. Or load the same servers with counterfoil.mcp_tools."
)


def broke_the_adapters(error: BaseException) -> bool:
    """Return whether this is langchain-mcp-adapters failing to import a name that version 2 of `mcp` has dropped."""
    if not isinstance(error, ImportError):
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return (error.name or "").startswith("mcp.") and any(it.startswith("langchain_mcp_adapters") for it in modules)
