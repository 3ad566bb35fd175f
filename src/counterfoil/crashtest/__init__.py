"""Killing a graph at each boundary, to see what it does twice."""
