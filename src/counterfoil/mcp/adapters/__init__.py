"""Tools of langchain-mcp-adapters as effects."""
