"""Each graph as a tool, at `/mcp`."""
