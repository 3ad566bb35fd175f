"""Traces and reliability figures."""
