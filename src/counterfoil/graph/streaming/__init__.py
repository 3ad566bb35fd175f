"""Passing on what a graph streams."""
