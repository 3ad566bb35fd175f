"""Giving a node that runs again what its earlier run got."""
