"""The WebSocket. Only `route` is imported at start-up, since chanx takes a while to load."""
