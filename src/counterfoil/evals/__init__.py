"""Scoring a graph on cases, and the arithmetic of steps and contract checks."""
