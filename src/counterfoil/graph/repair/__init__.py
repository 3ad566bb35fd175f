"""Contracts inside a graph."""
