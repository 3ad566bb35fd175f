"""Undoing from outside a run: working out what that would do, and recording the request."""
