"""The WebSocket, which has the same calls as `/v1`."""
