"""Requests for runs, as `/v1`, the SDK's routes, MCP and the WebSocket share them."""
