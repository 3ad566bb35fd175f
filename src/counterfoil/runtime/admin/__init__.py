"""Retention, erasure and import, where they need to understand a graph's state."""
