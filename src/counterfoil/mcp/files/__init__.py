"""Reading the files that list MCP servers."""
