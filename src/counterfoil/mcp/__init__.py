"""The Model Context Protocol: other servers' tools behind the gate, and the gate in a user's own server."""

INSTALL = "Install it with: pip install 'fastmcp>=4.2.3,<4.3'"
"""How to install the `mcp` extra, for the error that says that it is missing."""
